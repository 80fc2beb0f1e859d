"""Read a traffic file, and draw it."""

import json

from gpusim.errors import GpusimError, log
from gpusim.experiments import folders
from gpusim.settings.run import RunSettings
from gpusim.workloads.readers import read_trace
from gpusim.workloads.trace import Trace


def trace(settings: RunSettings) -> Trace:
    if settings.workload.path is None:
        raise GpusimError("there is no file to read; add workload.path=FILE")
    folders.check_is_free(settings)
    read = read_trace(settings.workload)
    for warning in read.warnings:
        log.warning(warning)
    if settings.out is not None:
        from gpusim.report.page import load_page  # slow to import, and most readings draw nothing

        out = folders.create(settings, "trace")
        (out / "trace.json").write_text(as_json(read) + "\n")
        (out / "report.html").write_text(load_page(read.summary, read.bins), encoding="utf-8")
    return read


def as_json(read: Trace) -> str:
    return json.dumps(read.summary, indent=2, allow_nan=False)
