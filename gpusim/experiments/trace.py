"""Read a traffic file, and draw it."""

import json

from gpusim.errors import GpusimError, log
from gpusim.experiments.claim import Claim
from gpusim.files import write_text
from gpusim.settings.run import RunSettings
from gpusim.workloads.readers import read_trace
from gpusim.workloads.trace import Trace


def trace(settings: RunSettings) -> Trace:
    if settings.workload.path is None:
        raise GpusimError("there is no file to read; add workload.path=FILE")
    with Claim(settings, "trace") as claim:
        read = read_trace(settings.workload)
        for warning in read.warnings:
            log.warning(warning)
        if (out := claim.open()) is not None:
            from gpusim.report.page import load_page  # slow to import, and most readings draw nothing

            write_text(out / "report.html", load_page(read.summary, read.bins))
            write_text(out / "trace.json", as_json(read) + "\n")
    return read


def as_json(read: Trace) -> str:
    return json.dumps(read.summary, indent=2, allow_nan=False)
