"""`gpusim trace`"""

import json

from gpusim.cli import folders
from gpusim.errors import GpusimError, log
from gpusim.settings.run import RunSettings
from gpusim.workloads.readers import read_trace
from gpusim.workloads.readers.profile import as_bins


def run(settings: RunSettings) -> None:
    if settings.workload.path is None:
        raise GpusimError("there is no file to read; add workload.path=FILE")
    folders.check_is_free(settings)
    reading = read_trace(settings.workload)
    for warning in reading.warnings:
        log.warning(warning)
    text = json.dumps(reading.description, indent=2, allow_nan=False)
    if settings.out is not None:
        from gpusim.report.page import load_page

        out = folders.create(settings, "trace")
        (out / "trace.json").write_text(text + "\n")
        (out / "report.html").write_text(load_page(reading.description, as_bins(reading.trace)), encoding="utf-8")
    print(text)
