"""The exact optimum of the classic model where one can be computed, and its stand-ins under a hidden regime."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpusim.evaluation.optimum import budget, hidden, markov
from gpusim.evaluation.optimum.queue import NoExactSolution
from gpusim.policy import Policy
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.regimes import RegimeDemand


class Optimum(Protocol):
    """The optimal expected return, and a policy that earns it."""

    @property
    def value(self) -> float: ...

    def __call__(self, obs: Observation) -> Tensor: ...


class HiddenBounds(NamedTuple):
    """No policy that cannot see the regime has a higher expected return than either of these."""

    bound: float
    visible_optimum: float


def solve(spec: EnvSpec, device: torch.device) -> Optimum:
    if spec.hides_regime:
        raise NoExactSolution("there is no exact optimum for a hidden regime; use `bayes` in place of `optimal`")
    _require_solvable(spec, "optimal")
    return (markov.solve if _is_markov(spec) else budget.solve)(spec, device)


def bayes(spec: EnvSpec, device: torch.device) -> Policy:
    if not spec.hides_regime:
        raise NoExactSolution("bayes infers a hidden regime, and this env has none; choose env=surge_hidden")
    _require_solvable(spec, "bayes")
    return hidden.bayes(spec, device)


def hidden_bounds(spec: EnvSpec) -> HiddenBounds | None:
    """Return the bounds of an env with a hidden regime, or None if it has none or they cannot be computed."""
    if not spec.hides_regime:
        return None
    try:
        _require_solvable(spec, "bayes")
        visible = markov.solve(spec, torch.device("cpu")).value
        return HiddenBounds(min(hidden.bound(spec), visible), visible)
    except NoExactSolution:
        return None


def _require_solvable(spec: EnvSpec, policy: str) -> None:
    obstacles = {
        "fleets": not spec.scoring.has_exact_optimum,
        "a trace or a changing load": spec.timeline is not None,
        "a budget together with a cold start or regimes": _is_markov(spec) and spec.model.has_budget,
        "several slots a GPU": spec.model.service.slots > 1,
        "settings that differ by cluster": bool(spec.varying),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise NoExactSolution(f"there is no exact optimum for {obstacle}; leave `{policy}` out")


def _is_markov(spec: EnvSpec) -> bool:
    return isinstance(spec.demand, RegimeDemand) or spec.cold_start > 0
