"""This module turns JSON, a table or a tool's printed summary into records. It gives no value a meaning."""

import csv
import io
import itertools
import json
import re
import unicodedata
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from gpusim.common.errors import GpusimError
from gpusim.common.text import as_text
from gpusim.fitting.calibration.records import Record
from gpusim.fitting.calibration.tools import LABELS, key_of

MAX_CHARS = 2**28
MAX_RECORDS = 1_000_000
MAX_DEPTH = 8  # Deeper parts of a JSON document are not read.
MAX_SETTINGS = 8  # A list of up to this many objects, such as a run's phases, may describe the run that holds it.
MAX_COLUMNS = 1000
HEAD_LINES = 50  # A table's header must be among this many lines.
SEPARATORS = ",;\t| "
NO_RESULT = "holds no result that gpusim knows; export input_tokens, output_tokens, concurrency, ttft_ms and tpot_ms"

Records = Iterator[tuple[str, Record]]  # Each record comes with its place in the file.
_GAP = re.compile(r"(?:[\s,]++|(?://|#|```).*+)*+")  # JSON documents may lie between comments or Markdown's fences.
_JSON = re.compile(_GAP.pattern + r'(\{\s*["}]|\[\s*[{\[\]])')
_LINE = re.compile(r"(?:^|\s)([A-Z][\w ()/-]{0,60}):\s+(not set|\S+)")
_SPELLINGS = {
    "point": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(,\d{2,3})*,\d{3})(\.\d*)?([eE][-+]?\d+)?"),
    "comma": re.compile(r"[-+]?(\d*|[1-9]\d{0,2}(\.\d{3})+)(,\d*)?([eE][-+]?\d+)?"),
}


class UnknownFormat(Exception):
    """The file holds no benchmark. Among several files, it is skipped."""


def records_in(path: Path, decimal: str | None) -> Records:
    text = _text(path)
    if _JSON.match(text):
        return _json_records(text)
    if text.count("\n") > MAX_RECORDS + HEAD_LINES:
        raise UnknownFormat(f"has over {MAX_RECORDS:,} lines; give fewer")
    lines, missing = text.split("\n"), list[str]()
    for number, separator in itertools.product(range(min(len(lines), HEAD_LINES)), SEPARATORS):
        _, names = next(_cells([lines[number][:100_000]], separator))
        if _is_header(names) and not (missing := _missing_columns(names)):
            return _table_records(lines[number:], number, separator, decimal)
    if not (printed := list(_printed_records(lines))) and missing:
        raise UnknownFormat(f"has no column {', '.join(missing)}")
    return iter(printed)


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            file.raw.name = ""  # type: ignore[attr-defined]  # xopen would trust the suffix over the contents.
            data = xopen(file, "rb", threads=0).read(MAX_CHARS + 1)
    except Exception as error:  # Each codec raises its own types.
        raise GpusimError(f"cannot be read ({' '.join(str(error).split())}); copy it again") from None
    if len(data) > MAX_CHARS:
        raise UnknownFormat(f"is over {MAX_CHARS >> 20} MiB; save it without each request's details")
    text = as_text(io.BufferedReader(io.BytesIO(data), 2**16)).read()
    return re.sub(r"\x1b\[[\d;]*[a-zA-Z]|[\ufeff\x1a\0]", "", text)  # These are colours, and the marks of joined files.


def _json_records(text: str) -> Records:
    decoder, at, documents = json.JSONDecoder(), 0, list[Any]()
    while (at := _GAP.match(text, at).end()) < len(text) and len(documents) <= MAX_RECORDS:  # type: ignore[union-attr]
        try:
            document, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise GpusimError(f"is not valid JSON at line {error.lineno} ({error.msg}); export it again") from None
        except (RecursionError, ValueError):
            raise GpusimError("has too deep a nesting or too long a number; export it again") from None
        documents += document if isinstance(document, list) else [document]
    if len(documents) > MAX_RECORDS:
        raise UnknownFormat(f"has over {MAX_RECORDS:,} records; give fewer")
    for number, record in enumerate(_runs_in(documents, Record(), MAX_DEPTH), 1):
        yield f"record {number}", record


def _runs_in(nodes: Iterable[Any], outer: Record, depth: int) -> Iterator[Record]:
    """Yield the objects that have a TTFT, with the keys of the objects around them, and those that state limits."""
    for node in nodes:
        if isinstance(node, list) and depth:
            yield from _runs_in(node, outer, depth - 1)
        elif isinstance(node, dict) and node and depth and not _is_warm_up(node):
            record = Record(_leaves(node, "", depth), outer)
            if record.is_timed or (depth == MAX_DEPTH and record.limits()):
                yield record
            if not record.is_timed:
                yield from _runs_in((each for key, each in node.items() if "warmup" not in key), record, depth - 1)


