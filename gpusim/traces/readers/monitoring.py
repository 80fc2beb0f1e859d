"""This module turns the JSON of Prometheus, VictoriaMetrics and CloudWatch into a record for each sample."""

from collections.abc import Iterable, Iterator
from typing import Any

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.names import other_measure

_SUCCEEDED = {"Complete", "PartialData"}  # CloudWatch gives any other status to a query that failed.
Record = dict[str, Any]


def format_of(value: Record) -> str | None:
    data = value.get("data", value)
    if "MetricDataResults" in value or "Datapoints" in value:
        return "cloudwatch"
    if isinstance(value.get("metric"), dict) and {"values", "value"} & set(value):
        return "victoriametrics" if "timestamps" in value else "prometheus"
    is_result = isinstance(data, dict) and ("resultType" in data or isinstance(data.get("result"), list))
    is_result = is_result and data.get("resultType") != "streams"  # Loki's lines of a log are no samples.
    is_result = is_result and ("resultType" in data or all("metric" in str(each)[:200] for each in data["result"][:1]))
    return "prometheus" if is_result or {"status", "errorType", "error"} <= set(value) else None


class Samples:
    """This class takes one file's responses in turn, and checks at the end that they were complete."""

    def __init__(self, findings: Findings) -> None:
        self._findings, self._status = findings, dict[str, str]()  # It holds CloudWatch's last status of each query.

    def of(self, value: Record) -> Iterator[Record]:
        if "MetricDataResults" in value:
            return self._metric_data(value)
        return _metric_statistics(value) if "Datapoints" in value else self._prometheus(value)

    def finish(self) -> None:
        said = "".join(f" ({note})" for note in self._findings.notes)
        if failed := sorted(set(self._status.values()) - _SUCCEEDED):
            raise GpusimError(f"CloudWatch answered {', '.join(failed)}{said}; check your access, and run it again")
        if "PartialData" in self._status.values():
            fix = "fetch every page, without --max-items or --no-paginate"
            raise GpusimError(f"is an incomplete CloudWatch result{said}; {fix}")

    def _prometheus(self, value: Record) -> Iterator[Record]:
        if value.get("status") == "error":
            raise GpusimError(f"is a failed Prometheus query ({value.get('error')}); run it again")
        for note in (*(value.get("warnings") or ()), *(value.get("infos") or ())):
            self._findings.warn(f"Prometheus warned: {note}")
        if value.get("isPartial"):
            self._findings.warn("the server marked its answer as partial, so samples may be missing")
        for series in [value] if "metric" in value else value.get("data", value)["result"]:
            if not isinstance(series, dict) or "value" in series:
                raise GpusimError("is an instant query, with one moment only; use /api/v1/query_range")
            labels = dict(series["metric"])
            name = labels.pop("__name__", "")
            title = name + "{" + ",".join(f'{key}="{text}"' for key, text in sorted(labels.items())) + "}"
            yield from _records(
                title, _paired(series, "timestamps", "values") if "timestamps" in series else series["values"]
            )

    def _metric_data(self, value: Record) -> Iterator[Record]:
        self._status["next page"] = "PartialData" if value.get("NextToken") else "Complete"
        for holder in (value, *value["MetricDataResults"]):
            for message in holder.get("Messages") or ():
                self._findings.warn(f"CloudWatch says {message.get('Code')}: {message.get('Value')}")
        for result in value["MetricDataResults"]:
            if self._status.get(result["Id"], "Complete") in _SUCCEEDED:  # A later page does not undo a failure.
                self._status[result["Id"]] = str(result.get("StatusCode", "Complete"))
            title = f'{result.get("Label", "")}{{id="{result["Id"]}"}}'
            yield from _records(title, _paired(result, "Timestamps", "Values"))


def _metric_statistics(value: Record) -> Iterator[Record]:
    for point in value["Datapoints"]:
        if "Sum" not in point:
            raise GpusimError("has no Sum, and other statistics do not count requests; export it with --statistics Sum")
        unit = f" {point['Unit']}" if other_measure(point.get("Unit") or "") else ""
        yield from _records(f"{value.get('Label', '')}{unit}{{}}", [(point["Timestamp"], point["Sum"])])


def _paired(series: Record, times: str, values: str) -> Iterable[tuple[Any, Any]]:
    if len(series[times]) != len(series[values]):
        raise GpusimError(f"has a series with more or fewer {values} than {times}; export it again")
    return zip(series[times], series[values], strict=True)


def _records(title: str, samples: Iterable[tuple[Any, Any]]) -> Iterator[Record]:
    return ({"series": title, "time": time, "value": value} for time, value in samples)
