"""The distributions of TTFT and TPOT in one step of the fluid model. Times are in seconds."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.sim.delays import Delay, Lognormal, Mixture
from gpusim.sim.services.llm.costs import Replica
from gpusim.workloads.demand import Arrivals
from gpusim.workloads.tokens import TokenSums

BRIEF = 0.15  # An output is brief if it has less than this share of the mean's tokens.


class Latency(NamedTuple):
    """What the distributions are built from. Each tensor is float32 [*B]."""

    before_prompt_s: Tensor  # the wait behind the prompts and the iterations of others
    variance: Tensor  # the variance of `before_prompt_s`
    for_place: Delay  # the wait for a place in a batch, besides that for the backlog
    decode_s: Tensor  # an iteration with no prompt
    finished: Tensor  # requests that ended in the step
    tpot_s: Tensor  # the TPOT of a very long output
    tpot_variance: Tensor
    # Others' prompts stall a request. The next two are spread over its tokens, and add to the two above.
    stall_s: Tensor
    stall_spread: Tensor
    stall_variance: Tensor


class OutputClass(NamedTuple):
    """Outputs of similar length. A stall raises the TPOT of a brief one far more than that of the others."""

    share: Any
    inverse: Any  # the mean of 1 over the tokens that share a stall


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
    jobs, classes, sums = map_tensors(
        lambda each: each.float().view(len(each), *[1] * (like.dim() - 2), -1),
        (arrivals.jobs.clamp_min(1), arrivals.work.classes, arrivals.work.sums[:2]),
    )

    def part(share: Tensor, count: Tensor, total: Tensor, squared: Tensor, waits: bool = False) -> Lognormal:
        own_s, variance = replica.own_prompt(TokenSums(total / count, squared / count, None, None, None), like)
        mean_s, variance = latency.before_prompt_s + own_s, latency.variance + variance
        mean_s, variance = (mean_s + place_s, variance + place_s * place_s) if waits else (mean_s, variance)
        return Lognormal(share, mean_s * scale, variance * scale**2)

    at_once = [part(count / jobs * (1 - chance), count.clamp_min(1), *rest) for count, *rest in classes]
    return Mixture((*at_once, part(chance, jobs, *sums, waits=True)))


def later_tokens(classes: tuple[OutputClass, ...], latency: Latency, least_s: Tensor, scale: Tensor) -> Mixture:
    """Return by how much TPOT exceeds `least_s`, in seconds times `scale`, as a lognormal for each class of outputs."""
    parts = []
    for share, inverse in classes:
        mean_s = latency.tpot_s - least_s + latency.stall_s * inverse
        variance = latency.tpot_variance + (latency.stall_variance + latency.stall_spread * inverse) * inverse
        parts.append(Lognormal(torch.ones_like(mean_s) * share, mean_s * scale, variance * scale**2))
    return Mixture(tuple(parts))
