"""One step of a rule in the fluid model, with the running totals. Scoring and tuning run it with `Scan`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.evaluation.loop import decide
from gpusim.policy.rule import Rule
from gpusim.sim.model import Model
from gpusim.sim.params import Params, is_broke
from gpusim.sim.state import State, measure
from gpusim.sim.step import episode_ends, step
from gpusim.sim.supply.prices import Purchases
from gpusim.sim.waits import QueueHistory
from gpusim.workloads.demand import Arrivals

Totals = dict[str, Tensor]  # Each is float64 [*B].


class Recorded(NamedTuple):
    """What a rollout records besides the return. What is not recorded is not computed."""

    totals: bool = False  # the cost and the other totals
    late_counts: bool = False  # the requests that miss the scenario's SLO
    waits: bool = False  # the histogram of each latency
    timeline: bool = False


class Carry(NamedTuple):
    state: State
    memory: Any  # the rule's memory
    running: Tensor  # float64 [*B] 1 until the episode ends, after which it is not restarted
    totals: Totals


class Record(NamedTuple):
    """One step's outputs. Each is [*B], or None if it is not recorded."""

    queue: QueueHistory | None
    dropped: Tensor | None
    latency: Any  # `Served.latency`
    point: dict[str, Tensor] | None  # the values of a timeline at the end of the step


def names_of_totals(model: Model) -> list[str]:
    """Return the totals that metrics need besides the return, the work and the unfinished jobs."""
    gauges, purchases = model.service.gauges, Purchases._fields * model.supply.itemises
    sums = ["steps", "arrivals", "dropped", "billed_gpus", "cost", "waiting", "scaling_actions"]
    return [*sums, *purchases, *gauges, *["ready_gpus"] * bool(gauges), "out_of_budget"]


def scored_step(
    rule: Rule, model: Model, recorded: Recorded, carry: Carry, constants: tuple[Any, Params], arrivals: Arrivals
) -> tuple[Carry, Record]:
    """Decide, step and add to the totals. `constants` are the rule's settings and the fleet's numbers."""
    (settings, params), running, can_end = constants, carry.running, model.service.is_episodic
    delta, memory, is_bad = decide(rule, model, params, settings, carry.state, carry.memory)
    state, (reward, served, bill) = step(model, params, carry.state, delta, arrivals)

    def while_running(value: Tensor) -> Tensor:
        return value * running if can_end else value.double()

    def at_the_end(name: str, value: Tensor) -> Tensor:
        return torch.where(running > 0, value.double(), carry.totals[name]) if can_end else value.double()

    totals, added, queue, dropped, point = dict(carry.totals), {"return": reward}, None, None, None
    if is_bad is not None:
        added["bad_actions"] = is_bad
    if "work" in totals:
        after = measure(model, params, state)
        added["work"] = after["busy_slots"] if served.work is None else served.work
        totals["unfinished"] = at_the_end("unfinished", after["queue_size"])
    if recorded.totals:
        added |= {"steps": running, "arrivals": state.incoming_jobs, "billed_gpus": bill.gpus, "cost": bill.cost}
        added["waiting"] = served.waiting
        added["scaling_actions"] = after["active_gpus"] != model.supply.measure(carry.state.supply).requested
        if bill.purchases is not None:
            added |= dict(zip(Purchases._fields, bill.purchases, strict=True))
        for name in model.service.gauges:
            added |= {name: after[name] * after["ready_gpus"], "ready_gpus": after["ready_gpus"]}
        if served.dropped is not None:
            added["dropped"] = served.dropped
        totals["out_of_budget"] = at_the_end("out_of_budget", is_broke(params, state.budget))
    for name, value in added.items():
        totals[name] = totals[name] + while_running(value)
    if recorded.late_counts:
        dropped = served.dropped
        admitted = state.incoming_jobs if dropped is None else (state.incoming_jobs - dropped).clamp_min(0)
        jobs, done, backlog, capacity = map(while_running, (admitted, served.done, served.backlog, served.capacity))
        queue = QueueHistory(jobs, done, backlog, capacity, served.delay)
    if recorded.timeline:
        fleet, load = model.supply.measure(state.supply), model.service.load(params.job_work, after)
        point = {"load": load, "requested": fleet.requested, "ready": fleet.ready, "queue": after["queue_size"]}
        if bill.purchases is not None:
            point["in_use"] = bill.purchases.in_use
    if can_end:
        running = torch.where(episode_ends(model, params, state.time_step, state.budget)[0], 0.0, running)
    return Carry(state, memory, running, totals), Record(queue, dropped, queue and served.latency, point)
