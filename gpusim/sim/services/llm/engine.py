"""A fleet of LLM engines, with its clients and the comings and goings of its replicas.

Scaling down releases the newest replica, which works and is billed until it is empty or its grace ends. What it still
holds then is dropped, as are the requests of a replica that fails. Those of a lost replica start again. A client
cancels a request that has not finished in time, and may send it again. Every latency counts from the first try.

Gauges are read at the end of each step, as a scrape would, and only from ready replicas.
"""

from typing import Any, NamedTuple

import numpy as np

from gpusim.settings.profile import Profile
from gpusim.sim.engines import DROPPED, FAILED, LOST, NOT_STARTED, Link
from gpusim.sim.engines.common import change, close, compiled, compiled_entry, hand_over, new_level
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.services.llm.cache import Caches
from gpusim.sim.services.llm.router import READY, Router, hand_out, hand_out_until, remove
from gpusim.sim.services.llm.scheduler import (
    LATENCY,
    NONE,
    TPOT,
    Costs,
    Replicas,
    Requests,
    advance,
    cancel,
    enqueue,
    shut_down,
)
from gpusim.workloads.prefixes import PrefixTree
from gpusim.workloads.requests import RequestBatch


class _Fleet(NamedTuple):
    router: Router
    arrived: np.ndarray  # int64 [1] the requests so far
    # Every try has the same timeout, so requests reach the deadline of each in their order of arrival.
    next_due: np.ndarray  # int64 [2, tries] the next request to reach each deadline, and a row for looking ahead
    draining: np.ndarray  # a level (see `new_level`) of the released replicas that still run requests
    grace: float
    timeout: float
    step_s: float


class LlmEngine:
    latencies: tuple[str, ...] = ("wait", "ttft", "tpot", "latency")

    def __init__(
        self,
        profile: Profile,
        retries: int,
        tree: PrefixTree,
        copies: int,
        model: Model,
        params: Params[float],
        routing: str,
        steps: int,
        rng: np.random.Generator,
    ) -> None:
        most, self._rng = model.supply.max_gpus, rng
        self._costs = Costs.of(profile, params.slowdown / model.step_s, params.capacity)
        caches = Caches.empty(tree, most + 1, profile.kv_cache_tokens, copies)
        self._replicas = Replicas.idle(most + 1, self._costs.most_running, caches)
        counts = np.zeros(1, np.int64), np.zeros((2, 1 + retries if params.timeout < np.inf else 0), np.int64)
        times = float(params.grace), float(params.timeout), float(model.step_s)
        self._fleet = _Fleet(Router.of(routing, most), *counts, new_level(steps), *times)
        self._offset, self._progress = 0, np.zeros((4, 0), np.int64)  # the requests carried to the next batch

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        progress = np.pad(self._progress, ((0, 0), (0, len(requests.times) - self._progress.shape[1])))
        given = requests.times, requests.tokens, requests.prefixes, requests.durations
        own = Requests._make((self._offset, *given, *progress, latencies))
        _run(self._costs, self._replicas, self._fleet, own, steps.start, steps.stop, link, control, self._rng)
        if steps.stop == len(link.busy):  # A request that never ran is late by its TTFT alone.
            latencies[TPOT, latencies[TPOT] == NOT_STARTED] = 0
        done = int(np.append(latencies[LATENCY] == NOT_STARTED, True).argmax())
        self._offset, self._progress = self._offset + done, progress[:, done:]
        np.maximum(self._fleet.next_due, self._offset, out=self._fleet.next_due)
        return done


@compiled_entry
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
    router = fleet.router
    for step in range(first, stop):
        now, end, before = float(step), step + 1.0 if step + 1 < len(link.busy) else np.inf, fleet.arrived[0]
        drained = _resize(costs, replicas, fleet, requests, link.reply, now, rng)
        while now < end:
            hand_out(costs, replicas, router, requests, now, rng)
            row = fleet.arrived[0] - requests.offset
            arrival = requests.times[row] if row < len(requests.times) else np.inf
            deadline, tries = _next_deadline(fleet, requests, 0)
            now = min(arrival, deadline, end)
            hand_out_until(costs, replicas, router, requests, now, rng)
            if now == deadline < end:
                _time_out(costs, replicas, fleet, requests, tries, now)
            elif now < end:
                enqueue(replicas, router.queue, requests, fleet.arrived[0], now)
                fleet.arrived[0] += 1
        for index in router.order[: router.counts[READY]]:
            advance(costs, replicas, index, requests, end)
        if _report(costs, replicas, fleet, requests, link, control, step, fleet.arrived[0] - before, drained):
            break


@compiled
def _resize(
    costs: Costs,
    replicas: Replicas,
    fleet: _Fleet,
    requests: Requests,
    reply: np.ndarray,
    now: float,
    rng: np.random.Generator,
) -> float:
    """Bring the fleet to the size in the controller's reply. Return the work that released replicas go on to do."""
    router, counts, drained = fleet.router, fleet.router.counts, 0.0
    if reply[LOST]:
        waiting = shut_down(costs, replicas, router.queue, requests)
        for _ in range(min(int(reply[LOST]), counts[READY])):
            index = remove(router, counts[READY] - 1)
            _send_again(replicas, router, requests, shut_down(costs, replicas, index, requests))
        _send_again(replicas, router, requests, waiting)
    for _ in range(min(int(reply[FAILED]), counts[READY])):
        _kill(costs, replicas, remove(router, int(rng.random() * counts[READY])), requests)
    while counts[READY] > reply[0]:
        drained += _drain(costs, replicas, fleet, requests, remove(router, counts[READY] - 1), now)
    counts[READY] = int(reply[0])
    return drained


