"""Run a policy through a scenario in the fluid model, and tally what happens."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.utils._pytree import tree_structure

from gpusim.common.errors import GpusimError
from gpusim.common.progress import Advance, ignore
from gpusim.evaluation import loop
from gpusim.evaluation.metrics import Rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.evaluation.scored_step import Carry, Record, Recorded, Totals, names_of_totals, scored_step
from gpusim.evaluation.slo import LateCounter, window_steps
from gpusim.policy import Policy
from gpusim.policy.rule import RulePolicy, as_rule
from gpusim.runtime.memory import require_memory
from gpusim.runtime.scan import Scan
from gpusim.runtime.trees import map_tensors
from gpusim.sim.params import HOUR_S
from gpusim.sim.state import initial_state
from gpusim.sim.waits import Waits
from gpusim.workloads.demand import Arrivals

RETURNS = Recorded()
COUNTS = Recorded(totals=True, late_counts=True)  # These are enough to judge an SLO.
METRICS = Recorded(totals=True, late_counts=True, waits=True)
EVERYTHING = Recorded(totals=True, late_counts=True, waits=True, timeline=True)
WAITS_BYTES = 20_000  # Tallying one latency takes this much memory for each cluster.


def require_scoring_memory(scenario: Scenario, candidates: int = 1, with_waits: bool = True) -> None:
    waits_bytes = WAITS_BYTES * len(scenario.spec.scoring.latencies) ** 2 * with_waits
    needed = (scenario.model.working_bytes + waits_bytes) * candidates * scenario.draws
    require_memory(needed, scenario.runtime.device, "scoring", "lower eval.episodes, eval.draws or tune.candidates")


@torch.inference_mode()
def rollout(
    scenario: Scenario,
    policy: Policy,
    recorded: Recorded = METRICS,
    candidates: int | None = None,
    advance: Advance = ignore,
) -> Rollout:
    """Run the policy. With `candidates`, the batch is [candidates, draws] and every row sees the same arrivals.

    That is how a rule whose settings are tensors [candidates, 1] tries them all at once.
    """
    if candidates is not None and candidates < 1:
        raise GpusimError(f"candidates must be at least 1, not {candidates}")
    policy, params = as_rule(policy).starting_at(scenario.origins, scenario.runtime), scenario.params
    recorded = recorded._replace(late_counts=recorded.late_counts and bool(scenario.slo))
    batch = (scenario.draws,) if candidates is None else (candidates, scenario.draws)
    clusters = math.prod(batch)
    require_scoring_memory(scenario, candidates or 1, recorded.waits)
    scan = _scan_for(scenario, policy, recorded, batch)
    scan.budget.expect(eager_seconds(scenario, clusters))

    carry, constants = _first_carry(scenario, policy, recorded, batch), (policy.settings, policy.limited(params))
    tally, inherited = _Tally(scenario, recorded, carry.running), None
    longest = scenario.piece_steps(clusters, recorded.late_counts or recorded.waits or recorded.timeline)
    if scenario.warm_up:
        warm = carry._replace(state=carry.state._replace(budget=carry.state.budget + math.inf))  # A warm-up is free.
        for arrivals in _pieces(scenario, longest, is_warm_up=True):
            warm, _ = scan(warm, constants, arrivals, batch)
        inherited = warm.totals["unfinished"]
        totals = carry.totals | {"bad_actions": warm.totals["bad_actions"]}
        carry = Carry(warm.state._replace(budget=carry.state.budget), warm.memory, carry.running, totals)
    for arrivals in _pieces(scenario, longest, is_warm_up=False):
        carry, record = scan(carry, constants, arrivals, batch)
        tally.add(record, arrivals)
        advance(len(arrivals.jobs) / scenario.steps)
        if scenario.has_ended(carry.running):
            break

    totals = dict(carry.totals)
    loop.require_good_actions(totals["bad_actions"].any())
    if "work" in totals:
        work_done = totals["work"] + (warm.totals["work"] if scenario.warm_up else 0)
        if (charge := scenario.unserved_cost(work_done)) is not None:
            totals |= {"unserved_cost": charge, "return": totals["return"] - charge}
    if inherited is not None:  # Jobs that were held back during the warm-up earn nothing in the scored span.
        totals["return"] = totals["return"] - inherited * params.job_revenue
    return tally.result(totals)


def eager_seconds(scenario: Scenario, clusters: int) -> float:
    """Estimate roughly how long an eager rollout takes, to decide whether to compile."""
    return (scenario.warm_up + scenario.steps) * (1e-3 + 4e-10 * scenario.model.working_bytes * clusters)


def _scan_for(scenario: Scenario, policy: RulePolicy, recorded: Recorded, batch: tuple[int, ...]) -> Scan:
    """Return the scan that equal rules share in equal models, whatever their settings and the fleet's numbers."""
    rule = policy.rule
    # The waits and the late counts are both tallied from the queue's history, so one scan serves both.
    recorded = recorded._replace(waits=False, late_counts=recorded.late_counts or recorded.waits)
    # Unrolled steps keep the state in registers. Only small ones are unrolled, since compile time grows with each.
    unroll = scenario.unroll if recorded == RETURNS and not rule.reads_features else 1
    key = tree_structure(policy.settings), rule.is_pure or batch  # Only a kernel serves every batch.
    static = rule, scenario.model, recorded
    return Scan.shared(
        scenario.runtime, scored_step, *static, is_pure=rule.is_pure, key=key, unroll=unroll, reads=_read
    )


