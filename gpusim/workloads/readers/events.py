"""Tables with a row per request or job."""

import contextlib
from typing import NamedTuple

import numpy as np
import polars as pl

from gpusim.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.readers.columns import Columns
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.numbers import SECONDS, NumberReader, clock_seconds, unit_in_name
from gpusim.workloads.readers.table import Table
from gpusim.workloads.readers.times import TIME, with_times
from gpusim.workloads.trace import Requests

MAX_DURATION_S = 3650 * 86_400
MAX_JOB_GPUS = 2**24
MAX_TOKENS = 1e12
TOKENS = ("tokens_in", "tokens_out")


class _Filled(NamedTuple):
    values: np.ndarray
    is_bad: np.ndarray  # the rows that took the median


def read_events(table: Table, columns: Columns, settings: WorkloadSettings, findings: Findings) -> Requests:
    sizes, numbers = dict(columns.sizes), NumberReader(table, settings.decimal)
    by_tokens = settings.tokens_in_per_s is not None
    if by_tokens and not set(TOKENS) <= set(sizes):
        raise GpusimError(
            "token rates are set, but no token counts were found; add workload.tokens_in_column and tokens_out_column"
        )
    unused = {"duration"} if by_tokens else {role for role in TOKENS if sizes.get(role) == columns.time}
    unused |= {role for role, key in (("duration", settings.duration_s), ("gpus", settings.job_gpus)) if key}
    sizes = {role: name for role, name in sizes.items() if role not in unused}
    names = [name for name in columns.used if name in (columns.time, columns.clock, *sizes.values())]
    if columns.time in sizes.values():
        raise GpusimError(f"'{columns.time}' cannot hold both the time and a job's size; check the workload's columns")
    frame = with_times(table.load(names), columns, numbers, settings, findings)
    if columns.unexplained and settings.values is None and findings.detected["format"] != "sacct":
        _refuse_intervals(frame, columns)

    if "gpus" in sizes:
        frame = findings.drop(frame, numbers.read(frame, sizes["gpus"]) == 0, "the job needs no GPU")
        if frame.is_empty():
            raise GpusimError(f"no job in '{sizes['gpus']}' needs a GPU; check workload.gpus_column")
    fields: dict[str, _Filled] = {}
    for role in (role for role in TOKENS if role in sizes):
        # Counts that nothing uses yet are kept if they can be read, and are no reason to refuse the file or to warn.
        with contextlib.suppress(*() if by_tokens else (GpusimError,)):
            counts = numbers.read(frame, sizes[role])
            fields[role] = _filled(frame, sizes[role], counts, MAX_TOKENS, findings if by_tokens else Findings())
    if "duration" in sizes:
        seconds = _duration_seconds(frame, sizes["duration"], numbers, settings, findings)
        fields["durations"] = _filled(frame, sizes["duration"], seconds, MAX_DURATION_S, findings)
    if "gpus" in sizes:
        shares, is_bad = _filled(frame, sizes["gpus"], numbers.read(frame, sizes["gpus"]), MAX_JOB_GPUS, findings)
        findings.patch(frame[ROW].filter(shares % 1 > 0), "asked for part of a GPU, which was rounded up")
        fields["gpus"] = _Filled(np.ceil(shares).astype(np.int64), is_bad)

    times = frame[TIME].to_numpy()
    order = np.argsort(times, kind="stable")  # ties keep the file's order, which decides who is served first
    imputed = {name: np.flatnonzero(field.is_bad[order]) for name, field in fields.items() if field.is_bad.any()}
    in_order = {name: field.values[order] for name, field in fields.items()}
    return Requests(times[order] - times.min(), **in_order, imputed=imputed).timed_by_tokens(settings)


def _refuse_intervals(frame: pl.DataFrame, columns: Columns) -> None:
    """Evenly spaced rows with a number beside them are most likely not one request each."""
    steps = frame[TIME].unique().sort().diff().drop_nulls()
    if len(steps) > bool(columns.sizes) and ((steps / steps.median() - 1).abs() < 0.1).sum() >= 0.6 * len(steps):
        pick = "" if len(columns.unexplained) == 1 else " with workload.value_column="
        raise GpusimError(
            f"rows are evenly spaced, so {', '.join(map(repr, columns.unexplained[:6]))} may hold the load; add "
            f"workload.values=count, rate or counter{pick}, or workload.values=events if each row is one request"
        )


def _duration_seconds(
    frame: pl.DataFrame, name: str, numbers: NumberReader, settings: WorkloadSettings, findings: Findings
) -> pl.Series:
    cells = frame[name]
    if cells.dtype == pl.Duration:
        return cells.dt.total_microseconds() / 1e6
    if cells.dtype == pl.String and cells.head(1000).str.contains(":", literal=True).any():
        return clock_seconds(cells)
    unit = settings.duration_unit or unit_in_name(name)
    if unit is None and findings.detected.get("time_unit", "s") != "s":
        raise GpusimError(
            f"the times are not in seconds, so the unit of '{name}' is unclear; "
            "add workload.duration_unit=s (or ms, ...)"
        )
    findings.detected["duration_unit"] = unit or "s"
    seconds = numbers.read(frame, name) * SECONDS[unit or "s"]
    if (
        unit is None
        and settings.time_unit is None
        and findings.detected["format"] != "sacct"
        and seconds.is_not_null().any()
    ):
        findings.warnings.append(
            f"'{name}' is read as seconds, with a median of {seconds.median()!s}; if not, add workload.duration_unit"
        )
    return seconds


def _filled(frame: pl.DataFrame, name: str, values: pl.Series, most: float, findings: Findings) -> _Filled:
    """The request did arrive, so a bad size takes the median of the good ones."""
    good = values.is_between(0, most).fill_null(False)
    if good.sum() <= len(good) / 2 and not good.all():
        row, cell = frame[ROW].filter(~good)[0], frame[name].filter(~good)[0]
        raise GpusimError(
            f"row {row}: '{cell or ''}' in '{name}' is not a usable number, like most of that column; "
            "correct it, choose another, or set workload.duration_s or workload.job_gpus in its place"
        )
    findings.patch(frame[ROW].filter(~good), f"had a missing, negative or unreadable '{name}', and took the median")
    is_bad = ~good.to_numpy()
    return _Filled(np.where(is_bad, values.filter(good).median(), values.to_numpy()), is_bad)  # type: ignore[arg-type]
