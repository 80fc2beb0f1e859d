"""What happens to the batch of one LLM replica during a step: admission, decoding and draining. Times are in seconds.

Running requests end at a constant rate for each token that they generate. Long outputs are kept apart, with rates of
their own, and to the short ones they are a fixed part of each iteration.
"""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Value
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.tensors import clamp
from gpusim.workloads.tokens import Outputs, TokenSums

NEGLIGIBLE = 1e-6  # Means are taken with this many average requests added, so that none divides by 0.
TINY = 1e-12
EULER = math.exp(0.5772)  # The nth harmonic number is near log(1 + EULER n).
Running = dict[str, Outputs]  # It holds the decoding requests: the `short` ones, and those of each long class.


class Batch(NamedTuple):
    """One replica's batch, as its short requests find it."""

    requests: Tensor  # short requests
    tokens_left: Tensor  # tokens that each short request has left to generate
    context: Tensor  # cached tokens that each generated token reads
    long_requests: Tensor
    long_cached: Tensor  # tokens that the long requests hold in the cache


class Admission(NamedTuple):
    """What one replica can admit in a step."""

    places: Tensor  # places in the batch for short requests
    capacity: Tensor  # requests that the replica can admit in this step
    prefill_s: Tensor  # each request's prefill, with the tokens that evictions make it compute again
    throughput: Tensor  # requests a second, if the replica stayed full


class Decoding(NamedTuple):
    """What one replica decodes in a step."""

    left: Running  # requests that still run at the end of the step
    finished: Outputs
    short: Tensor  # the short requests that set the speed
    added_s: Tensor  # what the whole batch adds to an iteration


def near_exp(value: Tensor) -> Tensor:
    """Return `exp` of a positive value, within 2% up to 2. It is cheaper, and rounds alike on every back end."""
    return (1 + value * (1 / 8 + value * (1 / 128))).square().square().square()


def times(running: Running, factor: Tensor) -> Running:
    return {name: own.times(factor) for name, own in running.items()}


def total(running: Running) -> Outputs:
    return Outputs.plus(*running.values())


def cached(own: Outputs) -> Tensor:
    return own.requests * own.reads_left / (own.tokens_left + TINY)


def batch_of(running: Running, each: Running, short: Tensor, long: Value) -> Batch:
    """Return the batch after the short ones among `short` more requests join, and the long ones among `long` more.

    `each` holds the share of every class in one request.
    """
    own = running["short"].plus(each["short"].times(short + NEGLIGIBLE))
    others = [running[name].plus(each[name].times(long)) for name in running if name != "short"]
    long_requests, long_cached = (
        sum(rest, first) for first, *rest in zip(*((o.requests, cached(o)) for o in others), strict=True)
    )
    return Batch(
        own.requests, own.tokens_left / own.requests, own.reads_left / own.tokens_left, long_requests, long_cached
    )


def admit(
    replica: Replica, running: Running, batch: Batch, mean: TokenSums, whole: TokenSums, step_s: Value, share: Value
) -> Admission:
    """Admit requests to the places that are free or come free in the step, as fast as prompts can be computed.

    How fast places come free depends on what is admitted, so `batch` holds the requests that are likely to join. The
    `mean` request has only the prompt tokens that are computed, and the `whole` one has its hits too.
    """
    limits, before = replica.limits, running["short"].requests
    gap = whole.prompt_squared / (2 * whole.prompt)  # The next prompt leaves this much cache unused, on average.
    fit = clamp((limits.kv_cache_tokens - batch.long_cached - gap) / batch.context, low=1)
    places = torch.minimum(fit, clamp(limits.most_sequences * share - batch.long_requests, low=1))
    fixed_s, per_request_s = _fixed_s(replica, batch), replica.per_decoding_s(batch.context)
    evicting = clamp(10 * (before / fit - 0.9), 0, 1) / near_exp(clamp(places / batch.tokens_left, high=30))
    prefill_s = replica.prefill_s(mean) + replica.timings.prompt_token_s * batch.tokens_left * evicting
    decoding_s = batch.tokens_left * (fixed_s + per_request_s * places)  # one request's time in a full batch
    per_lifetime = 1 / (decoding_s + places * prefill_s)
    by_places = ((places - before) * decoding_s + places * step_s) * per_lifetime
    chunks = mean.prompt / clamp(limits.batched_tokens - before - batch.long_requests, low=1)
    by_prompts = step_s / (prefill_s + chunks * (fixed_s + per_request_s * before))
    return Admission(places, clamp(torch.minimum(by_places, by_prompts), low=0), prefill_s, places * per_lifetime)


def decode(replica: Replica, joined: Running, batch: Batch, time_s: Tensor, unevenness: Tensor) -> Decoding:
    """Decode for `time_s`. The short requests left at the end set the speed (implicit Euler), giving a quadratic."""
    per_request_s = replica.per_decoding_s(batch.context)
    fixed_s = _fixed_s(replica, batch) + per_request_s * unevenness
    linear = fixed_s + time_s / batch.tokens_left - per_request_s * batch.requests
    root = (linear * linear + 4 * fixed_s * per_request_s * batch.requests).sqrt()
    short = 2 * fixed_s * batch.requests / (linear + root)
    iterations = time_s / (fixed_s + per_request_s * short)
    ended = {
        name: iterations * own.requests / (iterations * own.requests + own.tokens_left + TINY)
        for name, own in joined.items()
    }
    finished = total({name: own.times(ended[name]) for name, own in joined.items()})
    # No replica outruns a full one. The hindsight bound relies on that.
    possible = clamp(time_s / (replica.decoding_work_s(*finished[1:]) + TINY), high=1)
    left = {name: own.times(1 - ended[name] * possible) for name, own in joined.items()}
    left = {name: own.times(own.requests > NEGLIGIBLE) for name, own in left.items()}
    added_s = _fixed_s(replica, batch) - replica.timings.iteration_s + per_request_s * short
    return Decoding(left, finished.times(possible), short, added_s)


def _fixed_s(replica: Replica, batch: Batch) -> Tensor:
    """Return the length of an iteration with no short request."""
    timings = replica.timings
    of_long_s = timings.decode_request_s * batch.long_requests + timings.context_token_s * batch.long_cached
    return timings.iteration_s + of_long_s


def drain_s(replica: Replica, batch: Running) -> Tensor:
    """Return the time until a batch's last request ends. The batch shrinks by one request at a time."""
    timings, (_, tokens, reads) = replica.timings, total(batch)
    each = (own.tokens_left * (EULER * own.requests).log1p() / (own.requests + TINY) for own in batch.values())
    seconds = functools.reduce(torch.maximum, each) * timings.iteration_s
    seconds = seconds + tokens * timings.decode_request_s + reads * timings.context_token_s
    return torch.maximum(seconds, replica.decoding_work_s(tokens, reads))
