"""CSV and its relatives: find the separator, the header and where the data starts."""

import csv
import io
import re
from collections import Counter
from typing import NamedTuple

import polars as pl

from gpusim.errors import GpusimError
from gpusim.workloads.readers.columns import time_rank
from gpusim.workloads.readers.dates import looks_like_date
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.table import SAMPLE_ROWS, Table, column, unique_names

HEAD_BYTES = 2**18
SEPARATORS = ("\t", ";", "|", ",")  # a comma comes last, since it also stands inside numbers and dates
TITLE_ROWS = 50
_SURPLUS = "__surplus"
_TOTAL_ROW = re.compile(rb'(?i)\n[\t,;|" ]*(grand )?(totals?|sum|summe|gesamt):?"?[\t,;|][^\n:]*[\s,;|"]*\Z')
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[a-zA-Z/ ]{0,12}|\d+(-\d+)?:\d\d[\d:.,]*( ?[AaPp][Mm])?")


class _Line(NamedTuple):
    number: int  # from 0
    cells: list[str]


def delimited_table(text: bytes, findings: Findings) -> Table:
    if total := _TOTAL_ROW.search(text, max(0, len(text) - 4096)):
        row = text.count(b"\n", 0, total.start()) + 2
        findings.warnings.append(f"row {row} was left out as a total of the rows above")
        text = text[: total.start() + 1]
    head = text[:HEAD_BYTES] if len(text) <= HEAD_BYTES else text[:HEAD_BYTES].rpartition(b"\n")[0]
    lines = head.decode(errors="replace").split("\n")[: SAMPLE_ROWS + TITLE_ROWS]
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0], re.IGNORECASE)
    separator = declared[1] if declared else _separator(lines)
    rows = _split(lines, separator)
    header, first = _locate(rows)
    names = header.cells if header else [""] * Counter(len(row.cells) for row in rows[first:]).most_common(1)[0][0]
    while len(names) > 1 and not names[-1] and not any(any(row.cells[len(names) - 1 :]) for row in rows[first:]):
        names = names[:-1]  # rows end in a separator
    names, start = unique_names(names), header.number + 1 if header else rows[first].number
    findings.detected |= {"format": "delimited", "separator": separator, "header_row": header and header.number + 1}
    if not header and first:
        findings.warnings.append(f"rows 1 to {start} were skipped as a title")

    if separator == "|" and "jobname" in (folded := [name.casefold() for name in names]):
        return Table.of(_unquoted_sacct(text, start, names, folded), separator)

    def load(wanted: list[str], limit: int | None = None) -> pl.DataFrame:
        frame = pl.scan_csv(
            io.BytesIO(text),
            has_header=False,
            separator=separator,
            skip_lines=start,
            n_rows=limit,
            schema=dict.fromkeys([*names, _SURPLUS], pl.String),
            truncate_ragged_lines=True,
            missing_columns="insert",
        )
        cells = [column(name).str.strip_chars(' \t\r"\u00a0').replace("", None) for name in [*wanted, _SURPLUS]]
        loaded = frame.select(cells).with_row_index(ROW, start + 1).collect(engine="streaming")
        if loaded[_SURPLUS].null_count() < len(loaded) and limit is None:
            row = loaded.filter(pl.col(_SURPLUS).is_not_null())[ROW][0]
            raise GpusimError(
                f"row {row} has more than {len(names)} cells; put quotes around cells that hold {separator!r}"
            )
        return loaded.drop(_SURPLUS)

    return Table(load(names, SAMPLE_ROWS).drop(ROW), load, header is not None, separator)


def _split(lines: list[str], separator: str) -> list[_Line]:
    """The rows that are not blank."""
    reader = csv.reader((line.replace("\r", "") for line in lines), delimiter=separator, skipinitialspace=True)
    rows, first_line = [], 0
    try:
        for cells in reader:
            rows.append(_Line(first_line, [cell.strip() for cell in cells]))
            first_line = reader.line_num
    except csv.Error as error:
        raise GpusimError(f"row {reader.line_num} cannot be split into cells ({error}); check its quotes") from None
    return [row for row in rows if any(row.cells)]


