"""Slurm's `sacct`: from jobs and their steps to one row per GPU job."""

import polars as pl

from gpusim.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.readers.findings import ROW, Findings
from gpusim.workloads.readers.table import Table, column, words

_GPU_FIELDS = ("alloctres", "allocgres", "reqtres", "reqgres")


def is_sacct(table: Table) -> bool:
    names = {_plain(name) for name in table.names}
    return bool({"jobid", "jobidraw"} & names) and bool({"submit", "elapsed", "elapsedraw", "alloctres"} & names)


def jobs_table(table: Table, settings: WorkloadSettings, findings: Findings) -> Table:
    """The original columns stay, for overrides to name. Their `gpus` is added."""
    findings.detected["format"] = "sacct"
    names = {_plain(name): name for name in table.names}

    def field(*choices: str) -> pl.Expr | None:
        return next((column(names[choice]).cast(pl.String) for choice in choices if choice in names), None)

    job_id, start = field("jobid", "jobidraw"), field("start")
    assert job_id is not None
    if settings.time_column is None and "submit" not in names:
        raise GpusimError("has no Submit column; add it to sacct's --format, or set workload.time_column=Start")
    if settings.duration_s is None and settings.duration_column is None and field("elapsed", "elapsedraw") is None:
        raise GpusimError("has no Elapsed column; add it to sacct's --format, or set workload.duration_s")

    frame = table.load(table.names).filter(~pl.all_horizontal(pl.exclude(ROW).is_null()))
    findings.rows_read = len(frame)
    frame = findings.drop(frame, job_id.str.contains(r"\d[.,]\w"), "it is a step of a job", warn=False)
    never_ran = [
        *([] if start is None else [start.str.contains("(?i)^(unknown|none)$")]),
        *([] if (state := field("state")) is None else [state.str.contains("(?i)^pending")]),
        *([] if (elapsed := field("elapsed", "elapsedraw")) is None else [elapsed.str.contains("^[0:]+$")]),
    ]
    frame = findings.drop(frame, pl.any_horizontal(never_ran or [pl.col(ROW) < 0]), "the job never ran")
    if (end := field("end")) is not None:
        running = frame.filter(end.str.contains("(?i)^(unknown|none)$"))
        findings.patch(running[ROW], "had not ended, and counts with its time so far")

    counts = [_gpus(column(names[name]).cast(pl.String)) for name in _GPU_FIELDS if name in names]
    gpus = frame.select(pl.coalesce(counts)).to_series() if counts else pl.Series(dtype=pl.Int64)
    if gpus.is_not_null().any():
        frame = frame.with_columns(gpus=gpus.fill_null(0))
    elif settings.gpus_column is None and settings.job_gpus is None:
        findings.warnings.append(
            "no job lists a GPU, so each counts as 1; add AllocTRES to sacct's --format, or set workload.job_gpus"
        )
    if frame.is_empty():
        raise GpusimError("has no job that ran; check sacct's --starttime")
    return Table.of(frame, table.separator)


def _plain(name: str) -> str:
    return "".join(words(name))


def _gpus(resources: pl.Expr) -> pl.Expr:
    """`gres/gpu:a100=2` is part of `gres/gpu=2`, so typed entries count only where the untyped one is absent."""
    untyped = resources.str.extract(r"(?i)(?:^|,)\s*(?:gres[/:])?gpu[=:](\d+)(?:,|\(|$)").cast(pl.Int64)
    typed = resources.str.extract_all(r"(?i)gpu:[^=:,]+[=:]\d+").list.eval(
        pl.element().str.extract(r"(\d+)$").cast(pl.Int64)
    )
    return pl.coalesce(untyped, pl.when(typed.list.len() > 0).then(typed.list.sum()))
