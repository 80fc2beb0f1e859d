"""This module makes a run or a request of a record, in one way for every tool and every format."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpusim.fitting.calibration.measurements import Request, Run
from gpusim.fitting.calibration.tools import LIMITS, TIMES, UNITS, Key, key_of

BLANKS = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none", "not set"}
CLOSED_PATTERNS = {"synchronous", "concurrent", "concurrency", "throughput"}  # These have clients, and no rate.
PARALLELISMS = ("tensor_parallel", "pipeline_parallel", "data_parallel")
EVEN_BURSTINESS = 4  # Above this shape of their gamma distribution, gaps between arrivals are nearly even.


class Unusable(Exception):
    """The record gives no run or request. The message says why."""


class Record:
    """A record holds the values of one run or request by their roles. It ignores names that have no role."""

    def __init__(self, named: Iterable[tuple[str, Any]] = (), outer: "Record | None" = None) -> None:
        self.roles: dict[str, dict[Key, list[Any]]] = {}
        self.uses_medians = False
        for name, value in named:
            if key := key_of(name):
                values = self.roles.setdefault(key.role, {}).setdefault(key, [])
                values += [each for each in (value if isinstance(value, list) else [value]) if not _is_blank(each)]
        self.roles = (outer.roles if outer else {}) | self.roles

    @property
    def is_timed(self) -> bool:
        return "ttft" in self.roles or "first_token_at" in self.roles

    def missing_columns(self) -> list[str]:
        """Return the columns that a table with these names still needs."""
        needs = {
            "input_tokens": ("input_tokens", "total_input"),
            "output_tokens": ("output_tokens", "total_output"),
            "tpot_ms": ("tpot", "latency", "last_token_at"),
            "request_rate or concurrency": ("request_rate", "concurrency", "mean_concurrency", "arrival", "queued_at"),
        }
        return [name for name, roles in needs.items() if self.roles.keys().isdisjoint(roles)]

    def labels(self, role: str) -> list[str]:
        """Return the role's values as printable text, with those of its most trusted name first."""
        values = (each for _, own in sorted(self.roles.get(role, {}).items(), key=_by_rank) for each in own)
        return [
            "".join(filter(str.isprintable, str(each)[:200])) for each in values if not isinstance(each, list | dict)
        ]

    def models(self) -> set[str]:
        named = [own for _, own in sorted(self.roles.get("model", {}).items(), key=_by_rank) if own]
        return set(self.labels("model")[: len(named[0])]) if named else set()

    def number(self, role: str, statistic: str = "mean") -> float:
        """Return the value of the role's most trusted name that has one, or NaN. A time is in seconds."""
        own = self.roles.get(role, {})
        for key, values in sorted(own.items(), key=_by_rank):
            # A blank limit on clients says that there was none, so no later name may stand in for it.
            if key.statistic == statistic and (values or role == "concurrency"):
                if len(numbers := {_number(each, role) for each in values}) > 1:
                    raise Unusable(f"it has several values of {role}")
                value = min(numbers, default=math.nan)
                return value * self._unit_s(key) if role in TIMES else value
        return math.nan

    def limits(self) -> dict[str, int]:
        """Return the limits of a profile that the record states. A server writes 0 or -1 for one that is unset."""
        stated = {}
        for role in LIMITS.keys() & self.roles.keys():
            if numbers := [int(each) for each in map(_number, self.labels(role)) if 1 <= each < 2**62]:
                stated[role] = numbers[0]
        if "tensor_parallel" in stated:
            stated.setdefault("gpus_per_replica", math.prod(stated.get(role, 1) for role in PARALLELISMS))
        return {role: value for role, value in stated.items() if role not in PARALLELISMS}

    def measured(self, hit_rate: float | None = None) -> Run | Request:
        """Return the run or the request. The user's `hit_rate` replaces what it says about the prefix cache."""
        measured = self._request() if self.roles.keys() & {"arrival", "first_token_at"} else self._run()
        measured = measured._replace(cached_tokens=self._cached_tokens(measured.input_tokens, hit_rate))
        if fault := measured.fault():
            raise Unusable(fault)
        return measured

    def _cached_tokens(self, prompt: float, hit_rate: float | None) -> float:
        if hit_rate is not None:
            return hit_rate * prompt
        of_all = _ratio(self.number("total_cached"), self.number("completed"))
        stated = _first(self.number("cached_tokens"), of_all, self.number("prefix_hit_rate") * prompt)
        if math.isnan(stated) and self.number("shared_prefix") > 0:
            raise Unusable(
                "its prompts share a prefix, and it does not say how much hit; add calibrate.prefix_hit_rate"
            )
        return _first(stated, 0.0)

    def _request(self) -> Request:
        prompt, output = self.number("input_tokens"), self.number("output_tokens")
        if "first_token_at" not in self.roles:
            return Request(self.number("arrival"), prompt, output, *self._latencies(output))
        queued, first, last = map(self.number, ("queued_at", "first_token_at", "last_token_at"))
        return Request(queued, prompt, output, first - queued, (last - first) / max(output - 1, 1))

    def _run(self) -> Run:
        if self.labels("ramp"):
            raise Unusable("its rate was ramped up, so it has no one load")
        flags = {(role, each.lower()) for role in ("was_cancelled", "is_complete") for each in self.labels(role)}
        if flags & {("was_cancelled", "true"), ("is_complete", "false")}:
            raise Unusable("it was cancelled")
        completed, unfinished = self.number("completed"), self.number("unfinished")
        asked = _first(self.number("asked"), completed + self.number("failed"), completed)
        failed = _first(self.number("failed"), asked - completed - _first(unfinished, 0))
        prompt = _first(_ratio(self.number("total_input"), completed), self.number("input_tokens"))
        output = _first(_ratio(self.number("total_output"), completed), self.number("output_tokens"))
        throughput, duration = self.number("completed_per_s"), self.number("duration")
        run = Run(
            prompt,
            output,
            *self._latencies(output),
            completed_per_s=throughput,
            duration_s=duration,
            input_spread=self._spread("input"),
            output_spread=self._spread("output"),
            # A run that has a duration, and no count of its requests, ended at a time limit.
            is_cut_off=unfinished > 0 or (math.isnan(asked) and duration > 0 and throughput > 0),
            failed_share=_ratio(failed, asked),
        )
        return self._under_load(run, asked)

    def _latencies(self, output: float) -> tuple[float, float]:
        """Return the TTFT and the TPOT. A median stands in only where no mean is given or follows from the others.

        The median gap between tokens leaves out the pauses for prompts, so a mean end-to-end latency is better.
        """
        mean_ttft = self.number("ttft")
        ttft = _first(mean_ttft, self.number("ttft", "median"))
        if math.isnan(mean_tpot := self.number("tpot")):
            mean_tpot = _ratio(self.number("latency") - ttft, output - 1)
        self.uses_medians = math.isnan(mean_ttft) or math.isnan(mean_tpot)
        return ttft, _first(mean_tpot, self.number("tpot", "median"))

    def _spread(self, side: str) -> float:
        lengths = [_number(each) for own in self.roles.get(f"{side}_lengths", {}).values() for each in own]
        usable = [length for length in lengths if 0 < length < 1e8]  # A request that failed has no tokens.
        return float(np.std(usable)) if usable else _first(self.number(f"{side}_tokens", "std"), 0.0)

    def _under_load(self, run: Run, asked: float) -> Run:
        """Give the run a rate or a concurrency. A limit on clients counts only if the rate would have exceeded it."""
        rate, clients = self.number("request_rate"), self.number("concurrency")
        patterns = dict(label.lower().partition("@")[::2] for label in self.labels("pattern"))  # One is constant@2.5.
        if patterns.keys() & CLOSED_PATTERNS:
            rate = math.nan
            clients = 1 if "synchronous" in patterns else _first(clients, _number(patterns.get("concurrent")))
            clients = _first(clients, self.number("mean_concurrency"))
        else:
            rate = _first(rate, _number(patterns.get("constant") or patterns.get("poisson")))
            clients = asked if rate == math.inf and not clients >= 1 else clients
        run = run._replace(is_poisson="constant" not in patterns and not self.number("burstiness") > EVEN_BURSTINESS)
        in_flight = rate * (run.ttft_s + run.output_tokens * run.tpot_s)
        if clients >= 1 and not 0 < in_flight < clients:
            return run._replace(concurrency=asked if 1 <= asked < clients else clients)
        return run._replace(request_rate=rate)

    def _unit_s(self, key: Key) -> float:
        beside = self.roles[key.role].get(key._replace(statistic="unit"))
        if not (unit_s := UNITS.get(str(beside[0])[:20]) if beside else key.unit_s):
            raise Unusable(f"its {key.role} has no unit; name it {key.role}_ms or {key.role}_s")
        return unit_s


def _by_rank(item: tuple[Key, list[Any]]) -> int:
    return item[0].rank


def _is_blank(value: Any) -> bool:
    return value is None or value != value or (isinstance(value, str) and value.strip().lower() in BLANKS)


def _number(value: Any, role: str | None = None) -> float:
    """Return a value as a number. If it is none, the record is unusable where a role needs it, and else it is NaN."""
    try:
        return float("" if isinstance(value, bool) else value)
    except (TypeError, ValueError, OverflowError):
        if role is None:
            return math.nan
        raise Unusable(f"its {role} is not a number") from None


def _first(*values: float) -> float:
    return next((value for value in values if not math.isnan(value)), math.nan)


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom > 0 else math.nan
