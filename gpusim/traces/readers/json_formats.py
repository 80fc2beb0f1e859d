"""This module reads JSON records: one on each line, in a list, in a list inside a response, or as parallel arrays."""

import itertools
import json
import re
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
from gpusim.traces.readers.names import REQUEST_WORDS, is_named, key_of, time_rank, words
from gpusim.traces.readers.table import MAX_FIELDS, SAMPLE_ROWS, Table, column

MAX_DEPTH, BATCH = 8, 20_000  # Fields that are nested deeper are not columns.
_NEXT_PAGE = r"has (more|next( page)?)|next( (page|token|page token|cursor|link))?|continue"
_LEAD = r'^[^{",;|]*'  # A collector may put a time or a pod's name in front of a record.
Path = tuple[str, ...]  # It holds the keys that lead to a field.


def json_table(lines: Lines, findings: Findings) -> Table:
    first = _object(lines.head[0].text)
    if first is not None and not monitoring.format_of(first) and _inner_records(first, len(lines.head) == 1) is None:
        return _lines_table(lines, findings)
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


def json_log_table(lines: Lines, findings: Findings) -> Table | None:
    """Return the table of a log whose records are JSON, with other lines between them or text in front of them."""
    records = [record for line in lines.head if (record := _object(re.sub(_LEAD, "", line.text)))]
    is_log = len(records) >= len(lines.head) / 5 and any(map(_has_time, records[:20]))
    requests = sum(" HTTP/" in line.text and "{" not in line.text for line in lines.head)
    return _lines_table(lines, findings) if is_log and len(records) > requests else None


def embedded_fields(cells: pl.Series, line: pl.Expr) -> dict[str, pl.Expr]:
    """Return the fields of the records that a column holds as JSON text, if it does so."""
    records = [record for each in cells.drop_nulls() if each.startswith("{") and (record := _object(each))]
    if len(records) < len(cells) / 5 or not records:
        return {}
    paths = {name: path for name, path in _paths(records).items() if re.fullmatch(r"[\w.@ -]+", name)}
    return {name: line.str.json_path_match("$" + "".join(f"['{key}']" for key in path)) for name, path in paths.items()}


def _lines_table(lines: Lines, findings: Findings) -> Table:
    findings.detected["format"], line = "jsonl", pl.col("line")

    def records_in(numbered: pl.DataFrame, findings: Findings) -> pl.DataFrame:
        if numbered["line"].str.starts_with("{").all():
            return numbered
        numbered = numbered.with_columns(line.str.replace(_LEAD, ""))
        return findings.skip(numbered, ~line.str.contains(r'^\{\s*("|\}|$)'), "the line is no JSON record")

    head = [_record_on(Block(*each)) for each in records_in(lines.head_lines(), Findings()).iter_rows()]
    paths = _paths(head)

    def chunks(names: list[str]) -> Iterator[pl.DataFrame]:
        wanted = {name: paths[name] for name in names}
        for block in lines.blocks():
            numbered = records_in(whole := block.lines(), findings)
            try:
                text = block.text if numbered is whole else "\n".join(numbered["line"])
                records = pl.read_ndjson(text.encode(), schema=_schema(list(wanted.values())))
                yield records.select(
                    numbered[ROW], *(_field(path).replace("", None).alias(name) for name, path in wanted.items())
                )
            except (pl.exceptions.PolarsError, TypeError):
                # Python's parser is slow, but it takes NaN, and names the line that it cannot take.
                rows = [_cells(_record_on(Block(*each)), wanted.values()) for each in numbered.iter_rows()]
                yield _frame(rows, names).insert_column(0, numbered[ROW])

    return Table(_sample(head, paths), chunks)


def _records(lines: Lines, findings: Findings) -> Iterator[Record]:
    samples, count, in_list = monitoring.Samples(findings), 0, False
    pages, last_page = 0, {}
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
            else:
                pages, last_page = pages + 1, value
            if count and (value is NEW_LIST or "metric" not in value):
                findings.joins.append(count + 1)
            for record in found:
                count += 1
                yield record
    except (KeyError, TypeError, AttributeError, IndexError, ValueError, RecursionError) as error:
        if isinstance(error, GpusimError):
            raise
        raise GpusimError(
            "is JSON, but not a list of records; export each request's time, or each interval's time and count"
        ) from None
    samples.finish()
    _warn_of_missing_pages(last_page, pages, count, findings)


def _warn_of_missing_pages(last_page: Record, pages: int, records: int, findings: Findings) -> None:
    fields = {key_of(path[-1]): each for path, each in _leaves(last_page)}
    sizes = {key: each for key, each in fields.items() if type(each) is int and each < 2**63}
    all_pages = next((sizes[key] for key in ("totalpages", "pages", "numpages", "pagecount") if key in sizes), 0)
    all_records = next((sizes[key] for key in ("total", "totalcount", "totalitems") if key in sizes), 0)
    fix = "fetch every page, and join them with cat, or add workload.gaps=zero if the file is whole"
    if all_pages > pages:
        findings.ask(f"{all_pages - pages:,} of {all_pages:,} pages are missing; {fix}", "gaps")
    elif any(is_named(path[-1], _NEXT_PAGE) and each for path, each in _leaves(last_page)):
        findings.ask(f"the last response says that there is a further page; {fix}", "gaps")
    elif all_records > records:
        findings.ask(f"the response gives a total of {all_records:,}, but has {records:,} records; {fix}", "gaps")


