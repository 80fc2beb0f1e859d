"""JSON Lines, a JSON list of records, Prometheus `query_range` and CloudWatch `get-metric-data`."""

import io
import itertools
import json
from collections.abc import Iterator
from typing import Any

import polars as pl

from gpusim.errors import GpusimError
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.table import SAMPLE_ROWS, Table, column


def json_table(text: bytes, findings: Findings) -> Table:
    first_line = next(line for line in io.BytesIO(text) if line.strip())
    try:
        first = json.loads(first_line)
    except (ValueError, RecursionError):
        first = None
    if isinstance(first, dict) and not _is_response(first):
        findings.detected["format"] = "jsonl"
        return _lines_table(text)
    try:
        document = json.loads(text)
    except json.JSONDecodeError as error:
        raise GpusimError(f"is not valid JSON at line {error.lineno} ({error.msg}); export it again") from None
    except RecursionError:
        raise GpusimError("is nested too deeply to be a trace; export it again") from None
    try:
        return Table.of(_document_frame(document, findings))
    except (KeyError, TypeError, AttributeError, IndexError, ValueError) as error:
        if isinstance(error, GpusimError):
            raise
        raise GpusimError(
            "is JSON, but not a list of records, a Prometheus result or a CloudWatch result; see docs/traces.md"
        ) from None


def _is_response(record: dict[str, Any]) -> bool:
    """Whether a one-line object is a monitoring system's answer, and not a logged request."""
    data = record.get("data", record)
    is_prometheus = (isinstance(data, dict) and "resultType" in data) or {"status", "errorType", "error"} <= set(record)
    return is_prometheus or "MetricDataResults" in record


def _lines_table(text: bytes) -> Table:
    sample = _records_frame(list(itertools.islice(_parsed_lines(text), SAMPLE_ROWS)))

    def load(names: list[str]) -> pl.DataFrame:
        try:
            frame = pl.scan_ndjson(io.BytesIO(text), schema=dict.fromkeys(names, pl.String))
            return frame.select(map(column, names)).with_row_index(ROW, 1).collect(engine="streaming")
        except pl.exceptions.PolarsError:
            # Python's parser is slow, but it takes NaN, and names the line that it cannot take.
            records = ({name: record.get(name) for name in names} for record in _parsed_lines(text))
            return _records_frame(list(records)).with_row_index(ROW, 1)

    return Table(sample, load)


def _parsed_lines(text: bytes) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(io.BytesIO(text), 1):
        if line.strip():
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                record = None
            if not isinstance(record, dict):
                raise GpusimError(f"row {number} is not a whole JSON object; remove or complete it")
            yield record


def _records_frame(records: list[dict[str, Any]]) -> pl.DataFrame:
    names = dict.fromkeys(name for record in records for name in record)
    return pl.DataFrame(
        {name: [_cell(record.get(name)) for record in records] for name in names}, dict.fromkeys(names, pl.String)
    )


def _cell(value: Any) -> str | None:
    return None if value is None or isinstance(value, list | dict) else str(value)


def _document_frame(document: Any, findings: Findings) -> pl.DataFrame:
    if isinstance(document, dict) and "MetricDataResults" in document:
        findings.detected["format"] = "cloudwatch"
        return _series_frame(_cloudwatch(document))
    if isinstance(document, dict) or (document and "metric" in document[0] and isinstance(document[0]["metric"], dict)):
        findings.detected["format"] = "prometheus"
        return _series_frame(_prometheus(document, findings))
    findings.detected["format"] = "json"
    if not document:
        raise GpusimError("holds no records; check the query and its time range")
    return _records_frame(document)


def _prometheus(document: Any, findings: Findings) -> list[tuple[str, Any, Any]]:
    if isinstance(document, dict):
        if document.get("status") == "error":
            raise GpusimError(f"is a failed Prometheus query ({document.get('error')}); run it again")
        findings.warnings += [f"Prometheus warned: {warning}" for warning in document.get("warnings", ())]
        document = document.get("data", document)["result"]
    if any(not isinstance(series, dict) or "value" in series for series in document):
        raise GpusimError("is an instant query, with one moment only; use /api/v1/query_range")
    samples = []
    for series in document:
        labels = dict(series["metric"])
        name = labels.pop("__name__", "")
        label = name + "{" + ",".join(f'{key}="{value}"' for key, value in sorted(labels.items())) + "}"
        samples += [(label, time, value) for time, value in series["values"]]
    return samples


def _cloudwatch(document: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    results = document["MetricDataResults"]
    last_status = {
        result["Id"]: result.get("StatusCode", "Complete") for result in results
    }  # of pages joined by the CLI
    if document.get("NextToken") or set(last_status.values()) != {"Complete"}:
        raise GpusimError("is an incomplete CloudWatch result; fetch every page, without --max-items or --no-paginate")
    return [
        (f'{result.get("Label", "")}{{id="{result["Id"]}"}}', time, value)
        for result in results
        for time, value in zip(result["Timestamps"], result["Values"], strict=True)
    ]


def _series_frame(samples: list[tuple[str, Any, Any]]) -> pl.DataFrame:
    if not samples:
        raise GpusimError("holds no samples; check the query and its time range")
    rows = [(label, _cell(time), _cell(value)) for label, time, value in samples]
    return pl.DataFrame(rows, dict.fromkeys(("series", "time", "value"), pl.String), orient="row")
