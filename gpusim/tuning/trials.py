"""Settings of one rule that have been tried as parallel clusters on shared arrivals, and how they rank."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.autoscalers.catalogue import build
from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.metrics import Rollout, meets_slo, overshoot
from gpusim.evaluation.problem import SCREENED_WINDOWS
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.evaluation.scored_step import Recorded
from gpusim.evaluation.slo import lateness
from gpusim.settings.rules import RuleSettings
from gpusim.sim.params import HOUR_S

MAX_CLUSTERS = 2**14  # One rollout takes at most this many clusters.
ELITES = 8  # A search builds on this many of its best settings.
SCREENING_STRIDE = 4  # Every candidate is screened on every fourth window.
LEADERS = 128  # This many of the screened candidates go on to all windows.
FIRST_BAR = 0.1  # A search aims at this risk, until the worlds have shown what risk they allow.
FOCUS = 0.2  # In the screening, a bill 5% away from the bar's counts as one that is 1% above the best at its own risk.
RUNG = 0.005  # The rungs of a ladder differ by at least this share of the bill.
# A setting counts as dearer by these shares of its bill, for each changed field and for each scaling in an hour.
FIELD_PRICE, SCALING_PRICE = 0.003, 0.001


class Result(NamedTuple):
    """The totals of one candidate over the draws."""

    risk: float  # It is 0 without an SLO. `risk_of` defines it.
    waiting: float  # job-steps
    loss: float  # the bill under an SLO, and otherwise minus the return
    cost: float


class Trials:
    def __init__(
        self, fit: Scenario, space: Sequence[RuleSettings] = (), changes: Callable[[RuleSettings], int] | None = None
    ) -> None:
        """Prepare to try settings on `fit`. If `changes` counts a setting's changed fields, plain ones win ties."""
        self.fit, self.space, self.changes = fit, space, changes
        self.bar = 0.0 if fit.conditions is None else FIRST_BAR  # Settings up to this risk rank by their loss alone.
        self.rules: list[RuleSettings] = []
        self.results: dict[int, Result] = {}  # The key is an index in `rules`. A dropped candidate has no result.
        self._screened: dict[int, Result] = {}

    def run(self, rules: Sequence[RuleSettings], advance: Advance = ignore) -> None:
        """Try these settings. Where they and the windows are many, hopeless ones are dropped after a few windows."""
        fit, new = self.fit, list(range(len(self.rules), len(self.rules) + len(rules)))
        self.rules += rules
        if isinstance(fit, Span) and fit.parallel_windows and fit.draws >= SCREENED_WINDOWS and len(new) > LEADERS:
            self._screened |= self._results(fit.every(SCREENING_STRIDE), new, advance := part_of(advance, 0.5))
            new = sorted(new, key=_gaps(self._screened, self.bar).__getitem__)[:LEADERS]
        self.results |= self._results(fit, new, advance)

    def order(self) -> list[int]:
        """Rank the cheapest within the bar first, and then the nearest to it."""
        return sorted(self.results, key=lambda index: (_rank(self.results[index], self.bar), index))

    def ladder(self) -> list[int]:
        """Return the candidates that are safer than all cheaper ones, from the cheapest up."""
        rungs: list[int] = []
        for index in sorted(self.results, key=lambda index: (self.results[index].loss, index)):
            if not rungs or self.results[index][:2] < self.results[rungs[-1]][:2]:
                rungs.append(index)
        losses = np.log([max(self.results[index].loss, 1e-300) for index in rungs]) // RUNG
        is_safe = np.array([self.results[index].risk <= self.bar for index in rungs])
        is_kept = np.append(np.diff(losses) > 0, True) | np.append(is_safe[0], np.diff(is_safe))
        return [index for index, keep in zip(rungs, is_kept, strict=True) if keep]

    def trade_offs(self, most: int) -> list[int]:
        """Return the best trade-offs between cost and waiting."""
        known = self._screened if len(self._screened) == len(self.rules) else self.results
        costs, waiting = np.array([(each.cost, each.waiting) for each in known.values()]).T
        return [list(known)[place] for place in pareto_front(costs, waiting, most)]

    def results_of(self, rules: Sequence[RuleSettings], scenario: Scenario, advance: Advance = ignore) -> list[Result]:
        rows: list[list[float]] = []
        for run in rollouts(scenario, rules, self.space, COUNTS, advance):
            totals = {name: total.sum(1) for name, total in run.totals.items()}
            loss = totals["cost"] + totals.get("unserved_cost", 0) if scenario.slo else -totals["return"]
            if self.changes is not None:
                hourly = totals["scaling_actions"] / (totals["steps"] * (scenario.model.step_s / HOUR_S))
                changes = loss.new_tensor([self.changes(rule) for rule in rules[len(rows) :][: len(loss)]])
                loss = loss + totals["cost"] * (FIELD_PRICE * changes + SCALING_PRICE * hourly)
            rows += torch.stack([risk_of(scenario, run), totals["waiting"], loss, totals["cost"]], 1).tolist()
        return list(map(Result._make, rows))

    def _results(self, scenario: Scenario, indices: list[int], advance: Advance) -> dict[int, Result]:
        rules = [self.rules[index] for index in indices]
        return dict(zip(indices, self.results_of(rules, scenario, advance), strict=True))


