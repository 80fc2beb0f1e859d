"""`gpusim trace`"""

import json

from gpusim.errors import GpusimError, log
from gpusim.settings.run import RunSettings
from gpusim.workloads.readers import read_trace


def run(settings: RunSettings) -> None:
    if settings.workload.path is None:
        raise GpusimError("there is no file to read; add workload.path=FILE")
    reading = read_trace(settings.workload)
    for warning in reading.warnings:
        log.warning(warning)
    print(json.dumps(reading.description, indent=2, allow_nan=False))
