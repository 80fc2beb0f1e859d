"""The distributions of TTFT and TPOT in one step of the fluid model. Times are in seconds."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay, Lognormal, Mixture
from gpusim.sim.services.llm.batch import NEGLIGIBLE, Admission, Batch, Decoding
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.services.llm.spread import Crowd
from gpusim.sim.tensors import clamp
from gpusim.workloads.demand import Arrivals
from gpusim.workloads.tokens import TokenSums

BRIEF = 0.15  # An output is brief if it has less than this share of the mean's tokens.
# These factors are fitted to event simulations. benchmarks/llm_fleets.py measures the error on other loads.
SIZES = 1.4  # on the variance of the room that requests take, since large ones also stay longer
PERSISTS = 0.5  # on the variance of the batch, which partly averages out over a request's life
BUSY = 0.8  # on the share of time in prompts, by which a stall gathers more prompts
AFTER = 1.5  # on the prompts of a burst that stall a request
FIRST_STALL, LATER_STALLS = 2.0, 1.5  # on the variances of the stalls


class Latency(NamedTuple):
    """What the distributions are built from. Each tensor is [*B]."""

    before_prompt_s: Tensor  # the wait behind the prompts and the iterations of others
    variance: Tensor  # the variance of `before_prompt_s`
    for_place: Delay  # the wait for a place in a batch, besides that for the backlog
    decode_s: Tensor  # an iteration with no prompt
    tpot_s: Tensor  # the TPOT of a very long output
    tpot_variance: Tensor
    # Others' prompts stall a request. A stall is spread over its tokens, and adds to the two above.
    stall_s: Tensor  # the stall from the prompts that come just after its own
    stall_variance: Tensor
    variance_per_token: Tensor  # the variance of the later stalls, for each token
    found: Tensor | None = None  # the share of the arrivals that come warm, where there is a prefix cache

    def tpot(self, inverse: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of TPOT, if the mean of 1 over the decoded tokens is `inverse`."""
        variance = self.tpot_variance + (self.variance_per_token + self.stall_variance * inverse) * inverse
        return self.tpot_s + self.stall_s * inverse, variance


class Load(NamedTuple):
    """The mean replica in one step."""

    mean: TokenSums  # the mean request that it admits
    whole: TokenSums  # the same request, with the tokens that hit the prefix cache
    rate: Tensor  # requests that it admits in a second
    queued: Tensor  # its backlog at the end of the step
    room: Tensor  # the share of its places that was free at the start
    admission: Admission
    batch: Batch
    decoding: Decoding


class OutputClass(NamedTuple):
    """Outputs of similar length. A stall raises the TPOT of a brief one far more than that of the others."""

    share: Any
    inverse: Any  # the mean of 1 over the tokens that share a stall


def latency_of(replica: Replica, crowd: Crowd, load: Load, sizes: Tensor, was_speed: Tensor, step_s: Tensor) -> Latency:
    """Return a step's latencies. `sizes` is the squared CV of a request's cache, and `was_speed` is 1 over TPOT."""
    (mean, whole, rate, queued, room, admission, batch, decoding), timings = load, replica.timings
    in_prefill, per_request_s = rate * admission.prefill_s, replica.per_decoding_s(batch.context)

    # A request feels only the others in its batch, and its own prompt does not hold up its tokens.
    size = decoding.short + batch.long_requests + NEGLIGIBLE
    when_full = clamp(size - 1, low=0)
    others = when_full + (crowd.others(size) - when_full) * room
    decode_s = timings.iteration_s + per_request_s + decoding.added_s * (others / size)
    meets = clamp(others / size, high=1)
    stalled = in_prefill * meets
    speed = (1 - stalled) / decode_s
    lives = 2 * step_s * torch.maximum(speed, was_speed) / batch.tokens_left
    tpot_s, gain = 1 / (was_speed + (speed - was_speed) * clamp(lives, high=1)), 1 / (speed * timings.iteration_s)

    # Beyond the backlog, a request waits for a place when chance fills its batch, and for others' prompts.
    by_cache = (admission.places * batch.context * (1 / replica.limits.kv_cache_tokens)).square()
    taken = decoding.left["short"].requests + in_prefill + by_cache * clamp(others, high=1)
    chance, steps = crowd.for_place(
        taken, admission.places, gain, SIZES * sizes * by_cache, admission.throughput * step_s, queued
    )
    before, after = (clamp(crowd.companions(each), low=0) * room for each in crowd.clumps)
    weighted_s = replica.weighted_prefill_s(mean)
    in_turn, horizon_s = crowd.meets_prompts(rate * weighted_s, meets), crowd.horizon() * step_s
    for_prompts_s, variance = replica.behind_prompts(
        in_prefill, decode_s, others, mean, crowd.own(crowd.spread.batch), in_turn, before, horizon_s
    )

    # TPOT varies with the batch, with the request's own context, and with the prompts that stall it.
    unevenness, busy_period = crowd.unevenness(), 1 / (1 - BUSY * stalled * room)
    of_one = unevenness * room * per_request_s.square() + sizes * (timings.context_token_s * batch.context).square()
    own_variance = timings.context_token_s**2 * clamp(whole.prompt_squared - whole.prompt.square(), low=0)
    stall_s = (in_prefill * in_turn + AFTER * after) * admission.prefill_s * busy_period
    per_token = replica.stall_variance(rate * meets, tpot_s, mean, clamp(2 * unevenness - 1, low=0) * room)
    return Latency(
        before_prompt_s=timings.ttft_overhead_s + for_prompts_s,
        variance=variance,
        for_place=Delay(chance, steps * step_s),
        decode_s=decode_s,
        tpot_s=tpot_s,
        tpot_variance=PERSISTS * others * gain * of_one * busy_period.square() + own_variance,
        stall_s=stall_s,
        stall_variance=FIRST_STALL * stall_s * (stall_s + weighted_s),
        variance_per_token=LATER_STALLS * per_token * busy_period.square(),
    )


