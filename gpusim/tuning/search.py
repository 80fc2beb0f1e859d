"""Try many settings of a rule as parallel clusters on shared arrivals, and keep the best."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from scipy.stats import qmc

from gpusim.autoscalers.catalogue import build
from gpusim.evaluation.rollout import rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.scores import figures_of, meets_objective
from gpusim.runtime import derive_seed
from gpusim.settings.rules import QueueSettings, Rule, StaticSettings
from gpusim.tuning.spaces import DIMENSIONS, settings_at

GRID = 32
CLASSIC_EPISODES = 64  # for the autoscalers; rules with one setting afford all the fit episodes
MAX_CLUSTERS = 2**14  # in one rollout that tallies waits
ELITES, SPREAD = 8, 0.12
FRONTIER_POINTS = 40


@dataclasses.dataclass(frozen=True)
class Tuned:
    rule: Rule
    rank: tuple[float, float]  # lower is better, and comparable between rules
    fit: dict[str, Any]  # the chosen settings' figures on the fit part
    tried: int
    frontier: list[tuple[float, float]]  # (cost, p95 wait) on the fit part


class _Trials:
    def __init__(self, fit: Scenario, objective_s: float | None) -> None:
        self.fit, self.objective_s = fit, objective_s
        self.rules: list[Rule] = []
        self.figures: dict[str, np.ndarray] = {}

    def run(self, rules: Sequence[Rule]) -> None:
        fit, at_once = self.fit, max(1, MAX_CLUSTERS // self.fit.draws)
        for start in range(0, len(rules), at_once):
            batch = rules[start : start + at_once]
            result = rollout(fit, build(batch, fit.params, fit.runtime.device), candidates=len(batch))
            for name, values in figures_of(fit, result, None).items():
                if values is not None:
                    self.figures[name] = np.append(self.figures.get(name, []), values)
            self.rules += batch

    def ranks(self) -> np.ndarray:
        """[trials, 2]. With an objective: the cheapest that meet it, then the rest by their wait. Else by return."""
        figures, is_classic = self.figures, self.fit.params.is_classic
        if self.objective_s is None:
            return np.stack([np.zeros(len(self.rules)), -figures["return_mean"]], 1)
        misses = ~meets_objective(figures, self.objective_s, is_classic)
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
        fit["meets_objective"] = None if self.objective_s is None else first == 0
        return Tuned(
            self.rules[best], (first, second), fit, len(self.rules), [(float(costs[i]), float(waits[i])) for i in front]
        )


def tune(fit: Scenario, base: Rule, candidates: int, objective_s: float | None, seed: int) -> Tuned:
    """Every autoscaler gets the same effort: half of it spread evenly, with `base` itself, and half near the best."""
    params, peak = fit.params, _peak_gpus(fit)
    if isinstance(base, StaticSettings | QueueSettings):
        return _tune_one_number(_Trials(fit, objective_s), base, peak)
    trials = _Trials(fit.first(CLASSIC_EPISODES) if params.is_classic else fit, objective_s)
    rng = np.random.default_rng(derive_seed(seed, "tuning"))
    points = qmc.Halton(DIMENSIONS, seed=rng).random(candidates // 2 - 1)
    trials.run([*(settings_at(base, point.tolist(), params, peak) for point in points), base])
    elites = points[[index for index in trials.order() if index < len(points)][:ELITES]]
    count = candidates - len(trials.rules)
    steps = rng.normal(0, SPREAD, (count, DIMENSIONS)) * rng.uniform(0.2, 1.5, (count, 1))
    nearby = (elites[np.arange(count) % len(elites)] + steps).clip(0, 1)
    trials.run([settings_at(base, point.tolist(), params, peak) for point in nearby])
    return trials.result()


def best_number(fit: Scenario, base: StaticSettings | QueueSettings) -> Rule:
    """The same search as `tune` without an objective, but by return alone, which is several times faster."""

    def best_of(rules: list[Rule]) -> Rule:
        policy = build(rules, fit.params, fit.runtime.device)
        return rules[int(rollout(fit, policy, candidates=len(rules), details=False).totals["return"].mean(1).argmax())]

    return _narrow(base, fit.params.min_gpus, _peak_gpus(fit), best_of)


def _tune_one_number(trials: _Trials, base: StaticSettings | QueueSettings, peak: int) -> Tuned:
    def best_of(rules: list[Rule]) -> Rule:
        trials.run(rules)
        return next(trials.rules[index] for index in trials.order() if trials.rules[index] in rules)

    _narrow(base, trials.fit.params.min_gpus, peak, best_of)
    return trials.result()


def _narrow(base: StaticSettings | QueueSettings, low: int, high: int, best_of: Callable[[list[Rule]], Rule]) -> Rule:
    """Search a grid, then the cells beside its best point, until the grid holds every whole number left."""
    (key,) = dataclasses.asdict(base)
    low = low if isinstance(base, StaticSettings) else 0
    while True:
        grid = np.unique(np.linspace(low, high, GRID).round().astype(int)).tolist()
        rules: list[Rule] = [dataclasses.replace(base, **{key: value}) for value in grid]
        best = rules.index(best_of(rules))
        if len(grid) == high - low + 1:
            return rules[best]
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]


def _peak_gpus(fit: Scenario) -> int:
    params = fit.params
    peak = fit.arrivals.max() if params.is_classic else fit.offered_work.max()
    return max(params.min_gpus, min(params.max_gpus, math.ceil(peak / params.slots)))
