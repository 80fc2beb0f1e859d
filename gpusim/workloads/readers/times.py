"""A column of times, to seconds from the first one."""

import datetime
import zoneinfo

import numpy as np
import polars as pl

from gpusim.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.readers.columns import Columns
from gpusim.workloads.readers.dates import looks_like_date, parse_dates
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.numbers import SECONDS, NumberReader, is_numeric, unit_in_name
from gpusim.workloads.readers.table import column

TIME = "__time"
EPOCH_RANGE = (9.4e8, 2.5e9)  # Unix seconds from 2000 to 2049
DAY_S = 86_400


def with_times(
    frame: pl.DataFrame, columns: Columns, numbers: NumberReader, settings: WorkloadSettings, findings: Findings
) -> pl.DataFrame:
    """Replace the time column by TIME, in file order. Blank rows go, and rows without a readable time are dropped."""
    frame = frame.filter(~pl.all_horizontal(pl.exclude(ROW).is_null()))
    findings.rows_read = findings.rows_read or len(frame)
    if frame.is_empty():
        raise GpusimError("has no rows to use; export it again")
    cells = frame[columns.time]
    if columns.clock is not None:
        cells = cells.cast(pl.String) + " " + frame[columns.clock].cast(pl.String)

    if is_numeric(cells.head(1000)) and not (settings.time_unit is None and _are_dates(cells)):
        seconds, start = _from_numbers(frame, columns.time, numbers, settings, findings)
    else:
        seconds, start = _from_dates(cells, frame, columns, settings, findings)
    unreadable = seconds.is_null() | ~seconds.is_finite().fill_null(True)
    if unreadable.all() or unreadable.sum() > max(3, len(frame) // 10):
        row, cell = frame[ROW].filter(unreadable)[0], cells.filter(unreadable)[0]
        raise GpusimError(
            f"row {row}: '{cell or ''}' in '{columns.time}' is not a date with a time, nor a number, and neither are "
            f"{unreadable.sum() - 1} more; write times as 2024-01-31T12:00:00, or set workload.time_column"
        )
    frame = frame.with_columns(seconds.alias(TIME)).drop(columns.time)
    frame = findings.drop(frame, unreadable, "the time is missing or cannot be read")
    _refuse_strays(frame)
    findings.detected["start"] = start
    return frame.with_columns(pl.col(TIME) - pl.col(TIME).min())


def _are_dates(cells: pl.Series) -> bool:
    """Such as 20240131120000 or 31.01.2024, which also pass for numbers."""
    head = cells.drop_nulls().head(20).cast(pl.String)
    return sum(looks_like_date(cell) and len(cell.split(".")[0]) not in (10, 13) for cell in head) > 0.8 * len(head)


def _from_numbers(
    frame: pl.DataFrame, name: str, numbers: NumberReader, settings: WorkloadSettings, findings: Findings
) -> tuple[pl.Series, str | None]:
    values = numbers.read(frame, name)
    known = values.filter(values.is_finite())
    epochs = [
        unit
        for unit in ("s", "ms", "us", "ns")
        if (known * SECONDS[unit]).is_between(*EPOCH_RANGE).sum() >= max(1, min(0.8 * len(known), len(known) - 1))
    ]
    # A name such as "minute" says how the rows were grouped. Against an epoch, a finer unit is a contradiction.
    named = unit_in_name(name)
    if epochs and named not in epochs:
        named = epochs[0] if named in (None, "min", "h", "d") else None
    unit = settings.time_unit or named
    if unit is None:
        raise GpusimError(
            f"the times in '{name}' do not show their unit; add workload.time_unit=s (or ms, us, ns, min, h, d)"
        )
    findings.detected["time_unit"] = unit
    if unit not in epochs:
        findings.origin_s = float(known.min() or 0) * SECONDS[unit]  # type: ignore[arg-type]
        return (values - known.min()) * SECONDS[unit], None
    if (
        frame[name].dtype == pl.String
        and frame[name].head(20).str.contains(r"^\d[.,]?\d{0,6}[eE]").fill_null(True).all()
    ):
        raise GpusimError(
            f"a spreadsheet has rounded the times in '{name}', as in {frame[name][0]}; export them again as text"
        )
    first = float(known.filter((known * SECONDS[unit]).is_between(*EPOCH_RANGE)).min())  # type: ignore[arg-type]
    start = datetime.datetime.fromtimestamp(first * SECONDS[unit], datetime.UTC).isoformat()
    return ((values - first) * SECONDS[unit]).round(6), start  # float64 keeps no more of an epoch


def _from_dates(
    cells: pl.Series, frame: pl.DataFrame, columns: Columns, settings: WorkloadSettings, findings: Findings
) -> tuple[pl.Series, str | None]:
    if cells.dtype == pl.Duration:
        return cells.dt.total_microseconds() / 1e6, None
    if cells.dtype in (pl.Datetime, pl.Date):
        has_zone = getattr(cells.dtype, "time_zone", None) is not None
        times, zoned = cells.dt.epoch("us").cast(pl.Datetime("us")), pl.repeat(has_zone, len(cells), eager=True)
    else:
        times, zoned = parse_dates(cells.cast(pl.String), frame[ROW], settings.date_order)
    if times.is_null().all():
        return times.cast(pl.Float64), None

    local = times.is_not_null() & ~zoned
    if local.any():
        if settings.time_zone is not None:
            times = times.zip_with(zoned, _in_utc(times, frame, columns, settings.time_zone))
        elif (zoned & times.is_not_null()).any():
            raise GpusimError(
                f"row {frame[ROW].filter(local)[0]} has no time zone, but others do; "
                "add workload.time_zone=UTC, or its zone"
            )
        elif not columns.values:
            _note_repeated_hour(times, frame[ROW], findings)
    findings.detected["time_zone"] = (settings.time_zone or "none given") if local.any() else "in the file"
    first = times.min()
    assert isinstance(first, datetime.datetime)
    microseconds = times.dt.epoch("us")
    return (microseconds - microseconds.min()) / 1e6, first.isoformat()


def _in_utc(times: pl.Series, frame: pl.DataFrame, columns: Columns, zone: str) -> pl.Series:
    """When clocks go back an hour repeats. The order of the rows tells its first pass from its second."""
    try:
        zoneinfo.ZoneInfo(zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError):
        raise GpusimError(f"workload.time_zone={zone} is not known; use a name such as Europe/Berlin or UTC") from None
    early, late = (
        times.dt.replace_time_zone(zone, ambiguous=side, non_existent="null")
        .dt.convert_time_zone("UTC")
        .dt.replace_time_zone(None)
        for side in ("earliest", "latest")
    )
    steps = times.drop_nulls().diff().dt.total_microseconds()
    newest_first = (steps < 0).sum() > (steps > 0).sum()
    rows = frame.select(ROW, *map(column, columns.labels)).with_columns(
        __clock=times.dt.epoch("us") * (-1 if newest_first else 1), __twice=early != late
    )
    step = pl.col("__clock").diff()
    turned = ((step <= 0) if columns.values else (step < -1800e6)).fill_null(False).cum_max()
    second_pass = rows.select(turned.over(*columns.labels, "__twice", pl.col("__clock") // (DAY_S * 10**6))).to_series()
    return late.zip_with(second_pass != newest_first, early)


def _note_repeated_hour(times: pl.Series, rows: pl.Series, findings: Findings) -> None:
    steps = times.dt.epoch("s").diff()
    backwards = steps < -60
    if 0 < backwards.sum() <= 2 and steps.filter(backwards).is_between(-3600, -1800).all():
        findings.warnings.append(
            f"row {rows.filter(backwards)[0]} goes back by about an hour; "
            "if daylight saving ended there, add workload.time_zone"
        )


def _refuse_strays(frame: pl.DataFrame) -> None:
    times = np.sort(frame[TIME].to_numpy())
    if len(times) < 2:
        return
    at = int(np.diff(times).argmax())
    gap, fewer = times[at + 1] - times[at], min(at + 1, len(times) - at - 1)
    is_stray = (
        len(times) > 2
        and gap > 7 * DAY_S
        and gap > 50 * (times[-1] - times[0] - gap)
        and fewer <= 1 + len(times) // 100
    )
    if is_stray or gap > 366 * DAY_S:
        row = frame.filter(pl.col(TIME) == times[at if at + 1 == fewer else at + 1])[ROW][0]
        raise GpusimError(
            f"row {row} lies {gap / DAY_S:,.0f} days from the other rows; "
            "correct or remove it, or check workload.time_unit"
        )