def _leaves(node: dict[str, Any], prefix: str, depth: int) -> Iterator[tuple[str, Any]]:
    """Yield each value with its path. The objects in a list share the list's path."""
    for key, value in node.items():
        objects = [value] if isinstance(value, dict) else value if isinstance(value, list) else []
        if not objects or not isinstance(objects[0], dict):
            yield prefix + key, value
        elif depth and len(objects) <= MAX_SETTINGS and "warmup" not in key:
            for each in objects:
                if isinstance(each, dict) and not _is_warm_up(each):
                    yield from _leaves(each, f"{prefix}{key[:200]}.", depth - 1)


def _is_warm_up(node: dict[str, Any]) -> bool:
    return "warmup" in (node.get("name"), node.get("kind")) or node.get("exclude_from_results") is True


def _printed_records(lines: list[str]) -> Records:
    """Read lines of `Label: value`. A run ends at a rule of equals signs, or where a label comes again."""
    found, first, is_timed = dict[str, str](), 1, False
    for number, line in enumerate([*lines, "====="], 1):
        label, value = match.groups() if (match := _LINE.search(line[:300])) else ("", "")
        if is_timed and (label in found or "=====" in line):
            yield f"line {first}", Record(found.items())
            found, is_timed = {}, False
        if model := re.search(r"\bmodel='([^']{1,200})'", line):  # vLLM and SGLang print their arguments first.
            label, value = "model", model[1]
        if key := key_of(label):
            first = first if found else number
            found[label], is_timed = value, is_timed or key.role == "ttft"


def _cells(lines: list[str], separator: str) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's cells, with the number of its last line."""
    reader, last = csv.reader(lines, delimiter=separator, skipinitialspace=True), 0
    try:
        for cells in reader:
            if reader.line_num > last + 1:  # A stray quote would also make one row of many lines.
                next(csv.reader(lines[last : reader.line_num], delimiter=separator, skipinitialspace=True, strict=True))
            last = reader.line_num
            yield reader.line_num, [unicodedata.normalize("NFKC", cell).strip() for cell in cells]
    except csv.Error as error:
        raise GpusimError(f"has a row that cannot be split into cells ({error}); check its quotes") from None


def _is_header(cells: list[str]) -> bool:
    record = Record((name, None) for name in cells)
    return record.is_timed and len(record.roles) > 1 and "{" not in cells[0]


def _missing_columns(names: list[str]) -> list[str]:
    return Record((name, None) for name in names).missing_columns()


def _table_records(lines: list[str], skipped: int, separator: str, decimal: str | None) -> Records:
    """Read a table whose first line is its header. Tables that were joined may each have a header of their own."""
    rows, names = list[tuple[int, list[str], list[str]]](), list[str]()
    for number, cells in _cells(lines, separator):
        if not (names and any(cell[:1].isdigit() for cell in cells)) and _is_header(cells):
            if len(names := cells) > MAX_COLUMNS:
                raise GpusimError(f"has over {MAX_COLUMNS:,} columns; export fewer")
        elif any(cell.strip("-:=") for cell in cells) and not cells[0].startswith("# "):
            # Where spaces align the columns, a blank cell would move the later ones.
            if any(cells[len(names) :]) or (separator == " " and sum(map(bool, cells)) < sum(map(bool, names))):
                fix = f"check its blank cells, and put quotes around those that hold {separator!r}"
                raise GpusimError(f"row {skipped + number} has other cells than its header; {fix}")
            rows.append((skipped + number, names, cells))

    numbers = {cell for _, names, cells in rows for name, cell in zip(names, cells, strict=False) if _is_numeric(name)}
    values = _numbers(numbers, separator, decimal)
    for number, names, cells in rows:
        named = zip(names, itertools.chain(cells, itertools.repeat("")), strict=False)
        yield (
            f"row {number}",
            Record((name, values.get(cell, cell) if _is_numeric(name) else cell) for name, cell in named),
        )


def _is_numeric(name: str) -> bool:
    return (key := key_of(name)) is not None and key.role not in LABELS


def _numbers(cells: set[str], separator: str, decimal: str | None) -> dict[str, float]:
    """Return the value of each cell that is a number. One such as 1,024 takes the decimal mark that the others show."""
    readings = {cell: _readings(cell) for cell in cells}
    shown = {mark for each in readings.values() if len(each) == 1 for mark in each}
    unclear = sorted(cell for cell, each in readings.items() if len(set(each.values())) > 1)
    if decimal is None and len(shown) == 1:
        decimal = min(shown)
    elif decimal is None and unclear and (shown or separator == ";" or any("," in cell for cell in unclear)):
        fix = "add workload.decimal=point or workload.decimal=comma"
        raise GpusimError(f"'{unclear[0]}' could have a decimal point or a decimal comma; {fix}")
    return {cell: each.get(decimal or "point", min(each.values())) for cell, each in readings.items() if each}


def _readings(cell: str) -> dict[str, float]:
    """Return the cell's value under each decimal mark that can explain it."""
    digits = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3})|^'", "", cell[:100])
    if len(cell) > 100 or not re.match(r"[-+]?[.,]?\d", digits):
        return {}
    plain = {"point": digits.replace(",", ""), "comma": digits.replace(".", "").replace(",", ".")}
    return {mark: float(plain[mark]) for mark, spelling in _SPELLINGS.items() if spelling.fullmatch(digits)}
