"""A real fleet's history: a time, its replicas, and perhaps its queue and latency."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from gpusim.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.readers.columns import Columns, time_columns
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.formats import open_table
from gpusim.workloads.readers.numbers import SECONDS, NumberReader, is_numeric, unit_in_name
from gpusim.workloads.readers.table import Table, words
from gpusim.workloads.readers.times import TIME, with_times
from gpusim.workloads.trace import Trace, unix_time

_UNIT = r"\s*(ns|us|µs|ms|s|min)$"
# By role, the names that a column may have: the likeliest first.
_NAMES = {
    "replicas": (
        r"replicas?",
        r"requested|(desired|current|spec) replicas|replicas (desired|current)",
        r"ready|.*\b(replicas?|pods?|gpus)\b.*",
    ),
    "queue": (r".*\b(queue|queued|waiting|pending|backlog)\b.*",),
    "latency": (r".*\b(latency|wait|ttft|duration|delay)\b.*|(queue|waiting) time\b.*",),
}


class History(NamedTuple):
    times_s: np.ndarray  # [rows] rising, and counted from the traffic's first row
    series: dict[str, np.ndarray]  # [rows] replicas, and any of queue and latency (seconds). NaN where a cell is empty
    counts_ready: bool  # the column's name says that starting replicas are left out
    warnings: list[str]


def read_history(path: str, settings: WorkloadSettings, traffic: Trace | None) -> History:
    """The keys that say how the traffic's dates and numbers are written apply to this file too."""
    findings = Findings()
    try:
        table = open_table(Path(path).expanduser(), findings)
        time, clock = time_columns(table, dataclasses.replace(settings, time_column=None))
        names = _choose(table, time, findings)
        numbers, columns = NumberReader(table, settings.decimal), Columns(time, clock, list(names.values()))
        frame = _with_times(table.load(columns.used), columns, numbers, settings, findings)
        series = {role: _read(role, frame, name, numbers, findings) for role, name in names.items()}
        for role, values in series.items():
            if (values < 0).any() or (role == "replicas" and (values > 2**24).any()):
                row = frame[ROW].filter((values < 0) | (values > 2**24))[0]
                raise GpusimError(f"row {row}: '{names[role]}' is negative or far too large; correct or remove the row")
        frame = frame.select(
            ROW, TIME, **{role: each.set(~each.is_finite().fill_null(True), None) for role, each in series.items()}
        )
        frame = findings.drop(frame, pl.col("replicas").is_null(), "the number of replicas is missing")
        frame = frame.unique([TIME, *names], keep="first", maintain_order=True).sort(TIME)
        if frame[TIME].is_duplicated().any():
            row = frame[ROW].filter(frame[TIME].is_duplicated())[1]
            raise GpusimError(f"row {row} repeats a time with other values; keep the rows of one fleet, or sum them")
        if len(frame) < 2:
            raise GpusimError("has under two rows with a number of replicas; export it again")
    except GpusimError as error:
        message = str(error).replace("check workload.path", "check observed=")
        raise GpusimError(
            f"{path}: {re.sub(r'(add|set) workload.time_column.*', 'name that column time', message)}"
        ) from None
    except pl.exceptions.PolarsError as error:
        raise GpusimError(f"{path}: cannot be parsed ({str(error).splitlines()[0][:160]}); export it again") from None
    arrays = {role: frame[role].to_numpy().astype(float) for role in names if frame[role].is_not_null().any()}
    times_s = frame[TIME].to_numpy() + _offset_s(findings, traffic)
    counts_ready = bool({"ready", "available"} & set(words(names["replicas"])))
    return History(times_s, arrays, counts_ready, [f"{path}: {warning}" for warning in findings.warnings])


def _read(role: str, frame: pl.DataFrame, name: str, numbers: NumberReader, findings: Findings) -> pl.Series:
    """A latency is in seconds, unless its cell or else its name gives a unit."""
    scale: pl.Series | float = SECONDS[unit_in_name(name) or "s"] if role == "latency" else 1.0
    if role == "latency" and frame[name].dtype == pl.String:
        scale = frame[name].str.extract(_UNIT).replace_strict(SECONDS | {"µs": 1e-6}, default=scale)
        frame = frame.with_columns(frame[name].str.replace(_UNIT, ""))
    values = numbers.read(frame, name) * scale
    if role != "replicas":
        findings.patch(
            frame[ROW].filter(values.is_null() & frame[name].is_not_null()), f"have no {role}: it is no number"
        )
    return values


def _choose(table: Table, time: str, findings: Findings) -> dict[str, str]:
    """-> the name of each role's column."""
    cells = {name: table.sample[name] for name in table.names if name != time}
    bare = {name: each.str.replace(_UNIT, "") if each.dtype == pl.String else each for name, each in cells.items()}
    left, names = [name for name, each in bare.items() if is_numeric(each)], {}
    for role in ("replicas", "latency", "queue"):  # a queue time is a latency
        for pattern in _NAMES[role]:
            found = [name for name in left if re.fullmatch(pattern, " ".join(words(name.partition("{")[0])))]
            if len(found) > 1:
                raise GpusimError(f"'{found[0]}' and '{found[1]}' could both be the {role}; remove or rename one")
            if found:
                names[role] = left.pop(left.index(found[0]))
                break
    if "replicas" not in names:
        if len(left) != 1 or names:
            raise GpusimError("it is not clear which column holds the number of replicas; name that column replicas")
        names["replicas"] = left.pop()
        findings.warnings.append(f"'{names['replicas']}' is taken for the number of replicas")
    if left:
        findings.warnings.append(
            f"only {', '.join(map(repr, names.values()))} are used, and not {', '.join(map(repr, left))}"
        )
    return names


def _with_times(
    frame: pl.DataFrame, columns: Columns, numbers: NumberReader, settings: WorkloadSettings, findings: Findings
) -> pl.DataFrame:
    """The traffic's unit of time is only a last resort."""
    try:
        return with_times(frame, columns, numbers, dataclasses.replace(settings, time_unit=None), findings)
    except GpusimError:
        if settings.time_unit is None:
            raise
        return with_times(frame, columns, numbers, settings, findings)


def _offset_s(findings: Findings, traffic: Trace | None) -> float:
    """From the traffic's first row to the history's."""
    start, traffic_start = unix_time(findings.detected["start"]), traffic.start_s if traffic else None
    if start is not None and traffic_start is not None:
        return start - traffic_start
    if start is not None:
        findings.warnings.append("it has dates and the traffic has none, so both are taken to start together")
        return 0.0
    origin = traffic.origin_s if traffic else 0.0
    # Times that lie before the traffic's own clock are counted from its first row, as in timeline.csv.
    return findings.origin_s - origin if findings.origin_s >= origin / 2 else findings.origin_s
