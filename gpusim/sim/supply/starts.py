"""Starting GPUs, as a line [rows, *B] whose row k counts those that are ready within k steps."""

import math

import torch
from torch import Tensor

from gpusim.sim.tensors import as_count, clamp, push

# The logarithm of a start's length has a beta(3, 3) distribution, which is close to normal and ends at this many
# standard deviations.
REACH = math.sqrt(7)


def advance_starts(ready_within: Tensor, wanted: Tensor, cold_start: Tensor | None = None) -> Tensor:
    """Move starting GPUs a step closer, and order or cancel some. Every start is as long as `cold_start`."""
    # Capping every row cancels the newest starting GPUs first, and ready ones only after all of those.
    return push(torch.minimum(ready_within[1:], wanted), wanted, cold_start)


def advance_varied_starts(
    ready_within: Tensor, wanted: Tensor, cold_start: Tensor, sigma: float, luck: Tensor
) -> Tensor:
    """Do the same for starts whose mean is `cold_start`. New ones take evenly spaced quantiles, offset by `luck`."""
    rows = torch.arange(len(ready_within) - 1, dtype=torch.float32, device=wanted.device)[:, *[None] * wanted.dim()]
    mean = cold_start.ceil().float()
    score = ((rows - 0.5).log1p() - (mean.clamp_min(1) - 1).log1p() - _median(sigma)) * (1 / (REACH * sigma))
    x = score.clamp(-1, 1)
    share = torch.where(mean > 0, (0.5 + x * (15 - x * x * (10 - 3 * x * x)) / 16) * (rows > 0), 1.0)
    exact = clamp(wanted - ready_within[-1], low=0) * share
    return push(torch.minimum(ready_within[1:] + as_count(exact, (exact + luck).trunc(), wanted), wanted), wanted)


def start_range(mean: int, sigma: float) -> tuple[int, int]:
    """Return the fewest and the most steps that a start can take."""
    shortest, longest = (mean * math.exp(_median(sigma) + side * REACH * sigma) for side in (-1, 1))
    return max(min(mean, 1), round(shortest)), round(longest)


def _median(sigma: float) -> float:
    """Return the logarithm of the median length over the mean length."""
    return sigma**4 / 36 - sigma**2 / 2
