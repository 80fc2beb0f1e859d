"""From a rollout to the figures that are reported, with their intervals."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import stats

from gpusim.evaluation.rollout import rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.policy import Policy
from gpusim.sim.params import HOUR_S

MONTH_S = 30 * 86_400


@dataclass(frozen=True)
class Score:
    returns: np.ndarray  # [draws], kept for paired comparisons
    figures: dict[str, Any]
    timeline: dict[str, np.ndarray]


def score(scenario: Scenario, policy: Policy, objective_s: float | None = None, timeline: bool = False) -> Score:
    result = rollout(scenario, policy, objective_s=objective_s, timeline=timeline)
    params, totals, waits = scenario.params, result.totals, result.waits
    assert waits is not None
    mean = {name: float(total.double().mean()) for name, total in totals.items()}
    returns, cost = totals["return"].cpu().numpy(), float((totals["billed"] * params.gpu_price).mean())
    figures = {
        "return_mean": mean["return"],
        "return_ci95": half_width(returns, scenario),
        "gpu_hours": mean["billed"] * params.step_s / HOUR_S,
        "cost": cost,
        "cost_per_30_days": None if params.is_classic else cost * MONTH_S / (scenario.steps * params.step_s),
        "unserved_cost": mean.get("unserved_cost"),
        "utilisation": mean["busy"] / (mean["billed"] * params.slots) if mean["billed"] else 0.0,
        "wait_mean_s": float(waits.mean()) * params.step_s,
        **{f"wait_p{rank}_s": float(waits.quantile(rank / 100)) * params.step_s for rank in (50, 95, 99)},
        "late_share": None if objective_s is None else float(waits.late_share()),
        "arrivals": mean["arrivals"],
        "dropped": mean["dropped"],
        "unfinished": mean["unfinished"],
        "out_of_budget_share": mean["out_of_budget"],
        "scaling_actions": mean["changes"],
    }
    length = int(totals["steps"][0])
    return Score(returns, figures, {name: line[:length].cpu().numpy() for name, line in result.timeline.items()})


def half_width(samples: np.ndarray, scenario: Scenario) -> float | None:
    """Of the mean's 95% interval. An exact replay of a whole span has no sampling error; one random draw has no estimate."""
    if len(samples) == 1:
        return None if scenario.model.workload.is_random or scenario.params.is_classic else 0.0
    return float(stats.t.ppf(0.975, len(samples) - 1) * samples.std(ddof=1) / math.sqrt(len(samples)))
