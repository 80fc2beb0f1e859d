"""This module gives each request its tokens, from the trace or else by sampling, and sums them over a step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.workloads.sizes import POOL, sample_sizes
from gpusim.workloads.timeline import RequestLog, Timeline
from gpusim.workloads.workload import Workload

BUILT_IN = {"tokens_in": 1000.0, "tokens_out": 200.0}
CLASSES = 4  # Prompts fall into this many classes by length.
# Each class of long outputs begins at this many mean outputs. Mixed with the rest, they would seem to slow all.
LONG_OUTPUTS = {"long": 4, "longest": 20}
MAX_CUT_SHARE = 0.01  # If a larger share of requests is too long for the cache, the profile is the wrong one.
MIN_DECODED = 0.01  # A request decodes at least this many tokens, so that even one of one token has a context.


class Tokens(NamedTuple):
    """Tokens have a row for each request of the timeline's log, or of the pool if there is no log."""

    counts: np.ndarray  # int64 [requests, 2] prompt and output tokens
    fit_rows: int  # the rows of the fit part, which are the only ones that statistics may use
    notes: tuple[str, ...]
    warm: "WarmPrompts | None" = None  # It is None without a prefix cache.


class WarmPrompts(NamedTuple):
    """Each prompt as it is if all of its reusable tokens hit the prefix cache."""

    reusable: np.ndarray  # [classes, requests] as in `Prefixes`
    computed: np.ndarray  # [requests] the length of a prompt with no hit that takes as long


class TokenSums(NamedTuple):
    """These are sums of tokens over some requests. Unlike means, sums can be added and shared out in proportion."""

    prompt: Any
    prompt_squared: Any
    decoded: Any  # output tokens after the first, which comes with the prompt
    context: Any  # the cached tokens that decoding reads
    inverse_decoded: Any  # It is 0 for a request of one token, which nothing can stall.


class PromptSums(NamedTuple):
    """These are sums over the prompts of one class."""

    count: Any
    total: Any
    squared: Any


class Outputs(NamedTuple):
    """These are sums over the outputs that some requests have yet to decode."""

    requests: Any
    tokens_left: Any  # the tokens that are still to be decoded
    reads_left: Any  # the cached tokens that decoding them will read

    def times(self, factor: Any) -> "Outputs":
        return Outputs(*(each * factor for each in self))

    def plus(self, *others: "Outputs") -> "Outputs":
        return Outputs(*(sum(rest, own) for own, *rest in zip(self, *others, strict=True)))


class WarmWork(NamedTuple):
    """These are sums over `WarmPrompts`. The first three count the computed tokens."""

    prompt: Any
    prompt_squared: Any
    classes: tuple[PromptSums, ...]
    reusable: tuple[Any, ...]


class TokenWork(NamedTuple):
    """This tuple holds the work that a step's arrivals bring."""

    sums: TokenSums
    long: dict[str, Outputs]  # the part of `sums` in each class of LONG_OUTPUTS
    classes: tuple[PromptSums, ...]  # the prompts by class, for the tail of TTFT, which long prompts decide
    warm: WarmWork | None = None


def given_tokens(workload: Workload, timeline: Timeline, step_s: float, key: str) -> float | np.ndarray | None:
    """Return the mean of `key` from the settings or the trace's counters, or else each request's count from the log."""
    mean: float | None = getattr(workload.settings, key)
    if mean is None and workload.trace is not None:
        mean = workload.trace.mean_tokens(key, timeline.fit_steps * step_s)
    return mean if mean or timeline.log is None else getattr(timeline.log.requests, key)


