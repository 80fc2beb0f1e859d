"""What requests cost one replica of an LLM engine, in closed form. Times are in seconds."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpusim.settings.profile import Profile
from gpusim.sim.params import Value, clamp, full_like
from gpusim.workloads.tokens import TokenSums

MOST_IN_PREFILL = 0.98  # beyond this a queue builds up, and the backlog takes over


class Gauges(NamedTuple):
    """What the engines' own metrics would show of the last step. These are keys of the observation."""

    kv_usage: Tensor  # from 0 to 1, the mean over ready replicas
    prompt_tokens_per_s: Tensor
    output_tokens_per_s: Tensor
    completions_per_s: Tensor
    ttft_s: Tensor  # the mean
    ttft_deviation_s: Tensor
    tpot_s: Tensor
    tpot_deviation_s: Tensor

    def of_fleet(self, replicas: Tensor) -> "Gauges":
        """From those of one replica."""
        each = zip(self._fields, self, strict=True)
        return Gauges(*(value * replicas if name.endswith("_per_s") else value for name, value in each))


@dataclass(frozen=True)
class Replica:
    """The methods take the sums of numbers, of arrays or of tensors alike, unless their types say otherwise."""

    profile: Profile
    mean: TokenSums  # of the requests in the fit part
    skew: float  # of their prompts: the third moment times the first, over the square of the second

    @classmethod
    def of(cls, profile: Profile, requests: TokenSums) -> "Replica":
        mean = TokenSums(*(float(each.mean()) for each in requests))
        return cls(profile, mean, float((requests.prompt**3).mean() * mean.prompt / mean.prompt_squared**2))

    @property
    def most_sequences(self) -> int:
        return min(self.profile.max_num_seqs, self.profile.max_num_batched_tokens)

    @property
    def slots(self) -> int:
        """The average requests that it runs when it is full."""
        fit = int(self.profile.kv_cache_tokens * self.mean.decoded / self.mean.context)
        return max(1, min(self.most_sequences, fit))

    def prefill_s(self, sums: TokenSums) -> Any:
        return self.profile.prompt_token_s * sums.prompt + self.profile.prompt_quadratic_s * sums.prompt_squared

    def per_decoding_s(self, context: Any) -> Any:
        """What one more request adds to an iteration."""
        return self.profile.decode_request_s + self.profile.context_token_s * context

    def decoding_work_s(self, decoded: Any, context: Any) -> Any:
        """The least that decoding can take: when every iteration is full, by the limit that usually fills it."""
        profile = self.profile
        by_count = self.slots == self.most_sequences
        iterations = decoded * (1 / self.most_sequences) if by_count else context * (1 / profile.kv_cache_tokens)
        return profile.iteration_s * iterations + profile.decode_request_s * decoded + profile.context_token_s * context

    def work_s(self, sums: TokenSums) -> Any:
        return self.prefill_s(sums) + self.decoding_work_s(sums.decoded, sums.context)

    def steady_batch(self, utilisation: Any) -> Any:
        """The average requests that run while it serves this share of the most that it can."""
        full_s, mean = self.work_s(self.mean), self.mean
        own_s = self.prefill_s(mean) + self.per_decoding_s(mean.context / mean.decoded) * mean.decoded
        return utilisation * mean.decoded * self.profile.iteration_s / (full_s - utilisation * own_s)

    def steady_gauges(self, batch: Tensor, waiting: float) -> Gauges:
        """When these average requests have been running and waiting for long."""
        mean = TokenSums(*(full_like(batch, each) for each in self.mean))
        context, prefill_s = self.mean.context / self.mean.decoded, self.prefill_s(self.mean)
        decode_s = self.profile.iteration_s + self.per_decoding_s(context) * batch
        tpot_s = decode_s + batch * (prefill_s / self.mean.decoded)
        rate = batch / (self.mean.decoded * tpot_s)
        for_prompts_s, variance = self.behind_prompts(rate * prefill_s, decode_s, batch, mean)
        own_s, own_variance = self.own_prompt(mean, decode_s)
        return Gauges(
            kv_usage=batch * (context / self.profile.kv_cache_tokens),
            prompt_tokens_per_s=rate * self.mean.prompt,
            output_tokens_per_s=rate * (self.mean.decoded + 1),
            completions_per_s=rate,
            ttft_s=self.profile.ttft_overhead_s + waiting * self.work_s(self.mean) + for_prompts_s + own_s,
            ttft_deviation_s=(variance + own_variance).sqrt(),
            tpot_s=tpot_s,
            tpot_deviation_s=self.tpot_variance(rate, tpot_s, mean).sqrt(),
        )

    def alone(self, requests: TokenSums) -> dict[str, np.ndarray]:
        """The latencies of each request on an idle replica, which no fleet can better."""
        profile, chunks = self.profile, np.ceil(requests.prompt / self.profile.max_num_batched_tokens)
        return {
            "ttft": profile.ttft_overhead_s + self.prefill_s(requests) + chunks * profile.iteration_s,
            "tpot": profile.iteration_s + self.per_decoding_s(requests.context / requests.decoded),
        }

    def own_prompt(self, mean: TokenSums, decode_s: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and variance of the iterations that compute a request's prompt, without other prompts."""
        profile = self.profile
        chunks = clamp(mean.prompt * (1 / profile.max_num_batched_tokens) + 0.5, low=1)
        slope = profile.prompt_token_s + 2 * profile.prompt_quadratic_s * mean.prompt
        spread = clamp(mean.prompt_squared - mean.prompt * mean.prompt, low=0)
        return self.prefill_s(mean) + chunks * decode_s, slope * slope * spread

    def tpot_variance(self, rate: Tensor, tpot_s: Tensor, mean: TokenSums) -> Tensor:
        """Between requests, from how many prompts happen to interrupt each, with `rate` arrivals a second."""
        token_s = self.prefill_s(mean) / mean.prompt
        return rate * token_s * token_s * mean.prompt_squared * tpot_s * mean.inverse_decoded

    def behind_prompts(
        self, in_prefill: Tensor, decode_s: Tensor, running: Tensor, mean: TokenSums, unevenness: Value = 1.0
    ) -> tuple[Tensor, Tensor]:
        """The mean and variance of what other requests add to TTFT.

        An arrival waits for the rest of an iteration. Long ones gather many prompts, and those that fit in the next
        one finish together: a gated queue. A router spreads them out, which leaves this share of `unevenness`.
        """
        in_prefill = clamp(in_prefill, high=MOST_IN_PREFILL)
        weighted = mean.prompt_squared / mean.prompt  # the length of the prompt that a random token is in
        weighted_s = self.prefill_s(mean) * weighted / mean.prompt
        chunks = clamp(weighted * (1 / self.profile.max_num_batched_tokens), high=1)
        growth = 1 + in_prefill * (chunks + 2 * (1 - chunks) * unevenness)
        decodes_s = clamp(running, high=1) * decode_s / (2 - 2 * in_prefill) * growth
        prompts_s = weighted_s / (2 - 2 * in_prefill * in_prefill) * growth  # for one that arrives during a prompt
        variance = in_prefill * prompts_s * prompts_s * (4 / 3 * self.skew - in_prefill) + decodes_s * decodes_s / 3
        return decodes_s + in_prefill * prompts_s, variance
