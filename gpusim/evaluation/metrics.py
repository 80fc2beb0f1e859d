"""The metrics of a policy, computed in one way from what the fluid model or the event simulation has tallied."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.slo import Counts, LateCounts, excess_late, lateness, lead_quantile
from gpusim.sim.params import HOUR_S, Params
from gpusim.sim.supply.prices import Purchases, costs

RANKS = (50, 95, 99)
TINY = 1e-300


class Latencies(Protocol):
    """The times that each candidate's requests took, in steps. Results are [candidates], pooled over the draws."""

    def mean(self) -> Tensor: ...

    def quantile(self, share: float) -> Tensor: ...

    def quantile_by_window(self, share: float) -> Tensor | None:
        """Return [candidates, hours], if hours were tallied. An hour that was not simulated is NaN."""


@dataclass(frozen=True)
class Rollout:
    params: Params  # the numbers of the fleets that were run
    totals: dict[str, Tensor]  # [draws] or [candidates, draws] for the sums and last values of `scored_step`
    late: list[LateCounts]  # the counts for each target of the SLO
    latencies: Mapping[str, Latencies]  # It is empty unless waits were recorded.
    timeline: dict[str, Tensor]  # [steps, candidates] for the first draw, or empty

    def by_draw(self, values: Tensor) -> Tensor:
        """Split the last axis, that of clusters, into [candidates, draws]."""
        return values.unflatten(-1, (-1, self.totals["return"].shape[-1]))


def compute_metrics(scenario: Scenario, result: Rollout) -> dict[str, np.ndarray | None]:
    """Return each metric [candidates], or None where it does not apply. Latencies are there if they were tallied."""
    model, totals = scenario.model, result.totals
    if model.supply.itemises:
        purchases = Purchases(*(totals[name] for name in Purchases._fields))
        by_kind = costs(result.params, model.supply.replica_gpus, purchases)
        totals = totals | {f"{kind}_cost": cost for kind, cost in by_kind.items()}
    windows = scenario.draws if scenario.parallel_windows else 1
    mean = {name: torch.atleast_2d(total).mean(1) * windows for name, total in totals.items()}
    metrics: dict[str, Tensor | None] = {
        "return_mean": mean["return"],
        "gpu_hours": mean["billed_gpus"] * model.gpu_hours,
        "cost": mean["cost"],
        "cost_per_30_days": scenario.per_30_days(mean["cost"]),
        "unserved_cost": mean.get("unserved_cost"),
        # Work from the warm-up can be lost in the scored span, and so exceed the work that is done there.
        "utilisation": mean["work"].clamp_min(0) / (mean["billed_gpus"] * model.service.slots).clamp_min(TINY),
    }
    if scenario.per == "span":
        metrics |= _purchase_metrics(scenario, mean)
    for name, waits in result.latencies.items():
        metrics[f"{name}_mean_s"] = waits.mean() * model.step_s
        metrics |= {f"{name}_p{rank}_s": waits.quantile(rank / 100) * model.step_s for rank in RANKS}
    metrics |= {name: mean[name] / mean["ready_gpus"].clamp_min(TINY) for name in model.service.gauges}
    metrics |= {
        "late_share": None,
        "arrivals": mean["arrivals"],
        "dropped": mean["dropped"],
        "unfinished": mean["unfinished"],
        "out_of_budget_share": mean["out_of_budget"],
        "scaling_actions": mean["scaling_actions"],
        "meets_objective": None,
    }
    for name, hours in _hourly_latencies(scenario, result).items():
        metrics[f"worst_hour_{name}"] = hours.nan_to_num(0).amax(1)
    if result.late:
        arrivals, late, _ = _pooled(result, result.late[0])
        metrics["late_share"] = (late / arrivals.clamp_min(TINY)).clamp_max(1)
        metrics["meets_objective"] = meets_slo(scenario, result)
        if scenario.per == "span":
            metrics["hours_missed"], metrics["hours"] = _missed(scenario, result, "hourly")
        if scenario.slo[0].window_s is not None:
            metrics["windows_missed"], metrics["windows"] = _missed(scenario, result, "own")
    return {name: None if values is None else values.cpu().numpy() for name, values in metrics.items()}


