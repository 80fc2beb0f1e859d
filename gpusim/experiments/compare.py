"""Score rules, the optimum and saved runs on the same arrivals."""

from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.experiments import folders
from gpusim.experiments.lineup import Lineup
from gpusim.experiments.result import Result, write_result
from gpusim.experiments.scoring import claim_folder, score_lineup
from gpusim.report.verdict import with_verdict
from gpusim.settings.run import RunSettings
from gpusim.workloads.workload import OwnWorkload


def compare(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> Result:
    folders.check_is_free(settings)
    if settings.policies == ():
        raise GpusimError("there is nothing to compare; list some, as in 'policies=[static,optimal]'")
    lineup = Lineup(Problem.of(settings, workload))
    names = settings.policies or lineup.baselines()
    lineup.check(names)
    folder = claim_folder(lineup.problem, "compare", always_save)

    summary, contents = score_lineup(lineup, names, {})
    result = Result(with_verdict(summary), contents)
    if folder is not None:
        write_result(result, folder)
    return result
