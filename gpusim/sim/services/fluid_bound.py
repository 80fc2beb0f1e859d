"""The least that a fluid's work can cost, to a controller that knows the future and can buy fractions of a GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from gpusim.errors import GpusimError
from gpusim.sim.params import Params
from gpusim.sim.scoring import UNSERVED_PRICE_FACTOR, smallest_fleet

PIECE_STEPS = 30_000  # longer spans are solved in pieces, each from a free start, which only loosens the bound

SOLVER = {"presolve": False, "simplex_dual_edge_weight_strategy": "dantzig"}  # three times as fast as the defaults here


def least_cost(params: Params, work: np.ndarray, residual: float, drop_wait: float | None) -> float:
    """work [steps] in slot-steps. A released GPU works on for `residual` steps. Drops need a `drop_wait`."""
    pieces = np.array_split(work, -(-len(work) // PIECE_STEPS))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # the solver releases the GIL
        return sum(pool.map(lambda piece: _solve(params, piece, residual, drop_wait, piece is pieces[-1]), pieces))


def _solve(params: Params, work: np.ndarray, residual: float, drop_wait: float | None, is_last: bool) -> float:
    """A linear programme over ready GPUs, GPUs that turn ready, backlog and drops."""
    from scipy import optimize, sparse  # slow to import, and an env has no need of them

    service, supply, steps, price = params.service, params.supply, len(work), float(params.gpu_price)
    load = work / service.slots  # in GPU-steps, as are backlog and drops
    jobs = service.slots / service.job_work  # in one GPU-step
    unserved = UNSERVED_PRICE_FACTOR * price + jobs * float(params.job_revenue)

    backlog_cost = np.full(steps, jobs * float(params.wait_penalty))
    backlog_cost[-1] += unserved * is_last
    # Draining GPUs work too, so where the fleet is near its limit they can take it past max_gpus.
    most_ready = supply.max_gpus * (1 + residual / max(supply.cold_start, 1))
    same = sparse.identity(steps, format="csr")
    change = same - sparse.eye(steps, k=-1)
    # For each variable: its cost, its limits, and its terms in "ready GPUs were started" and "work is done or waits".
    variables = [
        (np.full(steps, price), (smallest_fleet(params), most_ready), change, -same),
        (
            price * np.arange(steps).clip(max=supply.cold_start),
            (0, np.inf),
            -same,
            None,
        ),  # earlier steps are not billed
        (backlog_cost, (0, np.inf), None, -change),
    ]
    if drop_wait is not None:
        drop_cost = unserved + jobs * float(params.wait_penalty) * drop_wait
        variables.append((np.full(steps, drop_cost), (0, np.inf), None, -same))
    costs, limits, *constraints = zip(*variables, strict=True)
    unit = price or 1.0  # costs of order 1 suit the solver's tolerances
    result = optimize.linprog(
        np.concatenate(costs) / unit,
        sparse.bmat(constraints, format="csr"),
        np.append(np.zeros(steps), -load),
        bounds=np.repeat(limits, steps, axis=0),
        method="highs-ds",
        options=SOLVER,
    )
    if not result.success:
        raise GpusimError(f"the hindsight bound could not be solved ({result.message}); check the prices for extremes")
    return float(result.fun) * unit
