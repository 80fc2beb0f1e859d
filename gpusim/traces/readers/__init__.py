"""The readers parse exported traffic files. They ask for what a file does not say, and never guess it."""

from pathlib import Path

from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers import sacct
from gpusim.traces.readers.columns import choose_columns
from gpusim.traces.readers.events import read_events
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.formats import open_table
from gpusim.traces.readers.intervals import read_intervals
from gpusim.traces.readers.profile import as_bins, describe
from gpusim.traces.trace import Requests, Trace


def read_trace(settings: WorkloadSettings) -> Trace:
    assert settings.path is not None
    path, findings = Path(settings.path).expanduser(), Findings()
    with open_table(path, findings) as table:
        if sacct.is_sacct(table):
            table = sacct.jobs_table(table, settings, findings)
        columns = choose_columns(table, settings, findings)
        read = read_intervals if columns.values else read_events
        rows = read(table, columns, settings, findings)
        bins = as_bins(rows)
        summary = {"path": str(path), **describe(rows, bins, findings)}
    return Trace(bins, rows if isinstance(rows, Requests) else None, summary, settings, findings.origin_s)
