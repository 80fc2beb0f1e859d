"""The least that a fluid's work can cost, to a controller that knows the future and can buy fractions of a GPU."""

import itertools
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import highspy
import numpy as np
import torch
from scipy import sparse

from gpusim.common.errors import GpusimError
from gpusim.common.progress import Advance
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.scoring import UNSERVED_PRICE_FACTOR, smallest_fleet
from gpusim.sim.services.inference.model import Fluid
from gpusim.sim.supply.starts import start_range

PIECE_STEPS = 30_000  # Longer spans are solved in pieces, each from a free start, which only loosens the bound.
BATCHES = 4  # The pieces form this many batches, so that the rounding does not depend on the number of threads.
# The dual simplex with Dantzig's rule, no presolve and no scaling is three times as fast as the defaults here.
OPTIONS: dict[str, bool | int | str] = {
    "output_flag": False,
    "solver": "simplex",
    "simplex_dual_edge_weight_strategy": 0,
    "presolve": "off",
    "simplex_scale_strategy": 0,
}


def least_costs(model: Model, params: Sequence[Params[float]], work: np.ndarray, advance: Advance) -> np.ndarray:
    """Return the least cost of each draw's `work` [draws, steps], which is in slot-steps."""
    pieces = np.array_split(work, -(-work.shape[1] // PIECE_STEPS), axis=1)

    def solve(batch: list[np.ndarray]) -> np.ndarray:
        """Solve these pieces. If only the load changes, starting from the last solution saves two thirds."""
        solver, built_for, costs = highspy.Highs(), None, np.zeros(len(params))
        for name, value in OPTIONS.items():
            solver.setOptionValue(name, value)
        for piece, (draw, own) in itertools.product(batch, enumerate(params)):
            steps, is_last = piece.shape[1], piece is pieces[-1]
            unit = own.gpu_price or 1.0  # Costs of order 1 suit the solver's tolerances.
            if (own, steps, is_last) != built_for:
                solver.passModel(_programme(model, own, steps, is_last, unit))
                built_for = own, steps, is_last
            rows, load = np.arange(steps, 2 * steps), piece[draw] / model.service.slots
            solver.changeRowsBounds(steps, rows, np.full(steps, -np.inf), -load)  # type: ignore[attr-defined]
            solver.run()
            if (status := solver.getModelStatus()) != highspy.HighsModelStatus.kOptimal:
                reason = solver.modelStatusToString(status)
                raise GpusimError(f"the hindsight bound could not be solved ({reason}); check the prices for extremes")
            costs[draw] += solver.getObjectiveValue() * unit
        return costs

    batches, total = [pieces[first::BATCHES] for first in range(min(BATCHES, len(pieces)))], np.zeros(len(params))
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:  # The solver releases the GIL.
        for costs in pool.map(solve, batches):
            total += costs
            advance(1 / len(batches))
    return total


def _programme(model: Model, params: Params[float], steps: int, is_last: bool, unit: float) -> highspy.HighsLp:
    """Return a linear programme over ready GPUs, GPUs that turn ready, backlog and drops, the last two in GPU-steps.

    Its last `steps` rows take minus the load as their upper limits.
    """
    service, supply, price = model.service, model.supply, params.gpu_price
    assert isinstance(service, Fluid) and params.cold_start is not None
    jobs = service.slots / params.job_work  # One GPU-step serves this many.
    unserved = UNSERVED_PRICE_FACTOR * price + jobs * params.job_revenue

    backlog_cost = np.full(steps, jobs * params.wait_penalty)
    backlog_cost[-1] += unserved * is_last
    cold_start = start_range(min(math.ceil(params.cold_start), supply.replica_start), supply.start_sigma)[0]
    start_cost = price * np.arange(steps).clip(max=cold_start)  # Steps before the span are not billed.
    # Draining GPUs work too, so where the fleet is near its limit they can take it past max_gpus.
    most_ready = supply.max_gpus * (1 + params.service.shape.residual / max(cold_start, 1))
    same = sparse.identity(steps, format="csr")
    change = same - sparse.eye(steps, k=-1)
    # Each variable has a cost, limits, and terms in "ready GPUs were started" and "work is done or waits".
    variables = [
        (np.full(steps, price), (smallest_fleet(model), most_ready), change, -same),
        (start_cost, (0, np.inf), -same, None),
        (backlog_cost, (0, np.inf), None, -change),
    ]
    if service.can_drop:
        drop_cost = unserved + jobs * params.wait_penalty * service.drop_wait
        variables.append((np.full(steps, drop_cost), (0, np.inf), None, -same))
    costs, limits, *constraints = zip(*variables, strict=True)

    programme, matrix = highspy.HighsLp(), sparse.bmat(constraints, format="csc")
    programme.num_row_, programme.num_col_ = matrix.shape
    programme.col_cost_ = np.concatenate(costs) / unit
    programme.col_lower_, programme.col_upper_ = np.repeat(limits, steps, axis=0).T
    programme.row_lower_, programme.row_upper_ = np.full(2 * steps, -np.inf), np.zeros(2 * steps)
    columns = programme.a_matrix_
    columns.start_, columns.index_, columns.value_ = matrix.indptr, matrix.indices, matrix.data
    return programme