def _separator(lines: list[str]) -> str:
    """The first separator that cuts most rows into the same number of cells."""
    for separator in SEPARATORS:
        rows = _split(lines, separator)
        data = [row for row in rows if any(map(_is_data, row.cells))]
        if not data:
            continue
        width, agreeing = Counter(len(row.cells) for row in data).most_common(1)[0]
        split_rows = sum(len(row.cells) > 1 for row in rows)
        if width > 1 and agreeing >= len(data) / 2 and split_rows >= min(len(rows) / 2, len(rows) - 4):
            header, first = _locate(rows)
            above = rows[first - 1].cells if first and not header else []
            # One heading over "0,5" or "Jan 2, 2024" is one column.
            return "\t" if len(above) == 1 and time_rank(above[0]) is not None else separator
    if any(re.fullmatch(r"\s*[\d.]+( +[\d.]+)+\s*", line) for line in lines[-3:]):
        raise GpusimError("has columns that only spaces separate; separate them with commas or tabs")
    return "\t"


def _locate(rows: list[_Line]) -> tuple[_Line | None, int]:
    """The header, if there is one, and the index of the first row of data."""
    data = [row.cells for row in rows if any(map(_is_data, row.cells))]
    if not data:
        raise GpusimError("has no rows with a time or a number; export it again")
    pattern = Counter(tuple(map(_is_data, cells)) for cells in reversed(data)).most_common(1)[0][0]
    key = pattern.index(True)  # a column that holds data, not text

    def is_data_row(row: _Line) -> bool:
        return len(row.cells) > key and _is_data(row.cells[key])

    def could_be_header(index: int) -> bool:
        cells = rows[index].cells
        filled = sum(map(bool, cells))
        wide_enough = filled >= min(2, len(pattern)) and len(cells) > key
        return wide_enough and not is_data_row(rows[index]) and any(map(is_data_row, rows[index + 1 : index + 4]))

    candidates = [index for index in range(min(len(rows), TITLE_ROWS)) if could_be_header(index)]
    named = [index for index in candidates if any(time_rank(cell) is not None for cell in rows[index].cells)]
    first_data = next(index for index, row in enumerate(rows) if is_data_row(row))
    if named:  # of several, the widest; then the last before the data
        best = max(
            named,
            key=lambda index: (sum(map(bool, rows[index].cells)), index < first_data, min(index, first_data), -index),
        )
    elif above := [index for index in candidates if index < first_data]:
        best = above[-1]
    else:
        return None, first_data
    return rows[best], best + 1


def _is_data(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell)) or looks_like_date(cell)


def _unquoted_sacct(text: bytes, start: int, names: list[str], folded: list[str]) -> pl.DataFrame:
    """sacct quotes nothing, so a '|' in a job's name shifts the cells after it."""
    lines = pl.Series("line", text.decode().split("\n")).to_frame().with_row_index(ROW, 1).slice(start)
    frame = lines.with_columns(cells=pl.col("line").str.strip_chars("\r").str.split("|"))
    cells, name_at = pl.col("cells"), folded.index("jobname")
    header_width = text.split(b"\n", start)[start - 1].count(b"|") + 1
    shift = (cells.list.len().cast(pl.Int64) - header_width).clip(0)
    if "submit" in folded[name_at:]:  # later free text, such as the submit line, may hold the surplus instead
        moments = cells.list.slice(folded.index("submit"), shift + 1).list.eval(
            pl.element().str.contains(r"^(\d{4}-\d\d-\d\dT|\d{10}$)")
        )
        shift = pl.when(moments.list.any()).then(moments.list.arg_max()).otherwise(shift)
    picked = (cells.list.get(shift * (index > name_at) + index, null_on_oob=True) for index in range(len(names)))
    return frame.select(
        ROW,
        *(cell.str.strip_chars(' "').replace("", None).alias(name) for name, cell in zip(names, picked, strict=True)),
    )
