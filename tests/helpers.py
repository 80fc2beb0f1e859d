from gpusim.config import compose
from gpusim.evaluation.problem import Problem


def problem(*overrides):
    """Eager and on the CPU, unless the overrides say otherwise."""
    return Problem.of(compose(["device=cpu", "compile=false", *overrides]), quiet=True)
