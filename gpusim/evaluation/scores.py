"""Score policies: their metrics with an interval, their timelines and their hours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special

from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation import Metrics
from gpusim.evaluation.metrics import Rollout, compute_metrics, hourly_metrics
from gpusim.evaluation.purchases import safe_fall
from gpusim.evaluation.rollout import EVERYTHING, eager_seconds, rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.policy import Policy
from gpusim.policy.rule import as_rule, stack
from gpusim.runtime.budget import CompileBudget

STACKED_CLUSTERS = 1024  # Up to this size an eager step's cost is nearly all overhead, which policies can share.


@dataclass(frozen=True)
class Score:
    returns: np.ndarray  # [draws] returns, which are kept for paired comparisons
    metrics: Metrics
    timeline: dict[str, np.ndarray]  # [steps] for `time_s` and the fleet's size and queue, or empty
    hourly: dict[str, np.ndarray]  # [hours] for each of `hourly_metrics`, or empty


def score(scenario: Scenario, policy: Policy) -> Score:
    return scores_of(scenario, rollout(scenario, policy))[0]


def score_all(scenario: Scenario, policies: Sequence[tuple[Policy, int]], advance: Advance = ignore) -> list[Score]:
    """Score policies with their timelines. Each comes with its number of settings, and gets that many scores."""
    rules, runtime = [(as_rule(policy), rows) for policy, rows in policies], scenario.runtime
    compiles = CompileBudget(runtime.compile).expect(eager_seconds(scenario, scenario.draws)).pays(runtime.has_kernels)
    # Pure rules that will be compiled run one by one. Small batches of the others share the overhead of each step.
    stacked = [index for index, (policy, _) in enumerate(rules) if not (compiles and policy.rule.is_pure)]
    if len(stacked) < 2 or scenario.draws * sum(rules[index][1] for index in stacked) > STACKED_CLUSTERS:
        stacked = []
    scores: dict[int, list[Score]] = {}
    for group in [*[stacked] * bool(stacked), *([index] for index in range(len(rules)) if index not in stacked)]:
        members = [rules[index] for index in group]
        policy, rows = members[0] if len(members) == 1 else (stack(members), sum(rows for _, rows in members))
        share = part_of(advance, len(group) / len(rules))
        results = iter(scores_of(scenario, rollout(scenario, policy, EVERYTHING, None if rows == 1 else rows, share)))
        scores |= {index: [next(results) for _ in range(rules[index][1])] for index in group}
    return [score for index in range(len(rules)) for score in scores[index]]


def scores_of(scenario: Scenario, result: Rollout) -> list[Score]:
    columns, by_hour, scores = compute_metrics(scenario, result), hourly_metrics(scenario, result), []
    for row, returns in enumerate(torch.atleast_2d(result.totals["return"]).cpu().numpy()):
        metrics = {name: None if values is None else values[row].item() for name, values in columns.items()}
        metrics = {"return_mean": metrics["return_mean"], "return_ci95": half_width(returns, scenario)} | metrics
        steps = int(torch.atleast_2d(result.totals["steps"])[row, 0])
        timeline = {name: values[:steps, row].cpu().numpy() for name, values in result.timeline.items()}
        if (in_use := timeline.pop("in_use", None)) is not None and isinstance(scenario, Span):
            metrics["reserved_safe_fall"] = safe_fall(scenario.model.supply, scenario.numbers_of_draw(0), in_use)
        if timeline:
            timeline["time_s"] = scenario.times_s(steps)
        scores.append(Score(returns, metrics, timeline, {name: values[row] for name, values in by_hour.items()}))
    return scores


def half_width(samples: np.ndarray, scenario: Scenario) -> float | None:
    """Return half of the mean's 95% interval. A request log has no sampling error, and one draw gives no estimate."""
    if scenario.parallel_windows:
        return None
    if len(samples) == 1:
        return 0.0 if scenario.is_exact else None
    return float(special.stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / math.sqrt(len(samples)))