@compiled
def _send_again(replicas: Replicas, router: Router, requests: Requests, number: int) -> None:
    """Move a list of requests to the router's queue."""
    while number != NONE:
        following = requests.behind[number - requests.offset]
        enqueue(replicas, router.queue, requests, number, 0.0)
        number = following


@compiled
def _kill(costs: Costs, replicas: Replicas, index: int, requests: Requests) -> None:
    number = shut_down(costs, replicas, index, requests)
    while number != NONE:
        _set_latencies(requests, number, DROPPED)
        number = requests.behind[number - requests.offset]


@compiled
def _drain(costs: Costs, replicas: Replicas, fleet: _Fleet, requests: Requests, index: int, now: float) -> float:
    """Run a released replica to its end at once, since nothing more reaches it. Return its work.

    Requests that time out meanwhile only leave it. Their clients act when the rest of the fleet reaches that time.
    """
    own, killed_at, end = replicas.state[index], now + fleet.grace, now
    for tries in range(fleet.next_due.shape[1]):
        fleet.next_due[1, tries] = fleet.next_due[0, tries]
    while own.held:
        deadline, tries = _next_deadline(fleet, requests, 1)
        end = max(end, advance(costs, replicas, index, requests, min(deadline, killed_at)))
        end = min(deadline, killed_at) if own.held else end
        if deadline >= killed_at:
            break
        if requests.replica[fleet.next_due[1, tries] - requests.offset] == index:
            cancel(costs, replicas, requests, fleet.next_due[1, tries])
        fleet.next_due[1, tries] += 1
    _kill(costs, replicas, index, requests)
    change(fleet.draining, now, 1.0)
    change(fleet.draining, end, -1.0)
    work = own.work
    _clear_counters(own)
    return float(work)


@compiled
def _next_deadline(fleet: _Fleet, requests: Requests, row: int) -> tuple[float, int]:
    """Return when the next request runs out of time, by this row of `next_due`, and its tries before that one."""
    earliest, chosen = np.inf, 0
    for tries in range(fleet.next_due.shape[1]):
        number = fleet.next_due[row, tries]
        if number < fleet.arrived[0]:
            deadline = requests.times[number - requests.offset] + (tries + 1) * fleet.timeout
            if deadline < earliest:
                earliest, chosen = deadline, tries
    return earliest, chosen


@compiled
def _time_out(costs: Costs, replicas: Replicas, fleet: _Fleet, requests: Requests, tries: int, now: float) -> None:
    """Cancel the request that reaches this deadline unless it has ended, and send it again or drop it."""
    number, queue = fleet.next_due[0, tries], fleet.router.queue
    row, fleet.next_due[0, tries] = number - requests.offset, number + 1
    if requests.replica[row] != NONE and requests.replica[row] != queue:
        advance(costs, replicas, requests.replica[row], requests, now)
    if requests.latencies[LATENCY, row] != NOT_STARTED:
        return
    if requests.replica[row] != NONE:
        cancel(costs, replicas, requests, number)
    if tries + 1 < fleet.next_due.shape[1]:
        _set_latencies(requests, number, NOT_STARTED)
        enqueue(replicas, queue, requests, number, now)
    else:
        _set_latencies(requests, number, DROPPED)


@compiled
def _set_latencies(requests: Requests, number: int, value: float) -> None:
    for latency in range(len(requests.latencies)):
        requests.latencies[latency, number - requests.offset] = value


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
    ready, step_s = fleet.router.counts[READY], fleet.step_s
    waiting, running, cached = float(replicas.state[fleet.router.queue].held), 0.0, 0.0
    prompts = outputs = firsts = ttft = ttft_squared = finished = tpot = tpot_squared = 0.0
    for index in fleet.router.order[:ready]:
        own = replicas.state[index]
        waiting, running = waiting + own.waiting, running + own.decoding + (own.partial != NONE)
        cached, work = cached + own.context + own.computed * (own.partial != NONE) - own.shared, work + own.work
        prompts, outputs = prompts + own.prompt_tokens, outputs + own.output_tokens
        firsts, ttft, ttft_squared = firsts + own.first_tokens, ttft + own.ttft, ttft_squared + own.ttft_squared
        finished, tpot, tpot_squared = finished + own.finished, tpot + own.tpot, tpot_squared + own.tpot_squared
        _clear_counters(own)
    usage, draining = cached / (costs.cache_tokens * max(ready, 1)), close(fleet.draining, step)[1]
    rates = (prompts / step_s, outputs / step_s, finished / step_s)
    ttfts = _mean_and_deviation(firsts, ttft, ttft_squared, step_s)
    tpots = _mean_and_deviation(finished, tpot, tpot_squared, step_s)
    report = (float(arrived), waiting, waiting, running, usage, *rates, *ttfts, *tpots, draining)
    for column in range(link.counted.shape[1]):
        link.counted[step, column], replicas.caches.counted[column] = replicas.caches.counted[column], 0.0
    return hand_over(link, control, step, report, work)


@compiled
def _mean_and_deviation(count: float, total: float, squares: float, step_s: float) -> tuple[float, float]:
    mean = total / max(count, 1.0)
    return mean * step_s, max(0.0, squares / max(count, 1.0) - mean**2) ** 0.5 * step_s


@compiled
def _clear_counters(own: Any) -> None:
    own.work = own.prompt_tokens = own.output_tokens = own.first_tokens = own.finished = 0.0
    own.ttft = own.ttft_squared = own.tpot = own.tpot_squared = 0.0
