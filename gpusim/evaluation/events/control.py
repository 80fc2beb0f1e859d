"""The controller of the event simulation: the fluid model's rule, supply and step, fed by an engine's reports."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.evaluation import loop
from gpusim.policy.rule import Rule
from gpusim.settings.env import MAX_GPUS
from gpusim.sim.model import Model
from gpusim.sim.params import Params, Value
from gpusim.sim.service import Observation, Served, Service
from gpusim.sim.state import State
from gpusim.sim.step import provision, step
from gpusim.sim.supply import Fleet
from gpusim.sim.supply.prices import Purchases
from gpusim.workloads.demand import EpisodeStart

# `Link.reply` has this order. The first six are for the next step, and the others describe the one that has ended.
REPLIED = (
    *("next_ready", "next_requested", "next_lost", "next_usable", "next_failed", "bad_action"),
    *("ready", "requested", "billed_gpus", "cost", *Purchases._fields, "budget", "queue"),
)


class Report(NamedTuple):
    """One step as an engine saw it. It takes the place of the step's arrivals."""

    jobs: Tensor
    measured: dict[str, Tensor]
    draining: Tensor


@dataclass(frozen=True)
class Reported(Service):
    """This service serves nothing. Its state is the engine's last measurements, typed as the `real` one types them."""

    real: Service

    measurements = property(lambda self: self.real.measurements)
    gauges = property(lambda self: self.real.gauges)

    def initial_load(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        return self.real.initial_load(params, start)

    def init(self, params: Params, load: Value, gpus: Tensor, start: EpisodeStart) -> dict[str, Tensor]:
        obs = self.real.measure(params, self.real.init(params, load, gpus, start), Fleet(gpus, gpus, gpus))
        return {name: obs[name] for name in self.measurements if name != "incoming_jobs"}

    def serve(self, params: Params, state: Any, fleet: Fleet, was_ready: Tensor, arrivals: Any) -> tuple[Any, Served]:
        measured = {name: arrivals.measured[name].to(old.dtype) for name, old in state.items()}
        nothing = torch.zeros_like(arrivals.draining)
        return measured, Served(nothing, nothing, nothing, nothing, nothing, arrivals.draining)

    def measure(self, params: Params, state: dict[str, Tensor], fleet: Fleet) -> dict[str, Tensor]:
        return state | {"ready_gpus": fleet.ready}

    def load(self, job_work: Value, obs: Observation) -> Tensor:
        return self.real.load(job_work, obs)

    def held_gpus(self, state: dict[str, Tensor]) -> Tensor | None:
        return state["busy_slots"] if self.real.holds_gpus else None


class Decided(NamedTuple):
    state: State
    memory: Any  # the rule's memory
    delta: Tensor  # the GPUs to add in the next step


class Constants(NamedTuple):
    settings: Any  # the rule's settings
    params: Params
    warm_up: Tensor  # int32 steps in which the budget is not spent
    stop: Tensor  # int32 step from which the fleet keeps its size


def decide(rule: Rule, model: Model, constants: Constants, state: State, memory: Any) -> tuple[Decided, list[Tensor]]:
    """Return the decision, and the start of a reply, which describes the fleet that it leads to."""
    params, supply, goes_on = constants.params, model.supply, state.time_step < constants.stop
    delta, memory, is_bad = loop.decide(rule, model, params, constants.settings, state, memory)
    delta = torch.where(goes_on, delta, 0)
    fleet = supply.measure(provision(model, params, state, delta)[0])
    lost, usable = torch.zeros_like(delta), torch.full_like(delta, MAX_GPUS)
    if fleet.lost is not None and fleet.usable is not None:  # No work is lost after the end, while the rest is served.
        lost, usable = fleet.lost * goes_on, torch.where(goes_on, fleet.usable, MAX_GPUS)
    failed = torch.zeros_like(delta) if fleet.failed is None else fleet.failed * goes_on
    is_bad = torch.zeros_like(delta) if is_bad is None else is_bad
    return Decided(state, memory, delta), [fleet.ready, fleet.requested, lost, usable, failed, is_bad]


def control_step(
    rule: Rule, model: Model, carry: Decided, constants: Constants, report: Tensor
) -> tuple[Decided, Tensor]:
    """Close the step that `report` [measurements + 1, 1] describes, and decide. Reply with REPLIED and the gauges."""
    measured = dict(zip((*model.service.measurements, "draining"), report.unbind(), strict=True))
    arrivals: Any = Report(measured["incoming_jobs"].int(), measured, measured["draining"])
    state, (_, _, bill) = step(model, constants.params, carry.state, carry.delta, arrivals)
    state = state._replace(budget=torch.where(state.time_step > constants.warm_up, state.budget, carry.state.budget))
    decided, reply = decide(rule, model, constants, state, carry.memory)
    fleet = model.supply.measure(state.supply)
    purchases = bill.purchases or [torch.zeros_like(fleet.ready)] * len(Purchases._fields)
    reply += [fleet.ready, fleet.requested, bill.gpus, bill.cost, *purchases, state.budget, measured["queue_size"]]
    reply += [fleet.ready * measured[name] for name in model.service.gauges]
    return decided, torch.stack([each.double() for each in reply])
