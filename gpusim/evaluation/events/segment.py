"""Run one policy and an engine in closed loop, over a segment of a span's first draw."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_structure

from gpusim.common.progress import Advance, ignore
from gpusim.evaluation import loop
from gpusim.evaluation.events.control import REPLIED, Constants, Reported, control_step, decide
from gpusim.evaluation.scenario import Span
from gpusim.policy.rule import RulePolicy
from gpusim.runtime import Runtime, derive_seed
from gpusim.runtime.stepper import Bound, Stepper
from gpusim.runtime.trees import map_tensors
from gpusim.settings.run import EvalSettings
from gpusim.sim.engines import DROPPED, NOT_STARTED, Link
from gpusim.sim.state import initial_state
from gpusim.workloads.requests import RequestBatch

BATCH_REQUESTS = 2**17  # These are few enough to stay in the cache.
LONGEST_QUEUE = 5_000_000  # A waiting request takes about 150 bytes. A higher limit on requests allows more.
_SETTING_UP = threading.Lock()  # Segments run on several threads, and share one kernel.


class Waited(NamedTuple):
    """The requests for which a latency is not 0. Each is [requests]."""

    step: np.ndarray  # int32 step of arrival, counted from the start of the warm-up
    wait: np.ndarray  # float32 steps; DROPPED for a request that was refused

    @classmethod
    def joined(cls, parts: Iterable["Waited"]) -> "Waited":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Segment(NamedTuple):
    by_step: dict[str, np.ndarray]  # [steps] for the work, the gauges, the counters and the names in REPLIED
    waited: dict[str, Waited]  # one for each of `Engine.latencies`
    owed: float  # slot-steps that were due by the span's end, and not done


@torch.inference_mode()
def simulate_segment(
    span: Span,
    policy: RulePolicy,
    settings: EvalSettings,
    steps: range,
    gpus: int | None = None,
    advance: Advance = ignore,
) -> Segment | None:
    """Simulate `steps`, counted from the start of the warm-up. If `gpus` are given, that many are ready at first.

    The result is None if the queue grows too long to keep in memory.
    """
    assert span.scoring.engine is not None
    service = span.model.service
    slowest = span.spec.cold_start + span.model.supply.longest_start - span.model.supply.replica_start
    length = len(steps) + slowest + 1  # Starting GPUs still get ready after the end.
    report, replied = np.zeros(len(service.measurements) + 1), (*REPLIED, *service.gauges)
    replies, counted = (np.zeros((length, len(names))) for names in (replied, service.counters))
    link = Link(report, np.zeros(len(replied)), replies, np.zeros(length), counted, 0)
    with _SETTING_UP:
        control = _controller(span, policy, steps, gpus, link)
    link = link._replace(argument=control.argument)
    numbers = span.numbers_of_draw(0)._replace(capacity=float(policy.limited(span.params_of_draw(0)).capacity))
    rng = np.random.default_rng(derive_seed(span.seed, "routing"))
    engine = span.scoring.engine(span.model, numbers, span.spec.routing, length, rng)
    waited = {name: list[Waited]() for name in engine.latencies}
    owed, end = 0.0, span.warm_up + span.steps - steps.start
    queue, known = None, np.empty((len(waited), 0))
    for part, arrived in _batches(span, steps, length):
        requests = RequestBatch.joined(queue, arrived)
        latencies = np.append(known, np.full((len(known), len(arrived.times)), NOT_STARTED), axis=1)
        done = engine.run(requests, latencies, part, link, control.function)
        control.raise_if_failed()
        if part.stop == length:  # The last fleet is too small to start these, so they count with their wait so far.
            latencies = np.where(latencies == NOT_STARTED, len(steps) - requests.times, latencies)
            done = len(requests.times)
        for name, values in zip(waited, latencies, strict=True):
            rows = np.flatnonzero(values[:done])
            waited[name].append(Waited(requests.times[rows].astype(np.int32) + steps.start, values[rows].astype("f4")))
            if name == "wait":
                is_cut_short = (values == DROPPED) | (requests.times + values + requests.durations > end)
                rows = np.flatnonzero(is_cut_short[:done])
                late, wait = requests.at(rows), values[rows]
                due = np.minimum(late.durations, end - late.times)
                owed += late.gpus @ (due - np.where(wait == DROPPED, 0, (end - late.times - wait).clip(0, due)))
        if len(requests.times) - done > max(LONGEST_QUEUE, settings.replay_requests // 6):
            return None
        queue, known = requests.at(slice(done, None)) if done < len(requests.times) else None, latencies[:, done:]
        advance(len(part) / length)

    series = zip((*replied, *service.counters, "work"), (*replies.T, *counted.T, link.busy), strict=True)
    by_step = {name: values[: len(steps)] for name, values in series}
    loop.require_good_actions(by_step["bad_action"].any())
    return Segment(by_step, {name: Waited.joined(parts) for name, parts in waited.items()}, owed)


def _batches(span: Span, steps: range, length: int) -> Iterator[tuple[range, RequestBatch]]:
    """Yield requests with their steps, counted from the start of the segment. The last batch runs on to `length`."""
    assert span.origins is not None and span.scoring.requests is not None
    counts, first = span.first_draw_counts, span.start.first_request
    before = np.append(0, counts.cumsum())
    cuts = np.searchsorted(before, np.arange(before[steps.start], before[steps.stop], BATCH_REQUESTS)[1:])
    edges = np.unique([steps.start, *cuts, steps.stop]).tolist()
    for begin, stop in itertools.pairwise(edges):
        rng = np.random.default_rng(derive_seed(span.seed, f"requests/{begin}"))
        index = None if first is None else int(first[0]) + int(before[begin])
        batch = span.scoring.requests.behind(counts[begin:stop], int(span.origins[0]) + begin, index, rng)
        batch.times[:] += begin - steps.start
        yield range(begin - steps.start, length if stop == steps.stop else stop - steps.start), batch


def _controller(span: Span, policy: RulePolicy, steps: range, gpus: int | None, link: Link) -> Bound:
    """Make the first decision, and write it to the link. A rule moves to the CPU, and other policies stay put."""
    assert span.origins is not None
    origin, rule, params = span.origins[:1] + steps.start, policy.rule, span.params_of_draw(0)
    runtime = Runtime("cpu", span.runtime.compile) if rule.is_pure else span.runtime
    model = replace(span.model, service=Reported(span.model.service.slots, span.model.service))
    first = model if gpus is None else replace(model, supply=replace(model.supply, initial_gpus=gpus))
    start = span.spec.demand.init(1, origin, span.runtime.generator(span.seed, "opening"))[1]
    if span.start.seed is not None:  # The segment has the shocks that the first draw has in these steps.
        start = start._replace(seed=span.start.seed[:1] + steps.start)
    limits = torch.tensor([[span.warm_up - steps.start], [len(steps)]], dtype=torch.int32)
    state, constants = map_tensors(
        lambda each: each.to(runtime.device),
        (
            initial_state(first, params, (1,), start),
            Constants(policy.starting_at(origin, span.runtime).settings, params, *limits),
        ),
    )
    model = replace(model, supply=model.supply.to(runtime.device))
    state, memory = loop.start(model, constants.params, RulePolicy(rule, constants.settings), state)
    decided, reply = decide(rule, model, constants, state, memory)
    link.reply[: len(reply)] = [float(each) for each in reply]
    key = (control_step, rule, span.model, tree_structure(policy.settings))
    stepper = span.runtime.cached(key, partial(Stepper, runtime, partial(control_step, rule, model), rule.is_pure))
    return stepper.bind(decided, constants, link.report, link.reply, span.steps)
