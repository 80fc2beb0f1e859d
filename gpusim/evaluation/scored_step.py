"""One step of a rule in its clusters, with the running totals: the body of the scan that scores and tunes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.policy.rule import Rule
from gpusim.sim.params import Params, money_left
from gpusim.sim.state import State, measure, observe, reported
from gpusim.sim.step import is_finite, step, whole_gpus
from gpusim.sim.waits import QueueHistory
from gpusim.workloads.demand import Arrivals

Totals = dict[str, Tensor]  # each float64 [*B]
SUMMED_TOTALS = ("steps", "arrivals", "dropped", "billed_gpus", "cost", "waiting", "scaling_actions")
FINAL_TOTALS = ("unfinished", "out_of_budget")  # as they stood at an episode's last step


class Wanted(NamedTuple):
    """What a rollout records besides the return. What is not wanted is not computed."""

    totals: bool = False  # cost and the other totals
    late_counts: bool = False  # for the scenario's objective
    waits: bool = False  # the histogram
    timeline: bool = False


class Carry(NamedTuple):
    state: State
    memory: Any  # the rule's
    running: Tensor  # float64 [*B] 1 until the episode ends. Episodes are not restarted
    totals: Totals


class TimelinePoint(NamedTuple):
    """At the end of a step."""

    load: Tensor  # GPUs
    requested: Tensor  # GPUs
    ready: Tensor  # GPUs
    queue: Tensor  # jobs
    in_use: Tensor | None  # real GPUs, where they are not all on demand


class Record(NamedTuple):
    """One step's outputs, each [*B], or None if not wanted."""

    queue: QueueHistory | None
    dropped: Tensor | None
    latency: Any  # as in `Served`
    point: TimelinePoint | None


def see(rule: Rule, params: Params, state: State) -> dict[str, Tensor]:
    return observe(params, state) if rule.reads_features else reported(params, state)


def scored_step(
    rule: Rule,
    params: Params,
    wanted: Wanted,
    carry: Carry,
    constants: tuple[Any, dict[str, Tensor]],  # the rule's settings, and the parameters that differ by cluster
    arrivals: Arrivals,
) -> tuple[Carry, Record]:
    settings, per_cluster = constants
    params, running = params.with_values(per_cluster), carry.running
    obs = see(rule, params, carry.state)
    actions, memory = rule.act(settings, carry.memory, obs)
    state, (reward, served, bill) = step(params, carry.state, whole_gpus(actions, params), arrivals)
    steps_left = params.max_steps - state.time_step
    terminated = params.service.terminated(params, steps_left, state.budget)

    def while_running(value: Tensor) -> Tensor:
        return value.double() if terminated is None else value * running

    added = {"return": reward}
    if "work" in carry.totals:
        added["work"] = measure(params, state)["busy_slots"] if served.work is None else served.work
    if actions.is_floating_point():
        added["bad_actions"] = torch.where(is_finite(actions), 0.0, 1.0)
    totals, queue, dropped, point = dict(carry.totals), None, None, None
    if wanted.totals or wanted.timeline:
        after = measure(params, state)
    if wanted.totals:
        added |= {"steps": running, "arrivals": state.incoming_jobs, "billed_gpus": bill.gpus, "cost": bill.cost}
        added["waiting"] = served.waiting
        added["scaling_actions"] = after["active_gpus"] != obs["active_gpus"]
        if bill.purchases is not None:
            added |= dict(zip(bill.purchases._fields, bill.purchases, strict=True))
        if "cached" in totals:
            added |= {"cached": after["kv_usage"] * after["ready_gpus"], "ready_gpus": after["ready_gpus"]}
        if served.dropped is not None:
            added["dropped"] = served.dropped
        for name, last in (
            ("unfinished", after["queue_size"]),
            ("out_of_budget", money_left(params, state.budget) <= 0),
        ):
            totals[name] = (
                last.double() if terminated is None else torch.where(running > 0, last.double(), totals[name])
            )
    for name, value in added.items():
        totals[name] = totals[name] + while_running(value)

    if wanted.waits or wanted.late_counts:
        dropped = served.dropped
        admitted = state.incoming_jobs if dropped is None else (state.incoming_jobs - dropped).clamp_min(0)
        jobs, done, backlog, capacity = map(while_running, (admitted, served.done, served.backlog, served.capacity))
        queue = QueueHistory(jobs, done, backlog, capacity, served.delay)
    if wanted.timeline:
        fleet = params.supply.measure(state.supply)
        in_use = None if bill.purchases is None else bill.purchases.in_use
        point = TimelinePoint(params.service.load(after), fleet.requested, fleet.ready, after["queue_size"], in_use)
    still_running = running if terminated is None else torch.where(terminated, 0.0, running)
    return Carry(state, memory, still_running, totals), Record(queue, dropped, queue and served.latency, point)
