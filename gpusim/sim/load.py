"""A fleet's memory of its own load: moving averages that any controller could keep."""

import math

import torch
from torch import Tensor

from gpusim.sim.params import Params

# Time constants in cold starts, the scale on which scaling decisions play out. The last row averages surprise.
HORIZONS = (1 / 8, 1 / 2, 2.0, 8.0, 32.0)
SURPRISE_HORIZON = 16.0


def load_gpus(params: Params, incoming_jobs: Tensor, busy_slots: Tensor, waiting: Tensor) -> Tensor:
    """The GPUs that the load asks for: by arrival rate for requests, by what runs and waits for long jobs."""
    if params.jobs is not None:
        return (busy_slots + waiting).float()
    return incoming_jobs * (params.job_work / params.slots)


def opening_averages(load: Tensor) -> Tensor:
    """Never all zeros, which an exported policy takes for its first call."""
    return torch.stack([load] * len(HORIZONS) + [torch.full_like(load, 1e-6)]).float()


def update_averages(averages: Tensor, load: Tensor, cold_start: int) -> Tensor:
    """averages [K, *B], load [*B] in GPUs -> [K, *B]"""

    def follow(average: Tensor, value: Tensor, horizon: float) -> Tensor:
        return average + (value - average) * -math.expm1(-1 / (horizon * max(cold_start, 4)))

    load = load.float() + 1e-6  # keeps an idle fleet's averages out of the slow denormal range
    rows = [follow(averages[row], load, horizon) for row, horizon in enumerate(HORIZONS)]
    surprise = (rows[0] - rows[2]).abs() / (rows[2] + 1) + 1e-6
    return torch.stack([*rows, follow(averages[-1], surprise, SURPRISE_HORIZON)])
