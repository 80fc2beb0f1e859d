"""What the solvers share: how one step's arrivals move a queue, in a table of finite size."""

import torch
from scipy import stats
from torch import Tensor

from gpusim.common.errors import GpusimError

TAIL = 1e-14  # Counts of arrivals that are less likely than this are left out.


class NoExactSolution(GpusimError):
    pass


def most_arrivals(mean: float) -> int:
    return int(stats.poisson.isf(TAIL, mean)) if mean else 0


def queue_moves(shortfall: Tensor, rate: float, longest_queue: int) -> Tensor:
    """Return the chances [shortfalls, longest_queue + 1] of the next queue, for each queue less its GPUs.

    Mass beyond the table goes on its two longest queues, which extends the values as a straight line.
    """
    chances = torch.as_tensor(stats.poisson.pmf(range(most_arrivals(rate) + 1), rate))
    chances = chances / chances.sum()
    after = (shortfall[:, None] + torch.arange(len(chances))).clamp_min(0)
    moves = torch.zeros(len(shortfall), longest_queue + 1, dtype=torch.float64)
    moves.scatter_add_(1, after.clamp_max(longest_queue), chances.expand_as(after))
    overshoot = (after - longest_queue).clamp_min(0).double() @ chances
    moves[:, -1] += overshoot
    moves[:, -2] -= overshoot
    return moves
