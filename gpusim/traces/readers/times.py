"""This module turns a column of times into seconds from the first one."""

import datetime
import zoneinfo
from collections.abc import Mapping

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.dates import Dates, looks_like_date
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.joins import drop_overlaps
from gpusim.traces.readers.names import SECONDS, unit_in_name
from gpusim.traces.readers.numbers import Durations, Numbers, is_duration, is_numeric
from gpusim.traces.readers.rows import ID, LABEL, TIME, Parser, Rows, load
from gpusim.traces.readers.table import CHUNK_ROWS, SAMPLE_ROWS, Table, column

EPOCH_RANGE = (9.4e8, 2.5e9)  # These Unix times span the years 2000 to 2049.
DAY_S = 86_400


def epoch_unit(values: np.ndarray) -> str | None:
    """Return the unit in which nearly all of these numbers are Unix times, if there is one."""
    known = np.isfinite(values).sum()
    for unit in ("s", "ms", "us", "ns"):
        low, high = (limit / SECONDS[unit] for limit in EPOCH_RANGE)
        if ((values >= low) & (values <= high)).sum() >= max(1, min(0.8 * known, known - 1)):
            return unit
    return None


def holds_dates(cells: pl.Series) -> bool:
    if cells.dtype.is_nested() or cells.dtype.is_float():
        return False
    head = cells.drop_nulls().head(20)
    return sum(looks_like_date(str(cell)) for cell in head) > len(head) / 2


class Times:
    """This parser reads a column of times. It gives dates as Unix microseconds, and numbers as they are, in `unit`.

    `clock` is a second column, with the time of day.
    """

    def __init__(self, table: Table, name: str, settings: WorkloadSettings, clock: str | None = None) -> None:
        self.names, self.name, self.settings = [name, *filter(None, [clock])], name, settings
        self.unit: str | None = settings.time_unit
        self.fallback_unit: str | None = None  # the unit of numbers that show none
        self.is_date = False  # whether the times count from 1970
        self.has_zone = np.empty(0, bool)  # [rows] whether each date has a zone
        self.blank_rows = 0
        self._table, self._blank = table, list[pl.DataFrame]()  # Chunks wait there until a cell shows the spelling.
        self._choose_parser(self._cells(table.sample))

    def _choose_parser(self, cells: pl.Series) -> None:
        table, name, settings = self._table, self.name, self.settings
        cells = cells.drop_nulls().head(SAMPLE_ROWS)
        self._is_chosen = bool(len(cells))
        are_numbers = is_numeric(cells) and not (settings.time_unit is None and holds_dates(cells))
        self._parser: Numbers | Dates
        if cells.dtype == pl.Duration or (is_duration(cells) and not is_numeric(cells)):
            self._parser, self.unit = Durations(table, name, settings.decimal, 1.0), "s"
        else:
            self._parser = Numbers(table, name, settings.decimal) if are_numbers else Dates(settings.date_order)
        is_rounded = cells.dtype == pl.String and cells.head(20).str.contains(r"^\d[.,]?\d{0,6}[eE]").all()
        self._rounded = cells.first() if is_rounded else None

    def add(self, chunk: pl.DataFrame) -> None:
        if not self._is_chosen:
            self._choose_parser(self._cells(chunk))
        self._blank.append(chunk.select(ROW, *map(column, self.names)))
        while self._is_chosen and self._blank:
            self._add(self._blank.pop(0))

    def _add(self, chunk: pl.DataFrame) -> None:
        cells = self._cells(chunk)
        self.blank_rows += cells.null_count()
        if isinstance(self._parser, Dates):
            self._parser.add(cells, chunk[ROW])
        else:
            self._parser.add(chunk)

    def finish(self) -> np.ndarray:
        for chunk in self._blank:
            self._add(chunk)
        if isinstance(self._parser, Dates):
            (times, self.has_zone), self.unit, self.is_date = self._parser.finish(), "us", True
            return times
        values = self._parser.finish()
        values[(values > 1e30) | (values < -1e30)] = np.nan
        epoch, named = epoch_unit(values), unit_in_name(self.name)
        # A name such as "minute" says how the rows were grouped. Against an epoch, a finer unit is a contradiction.
        if epoch and named != epoch:
            named = epoch if named in (None, "min", "h", "d") or self.name == "msec" else None  # nginx's is in seconds.
        self.unit = self.unit or named or self.fallback_unit
        self.is_date = epoch is not None and self.unit == epoch
        if self.is_date and self._rounded:
            fix = "export them again as text"
            raise GpusimError(f"a spreadsheet has rounded the times in '{self.name}', as in {self._rounded!s}; {fix}")
        return values

    @property
    def are_numbers(self) -> bool:
        return isinstance(self._parser, Numbers)

    def first_unreadable(self) -> tuple[int, str] | None:
        return self._parser.first_unreadable() if isinstance(self._parser, Dates) else self._parser.first_unreadable

    def in_utc(self, times: np.ndarray, labels: np.ndarray | None) -> np.ndarray:
        """Convert local times to UTC in place. `labels` tell apart the series of a table of intervals."""
        if self.settings.time_zone is not None and not self.are_numbers:
            _to_utc(times, ~self.has_zone, labels, self.settings.time_zone)
        return times

    @property
    def unit_s(self) -> float:
        if self.unit is None:
            fix = "add workload.time_unit=s (or ms, us, ns, min, h, d)"
            raise GpusimError(f"the times in '{self.name}' do not show their unit; {fix}")
        return SECONDS[self.unit]

    def _cells(self, chunk: pl.DataFrame) -> pl.Series:
        date, *clock = (chunk[name] for name in self.names)
        if date.dtype.is_nested():
            raise GpusimError(f"'{self.name}' holds lists, and not times; set workload.time_column")
        return date.cast(pl.String) + " " + clock[0].cast(pl.String).str.replace(r"^(\d+)$", "$1:00") if clock else date


