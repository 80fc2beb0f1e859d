from gpusim.config import compose
from gpusim.evaluation.problem import Problem
from gpusim.training.loop import Training


def problem(*overrides):
    """Eager and on the CPU, unless the overrides say otherwise."""
    return Problem.of(compose(["device=cpu", "compile=false", *overrides]), quiet=True)


def trained(*overrides):
    training = Training(problem(*overrides))
    while training.share_done < 1:
        training.advance()
    return training
