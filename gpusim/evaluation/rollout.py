"""Run a policy through a scenario, and tally what happens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_structure

from gpusim.common.errors import GpusimError
from gpusim.common.progress import Advance, ignore
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.evaluation.scored_step import (
    FINAL_TOTALS,
    SUMMED_TOTALS,
    Carry,
    Record,
    TimelinePoint,
    Totals,
    Wanted,
    scored_step,
    see,
)
from gpusim.evaluation.slo import LateCounts, window_steps
from gpusim.policy import Policy
from gpusim.policy.rule import RulePolicy, as_rule
from gpusim.runtime.memory import require_memory
from gpusim.runtime.scan import Scan
from gpusim.runtime.trees import map_tensors
from gpusim.sim.params import HOUR_S
from gpusim.sim.state import initial_state, measure, with_averages
from gpusim.sim.supply.prices import Purchases
from gpusim.sim.waits import Waits
from gpusim.workloads.demand import Arrivals

RETURNS = Wanted()
COUNTS = Wanted(totals=True, late_counts=True)  # enough to judge an objective
FIGURES = Wanted(totals=True, late_counts=True, waits=True)
EVERYTHING = Wanted(totals=True, late_counts=True, waits=True, timeline=True)
WAITS_BYTES = 20_000  # for each cluster
KEPT_SCANS = 32


@dataclass(frozen=True)
class Rollout:
    totals: Totals  # each [draws], or [candidates, draws]
    late: list[LateCounts]  # for each target of the objective
    latencies: dict[str, Waits]  # pooled over draws; empty unless waits are wanted
    timeline: TimelinePoint | None  # each [steps, candidates], of the first draw


def require_scoring_memory(scenario: Scenario, candidates: int = 1, with_waits: bool = True) -> None:
    waits_bytes = WAITS_BYTES * len(scenario.spec.scoring.latencies) ** 2 * with_waits
    needed = (scenario.params.working_bytes + waits_bytes) * candidates * scenario.draws
    require_memory(needed, scenario.runtime.device, "scoring", "lower eval.episodes, eval.draws or tune.candidates")


@torch.inference_mode()
def rollout(
    scenario: Scenario,
    policy: Policy,
    wanted: Wanted = FIGURES,
    candidates: int | None = None,
    advance: Advance = ignore,
) -> Rollout:
    """With `candidates`, the batch is [candidates, draws] and every row sees the same arrivals.

    That is how a rule whose settings are tensors [candidates, 1] tries them all at once.
    """
    if candidates is not None and candidates < 1:
        raise GpusimError(f"candidates must be at least 1, not {candidates}")
    policy, params = as_rule(policy).starting_at(scenario.origins), scenario.params
    wanted = wanted._replace(late_counts=wanted.late_counts and bool(scenario.objective))
    batch = (scenario.draws,) if candidates is None else (candidates, scenario.draws)
    clusters = math.prod(batch)
    require_scoring_memory(scenario, candidates or 1, wanted.waits)
    scan = _scan_for(scenario, policy, wanted)
    scan.expect(scenario.warm_up + scenario.steps, eager_s=eager_step_s(scenario, clusters))

    carry, constants = (
        _first_carry(scenario, policy, wanted, batch),
        (policy.settings, policy.limited(params).per_cluster()),
    )
    tally, inherited = _Tally(scenario, wanted, carry.running), None
    if scenario.warm_up:
        warm = carry._replace(state=carry.state._replace(budget=carry.state.budget + math.inf))  # a warm-up is free
        for arrivals in _pieces(scenario, clusters, is_warm_up=True):
            warm, _ = scan(warm, constants, arrivals, batch)
        inherited = measure(params, warm.state)["queue_size"].double()
        totals = carry.totals | {"bad_actions": warm.totals["bad_actions"]}
        carry = Carry(warm.state._replace(budget=carry.state.budget), warm.memory, carry.running, totals)
    for arrivals in _pieces(scenario, clusters, is_warm_up=False):
        carry, record = scan(carry, constants, arrivals, batch)
        tally.add(record, arrivals)
        advance(len(arrivals.jobs) / scenario.steps)
        if scenario.has_ended(carry.running):
            break

    totals = dict(carry.totals)
    if totals["bad_actions"].any():
        raise GpusimError("the policy gave a NaN or infinite action; check it, or train it again")
    if "work" in totals:
        work_done = totals["work"] + (warm.totals["work"] if scenario.warm_up else 0)
        if (charge := scenario.unserved_cost(work_done)) is not None:
            totals |= {"unserved_cost": charge, "return": totals["return"] - charge}
    if inherited is not None:  # jobs held back during the warm-up earn nothing in the scored span
        totals["return"] = totals["return"] - inherited * params.job_revenue
    return tally.result(totals)


def eager_step_s(scenario: Scenario, clusters: int) -> float:
    """A rough estimate, for deciding whether to compile."""
    return 1e-3 + 4e-10 * scenario.params.working_bytes * clusters


def _scan_for(scenario: Scenario, policy: RulePolicy, wanted: Wanted) -> Scan:
    """Equal rules share a scan, so that a second batch of candidates compiles nothing."""
    rule, scans = policy.rule, scenario.scans
    wanted = wanted._replace(waits=False, late_counts=wanted.late_counts or wanted.waits)  # one record serves both
    key = (rule, tree_structure(policy.settings), wanted, *policy.limited(scenario.params).per_cluster())
    if key not in scans:
        if len(scans) == KEPT_SCANS:
            del scans[next(iter(scans))]
        # Unrolled steps keep the state in registers. Only small ones are unrolled, since compile time grows with each.
        unroll = scenario.unroll if wanted == RETURNS and not rule.reads_features else 1
        body = partial(scored_step, rule, scenario.spec.params, wanted)
        scans[key] = Scan(scenario.runtime, body, is_pure=rule.is_pure, unroll=unroll)
    return scans[key]


def _first_carry(scenario: Scenario, policy: RulePolicy, wanted: Wanted, batch: tuple[int, ...]) -> Carry:
    state = initial_state(scenario.params, batch, scenario.runtime.device, scenario.start)
    if not policy.reads_features:
        state = with_averages(state, None)
    memory = policy.rule.init(policy.settings, see(policy.rule, scenario.params, state))
    names = ["return", "bad_actions", *["work"] * (wanted.totals or scenario.charges_unserved)]
    names += [*SUMMED_TOTALS, *FINAL_TOTALS] * wanted.totals
    names += Purchases._fields * (wanted.totals and scenario.params.supply.prices is not None)
    names += ["cached", "ready_gpus"] * (wanted.totals and "kv_usage" in scenario.params.service.metrics)
    totals = {name: torch.zeros_like(state.total_reward) for name in names}
    return Carry(state, memory, torch.ones_like(state.total_reward), totals)


def _pieces(scenario: Scenario, clusters: int, is_warm_up: bool) -> Iterator[Arrivals]:
    longest = scenario.piece_steps(clusters)
    for first, block in scenario.blocks():
        if (first < 0) == is_warm_up:
            yield from (block.at(slice(start, start + longest)) for start in range(0, len(block.jobs), longest))


class _Tally:
    """Takes the scan's outputs a piece at a time, so that memory does not grow with steps x clusters."""

    def __init__(self, scenario: Scenario, wanted: Wanted, like: Tensor) -> None:
        self.scoring, self.params, zeros = scenario.spec.scoring, scenario.params, torch.zeros_like(like).flatten()
        self.late = [
            LateCounts(target, self.scoring.latencies[target.metric], scenario.params.step_s, scenario.steps, zeros)
            for target in (scenario.objective if wanted.late_counts else ())
        ]
        self.latencies: dict[str, Waits] = {}
        if wanted.waits:
            longest = max(scenario.steps + 1, self.scoring.drop_wait)
            hour, groups = window_steps(HOUR_S, scenario.params.step_s, scenario.steps), len(zeros) // scenario.draws
            by_hour = wanted.timeline and scenario.per == "span" and not scenario.parallel_windows
            hours = (-(-scenario.steps // hour), hour) if by_hour else None
            for name, kind in self.scoring.latencies.items():
                self.latencies[name] = kind(groups, scenario.draws, longest, zeros.device, hours)
        self.points: list[TimelinePoint] = []
        self.scenario, self.steps = scenario, 0

    def add(self, record: Record, arrivals: Arrivals) -> None:
        if record.queue is not None:
            histories = {"wait": record.queue}
            if self.scoring.tokens:
                histories |= self.scoring.tokens.histories(self.params, record.queue, record.latency, arrivals)
            histories, dropped = map_tensors(lambda each: each.flatten(1), (histories, record.dropped))
            for counts in self.late:
                counts.add(histories[counts.metric], dropped)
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
        timeline = map_tensors(lambda *pieces: torch.cat(pieces), *self.points) if self.points else None
        return Rollout(totals, self.late, self.latencies, timeline)
