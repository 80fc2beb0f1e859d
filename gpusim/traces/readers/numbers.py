"""This module parses numbers with either decimal mark, grouped digits, Grafana's prefixes, and units in the cells."""

import contextlib
import re
import unicodedata

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW
from gpusim.traces.readers.names import SECONDS, UNIT_WORDS
from gpusim.traces.readers.rows import Buffer
from gpusim.traces.readers.table import Table, parse_distinct

_PREFIXES = {"k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6, "B": 1e9, "Bil": 1e9, "G": 1e9, "T": 1e12, "Tri": 1e12}
_SMALL_PREFIXES = {"m": 1e-3, "μ": 1e-6, "u": 1e-6, "n": 1e-9}
_DIGITS = r"^(?P<digits>[-+]?[\d.,]*\d[.,]?(?:[eE][-+]?\d+)?)"
_CELL = _DIGITS + r"(?P<prefix>Mil|Bil|Tri|[kKMBGT])?(?P<unit>[a-zμ]+/(?:s|sec|m|min|h)|[a-zμ]+p[sm])?$"
_TIME_UNITS = {word: SECONDS[unit] for word, unit in UNIT_WORDS.items()} | {"m": 60.0, "week": 604_800.0}
_SPACING = r"[\s'\u2019\u202f]"
# Only one decimal mark can explain each of these spellings. "1,234" and "1.234" fit both marks.
_ONLY = {
    "point": r"\.(\d{1,2}|\d{4,})(\D|$)|(^|\D)(0|\d{4,})\.\d|^-?\.\d|,\d{3}[,.]",
    "comma": r",(\d{1,2}|\d{4,})(\D|$)|(^|\D)(0|\d{4,}),\d|^-?,\d|\.\d{3}[,.]",
}
_DATE_OR_ADDRESS = r"\.\d{1,2}\.|\.\d+\.(\d{1,2}|\d{4,})$"
_NO_VALUE = r"(?i)^(nan|n/?a|null|none|undefined|-|[-+]?inf\w*)$"


def is_numeric(cells: pl.Series) -> bool:
    return _mostly_match(cells, _CELL) if cells.dtype == pl.String else cells.dtype.is_numeric()


def is_blank(cells: pl.Series) -> bool:
    return cells.is_null().all() or (cells.dtype == pl.String and cells.str.contains(_NO_VALUE).all())


def is_duration(cells: pl.Series) -> bool:
    """Return whether most cells are numbers that may carry a unit of time, such as '250 ms'."""
    return cells.dtype == pl.String and _mostly_match(cells, rf"{_DIGITS}({'|'.join(_TIME_UNITS)})?$")


def rate_unit(cells: pl.Series) -> str | None:
    """Return the first unit of rate in the cells, such as 'req/s', if there is one."""
    return next(iter(_parts(cells, _CELL)["unit"].drop_nulls()), None) if cells.dtype == pl.String else None


def plain_numbers(cells: pl.Series) -> np.ndarray:
    """Return the finite numbers in a sample, taking a comma or a point for the decimal mark."""
    if cells.dtype == pl.String:
        cells = cells.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    values = cells.cast(pl.Float64).to_numpy() if cells.dtype.is_numeric() else np.empty(0)
    return values[np.isfinite(values)]


class Numbers:
    """This parser reads a column of numbers. A rate with a unit, such as '3 req/m', comes back per second.

    It reads the cells with either decimal mark, until all have been seen.
    """

    def __init__(self, table: Table, name: str, decimal: str | None) -> None:
        self.names, self.name, self._table, self._decimal = [name], name, table, decimal
        self.first_unreadable: tuple[int, str] | None = None  # the row and the text of that cell
        self._values = {"point": Buffer()}  # the values under each decimal mark
        self._proven: set[str] = set()
        self._first_marked: tuple[int, str] | None = None
        self._has_comma = False

    def add(self, chunk: pl.DataFrame) -> None:
        cells = chunk[self.name]
        if cells.dtype.is_nested():
            raise GpusimError(f"'{self.name}' holds lists, and not numbers; choose another column")
        readings = self._read(cells, chunk[ROW])
        if "comma" in readings and "comma" not in self._values:
            self._values["comma"] = Buffer(start=self._values["point"])
        for mark, values in self._values.items():
            values.add(readings.get(mark, readings["point"]))
        unreadable = (
            cells.is_not_null() & readings["point"].is_null() & readings.get("comma", readings["point"]).is_null()
        )
        self.first_unreadable = self.first_unreadable or _first(chunk[ROW], cells, unreadable)

    def finish(self) -> np.ndarray:
        values, self._values = self._values, {}
        return values[self._decimal_mark() if "comma" in values else "point"].take()

    def _read(self, cells: pl.Series, rows: pl.Series) -> dict[str, pl.Series]:
        """Return the values under each decimal mark, or only under `point` if the mark makes no difference."""
        if (plain := self._plain(cells)) is not None:
            return {"point": plain}
        parts = _parts(cells, _CELL)
        small = parts["unit"].str.extract(r"^([mμun])(?:req|op|c/|cp|rp|qp|rd|wr|io|msg|ev|call)")
        scale = parts["prefix"].fill_null(small).replace_strict(_PREFIXES | _SMALL_PREFIXES, default=1.0)
        per = parts["unit"].str.extract(r"(m|min|h)$").replace_strict(_TIME_UNITS, default=1.0)
        return {mark: values * scale / per for mark, values in self._by_mark(parts["digits"], cells, rows).items()}

    def _plain(self, cells: pl.Series) -> pl.Series | None:
        plain = cells.cast(pl.Float64, strict=False)
        if cells.dtype != pl.String:
            return plain
        if plain.null_count() > cells.null_count():
            return None
        may_group = self._decimal == "comma" or self._table.separator in (";", "\t")
        if not may_group or not cells.str.contains(".", literal=True).any():
            return plain
        self._proven |= _proven_marks(cells.head(1000))
        return plain if self._decimal != "comma" and self._proven == {"point"} else None

    def _by_mark(self, digits: pl.Series, cells: pl.Series, rows: pl.Series) -> dict[str, pl.Series]:
        marked = digits.str.contains("[.,]").fill_null(False)
        if not marked.any():
            return {"point": digits.cast(pl.Float64, strict=False)}
        self._first_marked = self._first_marked or _first(rows, cells, marked)
        self._has_comma |= digits.str.contains(",", literal=True).any()
        self._proven |= _proven_marks(digits)
        return {"point": _as_number(digits, ".", ","), "comma": _as_number(digits, ",", ".")}

    def _decimal_mark(self) -> str:
        if self._decimal is not None:
            return self._decimal
        sample = [cells for cells in self._table.sample if cells.dtype == pl.String]
        others = [_parts(cells, _CELL)["digits"] for cells in sample if is_numeric(cells)]
        others = [digits for digits in others if not digits.str.contains(_DATE_OR_ADDRESS).any()]
        if len(proven := self._proven or set().union(*map(_proven_marks, others))) == 1:
            return min(proven)
        # A date that is spelled in English, with a point before its milliseconds, shows the file's language.
        is_english = not proven and any(
            cells.str.contains(r"^[A-Z][a-z]+ \d\d?, .*:\d\d\.\d").any() for cells in sample
        )
        if self._table.separator != ";" and (is_english or not self._has_comma):
            return "point"
        assert self._first_marked is not None
        raise GpusimError(
            f"row {self._first_marked[0]}: '{self._first_marked[1]}' in '{self.name}' could have a decimal point or a "
            "decimal comma; add workload.decimal=point or workload.decimal=comma"
        )


class OptionalNumbers(Numbers):
    """This parser reads a column that nothing uses yet. If the column is unreadable, every value is missing."""

    count = 0

    def add(self, chunk: pl.DataFrame) -> None:
        self.count += len(chunk)
        super().add(
            chunk if not chunk[self.name].dtype.is_nested() else chunk.with_columns(pl.lit(None).alias(self.name))
        )

    def finish(self) -> np.ndarray:
        with contextlib.suppress(GpusimError):
            return super().finish()
        return np.full(self.count, np.nan)


class Durations(Numbers):
    """This parser gives seconds from '850 ms', '1m30s', 'PT1.5S' or 'D-HH:MM:SS'. A bare number counts `bare_s`."""

    def __init__(self, table: Table, name: str, decimal: str | None, bare_s: float) -> None:
        super().__init__(table, name, decimal)
        self.has_bare_number, self._bare_s = False, bare_s

    def _read(self, cells: pl.Series, rows: pl.Series) -> dict[str, pl.Series]:
        if cells.dtype == pl.Duration:
            return {"point": cells.dt.total_microseconds() / 1e6}
        if (plain := self._plain(cells)) is not None:
            self.has_bare_number |= plain.is_not_null().any()
            return {"point": plain * self._bare_s}
        parts = _parts(cells, _DIGITS + r"(?P<prefix>[kK])?(?P<unit>[a-zA-Zμ]+)?$")
        self.has_bare_number |= (parts["digits"].is_not_null() & parts["unit"].is_null()).any()
        unit = parts["unit"].fill_null("").replace("M", "?").str.to_lowercase()  # A capital M may be a million.
        scale = unit.replace_strict(_TIME_UNITS | {"": self._bare_s}, default=None)
        scale *= parts["prefix"].replace_strict(_PREFIXES, default=1.0)
        others = _compound_seconds(cells) if parts["digits"].null_count() > cells.null_count() else None
        readings = {mark: values * scale for mark, values in self._by_mark(parts["digits"], cells, rows).items()}
        return {mark: values if others is None else values.fill_null(others) for mark, values in readings.items()}


def _compound_seconds(cells: pl.Series) -> pl.Series:
    number = r"\d+(?:[.,]\d+)?"
    with_units = (
        rf"(?i)^P?(?:(?P<d>{number})d(?:ays?)?,?)?T?(?:(?P<h>{number})h(?:ours?|rs?)?,?)?"
        rf"(?:(?P<min>{number})m(?:inutes?|ins?)?,?)?(?:(?P<s>{number})s(?:econds?|ecs?)?)?(?:(?P<ms>{number})ms)?$"
    )
    on_a_clock = r"^(?:(?P<d>\d+)(?:-|\.|days?,?))?(?:(?P<h>\d+):)?(?P<min>\d+):(?P<s>\d\d(?:[.,]\d+)?)$"

    def seconds(pattern: str) -> pl.Series:
        parts = _parts(cells, pattern)
        terms = [
            pl.col(unit).str.replace(",", ".").cast(pl.Float64, strict=False) * SECONDS[unit] for unit in parts.columns
        ]
        return parts.select(
            pl.when(pl.any_horizontal(pl.all().is_not_null())).then(pl.sum_horizontal(terms))
        ).to_series()

    return seconds(on_a_clock).fill_null(seconds(with_units))


def _as_number(digits: pl.Series, mark: str, grouping: str) -> pl.Series:
    """Parse digits that are grouped in threes (or twos, in India), so "1,5" among decimal points is not a number."""
    is_misgrouped = digits.str.contains(rf"[{grouping}](\d{{1,2}}|\d{{4,}})([^\d{grouping}]|$)").fill_null(False)
    plain = digits.set(is_misgrouped, None).str.replace_all(grouping, "", literal=True)
    return plain.str.replace(mark, ".", literal=True).cast(pl.Float64, strict=False)


def _proven_marks(digits: pl.Series) -> set[str]:
    return {mark for mark, pattern in _ONLY.items() if digits.str.contains(pattern).any()}


def _first(rows: pl.Series, cells: pl.Series, mask: pl.Series) -> tuple[int, str] | None:
    return (rows.filter(mask)[0], str(cells.filter(mask)[0])[:60]) if mask.any() else None


def _mostly_match(cells: pl.Series, pattern: str) -> bool:
    """Return whether at least half of the filled cells match, judging by 200 of them."""
    filled = [cell for cell in cells.to_list() if cell is not None and not re.match(_NO_VALUE, cell)]
    texts = [unicodedata.normalize("NFKC", cell[:100]) for cell in filled[:: 1 + len(filled) // 200]]
    matches = [bool(re.search(pattern, re.sub(_SPACING, "", each).replace("\u2212", "-"))) for each in texts]
    return bool(matches) and sum(matches) >= len(matches) / 2


def _parts(cells: pl.Series, pattern: str) -> pl.DataFrame:
    return parse_distinct(cells, lambda texts: _unspaced(texts).str.extract_groups(pattern).struct.unnest())


def _unspaced(cells: pl.Series) -> pl.Series:
    return cells.str.normalize("NFKC").str.replace_all(_SPACING, "").str.replace("\u2212", "-")
