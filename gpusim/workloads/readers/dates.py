"""Dates as people spell them, to local time and an offset."""

import re

import polars as pl

from gpusim.errors import GpusimError

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = rf"(?<name>{'|'.join(_MONTHS)})[a-z]*\.?"
_WEEKDAY = r"^\[?(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_CLOCK = r"(?<hour>\d{1,2})[:.](?<minute>\d\d)(?:[:.](?<second>\d\d(?:[.,]\d+)?))? ?(?<half>[ap]\.?m\.?)?"
_ZONE = r" ?(?<zone>[a-z]{1,5})? ?(?<offset>[-+]\d{1,2}(?::?\d\d)?)?(?: [a-z]{3,5}| \(.*\))?"
_REST = rf"(?:(?:[t_:]|,? (?:at |- )?){_CLOCK})?{_ZONE}\]?$"
_SPELLINGS = [
    _WEEKDAY + date
    for date in (
        r"(?<year>\d{4})[-/.] ?(?<month>\d{1,2})[-/.] ?(?<day>\d{1,2})" + _REST,
        r"(?<first>\d{1,2})[-/.] ?(?<middle>\d{1,2})[-/.] ?(?<last>\d{4}|\d\d)" + _REST,
        rf"(?<day>\d{{1,2}})(?:st|nd|rd|th|\.)?[-/ ]?{_NAME}[-/, ]*(?<year>\d{{4}}|\d\d)" + _REST,
        rf"{_NAME}[- ](?<day>\d{{1,2}})(?:st|nd|rd|th)?[-, ]+(?<year>\d{{4}})" + _REST,
        rf"(?<year>\d{{4}})[-/ ]{_NAME}[-/ ](?<day>\d{{1,2}})" + _REST,
        rf"{_NAME} (?<day>\d{{1,2}}) {_CLOCK}{_ZONE} (?<year>\d{{4}})$",
        r"(?<year>(?:19|20)\d\d)(?<month>[01]\d)(?<day>[0-3]\d)"
        r"(?:[t _-]?(?<hour>[0-2]\d):?(?<minute>[0-5]\d):?(?<second>[0-5]\d(?:[.,]\d+)?)?)?" + _ZONE + "$",
    )
]
_ANY_SPELLING = [re.compile(spelling.replace("(?<", "(?P<")) for spelling in _SPELLINGS]
_ZONE_HOURS = {
    "z": 0,
    "utc": 0,
    "gmt": 0,
    "wet": 0,
    "west": 1,
    "bst": 1,
    "cet": 1,
    "cest": 2,
    "eet": 2,
    "eest": 3,
    "jst": 9,
}
_ZONE_HOURS |= {
    "est": -5,
    "edt": -4,
    "cst": -6,
    "cdt": -5,
    "mst": -7,
    "mdt": -6,
    "pst": -8,
    "pdt": -7,
    "aest": 10,
    "aedt": 11,
}
_ISO_FORMATS = [f"%Y-%m-%d{gap}%H:%M:%S%.f{zone}" for gap in " T" for zone in ("", "Z", "%#z")]


def looks_like_date(cell: str) -> bool:
    return any(spelling.match(" ".join(cell.lower().split())) for spelling in _ANY_SPELLING)


def parse_dates(cells: pl.Series, rows: pl.Series, order: str | None) -> tuple[pl.Series, pl.Series]:
    """-> the time, in UTC where the cell gives a zone, null where it is no date; and whether it gives a zone."""
    head = cells.drop_nulls().head(200)
    for iso in _ISO_FORMATS:  # the common case, and many times faster than the patterns
        if head.str.to_datetime(iso, time_unit="us", strict=False).null_count() <= len(head) // 10:
            times = cells.str.to_datetime(iso, time_unit="us", strict=False, cache=False).dt.replace_time_zone(None)
            zoned = pl.repeat(not iso.endswith("f"), len(cells), eager=True)
            # "%Y" would also take the "24" of "24-01-02" for a year.
            others = ((times.is_null() | (times.dt.year() < 1000)) & cells.is_not_null()).arg_true()
            if len(others):
                their_times, their_zoned = _parse_spelled(cells[others], rows[others], order)
                times, zoned = times.scatter(others, their_times), zoned.scatter(others, their_zoned)
            return times, zoned
    return _parse_spelled(cells, rows, order)