def _read(carry: Carry) -> tuple[Tensor, Totals]:
    """Return all that a rollout reads of the carry. The rest of it only goes back into the scan."""
    return carry.running, carry.totals


def _first_carry(scenario: Scenario, policy: RulePolicy, recorded: Recorded, batch: tuple[int, ...]) -> Carry:
    model, params = scenario.model, scenario.params
    state, memory = loop.start(model, params, policy, initial_state(model, params, batch, scenario.start))
    names = ["return", "bad_actions", *["work", "unfinished"] * (recorded.totals or scenario.charges_unserved)]
    totals = {name: torch.zeros_like(state.total_reward) for name in names + names_of_totals(model) * recorded.totals}
    return Carry(state, memory, torch.ones_like(state.total_reward), totals)


def _pieces(scenario: Scenario, longest: int, is_warm_up: bool) -> Iterator[Arrivals]:
    for first, block in scenario.blocks():
        if (first < 0) == is_warm_up:
            yield from (block.at(slice(start, start + longest)) for start in range(0, len(block.jobs), longest))


class _Tally:
    """A tally takes the steps' records a piece at a time, so that memory does not grow with steps x clusters."""

    def __init__(self, scenario: Scenario, recorded: Recorded, like: Tensor) -> None:
        self.scoring, self.params, zeros = scenario.spec.scoring, scenario.params, torch.zeros_like(like).flatten()
        self.late = [
            LateCounter(target, self.scoring.latencies[target.latency], scenario.model.step_s, scenario.steps, zeros)
            for target in (scenario.slo if recorded.late_counts else ())
        ]
        self.latencies: dict[str, Waits] = {}
        if recorded.waits:
            longest = max(scenario.steps + 1, self.scoring.drop_wait)
            hour, groups = window_steps(HOUR_S, scenario.model.step_s, scenario.steps), len(zeros) // scenario.draws
            by_hour = recorded.timeline and scenario.per == "span" and not scenario.parallel_windows
            hours = (-(-scenario.steps // hour), hour) if by_hour else None
            for name, kind in self.scoring.latencies.items():
                self.latencies[name] = kind(groups, scenario.draws, longest, zeros.device, hours)
        self.points: list[dict[str, Tensor]] = []
        self.scenario, self.steps = scenario, 0

    def add(self, record: Record, arrivals: Arrivals) -> None:
        if record.queue is not None:
            histories = {"wait": record.queue}
            if self.scoring.histories:
                histories |= self.scoring.histories(self.params, record.queue, record.latency, arrivals)
            histories, dropped = map_tensors(lambda each: each.flatten(1), (histories, record.dropped))
            for counts in self.late:
                counts.add(histories[counts.latency], dropped)
            for name, waits in self.latencies.items():
                if dropped is not None:
                    waits.add_dropped(dropped, self.scoring.drop_wait)
                waits.add(histories[name])
            if isinstance(self.scenario, Span) and (setbacks := self.scenario.setbacks(record.latency, self.steps)):
                for counts in self.late:
                    counts.add_setbacks(setbacks)
                for waits in self.latencies.values():
                    waits.add_setbacks(setbacks)
        self.steps += len(arrivals.jobs)
        if record.point is not None:
            self.points.append(map_tensors(lambda each: each[..., 0].reshape(len(each), -1).clone(), record.point))

    def result(self, totals: Totals) -> Rollout:
        for waits in self.latencies.values():
            waits.finish(totals["steps"].flatten())
        timeline = map_tensors(lambda *pieces: torch.cat(pieces), *self.points) if self.points else {}
        return Rollout(self.params, totals, [each.counts for each in self.late], self.latencies, timeline)
