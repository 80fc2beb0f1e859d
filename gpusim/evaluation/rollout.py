"""Run a policy through a scenario and total what happens."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.errors import GpusimError
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.waits import QueueHistory, Waits
from gpusim.policy import Policy
from gpusim.runtime import require_memory
from gpusim.sim.observation import observe
from gpusim.sim.params import Params
from gpusim.sim.service import waiting_jobs
from gpusim.sim.state import State, initial_state
from gpusim.sim.step import step
from gpusim.sim.supply import whole_gpus
from gpusim.workloads.workload import Demand

Totals = dict[str, Tensor]
_SUMS = ("steps", "arrivals", "served", "dropped", "billed", "busy", "changes")
_HISTORY_ELEMENTS = 2**19  # cluster-steps of queue history held at once


@dataclass(frozen=True)
class Rollout:
    totals: Totals  # each [draws], or [candidates, draws]
    waits: Waits | None  # pooled over draws
    timeline: dict[str, Tensor]  # each [steps], of the first draw


@torch.no_grad()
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
    clusters, words = math.prod(shape), 64 + 4 * params.cold_start + (10 * params.max_gpus if params.jobs else 0)
    require_memory((4 * words + 20_000 * details) * clusters, device, "scoring", "lower eval.episodes or eval.draws")
    eager_s = 2.5e-4 + 3e-10 * words * clusters
    runtime = scenario.runtime.expecting(
        eager_s * (scenario.warm_up + scenario.steps) / (3 if params.is_classic else 1)
    )
    advance = runtime.unit(_Step(params, policy, details, timeline), graphs=False)

    waits = None
    if details:
        objective = None if objective_s is None else objective_s / params.step_s
        longest = max(scenario.steps + 1, params.drop_wait)
        waits = Waits(candidates or 1, scenario.draws, longest, objective, params.requests is None, device)

    state = initial_state(params, shape, device, scenario.opening)
    budget, state = state.budget, state._replace(budget=state.budget + math.inf)  # a warm-up is free
    totals, series = _zero_totals(state, details), []
    for first, block in scenario.blocks():
        if first == 0:
            state, totals = state._replace(budget=budget), _after_warm_up(params, state, totals, details)
        held = max(32, _HISTORY_ELEMENTS // clusters)
        for start in range(0, len(block.jobs), held):
            histories, points = [], []
            for index in range(start, min(start + held, len(block.jobs))):
                state, totals, history, point = advance(state, totals, block.at(index))
                histories.append(history)
                points.append(point)
            if first >= 0 and waits is not None:
                waits.add(QueueHistory(*torch.stack(histories).flatten(2).permute(1, 2, 0).contiguous()))
            if first >= 0 and timeline:
                series.append(torch.stack(points))
            if params.is_classic and not totals["running"].any():
                break
        if params.is_classic and not totals["running"].any():
            break

    if totals["bad_action"].any():
        raise GpusimError("the policy gave a NaN or infinite action; check it, or train it again")
    if waits is not None:
        if params.queue_limit is not None:
            waits.add_dropped(totals["dropped"], params.drop_wait)
        waits.finish(totals["steps"].flatten())
    if not params.is_classic:
        _charge_unserved(scenario, totals)
    names = ("load", "requested", "ready", "queue")
    return Rollout(totals, waits, dict(zip(names, torch.cat(series).T, strict=True)) if timeline else {})


@dataclass(frozen=True)
class _Step:
    """Policy, dynamics and totals for one step: the unit that is compiled."""

    params: Params
    policy: Policy
    details: bool
    timeline: bool

    def __call__(self, state: State, totals: Totals, demand: Demand) -> tuple[State, Totals, Tensor, Tensor]:
        params, before, running = self.params, state, totals["running"]
        actions = self.policy(observe(params, state, getattr(self.policy, "reads_features", True)))
        actions = actions.reshape(running.shape)
        state, outcome = step(params, state, whole_gpus(actions, params), demand)
        service = outcome.service

        def counted(value: Tensor) -> Tensor:  # classic episodes end at different times, and are not restarted
            return torch.where(running, value.double(), 0.0) if params.is_classic else value.double()

        added = {"return": outcome.reward}
        if self.details or not params.is_classic:
            added["busy"] = state.busy_slots
        if self.details:
            added |= {"steps": running, "arrivals": state.incoming_jobs, "served": service.served}
            added |= {"billed": service.billed_gpus, "changes": state.active_gpus != before.active_gpus}
            added |= {} if service.dropped is None else {"dropped": service.dropped}
        totals = totals | {name: totals[name] + counted(value) for name, value in added.items()}
        if actions.is_floating_point():
            totals["bad_action"] = totals["bad_action"] | (running & ~actions.isfinite())
        if params.is_classic:
            totals["running"] = running & ~outcome.done

        history = point = running.new_empty(0)
        if self.details:
            totals["unfinished"] = torch.where(running, waiting_jobs(params, state).double(), totals["unfinished"])
            totals["out_of_budget"] = torch.where(running, state.budget <= 0, totals["out_of_budget"])
            admitted = (
                state.incoming_jobs if service.dropped is None else (state.incoming_jobs - service.dropped).relu()
            )
            done = service.served if params.requests is None else state.busy_slots
            backlog = totals["unfinished"] if params.requests is None else state.backlog
            history = torch.stack([counted(admitted), counted(done), backlog, service.capacity.double()])
        if self.timeline:
            load = state.incoming_jobs * (params.job_work / params.slots)
            shown = (load, state.active_gpus, state.ready_gpus, waiting_jobs(params, state))
            point = torch.stack([value.flatten()[0].float() for value in shown])
        return state, totals, history, point


def _zero_totals(state: State, details: bool) -> Totals:
    names = ("return", "busy", "busy_in_warm_up", "inherited", *((*_SUMS, "unfinished") if details else ()))
    totals = {name: torch.zeros_like(state.total_reward) for name in names}
    flags = {name: torch.zeros_like(state.time_step, dtype=torch.bool) for name in ("bad_action", "out_of_budget")}
    return totals | flags | {"running": torch.ones_like(flags["bad_action"])}


def _after_warm_up(params: Params, state: State, warm_up: Totals, details: bool) -> Totals:
    carried = {"busy_in_warm_up": warm_up["busy"], "inherited": waiting_jobs(params, state).double()}
    return _zero_totals(state, details) | carried | {"bad_action": warm_up["bad_action"]}


def _charge_unserved(scenario: Scenario, totals: Totals) -> None:
    """Work that was due but dropped or put off is charged at the GPU price, so that not doing it never saves money."""
    params = scenario.params
    due = torch.as_tensor(scenario.offered_work.sum(0), device=scenario.runtime.device)
    owed = due - totals["busy"] - totals["busy_in_warm_up"]
    totals["unserved_cost"] = torch.where(owed > 1e-9 * due, owed, 0.0) / params.slots * params.gpu_price
    # Jobs held back during the warm-up earn nothing in the scored span.
    totals["return"] = totals["return"] - totals["unserved_cost"] - totals["inherited"] * params.job_revenue
