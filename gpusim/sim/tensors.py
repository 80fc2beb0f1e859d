"""Small tensor operations that the dynamics share."""

import torch
from torch import Tensor


def clamp(values: Tensor, low: float | None = None, high: float | None = None) -> Tensor:
    """Clamp with a slope of 1 on a bound, where whole GPUs often are. Torch's own slope differs between releases."""
    clamped = values.clamp(low, high)
    return torch.where(clamped == values, values, clamped) if values.requires_grad else clamped


def at_most(values: Tensor, high: Tensor) -> Tensor:
    """Do the work of `torch.minimum`, with its slopes. Without them a kernel needs no test for NaN."""
    return torch.minimum(values, high) if values.requires_grad or high.requires_grad else values.clamp_max(high)


def lerp(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
    """Do the work of `torch.lerp`, whose own gradient no kernel can trace."""
    needs_slope = start.requires_grad or end.requires_grad or weight.requires_grad
    return start + (end - start) * weight if needs_slope else torch.lerp(start, end, weight)


def full_like(clusters: Tensor, value: float | Tensor, dtype: torch.dtype = torch.float64) -> Tensor:
    """Return `value` once for each cluster."""
    if isinstance(value, Tensor):
        return (torch.zeros_like(clusters, dtype=value.dtype) + value).to(dtype)
    return torch.full_like(clusters, value, dtype=dtype)


def as_count(exact: Tensor, whole: Tensor, like: Tensor) -> Tensor:
    """Return `whole` in the type of `like`, with the gradient of `exact`."""
    return (exact + (whole - exact).detach() if exact.requires_grad else whole).to(like.dtype)


def zero_counts(clusters: Tensor) -> Tensor:
    return torch.zeros_like(clusters, dtype=torch.int32)


def is_finite(values: Tensor) -> Tensor:
    """Do the work of `torch.isfinite` in one comparison."""
    return values.abs() < torch.inf


def delay_line(value: Tensor, steps: int) -> Tensor:
    """Return a line [steps + 1, *B] that is filled with `value`. Its row k comes out in k steps."""
    return value.expand(steps + 1, *value.shape).clone()


def push(later_rows: Tensor, value: Tensor, delay: Tensor | None = None) -> Tensor:
    """Append `value` to the rows that stay in a delay line. A cluster with a shorter `delay` skips the last rows."""
    line = torch.cat([later_rows, value[None]])
    if delay is None:
        return line
    rows = torch.arange(len(line), dtype=torch.int32, device=line.device)[:, *[None] * value.dim()]
    return torch.where(rows >= delay.ceil().int(), value, line)