def risk_of(scenario: Scenario, run: Rollout) -> Tensor:
    """Return how far each candidate misses the SLO, or under perturbed conditions a smooth share of missed windows.

    The smooth share still tells safe settings apart, and one hopeless window does not outweigh all the others.
    """
    if not scenario.slo:
        return torch.zeros_like(run.totals["cost"][:, 0])
    broke = ~scenario.stayed_up(run.totals["out_of_budget"].mean(1))
    if scenario.conditions is None:
        return torch.where(meets_slo(scenario, run), 0.0, overshoot(scenario, run).clamp_min(0) + broke)
    counts = [each.own for each in run.late]
    squared, arrivals = lateness(scenario.slo, counts).square(), counts[0].arrivals
    weights = arrivals if scenario.slo[0].window_s is None else (arrivals > 0).double()
    missed, total = (run.by_draw(each.sum(0)).sum(1) for each in (weights * squared / (1 + squared), weights))
    return missed / total.clamp_min(1e-300) + broke


def _rank(result: Result, bar: float) -> tuple[float, ...]:
    return (0.0, 0.0, result.loss) if result.risk <= bar else result[:3]


def _gaps(results: dict[int, Result], bar: float) -> dict[int, float]:
    """Return how much dearer each is than the cheapest at its own risk, plus a little for being far from the bar."""
    at_bar, cheapest, gaps = min(results.values(), key=lambda each: _rank(each, bar)).loss, np.inf, {}
    for index in sorted(results, key=lambda index: (results[index].risk, results[index].loss)):
        cheapest = min(cheapest, loss := results[index].loss)
        gaps[index] = loss - cheapest + FOCUS * abs(cheapest - at_bar)
    return gaps


def pareto_front(costs: np.ndarray, waits: np.ndarray, most: int) -> np.ndarray:
    """Return the indices of up to `most` points that no other beats in both, from the cheapest up."""
    by_cost = np.lexsort([waits, costs])
    front = by_cost[np.diff(np.minimum.accumulate(waits[by_cost]), prepend=np.inf) < 0]
    return front[np.unique(np.linspace(0, len(front) - 1, most).round().astype(int))]


def rollouts(
    scenario: Scenario,
    rules: Sequence[RuleSettings],
    space: Sequence[RuleSettings],
    recorded: Recorded,
    advance: Advance = ignore,
) -> list[Rollout]:
    at_once, runs = max(1, MAX_CLUSTERS // scenario.draws), []
    for first in range(0, len(rules), at_once):
        batch = rules[first : first + at_once]
        policy = build(batch, scenario.spec, space=space)
        runs.append(rollout(scenario, policy, recorded, len(batch), part_of(advance, len(batch) / len(rules))))
    return runs
