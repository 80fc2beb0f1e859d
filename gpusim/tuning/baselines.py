"""The best fixed size and the best queue rule, each found by trying many values at once."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from gpusim.autoscalers.simple import QueueRule, Static
from gpusim.evaluation.rollout import rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.policy import Policy

GRID = 48


def best_static(fit: Scenario) -> Static:
    return Static(_best_whole(fit, Static, fit.params.min_gpus, _most_useful(fit)))


def best_queue_rule(fit: Scenario) -> QueueRule:
    slots = fit.params.slots
    return QueueRule(_best_whole(fit, lambda extra: QueueRule(extra, slots), 0, _most_useful(fit)), slots)


def _best_whole(fit: Scenario, rule: Callable[[Tensor], Policy], low: int, high: int) -> int:
    """Search a grid, then the cell around its best point, until the grid holds every whole number left."""
    while True:
        grid = np.unique(np.linspace(low, high, GRID).round().astype(int))
        values = torch.as_tensor(grid, dtype=torch.int32, device=fit.runtime.device)[:, None]
        best = int(rollout(fit, rule(values), candidates=len(grid), details=False).totals["return"].mean(1).argmax())
        if len(grid) == high - low + 1:
            return int(grid[best])
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]


def _most_useful(fit: Scenario) -> int:
    params = fit.params
    peak = fit.arrivals.max() if params.is_classic else fit.offered_work.max()
    return max(params.min_gpus, min(params.max_gpus, math.ceil(peak / params.slots)))
