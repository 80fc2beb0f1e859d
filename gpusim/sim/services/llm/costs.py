"""What requests cost one replica of an LLM engine, in closed form. Times are in seconds."""

import math
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpusim.settings.profile import Profile
from gpusim.sim.params import Value
from gpusim.sim.tensors import clamp, full_like
from gpusim.workloads.tokens import TokenSums

MOST_IN_PREFILL = 0.98  # Beyond this share of a step a queue builds up, and the backlog takes over.
# The next two are fitted to event simulations.
TOGETHER = 0.7  # Prompts of this share of an iteration's tokens are as often computed together as in turn.
TAIL = 2.3  # This scales the second moment of the wait behind a prompt, which is 4/3 with no queue.


class Gauges(NamedTuple):
    """What the engines' own metrics would show of the last step. These are keys of the observation."""

    kv_usage: Tensor  # the share of the cache in use, as a mean over ready replicas
    prompt_tokens_per_s: Tensor
    output_tokens_per_s: Tensor
    completions_per_s: Tensor
    ttft_s: Tensor  # the mean TTFT
    ttft_deviation_s: Tensor
    tpot_s: Tensor
    tpot_deviation_s: Tensor

    def of_fleet(self, replicas: Tensor) -> "Gauges":
        """Return the gauges of a fleet in which every replica has these."""
        each = zip(self._fields, self, strict=True)
        return Gauges(*(value * replicas if name.endswith("_per_s") else value for name, value in each))


class Timings(NamedTuple):
    """The times of a `Profile`, as numbers or as tensors."""

    iteration_s: Any
    prompt_token_s: Any
    decode_request_s: Any
    context_token_s: Any
    prompt_quadratic_s: Any
    ttft_overhead_s: Any


class Limits(NamedTuple):
    """The limits of a `Profile`, which shape the computation."""

    kv_cache_tokens: int
    batched_tokens: int
    most_sequences: int
    slots: int  # A full replica runs this many average requests.


