"""Run a policy through a scenario and total what happens."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.errors import GpusimError
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.waits import QueueHistory, Waits
from gpusim.policy import Policy
from gpusim.runtime import require_memory
from gpusim.sim.load import load_gpus
from gpusim.sim.observation import observe
from gpusim.sim.params import UNSERVED_PRICE_FACTOR, Params
from gpusim.sim.service import waiting_jobs, waiting_slots
from gpusim.sim.state import State, initial_state
from gpusim.sim.step import step
from gpusim.sim.supply import is_broke, whole_gpus
from gpusim.workloads.workload import Demand

Totals = dict[str, Tensor]
TIMELINE = ("load", "requested", "ready", "queue")
_DETAILS = ("steps", "arrivals", "dropped", "billed", "changes", "unfinished")
_HISTORY_ELEMENTS = 2**21  # cluster-steps of queue history held at once
_SHORT_S = 5.0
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
    params, device = scenario.params, scenario.runtime.device
    shape = (scenario.draws,) if candidates is None else (candidates, scenario.draws)
    clusters = math.prod(shape)
    needed = (params.working_bytes + _WAITS_BYTES * details) * clusters
    require_memory(needed, device, "scoring", "lower eval.episodes, eval.draws or tune.candidates")
    eager_s = (scenario.warm_up + scenario.steps) * (5e-4 + 1e-10 * params.working_bytes * clusters)
    eager = _Step(params, policy, details, timeline)
    # Every rollout is traced afresh, so even compile=true leaves short ones eager.
    compiled = eager if eager_s < _SHORT_S else scenario.runtime.expecting(eager_s / 2).unit(eager, graphs=False)

    state = initial_state(params, shape, device, scenario.opening)
    if not getattr(policy, "reads_features", True):
        state = state._replace(load_averages=None)
    budget, state = state.budget, state._replace(budget=state.budget + math.inf)  # a warm-up is free
    totals, series, advance = _zero_totals(state, details), [], eager
    waits = _new_waits(scenario, candidates or 1, objective_s) if details else None
    for first, demand in _pieces(scenario, 16 if params.is_classic else max(32, _HISTORY_ELEMENTS // clusters)):
        if first == 0:
            state, totals = state._replace(budget=budget), _after_warm_up(params, state, totals, details)
        histories, points = [], []
        for index in range(len(demand.jobs)):
            state, totals, history, point = advance(state, totals, demand.at(index))
            advance = compiled  # type: ignore[assignment]  # a policy sets up its memory in the first step
            histories.append(history)
            points.append(point)
        if first >= 0 and waits is not None:
            waits.add(
                QueueHistory(*(torch.stack(each).flatten(1).T.contiguous() for each in zip(*histories, strict=True)))
            )
        if first >= 0 and timeline:
            series.append(torch.stack(points))
        if params.is_classic and not totals["running"].any():
            break
    _finish(scenario, totals, waits)
    return Rollout(totals, waits, torch.cat(series) if timeline else None)


@dataclass(frozen=True)
class _Step:
    """Policy, dynamics and totals for one step: the unit that is compiled."""

    params: Params
    policy: Policy
    details: bool
    timeline: bool

    def __call__(
        self, state: State, totals: Totals, demand: Demand
    ) -> tuple[State, Totals, tuple[Tensor, ...], Tensor]:
        params, before, running = self.params, state, totals["running"]
        actions = self.policy(observe(params, state, getattr(self.policy, "reads_features", True)))
        actions = actions.reshape(running.shape)
        state, outcome = step(params, state, whole_gpus(actions, params), demand)
        service = outcome.service

        def counted(value: Tensor) -> Tensor:  # classic episodes end at different times, and are not restarted
            return value * running if params.is_classic else value

        added = {"return": outcome.reward}
        if self.details or not params.is_classic:
            added["busy"] = state.busy_slots
        if self.details:
            added |= {"steps": running, "arrivals": state.incoming_jobs, "billed": service.billed_gpus}
            added |= {"changes": state.active_gpus != before.active_gpus}
            added |= {} if service.dropped is None else {"dropped": service.dropped}
        totals = totals | {name: totals[name] + counted(value) for name, value in added.items()}
        if actions.is_floating_point():
            totals["bad_action"] = totals["bad_action"] | counted(~actions.isfinite())

        history: tuple[Tensor, ...] = ()
        if self.details:
            for name, last in (
                ("unfinished", waiting_jobs(params, state).double()),
                ("out_of_budget", is_broke(params, state)),
            ):
                totals[name] = torch.where(running, last, totals[name]) if params.is_classic else last
            admitted = (
                state.incoming_jobs if service.dropped is None else (state.incoming_jobs - service.dropped).relu()
            )
            done = service.served if params.requests is None else state.busy_slots
            backlog = totals["unfinished"] if params.requests is None else state.backlog
            history = tuple(each.double() for each in (counted(admitted), counted(done), backlog, service.capacity))
        if params.is_classic:
            totals["running"] = running & ~outcome.done
        return state, totals, history, self._point(state) if self.timeline else running

    def _point(self, state: State) -> Tensor:
        load = load_gpus(self.params, state.incoming_jobs, state.busy_slots, waiting_slots(self.params, state))
        shown = (load, state.active_gpus, state.ready_gpus, waiting_jobs(self.params, state))
        return torch.stack([value[..., 0].float() for value in shown]).reshape(len(TIMELINE), -1)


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
    names = ("return", "busy", "busy_in_warm_up", "inherited", *(_DETAILS if details else ()))
    totals = {name: torch.zeros_like(state.total_reward) for name in names}
    flags = {name: torch.zeros_like(state.time_step, dtype=torch.bool) for name in ("bad_action", "out_of_budget")}
    return totals | flags | {"running": torch.ones_like(flags["bad_action"])}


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
