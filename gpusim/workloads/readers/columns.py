"""Which column is which. An override always wins, and a choice that is not obvious is asked for."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from gpusim.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.readers.dates import looks_like_date
from gpusim.workloads.readers.findings import Findings
from gpusim.workloads.readers.numbers import has_rate_unit, is_numeric, unit_in_name
from gpusim.workloads.readers.table import Table, words

_TIME_NAMES = (  # the likeliest first
    r"(arrival|arrived|submit|submitted|submission|received|created|enqueued?)( ?(time|timestamp|ts|at|date))?",
    r"time ?stamp|date ?time|time|ts|t|epoch|unix ?time(stamp)?|zeit|zeitstempel",
    r"(start|started|begin|request|event|bin|interval|window)( ?(time|timestamp|ts|at|start))|start|started",
    r"date|datum|day|hour|minute|seconds?",
)
_NAMES = {
    "duration": r"(job |request )?(duration|elapsed|run ?time|service ?time|wall ?time)",
    "gpus": r"(num |n |number of |requested )?gpus?( count| num| requested)?|ngpus?",
    "tokens_in": r"(context|input|prompt|request) ?(tokens|length|len)|tokens in",
    "tokens_out": r"(generated|output|completion|response) ?(tokens|length|len)|tokens out",
}
_LOAD_WORDS = {"count", "counts", "counter", "rate", "irate", "increase", "rps", "qps", "rpm", "tps", "reqps"}
_LOAD_WORDS |= {"requests", "reqs", "arrivals", "jobs", "queries", "hits", "calls", "value", "load", "traffic", "n"}
_OTHER_WORDS = {
    "latency",
    "duration",
    "error",
    "errors",
    "p50",
    "p90",
    "p95",
    "p99",
    "cpu",
    "memory",
    "bytes",
    "tokens",
}
_OTHER_WORDS |= {"id", "status", "code", "size", "token", "retry", "gpu", "gpus", "replicas", "util", "utilization"}


@dataclass(frozen=True)
class Columns:
    time: str
    clock: str | None = None  # the time of day, where `time` holds only the date
    values: list[str] = field(default_factory=list)  # none: a row is one request or job
    labels: list[str] = field(default_factory=list)  # tell apart the series of a long table
    sizes: dict[str, str] = field(default_factory=dict)  # by role: duration, gpus, tokens_in, tokens_out
    unexplained: list[str] = field(default_factory=list)  # numeric columns with no role

    @property
    def used(self) -> list[str]:
        return list(
            dict.fromkeys([self.time, *filter(None, [self.clock]), *self.values, *self.labels, *self.sizes.values()])
        )


def time_rank(name: str) -> int | None:
    return next((rank for rank, pattern in enumerate(_TIME_NAMES) if _is_named(name, pattern)), None)


def choose_columns(table: Table, settings: WorkloadSettings, findings: Findings) -> Columns:
    time, clock = time_columns(table, settings)
    rest = [name for name in table.names if name not in (time, clock)]
    numeric = [name for name in rest if is_numeric(table.sample[name])]
    sizes: dict[str, str] = {}
    for role, pattern in _NAMES.items():
        given = getattr(settings, f"{role}_column")
        found = [name for name in rest if _is_named(name, pattern)] if given is None else [_named(table, given, role)]
        sizes |= {role: found[0]} if found else {}
    numeric = [name for name in numeric if name not in sizes.values()]

    values = _value_columns(table, time, numeric, settings)
    findings.detected |= {"row_is": "interval" if values else "event", "time_column": time}
    if values:
        labels = [name for name in rest if name not in values and not is_numeric(table.sample[name])]
        labels = [name for name in labels if not table.sample[name].dtype.is_nested() and name not in sizes.values()]
        findings.detected["value_columns"] = values
        return Columns(time, clock, values, labels)
    if settings.series is not None:
        raise GpusimError("has a row per event, so there are no series to select; remove workload.series")
    findings.detected |= {f"{role}_column": name for role, name in sizes.items()}
    unexplained = [name for name in numeric if not (sizes and _OTHER_WORDS & set(words(name)))]
    return Columns(time, clock, sizes=sizes, unexplained=unexplained)


def time_columns(table: Table, settings: WorkloadSettings) -> tuple[str, str | None]:
    def holds(name: str, test: Callable[[str], bool]) -> bool:
        cells = table.sample[name].drop_nulls().head(20)
        return len(cells) > 0 and not cells.dtype.is_nested() and sum(map(test, map(str, cells))) > len(cells) / 2

    def is_time_of_day(name: str, before: str | None) -> bool:
        follows_a_date = (
            before is not None and holds(before, looks_like_date) and not _is_named(name, _NAMES["duration"])
        )
        return holds(name, _is_clock) and (time_rank(name) is not None or follows_a_date)

    clocks = [
        name for name, before in zip(table.names, [None, *table.names], strict=False) if is_time_of_day(name, before)
    ]
    if settings.time_column is not None:
        time = _named(table, settings.time_column, "time")
    else:
        others = [name for name in table.names if name not in clocks] or table.names
        ranked = sorted((rank, index) for index, name in enumerate(others) if (rank := time_rank(name)) is not None)
        dated = [name for name in others if holds(name, looks_like_date)]
        if ranked and (others[ranked[0][1]] in dated or not dated):
            time = others[ranked[0][1]]
        elif len(dated) == 1 or len(table.names) == 1 or not table.has_header:
            time = (dated or others)[0]
        else:
            raise GpusimError(
                f"it is not clear which column holds the time; add workload.time_column=, one of {_listed(table.names)}"
            )
    is_date_only = holds(time, lambda cell: looks_like_date(cell) and ":" not in cell)
    return time, clocks[0] if clocks and is_date_only else None


def _is_clock(cell: str) -> bool:
    return bool(re.fullmatch(r"\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?(z|\s?[-+]\d\d:?\d\d)?", cell, re.IGNORECASE))


def _value_columns(table: Table, time: str, numeric: list[str], settings: WorkloadSettings) -> list[str]:
    if settings.values == "events":
        return []
    if settings.value_column is not None:
        return [_named(table, settings.value_column, "value")]
    load = [
        name
        for name in numeric
        if (_LOAD_WORDS & set(words(name)) or has_rate_unit(table.sample[name])) and not _OTHER_WORDS & set(words(name))
    ]
    # Grafana's wide form: "Time", then nothing but a column per series.
    filled = [name for name in table.names if name != time and table.sample[name].null_count() < len(table.sample)]
    is_wide = time.casefold() == "time" and len(table.names) > 2 and numeric == filled
    is_wide = is_wide and all(_could_be_one_series(name) for name in table.names)
    if settings.series is not None and not (len(load) == 1 and len(filled) > len(numeric)):
        return [name for name in table.names if name in numeric or (name != time and name not in filled)]
    if is_wide and (load == numeric if load else settings.values is not None):
        return [name for name in table.names if name != time]
    if not is_wide and (len(load) == 1 or (len(numeric) == 1 and settings.values is not None)):
        return load or numeric
    if load or settings.values is not None:
        raise GpusimError(
            "it is not clear which column holds the load; "
            f"add workload.value_column=, one of {_listed(numeric or table.names)}, "
            "or 'workload.series=*' to sum them"
        )
    return []


def _could_be_one_series(name: str) -> bool:
    return not _OTHER_WORDS & set(words(name.split("{")[0])) and name.casefold() not in ("total", "sum", "all")


def _is_named(name: str, pattern: str) -> bool:
    """Ignoring letter case, punctuation, and a unit or zone at the end."""
    parts = words(name)
    while len(parts) > 1 and (
        unit_in_name(parts[-1]) or parts[-1] in ("utc", "gmt", "local", "epoch", "unix", "raw", "in")
    ):
        if re.fullmatch(pattern, " ".join(parts)):
            return True
        parts.pop()
    return bool(re.fullmatch(pattern, " ".join(parts)))


def _named(table: Table, given: int | str, role: str) -> str:
    for matches in (
        [name for name in table.names if name == str(given)],
        [name for name in table.names if words(name) == words(str(given))],
        table.names[given : given + 1] if isinstance(given, int) else [],
    ):
        if len(matches) == 1:
            return matches[0]
    raise GpusimError(
        f"there is no column {given!r}; set workload.{role}_column to an index from 0, or one of {_listed(table.names)}"
    )


def _listed(names: list[str]) -> str:
    return ", ".join(repr(name[:40]) for name in names[:12]) + (", ..." if len(names) > 12 else "")
