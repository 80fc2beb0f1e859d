"""The controller's side of the replay: the same rule, supply and step as in the scan, fed by an engine's reports."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.evaluation.scored_step import see
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.settings.env import MAX_GPUS
from gpusim.sim.params import Params, Value
from gpusim.sim.service import Observation, Served, Service
from gpusim.sim.state import State, initial_state, measure, with_averages
from gpusim.sim.step import is_finite, step, whole_gpus
from gpusim.sim.supply import Fleet
from gpusim.sim.supply.prices import Purchases
from gpusim.workloads.demand import EpisodeStart

# The order of `Link.reply`. The first four are for the next step, and the others describe the one that has ended.
REPLIED = (
    *("next_ready", "next_requested", "next_lost", "next_usable"),
    *("ready", "requested", "billed", "cost", *Purchases._fields, "budget", "queue", "cached", "bad_action"),
)


class Report(NamedTuple):
    """One step as an engine saw it. It takes the place of the step's arrivals."""

    jobs: Tensor
    measured: dict[str, Tensor]
    draining: Tensor


class Reported(Service):
    """It serves nothing itself. Its state is the engine's last measurements, in the types that `service` gives them."""

    def __init__(self, service: Service, holds_gpus: bool) -> None:
        self.slots, self.job_work, self.waiting_work = service.slots, service.job_work, service.waiting_work
        self.service, self.holds_gpus, self.metrics = service, holds_gpus, service.metrics

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> Any:
        raise NotImplementedError("the real service opens a run: see `opening_state`")

    def serve(self, params: Params, state: Any, fleet: Fleet, was_ready: Tensor, arrivals: Any) -> tuple[Any, Served]:
        measured = {name: arrivals.measured[name].to(old.dtype) for name, old in state.items()}
        nothing = torch.zeros_like(arrivals.draining)
        return measured, Served(nothing, nothing, nothing, nothing, nothing, arrivals.draining)

    def measure(self, params: Params, state: dict[str, Tensor], fleet: Fleet) -> dict[str, Tensor]:
        return state | {"ready_gpus": fleet.ready}

    def load(self, obs: Observation) -> Tensor:
        return self.service.load(obs)

    def held_gpus(self, state: dict[str, Tensor]) -> Tensor | None:
        return state["busy_slots"] if self.holds_gpus else None


class Decided(NamedTuple):
    state: State
    memory: Any  # the rule's
    delta: Tensor  # for the next step


class Constants(NamedTuple):
    settings: Any  # the rule's
    warm_up: Tensor  # int32 steps, in which the budget is not spent
    stop: Tensor  # int32 the step from which the fleet keeps its size


def as_reported(params: Params, device: torch.device, start: EpisodeStart) -> Params:
    holds_gpus = params.service.held_gpus(initial_state(params, (1,), device, start).service) is not None
    return params._replace(service=Reported(params.service, holds_gpus))


def opening_state(params: Params, policy: RulePolicy, device: torch.device, start: EpisodeStart) -> State:
    """That of the real service, as `Reported` holds it."""
    state = initial_state(params, (1,), device, start)
    obs = measure(params, state)
    state = state._replace(service={name: obs[name] for name in params.service.metrics[1:]})
    return state if policy.reads_features else with_averages(state, None)


def decide(
    rule: Rule, params: Params, state: State, memory: Any, constants: Constants
) -> tuple[Decided, Fleet, Tensor]:
    """-> the decision, the fleet that it leads to in the next step, and whether the action was NaN or infinite."""
    actions, memory = rule.act(constants.settings, memory, see(rule, params, state))
    goes_on = state.time_step < constants.stop
    delta = torch.where(goes_on, whole_gpus(actions, params), 0)
    supply = params.supply.provision(params, state.supply, delta, params.service.held_gpus(state.service), state.budget)
    fleet = params.supply.measure(supply)
    if fleet.lost is not None and fleet.usable is not None:  # No work is lost after the end, while the rest is served.
        fleet = fleet._replace(lost=fleet.lost * goes_on, usable=torch.where(goes_on, fleet.usable, MAX_GPUS))
    return Decided(state, memory, delta), fleet, ~is_finite(actions.double())


def for_engine(fleet: Fleet) -> tuple[Tensor, ...]:
    """How a reply begins."""
    if fleet.lost is None or fleet.usable is None:
        return fleet.ready, fleet.requested, torch.zeros_like(fleet.ready), torch.full_like(fleet.ready, MAX_GPUS)
    return fleet.ready, fleet.requested, fleet.lost, fleet.usable


def control_step(
    rule: Rule, params: Params, carry: Decided, constants: Constants, report: Tensor
) -> tuple[Decided, Tensor]:
    """Close the step that `report` [metrics + 1, 1] describes, and decide on the next -> the reply [REPLIED, 1]."""
    measured = dict(zip((*params.service.metrics, "draining"), report.unbind(), strict=True))
    arrivals: Any = Report(measured["incoming_jobs"].int(), measured, measured["draining"])
    state, outcome = step(params, carry.state, carry.delta, arrivals)
    state = state._replace(budget=torch.where(state.time_step > constants.warm_up, state.budget, carry.state.budget))
    decided, coming, is_bad = decide(rule, params, state, carry.memory, constants)
    fleet = params.supply.measure(state.supply)
    bill, nothing = outcome.bill, torch.zeros_like(fleet.ready)
    purchases = bill.purchases or [nothing] * len(Purchases._fields)
    reply = (*for_engine(coming), fleet.ready, fleet.requested, bill.gpus, bill.cost, *purchases, state.budget)
    cached = fleet.ready * measured.get("kv_usage", 0.0)
    return decided, torch.stack([each.double() for each in (*reply, measured["queue_size"], cached, is_bad)])
