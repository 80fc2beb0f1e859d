"""This module chooses the rows that are load: by the source's rules, by `workload.where`, and without polls."""

import dataclasses
import operator
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import polars as pl

from gpusim.common.errors import GpusimError, as_argument
from gpusim.settings.workload import EVERY_ROW, WorkloadSettings
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.names import AGENT, LEVEL, MESSAGE, METHOD, PATH, REQUEST_ID, SIZES, is_named
from gpusim.traces.readers.rows import Rows
from gpusim.traces.readers.sources import KNOWN, SOURCES, Source
from gpusim.traces.readers.table import Table, column, listed, text

_GET, _POST, _WORK = 1, 2, 3  # These are the kinds of HTTP request. Work goes to a known path of model servers.
_COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def choose_rows(table: Table, settings: WorkloadSettings, findings: Findings) -> Table:
    known = (each for each in SOURCES.values() if any(all(map(table.find, names)) for names in each.has))
    if source := SOURCES.get(findings.detected["format"]) or next(known, None):
        table = _as_source(table, source, findings)
    if settings.where == EVERY_ROW:
        return table
    http = _http_fields(table)
    for term in _terms(settings):
        table = table.without(~_matches(table, http, *term).fill_null(False), "workload.where leaves it out", findings)

    # A structured log also has messages about other things, and those have none of a request's fields.
    marks = list(http.values()) or [column(name) for name in table.like(REQUEST_ID)]
    marks += [column(name) for role in SIZES for name in table.like(SIZES[role], role == "duration")]
    if marks and table.like(LEVEL):
        is_other = pl.all_horizontal(each.is_null() for each in marks)
        table = table.without(is_other, "the record is not about a request", findings, warn=True)
    elif not marks and (table.like(LEVEL) or table.find("log")) and (settings.where, settings.values) == (None, None):
        for name in (name for name in table.like(MESSAGE) if name != "value" and table.count_distinct([name]) > 1):
            fix = as_argument("workload.where", f"{name}=*TEXT*")
            raise GpusimError(
                f"is a log of messages; add {fix} to select the requests, or workload.values=events if all are"
            )
    paths = [path for key, sign, value in _terms(settings) if sign == "=" for path in value.split("|")]
    if http and not any(re.search(KNOWN["polls"], each) for path in paths for each in (f"GET {path}", f"{path} /")):
        agents = [text(name).str.contains(KNOWN["probe_agents"]) for name in table.like(AGENT)]
        is_poll = pl.any_horizontal(_request(http).str.contains(KNOWN["polls"]), *agents)
        table = table.without(is_poll, "health checks and polls are not load", findings, warn=True)
    return table


def request_kinds(table: Table, settings: WorkloadSettings) -> pl.Expr | None:
    """Return each HTTP request's kind, unless the user has chosen the methods or paths that are load."""
    http = _http_fields(table)
    chosen = [(key, value) for key, sign, value in _terms(settings) if sign == "="]
    if settings.where == EVERY_ROW or "method" not in http:
        return None
    if any(is_named(key, METHOD) or value.startswith("/") for key, value in chosen):
        return None
    is_work = _request(http).str.contains(KNOWN["work"])
    return pl.when(is_work).then(_WORK).when(http["method"] == "GET").then(_GET).otherwise(_POST)


def drop_reads(rows: Rows, kinds: np.ndarray, findings: Findings) -> None:
    """Drop the GET requests beside a model's work, since they poll or fetch. Beside other POST requests, ask."""
    counts = np.bincount(kinds, minlength=_WORK + 1)
    if counts[_WORK]:
        fix = as_argument("workload.where", "method=*")
        rows.drop(kinds == _GET, findings, f"a GET beside a model's requests is a poll, unless you add {fix}")
    elif counts[_POST] and counts[_GET] > 0.02 * len(kinds):
        raise GpusimError(
            f"{counts[_GET]:,} of {len(kinds):,} requests are GETs, which may be polls; add workload.where=method=POST "
            f"to leave them out, or {as_argument('workload.where', 'method=*')} if they are load"
        )


def _as_source(table: Table, source: Source, findings: Findings) -> Table:
    """Return the table with the source's further columns, and without the rows that its rules drop."""
    findings.detected["source"] = source.name
    for name, rules in source.columns.items():
        if found := list(_compiled(rules, table)):
            table = table.with_columns({name: pl.coalesce(each.cast(pl.String) for each in found)})
    for action in ("skip", "drop", "refuse", "patch"):
        for reason, rules in getattr(source, action).items():
            if found := list(_compiled(rules, table)):
                table = _acted_on(table, action, pl.any_horizontal(found), reason, findings)
    if source.note:
        findings.warn(source.note)
    return dataclasses.replace(table, source=source)


