"""From a rollout to the figures that are reported, with their intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from gpusim.evaluation.rollout import Rollout, rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.stepper import TIMELINE
from gpusim.policy import Policy
from gpusim.sim.observation import Observation
from gpusim.sim.params import HOUR_S

MONTH_S = 30 * 86_400
ABREAST_CLUSTERS = 1024  # up to here a step's cost is nearly all overhead, which policies can share


@dataclass(frozen=True)
class Score:
    returns: np.ndarray  # [draws], kept for paired comparisons
    figures: dict[str, Any]
    timeline: dict[str, np.ndarray]


def score(scenario: Scenario, policy: Policy, objective_s: float | None = None) -> Score:
    return scores_of(scenario, rollout(scenario, policy, objective_s=objective_s), objective_s)[0]


def score_all(
    scenario: Scenario, policies: Sequence[tuple[Policy, int]], objective_s: float | None = None
) -> list[Score]:
    """Each policy comes with the number of settings it holds, and gets that many scores, with timelines."""
    together = scenario.draws * sum(rows for _, rows in policies) <= ABREAST_CLUSTERS
    scores = []
    for group in [policies] if together else [[each] for each in policies]:
        rows = sum(rows for _, rows in group)
        result = rollout(scenario, _Abreast(group), candidates=rows, objective_s=objective_s, timeline=True)
        scores += scores_of(scenario, result, objective_s)
    return scores


def figures_of(scenario: Scenario, result: Rollout, objective_s: float | None) -> dict[str, np.ndarray | None]:
    """Each [candidates]; None where a figure does not apply."""
    params, waits = scenario.params, result.waits
    assert waits is not None
    totals = result.totals | {"cost": result.totals["billed"] * params.gpu_price}
    windows = scenario.draws if scenario.side_by_side else 1
    mean = {name: torch.atleast_2d(total).double().mean(1) * windows for name, total in totals.items()}
    span_s = scenario.steps * windows * params.step_s
    figures = {
        "return_mean": mean["return"],
        "gpu_hours": mean["billed"] * (params.step_s / HOUR_S),
        "cost": mean["cost"],
        "cost_per_30_days": None if params.is_classic else mean["cost"] * (MONTH_S / span_s),
        "unserved_cost": mean.get("unserved_cost"),
        "utilisation": mean["busy"] / (mean["billed"] * params.slots).clamp_min(1e-300),
        "wait_mean_s": waits.mean() * params.step_s,
        **{f"wait_p{rank}_s": waits.quantile(rank / 100) * params.step_s for rank in (50, 95, 99)},
        "late_share": None if objective_s is None else waits.late_share(),
        "arrivals": mean["arrivals"],
        "dropped": mean["dropped"],
        "unfinished": mean["unfinished"],
        "out_of_budget_share": mean["out_of_budget"],
        "scaling_actions": mean["changes"],
    }
    return {name: None if values is None else values.cpu().numpy() for name, values in figures.items()}


def meets_objective(figures: dict[str, Any], objective_s: float, is_classic: bool) -> Any:
    """A fleet that drops over 5% of its requests, or runs out of money, misses whatever its waits."""
    in_time = (figures["wait_p95_s"] <= objective_s) & (figures["dropped"] <= 0.05 * figures["arrivals"])
    return in_time & (is_classic | (figures["out_of_budget_share"] == 0))


def half_width(samples: np.ndarray, scenario: Scenario) -> float | None:
    """Of the mean's 95% interval. An exact replay of a span has no sampling error; one random draw has no estimate."""
    if scenario.side_by_side:
        return None
    if len(samples) == 1:
        return None if scenario.model.workload.is_random or scenario.params.is_classic else 0.0
    return float(stats.t.ppf(0.975, len(samples) - 1) * samples.std(ddof=1) / math.sqrt(len(samples)))


def scores_of(scenario: Scenario, result: Rollout, objective_s: float | None) -> list[Score]:
    columns, scores = figures_of(scenario, result, objective_s), []
    for row, returns in enumerate(torch.atleast_2d(result.totals["return"]).cpu().numpy()):
        figures: dict[str, Any] = {
            name: None if values is None else float(values[row]) for name, values in columns.items()
        }
        figures = {"return_mean": figures["return_mean"], "return_ci95": half_width(returns, scenario)} | figures
        figures["meets_objective"] = (
            None if objective_s is None else meets_objective(figures, objective_s, scenario.params.is_classic)
        )
        timeline = {}
        if result.timeline is not None:
            lines = result.timeline[: int(result.totals["steps"][row, 0]), :, row].T.cpu().numpy()
            timeline = dict(zip(TIMELINE, lines, strict=True))
        scores.append(Score(returns, figures, timeline))
    return scores


class _Abreast:
    """Gives each policy its own rows of the batch."""

    def __init__(self, policies: Sequence[tuple[Policy, int]]) -> None:
        self.policies = policies
        self.reads_features = any(getattr(policy, "reads_features", True) for policy, _ in policies)

    def __call__(self, obs: Observation) -> Tensor:
        actions, first = [], 0
        for policy, rows in self.policies:
            own = first if rows == 1 else slice(first, first + rows)
            actions.append(policy({key: value[own] for key, value in obs.items()}).reshape(rows, -1))
            first += rows
        return torch.cat(actions)
