"""Read a traffic file, and draw it."""

import json

from gpusim.common.errors import GpusimError, log
from gpusim.common.files import write_text
from gpusim.settings.run import RunSettings
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.traces.readers import read_trace
from gpusim.traces.trace import Trace


def trace(settings: RunSettings) -> Trace:
    if settings.workload.path is None:
        raise GpusimError("there is no file to read; add workload.path=FILE")
    with RunFolderLock(settings, "trace") as lock:
        read = read_trace(settings.workload)
        for warning in read.warnings:
            log.warning(warning)
        if (out := lock.open()) is not None:
            from gpusim.report.page import load_page  # Plotly is slow to import, and is seldom needed here.

            write_text(out / "report.html", load_page(read.summary, read.bins))
            write_text(out / "trace.json", as_json(read) + "\n")
    return read


def as_json(read: Trace) -> str:
    return json.dumps(read.summary, indent=2, allow_nan=False)
