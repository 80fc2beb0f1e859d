"""From a rollout to the figures that are reported, with their intervals."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.purchases import purchase_figures
from gpusim.evaluation.rollout import EVERYTHING, Rollout, eager_step_s, rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.evaluation.slo import Counts, excess_late, lead_quantile
from gpusim.policy import Policy
from gpusim.policy.rule import as_rule, stack
from gpusim.sim.supply.prices import safe_fall

STACKED_CLUSTERS = 1024  # up to here an eager step's cost is nearly all overhead, which policies can share


@dataclass(frozen=True)
class Score:
    returns: np.ndarray  # [draws], kept for paired comparisons
    figures: dict[str, Any]
    timeline: dict[str, np.ndarray]  # time_s and the fields of `TimelinePoint`, each [steps]; or empty
    hourly: dict[str, np.ndarray]  # each [hours]: wait_s and the like at the lead quantile, and `excess_late`; or empty


def score(scenario: Scenario, policy: Policy) -> Score:
    return scores_of(scenario, rollout(scenario, policy))[0]


def score_all(scenario: Scenario, policies: Sequence[tuple[Policy, int]], advance: Advance = ignore) -> list[Score]:
    """Each policy comes with the number of settings it holds, and gets that many scores, with timelines."""
    rules, runtime = [(as_rule(policy), rows) for policy, rows in policies], scenario.runtime
    eager_s = (scenario.warm_up + scenario.steps) * eager_step_s(scenario, scenario.draws)
    compiles = runtime.compile_pays(eager_s, runtime.has_kernels)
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
    columns, by_hour, scores = figures_of(scenario, result), _by_hour(scenario, result), []
    for row, returns in enumerate(torch.atleast_2d(result.totals["return"]).cpu().numpy()):
        figures = {name: None if values is None else values[row].item() for name, values in columns.items()}
        figures = {"return_mean": figures["return_mean"], "return_ci95": half_width(returns, scenario)} | figures
        timeline = {}
        if result.timeline is not None:
            steps = int(torch.atleast_2d(result.totals["steps"])[row, 0])
            lines = result.timeline._asdict().items()
            timeline = {name: values[:steps, row].cpu().numpy() for name, values in lines if values is not None}
            if (in_use := timeline.pop("in_use", None)) is not None and isinstance(scenario, Span):
                figures["reserved_safe_fall"] = safe_fall(scenario.params_of_draw(0), in_use)
            timeline["time_s"] = scenario.times_s(steps)
        scores.append(Score(returns, figures, timeline, {name: values[row] for name, values in by_hour.items()}))
    return scores


def figures_of(scenario: Scenario, result: Rollout) -> dict[str, np.ndarray | None]:
    """Each [candidates]; None where a figure does not apply. Waits are there if the rollout tallied them."""
    params = scenario.params
    windows = scenario.draws if scenario.parallel_windows else 1
    mean = {name: torch.atleast_2d(total).mean(1) * windows for name, total in result.totals.items()}
    figures: dict[str, Tensor | None] = {
        "return_mean": mean["return"],
        "gpu_hours": mean["billed_gpus"] * params.gpu_hours,
        "cost": mean["cost"],
        "cost_per_30_days": scenario.per_30_days(mean["cost"]),
        "unserved_cost": mean.get("unserved_cost"),
        # Work from the warm-up can be lost in the scored span, and so exceed the work that is done there.
        "utilisation": mean["work"].clamp_min(0) / (mean["billed_gpus"] * params.service.slots).clamp_min(1e-300),
    }
    if scenario.per == "span":
        figures |= purchase_figures(params, mean, mean["steps"], figures["gpu_hours"], mean["cost"])
    for name, waits in result.latencies.items():
        figures[f"{name}_mean_s"] = waits.mean() * params.step_s
        figures |= {f"{name}_p{rank}_s": waits.quantile(rank / 100) * params.step_s for rank in (50, 95, 99)}
    if "cached" in mean:
        figures["kv_usage"] = mean["cached"] / mean["ready_gpus"].clamp_min(1e-300)
    figures |= {
        "late_share": _late_share(result.late[0].own, scenario) if result.late else None,
        "arrivals": mean["arrivals"],
        "dropped": mean["dropped"],
        "unfinished": mean["unfinished"],
        "out_of_budget_share": mean["out_of_budget"],
        "scaling_actions": mean["scaling_actions"],
        "meets_objective": None,
    }
    figures |= {f"worst_hour_{name}": hours.amax(1) for name, hours in _hourly_latencies(scenario, result).items()}
    if result.late and scenario.per == "span":
        figures["hours_missed"], figures["hours"] = missed_windows(scenario, [each.hourly for each in result.late])
    if result.late and scenario.objective[0].window_s is not None:
        figures["windows_missed"], figures["windows"] = missed_windows(scenario, [each.own for each in result.late])
    if result.late:
        figures["meets_objective"] = scenario.stayed_up(mean["out_of_budget"]) & (overshoot(scenario, result) <= 0)
    return {name: None if values is None else values.cpu().numpy() for name, values in figures.items()}


def overshoot(scenario: Scenario, result: Rollout) -> Tensor:
    """[candidates] the share of late requests, or of missed windows, less the share that the objective allows."""
    target, counts = scenario.objective[0], [each.own for each in result.late]
    if target.window_s is None:
        return excess_late(scenario.objective, [_pooled(each, scenario) for each in counts])
    missed, windows = missed_windows(scenario, counts)
    return missed / windows.clamp_min(1e-300) - target.miss_share


def missed_windows(scenario: Scenario, counts: list[Counts]) -> tuple[Tensor, Tensor]:
    """-> [candidates] windows that miss a target, and windows with any request. Each draw is judged by itself."""
    missed, used = (
        each.double().sum(0).view(-1, scenario.draws).sum(1) / (1 if scenario.parallel_windows else scenario.draws)
        for each in (excess_late(scenario.objective, counts) > 0, counts[0].arrivals > 0)
    )
    return missed, used


def half_width(samples: np.ndarray, scenario: Scenario) -> float | None:
    """Of the mean's 95% interval. An exact replay of a span has no sampling error; one random draw has no estimate."""
    if scenario.parallel_windows:
        return None
    if len(samples) == 1:
        return 0.0 if scenario.is_exact else None
    return float(special.stdtrit(len(samples) - 1, 0.975) * samples.std(ddof=1) / math.sqrt(len(samples)))


