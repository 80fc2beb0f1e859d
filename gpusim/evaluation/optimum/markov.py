"""The optimum with a cold start and regimes, by backward induction over (time, pipeline, regime, queue).

A pipeline holds the GPUs that will be ready within 1, 2, ... steps, up to the cold start, and so never falls.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpusim.evaluation.optimum.queue import NoExactSolution, most_arrivals, queue_moves
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.demand import EpisodeStart
from gpusim.workloads.regimes import Chain, RegimeDemand

MAX_CELLS = 3_000_000_000  # The induction tries at most this many states times actions, over all time steps.
MAX_PIPELINE_CODES = 2**22


@dataclass(frozen=True, eq=False)
class _Table(Rule):
    """A table of the best actions. An observation hides most of a long pipeline, so the rule's memory follows it."""

    gpus: Tensor  # int16 [time, pipeline, regime, queue] the best fleet's GPUs above the smallest
    index_of: Tensor  # int64 [codes] a pipeline's row, by its digits in base `sizes`
    cold_start: int
    min_gpus: int
    sizes: int
    is_pure = False

    def init(self, settings: None, obs: Observation) -> tuple[Tensor, ...]:
        return (obs["active_gpus"],) * self.cold_start

    def act(self, settings: None, memory: tuple[Tensor, ...], obs: Observation) -> tuple[Tensor, tuple[Tensor, ...]]:
        active, (steps, _, _, queues) = obs["active_gpus"], self.gpus.shape
        pipeline = (*(torch.minimum(gpus, active) for gpus in memory[1:]), active)[: self.cold_start]
        code = zeros = torch.zeros_like(active)
        for gpus in pipeline:
            code = code * self.sizes + (gpus - self.min_gpus)
        time, queue = obs["time_step"].clamp_max(steps - 1), obs["queue_size"].clamp_max(queues - 1)
        wanted = self.gpus[time, self.index_of[code], obs.get("regime", zeros), queue].int() + self.min_gpus
        return wanted - active, pipeline


class MarkovOptimum(RulePolicy):
    def __init__(self, value: float, table: _Table) -> None:
        super().__init__(table, None)
        self.value = value


def solve(spec: EnvSpec, device: torch.device) -> MarkovOptimum:
    params, supply, steps = spec.nominal, spec.model.supply, spec.longest_episode
    steady = Chain(np.array([params.arrival_rate]), np.ones((1, 1)))
    chain = spec.demand.chain if isinstance(spec.demand, RegimeDemand) else steady
    sizes = supply.max_gpus - supply.min_gpus + 1
    longest_queue, previous = most_arrivals(chain.rates.max()) * 3 // 2 + 2, math.inf
    _require_small(steps, spec.cold_start, sizes, len(chain.rates), longest_queue * 3 // 2)

    rows = list(itertools.combinations_with_replacement(range(sizes), spec.cold_start))
    pipelines = torch.tensor(rows, dtype=torch.int64).view(len(rows), -1)  # [pipelines, cold start]
    digits = sizes ** torch.arange(spec.cold_start).flip(0)
    index_of = torch.zeros(sizes**spec.cold_start, dtype=torch.int64)
    index_of[pipelines @ digits] = torch.arange(len(rows))
    # A pipeline moves as in `OnDemand.provision`. `ready` and `following` are [actions, pipelines].
    actions = torch.arange(sizes)[:, None, None].expand(-1, len(rows), 1)
    shifted = torch.cat([torch.minimum(pipelines, actions), actions], 2)
    ready, following = shifted[..., 0], index_of[(shifted[..., 1:] * digits).sum(2)]

    initial = supply.measure(
        supply.init(spec.params, params.arrival_rate, torch.zeros(1, dtype=torch.int32), EpisodeStart())
    ).requested
    first = index_of[((initial - supply.min_gpus) * digits).sum()]
    while True:  # Queues beyond the table are extrapolated. Widen it until that no longer shows in the value.
        values, gpus = _induct(spec, chain, steps, longest_queue, ready, following)
        value = float(values[first, 0, 0])
        if longest_queue >= most_arrivals(chain.rates.max() * steps) or math.isclose(value, previous, rel_tol=1e-8):
            table = _Table(gpus.to(device), index_of.to(device), spec.cold_start, supply.min_gpus, sizes)
            return MarkovOptimum(value, table)
        longest_queue, previous = longest_queue * 3 // 2, value
        _require_small(steps, spec.cold_start, sizes, len(chain.rates), longest_queue)


def _induct(
    spec: EnvSpec, chain: Chain, steps: int, longest_queue: int, ready: Tensor, following: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the values [pipelines, regimes, queues] at the start, and the best actions at each time."""
    revenue, price, penalty = spec.nominal.job_revenue, spec.nominal.gpu_price, spec.nominal.wait_penalty
    (sizes, pipelines), least = ready.shape, spec.model.supply.min_gpus
    queue = torch.arange(longest_queue + 1, dtype=torch.float64)
    shortfall = torch.arange(1 - sizes, longest_queue + 1) - least  # the queue less the ready GPUs
    moves = torch.stack([queue_moves(shortfall, rate, longest_queue) for rate in chain.rates])  # [regimes, d, q']
    rates, transitions = torch.as_tensor(chain.rates), torch.as_tensor(chain.transitions)

    values = torch.zeros(pipelines, len(rates), len(queue), dtype=torch.float64)
    gpus = torch.zeros(steps, *values.shape, dtype=torch.int16)
    for time in reversed(range(steps)):
        # Each job that is left waiting is one that earned no revenue in this step, and is penalised.
        afterwards = transitions @ values - (revenue + penalty) * queue
        worth = torch.einsum("rdq,prq->prd", moves, afterwards).contiguous()
        by_ready = worth.unfold(2, len(queue), 1)  # [pipelines, regimes, most ready GPUs first, queues]
        best = torch.full_like(values, -math.inf)
        for action in range(sizes):
            tried = by_ready[following[action], :, sizes - 1 - ready[action]].sub_(price * (action + least))
            gpus[time].masked_fill_(tried > best, action)
            torch.maximum(best, tried, out=best)
        values = best + revenue * (queue + rates[:, None])
    return values, gpus


def _require_small(steps: int, cold_start: int, sizes: int, regimes: int, longest_queue: int) -> None:
    if sizes < 2**15 and cold_start < 64 and sizes**cold_start <= MAX_PIPELINE_CODES:
        pipelines = math.comb(sizes + cold_start - 1, cold_start)
        per_step = regimes * longest_queue * (pipelines * sizes + (pipelines + 10) * longest_queue // 50)
        if steps * (per_step + 20_000 * sizes) <= MAX_CELLS:
            return
    raise NoExactSolution(
        "the exact optimum needs too large a table; lower env.max_gpus, env.cold_start_s or env.max_steps, "
        "or leave `optimal` out"
    )
