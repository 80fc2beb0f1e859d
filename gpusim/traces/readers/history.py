"""This module reads a real fleet's history: its replicas over time, and perhaps its queue and its latency."""

import dataclasses
import re
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.formats import open_table
from gpusim.traces.readers.intervals import Labels
from gpusim.traces.readers.names import SECONDS, unit_in_name, words
from gpusim.traces.readers.numbers import Durations, Numbers, is_duration, is_numeric
from gpusim.traces.readers.rows import LABEL, TIME, Rows
from gpusim.traces.readers.table import Table
from gpusim.traces.readers.time_columns import time_columns
from gpusim.traces.readers.times import Times, load_with_times
from gpusim.traces.trace import Trace, unix_time

# These patterns match the column names of each role, with the likeliest first.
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
    times_s: np.ndarray  # [rows] rising times, counted from the traffic's first row
    series: dict[str, np.ndarray]  # [rows] replicas, and any queue and latency (s); NaN for an empty cell
    counts_ready: bool  # whether the column's name says that starting replicas are left out
    warnings: list[str]


def read_history(path: str, settings: WorkloadSettings, traffic: Trace | None) -> History:
    """Read a fleet's history. The keys that say how the traffic's dates and numbers are written apply to it too."""
    findings = Findings()
    try:
        with open_table(Path(path).expanduser(), findings) as table:
            time, clock = time_columns(table, dataclasses.replace(settings, time_column=None))
            names = _choose(table, time, findings)
            times = Times(table, time, dataclasses.replace(settings, time_unit=None), clock)
            times.fallback_unit = settings.time_unit
            rows = _read(table, times, names, settings.decimal, findings)
    except GpusimError as error:
        message = str(error).replace("check workload.path", "check observed=")
        raise GpusimError(re.sub(r"(add|set) workload.time_column.*", "name that column time", message)) from None
    arrays = {role: rows[role] for role in names if np.isfinite(rows[role]).any()}
    times_s = rows[TIME] + _offset_s(findings, traffic)
    counts_ready = bool({"ready", "available"} & set(words(names["replicas"])))
    return History(times_s, arrays, counts_ready, [f"{path}: {warning}" for warning in findings.warnings])


def _read(table: Table, times: Times, names: dict[str, str], decimal: str | None, findings: Findings) -> Rows:
    """Return the rows in order of time. A latency is in seconds, unless its cell or else its name gives a unit."""
    parsers = {role: Numbers(table, name, decimal) for role, name in names.items()}
    if name := names.get("latency"):
        parsers["latency"] = Durations(table, name, decimal, SECONDS[unit_in_name(name) or "s"])
    rows = load_with_times(table, times, {LABEL: Labels([]), **parsers}, findings)
    for role, parser in parsers.items():
        if (is_wrong := (rows[role] < 0) | ((rows[role] > 2**24) & (role == "replicas"))).any():
            row = rows[ROW][is_wrong.argmax()]
            raise GpusimError(f"row {row}: '{names[role]}' is negative or far too large; correct or remove the row")
        rows[role][np.isinf(rows[role])] = np.nan
        if role != "replicas" and parser.first_unreadable:
            findings.warn(f"row {parser.first_unreadable[0]} has no {role}, nor any other whose cell is no number")
    rows.drop(np.isnan(rows["replicas"]), findings, "the number of replicas is missing")
    cells = np.nan_to_num(np.stack([rows[key] for key in (TIME, *names)], 1), nan=-1)
    rows.keep(np.unique(cells, axis=0, return_index=True)[1])
    if (repeats := np.diff(rows[TIME]) == 0).any():
        row = rows[ROW][repeats.argmax() :][:2].max()
        raise GpusimError(f"row {row} repeats a time with other values; keep the rows of one fleet, or sum them")
    if len(rows[TIME]) < 2:
        raise GpusimError("has under two rows with a number of replicas; export it again")
    return rows


def _choose(table: Table, time: str, findings: Findings) -> dict[str, str]:
    """Return the name of each role's column."""
    cells = {name: table.sample[name] for name in table.names if name != time}
    left, names = [name for name, each in cells.items() if is_numeric(each) or is_duration(each)], {}
    for role in ("replicas", "latency", "queue"):  # The order matters, because a queue time is a latency.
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
        findings.warn(f"'{names['replicas']}' is taken for the number of replicas")
    if left:
        findings.warn(f"only {', '.join(map(repr, names.values()))} are used, and not {', '.join(map(repr, left))}")
    return names


def _offset_s(findings: Findings, traffic: Trace | None) -> float:
    """Return the seconds from the traffic's first row to the history's first row."""
    start, traffic_start = unix_time(findings.detected["start"]), traffic.start_s if traffic else None
    if start is not None and traffic_start is not None:
        return start - traffic_start
    if start is not None:
        findings.warn("it has dates and the traffic has none, so both are taken to start together")
        return 0.0
    origin = traffic.origin_s if traffic else 0.0
    # Times that lie before the traffic's own clock are counted from its first row, as in timeline.csv.
    return findings.origin_s - origin if findings.origin_s >= origin / 2 else findings.origin_s
