"""Read the traffic files that people export. What a file does not say is asked for, never guessed."""

from dataclasses import dataclass
from pathlib import Path

import polars as pl

from gpusim.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings
from gpusim.workloads.readers import sacct
from gpusim.workloads.readers.columns import choose_columns
from gpusim.workloads.readers.events import read_events
from gpusim.workloads.readers.findings import Findings
from gpusim.workloads.readers.formats import open_table
from gpusim.workloads.readers.intervals import read_intervals
from gpusim.workloads.readers.profile import describe
from gpusim.workloads.trace import Trace


@dataclass(frozen=True)
class Reading:
    trace: Trace
    description: dict[str, object]  # what `gpusim trace` prints
    warnings: tuple[str, ...]


def read_trace(settings: WorkloadSettings) -> Reading:
    assert settings.path is not None
    path, findings = Path(settings.path).expanduser(), Findings()
    try:
        table = open_table(path, findings)
        if sacct.is_sacct(table):
            table = sacct.jobs_table(table, settings, findings)
        columns = choose_columns(table, settings, findings)
        read = read_intervals if columns.values else read_events
        trace = read(table, columns, settings, findings)
    except GpusimError as error:
        raise GpusimError(f"{path}: {error}") from None
    except pl.exceptions.PolarsError as error:
        raise GpusimError(f"{path}: cannot be parsed ({str(error).splitlines()[0][:160]}); export it again") from None
    description = describe(trace, findings)
    return Reading(trace, {"path": str(path), **description}, tuple(findings.warnings))