class Lengths:
    """This parser gives the seconds between two columns of times, or minus infinity if only the start is missing."""

    def __init__(self, table: Table, start: str, end: str, settings: WorkloadSettings) -> None:
        self.names, self._ends = [start, end], [Times(table, name, settings) for name in (start, end)]

    def add(self, chunk: pl.DataFrame) -> None:
        for each in self._ends:
            each.add(chunk)

    def finish(self) -> np.ndarray:
        first, last = self._ends
        start, end = (each.in_utc(each.finish(), None) for each in self._ends)
        end *= last.unit_s / first.unit_s
        start[np.isnan(start)] = np.inf
        end -= start
        end *= first.unit_s
        return end.round(6, out=end)


def load_with_times(
    table: Table, parser: Times, others: Mapping[str, Parser], findings: Findings, may_be_sparse: bool = False
) -> Rows:
    """Load the rows, with TIME in seconds from the first. Drop rows with no time, and those that exports repeat."""
    rows = load(table, {TIME: parser, **others}, findings)
    unreadable = np.isnan(rows[TIME])
    count = int(unreadable.sum()) - parser.blank_rows
    if unreadable.all() or count > max(3, len(unreadable) // 10):
        row, cell = parser.first_unreadable() or (rows[ROW][unreadable.argmax()], "")
        raise GpusimError(
            f"row {row}: '{str(cell)[:60]}' in '{parser.name}' is not a date with a time, nor a number, and neither "
            f"are {unreadable.sum() - 1} more; write times as 2024-01-31T12:00:00, or set workload.time_column"
        )
    unit_s = parser.unit_s
    if parser.are_numbers:
        findings.detected["time_unit"] = parser.unit
    else:
        _check_zones(rows, parser, findings)
    rows.drop(np.isnan(parser.in_utc(rows[TIME], rows.get(LABEL))), findings, "the time is missing or cannot be read")
    if not len(rows[TIME]):
        raise GpusimError("no time exists in that zone; check workload.time_zone")
    if ID not in rows:  # Ids show better which rows repeat.
        drop_overlaps(rows, findings)

    times, first = rows[TIME], float(rows[TIME].min())
    times -= first
    if parser.are_numbers:
        times *= unit_s
    else:
        times /= 1e6
    if parser.is_date and parser.are_numbers:
        times.round(6, out=times)  # A float64 keeps no more digits of a Unix time.
    if not may_be_sparse:
        _refuse_outliers(rows)
    findings.origin_s = 0.0 if parser.is_date else first * unit_s
    findings.detected["start"] = _as_iso(first * unit_s, parser.are_numbers) if parser.is_date else None
    return rows


def _as_iso(unix_s: float, with_zone: bool) -> str:
    try:
        return (datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=unix_s)).isoformat() + "+00:00" * with_zone
    except OverflowError:
        raise GpusimError("its first time is not a real date; correct or remove that row") from None


