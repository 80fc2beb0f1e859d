"""This module finds the columns that hold a row's arrival time, its start and its end."""

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.findings import ROW
from gpusim.traces.readers.names import END, SIZES, START, is_named, time_rank
from gpusim.traces.readers.numbers import is_duration, is_numeric, plain_numbers
from gpusim.traces.readers.table import Table, listed
from gpusim.traces.readers.times import Times, epoch_unit, holds_dates

_TIME_OF_DAY = r"(?i)^\d\d?:\d\d(:\d\d([.,]\d+)?)?\s?([ap]m)?(z|\s?[-+]\d\d:?\d\d)?$"


def time_columns(table: Table, settings: WorkloadSettings) -> tuple[str, str | None]:
    """Return the column of times, and the column of the time of day if the first holds only dates."""

    def is_time_of_day(name: str, before: str | None) -> bool:
        if is_named(name, "hour|hr|hour of day", is_time=False) and table.mostly_matches(name, r"^[0-2]?\d$"):
            return any(map(holds_dates, table.sample))
        if not table.mostly_matches(name, _TIME_OF_DAY):
            return False
        follows_a_date = before is not None and holds_dates(table.sample[before])
        return time_rank(name) is not None or (follows_a_date and not is_named(name, SIZES["duration"]))

    clocks = [
        each for each, before in zip(table.names, [None, *table.names], strict=False) if is_time_of_day(each, before)
    ]
    if settings.time_column is not None:
        time = table.named(settings.time_column, "time")
    elif not (time := table.role("time") or ""):
        time = _likeliest_time(table, [name for name in table.names if name not in clocks] or table.names)
        # Nothing arrives after it has started, so such a time is when the row was written.
        for start in _starts(table, time)[:1]:
            waits = sampled_lengths(table, time, start, settings)
            is_own = 2 * table.count_distinct([start]) >= table.count_distinct([time])  # It is not the server's start.
            time = start if is_own and (waits < 0).sum() > 0.1 * np.isfinite(waits).sum() else time
    cells = table.sample[time]
    is_date_only = holds_dates(cells) and not table.mostly_matches(time, ":")
    return time, clocks[0] if clocks and is_date_only else None


def start_and_end(table: Table, time: str, settings: WorkloadSettings) -> tuple[str, str] | None:
    """Return the columns of a row's start and end, if any. An end that is found by name must lie after the start."""
    starts = _starts(table, time)
    start = table.role("start") or (time if time in starts or not starts else starts[0])
    if settings.end_column is not None:
        return start, table.named(settings.end_column, "end")
    if known := table.role("end"):
        return start, known
    for end in (name for name in table.like(END, is_time=True) if name != time):
        if is_clock(table.sample[end]) if is_clock(table.sample[time]) else start in starts:
            lengths = sampled_lengths(table, start, end, settings)
            if (lengths > 0).sum() > np.isfinite(lengths).sum() / 2:
                return start, end
    return None


def sampled_lengths(table: Table, start: str, end: str, settings: WorkloadSettings) -> np.ndarray:
    """Return the seconds from one column of times to another in the sample, with NaN where they are not known."""
    return _sampled_seconds(table, end, settings) - _sampled_seconds(table, start, settings)


def _starts(table: Table, time: str) -> list[str]:
    is_absolute = is_clock(table.sample[time])
    return [name for name in table.like(START, is_time=True) if is_clock(table.sample[name]) == is_absolute]


def is_clock(cells: pl.Series) -> bool:
    """Return whether the column holds dates or Unix times."""
    return holds_dates(cells) or (is_numeric(cells) and epoch_unit(plain_numbers(cells)) is not None)


def _likeliest_time(table: Table, names: list[str]) -> str:
    sample = table.sample
    ranks = {name: rank for name in names if (rank := time_rank(name)) is not None}
    # A nested field, or one that never changes, is more likely about something else, such as the user.
    named = sorted(ranks, key=lambda name: (sample[name].n_unique() == 1, "." in name, ranks[name]))
    clocks = [name for name in names if is_clock(sample[name])]
    dated = [name for name in clocks if holds_dates(sample[name])]
    numbers = [name for name in named if is_numeric(sample[name]) or is_duration(sample[name])]
    # Numbers that neither rise nor fall, as in `request_time`, may be latencies.
    running = [name for name in numbers if _is_ordered(sample[name])]
    # A column that is named as the arrival may be blank in the first rows, where those began before the export.
    blank = [name for name in ranks if ranks[name] == 0 and "." not in name and sample[name].is_null().all()]
    for found in ([name for name in named if name in clocks][:1], blank[:1], dated, running[:1], clocks):
        if len(found) == 1:
            return found[0]
        if found:
            break
    else:
        if others := [name for name in named if not is_named(name, "request time")]:
            return others[0]
    if len(table.names) == 1 or not table.has_header:
        return (dated or names)[0]
    raise GpusimError(
        f"it is not clear which column holds the time; add workload.time_column=, one of {listed(table.names)}"
    )


def _is_ordered(cells: pl.Series) -> bool:
    steps = np.diff(plain_numbers(cells))
    return len(steps) > 3 and bool(steps.any()) and min((steps < 0).mean(), (steps > 0).mean()) <= 0.1


def _sampled_seconds(table: Table, name: str, settings: WorkloadSettings) -> np.ndarray:
    parser = Times(table, name, settings)
    try:
        parser.add(table.sample.with_row_index(ROW))
        return parser.finish() * parser.unit_s
    except GpusimError:
        return np.full(len(table.sample), np.nan)
