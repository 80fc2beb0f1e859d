"""This module reads the Standard Workload Format of the Parallel Workloads Archive: 18 numbers a job, -1 if unknown."""

import re
from collections.abc import Iterator

import polars as pl

from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.lines import Lines
from gpusim.traces.readers.table import Table

FIELDS = (
    *("job", "submit_s", "wait_s", "run_time_s", "processors", "cpu_time_s", "memory", "requested_processors"),
    *("requested_time_s", "requested_memory", "status", "user", "group", "executable", "queue", "partition"),
    *("preceding_job", "think_time_s"),
)
_NUMBER = r"-?[0-9]+(?:\.[0-9]*)?(?:[eE][-+]?[0-9]+)?"
_JOB = rf"^\s*{_NUMBER}(?:\s+{_NUMBER}){{{len(FIELDS) - 1}}}\s*$"


def swf_table(lines: Lines, findings: Findings) -> Table | None:
    line = pl.col("line")
    is_comment, is_job = line.str.contains(r"^\s*;"), line.str.contains(_JOB)
    head = lines.head_lines().filter(~is_comment)
    has_comments = len(head) < len(lines.head)
    if len(head.filter(is_job)) <= len(head) / 2 or not (has_comments or "\t" not in lines.head[0].text):
        return None
    findings.detected["format"] = "swf"
    start = re.search(r"(?m)^\s*;\s*UnixStartTime:\s*(\d{1,10})\b", "\n".join(each.text for each in lines.head))

    def jobs(chunk: pl.DataFrame) -> pl.DataFrame:
        numbers = line.str.extract_all(r"\S+").cast(pl.List(pl.Float64)).list.to_struct(fields=FIELDS)
        known = chunk.select(ROW, numbers).unnest("line").with_columns(pl.col(FIELDS).replace(-1, None))
        return known.with_columns(pl.col("submit_s") + (int(start[1]) if start else 0))

    def chunks(names: list[str]) -> Iterator[pl.DataFrame]:
        for block in lines.blocks():
            yield jobs(findings.skip(block.lines().filter(~is_comment), ~is_job, "the line is not 18 numbers"))

    return Table(jobs(head.filter(is_job)).drop(ROW), chunks)
