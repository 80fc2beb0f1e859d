"""This module splits lines of text into fields: access logs, key=value pairs, W3C logs, and a collector's messages."""

import dataclasses
import re
from collections.abc import Iterator

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.json_formats import embedded_fields
from gpusim.traces.readers.lines import COLOUR, Lines
from gpusim.traces.readers.names import MESSAGE, METHOD, REQUEST_ID, SIZES
from gpusim.traces.readers.sources import KNOWN
from gpusim.traces.readers.table import MAX_FIELDS, Table, column, unique_names

_QUOTED = r'"(?:[^"\\]|\\.)*"'
_KEY = r"[A-Za-z_@][\w.@/-]*"
_IS_REQUEST = "|".join(KNOWN["access_log"]["request"])


def log_table(lines: Lines, findings: Findings) -> Table | None:
    """Return the table of an access log or of key=value lines, or None for any other file."""
    table = Table(lines.head_lines().drop(ROW), lambda names: (block.lines() for block in lines.blocks()))
    return _as_requests(table, "line", pl.col("line"), 0, findings) or _as_pairs(
        table, "line", pl.col("line"), findings
    )


def unwrapped(table: Table, findings: Findings) -> Table:
    """Split the messages into fields, where a collector such as Docker has wrapped each line of a log in a record."""
    if table.like("|".join([REQUEST_ID, METHOD, *SIZES.values()]), is_time=True):
        return table  # The records are requests themselves, and a message may be a prompt.
    for name in (name for name in table.like(MESSAGE) if table.sample[name].dtype == pl.String):
        line = column(name).str.replace_all(COLOUR, "").str.strip_chars()
        if fields := embedded_fields(table.sample[name], line):
            return _split(table, name, line.str.starts_with("{"), fields, "the line is no JSON record", findings)
        if found := _as_requests(table, name, line, 0.05, findings) or _as_pairs(table, name, line, findings):
            return found
    return table


def _split(
    table: Table, name: str, is_record: pl.Expr, fields: dict[str, pl.Expr], reason: str, findings: Findings
) -> Table:
    """Replace a column of lines by their fields, and drop the lines that are no records."""
    table = table.without(~is_record.fill_null(False), reason, findings, warn=True).with_columns(fields)
    return (
        table
        if name in fields
        else dataclasses.replace(
            table, sample=table.sample.select(column(each) for each in table.names if each != name)
        )
    )


def _as_requests(table: Table, name: str, line: pl.Expr, least_share: float, findings: Findings) -> Table | None:
    sample = table.sample.select(line).to_series()
    if len(requests := sample.filter(sample.str.contains(_IS_REQUEST))) <= least_share * len(sample):
        return None
    units, fields = KNOWN["latencies"], {}
    for field, patterns in (KNOWN["access_log"] | {"latency": list(units)}).items():
        # Extracting is slow, so only the patterns that the first lines show are tried.
        if seen := [each for each in patterns if requests.str.contains(each).any()]:
            fields[field] = pl.coalesce(line.str.extract(each) + units.get(each, "") for each in seen)
    if "time" not in fields and len(table.names) == 1:
        raise GpusimError("is an access log whose lines have no date; log one, or use `kubectl logs --timestamps`")
    findings.detected["format"] = "access log"
    return _split(table, name, line.str.contains(_IS_REQUEST), fields, "the line is no HTTP request", findings)


def _as_pairs(table: Table, name: str, line: pl.Expr, findings: Findings) -> Table | None:
    sample = table.sample.select(line).to_series()
    for prefix, usual_keys in KNOWN["pair_prefixes"].items():
        start = rf"^{prefix}{_KEY}="
        records = sample.filter(sample.str.contains(start)).str.replace(f"^{prefix}", "")
        keys = [key for each in records for key in re.findall(rf"(?:^|\s)({_KEY})=(?:{_QUOTED})?", each)]
        if len(records) < len(sample) / 5 or len(set(keys)) < 2:
            continue
        parts = line.str.extract_groups(start)
        fields = {key: parts.struct.field(key) for key in re.findall(r"\(\?<(\w+)>", prefix)}
        for key in list(dict.fromkeys([*keys, *usual_keys]))[:MAX_FIELDS]:
            # A key inside another key's quoted value is only text.
            pair = rf'^(?:(?:[^"]|{_QUOTED})*?[\s;])??{pl.escape_regex(key)}=({_QUOTED}|\S*)'
            fields[key] = line.str.extract(pair).str.strip_chars('"').replace("", None)
        fields.pop(ROW, None)
        findings.detected["format"] = "key=value"
        return _split(table, name, line.str.contains(start), fields, "the line has no key=value pairs", findings)
    return None


def w3c_table(lines: Lines, findings: Findings) -> Table | None:
    """Return the table of a W3C extended log, as IIS and CloudFront write it, or None for any other file."""
    header = next((line.text.split() for line in lines.head[:8] if line.text.startswith("#Fields:")), [])
    if len(header) < 2:
        return None
    findings.detected["format"], names = "w3c log", unique_names(header[1:])
    line = pl.col("line").str.strip_chars()
    is_comment = line.str.starts_with("#")
    cells = pl.when(line.str.contains("\t")).then(line.str.split("\t")).otherwise(line.str.split(" "))
    fields = {name: cells.list.get(index, null_on_oob=True).replace("-", None) for index, name in enumerate(names)}

    def chunks(wanted: list[str]) -> Iterator[pl.DataFrame]:
        for chunk in (block.lines() for block in lines.blocks()):
            for row, text in chunk.filter(line.str.starts_with("#Fields:")).iter_rows():
                if text.split() != header:
                    raise GpusimError(f"row {row} names other fields; split the log there")
            yield chunk.filter(~is_comment).select(ROW, *(fields[name].alias(name) for name in wanted))

    return Table(lines.head_lines().filter(~is_comment).select(**fields), chunks)
