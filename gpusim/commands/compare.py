"""Score rules, the optimum and saved runs on the same arrivals."""

from gpusim.commands.inputs import read_inputs
from gpusim.commands.policies import baselines
from gpusim.commands.result import Result, in_run_folder
from gpusim.commands.services import plan_scoring
from gpusim.common.errors import GpusimError
from gpusim.report.verdict import with_verdict
from gpusim.settings.run import RunSettings
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.workloads.workload import OwnWorkload


def compare(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> Result:
    return in_run_folder(settings, "compare", always_save, lambda lock: _compare(settings, workload, lock))


def _compare(settings: RunSettings, workload: OwnWorkload, lock: RunFolderLock) -> Result:
    if settings.policies == ():
        raise GpusimError("there is nothing to compare; list some, as in 'policies=[static,optimal]'")
    inputs = read_inputs(settings, workload)
    scoring = plan_scoring(inputs, settings.policies or baselines(inputs))
    lock.open(python_workload=inputs.problem.has_python_workload, filled=inputs.settings)
    summary, contents = scoring({})
    return Result(with_verdict(summary), contents)
