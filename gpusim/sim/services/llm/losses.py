"""The requests that an LLM fleet loses, in the fluid model: with their replica, or when their client gives up.

Times are in seconds.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.sim.params import Value
from gpusim.sim.services.llm.batch import NEGLIGIBLE, TINY, Running, drain_s, total
from gpusim.sim.services.llm.costs import Replica
from gpusim.sim.tensors import clamp
from gpusim.workloads.tokens import Outputs

# The tokens that a request has left lie in these spans, in mean outputs of its class, and mostly near their start.
NEW = {"short": (0.15, 4.4), "long": (0.7, 2.2)}
RUNNING = {"short": (0.0, 4.0), "long": (0.0, 2.8)}


class Drained(NamedTuple):
    """What one released replica does with its batch."""

    finished: Outputs
    killed: Value  # requests that still run when its grace ends
    billed_s: Tensor


class Cut(NamedTuple):
    """The requests that time out even with no wait."""

    each: Running  # the share of every class in one request, with the tokens that all its tries decode
    dropped: Value  # the share of the requests
    useful: Value  # the share of the decoded tokens that is for the other requests


class Clients(NamedTuple):
    """The clients of a fleet, where they time out. Each field is float64 [*B]."""

    sent: Tensor  # tries in a step, averaged over a timeout
    retrying: Tensor  # requests that were cancelled in the last step, and come again in the next


def outlasting(name: str, own: Outputs, tokens: Tensor, spans: dict[str, tuple[float, float]]) -> tuple[Tensor, Tensor]:
    """Return the share of a class that needs over `tokens` more, and the share of its tokens that lie beyond."""
    (least, most), reached = (
        spans["short" if name == "short" else "long"],
        tokens * own.requests / (own.tokens_left + TINY),
    )
    share = clamp((most - reached) / (most - least), 0, 1).square().square()
    return share, torch.maximum(share * (most - reached) / 5, 1 - reached)


def drain(replica: Replica, batch: Running, grace_s: Tensor | None) -> Drained:
    """Run a released replica's batch to its end, or to that of its grace. On average half of the batch is left."""
    whole, billed_s = total(batch), drain_s(replica, batch)
    if grace_s is None:
        return Drained(whole, 0.0, billed_s)
    per_request_s = replica.per_decoding_s(whole.reads_left / (whole.tokens_left + TINY))
    tokens = grace_s / (replica.timings.iteration_s + per_request_s * (whole.requests + 1) / 2)
    finished = total({name: own.times(1 - outlasting(name, own, tokens, RUNNING)[0]) for name, own in batch.items()})
    billed_s = torch.minimum(billed_s, grace_s * clamp(whole.requests, high=1))
    return Drained(
        finished, whole.requests - finished.requests, torch.maximum(billed_s, replica.decoding_work_s(*finished[1:]))
    )


def cut_short(each: Running, tokens: Tensor, retries: int) -> Cut:
    """Cancel the requests that need over `tokens`. Each try of theirs decodes that many."""
    kept, dropped, wasted = {}, torch.zeros_like(tokens), torch.zeros_like(tokens)
    for name, own in each.items():
        share, beyond = outlasting(name, own, tokens, NEW)
        one_try = tokens * share * own.requests
        factor = clamp(1 - beyond + retries * one_try / (own.tokens_left + TINY), low=1e-3)
        kept[name] = Outputs(own.requests, own.tokens_left * factor, own.reads_left * factor)
        dropped, wasted = dropped + share * own.requests, wasted + (1 + retries) * one_try
    return Cut(kept, clamp(dropped, high=1), clamp(1 - wasted / total(kept).tokens_left, low=0))


def expire(
    queued: Tensor, longest: Tensor, admitted: Tensor, in_prefill: Tensor, retries: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the tries that a queue beyond `longest` makes time out, waiting and running, and those that come again.

    Such a queue admits requests that are about to be cancelled, and their prompts take the time of others.
    `in_prefill` is the share of a full replica's time that goes to prompts.
    """
    waiting = clamp(queued - longest, low=0)
    running = torch.minimum(waiting * in_prefill / clamp(1 - in_prefill, low=0.01), admitted)
    cancelled = waiting + running
    # If every try fails with the same chance, the tries in the queue are a geometric series.
    chance = cancelled / (waiting + admitted + NEGLIGIBLE)
    last = tries = torch.ones_like(queued)
    for _ in range(retries):
        last = last * chance
        tries = tries + last
    return waiting, running, cancelled * (1 - last / tries)
