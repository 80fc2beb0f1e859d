"""Settings of one rule that have been tried as parallel clusters on shared arrivals, and how they rank."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusim.autoscalers.catalogue import build
from gpusim.evaluation.rollout import COUNTS, FIGURES, Rollout, rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.evaluation.scored_step import Wanted
from gpusim.evaluation.scores import figures_of, overshoot
from gpusim.progress import Advance, ignore, part_of
from gpusim.settings.rules import RuleSettings

MAX_CLUSTERS = 2**14  # in one rollout
ELITES = 8  # the best few, which a search builds on
SCREENING_STRIDE = 4  # every candidate runs on every fourth window
LEADERS = 64  # of those, this many run on all windows first, and set the bar for the rest
SLACK = 0.02  # a candidate goes on unless it loses this much more than every elite in the screening
SHORTLIST = 40  # settings that get their waits tallied


@dataclasses.dataclass(frozen=True)
class Tuned:
    rule: RuleSettings
    rank: tuple[float, float]  # lower is better, and comparable between rules
    fit: dict[str, Any]  # the chosen settings' figures on the fit part
    tried: int
    frontier: list[tuple[float, float]]  # (cost, p95 wait) on the fit part


class Result(NamedTuple):
    """Of one candidate, totalled over the draws. Results sort from best to worst."""

    miss: float  # 0 if the objective is met or there is none; otherwise 1 + the share of requests too many are late
    loss: float  # the bill under an objective, and otherwise minus the return
    cost: float
    waiting: float  # job-steps
    late: float  # requests


class Trials:
    def __init__(self, fit: Scenario, space: Sequence[RuleSettings] = ()) -> None:
        self.fit, self.space = fit, space
        self.rules: list[RuleSettings] = []
        self.results: dict[int, Result] = {}  # by index in `rules`. A candidate that was dropped has none
        self._screened: dict[int, Result] = {}

    def run(self, rules: Sequence[RuleSettings], advance: Advance = ignore) -> None:
        """Where there are many candidates and many windows, hopeless candidates are dropped after a few windows."""
        fit, new = self.fit, list(range(len(self.rules), len(self.rules) + len(rules)))
        self.rules += rules
        if not (isinstance(fit, Span) and fit.parallel_windows and fit.draws >= 8 and len(new) > 2 * LEADERS):
            self.results |= self._results(fit, new, advance)
            return
        earlier = [index for index in self.order()[:ELITES] if index not in self._screened]
        self._screened |= self._results(fit.every(SCREENING_STRIDE), earlier + new, part_of(advance, 0.4))
        allowed_late = (1 - fit.objective[0].quantile) * fit.arrivals.jobs[fit.warm_up :].sum() if fit.objective else 0
        has_missed = {index for index in new if self._screened[index].late > allowed_late}
        new.sort(key=self._screened.__getitem__)
        self.results |= self._results(fit, new[:LEADERS], part_of(advance, 0.2))

        elites, others = self.order()[:ELITES], new[LEADERS:]
        if not any(self.results[index].miss for index in elites):
            bar = max(self._screened[index].loss for index in elites)
            others = [i for i in others if i not in has_missed and self._screened[i].loss <= bar + SLACK * abs(bar)]
        self.results |= self._results(fit, others, part_of(advance, 0.4))

    def order(self) -> list[int]:
        """Best first: the cheapest that meet the objective, and then the nearest; with no objective, by return."""

        def key(index: int) -> tuple[float, ...]:
            result = self.results[index]
            return result.miss, result.waiting * bool(result.miss), result.loss, index

        return sorted(self.results, key=key)

    def best(self, advance: Advance = ignore) -> Tuned:
        """Score a shortlist in full: the elites, and the best trade-offs between cost and waiting."""
        shortlist = list(range(len(self.rules)))
        if len(shortlist) > SHORTLIST:
            known = self._screened if len(self._screened) == len(self.rules) else self.results
            costs, waiting = np.array([(each.cost, each.waiting) for each in known.values()]).T
            front = pareto_front(costs, waiting, SHORTLIST - ELITES)
            shortlist = sorted({*self.order()[:ELITES], *np.array(list(known))[front].tolist()})
        return score_in_full(self.fit, [self.rules[index] for index in shortlist], self.space, advance, len(self.rules))

    def _results(self, scenario: Scenario, indices: list[int], advance: Advance) -> dict[int, Result]:
        results: list[Result] = []
        for run in _rollouts(scenario, [self.rules[index] for index in indices], self.space, COUNTS, advance):
            totals = {name: total.sum(1) for name, total in run.totals.items()}
            miss = late = torch.zeros_like(totals["cost"])
            loss = -totals["return"]
            if scenario.objective:
                meets = torch.as_tensor(figures_of(scenario, run)["meets_objective"], device=loss.device)
                miss = ~meets * (1 + overshoot(scenario, run).clamp_min(0))
                loss, late = (
                    totals["cost"] + totals.get("unserved_cost", 0),
                    run.late[0].late.sum(0).view(len(miss), -1).sum(1),
                )
            results += map(Result._make, torch.stack([miss, loss, totals["cost"], totals["waiting"], late], 1).tolist())
        return dict(zip(indices, results, strict=True))


def score_in_full(
    fit: Scenario,
    rules: list[RuleSettings],
    space: Sequence[RuleSettings] = (),
    advance: Advance = ignore,
    tried: int = 1,
) -> Tuned:
    """The best of `rules`. Of those that miss the objective, the one with the lowest p95 wait ranks first."""
    batches = [figures_of(fit, run) for run in _rollouts(fit, rules, space, FIGURES, advance)]
    figures = {
        name: np.concatenate([batch[name] for batch in batches])
        for name, each in batches[0].items()
        if each is not None
    }
    ranks = np.stack([np.zeros(len(rules)), -figures["return_mean"]])
    if fit.objective:
        bills = figures["cost"] + figures.get("unserved_cost", 0)
        ranks = np.stack([~figures["meets_objective"] * (1 + figures["wait_p95_s"]), bills])
    best = np.lexsort(ranks[::-1])[0]
    costs, waits = figures.get("cost_per_30_days", figures["cost"]), figures["wait_p95_s"]
    frontier = [(float(costs[index]), float(waits[index])) for index in pareto_front(costs, waits, SHORTLIST)]
    chosen = {"meets_objective": None} | {name: values[best].item() for name, values in figures.items()}
    return Tuned(rules[best], (float(ranks[0, best]), float(ranks[1, best])), chosen, tried, frontier)


def pareto_front(costs: np.ndarray, waits: np.ndarray, most: int) -> np.ndarray:
    """The indices of up to `most` points that no other beats in both, from the cheapest up."""
    by_cost = np.lexsort([waits, costs])
    front = by_cost[np.diff(np.minimum.accumulate(waits[by_cost]), prepend=np.inf) < 0]
    return front[np.unique(np.linspace(0, len(front) - 1, most).round().astype(int))]


def _rollouts(
    scenario: Scenario, rules: list[RuleSettings], space: Sequence[RuleSettings], wanted: Wanted, advance: Advance
) -> list[Rollout]:
    at_once, rollouts = max(1, MAX_CLUSTERS // scenario.draws), []
    for first in range(0, len(rules), at_once):
        batch = rules[first : first + at_once]
        policy = build(batch, scenario.params, scenario.runtime.device, space=space)
        rollouts.append(rollout(scenario, policy, wanted, len(batch), part_of(advance, len(batch) / len(rules))))
    return rollouts
