"""The contents of `summary.json`."""

from typing import Any

from gpusim.common import __version__
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.scores import Score, half_width

VERSION = 2  # Version 1 also had `objective_p95_wait_s`.


def summarise(
    scenario: Scenario, scores: dict[str, Score], optimum: float | None, bound: float | None, reference: str
) -> dict[str, Any]:
    """Return the summary. Each `difference` from `reference` is taken draw by draw, which cancels shared luck."""
    policies = {}
    for name, score in scores.items():
        mean, difference = score.metrics["return_mean"], score.returns - scores[reference].returns
        policies[name] = score.metrics | {
            "share_of_optimum": mean / optimum if optimum is not None and optimum > 0 else None,
            "gap_to_bound": (bound - mean) / abs(bound) if bound else None,
            "difference": float(difference.mean()),
            "difference_ci95": half_width(difference, scenario),
            "ties": [other for other in scores if other != name and _is_tie(score, scores[other], scenario)],
        }
    return {
        "version": VERSION,
        "gpusim": __version__,
        "policies": policies,
        "optimum": optimum,
        "bound": bound,
        "reference": reference,
        "scored": {
            "per": scenario.per,
            "draws": scenario.draws,
            "span_s": scenario.steps * scenario.model.step_s,
            "warm_up_s": scenario.warm_up * scenario.model.step_s,
        },
    }


def _is_tie(first: Score, second: Score, scenario: Scenario) -> bool:
    """Return whether the difference in return lies inside its 95% interval."""
    difference = first.returns - second.returns
    return bool(abs(difference.mean()) <= (half_width(difference, scenario) or 0.0))
