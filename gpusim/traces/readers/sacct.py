"""This module recognises the output of Slurm's `sacct`, and checks that it has the fields that are needed."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.names import key_of
from gpusim.traces.readers.table import Table, text

_JOB_FIELDS = ("User", "UID", "Group", "GID", "Partition", "QOS", "Timelimit", "TimelimitRaw", "Priority", "ReqTRES")


def are_sacct_fields(names: list[str]) -> bool:
    plain = set(map(key_of, names))
    has_own_field = bool({"submit", "eligible", "elapsed", "elapsedraw", "alloctres"} & plain)
    has_own_names = "JobID" in names and bool({"Start", "State", "JobName"} & set(names))
    has_id = bool({"jobid", "jobidraw"} & plain)
    return (has_id and (has_own_field or has_own_names)) or ("alloctres" in plain and bool({"submit", "start"} & plain))


def checked(table: Table, settings: WorkloadSettings, findings: Findings) -> Table:
    """Return the table as it is, unless it is from sacct and has no ids. It then gains the column `is_step`."""
    texts = [cells for cells in table.sample if cells.dtype == pl.String]
    if not table.has_header and any(cells.str.contains("gres/gpu", literal=True).any() for cells in texts):
        raise GpusimError("is from sacct, and has no header to name its fields; export it without --noheader")
    if not are_sacct_fields(table.names):
        return table
    findings.detected["format"], has = "sacct", set(map(key_of, table.names))
    if settings.time_column is None and not {"eligible", "submit"} & has:
        if "start" not in has:
            raise GpusimError("has no Submit column; add Submit and Eligible to sacct's --format")
        fix = "add it to sacct's --format, or add workload.time_column=Start"
        findings.ask(f"there is no Submit column, so jobs arrive when they started; {fix}", "time_column")
    has_length = {"elapsed", "elapsedraw"} & has or {"start", "end"} <= has
    if settings.duration_s is None and settings.duration_column is None and not has_length:
        raise GpusimError("has no Elapsed column; add it to sacct's --format, or set workload.duration_s")
    return table if {"jobid", "jobidraw"} & has else table.with_columns({"is_step": _is_step(table, findings)})


def _is_step(table: Table, findings: Findings) -> pl.Expr:
    """Tell steps without their ids. sacct leaves a job's own fields blank on a step, and bills only the job."""
    signs = [text(name).is_null() for name in map(table.find, _JOB_FIELDS) if name]
    signs += [~text(name).str.contains("billing=") for name in [table.find("AllocTRES")] if name]
    if signs := [each for each in signs if not table.sample.select(each.all()).item()]:
        return pl.all_horizontal(signs)
    name, length = table.find("JobName"), table.find("Elapsed") or table.find("ElapsedRaw") or table.find("End")
    is_step = text(name).is_in(["batch", "extern"]) if name else pl.lit(False)
    if name:  # A job's row stands just above its batch step, so any other row may be a step of srun.
        is_unclear = is_step.any() & (~is_step & ~is_step.shift(-1)).any()
    else:  # A batch step lasts as long as its job.
        is_unclear = (text(length) == text(length).shift()).mean() > 0.25 if length else is_step
    if table.sample.select(is_unclear).item():
        raise GpusimError("has no JobID to tell jobs from their steps; add it to sacct's --format, or use sacct -X")
    fix = "add it, or add workload.id_column=none if the file is from sacct -X"
    findings.ask(f"there is no JobID, so the steps that srun starts count as jobs; {fix}", "id_column")
    return is_step


def json_jobs(document: dict[str, Any]) -> Iterator[dict[str, Any]] | None:
    """Return the jobs of `sacct --json` under the field names of sacct's text, or None for any other document."""
    jobs = document.get("jobs")
    if not (isinstance(jobs, list) and jobs and isinstance(jobs[0], dict) and {"time", "tres"} <= set(jobs[0])):
        return None

    def record(job: dict[str, Any]) -> dict[str, Any]:
        times = {"Submit": "submission", "Eligible": "eligible", "Start": "start", "End": "end"}
        held = [f"gres/{each['name']}={each['count']}" for each in job["tres"]["allocated"] if each["type"] == "gres"]
        return {name: job["time"].get(key) or "Unknown" for name, key in times.items()} | {
            "Cluster": job.get("cluster"),
            "JobID": job["job_id"],
            "ElapsedRaw": job["time"]["elapsed"],
            "AllocTRES": ",".join(held),
        }

    return map(record, jobs)