def _acted_on(table: Table, action: str, condition: pl.Expr, reason: str, findings: Findings) -> Table:
    if action in ("skip", "drop"):
        return table.without(condition, reason, findings, warn=action == "drop")

    def report(chunk: pl.DataFrame) -> pl.DataFrame:
        rows = chunk.filter(condition)[ROW].to_numpy()
        if action == "refuse" and len(rows):
            raise GpusimError(f"row {rows[0]} {reason}")
        findings.patch(rows, reason)
        return chunk

    return table.through(report, condition)


def _compiled(rules: list[str | dict[str, Any]], table: Table) -> Iterator[pl.Expr]:
    """Yield an expression for each rule whose columns the table has."""
    reference = re.compile(r"\$(\w[\w.]*)")

    def as_sql(match: re.Match[str]) -> str:
        return 'CAST("{}" AS VARCHAR)'.format(str(table.find(match[1])).replace('"', '""'))

    for rule in rules:
        if isinstance(rule, str):
            if all(map(table.find, reference.findall(rule))):
                yield pl.sql_expr(reference.sub(as_sql, rule))
            continue
        for cells in map(text, filter(None, map(table.find, rule["in"]))):
            if "find" in rule:
                yield cells.str.extract(rule["find"])
            else:
                number = pl.element().str.extract(rule["sum"]).cast(pl.Float64, strict=False)
                numbers = cells.str.extract_all(rule["sum"]).list.eval(number)
                yield pl.when(numbers.list.len() > 0).then(numbers.list.sum())


def _http_fields(table: Table) -> dict[str, pl.Expr]:
    """Return the HTTP `method` and `path`, where columns have both the names and the values of those."""
    fields = {}
    for name in table.like(PATH):
        if table.mostly_matches(name, r'^[A-Z]{3,9} +"?(/|https?://)'):
            fields["method"] = text(name).str.split(" ").list.first()
        elif not table.mostly_matches(name, "^(/|https?://)"):
            continue
        fields["path"] = text(name).str.replace(r'^[A-Z]+ +"?', "").str.replace_all(r"^https?://[^/]*|[? ].*", "")
        break
    for name in table.like(METHOD):
        if table.mostly_matches(name, "(?i)^(GET|POST|PUT|HEAD|OPTIONS|DELETE|PATCH)$"):
            return fields | {"method": text(name).str.to_uppercase()}
    return fields


def _request(http: dict[str, pl.Expr]) -> pl.Expr:
    method, path = (http.get(key, pl.lit(None, pl.String)).fill_null("?") for key in ("method", "path"))
    return method + " " + path


def _terms(settings: WorkloadSettings) -> list[tuple[str, str, str]]:
    """Split `workload.where` into a column, a sign and a value for each term. A bare value has no column."""
    terms = []
    for term in filter(str.strip, (settings.where or "").strip("{}").split(",")):
        parts = re.fullmatch(r"(?s)([^=!<>]*)(!=|[<>]=?|==?)(.*)", term)
        key, sign, value = parts.groups() if parts else ("", "=", term)
        terms.append((key.strip(), sign.replace("==", "="), value.strip(" \"'")))
    return terms


def _matches(table: Table, http: dict[str, pl.Expr], key: str, sign: str, value: str) -> pl.Expr:
    """Return whether a row meets one term. A bare value may stand in any column of text, or any label of a series."""
    has_series = table.source.row_is == "sample"
    if not key:
        cells = [*http.values(), *(text(each.name) for each in table.sample if each.dtype == pl.String)]
    elif key.casefold() in http:
        cells = [http[key.casefold()]]
    elif name := table.find(key) or next((each for each in table.names if each.endswith(f".{key}")), None):
        cells = [text(name)]
    elif has_series:
        cells = [text("series").str.extract(rf'[{{,]{pl.escape_regex(key)}="?([^",}}]*)')]
    else:
        raise GpusimError(f"has no column {key!r} for workload.where; use one of {listed([*http, *table.names])}")
    if sign in _COMPARISONS:
        if not key or not re.fullmatch(r"-?[0-9]+\.?[0-9]*", value):
            raise GpusimError(f"workload.where compares a column with a number, as in status<400; mend '{value}'")
        return _COMPARISONS[sign](cells[0].cast(pl.Float64, strict=False), float(value))
    choices = "|".join(".*".join(map(pl.escape_regex, each.strip().split("*"))) for each in value.split("|"))
    pattern = rf'(?is)(^|=)"?({choices})($|[",{{}}])' if has_series and not key else f"(?is)^({choices})$"
    is_match = pl.any_horizontal(each.fill_null("").str.contains(pattern) for each in cells)
    return is_match if sign == "=" else ~is_match
