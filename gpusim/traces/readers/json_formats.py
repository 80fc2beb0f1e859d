"""This module reads JSON records: one on each line, in a list, in a list inside a response, or as parallel arrays."""

import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers import monitoring, sacct
from gpusim.traces.readers.dates import looks_like_date
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.json_values import NEW_LIST, json_values
from gpusim.traces.readers.lines import Block, Lines
from gpusim.traces.readers.monitoring import Record
from gpusim.traces.readers.names import REQUEST_WORDS, is_named, time_rank, words
from gpusim.traces.readers.table import SAMPLE_ROWS, Table, column

MAX_DEPTH, MAX_FIELDS, BATCH = 8, 1000, 20_000
_NEXT_PAGE = r"has more|next( (page|token|page token|cursor))?"


def json_table(lines: Lines, findings: Findings) -> Table:
    first = _object(lines.head[0].text)
    if first is not None and not monitoring.format_of(first) and _inner_records(first, len(lines.head) == 1) is None:
        findings.detected["format"] = "jsonl"
        return _lines_table(lines)
    findings.detected["format"] = "json"
    records = _records(lines, findings)
    if not (head := list(itertools.islice(records, SAMPLE_ROWS))):
        said = "".join(f" ({note})" for note in findings.notes)
        kept = ", which must start within 15 days for a period of 60 s" * (findings.detected["format"] == "cloudwatch")
        raise GpusimError(f"holds no records{said}; check the query and its time range{kept}")
    paths = _paths(head)

    def chunks(names: list[str]) -> Iterator[pl.DataFrame]:
        wanted = [paths[name] for name in names]
        cells = (_cells(record, wanted) for record in itertools.chain(head, records))
        for start in itertools.count(1, BATCH):
            if not (batch := list(itertools.islice(cells, BATCH))):
                return
            yield _frame(batch, names).with_row_index(ROW, start)

    return Table(_sample(head, paths), chunks)


def _lines_table(lines: Lines) -> Table:
    head = [_record_on(line) for line in lines.head]
    paths = _paths(head)

    def chunks(names: list[str]) -> Iterator[pl.DataFrame]:
        wanted = {name: paths[name] for name in names}
        for block in lines.blocks():
            numbered = block.lines()
            try:
                records = pl.read_ndjson(block.text.encode(), schema=_schema(list(wanted.values())))
                yield records.select(
                    numbered[ROW], *(_field(path).replace("", None).alias(name) for name, path in wanted.items())
                )
            except (pl.exceptions.PolarsError, TypeError):
                # Python's parser is slow, but it takes NaN, and names the line that it cannot take.
                rows = [_cells(_record_on(Block(*line)), wanted.values()) for line in numbered.iter_rows()]
                yield _frame(rows, names).insert_column(0, numbered[ROW])

    return Table(_sample(head, paths), chunks)


def _records(lines: Lines, findings: Findings) -> Iterator[Record]:
    samples, count, in_list = monitoring.Samples(findings), 0, False
    try:
        for value in json_values(lines):
            if value is NEW_LIST:
                found: Iterable[Record] = ()
                in_list = True
            elif name := monitoring.format_of(value):
                findings.detected["format"], found = name, samples.of(value)
            elif (found := _inner_records(value, is_alone=not count and not in_list)) is None:  # type: ignore[assignment]
                count += 1
                yield value
                continue
            elif any(is_named(key, _NEXT_PAGE) and each for key, each in value.items()):
                findings.warn("a response says that there is a further page; check that the file has them all")
            if count and (value is NEW_LIST or "metric" not in value):
                findings.joins.append(count + 1)
            for record in found:
                count += 1
                yield record
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        if isinstance(error, GpusimError):
            raise
        raise GpusimError(
            "is JSON, but not a list of records, a Prometheus result or a CloudWatch result; "
            "see docs/reference/traces.md"
        ) from None
    samples.finish()


