"""This module parses a column of dates in any common spelling.

dateutil knows the spellings, but takes a cell at a time. So the time of day is cut out of every cell at once, and
dateutil reads only what is left, which differs once a day.
"""

import datetime
import re
from functools import lru_cache
from typing import NamedTuple

import dateutil.parser
import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.rows import Buffer, Codes
from gpusim.traces.readers.table import parse_distinct

MAX_DAYS = 50_000
_ORDERS = ("dmy", "mdy", "ymd")
_SECOND = r"(?P<second>[0-6]\d(?:[.,]\d+)?)"
_CLOCKS = (  # These patterns find the time of day in an upper-case cell.
    rf"^(?P<day>\D*\d.*?)[T_: ](?P<hour>[0-2]?\d)[:.](?P<minute>[0-5]\d)(?:[:.]{_SECOND})?(?P<zone>(?:\D.*)?)$",
    rf"^(?P<day>(?:19|20)\d{{6}})[T_ -]?(?P<hour>[0-2]\d)(?P<minute>[0-5]\d){_SECOND}?(?P<zone>(?:\D.*)?)$",
)
_THREE_NUMBERS = r"(\d{1,4})[-/.] ?(\d\d?)[-/.] ?(\d{1,4})"
_HAS_DAY = re.compile(rf"\W*([A-Z]+\W+)?({_THREE_NUMBERS}|(19|20)\d{{6}}\b|\w*\W*[A-Z]{{3,}}\W*\d)")
_ISO_FORMATS = [f"%Y-%m-%d{gap}%H:%M:%S%.f{zone}" for gap in " T" for zone in ("", "Z", "%#z")]
_ISO_DAYS = {False: "1970-01-01 1:00", True: "1970-01-01 1:00Z"}  # The key says whether the format has a zone.
_ZONE_HOURS = {"WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "AEST": 10}
_ZONE_HOURS |= {"AEDT": 11, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7}


class _Day(NamedTuple):
    start_us: float  # the Unix time of the day's midnight
    has_zone: bool
    unknown_zone: str | None


def looks_like_date(cell: str) -> bool:
    cell = " ".join(cell.upper().split())
    if len(cell) > 100 or re.fullmatch(r"\d{9,11}|\d{13}|\d{15,}", cell.partition(".")[0]):  # It may be a Unix time.
        return False
    parts = next(filter(None, (re.match(clock, cell) for clock in _CLOCKS)), None)
    day = f"{parts['day']} 1:00{parts['zone']}" if parts else cell
    return any(_day(day, order) for order in _ORDERS)


class Dates:
    """This parser turns cells into Unix microseconds. It takes a time with no zone as UTC, and marks it."""

    def __init__(self, order: str | None) -> None:
        self._order, self._days, self._clocks = order, Codes(MAX_DAYS), Buffer()
        self._examples: dict[str, tuple[int, str]] = {}  # the first row and cell of each day

    def add(self, cells: pl.Series, rows: pl.Series) -> None:
        microseconds, has_zone = _as_iso(cells)
        days = pl.repeat(_ISO_DAYS[has_zone], len(cells), eager=True)
        if len(others := (microseconds.is_null() & cells.is_not_null()).arg_true()):
            parts = parse_distinct(cells[others].cast(pl.String), _split).with_columns(
                row=rows[others], cell=cells[others]
            )
            microseconds, days = microseconds.scatter(others, parts["clock"]), days.scatter(others, parts["day"])
            for day, row, cell in parts.select("day", "row", "cell").unique("day", keep="first").iter_rows():
                self._examples.setdefault(day, (row, cell))
        self._clocks.add(microseconds)
        self._days.add(days)
        if self._days.has_too_many:
            raise GpusimError(f"the times have over {MAX_DAYS:,} different dates; check workload.time_column")

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the times, with NaN where a cell is not a date, and whether each time has a zone."""
        order = self._order or self._only_order()
        days = [_day(text, order) or _Day(np.nan, False, None) for text in self._days.texts]
        unknown = {day.unknown_zone for day in days} - {None}
        if unknown and (len(unknown) > 1 or any(day.has_zone for day in days)):  # One zone shifts all times alike.
            raise GpusimError(f"the zone '{min(map(str, unknown))}' is not known; write an offset such as +02:00")
        codes, times = self._days.take(), self._clocks.take()
        if any(day.start_us for day in days):
            times += np.array([day.start_us for day in days])[codes]
        return times, np.array([day.has_zone for day in days])[codes]

    def first_unreadable(self) -> tuple[int, str] | None:
        order = self._order or self._only_order()
        return min((example for text, example in self._examples.items() if not _day(text, order)), default=None)

    def _only_order(self) -> str:
        """Return the only order of day, month and year that every date allows."""
        readings = {text: {order: _day(text, order) for order in _ORDERS} for text in self._examples}
        dates = {text: days for text, days in readings.items() if any(days.values())}
        possible = [order for order in _ORDERS if all(days[order] for days in dates.values())]
        unsure = [text for text, days in dates.items() if len(set(days.values())) > 1]
        is_one_day = len(unsure) == len(dates) and len({str(re.findall(_THREE_NUMBERS, text)) for text in unsure}) == 1
        if len(possible) == 1 or not unsure or (possible and is_one_day):  # Within a day, any order will do.
            return possible[0]
        row, cell = min(self._examples[text] for text in unsure)
        if not possible:
            raise GpusimError(f"row {row} on: some dates have the day first and some the month; write them one way")
        choices = " or ".join(f"workload.date_order={order}" for order in possible)
        raise GpusimError(f"row {row}: '{cell}' does not show whether day or month comes first; add {choices}")


def _as_iso(cells: pl.Series) -> tuple[pl.Series, bool]:
    """Parse ISO dates, which is fast. Return microseconds, null for other spellings, and whether they have a zone."""
    if cells.dtype in (pl.Datetime, pl.Date):
        return cells.dt.epoch("us").cast(pl.Float64), getattr(cells.dtype, "time_zone", None) is not None
    cells = cells.cast(pl.String)
    head = cells.drop_nulls().head(200)
    for iso in _ISO_FORMATS:
        if head.str.to_datetime(iso, time_unit="us", strict=False).null_count() <= len(head) // 10:
            times = cells.str.to_datetime(iso, time_unit="us", strict=False, cache=False).dt.epoch("us")
            is_too_early = (times < -3e16).fill_null(False)  # "%Y" takes the "24" of "24-01-02" for a year.
            return times.cast(pl.Float64).set(is_too_early, None), not iso.endswith("f")
    return pl.repeat(None, len(cells), dtype=pl.Float64, eager=True), False


def _split(cells: pl.Series) -> pl.DataFrame:
    """Split each cell into `day`, which is the cell at 1:00, and `clock`, the microseconds since midnight or noon."""
    text = pl.col("cell").str.to_uppercase().str.replace_all(r"\s+", " ").str.strip_chars()
    with_marks, compact = (text.str.extract_groups(clock) for clock in _CLOCKS)
    parts = pl.DataFrame({"cell": cells}).with_columns(
        text=text, parts=pl.when(text.str.contains(_CLOCKS[0])).then(with_marks).otherwise(compact)
    )
    hour, minute, second = (
        pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)
        for name in ("hour", "minute", "second")
    )
    hour = pl.when(pl.col("zone").str.contains(r"^ ?[AP]\.?M\b")).then(hour % 12).when(hour <= 24).then(hour)
    return parts.unnest("parts").select(
        day=pl.coalesce(pl.format("{} 1:00{}", "day", "zone"), "text").str.head(100),
        clock=((hour * 3600 + minute * 60 + second) * 1e6).round(),
    )


@lru_cache(2**12)
def _day(text: str, order: str) -> _Day | None:
    """Parse a day, or return None if the text lacks a year, a month or a day."""
    if not _HAS_DAY.match(text):
        return None
    has_clock, zones = " 1:00" in text, []
    text = re.sub(r"([-+]\d{4}) [A-Z]{3,5}$", r"\1", text.replace(" - ", " "))  # Go adds the zone's name to its offset.
    # dateutil reads "GMT+1" as an hour behind, and takes none of this punctuation.
    text = re.sub(r"(?:GMT|UTC)(?=[-+]\d)|\(.*\)|[][@]|(?<=[AP])\.|(?<=M)\.", "", text)
    if numbers := re.search(_THREE_NUMBERS, text):
        is_year_first = len(numbers[1]) == 4
        named = dict(zip("ymd" if is_year_first else order, numbers.groups(), strict=True))
        may_be_ymd = is_year_first or order != "ymd" or "-" in numbers[0]
        if len(named["y"]) not in (2, 4) or int(named["m"]) > 12 or len(named["d"]) > 2 or not may_be_ymd:
            return None
        year = int(named["y"]) + (0 if len(named["y"]) == 4 else 2000 if int(named["y"]) < 69 else 1900)
        text = text.replace(numbers[0], f"{year:04}-{named['m']}-{named['d']}", 1)

    def offset(name: str | None, seconds: int | None) -> int | None:
        zones.append(name if seconds is None and name not in _ZONE_HOURS else None)
        return _ZONE_HOURS[name] * 3600 if seconds is None and name in _ZONE_HOURS else seconds

    try:  # A missing part comes from the default, so parsing with two defaults reveals it.
        first, second = (
            dateutil.parser.parse(text, default=datetime.datetime(year, month, month), tzinfos=offset)
            for year, month in ((2000, 1), (2004, 3))
        )
        start_s = first.replace(tzinfo=first.tzinfo or datetime.UTC).timestamp() - 3600 * has_clock
    except (ValueError, ArithmeticError):
        return None
    return _Day(start_s * 1e6, first.tzinfo is not None, zones[0]) if first == second else None
