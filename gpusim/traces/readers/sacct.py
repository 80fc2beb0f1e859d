"""This module reduces the jobs and job steps that Slurm's `sacct` lists to one row for each GPU job."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.names import SIZES, is_named, words
from gpusim.traces.readers.rows import require_room
from gpusim.traces.readers.table import CHUNK_ROWS, SAMPLE_ROWS, Table, column

_GPU_FIELDS = ("alloctres", "allocgres", "reqtres", "reqgres")
_RUN_FIELDS = ("cluster", "jobid", "jobidraw", "submit", "start")  # Together they name one run of a job.
_FIELDS = (*_RUN_FIELDS, *_GPU_FIELDS, "eligible", "end", "elapsed", "elapsedraw", "state", "jobname")
_NO_TIME = "(?i)^(unknown|none)$"


def are_sacct_fields(names: list[str]) -> bool:
    plain = set(map(_field_key, names))
    has_own_field = bool({"submit", "eligible", "elapsed", "elapsedraw", "alloctres"} & plain)
    has_own_names = "JobID" in names and bool({"Start", "State", "JobName"} & set(names))
    has_id = bool({"jobid", "jobidraw"} & plain)
    return (has_id and (has_own_field or has_own_names)) or {"alloctres", "submit"} <= plain


def is_sacct(table: Table) -> bool:
    texts = [cells for cells in table.sample if cells.dtype == pl.String]
    if not table.has_header and any(cells.str.contains("gres/gpu", literal=True).any() for cells in texts):
        raise GpusimError("is from sacct, and has no header to name its fields; export it without --noheader")
    return are_sacct_fields(table.names)


def jobs_table(table: Table, settings: WorkloadSettings, findings: Findings) -> Table:
    """Return a table of the jobs that ran, with sacct's own fields, the columns that settings name, and `gpus`."""
    findings.detected["format"] = "sacct"
    names = {_field_key(name): name for name in table.names if _field_key(name) in _FIELDS}
    if {"jobid", "jobidraw"} & set(names):
        names.pop("jobname", None)  # The name is needed to find job steps only where there is no id.
    fields = {key: column(name).cast(pl.String) for key, name in names.items()}
    time = next((names[key] for key in ("eligible", "submit", "start") if key in names), None)
    if settings.time_column is None and not {"eligible", "submit"} & set(names):
        if time is None:
            raise GpusimError("has no Submit column; add Submit and Eligible to sacct's --format")
        findings.warn("there is no Submit column, so jobs arrive when they started; add it to sacct's --format")
    has_length = {"elapsed", "elapsedraw"} & set(names) or {"start", "end"} <= set(names)
    if settings.duration_s is None and settings.duration_column is None and not has_length:
        raise GpusimError("has no Elapsed column; add it to sacct's --format, or set workload.duration_s")

    overrides = [(role, getattr(settings, f"{role}_column")) for role in ("time", "end", *SIZES)]
    wanted = [table.named(given, role) for role, given in overrides if given not in (None, "gpus")]
    wanted += [name for name in table.names if is_named(name, SIZES["gpus"], is_time=False)]
    chunks, jobs = [], 0
    for chunk in table.chunks(list(dict.fromkeys([*names.values(), *wanted]))):
        chunks.append(_jobs_that_ran(chunk, fields, findings))
        require_room(jobs := jobs + len(chunks[-1]), 3 * chunk.width)  # Text takes more room than numbers.
    if not jobs:
        why = "".join(f" ({each.named_rows}: {each.reason})" for each in findings.dropped.values())
        raise GpusimError(f"has no job that ran{why}; check sacct's --starttime and --format")
    frame = pl.concat(chunks)
    if {"jobid", "jobidraw"} & set(fields):
        frame = _without_repeats(frame, fields, findings)
    else:
        findings.warn("there is no JobID, so the steps that srun starts count as jobs; add it, or use sacct -X")
    findings.joins.clear()  # The ids have already shown which rows repeat.

    if "end" in fields:
        running = frame.filter(fields["end"].str.contains(_NO_TIME))
        findings.patch(running[ROW].to_numpy(), "had not ended, and counts with its time so far")
    if "eligible" in fields and "submit" in fields:  # A job that is held, or waits for another, needs no GPU yet.
        eligible = pl.when(~fields["eligible"].str.contains(_NO_TIME)).then(column(names["eligible"]))
        frame = frame.with_columns(pl.coalesce(eligible, column(names["submit"])).alias(names["eligible"]))
    frame = _with_gpus(frame, [fields[key] for key in _GPU_FIELDS if key in fields], settings, findings)
    # Every column keeps its index, for overrides.
    order = [column(name) if name in frame.columns else pl.lit(None, pl.String).alias(name) for name in table.names]
    frame = frame.select(ROW, *order, *["gpus"] * ("gpus" in frame.columns and "gpus" not in table.names))

    def slices(names: list[str]) -> Iterator[pl.DataFrame]:
        return frame.select(ROW, *map(column, names)).iter_slices(CHUNK_ROWS)

    sample = frame.drop(ROW).gather_every(max(1, len(frame) // SAMPLE_ROWS))
    return Table(sample, slices, separator=table.separator, is_log=True, time=time)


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


def _jobs_that_ran(chunk: pl.DataFrame, fields: dict[str, pl.Expr], findings: Findings) -> pl.DataFrame:
    job_id = fields.get("jobid", fields.get("jobidraw"))
    is_step = (
        fields.get("jobname", pl.lit("")).is_in(["batch", "extern"])
        if job_id is None
        else job_id.str.contains(r"^[\d_+]+[.,]\w")
    )
    chunk = findings.skip(chunk, is_step, "it is a step of a job", warn=False)
    signs = {"start": _NO_TIME, "state": "(?i)^pending", "elapsed": "^[0:]+$", "elapsedraw": "^0+$"}
    never_ran = [fields[key].str.contains(sign) for key, sign in signs.items() if key in fields]
    chunk = findings.skip(chunk, pl.any_horizontal(never_ran or [pl.lit(False)]), "the job never ran")
    # Without -P, sacct cuts a cell that is too wide, and ends it in a plus.
    for cells in (fields[key] for key in ("eligible", "submit", "elapsed", *_GPU_FIELDS) if key in fields):
        if len(cut := chunk.filter(cells.str.ends_with("+"), ~cells.str.contains(r"gpu=\d+,"))):
            raise GpusimError(f"row {cut[ROW][0]} has a cell that sacct cut short; export it again with sacct -P")
    return chunk


def _without_repeats(frame: pl.DataFrame, fields: dict[str, pl.Expr], findings: Findings) -> pl.DataFrame:
    """Keep one row for a run of a job that several exports list. The row in which it has run longest is the latest."""
    elapsed = fields.get("elapsed", fields.get("elapsedraw", pl.lit(""))).fill_null("")
    has_ended = ~fields["end"].str.contains(_NO_TIME).fill_null(True) if "end" in fields else pl.lit(True)
    ranked = frame.with_columns(__ended=has_ended, __digits=elapsed.str.len_chars(), __elapsed=elapsed)
    ranks = ["__ended", "__digits", "__elapsed"]
    frame = ranked.sort(ranks, descending=True, maintain_order=True).drop(ranks)
    is_repeat = ~pl.struct(fields[key] for key in _RUN_FIELDS if key in fields).is_first_distinct()
    return findings.skip(frame, is_repeat, "another row lists the same run of that job").sort(ROW)


def _with_gpus(
    frame: pl.DataFrame, resources: list[pl.Expr], settings: WorkloadSettings, findings: Findings
) -> pl.DataFrame:
    if resources:
        shares = pl.any_horizontal(
            each.str.contains(r"(?i)(^|,)(gres[/:])?(shard|mps)[^,]*[=:]0*[1-9]") for each in resources
        )
        counts = frame.select(ROW, whole=pl.coalesce(map(_gpus, resources)), shares=shares.fill_null(False))
        shared = counts.filter(pl.col("whole").fill_null(0) == 0, "shares")[ROW]
        findings.patch(shared.to_numpy(), "held shards or MPS shares of a GPU, which count as one whole GPU")
        if counts["whole"].is_not_null().any() or len(shared):
            return frame.with_columns(gpus=counts.select(pl.max_horizontal("whole", "shares")).to_series())
    if settings.gpus_column is None and settings.job_gpus is None:
        findings.warn(
            "no job lists a GPU, so each counts as 1; add AllocTRES to sacct's --format, or set workload.job_gpus"
        )
    return frame


def _field_key(name: str) -> str:
    return "".join(words(name))


def _gpus(resources: pl.Expr) -> pl.Expr:
    """Count the GPUs. `gres/gpu:a100=2` is part of `gres/gpu=2`, so typed entries count only without an untyped one."""
    untyped = resources.str.extract(r"(?i)(?:^|,)\s*(?:gres[/:])?gpu[=:](\d+)(?:,|\(|$)").cast(pl.Int64, strict=False)
    typed = resources.str.extract_all(r"(?i)gpu:[^=:,]+[=:]\d+").list.eval(
        pl.element().str.extract(r"(\d+)$").cast(pl.Int64, strict=False)
    )
    return pl.coalesce(untyped, pl.when(typed.list.len() > 0).then(typed.list.sum()))