def _hourly_latencies(scenario: Scenario, result: Rollout) -> dict[str, Tensor]:
    """Each [candidates, hours] seconds, if the rollout tallied hours."""
    return {
        f"{name}_s": hours * scenario.params.step_s
        for name, waits in result.latencies.items()
        if (hours := waits.quantile_by_window(lead_quantile(scenario.objective, name))) is not None
    }


def _by_hour(scenario: Scenario, result: Rollout) -> dict[str, np.ndarray]:
    """Each [candidates, hours]."""
    if not (columns := _hourly_latencies(scenario, result)):
        return {}
    if result.late:
        excess = excess_late(scenario.objective, [each.hourly for each in result.late])
        columns["excess_late"] = excess.T.unflatten(0, (-1, scenario.draws)).amax(1)
        late = torch.stack([each.hourly.late for each in result.late]).sum(0)
        columns["late"] = late.T.unflatten(0, (-1, scenario.draws))[:, 0]
    return {name: values.cpu().numpy() for name, values in columns.items()}


def _pooled(counts: Counts, scenario: Scenario) -> Counts:
    """-> [candidates], over all windows and draws."""
    return Counts(*(each.sum(0).view(-1, scenario.draws).sum(1) for each in counts))


def _late_share(counts: Counts, scenario: Scenario) -> Tensor:
    arrivals, late = _pooled(counts, scenario)
    return late / arrivals.clamp_min(1e-300)
