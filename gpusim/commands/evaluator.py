"""Scoring from Python."""

from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from gpusim.evaluation.rollout import METRICS, RETURNS, rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.scores import scores_of
from gpusim.policy import Policy
from gpusim.rl.policy import LearnedPolicy, fitted_to


class Evaluator:
    """An evaluator scores policies on the arrivals that `gpusim compare` uses. Build one with `gpusim.make_evaluator`.

    With `candidates`, a policy is shown a batch `[candidates, draws]` whose rows share their arrivals, so a rule with
    settings shaped `[candidates, 1]` tries them all at once.
    """

    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._fitted = WeakKeyDictionary[LearnedPolicy, LearnedPolicy]()  # The same copy reuses its compiled code.

    def returns(self, policy: Policy, candidates: int | None = None) -> Tensor:
        """Return the return of each draw, `[draws]` or `[candidates, draws]`. This is the fast path."""
        return rollout(self._scenario, self._for_this_fleet(policy), RETURNS, candidates).totals["return"].clone()

    def figures(self, policy: Policy, candidates: int = 1) -> list[dict[str, Any]]:
        """Return each candidate's metrics as `summary.json` has them: the return, the cost, the waits and the rest."""
        rows = None if candidates == 1 else candidates
        result = rollout(self._scenario, self._for_this_fleet(policy), METRICS, rows)
        return [score.metrics for score in scores_of(self._scenario, result)]

    def _for_this_fleet(self, policy: Policy) -> Policy:
        if (fitted := fitted_to(policy, self._scenario.spec)) is policy:
            return policy
        assert isinstance(policy, LearnedPolicy) and isinstance(fitted, LearnedPolicy)
        self._fitted.setdefault(policy, fitted).codec = fitted.codec
        return self._fitted[policy]
