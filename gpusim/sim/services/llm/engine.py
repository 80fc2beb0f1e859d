"""A fleet of LLM engines behind a router. A request waits at the router only while no replica is ready.

Scaling down releases the least busy replica, which is billed until it has worked through its own requests. Gauges are
read at the end of each step, as a scrape would, and only from ready replicas. The requests of a lost replica start
again, and their TTFT is that of the last try.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusim.settings.profile import Profile
from gpusim.sim.engines import LOST, NOT_STARTED, Link
from gpusim.sim.engines.common import change, close, compiled, hand_over, new_level
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.services.llm.scheduler import LATENCY, NONE, TPOT, Costs, Replicas, Requests, advance, enqueue, lose
from gpusim.workloads.requests import RequestBatch

READY, ARRIVED, ROUTED, FIRST_CUT_OFF, CUT_OFF = range(5)  # These index `_Fleet.counts`.


class _Fleet(NamedTuple):
    counts: np.ndarray  # int64 ready replicas, requests so far, and the head and length of the list to start again
    order: np.ndarray  # int64 [replicas] the replicas' indices, with the ready ones first
    draining: np.ndarray  # a level (see `new_level`) of the released replicas that still run requests
    step_s: float
    is_random: bool


class LlmEngine:
    latencies: tuple[str, ...] = ("wait", "ttft", "tpot", "latency")

    def __init__(
        self, profile: Profile, model: Model, params: Params[float], routing: str, steps: int, rng: np.random.Generator
    ) -> None:
        most, self._rng = model.supply.max_gpus, rng
        self._costs = Costs.of(profile, params.slowdown / model.step_s, params.capacity)
        self._replicas = Replicas.idle(most, self._costs.most_running)
        counts, is_random = np.array([0, 0, 0, NONE, 0]), routing == "random"
        self._fleet = _Fleet(counts, np.arange(most), new_level(steps), model.step_s, is_random)
        self._offset, self._progress = 0, np.zeros((2, 0), np.int64)  # the requests carried to the next batch

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        progress = np.pad(self._progress, ((0, 0), (0, len(requests.times) - self._progress.shape[1])))
        generated, behind = progress
        own = Requests(self._offset, requests.times, requests.tokens, requests.durations, generated, behind, latencies)
        _run(self._costs, self._replicas, self._fleet, own, steps.start, steps.stop, link, control, self._rng)
        if steps.stop == len(link.busy):  # A request that never ran is late by its TTFT alone.
            latencies[TPOT] = latencies[TPOT].clip(0)
        done = int(np.append(latencies[LATENCY] == NOT_STARTED, True).argmax())
        self._offset, self._progress = self._offset + done, progress[:, done:]
        return done


@compiled
def _run(
    costs: Costs,
    replicas: Replicas,
    fleet: _Fleet,
    requests: Requests,
    first: int,
    stop: int,
    link: Link,
    control: Any,
    rng: np.random.Generator,
) -> None:
    counts, times, offset = fleet.counts, requests.times, requests.offset
    for step in range(first, stop):
        ready, before, drained = int(link.reply[0]), counts[ARRIVED], 0.0
        for _ in range(min(int(link.reply[LOST]), counts[READY])):
            counts[READY] -= 1
            counts[CUT_OFF] += replicas.state[fleet.order[counts[READY]]].held
            counts[FIRST_CUT_OFF] = lose(replicas, fleet.order[counts[READY]], requests, counts[FIRST_CUT_OFF])
        for remaining in range(counts[READY], ready, -1):
            drained += _release(costs, replicas, fleet, requests, remaining, float(step))
        counts[READY] = ready
        while counts[ARRIVED] - offset < len(times) and times[counts[ARRIVED] - offset] < step + 1:
            counts[ARRIVED] += 1
        while ready and counts[CUT_OFF]:
            number, counts[CUT_OFF] = counts[FIRST_CUT_OFF], counts[CUT_OFF] - 1
            counts[FIRST_CUT_OFF] = requests.behind[number - offset]
            _route(costs, replicas, fleet, requests, number, float(step), rng)
        while ready and counts[ROUTED] < counts[ARRIVED]:
            _route(costs, replicas, fleet, requests, counts[ROUTED], max(times[counts[ROUTED] - offset], step), rng)
            counts[ROUTED] += 1
        for index in fleet.order[:ready]:
            advance(costs, replicas, index, requests, step + 1.0 if step + 1 < len(link.busy) else np.inf)
        if _report(costs, replicas, fleet, requests, link, control, step, counts[ARRIVED] - before, drained):
            break


@compiled
def _route(
    costs: Costs,
    replicas: Replicas,
    fleet: _Fleet,
    requests: Requests,
    number: int,
    now: float,
    rng: np.random.Generator,
) -> None:
    if fleet.is_random:
        place = int(rng.random() * fleet.counts[READY])
        advance(costs, replicas, fleet.order[place], requests, now)
    else:
        place = _least_busy(costs, replicas, fleet, requests, fleet.counts[READY], now)
    enqueue(replicas, fleet.order[place], requests, number, now)


@compiled
def _least_busy(costs: Costs, replicas: Replicas, fleet: _Fleet, requests: Requests, ready: int, now: float) -> int:
    """Return the place of the replica with the fewest outstanding requests. Ties take turns, so none is favoured."""
    least, chosen, place = 1 << 62, 0, fleet.counts[ROUTED] % ready
    for _ in range(ready):
        index = fleet.order[place]
        if replicas.state[index].busy_until < now:
            advance(costs, replicas, index, requests, now)
        if replicas.state[index].held < least:
            least, chosen = replicas.state[index].held, place
        place = place + 1 if place + 1 < ready else 0
    return chosen


@compiled
def _release(costs: Costs, replicas: Replicas, fleet: _Fleet, requests: Requests, ready: int, now: float) -> float:
    """Release the least busy replica, and return its work. Nothing more reaches it, so it runs to its end at once."""
    place, order = _least_busy(costs, replicas, fleet, requests, ready, now), fleet.order
    index, order[place] = order[place], order[ready - 1]
    order[ready - 1] = index
    change(fleet.draining, now, 1.0)
    change(fleet.draining, max(now, advance(costs, replicas, index, requests, np.inf)), -1.0)
    work = replicas.state[index].work
    _clear_counters(replicas.state[index])
    return float(work)


@compiled
def _report(
    costs: Costs,
    replicas: Replicas,
    fleet: _Fleet,
    requests: Requests,
    link: Link,
    control: Any,
    step: int,
    arrived: int,
    work: float,
) -> bool:
    ready, step_s = fleet.counts[READY], fleet.step_s
    waiting, running, cached = float(fleet.counts[ARRIVED] - fleet.counts[ROUTED] + fleet.counts[CUT_OFF]), 0.0, 0.0
    prompts = outputs = firsts = ttft = ttft_squared = finished = tpot = tpot_squared = 0.0
    for index in fleet.order[:ready]:
        own = replicas.state[index]
        waiting, running = waiting + own.waiting, running + own.decoding + (own.partial != NONE)
        cached, work = cached + own.context + own.computed * (own.partial != NONE), work + own.work
        prompts, outputs = prompts + own.prompt_tokens, outputs + own.output_tokens
        firsts, ttft, ttft_squared = firsts + own.first_tokens, ttft + own.ttft, ttft_squared + own.ttft_squared
        finished, tpot, tpot_squared = finished + own.finished, tpot + own.tpot, tpot_squared + own.tpot_squared
        _clear_counters(own)
    usage, draining = cached / (costs.cache_tokens * max(ready, 1)), close(fleet.draining, step)[1]
    rates = (prompts / step_s, outputs / step_s, finished / step_s)
    ttfts = _mean_and_deviation(firsts, ttft, ttft_squared, step_s)
    tpots = _mean_and_deviation(finished, tpot, tpot_squared, step_s)
    report = (float(arrived), waiting, waiting, running, usage, *rates, *ttfts, *tpots, draining)
    return hand_over(link, control, step, report, work)


@compiled
def _mean_and_deviation(count: float, total: float, squares: float, step_s: float) -> tuple[float, float]:
    mean = total / max(count, 1.0)
    return mean * step_s, max(0.0, squares / max(count, 1.0) - mean**2) ** 0.5 * step_s


@compiled
def _clear_counters(own: Any) -> None:
    own.work = own.prompt_tokens = own.output_tokens = own.first_tokens = own.finished = 0.0
    own.ttft = own.ttft_squared = own.tpot = own.tpot_squared = 0.0
