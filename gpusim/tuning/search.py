"""Try many settings of a rule as parallel clusters on shared arrivals, and keep the best."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc

from gpusim.autoscalers.catalogue import build
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import FIGURES, RETURNS, rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.scores import figures_of
from gpusim.runtime import derive_seed
from gpusim.settings.rules import QueueSettings, RuleSettings, StaticSettings
from gpusim.tuning.spaces import DIMENSIONS, settings_at

GRID = 32
MAX_CLUSTERS = 2**14  # in one rollout that tallies waits
ELITES, SPREAD = 8, 0.12
FRONTIER_POINTS = 40


@dataclasses.dataclass(frozen=True)
class Tuned:
    rule: RuleSettings
    rank: tuple[float, float]  # lower is better, and comparable between rules
    fit: dict[str, Any]  # the chosen settings' figures on the fit part
    tried: int
    frontier: list[tuple[float, float]]  # (cost, p95 wait) on the fit part


class _Trials:
    def __init__(self, fit: Scenario, space: Sequence[RuleSettings] = ()) -> None:
        self.fit, self.space = fit, space
        self.rules: list[RuleSettings] = []
        self.figures: dict[str, np.ndarray] = {}

    def run(self, rules: Sequence[RuleSettings]) -> None:
        fit, at_once = self.fit, max(1, MAX_CLUSTERS // self.fit.draws)
        for start in range(0, len(rules), at_once):
            batch = rules[start : start + at_once]
            result = rollout(fit, build(batch, fit.params, fit.runtime.device, space=self.space), FIGURES, len(batch))
            for name, values in figures_of(fit, result).items():
                if values is not None:
                    self.figures[name] = np.append(self.figures.get(name, []), values)
            self.rules += batch

    def ranks(self) -> np.ndarray:
        """[trials, 2]. With an objective: the cheapest that meet it, then the rest by their wait. Else by return."""
        figures = self.figures
        if not self.fit.objective:
            return np.stack([np.zeros(len(self.rules)), -figures["return_mean"]], 1)
        misses = figures["meets_objective"] == 0
        return np.stack([misses * (1 + figures["wait_p95_s"]), figures["cost"] + figures.get("unserved_cost", 0)], 1)

    def order(self) -> np.ndarray:
        return np.lexsort(self.ranks().T[::-1])

    def result(self) -> Tuned:
        best = self.order()[0]
        costs, waits = self.figures.get("cost_per_30_days", self.figures["cost"]), self.figures["wait_p95_s"]
        by_cost = np.lexsort([waits, costs])
        front = by_cost[np.diff(np.minimum.accumulate(waits[by_cost]), prepend=np.inf) < 0]
        front = front[np.unique(np.linspace(0, len(front) - 1, FRONTIER_POINTS).round().astype(int))]
        fit: dict[str, Any] = {name: float(values[best]) for name, values in self.figures.items()}
        first, second = self.ranks()[best].tolist()
        fit["meets_objective"] = first == 0 if self.fit.objective else None
        return Tuned(
            self.rules[best], (first, second), fit, len(self.rules), [(float(costs[i]), float(waits[i])) for i in front]
        )


def try_one(problem: Problem, rule: RuleSettings) -> Tuned:
    """Rank given settings as if a search had found them."""
    trials = _Trials(problem.fit if isinstance(rule, StaticSettings | QueueSettings) else problem.search)
    trials.run([rule])
    return trials.result()


def tune(problem: Problem, base: RuleSettings) -> Tuned:
    """Every autoscaler gets the same effort: half of it spread evenly, with `base` itself, and half near the best."""
    fit, candidates = problem.fit, problem.settings.tune.candidates
    params, peak = fit.params, _peak_gpus(fit)
    if isinstance(base, StaticSettings | QueueSettings):
        return _tune_one_number(_Trials(fit), base, peak)
    trials = _Trials(problem.search, [base, *(settings_at(base, [end] * DIMENSIONS, params, peak) for end in (0, 1))])
    rng = np.random.default_rng(derive_seed(problem.settings.seed, "tuning"))
    points = qmc.Halton(DIMENSIONS, seed=rng).random(candidates // 2 - 1)
    trials.run([*(settings_at(base, point.tolist(), params, peak) for point in points), base])
    elites = points[[index for index in trials.order() if index < len(points)][:ELITES]]
    count = candidates - len(trials.rules)
    steps = rng.normal(0, SPREAD, (count, DIMENSIONS)) * rng.uniform(0.2, 1.5, (count, 1))
    nearby = (elites[np.arange(count) % len(elites)] + steps).clip(0, 1)
    trials.run([settings_at(base, point.tolist(), params, peak) for point in nearby])
    return trials.result()


def best_number(fit: Scenario, base: StaticSettings | QueueSettings) -> RuleSettings:
    """The same search as `tune` without an objective, but by return alone, which is several times faster."""

    def best_of(rules: list[RuleSettings]) -> RuleSettings:
        policy = build(rules, fit.params, fit.runtime.device)
        return rules[int(rollout(fit, policy, RETURNS, len(rules)).totals["return"].mean(1).argmax())]

    return _narrow(base, fit.params.supply.min_gpus, _peak_gpus(fit), best_of)


def _tune_one_number(trials: _Trials, base: StaticSettings | QueueSettings, peak: int) -> Tuned:
    def best_of(rules: list[RuleSettings]) -> RuleSettings:
        trials.run(rules)
        return next(trials.rules[index] for index in trials.order() if trials.rules[index] in rules)

    _narrow(base, trials.fit.params.supply.min_gpus, peak, best_of)
    return trials.result()


def _narrow(
    base: StaticSettings | QueueSettings, low: int, high: int, best_of: Callable[[list[RuleSettings]], RuleSettings]
) -> RuleSettings:
    """Search a grid, then the cells beside its best point, until the grid holds every whole number left."""
    (key,) = dataclasses.asdict(base)
    low = low if isinstance(base, StaticSettings) else 0
    while True:
        grid = np.unique(np.linspace(low, high, GRID).round().astype(int)).tolist()
        rules: list[RuleSettings] = [dataclasses.replace(base, **{key: value}) for value in grid]
        best = rules.index(best_of(rules))
        if len(grid) == high - low + 1:
            return rules[best]
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]


def _peak_gpus(fit: Scenario) -> int:
    params = fit.params
    return max(params.supply.min_gpus, min(params.supply.max_gpus, math.ceil(fit.peak_slots() / params.service.slots)))