def _parse_spelled(cells: pl.Series, rows: pl.Series, order: str | None) -> tuple[pl.Series, pl.Series]:
    left = cells.str.to_lowercase().str.replace_all(r"\s+", " ").rename("cell").to_frame().with_row_index()
    matched = []
    for spelling in _SPELLINGS:
        fits = left["cell"].str.contains(spelling).fill_null(False)
        matched.append(left.filter(fits).select("index", pl.col("cell").str.extract_groups(spelling).struct.unnest()))
        left = left.filter(~fits)
    parts = pl.concat([*matched, left.select("index")], how="diagonal").sort("index")
    parts = parts.with_columns(
        pl.col("year", "month", "day", "first", "middle", "last", "hour", "minute").cast(pl.Int32),
        pl.col("second").str.replace(",", ".").cast(pl.Float64),
    )
    if parts["first"].is_not_null().any():
        year, month, day = {
            "dmy": ("last", "middle", "first"),
            "mdy": ("last", "first", "middle"),
            "ymd": ("first", "middle", "last"),
        }[order or _order(parts, cells, rows)]
        parts = parts.with_columns(pl.coalesce("year", year), pl.coalesce("month", month), pl.coalesce("day", day))

    year_number = pl.when(pl.col("year") < 100).then(
        pl.col("year") + pl.when(pl.col("year") < 69).then(2000).otherwise(1900)
    )
    month_number = pl.col("name").replace_strict({name: number for number, name in enumerate(_MONTHS, 1)}, default=None)
    date = pl.format("{}-{}-{}", year_number.otherwise("year"), pl.coalesce("month", month_number), "day")
    hour = (
        pl.when(pl.col("half").is_null())
        .then("hour")
        .otherwise(pl.col("hour") % 12 + 12 * pl.col("half").str.starts_with("p"))
    )
    clock = hour.fill_null(0) * 3600 + pl.col("minute").fill_null(0) * 60 + pl.col("second").fill_null(0)
    on_clock = (pl.col("hour") <= 24).fill_null(True) & (pl.col("minute") < 60).fill_null(True)
    offset = _offset_seconds(parts, rows)
    elapsed = ((clock - offset.fill_null(0)) * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))
    times = parts.select(
        pl.when(on_clock).then(date.str.to_datetime("%Y-%m-%d", time_unit="us", strict=False) + elapsed)
    )
    return times.to_series(), offset.is_not_null()


def _order(parts: pl.DataFrame, cells: pl.Series, rows: pl.Series) -> str:
    """The one order of day, month and year that every date allows."""
    unsure = parts.filter(pl.col("first").is_not_null())
    first, middle, last = (int(unsure.select(pl.col(name).max()).item()) for name in ("first", "middle", "last"))
    example = unsure["index"][0]
    allowed = {
        "dmy": first <= 31 and middle <= 12,
        "mdy": first <= 12 and middle <= 31,
        "ymd": last <= 31 and middle <= 12 and "-" in cells[example][:3],
    }
    possible = [order for order, fits in allowed.items() if fits]
    one_day = parts["year"].is_null().all() and unsure.select("first", "middle", "last").n_unique() == 1
    if len(possible) == 1 or (possible and one_day):  # within one day, the order changes nothing
        return possible[0]
    if not possible:
        raise GpusimError(
            f"row {rows[example]} on: some dates have the day first and some the month; write them one way"
        )
    choices = " or ".join(f"workload.date_order={order}" for order in possible)
    raise GpusimError(
        f"row {rows[example]}: '{cells[example]}' does not show whether day or month comes first; add {choices}"
    )


def _offset_seconds(parts: pl.DataFrame, rows: pl.Series) -> pl.Series:
    digits = parts["offset"].str.extract_groups(r"^(?<sign>[-+])(?<h>\d\d?):?(?<m>\d\d)?$").struct.unnest()
    size = digits["h"].cast(pl.Int32) * 3600 + digits["m"].cast(pl.Int32).fill_null(0) * 60
    stated = size * digits["sign"].replace_strict({"+": 1, "-": -1}, default=None)
    offset = stated.fill_null(parts["zone"].replace_strict(_ZONE_HOURS, default=None, return_dtype=pl.Int32) * 3600)
    unknown = offset.is_null() & parts["zone"].is_not_null()
    if unknown.any() and parts["zone"].drop_nulls().n_unique() > 1:  # one zone throughout shifts all times alike
        zone = parts["zone"].filter(unknown)[0].upper()
        raise GpusimError(
            f"row {rows.filter(unknown)[0]}: the zone '{zone}' is not known; write an offset such as +02:00"
        )
    return offset