def _check_zones(rows: Rows, parser: Times, findings: Findings) -> None:
    known, zone = ~np.isnan(rows[TIME]), parser.settings.time_zone
    local = known & ~parser.has_zone
    findings.detected["time_zone"] = (zone or "none given") if local.any() else "in the file"
    if zone is not None or not local.any():
        return
    if (known & parser.has_zone).any():
        raise GpusimError(
            f"row {rows[ROW][local.argmax()]} has no time zone, but others do; add workload.time_zone=UTC, or its zone"
        )
    if LABEL not in rows:
        back = np.flatnonzero(rows[TIME][1:] < rows[TIME][:-1] - 60e6)[:3]
        steps = (rows[TIME][back] - rows[TIME][back + 1]) / 1e6
        if 0 < len(back) <= 2 and ((steps >= 1800) & (steps <= 3600)).all():
            row = rows[ROW][back[0] + 1]
            fix = "if daylight saving ended there, add workload.time_zone=ZONE, and otherwise =UTC"
            findings.ask(f"row {row} goes back by about an hour; {fix}", "time_zone")


def _to_utc(times: np.ndarray, is_local: np.ndarray, labels: np.ndarray | None, zone: str) -> None:
    """Convert to UTC in place. When clocks go back an hour repeats, and the order of the rows tells its two passes."""
    try:
        zoneinfo.ZoneInfo(zone)
    except (zoneinfo.ZoneInfoNotFoundError, ValueError, OSError):
        raise GpusimError(f"workload.time_zone={zone} is not known; use a name such as Europe/Berlin or UTC") from None
    newest_first, repeated = bool((times[1:] < times[:-1]).sum() > (times[1:] > times[:-1]).sum()), []
    for start in range(0, len(times), CHUNK_ROWS):
        index = start + np.flatnonzero(is_local[start : start + CHUNK_ROWS])
        local = pl.Series(times[index], nan_to_null=True).cast(pl.Int64).cast(pl.Datetime("us"))
        early, late = (
            local.dt.replace_time_zone(zone, ambiguous=side, non_existent="null").dt.epoch("us").cast(pl.Float64)
            for side in ("earliest", "latest")
        )
        clock = times[index] * (-1 if newest_first else 1)
        label = np.zeros(len(index)) if labels is None else labels[index]
        repeated.append(
            pl.DataFrame({"index": index, "clock": clock, "late": late, "label": label}).filter(early != late)
        )
        times[index] = early.to_numpy()
    step = pl.col("clock").diff()
    has_turned = ((step < -1800e6) if labels is None else (step <= 0)).fill_null(False).cum_max()
    later = pl.concat(repeated).filter(has_turned.over("label", pl.col("clock") // (DAY_S * 1e6)) != newest_first)
    times[later["index"].to_numpy()] = later["late"].to_numpy()


def _refuse_outliers(rows: Rows) -> None:
    """Refuse a trace in which a few rows lie so far from the others that their times must be wrong."""
    if rows[TIME].max() <= 7 * DAY_S:
        return
    times = np.sort(rows[TIME])
    at = int((times[1:] - times[:-1]).argmax())
    gap, fewer = times[at + 1] - times[at], min(at + 1, len(times) - at - 1)
    is_far = gap > 7 * DAY_S and gap > 50 * (times[-1] - times[0] - gap)
    are_few = len(times) > 2 and fewer <= 1 + len(times) // 100
    if (is_far and are_few) or not gap <= 366 * DAY_S:
        row = rows[ROW][(rows[TIME] == times[at if at + 1 == fewer else at + 1]).argmax()]
        raise GpusimError(
            f"row {row} lies {gap / DAY_S:,.0f} days from the other rows; "
            "correct or remove it, or check workload.time_unit"
        )
