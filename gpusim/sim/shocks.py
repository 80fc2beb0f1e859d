"""The chance events of a fleet: how long its starts take, when its replicas fail, and what a sample of a gauge shows.

Each is a hash of the episode's seed and the time. So policies share them, and both simulations see the same ones.
"""

from torch import Tensor

MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # Wellons's hash prospector found these for a 32-bit mixer.


def mixed(word: Tensor) -> Tensor:
    """Return 32 random bits for each int32 counter. Products wrap, and the masks undo the sign that `>>` copies."""
    for multiplier in MULTIPLIERS:
        word = (word ^ ((word >> 15) & 0x1FFFF)) * multiplier
    return word ^ ((word >> 15) & 0x1FFFF)


def start_luck(shock: Tensor) -> Tensor:
    """Return a float32 uniform number from the shock's first byte."""
    return ((shock & 0xFF).float() + 0.5) * (1 / 256)


def gauge_noise(shock: Tensor) -> Tensor:
    """Return a float32 number that is nearly standard normal, from the sum of the shock's other three bytes."""
    return ((((shock >> 8) & 0xFF) + ((shock >> 16) & 0xFF) + ((shock >> 24) & 0xFF)).float() - 382.5) * (1 / 128)


def failure_luck(shock: Tensor) -> Tensor:
    """Return a float64 uniform number with all 32 bits, since failures are rare."""
    return mixed(shock).double() * 2**-32 + 0.5
