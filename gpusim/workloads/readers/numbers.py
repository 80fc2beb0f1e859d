"""Numbers as people save them: either decimal mark, grouped digits, and Grafana's prefixes and units."""

from dataclasses import dataclass

import polars as pl

from gpusim.errors import GpusimError
from gpusim.workloads.readers.findings import ROW
from gpusim.workloads.readers.table import Table, words

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86_400.0}
_UNIT_WORDS = {
    **dict.fromkeys(("ns", "nanos", "nanoseconds"), "ns"),
    **dict.fromkeys(("us", "μs", "usec", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), "min"),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), "h"),
    **dict.fromkeys(("d", "day", "days"), "d"),
}
_PREFIXES = {"": 1.0, "k": 1e3, "K": 1e3, "M": 1e6, "Mil": 1e6, "B": 1e9, "Bil": 1e9, "G": 1e9, "T": 1e12, "Tri": 1e12}
_CELL = (
    r"^(?<digits>[-+]?[\d.,]*\d[.,]?(?:[eE][-+]?\d+)?)"
    r"(?<prefix>Mil|Bil|Tri|[kKMBGT])?(?<unit>[a-z]+/(?:s|sec|m|min|h)|[a-z]+p[sm])?$"
)
_SPACING = r"[\s'\u{2019}\u{202f}]"
# Spellings that only one decimal mark can explain. "1,234" and "1.234" fit both.
_ONLY_POINT = r"\.(\d{1,2}|\d{4,})(\D|$)|(^|\D)(0|\d{4,})\.\d|^-?\.\d|,\d{3}[,.]"
_ONLY_COMMA = r",(\d{1,2}|\d{4,})(\D|$)|(^|\D)(0|\d{4,}),\d|^-?,\d|\.\d{3}[,.]"
_DATE_OR_ADDRESS = r"\.\d{1,2}\.|\.\d+\.(\d{1,2}|\d{4,})$"


def unit_in_name(name: str) -> str | None:
    return next((_UNIT_WORDS[word] for word in reversed(words(name)) if word in _UNIT_WORDS), None)


def is_numeric(cells: pl.Series) -> bool:
    if cells.dtype != pl.String:
        return cells.dtype.is_numeric()
    filled = cells.filter(~cells.str.contains(r"(?i)^(nan|n/?a|null|none|undefined|-|[-+]?inf\w*)$")).drop_nulls()
    return len(filled) > 0 and filled.str.replace_all(_SPACING, "").str.contains(_CELL).sum() >= len(filled) / 2


@dataclass(frozen=True)
class NumberReader:
    table: Table
    decimal: str | None  # the user's word

    def read(self, frame: pl.DataFrame, name: str) -> pl.Series:
        """Float64, null where a cell is no number. A cell with a unit, such as '3 req/m', comes back per second."""
        cells = frame[name]
        if cells.dtype != pl.String:
            return cells.cast(pl.Float64, strict=False)
        plain = cells.cast(pl.Float64, strict=False)
        if (
            plain.null_count() == cells.null_count()
            and self.decimal != "comma"
            and self.table.separator not in (";", "\t")
        ):
            return plain
        parts = _parts(cells)
        digits = parts["digits"]
        mark, grouping = (",", ".") if self._decimal_mark(frame, name, digits) == "comma" else (".", ",")
        # Digits are grouped in threes (or twos, in India), so "1,5" among decimal points is no number.
        digits = digits.set(
            digits.str.contains(rf"[{grouping}](\d{{1,2}}|\d{{4,}})([^\d{grouping}]|$)").fill_null(False), None
        )
        values = digits.str.replace_all(grouping, "", literal=True).str.replace(mark, ".", literal=True)
        scale = parts["prefix"].fill_null("").replace_strict(_PREFIXES)
        per = (
            parts["unit"].str.extract(r"(m|min|h)$").replace_strict({"m": 60.0, "min": 60.0, "h": 3600.0}, default=1.0)
        )
        return values.cast(pl.Float64, strict=False) * scale / per

    def _decimal_mark(self, frame: pl.DataFrame, name: str, digits: pl.Series) -> str:
        if self.decimal is not None:
            return self.decimal
        marked = digits.str.contains("[.,]").fill_null(False)
        if not marked.any():
            return "point"
        others = [
            _parts(cells)["digits"] for cells in self.table.sample if cells.dtype == pl.String and is_numeric(cells)
        ]
        others = [cells for cells in others if not cells.str.contains(_DATE_OR_ADDRESS).any()]
        for evidence in (digits, pl.concat([digits, *others])):
            point, comma = evidence.str.contains(_ONLY_POINT).any(), evidence.str.contains(_ONLY_COMMA).any()
            if point != comma:
                return "point" if point else "comma"
            if point:
                break
        if self.table.separator != ";" and not digits.str.contains(",", literal=True).any():
            return "point"
        row, cell = frame[ROW].filter(marked)[0], frame[name].filter(marked)[0]
        raise GpusimError(
            f"row {row}: '{cell}' in '{name}' could have a decimal point or a decimal comma; "
            "add workload.decimal=point or workload.decimal=comma"
        )


def has_rate_unit(cells: pl.Series) -> bool:
    return cells.dtype == pl.String and _parts(cells)["unit"].is_not_null().any()


def _parts(cells: pl.Series) -> pl.DataFrame:
    plain = cells.str.normalize("NFKC").str.replace_all(_SPACING, "").str.replace("\u2212", "-")
    return plain.str.extract_groups(_CELL).struct.unnest()


def clock_seconds(cells: pl.Series) -> pl.Series:
    """Durations such as 'MM:SS', 'HH:MM:SS' and 'D-HH:MM:SS'. Null for anything else."""
    pattern = r"^(?:(?<d>\d+)(?:-| days?,? ))?(?:(?<h>\d+):)?(?<min>\d+):(?<s>\d\d(?:[.,]\d+)?)$"
    parts = cells.str.extract_groups(pattern).struct.unnest().select(pl.all().str.replace(",", ".").cast(pl.Float64))
    return parts["s"] + sum(parts[unit].fill_null(0) * SECONDS[unit] for unit in ("d", "h", "min"))
