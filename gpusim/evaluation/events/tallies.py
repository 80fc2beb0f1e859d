"""From replayed stretches to the figures that the scan reports too."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpusim.evaluation.events.plan import Plan
from gpusim.evaluation.events.run import Stretch, Waited
from gpusim.evaluation.purchases import purchase_figures
from gpusim.evaluation.scenario import MONTH_S, Span
from gpusim.evaluation.scores import Score
from gpusim.evaluation.slo import Counts, excess_late, lead_quantile, window_steps
from gpusim.runtime.threads import in_parallel
from gpusim.sim.engines import DROPPED
from gpusim.sim.params import HOUR_S, money_left
from gpusim.sim.scoring import UNSERVED_PRICE_FACTOR
from gpusim.sim.supply.prices import Purchases

TIMELINE = ("requested", "ready", "queue")
RANKS = (50, 95, 99)


def score_of(span: Span, plan: Plan, stretches: list[Stretch], scan: Score | None) -> Score:
    """With a sample, totals are scaled by how the `scan` of the same policy compares over the sample and the span."""
    params, weights, arrivals = span.params_of_draw(0), plan.weights, span.first_draw_counts[span.warm_up :]
    series = {name: np.full(span.warm_up + span.steps, np.nan) for name in stretches[0].by_step}
    for steps, stretch in zip(plan.stretches, stretches, strict=True):
        for name, values in stretch.by_step.items():
            series[name][steps.start : steps.stop] = values
    series["changes"] = np.nan_to_num(np.diff(series["requested"], prepend=np.nan)) != 0
    series = {name: values[span.warm_up :] for name, values in series.items()}
    sizes = np.ones(span.steps) if scan is None else scan.timeline["requested"] + 1e-9

    def total(name: str, follows: np.ndarray) -> float:
        return float(np.nan_to_num(series[name]) @ weights * follows.sum() / (follows @ weights))

    def waits_of(name: str) -> _Waits:
        return _Waits(span, weights, Waited.joined(each.waited[name] for each in stretches))

    timed = dict(zip(stretches[0].waited, in_parallel(waits_of, stretches[0].waited), strict=True))
    waits, penalised = timed["wait"], list(timed.values())[-1]
    latencies, judge = {name: timed[name] for name in span.scoring.latencies}, _Judge(span, weights, timed)
    billed, cost, is_whole = total("billed", sizes), total("cost", sizes), bool((weights == 1).all())
    bought = {name: total(name, np.ones(span.steps) if name == "reserved" else sizes) for name in Purchases._fields}
    if (prices := params.supply.prices) is not None:  # a reservation does not scale with the fleet
        billed = (bought["reserved"] + bought["on_demand"] + bought["spot"]) / params.replica_gpus
        cost = bought["on_demand"] * float(params.gpu_price) / params.replica_gpus
        cost += bought["reserved"] * (prices.reserved or 0) + bought["spot"] * (prices.spot or 0)
    unfinished = float(np.nan_to_num(series["queue"][-1]))
    unserved_cost = (
        sum(each.owed for each in stretches) / params.service.slots * UNSERVED_PRICE_FACTOR * params.gpu_price
    )
    revenue = (arrivals.sum() - waits.dropped - unfinished) * params.job_revenue
    is_broke = bool(money_left(params, series["budget"][-1]) <= 0)
    hourly = {f"{name}_s": each.by_hour(lead_quantile(span.objective, name)) for name, each in latencies.items()}
    hourly |= {"excess_late": judge.excess(waits.hour)} if span.objective else {}
    hourly = {name: np.where(weights[:: waits.hour] > 0, values, np.nan) for name, values in hourly.items()}
    figures: dict[str, Any] = {
        "return_mean": float(revenue - cost - unserved_cost - penalised.total * params.wait_penalty),
        "gpu_hours": billed * params.gpu_hours,
        "cost": cost,
        "cost_per_30_days": cost * MONTH_S / (span.steps * params.step_s),
        "unserved_cost": float(unserved_cost),
        "utilisation": max(0.0, total("busy", arrivals + 1e-9)) / max(billed * params.service.slots, 1e-300),
        **purchase_figures(params, bought, span.steps, billed * params.gpu_hours, cost),
    }
    for name, each in latencies.items():
        figures[f"{name}_mean_s"] = each.total / max(1, arrivals.sum()) * params.step_s
        quantiles = zip(RANKS, each.quantiles([rank / 100 for rank in RANKS]), strict=True)
        figures |= {f"{name}_p{rank}_s": steps * params.step_s for rank, steps in quantiles}
        figures[f"worst_hour_{name}_s"] = float(np.nanmax(hourly[f"{name}_s"]))
    if "kv_usage" in params.service.metrics:
        figures["kv_usage"] = total("cached", sizes) / max(total("ready", sizes), 1e-300)
    figures |= {
        "late_share": None,
        "arrivals": float(arrivals.sum()),
        "dropped": waits.dropped,
        "unfinished": unfinished,
        "out_of_budget_share": float(is_broke),
        "scaling_actions": total("changes", np.ones(span.steps)),
        "meets_objective": None,
        "replayed_share": 1.0 if is_whole else float(arrivals[weights > 0].sum() / arrivals.sum()),
    }
    if span.objective:
        figures |= judge.figures()
        figures["meets_objective"] &= not is_broke
    timeline = {name: series[name] for name in TIMELINE} | {"time_s": span.times_s(span.steps)}
    return Score(np.array([figures["return_mean"]]), figures, timeline, hourly)


class _Waits:
    """Of the scored requests, exactly. Each counts with the weight of its step."""

    def __init__(self, span: Span, weights: np.ndarray, waited: Waited) -> None:
        self.span, self.weights, self.arrivals = span, weights, span.first_draw_counts[span.warm_up :]
        # Requests are in order of arrival, so each step's are one run.
        counts = np.diff(np.searchsorted(waited.step, span.warm_up + np.arange(span.steps + 1, dtype=np.int32)))
        wait = waited.wait[len(waited.wait) - counts.sum() :][np.repeat(weights > 0, counts)]
        self.counts = counts * (weights > 0)
        self.starts = np.append(0, self.counts.cumsum())
        self.is_dropped = wait == DROPPED
        self.wait = np.where(self.is_dropped, np.float32(span.scoring.drop_wait), wait)
        self.dropped, self.total = (float(self._by_step(each) @ weights) for each in (self.is_dropped, self.wait))
        self.hour = window_steps(HOUR_S, span.params.step_s, span.steps)

    def quantiles(self, shares: Sequence[float]) -> list[float]:
        if (self.weights[self.counts > 0] == 1).all():
            return [_quantile(self.wait, int(self.arrivals.sum()), share) for share in shares]
        # The top bits of a float order it roughly. Only the bucket that holds a quantile is then sorted.
        weights, buckets = np.repeat(self.weights, self.counts), (self.wait.view(np.int32) >> 16).clip(0)
        through, found = np.bincount(buckets, weights).cumsum(), []
        for share in shares:
            below = through[-1] - (1 - share) * self.arrivals.sum()  # Only the requests that waited are here.
            bucket = np.searchsorted(through, below)
            rows = np.flatnonzero(buckets == bucket)
            rows = rows[np.argsort(self.wait[rows])]
            rank = np.searchsorted(weights[rows].cumsum(), below - (through[bucket - 1] if bucket else 0))
            found.append(float(self.wait[rows[min(rank, len(rows) - 1)]]) if below > 0 else 0.0)
        return found

    def by_hour(self, share: float) -> np.ndarray:
        """In seconds."""
        cuts = self.starts[self.hour : self.span.steps : self.hour]
        hours = zip(np.split(self.wait, cuts), _sums(self.arrivals, self.hour), strict=True)
        return np.array([_quantile(*hour, share) for hour in hours]) * self.span.params.step_s

    def late(self, limit_s: float) -> np.ndarray:
        """-> [steps], weighted."""
        is_late = self.is_dropped | (self.wait > np.float32(limit_s / self.span.params.step_s + 1e-7))
        return self._by_step(is_late) * self.weights

    def _by_step(self, values: np.ndarray) -> np.ndarray:
        sums, has_any = np.zeros(self.span.steps), self.counts > 0
        sums[has_any] = np.add.reduceat(values, self.starts[:-1][has_any], dtype=float)
        return sums


class _Judge:
    """Holds the replay against the objective."""

    def __init__(self, span: Span, weights: np.ndarray, timed: dict[str, _Waits]) -> None:
        self.span, self.weights, self.arrivals = span, weights, span.first_draw_counts[span.warm_up :]
        self.late, self.hour = [timed[each.metric].late(each.limit_s) for each in span.objective], timed["wait"].hour

    def figures(self) -> dict[str, Any]:
        span, target = self.span, self.span.objective[0]
        shares = [late.sum() / max(1, self.arrivals.sum()) for late in self.late]
        figures: dict[str, Any] = {"late_share": min(1.0, float(shares[0]))}
        figures["hours_missed"], figures["hours"] = self._missed(self.hour)
        if target.window_s is None:
            meets = all(share <= 1 - each.quantile for share, each in zip(shares, span.objective, strict=True))
            return figures | {"meets_objective": meets}
        missed, windows = self._missed(window_steps(target.window_s, span.params.step_s, span.steps))
        meets = missed <= target.miss_share * windows + 1e-9
        return figures | {"windows_missed": missed, "windows": windows, "meets_objective": meets}

    def excess(self, length: int) -> np.ndarray:
        """`excess_late` of windows of this many steps."""
        arrivals = torch.from_numpy(_sums(self.arrivals * self.weights, length))
        counts = [Counts(arrivals, torch.from_numpy(_sums(late, length))) for late in self.late]
        return excess_late(self.span.objective, counts).numpy()

    def _missed(self, length: int) -> tuple[float, float]:
        """-> the windows that miss, and those with any request. A sampled hour stands for other hours' windows too."""
        stands_for = np.maximum.reduceat(self.weights, np.arange(0, len(self.weights), length))
        missed = (self.excess(length) > 0) @ (stands_for if length <= self.hour else np.sign(stands_for))
        windows = float((_sums(self.arrivals, length) > 0).sum())
        return min(windows, float(np.round(missed))), windows


def _sums(values: np.ndarray, length: int) -> np.ndarray:
    return np.add.reduceat(values, np.arange(0, len(values), length))


def _quantile(waits: np.ndarray, requests: int, share: float) -> float:
    """Of `requests`, of which only those in `waits` waited at all."""
    rank = len(waits) - 1 - int((1 - share) * requests)
    return float(np.partition(waits, rank)[rank]) if rank >= 0 else 0.0