def overshoot(scenario: Scenario, result: Rollout) -> Tensor:
    """Return the share [candidates] of late requests, or of missed windows, less the share that the SLO allows."""
    if (target := scenario.slo[0]).window_s is None:
        return excess_late(scenario.slo, [_pooled(result, each) for each in result.late])
    missed, windows = _missed(scenario, result, "own")
    return missed / windows.clamp_min(TINY) - target.miss_share


def meets_slo(scenario: Scenario, result: Rollout) -> Tensor:
    broke = torch.atleast_2d(result.totals["out_of_budget"]).mean(1)
    return scenario.stayed_up(broke) & (overshoot(scenario, result) <= 0)


def pooled_lateness(scenario: Scenario, result: Rollout) -> Tensor:
    """Return the `lateness` [candidates] of all requests, or of the worst window that the SLO does not let miss."""
    if (target := scenario.slo[0]).window_s is None:
        return lateness(scenario.slo, [_pooled(result, each) for each in result.late])
    windows = result.by_draw(lateness(scenario.slo, [each.own for each in result.late])).transpose(0, 1).flatten(1)
    may_miss = int(target.miss_share * windows.shape[1] + 1e-9)
    return windows.topk(may_miss + 1).values[:, -1]


def hourly_metrics(scenario: Scenario, result: Rollout) -> dict[str, np.ndarray]:
    """Return each latency at its lead quantile, and the late requests, as [candidates, hours] if those were tallied."""
    columns, counts = _hourly_latencies(scenario, result), [each.hourly for each in result.late]
    if columns and counts:
        excess = excess_late(scenario.slo, counts)
        excess = torch.where(torch.as_tensor(counts[0].weight, device=excess.device) > 0, excess, torch.nan)
        columns["excess_late"] = result.by_draw(excess).amax(2).T
        columns["late"] = result.by_draw(torch.stack([each.late for each in counts]).sum(0))[..., 0].T
    return {name: values.cpu().numpy() for name, values in columns.items()}


def _purchase_metrics(scenario: Scenario, mean: dict[str, Tensor]) -> dict[str, Tensor]:
    model, hours, nothing = scenario.model, scenario.model.step_s / HOUR_S, torch.zeros_like(mean["cost"])
    own = Purchases(*(mean.get(name, nothing) for name in Purchases._fields))
    on_demand = own.on_demand if model.supply.itemises else mean["billed_gpus"] * model.supply.replica_gpus
    return {
        "reserved_gpus": own.reserved / mean["steps"],
        "reserved_use": own.reserved_in_use / (own.reserved + TINY),
        "reserved_gpu_hours": own.reserved * hours,
        "spot_gpu_hours": own.spot * hours,
        "on_demand_gpu_hours": on_demand * hours,
        "reserved_cost": mean.get("reserved_cost", nothing),
        "spot_cost": mean.get("spot_cost", nothing),
        "on_demand_cost": mean.get("on_demand_cost", mean["cost"]),
        "preemptions": own.preempted,
    }


def _missed(scenario: Scenario, result: Rollout, windows: str) -> tuple[Tensor, Tensor]:
    """Return the windows [candidates] that miss a target, and those with any request. Each draw is judged alone."""
    counts: list[Counts] = [getattr(each, windows) for each in result.late]
    used = (counts[0].arrivals > 0).double().sum(0)
    missed = torch.minimum(((excess_late(scenario.slo, counts) > 0).double() * counts[0].weight).sum(0).round(), used)
    over_draws = torch.sum if scenario.parallel_windows else torch.mean
    return over_draws(result.by_draw(missed), 1), over_draws(result.by_draw(used), 1)


def _pooled(result: Rollout, counts: LateCounts) -> Counts:
    """Return the counts [candidates] over all hours and draws."""
    arrivals, late, weight = counts.hourly
    return Counts(result.by_draw(arrivals.sum(0)).sum(1), result.by_draw((late * weight).sum(0)).sum(1))


def _hourly_latencies(scenario: Scenario, result: Rollout) -> dict[str, Tensor]:
    return {
        f"{name}_s": hours * scenario.model.step_s
        for name, waits in result.latencies.items()
        if (hours := waits.quantile_by_window(lead_quantile(scenario.slo, name))) is not None
    }
