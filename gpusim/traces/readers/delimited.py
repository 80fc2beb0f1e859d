"""This module reads CSV and other delimited text."""

import csv
import re
from collections.abc import Iterator

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.layout import Layout, layout_of
from gpusim.traces.readers.lines import Block, Lines
from gpusim.traces.readers.table import PADDING, Table, column, unique_names

_SURPLUS = "__surplus"


def delimited_table(lines: Lines, findings: Findings) -> Table:
    layout = layout_of(lines.head)
    names = unique_names(layout.names)
    findings.detected |= {
        "format": "delimited",
        "separator": " " if layout.spaces else layout.separator,
        "header_row": layout.header_row,
    }
    if layout.header_row is None and layout.first_row > lines.head[0].row:
        findings.warn(f"rows 1 to {layout.first_row - 1} were skipped as a title")

    def chunks(wanted: list[str]) -> Iterator[pl.DataFrame]:
        unfinished = None
        for block in lines.blocks(layout.first_row):
            block = (_with_tabs(block, layout.spaces, len(names)) if layout.spaces else block).after(unfinished)
            chunk, unfinished = _parse_with_polars(block, layout, names, wanted), None
            if chunk is None:
                chunk, unfinished = _parse_with_csv(block, layout, names, wanted)
            if chunk[_SURPLUS].null_count() < len(chunk):
                row = chunk.filter(pl.col(_SURPLUS).is_not_null())[ROW][0]
                fix = f"put quotes around cells that hold {layout.separator!r}"
                raise GpusimError(f"row {row} has more than {len(names)} cells; {fix}")
            yield _without_headers(chunk.drop(_SURPLUS), layout, names, findings)
        if unfinished is not None:
            raise GpusimError(f"row {unfinished.row} opens a quote that never closes; check its quotes")

    sample = _frame([cells for cells in layout.sample if cells[: len(names)] != layout.names], names, names)
    return Table(sample.drop(_SURPLUS), chunks, layout.header_row is not None, layout.separator)


def _with_tabs(block: Block, spaces: str, width: int) -> Block:
    """Put tabs between aligned columns. An empty cell would shift those after it, so a short row is an error."""
    block, line = Block(block.row, re.sub(spaces, "\t", block.text)), pl.col("line")
    short = block.lines().filter(line.str.count_matches("\t").is_between(1, width - 2), line.str.contains(r"\d"))
    if len(short):
        raise GpusimError(f"row {short[ROW][0]} has under {width} cells; separate the columns with commas or tabs")
    return block


def _parse_with_polars(block: Block, layout: Layout, names: list[str], wanted: list[str]) -> pl.DataFrame | None:
    """Parse a block quickly. Return None if a row may be blank or span lines, or a quote may have joined rows."""
    if block.text.count('"') % 2:
        return None
    frame = pl.scan_csv(
        block.text.encode(),
        has_header=False,
        separator=layout.separator,
        schema=dict.fromkeys([*names, _SURPLUS], pl.String),
        truncate_ragged_lines=True,
        missing_columns="insert",
    )
    try:
        chunk = frame.select(_cleaned([*wanted, _SURPLUS])).collect()
    except pl.exceptions.PolarsError:
        return None
    has_empty_row = chunk.select(pl.all_horizontal(pl.all().is_null()).any()).item()
    is_plain = len(chunk) == block.rows and not has_empty_row and chunk[_SURPLUS].null_count() == len(chunk)
    return chunk.with_row_index(ROW, block.row) if is_plain else None


def _parse_with_csv(
    block: Block, layout: Layout, names: list[str], wanted: list[str]
) -> tuple[pl.DataFrame, Block | None]:
    """Return the block's rows that are not blank, and the lines of a last row whose quote is still open."""
    lines = [line + "\n" for line in block.text.split("\n")]
    reader = csv.reader([*lines, ""], delimiter=layout.separator, skipinitialspace=True)
    numbers, rows, first, unfinished = [], [], 0, None
    try:
        for cells in reader:
            if first < len(lines) < reader.line_num:
                unfinished = block.starting_at(block.row + first)
            elif "".join(cells).strip(PADDING):
                if reader.line_num > first + 1:  # Two stray quotes would also make one row of many lines.
                    own = lines[first : reader.line_num]
                    next(csv.reader(own, delimiter=layout.separator, skipinitialspace=True, strict=True))
                numbers.append(block.row + first)
                rows.append(cells)
            first = reader.line_num
    except csv.Error as error:
        raise GpusimError(f"row {block.row + first} cannot be split into cells ({error}); check its quotes") from None
    return _frame(rows, names, wanted).insert_column(0, pl.Series(ROW, numbers, pl.UInt32)), unfinished


def _frame(rows: list[list[str]], names: list[str], wanted: list[str]) -> pl.DataFrame:
    places = {name: names.index(name) for name in wanted}
    columns = {name: [cells[at] if at < len(cells) else "" for cells in rows] for name, at in places.items()}
    columns[_SURPLUS] = ["".join(cells[len(names) :]) for cells in rows]
    return pl.DataFrame(columns, dict.fromkeys(columns, pl.String)).select(_cleaned(list(columns)))


def _cleaned(names: list[str]) -> list[pl.Expr]:
    return [column(name).str.strip_chars(PADDING).replace("", None) for name in names]


def _without_headers(chunk: pl.DataFrame, layout: Layout, names: list[str], findings: Findings) -> pl.DataFrame:
    """Drop the headers that joined exports repeat. Each must name the same columns as the first."""
    headings = {name: text for name, text in zip(names, layout.names, strict=True) if text and name in chunk.columns}
    if not headings:
        return chunk
    is_header = column(next(name for name in chunk.columns if name in headings)).is_in(layout.names)
    for header in chunk.filter(is_header).iter_rows(named=True):
        if any(header[name] != text for name, text in headings.items()):
            raise GpusimError(f"row {header[ROW]} is a header with other columns; give every export the same columns")
        findings.joins.append(header[ROW])
    return findings.skip(chunk, is_header, "it repeats the header", warn=False)