def request_tokens(workload: Workload, timeline: Timeline, step_s: float, most: int) -> Tokens:
    """Return the tokens of each request. A request with more than `most` tokens in all is cut to that length."""
    settings, log, columns, notes = workload.settings, timeline.log, [], []
    rows, fit_rows = (POOL, POOL) if log is None else (len(log.times), log.fit_rows)
    for stream, (key, built_in) in enumerate(BUILT_IN.items()):
        given, sigma = given_tokens(workload, timeline, step_s, key), getattr(settings, f"{key}_sigma")
        if not isinstance(given, np.ndarray):
            seed = (abs(settings.shape_seed), 4, stream)
            parts = {(*seed, 0): fit_rows, (*seed, 1): rows - fit_rows}
            if workload.has_files and given is None:
                fix = f"set workload.{key}" + f", or workload.{key}_column" * (log is not None)
                notes.append(
                    f"the trace gives no {key} for most requests, so a mean of {built_in:,.0f} is assumed; {fix}"
                )
            given = sample_sizes("lognormal", given or built_in, sigma, parts)
        elif log is not None and len(patched := log.requests.imputed.get(key, ())):
            notes.append(f"{len(patched):,} request(s) have no valid {key}, and took the median")
        columns.append(given)
    counts = np.stack(columns, 1).round().astype(np.int64).clip(1)
    if too_long := int((counts.sum(1) > most).sum()):
        text = f"{too_long:,} of {rows:,} requests have more than the {most:,} tokens that the profile's cache holds"
        if too_long > MAX_CUT_SHARE * rows or most < 2:
            raise GpusimError(f"{text}; choose another env.profile, or check the token counts")
        notes.append(f"{text}, and were cut to that")
        counts[:, 1] = counts[:, 1].clip(max=np.maximum(most // 2, most - counts[:, 0]))
        counts[:, 0] = counts[:, 0].clip(max=most - counts[:, 1])
    return Tokens(counts, fit_rows, tuple(notes))


def sums_of(counts: np.ndarray) -> TokenSums:
    """Return the token sums of each request on its own."""
    prompt, output = counts.T.astype(float)
    decoded = (output - 1).clip(MIN_DECODED)
    return TokenSums(prompt, prompt**2, decoded, decoded * (prompt + output / 2), (output > 1) / decoded)


def mean_work(tokens: Tokens) -> TokenWork:
    """Return the mean work of a request in the fit part, as Python numbers."""
    return _as_work([float(each[: tokens.fit_rows].mean()) for each in _columns(tokens)])


def _columns(tokens: Tokens) -> Iterator[np.ndarray]:
    """Yield the leaves of `TokenWork`, each with a value for every request."""
    yield from (sums := sums_of(tokens.counts))
    edges = np.multiply(list(LONG_OUTPUTS.values()), sums.decoded[: tokens.fit_rows].mean() + 1)
    by_output = np.searchsorted(edges, sums.decoded)
    for index in range(len(LONG_OUTPUTS)):
        yield from (each * (by_output == index + 1) for each in (1.0, sums.decoded, sums.context))
    prompts = [sums.prompt] if tokens.warm is None else [sums.prompt, tokens.warm.computed]
    edges = _class_edges(np.concatenate([each[: tokens.fit_rows] for each in prompts]))
    yield from _by_class(sums.prompt, edges)
    if tokens.warm is not None:
        yield from (tokens.warm.computed, tokens.warm.computed**2)
        yield from _by_class(tokens.warm.computed, edges)
        yield from tokens.warm.reusable


def _by_class(prompts: np.ndarray, edges: np.ndarray) -> Iterator[np.ndarray]:
    by_prompt = np.searchsorted(edges, prompts)
    for index in range(CLASSES):
        yield from (each * (by_prompt == index) for each in (1.0, prompts, prompts**2))


def _as_work(columns: Iterable[Any]) -> TokenWork:
    leaves = iter(columns)

    def classes() -> tuple[PromptSums, ...]:
        return tuple(PromptSums(*islice(leaves, 3)) for _ in range(CLASSES))

    sums = TokenSums(*islice(leaves, len(TokenSums._fields)))
    long, cold = {name: Outputs(*islice(leaves, 3)) for name in LONG_OUTPUTS}, classes()
    warm = list(islice(leaves, 2))
    return TokenWork(sums, long, cold, WarmWork._make([*warm, classes(), tuple(leaves)]) if warm else None)


def _class_edges(prompts: np.ndarray) -> np.ndarray:
    """Return the edges between the classes of prompts. K-means gives a mode in the tail a class of its own."""
    ordered = np.quantile(prompts, np.linspace(0, 1, 4098)[1:-1])
    edges, total = np.quantile(ordered, 1 - np.geomspace(0.6, 0.05, CLASSES - 1)), np.append(0, ordered.cumsum())
    for _ in range(50):
        cuts = np.r_[0, np.searchsorted(ordered, edges, side="right"), len(ordered)]
        sizes = np.diff(cuts)
        centres = np.where(sizes > 0, np.diff(total[cuts]) / sizes.clip(1), ordered[cuts[:-1].clip(max=cuts[-1] - 1)])
        edges = (centres[1:] + centres[:-1]) / 2
    return edges


def work_by_step(tokens: Tokens, log: RequestLog, device: torch.device) -> TokenWork:
    """Return the work that arrives in each step of the log. Each leaf is float64 [steps]."""
    steps = log.times.astype(np.int64)
    columns = [np.bincount(steps, each * log.copies, len(log.counts)) for each in _columns(tokens)]
    return _as_work(torch.as_tensor(np.stack(columns), device=device))


@dataclass(frozen=True, eq=False)
class TokenPool:
    """A pool gives a step's arrivals the tokens of consecutive requests, starting at a random place."""

    running_totals: Tensor  # float64 [leaves, 2 x requests + 1] cumulative sums, twice through the pool

    @classmethod
    def of(cls, tokens: Tokens, device: torch.device) -> "TokenPool":
        columns = list(_columns(tokens))
        totals = np.zeros((len(columns), 2 * len(tokens.counts) + 1))
        for row, column in zip(totals, columns, strict=True):
            np.tile(column, 2).cumsum(out=row[1:])
        return cls(torch.as_tensor(totals, device=device))

    def draw(self, jobs: Tensor, generator: torch.Generator) -> TokenWork:
        totals, size = self.running_totals, self.running_totals.shape[1] // 2
        first = torch.randint(size, jobs.shape, generator=generator, device=jobs.device)
        whole = totals[:, size].view(-1, *[1] * jobs.dim()) * (jobs // size)
        return _as_work(totals[:, first + jobs % size] - totals[:, first] + whole)
