"""Run one policy and an engine in closed loop, over a stretch of a span's first draw."""

import itertools
import threading
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch.utils._pytree import tree_structure

from gpusim.common.errors import GpusimError
from gpusim.common.progress import Advance, ignore
from gpusim.evaluation.events.control import (
    REPLIED,
    Constants,
    as_reported,
    control_step,
    decide,
    for_engine,
    opening_state,
)
from gpusim.evaluation.scenario import Span
from gpusim.evaluation.scored_step import see
from gpusim.policy.rule import RulePolicy
from gpusim.runtime import Runtime, derive_seed
from gpusim.runtime.stepper import Bound, Stepper
from gpusim.runtime.trees import map_tensors
from gpusim.sim.engines import DROPPED, NOT_STARTED, Link
from gpusim.sim.params import Params
from gpusim.workloads.requests import RequestBatch

BATCH_REQUESTS = 2**17  # few enough to stay in the cache
_SETTING_UP = threading.Lock()  # Stretches run on several threads, and share one kernel.


class Waited(NamedTuple):
    """The requests for which a latency is not 0. Each is [requests]."""

    step: np.ndarray  # int32 of arrival, counted from the start of the warm-up
    wait: np.ndarray  # float32 steps; DROPPED for a request that was refused

    @classmethod
    def joined(cls, parts: Iterable["Waited"]) -> "Waited":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))


class Stretch(NamedTuple):
    by_step: dict[str, np.ndarray]  # `busy`, and the names in REPLIED; each [steps]
    waited: dict[str, Waited]  # by the names in `Engine.latencies`
    owed: float  # slot-steps that were due by the span's end, and not done


@torch.inference_mode()
def run_stretch(
    span: Span, policy: RulePolicy, routing: str, steps: range, gpus: int | None = None, advance: Advance = ignore
) -> Stretch:
    """`steps` count from the start of the warm-up. `gpus` are ready at first, in place of the usual opening fleet."""
    assert span.scoring.engine is not None
    params = span.params_of_draw(0)
    length = len(steps) + params.supply.cold_start + 1  # starting GPUs still get ready after the end
    report = np.zeros(len(params.service.metrics) + 1)
    link = Link(report, np.zeros(len(REPLIED)), np.zeros((length, len(REPLIED))), np.zeros(length), 0)
    with _SETTING_UP:
        control = _controller(span, params, policy, steps, gpus, link)
    link = link._replace(argument=control.argument)
    capacity = float(policy.limited(params).capacity)
    engine = span.scoring.engine(
        params._replace(capacity=capacity), routing, length, np.random.default_rng(derive_seed(span.seed, "routing"))
    )

    waited = {name: list[Waited]() for name in engine.latencies}
    owed, end = 0.0, span.warm_up + span.steps - steps.start
    queue, known = None, np.empty((len(waited), 0))
    for part, arrived in _batches(span, steps, length):
        requests = RequestBatch.joined(queue, arrived)
        latencies = np.append(known, np.full((len(known), len(arrived.times)), NOT_STARTED), axis=1)
        done = engine.run(requests, latencies, part, link, control.function)
        control.raise_if_failed()
        if part.stop == length:  # the last fleet is too small to start these, so they count with their wait so far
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
        queue, known = requests.at(slice(done, None)) if done < len(requests.times) else None, latencies[:, done:]
        advance(len(part) / length)

    by_step = dict(zip((*REPLIED, "busy"), (*link.replies[: len(steps)].T, link.busy[: len(steps)]), strict=True))
    if by_step["bad_action"].any():
        raise GpusimError("the policy gave a NaN or infinite action in the replay; check it, or train it again")
    return Stretch(by_step, {name: Waited.joined(parts) for name, parts in waited.items()}, owed)


def _batches(span: Span, steps: range, length: int) -> Iterator[tuple[range, RequestBatch]]:
    """Steps and times are counted from the start of the stretch. The last batch runs on to `length`."""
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


def _controller(span: Span, params: Params, policy: RulePolicy, steps: range, gpus: int | None, link: Link) -> Bound:
    """Make the first decision, and write it to the link. A rule moves to the CPU, and other policies stay put."""
    assert span.origins is not None
    policy = policy.starting_at(span.origins[:1] + steps.start)
    rule, home = policy.rule, span.runtime.device
    runtime = Runtime("cpu", span.runtime.compile) if rule.is_pure else span.runtime
    start = span.spec.demand.init(1, span.origins[:1] + steps.start, span.runtime.generator(span.seed, "opening"))[1]
    opening = params if gpus is None else params._replace(supply=params.supply.opening_with(gpus))
    limits = torch.tensor([[span.warm_up - steps.start], [len(steps)]], dtype=torch.int32)
    state, constants = map_tensors(
        lambda each: each.to(runtime.device),
        (opening_state(opening, policy, home, start), Constants(policy.settings, *limits)),
    )
    params = as_reported(params, home, start)._replace(supply=params.supply.on(runtime.device))
    memory = rule.init(constants.settings, see(rule, params, state))
    decided, fleet, _ = decide(rule, params, state, memory, constants)
    link.reply[:4] = torch.cat(for_engine(fleet)).tolist()

    if (key := (rule, tree_structure(policy.settings))) not in span.steppers:
        span.steppers[key] = Stepper(runtime, partial(control_step, rule, params), rule.is_pure)
    return span.steppers[key].bind(decided, constants, link.report, link.reply, span.steps)
