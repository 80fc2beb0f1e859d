"""This module reads the text that `sacct` prints: columns of fixed width, or unquoted cells between delimiters."""

import re
from collections.abc import Callable, Iterable, Iterator

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.lines import Lines
from gpusim.traces.readers.names import key_of
from gpusim.traces.readers.sacct import are_sacct_fields
from gpusim.traces.readers.table import PADDING, Table, unique_names

# A job's name or folder may hold the delimiter, or a line end. What the other fields look like shows where each is.
_SHAPES = {
    "jobid(raw)?": r"[0-9][-0-9A-Za-z_.+,%:\[\]]*",
    "submit|eligible|start|end": r"(?i:[-+0-9a-z:./, ]*[0-9]{2}[-+0-9a-z:./ ]*|unknown|none)?",
    "elapsed(raw)?": r"(?:[0-9][-0-9:.]*|(?i:invalid))?",
    "(alloc|req)tres": "(?:CELL=CELL(?:,CELL=CELL)*)?",
}
_PLAIN = (
    r"state|user|uid|gid|group|account|cluster|partition|qos|exitcode|n(cpus|nodes|tasks)|alloc(cpus|nodes)|timelimit"
)
_FREE = "(?s:.*?)"
Split = Callable[[pl.DataFrame, list[str]], pl.DataFrame]  # It gives the records' ROW, `is_whole` and named fields.


def sacct_table(lines: Lines, findings: Findings) -> Table | None:
    for at, header in enumerate(lines.head[:20]):
        names = re.findall(r"[A-Za-z]\w*", header.text)
        if len(names) > 1 and are_sacct_fields(names) and (table := _table(lines, at, names, findings)):
            findings.detected["header_row"] = header.row
            return table
    return None


def _table(lines: Lines, at: int, names: list[str], findings: Findings) -> Table | None:
    header, below = lines.head[at], lines.head[at + 1 :]
    gaps = set(re.split(r"[A-Za-z]\w*", header.text.replace('"', ""))[1:-1])
    delimiter, names = min(gaps).strip(PADDING), unique_names(names)
    is_underlined = below and re.fullmatch(r"[- ]+", below[0].text)
    if is_underlined and len(dashes := list(re.finditer("-+", below[0].text))) == len(names):
        split, starts = _by_width(dict(zip(names, dashes, strict=True))), ""
    elif len({gap.strip(PADDING) for gap in gaps}) > 1 or not delimiter or re.search(r"\d", delimiter):
        return None
    elif delimiter in (",", ";") and any('"' in line.text for line in lines.head):
        return None  # A spreadsheet has saved it as CSV.
    else:
        split, starts = _by_shape(names, delimiter)
        findings.detected["separator"] = delimiter

    def read(blocks: Iterable[pl.DataFrame], wanted: list[str], findings: Findings) -> Iterator[pl.DataFrame]:
        for records in _records(blocks, starts, split, header.text, findings):
            whole = findings.skip(split(records, wanted), ~pl.col("is_whole"), "it lacks the header's fields")
            yield whole.drop("is_whole")

    def chunks(wanted: list[str]) -> Iterator[pl.DataFrame]:
        return read((block.lines() for block in lines.blocks(header.row + 1)), wanted, findings)

    sample = pl.concat(read([lines.head_lines().slice(at + 1)], names, Findings())).drop(ROW)
    return Table(sample, chunks, separator=delimiter if len(delimiter) == 1 else None)


def _records(
    blocks: Iterable[pl.DataFrame], starts: str, split: Split, header: str, findings: Findings
) -> Iterator[pl.DataFrame]:
    """Yield records as ROW and `line`. A line that does not start like a record continues an unfinished one."""
    line, held = pl.col("line"), pl.DataFrame(schema={ROW: pl.UInt32, "line": pl.String})
    for block in blocks:
        lines = block.filter(~line.str.contains(r"^[-\s|,;\"]*$"))
        is_header = line.str.strip_chars() == header.strip()
        for row, text in lines.filter(~is_header, line.str.contains("(?i)jobid")).iter_rows():
            if re.fullmatch(r"[\W_a-zA-Z]+", text) and are_sacct_fields(re.findall(r"\w+", text)):
                raise GpusimError(f"row {row} is a header with other fields; give every export the same --format")
        lines = pl.concat([held, findings.skip(lines, is_header, "it repeats the header", warn=False)])
        is_first = lines["line"].str.contains(starts) | split(lines, [])["is_whole"].shift(fill_value=True)
        records = lines.group_by(is_first.cum_sum().alias("record"), maintain_order=True).agg(
            pl.col(ROW).first(), line.str.join("\n")
        )
        held = records.drop("record").tail(1)
        yield records.drop("record").head(max(0, len(records) - 1))
    yield held


def _by_shape(names: list[str], delimiter: str) -> tuple[Split, str]:
    """Return a splitter of delimited records, and a pattern for a record's start.

    The start runs up to the first field of free text that follows an id or a time.
    """
    between, plain = pl.escape_regex(delimiter), rf"[^{pl.escape_regex(delimiter[0])}\n]*"
    shapes = [
        next((shape for name, shape in _SHAPES.items() if re.fullmatch(name, each.lower())), None) for each in names
    ]
    shapes = [shape and shape.replace("CELL", plain) for shape in shapes]
    cells = [
        shape or (plain if re.fullmatch(_PLAIN, name.lower()) else _FREE)
        for name, shape in zip(names, shapes, strict=True)
    ]

    def pattern(count: int, wanted: list[str]) -> str:
        groups = (f"({cell})" if name in wanted else cell for name, cell in zip(names, cells[:count], strict=False))
        return "^" + between.join(f"[{PADDING}]*{group}[{PADDING}]*" for group in groups)

    def split(records: pl.DataFrame, wanted: list[str]) -> pl.DataFrame:
        whole, line = rf"{pattern(len(names), wanted)}(?:{between})?\s*$", pl.col("line")
        fields = records.select(ROW, is_whole=line.str.contains(whole))
        if not wanted:
            return fields
        in_order = [name for name in names if name in wanted]
        found = records["line"].str.extract_groups(whole).struct.rename_fields(in_order).struct.unnest()
        return fields.hstack(found.select(pl.all().replace("", None)))

    first_shaped = next(at for at, name in enumerate(names) if key_of(name) in ("jobid", "jobidraw", "submit", "start"))
    leading = next((at for at in range(first_shaped, len(cells)) if cells[at] == _FREE), len(cells) - 1)
    return split, pattern(max(leading, first_shaped + 1), []) + between


def _by_width(dashes: dict[str, re.Match[str]]) -> Split:
    def split(records: pl.DataFrame, wanted: list[str]) -> pl.DataFrame:
        line = pl.col("line")
        cells = {name: line.str.slice(dashes[name].start(), len(dashes[name][0])) for name in wanted}
        gaps = (line.str.slice(each.end(), 1).str.strip_chars() == "" for each in dashes.values())
        cleaned = (cell.str.strip_chars().replace("", None).alias(name) for name, cell in cells.items())
        return records.select(ROW, *cleaned, is_whole=pl.all_horizontal(gaps))

    return split
