"""A window [rows, *B] holds sliding windows of every length at once: row k combines the last k + 1 values."""

from collections.abc import Callable

import torch
from torch import Tensor


def init_window(rows: int, value: Tensor) -> Tensor:
    return value.expand(rows, *value.shape)


def push(window: Tensor, value: Tensor, combine: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    return torch.cat([value[None], combine(window[:-1], value)])


def read(window: Tensor, row: Tensor) -> Tensor:
    return window.gather(0, row.expand(window.shape[1:])[None])[0]


def mean_over(sums: Tensor, steps: Tensor) -> Tensor:
    """Return the mean of the last `steps` values from a window of sums. `steps` may be a fraction."""
    steps = steps.clamp_min(1)
    whole = steps.floor()
    shorter, longer = read(sums, whole.long() - 1), read(sums, whole.long())
    return (shorter + (longer - shorter) * (steps - whole)) / steps
