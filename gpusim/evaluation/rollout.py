"""Run a policy through a scenario and total what happens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.errors import GpusimError
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.stepper import FUSED_STEPS, Totals
from gpusim.evaluation.waits import QueueHistory, Waits
from gpusim.policy import Policy
from gpusim.runtime.memory import require_memory
from gpusim.sim.params import UNSERVED_PRICE_FACTOR, Params
from gpusim.sim.service import waiting_jobs
from gpusim.sim.state import State, initial_state
from gpusim.workloads.workload import Demand

_DETAILS = ("steps", "arrivals", "dropped", "billed", "changes", "unfinished", "out_of_budget")
_HISTORY_ELEMENTS = 2**21  # cluster-steps of queue history held at once
_WAITS_BYTES = 20_000  # a cluster


@dataclass(frozen=True)
class Rollout:
    totals: Totals  # each [draws], or [candidates, draws]
    waits: Waits | None  # pooled over draws
    timeline: Tensor | None  # [steps, TIMELINE, candidates], of the first draw


@torch.inference_mode()
def rollout(
    scenario: Scenario,
    policy: Policy,
    *,
    candidates: int | None = None,
    details: bool = True,
    objective_s: float | None = None,
    timeline: bool = False,
) -> Rollout:
    """Totals always hold `return`. `details` adds the waits and every other total.

    With `candidates`, the batch is [candidates, draws] and every row sees the same arrivals: that is how a rule whose
    settings are tensors [candidates, 1] tries them all at once.
    """
    if candidates is not None and candidates < 1:
        raise GpusimError(f"candidates must be at least 1, not {candidates}")
    params, device = scenario.params, scenario.runtime.device
    shape = (scenario.draws,) if candidates is None else (candidates, scenario.draws)
    clusters = math.prod(shape)
    needed = (params.working_bytes + _WAITS_BYTES * details) * clusters
    require_memory(needed, device, "scoring", "lower eval.episodes, eval.draws or tune.candidates")
    eager_s = (scenario.warm_up + scenario.steps) * (5e-4 + 1e-10 * params.working_bytes * clusters)
    stepper = scenario.stepper(policy, shape, details, timeline)

    state = initial_state(params, shape, device, scenario.opening)
    if not stepper.reads_features:
        state = state._replace(load_averages=None)
    budget, state = state.budget, state._replace(budget=state.budget + math.inf)  # a warm-up is free
    stepper.prepare(scenario.runtime, state, eager_s)
    totals, series = _zero_totals(state, details), []
    waits = _new_waits(scenario, candidates or 1, objective_s) if details else None
    longest = 2 * FUSED_STEPS if params.is_classic else max(32, _HISTORY_ELEMENTS // clusters)
    for first, demand in _pieces(scenario, longest):
        if first == 0:
            state, totals = state._replace(budget=budget), _after_warm_up(params, state, totals, details)
        state, totals, records = stepper.advance(state, totals, demand)
        histories, points = zip(*records, strict=True)
        if first >= 0 and waits is not None:
            waits.add(
                QueueHistory(*(torch.stack(each).flatten(1).T.contiguous() for each in zip(*histories, strict=True)))
            )
        if first >= 0 and timeline:
            series.append(torch.stack(points))
        if params.is_classic and totals["running"].sum() == 0:
            break
    _finish(scenario, totals, waits)
    return Rollout(totals, waits, torch.cat(series) if timeline else None)


def _pieces(scenario: Scenario, longest: int) -> Iterator[tuple[int, Demand]]:
    for first, block in scenario.blocks():
        for start in range(0, len(block.jobs), longest):
            yield first + start, block.at(slice(start, start + longest))


def _new_waits(scenario: Scenario, groups: int, objective_s: float | None) -> Waits:
    params = scenario.params
    objective = None if objective_s is None else objective_s / params.step_s
    longest = max(scenario.steps + 1, params.drop_wait)
    return Waits(groups, scenario.draws, longest, objective, params.requests is None, scenario.runtime.device)


def _zero_totals(state: State, details: bool) -> Totals:
    names = ("return", "busy", "busy_in_warm_up", "inherited", "bad_action", *(_DETAILS if details else ()))
    totals = {name: torch.zeros_like(state.total_reward) for name in names}
    return totals | {"running": torch.ones_like(state.total_reward)}


def _after_warm_up(params: Params, state: State, warm_up: Totals, details: bool) -> Totals:
    carried = {"busy_in_warm_up": warm_up["busy"], "inherited": waiting_jobs(params, state).double()}
    return _zero_totals(state, details) | carried | {"bad_action": warm_up["bad_action"]}


def _finish(scenario: Scenario, totals: Totals, waits: Waits | None) -> None:
    params = scenario.params
    if totals["bad_action"].any():
        raise GpusimError("the policy gave a NaN or infinite action; check it, or train it again")
    if waits is not None:
        if params.queue_limit is not None:
            waits.add_dropped(totals["dropped"], params.drop_wait)
        waits.finish(totals["steps"].flatten())
    if params.is_classic:
        return
    # Work that was due but dropped or put off is charged, so that not doing it is no saving.
    due = torch.as_tensor(scenario.offered_work.sum(0), device=scenario.runtime.device)
    owed = due - totals["busy"] - totals["busy_in_warm_up"]
    owed_gpu_steps = torch.where(owed > 1e-9 * due, owed, 0.0) / params.slots
    totals["unserved_cost"] = owed_gpu_steps * (UNSERVED_PRICE_FACTOR * params.gpu_price)
    # Jobs held back during the warm-up earn nothing in the scored span.
    totals["return"] = totals["return"] - totals["unserved_cost"] - totals["inherited"] * params.job_revenue
