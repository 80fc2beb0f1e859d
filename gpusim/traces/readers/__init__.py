"""The readers parse exported traffic files. They ask for what a file does not say, and never guess it.

A format only turns bytes into a `Table` of named columns. Every table then takes one path: `selection` chooses the
rows, `columns` names the roles, and `events` or `intervals` settles the units and bins. `sources.yaml` holds what is
known about the programs that write such files.
"""

from pathlib import Path

from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers import sacct
from gpusim.traces.readers.columns import choose_columns
from gpusim.traces.readers.events import read_events
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.formats import open_table
from gpusim.traces.readers.intervals import read_intervals
from gpusim.traces.readers.profile import as_bins, describe
from gpusim.traces.readers.selection import choose_rows
from gpusim.traces.trace import Bins, Trace


def read_trace(settings: WorkloadSettings) -> Trace:
    assert settings.path is not None
    path, findings = Path(settings.path).expanduser(), Findings()
    with open_table(path, findings) as whole:
        table = choose_rows(sacct.checked(whole, settings, findings), settings, findings)
        columns = choose_columns(table, settings, findings)
        requests, tokens = None, dict[str, Bins]()
        if columns.values:
            bins, tokens = read_intervals(table, columns, settings, findings)
        else:
            bins = as_bins(requests := read_events(table, columns, settings, findings))
        summary = {"path": str(path), **describe(requests or bins, bins, tokens, settings, findings)}
    open_questions = (each for each in findings.questions if all(getattr(settings, key) is None for key in each.keys))
    return Trace(bins, requests, summary, settings, findings.origin_s, tokens, tuple(dict.fromkeys(open_questions)))
