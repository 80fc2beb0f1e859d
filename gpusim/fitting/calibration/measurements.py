"""These classes hold what any benchmark tool measured on one replica. Times are in seconds."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

# A measurement outside these ranges is damaged, or in another unit than its name says.
TOKENS, TTFT_S, TPOT_S = (1, 1e7), (1e-4, 1e5), (1e-4, 60)


class Run(NamedTuple):
    """A run holds the means of one benchmark at a request rate or a number of clients. NaN stands for unknown."""

    input_tokens: float
    output_tokens: float
    ttft_s: float
    tpot_s: float
    request_rate: float = math.nan
    concurrency: float = math.nan
    completed_per_s: float = math.nan
    duration_s: float = math.nan
    input_spread: float = 0.0  # the standard deviation of the input tokens
    output_spread: float = 0.0
    is_poisson: bool = True  # whether arrivals are Poisson, rather than evenly spaced
    is_cut_off: bool = False  # whether the run ended at a time limit, and so left requests unfinished
    failed_share: float = 0.0
    cached_tokens: float = 0.0  # the input tokens that hit the prefix cache, and so were not computed

    @property
    def running(self) -> float:
        """Return the mean number of requests that were decoding, by Little's law."""
        rate = self.request_rate if math.isnan(self.completed_per_s) else self.completed_per_s
        return self.concurrency if math.isnan(rate) else rate * self.output_tokens * self.tpot_s

    def fault(self) -> str | None:
        """Return why the run cannot be used, or None if it can."""
        for name, value, (least, most) in (
            ("prompt length", self.input_tokens, TOKENS),
            ("output length", self.output_tokens, TOKENS),
            ("TTFT", self.ttft_s, TTFT_S),
            ("TPOT", self.tpot_s, TPOT_S),
        ):
            if not least <= value <= most:
                return f"its {name} is missing, or not of a possible size in its unit"
        if self.output_tokens < 2:
            return "it has under two output tokens, and so no TPOT"
        if not (1e-6 < self.request_rate < 1e6 or 1 <= self.concurrency < 1e6):
            return "it has neither a positive request rate nor a concurrency"
        if self.completed_per_s < 1e-6 or self.completed_per_s > 1e6 or self.ttft_s > self.duration_s:
            return "its throughput or its duration is impossible"
        if not (0 <= self.input_spread <= TOKENS[1] and 0 <= self.output_spread <= TOKENS[1]):
            return "the spread of its lengths is impossible"
        if not 0 <= self.cached_tokens <= self.input_tokens:
            return "its cached tokens are not a part of its prompt"
        if self.failed_share > 0.05:
            return "over 5% of its requests failed"
        if self.is_cut_off and self.concurrency != 1 and self.output_tokens * self.tpot_s > self.duration_s / 4:
            return "a request lasts over a quarter of the run, so it never settled"
        return None


class Request(NamedTuple):
    """A request comes from a run in which each one was timed."""

    arrival_s: float
    input_tokens: float
    output_tokens: float
    ttft_s: float
    tpot_s: float
    cached_tokens: float = 0.0

    def fault(self) -> str | None:
        is_possible = (
            1 <= self.input_tokens <= TOKENS[1] and 1 <= self.output_tokens < 1e6 and abs(self.arrival_s) < 1e11
        )
        is_timed = TTFT_S[0] <= self.ttft_s <= TTFT_S[1] and 0 <= self.tpot_s <= TPOT_S[1]
        return (
            None
            if is_possible and is_timed and 0 <= self.cached_tokens <= self.input_tokens
            else "a count or a time is missing or impossible"
        )


@dataclass
class Measurements:
    runs: list[Run] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    limits: dict[str, int] = field(default_factory=dict)  # the profile's limits that the files state
    models: set[str] = field(default_factory=set)
    dropped: dict[str, list[str]] = field(default_factory=dict)  # the places of the dropped records, by reason
    notes: list[str] = field(default_factory=list)
