"""This module detects the separator, the header and the first data row of delimited text from its first lines."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.dates import looks_like_date
from gpusim.traces.readers.lines import MAX_LINE_CHARS, Block
from gpusim.traces.readers.names import time_rank
from gpusim.traces.readers.table import require_width

SEPARATORS = ("\t", ";", "|", ",")  # A comma comes last, since it also stands inside numbers and dates.
# Spaces may separate columns too: a run of several, any run that is not before a time of day, or any run.
_SPACES = (r"(?<=\S)  +(?=\S)", r"(?<=\S) +(?=\S)(?!\d\d?:\d\d)", r"(?<=\S) +(?=\S)")
_NO_VALUE = ("", "-", "null", "none", "nan", "nat", "na", "n/a", "unknown", "\\n")
TITLE_ROWS, DETECTION_ROWS = 50, 200
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,'\s]*([eE][-+]?\d+)?\s?[a-zA-Z/ ]{0,12}|\d+(-\d+)?:\d\d[\d:.,]*( ?[AaPp][Mm])?")

csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))  # A logged prompt may be long.


class _Line(NamedTuple):
    row: int
    last_row: int  # the row's last line, since a quoted cell may hold line ends
    cells: list[str]


class Layout(NamedTuple):
    separator: str
    names: list[str]  # the column names, which are empty if there is no header
    header_row: int | None
    first_row: int  # the first row of data
    sample: list[list[str]]
    spaces: str | None  # the pattern of the spaces that stand for the separator, if the columns are aligned


def layout_of(lines: list[Block]) -> Layout:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0].text, re.IGNORECASE)
    separator = declared[1] if declared and declared[1] in (*SEPARATORS, " ", ":") else _separator(lines)
    if spaces := _spaces(lines) if separator == "\t" else None:
        lines = [Block(line.row, re.sub(spaces, "\t", line.text)) for line in lines]
    rows = _split(lines, separator)
    header, first = _locate_header(rows[:DETECTION_ROWS])
    sample = [row.cells for row in rows[first:]]
    names = header.cells if header else [""] * Counter(map(len, sample)).most_common(1)[0][0]
    while len(names) > 1 and not names[-1] and not any(any(cells[len(names) - 1 :]) for cells in sample):
        names = names[:-1]  # The rows end in a separator.
    first_row = header.last_row + 1 if header else rows[first].row
    return Layout(separator, names, header.row if header else None, first_row, sample, spaces)


def _split(lines: list[Block], separator: str) -> list[_Line]:
    """Split the lines into cells, and return the rows that are not blank."""
    reader = csv.reader((line.text + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows, first = [], 0
    for cells in reader:
        require_width(len(cells))
        rows.append(_Line(lines[first].row, lines[reader.line_num - 1].row, [cell.strip() for cell in cells]))
        first = reader.line_num
    return [row for row in rows if any(row.cells)]


def _separator(lines: list[Block]) -> str:
    """Return the first separator that cuts most rows into the same number of cells."""
    for separator in SEPARATORS:
        rows = _split(lines, separator)[:DETECTION_ROWS]
        data = [row for row in rows if any(map(_is_data, row.cells))]
        if not data:
            if len(rows) >= DETECTION_ROWS and len(rows[0].cells) == len(rows[-1].cells) > 1:
                return separator
            continue
        width, agreeing = Counter(len(row.cells) for row in data).most_common(1)[0]
        split_rows = sum(len(row.cells) > 1 for row in rows)
        if width > 1 and agreeing >= len(data) / 2 and split_rows >= min(len(rows) / 2, len(rows) - 4):
            header, first = _locate_header(rows)
            above = rows[first - 1].cells if first and not header else []
            # One heading over "0,5" or "Jan 2, 2024" is one column.
            return "\t" if len(above) == 1 and time_rank(above[0]) is not None else separator
    return "\t"


def _spaces(lines: list[Block]) -> str | None:
    """Return the first pattern of spaces that cuts the header and most rows alike, if the lines have no tabs."""
    texts = [line.text.strip() for line in lines[:DETECTION_ROWS] if re.search(r"\w", line.text)]
    if not texts or any("\t" in each for each in texts) or sum(map(looks_like_date, texts)) >= len(texts) / 2:
        return None
    for spaces in _SPACES:
        rows = [re.split(spaces, each) for each in texts]
        width, agreeing = Counter(map(len, rows)).most_common(1)[0]
        headers = [len(cells) for cells in rows[:TITLE_ROWS] if not any(map(_is_data, cells))]
        if width > 1 and agreeing >= len(rows) / 2 and (width in headers or not headers):
            return spaces
    if any(re.fullmatch(r"[\d.]+( +[\d.]+)+", each) for each in texts[-3:]):
        raise GpusimError("has columns that spaces separate unevenly; separate them with commas or tabs")
    return None


def _locate_header(rows: list[_Line]) -> tuple[_Line | None, int]:
    """Return the header, if there is one, and the index of the first row of data."""
    data = [row.cells for row in rows if any(map(_is_data, row.cells))]
    if not data and len(rows) >= DETECTION_ROWS and any(time_rank(cell) is not None for cell in rows[0].cells):
        return rows[0], 1  # The first rows have no time.
    if not data:
        raise GpusimError("has no rows with a time or a number in a cell of its own; save it as CSV or JSON")
    pattern = Counter(tuple(map(_is_data, cells)) for cells in reversed(data)).most_common(1)[0][0]
    key = pattern.index(True)  # This column holds data, and not text.

    def is_data_row(row: _Line) -> bool:
        filled = [
            cell for cell, is_data in zip(row.cells, pattern, strict=False) if is_data and cell.lower() not in _NO_VALUE
        ]
        return len(row.cells) > key and bool(filled) and _is_data(filled[0])

    def could_be_header(index: int) -> bool:
        cells = rows[index].cells
        filled = sum(map(bool, cells))
        wide_enough = filled >= min(2, len(pattern)) and len(cells) > key
        return (
            wide_enough
            and not is_data_row(rows[index])
            and (any(map(is_data_row, rows[index + 1 : index + 4])) or names_a_time(index))
        )

    def names_a_time(index: int) -> bool:
        return len(rows[index].cells) >= len(pattern) and time_rank(rows[index].cells[key]) is not None

    candidates = [index for index in range(min(len(rows), TITLE_ROWS)) if could_be_header(index)]
    named = [index for index in candidates if any(time_rank(cell) is not None for cell in rows[index].cells)]
    first_data = next(index for index, row in enumerate(rows) if is_data_row(row))
    if named:  # The widest candidate wins, and then the last one before the data.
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
