"""The hindsight bound: a return that no policy can beat, even one that knows the future."""

import numpy as np
import torch
from scipy import optimize, sparse

from gpusim.errors import GpusimError
from gpusim.sim.params import UNSERVED_PRICE_FACTOR, Params

PIECE_STEPS = 30_000  # longer spans are solved in pieces, each from a free start, which only loosens the bound


def hindsight_bound(params: Params, offered: np.ndarray, arrivals: np.ndarray, warm_up: int) -> np.ndarray:
    """offered, arrivals [warm_up + steps, draws] -> [draws], for a fleet."""
    bounds = []
    for draw in range(offered.shape[1]):
        own = Params._make(float(value[draw]) if isinstance(value, torch.Tensor) else value for value in params)
        work = offered[warm_up:, draw]
        if params.jobs is not None:
            bounds.append(own.job_revenue * arrivals[warm_up:, draw].sum() - _least_batch_cost(own, work))
        else:
            pieces = np.array_split(work, -(-len(work) // PIECE_STEPS))
            cost = sum(_least_fluid_cost(own, piece, piece is pieces[-1]) for piece in pieces)
            bounds.append(own.job_revenue * work.sum() / own.job_work - cost)
    return np.array(bounds)


def _least_batch_cost(params: Params, work: np.ndarray) -> float:
    """Relaxed to perfect packing and no cold start: every GPU-step of work is paid for, done or not."""
    return float(params.gpu_price * max(work.sum(), _floor(params) * len(work)))


def _least_fluid_cost(params: Params, work: np.ndarray, is_last: bool) -> float:
    """A linear programme over ready GPUs, GPUs that turn ready, backlog and drops, with fractional GPUs allowed."""
    steps, price = len(work), float(params.gpu_price)
    load = work / params.slots  # in GPU-steps, as are backlog and drops
    jobs = params.slots / params.job_work  # in one GPU-step
    unserved = UNSERVED_PRICE_FACTOR * price + jobs * float(params.job_revenue)

    backlog_cost = np.full(steps, jobs * float(params.wait_penalty))
    backlog_cost[-1] += unserved * is_last
    costs = [
        np.full(steps, price),
        price * np.arange(steps).clip(max=params.cold_start),  # starts before the span were billed before it
        backlog_cost,
        np.full(steps, unserved + jobs * float(params.wait_penalty) * params.drop_wait),
    ]
    same = sparse.identity(steps, format="csr")
    change = same - sparse.eye(steps, k=-1)
    constraints = sparse.bmat([[change, -same, None, None], [-same, None, -change, -same]], format="csr")
    # Draining GPUs work too, so where the fleet is near its limit they can take it past max_gpus.
    most_ready = params.max_gpus * (
        1 + (params.requests.residual if params.requests else 0) / max(params.cold_start, 1)
    )
    limits = [(_floor(params), most_ready), (0, np.inf), (0, np.inf), (0, 0 if params.queue_limit is None else np.inf)]
    result = optimize.linprog(
        np.concatenate(costs), constraints, np.append(np.zeros(steps), -load), bounds=np.repeat(limits, steps, axis=0)
    )
    if not result.success:
        raise GpusimError(f"the hindsight bound could not be solved ({result.message}); check the prices for extremes")
    return float(result.fun)


def _floor(params: Params) -> int:
    return 0 if params.has_budget else params.min_gpus
