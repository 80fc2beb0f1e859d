"""`gpusim train`"""

import sys
from pathlib import Path

from gpusim.cli import folders
from gpusim.cli.lineup import Lineup
from gpusim.evaluation.problem import Problem
from gpusim.files import CHECKPOINT, load_checkpoint
from gpusim.settings.run import RunSettings
from gpusim.training.loop import Training


def run(settings: RunSettings) -> None:
    folders.check_is_free(settings)
    saved = None
    # A run killed before its first checkpoint has only its settings, and starts again from those.
    if settings.resume is not None and (Path(settings.resume).expanduser() / CHECKPOINT).exists():
        saved = load_checkpoint(settings.resume)
    problem = Problem.of(settings)
    lineup = Lineup(problem)
    others = lineup.baselines() if settings.policies is None else settings.policies
    lineup.check(others)
    _ = problem.scored  # an empty test part should fail now, not after the training
    training = Training(problem, lineup.optimum, saved)

    out = folders.create(settings, settings.agent.name)
    if training.run(out):
        lineup.report(out, others, {settings.agent.name: training.learner.policy}, steps=training.progress.steps)
    else:
        print(f"Stopped and saved. Continue with: gpusim train resume={out}", file=sys.stderr)