class Replica(NamedTuple):
    """One engine and its usual requests. Its methods take numbers, arrays or tensors alike, unless typed otherwise."""

    limits: Limits
    timings: Timings
    mean: TokenSums  # the mean request of the fit part
    skew: Any  # the prompts' third moment times their first, over the square of their second

    @classmethod
    def of(cls, profile: Profile, requests: TokenSums) -> "Replica":
        mean = TokenSums(*(float(each.mean()) for each in requests))
        sequences = min(profile.max_num_seqs, profile.max_num_batched_tokens)
        slots = max(1, min(sequences, int(profile.kv_cache_tokens * mean.decoded / mean.context)))
        limits = Limits(profile.kv_cache_tokens, profile.max_num_batched_tokens, sequences, slots)
        timings = Timings(*(getattr(profile, name) for name in Timings._fields))
        return cls(limits, timings, mean, float((requests.prompt**3).mean() * mean.prompt / mean.prompt_squared**2))

    def holding(self, tokens: Any) -> "Replica":
        """Return a replica that fits requests of this many tokens, since they share prefixes."""
        return self._replace(limits=self.limits._replace(kv_cache_tokens=tokens))

    def prefill_s(self, sums: TokenSums) -> Any:
        return self.timings.prompt_token_s * sums.prompt + self.timings.prompt_quadratic_s * sums.prompt_squared

    def per_decoding_s(self, context: Any) -> Any:
        """Return what one more request adds to an iteration."""
        return self.timings.decode_request_s + self.timings.context_token_s * context

    def decoding_work_s(self, decoded: Any, context: Any) -> Any:
        """Return the least time that decoding can take: every iteration is full, by the limit that usually fills it."""
        limits, timings = self.limits, self.timings
        by_count = limits.slots == limits.most_sequences
        iterations = decoded * (1 / limits.most_sequences) if by_count else context * (1 / limits.kv_cache_tokens)
        return timings.iteration_s * iterations + timings.decode_request_s * decoded + timings.context_token_s * context

    def work_s(self, sums: TokenSums) -> Any:
        return self.prefill_s(sums) + self.decoding_work_s(sums.decoded, sums.context)

    def steady_batch(self, utilisation: Any) -> Any:
        """Return the average requests that run at this share of the peak throughput."""
        full_s, mean = self.work_s(self.mean), self.mean
        own_s = self.prefill_s(mean) + self.per_decoding_s(mean.context / mean.decoded) * mean.decoded
        return utilisation * mean.decoded * self.timings.iteration_s / (full_s - utilisation * own_s)

    def steady_gauges(self, batch: Tensor, waiting: float) -> Gauges:
        """Return the gauges after these average requests have been running and waiting for long."""
        mean = TokenSums(*(full_like(batch, each) for each in self.mean))
        context, prefill_s = self.mean.context / self.mean.decoded, self.prefill_s(self.mean)
        decode_s = self.timings.iteration_s + self.per_decoding_s(context) * batch
        tpot_s = decode_s + batch * (prefill_s / self.mean.decoded)
        rate = batch / (self.mean.decoded * tpot_s)
        for_prompts_s, variance = self.behind_prompts(rate * prefill_s, decode_s, batch, mean)
        own_s, chunks, own_variance = self.own_prompt(mean)
        return Gauges(
            kv_usage=batch * (context / self.limits.kv_cache_tokens),
            prompt_tokens_per_s=rate * self.mean.prompt,
            output_tokens_per_s=rate * (self.mean.decoded + 1),
            completions_per_s=rate,
            ttft_s=self.timings.ttft_overhead_s
            + waiting * self.work_s(self.mean)
            + for_prompts_s
            + own_s
            + chunks * decode_s,
            ttft_deviation_s=(variance + own_variance).sqrt(),
            tpot_s=tpot_s,
            tpot_deviation_s=(self.stall_variance(rate, tpot_s, mean) * mean.inverse_decoded).sqrt(),
        )

    def alone(self, requests: TokenSums) -> dict[str, np.ndarray]:
        """Return the latencies of each request on an idle replica, which no fleet can better."""
        timings, chunks = self.timings, np.ceil(requests.prompt / self.limits.batched_tokens)
        return {
            "ttft": timings.ttft_overhead_s + self.prefill_s(requests) + chunks * timings.iteration_s,
            "tpot": timings.iteration_s + self.per_decoding_s(requests.context / requests.decoded),
        }

    def own_prompt(self, mean: TokenSums) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean time of a request's prompt, the iterations that it takes, and the variance of that time."""
        timings = self.timings
        chunks = clamp(mean.prompt * (1 / self.limits.batched_tokens) + 0.5, low=1)
        slope = timings.prompt_token_s + 2 * timings.prompt_quadratic_s * mean.prompt
        spread = clamp(mean.prompt_squared - mean.prompt * mean.prompt, low=0)
        return self.prefill_s(mean), chunks, slope * slope * spread

    def stall_variance(self, rate: Tensor, tpot_s: Tensor, mean: TokenSums, dispersion: Value = 1.0) -> Tensor:
        """Return the variance of the stalls for each token, where others' prompts come at `rate` a second."""
        return rate * tpot_s * self.prefill_s(mean) ** 2 * (mean.prompt_squared / mean.prompt**2 - 1 + dispersion)

    def weighted_prefill_s(self, mean: TokenSums) -> Any:
        """Return the time of the prompt that a random token is in."""
        return self.prefill_s(mean) * mean.prompt_squared / mean.prompt**2

    def chunked(self, mean: TokenSums) -> Tensor:
        """Return how far prompts fill whole iterations, and so are computed one after another and not together."""
        return mean.prompt_squared / (mean.prompt_squared + mean.prompt * (TOGETHER * self.limits.batched_tokens))

    def behind_prompts(
        self,
        in_prefill: Tensor,
        decode_s: Tensor,
        running: Tensor,
        mean: TokenSums,
        unevenness: Value = 1.0,
        meets: Value = 1.0,
        companions: Value = 0.0,
        horizon_s: Value = math.inf,
    ) -> tuple[Tensor, Tensor]:
        """Return the mean and variance of what other requests add to TTFT.

        An arrival waits for the rest of an iteration. Long ones gather many prompts, and those that fit in the next
        one finish together: a gated queue. A router spreads them out, which leaves this share of `unevenness`, and the
        share `meets` of the wait behind prompts. In a burst, as many `companions` come just before as just after.
        The queue has only `horizon_s` in which to grow.
        """
        in_prefill, chunks = clamp(in_prefill, high=MOST_IN_PREFILL), self.chunked(mean)
        weighted_s, chance = self.weighted_prefill_s(mean), in_prefill * meets
        idle = ((1 - in_prefill).square() + in_prefill.square().square() * weighted_s / horizon_s).sqrt()
        growth = (1 + in_prefill * (chunks + 2 * (1 - chunks) * unevenness)) / (2 * idle)
        decodes_s = clamp(running, high=1) * decode_s * growth
        prompts_s = weighted_s * growth / (1 + in_prefill)  # An arrival during a prompt waits this long.
        variance = chance * prompts_s * prompts_s * (TAIL * self.skew - chance) + decodes_s * decodes_s / 3
        in_burst_s = companions * (2 - chunks) * self.prefill_s(mean) / idle
        variance = variance + in_burst_s * (in_burst_s + weighted_s + 2 * chance * prompts_s)
        return decodes_s + chance * prompts_s + in_burst_s, variance
