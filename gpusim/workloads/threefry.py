"""This module implements Threefry-2x32 with 20 rounds (Salmon et al., 2011), a counter-based generator that JAX uses.

It is a pure function of integers, so it fuses into a compiled step, and gives the same bits on every device.
"""

from torch import Tensor

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
ROUNDS = 20
PARITY = 0x1BD11BDA


def threefry(key: tuple[Tensor, Tensor], counter: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    """Return 64 random bits for each counter. Every word is int32, and sums wrap."""
    keys = (*key, key[0] ^ key[1] ^ PARITY)
    low, high = counter[0] + keys[0], counter[1] + keys[1]
    for index in range(ROUNDS):
        low = low + high
        high = _rotate_left(high, ROTATIONS[index % 8]) ^ low
        if index % 4 == 3:
            injection = index // 4 + 1
            low, high = low + keys[injection % 3], high + (keys[(injection + 1) % 3] + injection)
    return low, high


def _rotate_left(word: Tensor, bits: int) -> Tensor:
    return (word << bits) | ((word >> (32 - bits)) & (2**bits - 1))  # Torch's >> copies the sign bit.