def _inner_records(value: Record, is_alone: bool) -> Iterable[Record] | None:
    """Return the records in a response, or None if `value` is itself a record, as one of many with a time is."""
    if (jobs := sacct.json_jobs(value)) is not None:
        return jobs
    if not is_alone and _has_time(value):
        return None
    lists = {path: each for path, each in _leaves(value) if isinstance(each, list)}
    timed = {path: each for path, each in lists.items() if each and isinstance(each[0], dict) and _has_time(each[0])}
    if len(timed) > 1 and not _has_time(value):
        raise GpusimError(f"has several lists of records ({', '.join(map('.'.join, timed))}); keep one of them")
    if len(timed) == 1:
        return (each for record in next(iter(timed.values())) for each in _by_group(record))
    arrays = {".".join(path): each for path, each in lists.items() if each and not isinstance(each[0], dict | list)}
    if times := [each for name, each in arrays.items() if time_rank(name.removesuffix("s")) is not None]:
        arrays = {name.removesuffix("s") if each is times[0] else name: each for name, each in arrays.items()}
        if any(len(each) != len(times[0]) and not isinstance(each[0], str) for each in arrays.values()):
            raise GpusimError("has arrays of times and values that differ in length; export it again")
        arrays = {name: each for name, each in arrays.items() if len(each) == len(times[0])}
        own = {key: each for key, each in value.items() if isinstance(each, str)}
        return (own | dict(zip(arrays, cells, strict=True)) for cells in zip(*arrays.values(), strict=True))
    if is_alone and any(lists.values()) and not _has_time(value):
        raise GpusimError(
            "is JSON of a shape that is not known; make it a list of records with a time each, as with jq"
        )
    return [] if lists and not any(lists.values()) and not _has_time(value) else None  # The page is empty.


def _by_group(bucket: Any) -> Iterator[Record]:
    """Yield a record for each group in the bucket, since a usage API may count each model or project apart."""
    for key, groups in bucket.items() if isinstance(bucket, dict) else ():
        first = groups[0] if isinstance(groups, list) and groups and isinstance(groups[0], dict) else {}
        if any(REQUEST_WORDS & set(words(name)) and isinstance(value, int | float) for name, value in first.items()):
            yield from ({**bucket, key: None, **group} for group in groups)
            return
    yield bucket


def _has_time(record: Record) -> bool:
    return any(
        time_rank(path[-1]) is not None
        or "timestamp" in path[-1].casefold()
        or (isinstance(each, str) and looks_like_date(each))
        for path, each in _leaves(record)
        if not isinstance(each, list)
    )


def _leaves(record: Record, above: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and len(above) < MAX_DEPTH:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _paths(records: list[Record]) -> dict[str, tuple[str, ...]]:
    """Return the keys that lead to each field, by the field's column name, such as `httpRequest.latency`."""
    paths = {_text(".".join(path)): path for each in records if isinstance(each, dict) for path, _ in _leaves(each)}
    if not paths.keys() - {ROW}:
        raise GpusimError("has records with no fields; export it again")
    return {name: path for name, path in itertools.islice(paths.items(), MAX_FIELDS) if name != ROW}


def _sample(records: list[Record], paths: dict[str, tuple[str, ...]]) -> pl.DataFrame:
    return _frame([_cells(record, paths.values()) for record in records], list(paths))


def _cells(record: Any, paths: Iterable[tuple[str, ...]]) -> list[str | None]:
    cells = []
    for path in paths:
        value = record
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        cells.append(None if value is None or value == "" or isinstance(value, list | dict) else _text(str(value)))
    return cells


def _text(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()  # JSON allows half of a character.


def _frame(rows: list[list[str | None]], names: list[str]) -> pl.DataFrame:
    return pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")


def _schema(paths: list[tuple[str, ...]]) -> dict[str, Any]:
    below = {key: [path[1:] for path in paths if path[0] == key and path[1:]] for key, *_ in paths}
    return {key: pl.Struct(_schema(rest)) if rest else pl.String for key, rest in below.items()}


def _field(path: tuple[str, ...]) -> pl.Expr:
    return _field(path[:-1]).struct.field(path[-1]) if path[1:] else column(path[0])


def _object(text: str) -> Record | None:
    try:
        return value if isinstance(value := json.loads(text), dict) else None
    except (ValueError, RecursionError):
        return None


def _record_on(line: Block) -> Record:
    if (record := _object(line.text)) is None:
        raise GpusimError(f"row {line.row} is not a whole JSON object; remove or complete it")
    return record
