"""Settings of one rule that have been tried as parallel clusters on shared arrivals, and how they rank."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.autoscalers.catalogue import build
from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.metrics import Rollout, compute_metrics, overshoot
from gpusim.evaluation.problem import SCREENED_WINDOWS
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.evaluation.scored_step import Recorded
from gpusim.evaluation.slo import Counts, excess_late, window_steps
from gpusim.settings.rules import RuleSettings
from gpusim.sim.params import HOUR_S
from gpusim.workloads.shapes import DAY_S

MAX_CLUSTERS = 2**14  # One rollout takes at most this many clusters.
ELITES = 8  # A search builds on this many of its best settings.
SCREENING_STRIDE = 4  # Every candidate is screened on every fourth window.
LEADERS = 64  # The best of the screened candidates run on all windows first, and set the bar for the rest.
SLACK = 0.02  # A candidate goes on unless it loses this much more than every elite in the screening.
SHORTLIST = 40  # This many settings get their waits tallied.
MISSES_ON_WORSE_DAYS, MISSES = 0.5, 1.0


class Result(NamedTuple):
    """The totals of one candidate over the draws. Results sort from best to worst."""

    miss: float  # 0 if it passes or there is no SLO; MISSES_ON_WORSE_DAYS; or MISSES + its overshoot
    loss: float  # the bill under an SLO, and otherwise minus the return
    cost: float
    waiting: float  # job-steps
    late: float  # requests, or windows if the SLO has them


class Trials:
    def __init__(self, fit: Scenario, space: Sequence[RuleSettings] = (), by_day: bool = False) -> None:
        """Prepare to try settings on `fit`. With `by_day`, the SLO must also hold over the worse half of the days."""
        self.fit, self.space, self.by_day = fit, space, by_day and isinstance(fit, Span)
        self.rules: list[RuleSettings] = []
        self.results: dict[int, Result] = {}  # The key is an index in `rules`. A dropped candidate has no result.
        self._screened: dict[int, Result] = {}

    def run(self, rules: Sequence[RuleSettings], advance: Advance = ignore) -> None:
        """Try these settings. Where they and the windows are many, hopeless ones are dropped after a few windows."""
        fit, new = self.fit, list(range(len(self.rules), len(self.rules) + len(rules)))
        self.rules += rules
        if not (
            isinstance(fit, Span) and fit.parallel_windows and fit.draws >= SCREENED_WINDOWS and len(new) > 2 * LEADERS
        ):
            self.results |= self._results(fit, new, advance)
            return
        earlier = [index for index in self.order()[:ELITES] if index not in self._screened]
        self._screened |= self._results(fit.every(SCREENING_STRIDE), earlier + new, part_of(advance, 0.4))
        allowed = _allowed_late(fit)
        has_missed = {index for index in new if self._screened[index].late > allowed}
        new.sort(key=self._screened.__getitem__)
        self.results |= self._results(fit, new[:LEADERS], part_of(advance, 0.2))

        elites, others = self.order()[:ELITES], new[LEADERS:]
        if not any(self.results[index].miss for index in elites):
            bar = max(self._screened[index].loss for index in elites)
            others = [i for i in others if i not in has_missed and self._screened[i].loss <= bar + SLACK * abs(bar)]
        self.results |= self._results(fit, others, part_of(advance, 0.4))

    def order(self) -> list[int]:
        """Rank the cheapest that meet the SLO first, and then the nearest. With no SLO, rank by return."""

        def key(index: int) -> tuple[float, ...]:
            result = self.results[index]
            return result.miss, result.waiting * (result.miss >= MISSES), result.loss, index

        return sorted(self.results, key=key)

    def shortlist(self) -> list[int]:
        """Return the elites, and the best trade-offs between cost and waiting."""
        if len(self.rules) <= SHORTLIST:
            return list(range(len(self.rules)))
        known = self._screened if len(self._screened) == len(self.rules) else self.results
        costs, waiting = np.array([(each.cost, each.waiting) for each in known.values()]).T
        front = pareto_front(costs, waiting, SHORTLIST - ELITES)
        return sorted({*self.order()[:ELITES], *np.array(list(known))[front].tolist()})

    def complete(self, indices: list[int]) -> None:
        """Run any of these candidates that the screening dropped on every window after all."""
        self.results |= self._results(self.fit, [index for index in indices if index not in self.results], ignore)

    def results_of(self, rules: list[RuleSettings], scenario: Scenario, advance: Advance = ignore) -> list[Result]:
        results: list[Result] = []
        for run in rollouts(scenario, rules, self.space, COUNTS, advance):
            totals = {name: total.sum(1) for name, total in run.totals.items()}
            miss = late = torch.zeros_like(totals["cost"])
            loss = -totals["return"]
            if scenario.slo:
                metrics = compute_metrics(scenario, run)
                counts = metrics.get("windows_missed", metrics["late_share"] * metrics["arrivals"])  # type: ignore[operator]
                meets, late = (
                    torch.as_tensor(each, device=loss.device) for each in (metrics["meets_objective"], counts)
                )
                miss = MISSES_ON_WORSE_DAYS * (worse_days_overshoot(scenario, run) > 0) if self.by_day else miss
                miss = torch.where(meets, miss, MISSES + overshoot(scenario, run).clamp_min(0))
                loss = totals["cost"] + totals.get("unserved_cost", 0)
            results += map(Result._make, torch.stack([miss, loss, totals["cost"], totals["waiting"], late], 1).tolist())
        return results

    def _results(self, scenario: Scenario, indices: list[int], advance: Advance) -> dict[int, Result]:
        rules = [self.rules[index] for index in indices]
        return dict(zip(indices, self.results_of(rules, scenario, advance), strict=True))


def worse_days_overshoot(span: Scenario, run: Rollout) -> Tensor:
    """Return `overshoot` over the half of the days on which each candidate does worst.

    Other days may be like any of these, so a few calm ones must not make up for the rest.
    """
    target, step_s = span.slo[0], span.model.step_s
    window_s = window_steps(target.window_s or HOUR_S, step_s, span.steps) * step_s

    def by_day(values: Tensor) -> Tensor:
        """Sum [windows, clusters] into [days, candidates]. The first draw of parallel windows is the latest."""
        in_order = values.double().unflatten(1, (-1, span.draws)).flip(2).permute(2, 0, 1).flatten(0, 1)
        days = max(1, min(len(in_order), round(len(in_order) * window_s / DAY_S)))
        return torch.stack([day.sum(0) for day in in_order.tensor_split(days)])

    def worse_half(whole: Tensor, part: Tensor) -> Tensor:
        whole, part = by_day(whole), by_day(part)
        worst = (part / whole.clamp_min(1e-300)).topk(-(-len(whole) // 2), dim=0).indices
        return part.gather(0, worst).sum(0) / whole.gather(0, worst).sum(0).clamp_min(1e-300)

    if target.window_s is None:
        shares = [worse_half(counts.hourly.arrivals, counts.hourly.late) for counts in run.late]
        return excess_late(span.slo, [Counts(torch.ones_like(share), share) for share in shares])
    counts = [each.own for each in run.late]
    return worse_half(counts[0].arrivals > 0, excess_late(span.slo, counts) > 0) - target.miss_share


def _allowed_late(fit: Span) -> float:
    """Return what the SLO allows over the whole span, in the unit of `Result.late`."""
    if not fit.slo:
        return 0.0
    if (target := fit.slo[0]).window_s is None:
        return (1 - target.quantile) * float(fit.arrivals.jobs[fit.warm_up :].sum())
    return target.miss_share * fit.draws * -(-fit.steps // window_steps(target.window_s, fit.model.step_s, fit.steps))


def pareto_front(costs: np.ndarray, waits: np.ndarray, most: int) -> np.ndarray:
    """Return the indices of up to `most` points that no other beats in both, from the cheapest up."""
    by_cost = np.lexsort([waits, costs])
    front = by_cost[np.diff(np.minimum.accumulate(waits[by_cost]), prepend=np.inf) < 0]
    return front[np.unique(np.linspace(0, len(front) - 1, most).round().astype(int))]


def rollouts(
    scenario: Scenario, rules: list[RuleSettings], space: Sequence[RuleSettings], recorded: Recorded, advance: Advance
) -> list[Rollout]:
    at_once, runs = max(1, MAX_CLUSTERS // scenario.draws), []
    for first in range(0, len(rules), at_once):
        batch = rules[first : first + at_once]
        policy = build(batch, scenario.spec, space=space)
        runs.append(rollout(scenario, policy, recorded, len(batch), part_of(advance, len(batch) / len(rules))))
    return runs
