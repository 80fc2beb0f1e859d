"""This module reads the access logs of web servers and proxies."""

import re
from collections.abc import Iterator

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.lines import Lines
from gpusim.traces.readers.names import time_rank
from gpusim.traces.readers.table import Table, unique_names

_PATHS = (  # A match also shows that the line is a request.
    r'(?:^|[^,;:|\t\s] +|=)"[A-Z]{3,9} (\S+) HTTP/[\d.]+"',
    r'\| +[A-Z]{3,9} +"(/[^"]*)"',  # Gin
    r"^\d{10}\.\d{3} +\d+ \S+ [A-Z_]+/\d{3} \d+ [A-Z]+ (\S+)",  # Squid
)
_ISO = r"\d{4}[-/]\d\d[-/]\d\d(?:T| | - )\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z| ?[-+]\d\d:?\d\d)?"
_TIMES = (  # The server's own time comes before one that a log collector put in front.
    r"\[(\d\d/[A-Za-z]{3}/\d{4}[: ]\d\d:\d\d:\d\d(?:\.\d+)?(?: [-+]\d{4})?)\]",
    rf'^[^"]*?\[({_ISO})\]',
    rf'(?:^[^"]*?|(?:^|\s)(?:time|ts|timestamp)="?)({_ISO})',
    r"(?:^|\[)([12]\d{9}\.\d{3})\b",
)
_LATENCIES = {  # Each pattern maps to the unit of its latency.
    r'Z\] "[^"]*" \d+ \S+ (?:\S+ \S+ "[^"]*" )?\d+ \d+ (\d+) ': "ms",  # Envoy and Istio
    r" -?\d+/-?\d+/-?\d+/-?\d+/\+?(\d+) \d{3} ": "ms",  # HAProxy
    r"^\d{10}\.\d{3} +(\d+) \S+ [A-Z_]+/": "ms",  # Squid
    r"^(?:\w+ )?\S+Z \S+ \S+:\d+ \S+ -?[\d.]+ ([\d.]+) -?[\d.]+ \d{3} ": "s",  # AWS load balancers
    r'\s(?:rt|request_time)="?(\d+\.\d+)': "s",  # nginx
    r'" \d+ (\d+\.\d{3}) \[': "s",  # ingress-nginx
    r'["\d] (\d+\.\d{3})(?: [-\d.]+)*\s*$': "s",  # nginx, with $request_time at the end
    r'" (\d{4,})\s*$': "",  # Apache's %D, whose unit is that of workload.duration_unit
    r"\s(\d[\d.m]*[µmn]?s)(?: \||\s*$)": "",  # Traefik and Gin
}
_PROBE = r"(?i)/(health\w*|ready\w*|live\w*|metrics|ping)/?(\?|$)"


def access_table(lines: Lines, findings: Findings) -> Table | None:
    """Return the table of an access log whose lines quote the HTTP request, or None for any other file."""
    line = pl.col("line")
    fields = {
        "time": pl.coalesce(line.str.extract(pattern) for pattern in _TIMES),
        "path": pl.coalesce(line.str.extract(pattern) for pattern in _PATHS),
        "latency": pl.coalesce(line.str.extract(pattern) + unit for pattern, unit in _LATENCIES.items()),
    }
    is_request = line.str.contains("|".join(_PATHS))
    sample = lines.head_lines().filter(is_request).select(**fields)
    headings = re.split(r"[\t,;|]", lines.head[0].text)
    if sample.is_empty() or any(time_rank(cell) is not None for cell in headings):  # A table may quote log lines.
        return None
    if sample["time"].is_null().all():
        raise GpusimError("is an access log whose lines have no date; log one, or use `kubectl logs --timestamps`")
    findings.detected["format"] = "access log"
    if (probes := sample["path"].str.contains(_PROBE).sum() / len(sample)) >= 0.02:
        findings.warn(f"{probes:.0%} of the first requests are health checks or scrapes, which count; filter them out")

    def chunks(names: list[str]) -> Iterator[pl.DataFrame]:
        for block in lines.blocks():
            requests = findings.skip(block.lines(), ~is_request, "the line is no HTTP request")
            yield requests.select(ROW, **{name: fields[name] for name in names})

    return Table(sample, chunks, is_log=True, time="time")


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

    return Table(lines.head_lines().filter(~is_comment).select(**fields), chunks, is_log=True)
