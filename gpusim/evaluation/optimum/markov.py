"""The optimum with a cold start and regimes, by backward induction over (time, pipeline, regime, queue)."""

import math

import numpy as np
import torch
from torch import Tensor

from gpusim.evaluation.optimum.pipelines import Pipelines, TableRule
from gpusim.evaluation.optimum.queue import NoExactSolution, most_arrivals, queue_moves
from gpusim.policy.rule import RulePolicy
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.regimes import Chain, RegimeDemand

MAX_CELLS = 3_000_000_000  # A problem has at most this many states times actions, over all time steps.
MAX_PIPELINE_CODES = 2**22


class MarkovOptimum(RulePolicy):
    def __init__(self, value: float, table: TableRule) -> None:
        super().__init__(table, None)
        self.value = value


def chain_of(spec: EnvSpec) -> Chain:
    """Return the env's chain of regimes. A steady rate is a chain of one."""
    if isinstance(spec.demand, RegimeDemand):
        return spec.demand.chain
    return Chain(np.array([spec.nominal.arrival_rate]), np.ones((1, 1)))


def solve(spec: EnvSpec, device: torch.device) -> MarkovOptimum:
    chain, steps = chain_of(spec), spec.longest_episode
    longest_queue, previous = most_arrivals(chain.rates.max()) * 3 // 2 + 2, math.inf
    require_small(spec, len(chain.rates), longest_queue * 3 // 2)
    pipelines = Pipelines(spec)
    while True:  # Queues beyond the table are extrapolated. Widen it until that no longer shows in the value.
        values, gpus = _induct(spec, chain, pipelines, longest_queue)
        value = float(values[pipelines.first, 0, 0])
        if longest_queue >= most_arrivals(chain.rates.max() * steps) or math.isclose(value, previous, rel_tol=1e-8):
            return MarkovOptimum(value, TableRule.of(gpus, pipelines, device))
        longest_queue, previous = longest_queue * 3 // 2, value
        require_small(spec, len(chain.rates), longest_queue)


def _induct(spec: EnvSpec, chain: Chain, pipelines: Pipelines, longest_queue: int) -> tuple[Tensor, Tensor]:
    """Return the values [pipelines, regimes, queues] at the start, and the best sizes at each time."""
    revenue, penalty, steps = spec.nominal.job_revenue, spec.nominal.wait_penalty, spec.longest_episode
    queue, shortfalls = torch.arange(longest_queue + 1, dtype=torch.float64), pipelines.shortfalls(longest_queue)
    moves = torch.stack([queue_moves(shortfalls, rate, longest_queue) for rate in chain.rates])  # [regimes, d, q']
    rates, transitions = torch.as_tensor(chain.rates), torch.as_tensor(chain.transitions)

    values = torch.zeros(pipelines.count, len(rates), len(queue), dtype=torch.float64)
    gpus = torch.zeros(steps, *values.shape, dtype=torch.int16)
    for time in reversed(range(steps)):
        # Each job that is left waiting is one that earned no revenue in this step, and is penalised.
        afterwards = transitions @ values - (revenue + penalty) * queue
        worth = torch.einsum("rdq,prq->prd", moves, afterwards).contiguous()
        values = pipelines.best(worth, gpus[time]) + revenue * (queue + rates[:, None])
    return values, gpus


def require_small(spec: EnvSpec, regimes: int, longest_queue: int) -> None:
    cold_start, sizes = spec.cold_start, spec.model.supply.max_gpus - spec.model.supply.min_gpus + 1
    if sizes < 2**15 and cold_start < 64 and sizes**cold_start <= MAX_PIPELINE_CODES:
        pipelines = math.comb(sizes + cold_start - 1, cold_start)
        per_step = regimes * longest_queue * (pipelines * sizes + (pipelines + 10) * longest_queue // 50)
        if spec.longest_episode * (per_step + 20_000 * sizes) <= MAX_CELLS:
            return
    raise NoExactSolution(
        "backward induction needs too large a table; lower env.max_gpus, env.cold_start_s or env.max_steps, "
        "or leave `optimal` and `bayes` out"
    )
