"""`gpusim train`"""

import sys
from pathlib import Path

from gpusim.cli import folders
from gpusim.cli.lineup import Lineup
from gpusim.cli.results import evaluate, publish
from gpusim.evaluation.problem import Problem
from gpusim.files import load_checkpoint
from gpusim.ranks import joined
from gpusim.settings.run import RunSettings
from gpusim.training.loop import Training


def run(settings: RunSettings) -> None:
    folders.check_is_free(settings)  # before joining: rank 0 cannot go on to make the folder until all have looked
    saved = load_checkpoint(settings.resume) if settings.resume and _has_results(settings.resume) else None
    with joined(settings.device) as ranks:
        problem = Problem.of(settings, quiet=ranks.rank > 0)
        if ranks.rank > 0:
            Training(problem, None, saved, ranks).run(None)
            return
        lineup = Lineup(problem)
        others = lineup.baselines() if settings.policies is None else settings.policies
        lineup.check(others)
        training = Training(problem, lineup.optimum, saved, ranks)
        out = folders.create(settings, settings.agent.name)
        is_finished = training.run(out)

    if is_finished:
        agent, progress = settings.agent.name, training.progress
        summary, scores = evaluate(lineup, others, {agent: training.learner.policy})
        publish(out, lineup, summary | {"agent": agent, "steps": progress.steps}, scores, {agent: progress.curve})
    else:
        print(f"Stopped and saved. Continue with: gpusim train resume={out}", file=sys.stderr)


def _has_results(run: str) -> bool:
    """A run killed before its first checkpoint has only its settings, and starts again from those."""
    return any(path.suffix in (".pt", ".json") for path in Path(run).expanduser().iterdir())