def output_classes(replica: Replica, requests: TokenSums) -> tuple[OutputClass, ...]:
    """Return the brief outputs and the rest. A stall lasts an iteration for each chunk, so it needs as many tokens."""
    chunks = replica.mean.prompt_squared / replica.mean.prompt / replica.limits.batched_tokens
    inverse = requests.inverse_decoded / (1 + chunks * requests.inverse_decoded)
    is_brief = (inverse > 0) & (requests.decoded < BRIEF * replica.mean.decoded)
    return tuple(
        OutputClass(float(rows.mean()), float(inverse[rows].sum() / max(1, np.count_nonzero(rows))))
        for rows in (is_brief, ~is_brief)
    )


def first_tokens(replica: Replica, latency: Latency, arrivals: Arrivals, scale: Tensor) -> Mixture:
    """Return TTFT [steps, *B] beyond the backlog, in seconds times `scale`.

    Each class of prompts has a lognormal, and the requests that wait for a place have one more.
    """
    like, (chance, place_s) = latency.decode_s, latency.for_place
    work, warm = arrivals.work, arrivals.work.warm
    jobs, cold, warm = map_tensors(
        lambda each: each.float().view(len(each), *[1] * (like.dim() - 2), -1),
        (arrivals.jobs.clamp_min(1), (work.classes, work.sums[:2]), warm and (warm.classes, warm[:2])),
    )
    classes, sums = cold if warm is None else map_tensors(partial(torch.lerp, weight=latency.found), cold, warm)

    before, variance, decode = latency.before_prompt_s * scale, latency.variance * scale**2, like * scale
    no_place, at_once = place_s * scale, 1 - chance

    def part(share: Tensor, count: Tensor, total: Tensor, squared: Tensor) -> Lognormal:
        prefill_s, chunks, own = replica.own_prompt(TokenSums(total / count, squared / count, None, None, None))
        return Lognormal(share, (before + prefill_s * scale).addcmul_(chunks, decode), variance + own * scale**2)

    least = 1 if warm is None else NEGLIGIBLE  # A mixture of warm and cold arrivals has parts of requests.
    parts = [part(count / jobs * at_once, count.clamp_min(least), *rest) for count, *rest in classes]
    _, mean, of_all = part(chance, jobs, *sums)
    return Mixture((*parts, Lognormal(chance, mean.add_(no_place), of_all.addcmul_(no_place, no_place))))


def later_tokens(classes: tuple[OutputClass, ...], latency: Latency, least_s: Tensor, scale: Tensor) -> Mixture:
    """Return by how much TPOT exceeds `least_s`, in seconds times `scale`, as a lognormal for each class of outputs."""
    parts = []
    for share, inverse in classes:
        mean_s, variance = latency.tpot(inverse)
        parts.append(Lognormal(share.expand_as(mean_s), (mean_s - least_s) * scale, variance * scale**2))
    return Mixture(tuple(parts))
