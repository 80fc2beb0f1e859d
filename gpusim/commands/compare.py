"""Score rules, the optimum and saved runs on the same arrivals."""

from gpusim.commands.current import with_current_sizes
from gpusim.commands.lineup import Lineup
from gpusim.commands.result import Result, in_run_folder
from gpusim.commands.scoring import score_lineup
from gpusim.common.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.report.verdict import with_verdict
from gpusim.settings.run import RunSettings
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.workloads.workload import OwnWorkload


def compare(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> Result:
    return in_run_folder(
        settings, "compare", always_save, lambda lock: _compare(with_current_sizes(settings), workload, lock)
    )


def _compare(settings: RunSettings, workload: OwnWorkload, lock: RunFolderLock) -> Result:
    if settings.policies == ():
        raise GpusimError("there is nothing to compare; list some, as in 'policies=[static,optimal]'")
    lineup = Lineup(Problem.of(settings, workload))
    names = settings.policies or lineup.baselines()
    lineup.check(names)
    lock.open(python_workload=lineup.problem.has_python_workload)

    summary, contents = score_lineup(lineup, names, {})
    return Result(with_verdict(summary), contents)
