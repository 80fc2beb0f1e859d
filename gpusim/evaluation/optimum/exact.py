"""The exact optimum of the classic model, where one can be computed."""

from typing import Protocol

import torch
from torch import Tensor

from gpusim.evaluation.optimum import budget, markov
from gpusim.evaluation.optimum.queue import NoExactSolution
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.regimes import RegimeDemand


class Optimum(Protocol):
    """The optimal expected return, and a policy that earns it."""

    @property
    def value(self) -> float: ...

    def __call__(self, obs: Observation) -> Tensor: ...


def solve(spec: EnvSpec, device: torch.device) -> Optimum:
    if _is_hidden(spec):
        raise NoExactSolution("there is no exact optimum for a hidden regime; leave `optimal` out")
    return _solve_as_if_visible(spec, device)


def upper_bound(spec: EnvSpec) -> float | None:
    """Return the optimum of a policy that could see a hidden regime, or None if there is no such bound."""
    try:
        return _solve_as_if_visible(spec, torch.device("cpu")).value if _is_hidden(spec) else None
    except NoExactSolution:
        return None


def _solve_as_if_visible(spec: EnvSpec, device: torch.device) -> Optimum:
    is_markov = isinstance(spec.demand, RegimeDemand) or spec.cold_start > 0
    obstacles = {
        "fleets": not spec.scoring.has_exact_optimum,
        "a trace or a changing load": spec.timeline is not None,
        "a budget together with a cold start or regimes": is_markov and spec.model.has_budget,
        "several slots a GPU": spec.model.service.slots > 1,
        "settings that differ by cluster": bool(spec.varying),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise NoExactSolution(f"there is no exact optimum for {obstacle}; leave `optimal` out")
    return (markov.solve if is_markov else budget.solve)(spec, device)


def _is_hidden(spec: EnvSpec) -> bool:
    return isinstance(spec.demand, RegimeDemand) and not spec.demand.is_visible
