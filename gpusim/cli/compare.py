"""`gpusim compare`"""

from gpusim.cli import folders
from gpusim.cli.lineup import Lineup
from gpusim.cli.results import evaluate, publish
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.files import load_checkpoint
from gpusim.settings.run import RunSettings


def run(settings: RunSettings) -> None:
    folders.check_is_free(settings)
    if settings.policies == ():
        raise GpusimError("there is nothing to compare; list some, as in 'policies=[static,optimal]'")
    lineup = Lineup(Problem.of(settings))
    names = settings.policies or lineup.baselines()
    lineup.check(names)
    out = folders.create(settings, "compare")
    summary, scores = evaluate(lineup, names, {})
    publish(out, lineup, summary, scores, {name: load_checkpoint(name)["progress"]["curve"] for name in lineup.runs})
