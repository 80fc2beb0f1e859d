"""The optimum with no cold start, by backward induction over (time, queue, GPU-steps of budget left).

With queue q, budget b and g GPUs, the future depends only on d = q - g and b - g. Choosing g therefore moves along a
diagonal of one table, and the best g for every state at once is a running maximum along the diagonals.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.evaluation.optimum import queue as queues
from gpusim.evaluation.optimum.queue import NoExactSolution, queue_moves
from gpusim.sim.params import BUDGET_EPSILON
from gpusim.sim.service import Observation, require_observation
from gpusim.sim.spec import EnvSpec

MAX_CELLS = 300_000_000  # The induction works through at most this many cells, over all time steps.


@dataclass(frozen=True)
class BudgetOptimum:
    value: float
    gpus: Tensor  # int32 [time, queue, GPU-steps left] the best fleet, with one column if the budget cannot run out
    gpu_price: float
    reads_features = False

    def __call__(self, obs: Observation) -> Tensor:
        require_observation(obs)
        steps, rows, budgets = self.gpus.shape
        queue = obs["queue_size"].clamp_max(rows - 1)
        left = _gpu_steps(obs["current_budget"], self.gpu_price).clamp(0, budgets - 1).long()
        wanted = self.gpus[obs["time_step"].clamp_max(steps - 1), queue, left]
        return wanted + (obs["queue_size"] - queue) - obs["active_gpus"]


def solve(spec: EnvSpec, device: torch.device) -> BudgetOptimum:
    params = spec.nominal
    rate, steps = params.arrival_rate, spec.longest_episode
    most_arrivals = queues.most_arrivals(rate)
    most_in_episode = queues.most_arrivals(rate * steps)

    # A budget that covers every job, every idle GPU and all the revenue at stake is neither reached nor worth burning.
    price, budget = params.gpu_price, params.initial_budget
    most_idle = steps * (most_arrivals + spec.model.supply.min_gpus)
    ample = (price + params.job_revenue) * most_in_episode + price * most_idle
    gpu_steps = (
        None if price == 0 or budget > ample else int(_gpu_steps(torch.tensor(budget, dtype=torch.float64), price))
    )

    # Queues beyond the table are extrapolated. Widen it until that no longer shows in the value.
    longest_queue, previous = 2 * most_arrivals + 2, math.inf
    while True:
        _require_small(steps, 2 * longest_queue if previous == math.inf else longest_queue, most_arrivals, gpu_steps)
        value, gpus = _induct(spec, steps, longest_queue, most_arrivals, gpu_steps)
        if longest_queue >= most_in_episode or abs(value - previous) <= 1e-9 * max(1.0, abs(value)):
            return BudgetOptimum(value, gpus.to(device), price or 1.0)
        longest_queue, previous = 2 * longest_queue, value


def _induct(
    spec: EnvSpec, steps: int, longest_queue: int, most_arrivals: int, gpu_steps: int | None
) -> tuple[float, Tensor]:
    """Return the optimal value at the start, and the best fleet sizes [time, queue, GPU-steps left]."""
    params, supply = spec.nominal, spec.model.supply
    rate, revenue = params.arrival_rate, params.job_revenue
    price, penalty = params.gpu_price, params.wait_penalty
    # It never helps to have more GPUs than this beyond the queue.
    most_spare = max(most_arrivals, gpu_steps or 0, supply.min_gpus)

    queue = torch.arange(longest_queue + 1)
    shortfall = torch.arange(-most_spare, longest_queue + 1)  # d = q - g
    moves = queue_moves(shortfall, rate, longest_queue)  # [d, q']
    immediate = price * shortfall.double() - (revenue + penalty) * (moves @ queue.double())  # [d]
    from_queue = (revenue - price) * queue.double() + revenue * rate  # [q]

    # Column b of `values` has b GPU-steps left; column 0 has ended. Diagonal k holds b - q = k - longest_queue.
    if gpu_steps is None:
        column_after, diagonal = torch.zeros(len(shortfall), 1).long(), torch.zeros(len(queue), 1).long()
    else:
        column_after = (shortfall[:, None] + torch.arange(-longest_queue, gpu_steps + 1)).clamp(0, gpu_steps)
        diagonal = torch.arange(gpu_steps + 1) - queue[:, None] + longest_queue
    row = (queue + most_spare - supply.min_gpus)[:, None]  # the largest d open to each queue

    values = torch.zeros(diagonal.shape, dtype=torch.float64)
    gpus = torch.empty((steps, *values.shape), dtype=torch.int32)
    for time in reversed(range(steps)):
        worth = immediate[:, None] + (moves @ values).gather(1, column_after)  # [d, k]
        best, choice = _running_max(worth, supply.max_gpus - supply.min_gpus + 1)
        values = from_queue[:, None] + best[row, diagonal]
        gpus[time] = queue[:, None] - shortfall[choice[row, diagonal]]
        if gpu_steps is not None:
            values[:, 0] = 0
    return float(values[0, -1]), gpus


def _running_max(table: Tensor, window: int) -> tuple[Tensor, Tensor]:
    """Return the maximum, and its row, over each row and the `window - 1` before it."""
    if window >= len(table):
        best, rows = table.T.contiguous().cummax(1)
        return best.T, rows.T
    best, rows, covered = table.clone(), torch.arange(len(table))[:, None].expand_as(table).clone(), 1
    while covered < window:  # Each pass doubles the rows that are covered.
        shift = min(covered, window - covered)
        rows[shift:] = torch.where(best[:-shift] > best[shift:], rows[:-shift], rows[shift:])
        best[shift:] = torch.maximum(best[:-shift], best[shift:])
        covered += shift
    return best, rows


def _gpu_steps(budget: Tensor, price: float) -> Tensor:
    """Return the GPU-steps that spend the budget and end an episode. The last of them may overspend."""
    return (budget / price - BUDGET_EPSILON).ceil()


def _require_small(steps: int, longest_queue: int, most_arrivals: int, gpu_steps: int | None) -> None:
    rows = longest_queue + max(most_arrivals, gpu_steps or 0)
    columns = 1 if gpu_steps is None else longest_queue + gpu_steps
    cells = steps * (rows * columns + rows * longest_queue // 50 + 2000) + rows * longest_queue * 4
    if cells > MAX_CELLS:
        raise NoExactSolution(
            f"the exact optimum needs a table of {cells:.1e} cells, over the limit of {MAX_CELLS:.0e}; "
            "lower env.max_steps, env.initial_budget or env.job_arrival_rate, or leave `optimal` out"
        )