def _inner_records(value: Record, is_alone: bool) -> Iterable[Record] | None:
    """Return the records in a response, or None if `value` is itself a record, as one of many with a time is."""
    if (jobs := sacct.json_jobs(value)) is not None:
        return jobs
    if not is_alone and _has_time(value):
        return None
    lists = {path: each for path, each in _leaves(value) if isinstance(each, list)}
    timed = {path: each for path, each in lists.items() if _holds_records(each)}
    if len(timed) > 1 and not _has_time(value):
        raise GpusimError(f"has several lists of records ({', '.join(map('.'.join, timed))}); keep one of them")
    if len(timed) == 1:
        (items,) = timed.values()
        return _unnested(items, _labels(value) if _pair_names(items) else {})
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


def _holds_records(items: Any, depth: int = 0) -> bool:
    """Return whether this is a list of records or pairs with a time, or of objects that hold such lists."""
    if not isinstance(items, list) or depth > MAX_DEPTH:
        return False
    head = [each for each in items[:20] if isinstance(each, dict)]
    below = (_holds_records(each, depth + 1) for item in head for _, each in _leaves(item))
    return bool(_pair_names(items)) or any(map(_has_time, head)) or any(below)


def _pair_names(items: Any) -> tuple[str, str] | None:
    """Return the order of `time` and `value`, if this is a list of such pairs."""
    for pair in (
        (each for each in items[:20] if isinstance(each, list) and len(each) == 2) if isinstance(items, list) else ()
    ):
        for names, cell in zip((("time", "value"), ("value", "time")), map(str, pair), strict=True):
            if re.fullmatch(r"[12]\d{9}(\d{3})*(\.\d*)?", cell) or looks_like_date(cell):
                return names
    return None


def _unnested(items: list[Any], labels: dict[str, str]) -> Iterator[Record]:
    """Yield the records in nested lists. Each takes the text of the objects above it, also joined as `labels`."""
    joined = ",".join(f'{key.rpartition(".")[2]}="{each}"' for key, each in labels.items())
    above = labels | {"labels": f"{{{joined}}}"} if labels else {}
    head = [each for each in items[:20] if isinstance(each, dict)]
    if names := _pair_names(items):
        yield from (above | dict(zip(names, pair, strict=True)) for pair in items)
    elif any(map(_has_time, head)) and not any(_pair_names(each) for item in head for each in item.values()):
        if not above and not any(isinstance(each, list) for item in head for _, each in _leaves(item)):
            yield from items
        else:
            yield from (above | each for item in items for each in _by_group(_with_maps(item)))
    else:
        for item in items:
            for inner in (each for _, each in _leaves(item) if _holds_records(each)):
                yield from _unnested(inner, labels | _labels(item))


def _labels(holder: Record) -> dict[str, str]:
    texts = {".".join(path): each for path, each in _leaves(_with_maps(holder)) if isinstance(each, str)}
    return {key: each[:200] for key, each in list(texts.items())[:50] if not looks_like_date(each)}


def _with_maps(value: Any) -> Any:
    """Turn each list of keys and values, as OpenTelemetry writes attributes, into an object."""

    def plain(each: Any) -> Any:
        return next(iter(each.values()), None) if isinstance(each, dict) else each

    if isinstance(value, dict):
        return {key: _with_maps(each) if isinstance(each, dict | list) else each for key, each in value.items()}
    if isinstance(value, list) and value and all(isinstance(each, dict) and "value" in each for each in value):
        return {str(plain(each.get("key", each.get("name")))): plain(each["value"]) for each in value}
    return value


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


def _leaves(record: Record, above: Path = ()) -> Iterator[tuple[Path, Any]]:
    for key, value in record.items():
        if isinstance(value, dict) and len(above) < MAX_DEPTH:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _paths(records: list[Record]) -> dict[str, Path]:
    """Return the keys that lead to each field, by the field's column name, such as `httpRequest.latency`."""
    paths = {_text(".".join(path)): path for each in records if isinstance(each, dict) for path, _ in _leaves(each)}
    if not paths.keys() - {ROW}:
        raise GpusimError("has records with no fields; export it again")
    return {name: path for name, path in itertools.islice(paths.items(), MAX_FIELDS) if name != ROW}


def _sample(records: list[Record], paths: dict[str, Path]) -> pl.DataFrame:
    return _frame([_cells(record, paths.values()) for record in records], list(paths))


def _cells(record: Any, paths: Iterable[Path]) -> list[str | None]:
    cells = []
    for path in paths:
        value = record
        for key in path:
            value = value.get(key) if isinstance(value, dict) else None
        if isinstance(value, list | dict):  # A list of objects stays as text, which a source's rules may search.
            has_objects = isinstance(value, list) and value and isinstance(value[0], dict)
            value = json.dumps(value, sort_keys=True) if has_objects else None
        cells.append(None if value is None or value == "" else _text(str(value)))
    return cells


def _text(text: str) -> str:
    return text if text.isascii() else text.encode(errors="replace").decode()  # JSON allows half of a character.


def _frame(rows: list[list[str | None]], names: list[str]) -> pl.DataFrame:
    return pl.DataFrame(rows, dict.fromkeys(names, pl.String), orient="row")


def _schema(paths: list[Path]) -> dict[str, Any]:
    below = {key: [path[1:] for path in paths if path[0] == key and path[1:]] for key, *_ in paths}
    return {key: pl.Struct(_schema(rest)) if rest else pl.String for key, rest in below.items()}


def _field(path: Path) -> pl.Expr:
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
