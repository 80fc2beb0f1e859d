"""Search the settings of a rule on the fit part."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from scipy.stats import qmc

from gpusim.autoscalers.catalogue import build, settings_at
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import COUNTS, RETURNS, rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.evaluation.scores import overshoot
from gpusim.policy.codec import Codec
from gpusim.policy.trivial import ConstantPolicy
from gpusim.runtime import derive_seed
from gpusim.settings.rules import QueueSettings, RuleSettings, StaticSettings
from gpusim.sim.supply.prices import can_lose_gpus
from gpusim.tuning.choice import Tuned, choose
from gpusim.tuning.trials import ELITES, Trials

GRID = 32
SPREAD = 0.12  # of the second round around the elites, in the unit cube
NEIGHBOURS, NEIGHBOUR_SPREAD = 8, 0.02  # about 4% in the target
STAFFING_DEVIATIONS = 3
OneNumber = StaticSettings | QueueSettings


def tune(
    problem: Problem, base: RuleSettings, advance: Advance = ignore, writable: Callable[[Any], Any] = lambda rule: rule
) -> Tuned:
    """Every autoscaler gets the same effort: half of it spread evenly, with `base` itself, and half near the best.

    With a margin, the search runs on a fleet that has lost that share of its capacity. `writable` gives the nearest
    settings that the user's file can hold.
    """
    if isinstance(base, OneNumber):
        return _tune_one_number(problem, base, advance)
    searched, params, candidates = problem.with_margin, problem.spec.params, problem.settings.tune.candidates
    peak = _peak_gpus(searched.fit)

    def at(points: np.ndarray) -> list[RuleSettings]:
        return [writable(settings_at(base, point, params, peak)) for point in points.clip(0, 1).tolist()]

    trials = Trials(searched.search, [base, *at(np.outer([0, 1], np.ones(DIMENSIONS)))], problem.margin > 0)
    rng = np.random.default_rng(derive_seed(problem.settings.eval_seed, "tuning"))
    spread = qmc.Halton(DIMENSIONS, seed=rng).random(candidates // 2 - 1)
    trials.run([*at(spread), base], part_of(advance, 0.3))

    elites = spread[[index for index in trials.order() if index < len(spread)][:ELITES]]
    count = candidates - len(trials.rules)
    steps = rng.normal(0, SPREAD, (count, DIMENSIONS)) * rng.uniform(0.2, 1.5, (count, 1))
    near = (elites[np.arange(count) % len(elites)] + steps).clip(0, 1)
    trials.run(at(near), part_of(advance, 0.4))

    points, offsets = [*spread, None, *near], rng.normal(0, NEIGHBOUR_SPREAD, (NEIGHBOURS // 2, DIMENSIONS))

    def neighbours(index: int) -> list[RuleSettings]:
        return [] if (point := points[index]) is None else at(point + np.concatenate([offsets, -offsets]))

    return choose(problem, problem.search, trials, neighbours, part_of(advance, 0.3))


def try_one(problem: Problem, rule: RuleSettings) -> Tuned:
    """Rank given settings as if a search had found them."""
    fit, searched = (
        each.fit if isinstance(rule, OneNumber) else each.search for each in (problem, problem.with_margin)
    )
    trials = Trials(searched, by_day=problem.margin > 0)
    trials.run([rule])
    return choose(problem, fit, trials)


def best_number(fit: Scenario, base: OneNumber) -> RuleSettings:
    """The same search as `tune` without an objective, but with no figures besides the return."""

    def best_of(rules: list[RuleSettings]) -> RuleSettings:
        policy = build(rules, fit.params, fit.runtime.device)
        return rules[int(rollout(fit, policy, RETURNS, len(rules)).totals["return"].mean(1).argmax())]

    return _narrow(fit, base, best_of)


def best_constant(fit: Scenario, codec: Codec) -> ConstantPolicy:
    """The one action that earns the most in every state, of an agent's levels and the points between them."""
    actions = torch.linspace(-1, 1, 2 * codec.levels - 1, device=fit.runtime.device)[:, None]
    returns = rollout(fit, ConstantPolicy(codec, actions), RETURNS, len(actions)).totals["return"].mean(1)
    return ConstantPolicy(codec, actions[returns.argmax()])


def _tune_one_number(problem: Problem, base: OneNumber, advance: Advance) -> Tuned:
    trials = Trials(problem.with_margin.fit, by_day=problem.margin > 0)

    def best_of(rules: list[RuleSettings]) -> RuleSettings:
        trials.run(rules)
        return next(trials.rules[index] for index in trials.order() if trials.rules[index] in rules)

    _narrow(trials.fit, base, best_of)
    return choose(problem, problem.fit, trials, advance=advance)


def narrowed(low: int, high: int, best_of: Callable[[list[int]], int]) -> int:
    """Search a grid, then the cells beside its best point, until the grid holds every whole number left.

    `best_of` gives an index.
    """
    while True:
        grid: list[int] = np.unique(np.linspace(low, high, GRID).round().astype(int)).tolist()
        best = best_of(grid)
        if len(grid) == high - low + 1:
            return grid[best]
        low, high = grid[max(best - 1, 0)], grid[min(best + 1, len(grid) - 1)]


def _narrow(fit: Scenario, base: OneNumber, best_of: Callable[[list[RuleSettings]], RuleSettings]) -> RuleSettings:
    (key,) = dataclasses.asdict(base)

    def rules_with(values: list[int]) -> list[RuleSettings]:
        return [type(base)(**{key: value}) for value in values]

    low = fit.params.supply.min_gpus if isinstance(base, StaticSettings) else 0
    best = narrowed(low, _peak_gpus(fit), lambda grid: (rules := rules_with(grid)).index(best_of(rules)))
    return rules_with([best])[0]


def _peak_gpus(fit: Scenario) -> int:
    """The largest fixed fleet worth trying. An objective may need more than the peak: square-root staffing."""
    supply, slots = fit.params.supply, fit.peak_slots()
    if fit.objective and isinstance(fit, Span):
        slots = (slots + STAFFING_DEVIATIONS * math.sqrt(slots)) / float(fit.params.capacity)
    peak = max(supply.min_gpus, min(supply.max_gpus, math.ceil(slots / fit.params.service.slots)))
    if not (fit.objective and (fit.spec.scoring.tokens or can_lose_gpus(fit.params))):
        return peak
    # Tokens slow down long before a replica is full, and spot may be missing, so it can need many times the peak.
    sizes = np.unique(np.geomspace(max(1, peak), supply.max_gpus, GRID).round().astype(int)).tolist()
    policy = build([StaticSettings(gpus=size) for size in sizes], fit.params, fit.runtime.device)
    meets = (overshoot(fit, rollout(fit, policy, COUNTS, len(sizes))) <= 0).tolist()
    return int(sizes[min(meets.index(True) + 1, len(sizes) - 1)] if any(meets) else supply.max_gpus)
