"""`gpusim compare`"""

from gpusim.cli import folders
from gpusim.cli.lineup import Lineup
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.settings.run import RunSettings


def run(settings: RunSettings) -> None:
    folders.check_is_free(settings)
    if settings.policies == ():
        raise GpusimError("there is nothing to compare; list some, as in 'policies=[static,optimal]'")
    lineup = Lineup(Problem.of(settings))
    names = settings.policies or lineup.baselines()
    lineup.check(names)
    _ = lineup.problem.scored  # an empty test part should fail before a folder is made
    lineup.report(folders.create(settings, "compare"), names, {})
