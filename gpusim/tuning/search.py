"""Search the settings of a rule on the fit part."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from scipy.stats import qmc

from gpusim.autoscalers.catalogue import build, settings_at
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.metrics import overshoot
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import COUNTS, RETURNS, rollout
from gpusim.evaluation.scenario import Scenario, Span
from gpusim.policy.codec import Codec
from gpusim.policy.trivial import ConstantPolicy
from gpusim.runtime import derive_seed
from gpusim.settings.rules import QueueSettings, RuleSettings, StaticSettings
from gpusim.tuning.choice import Shortlist, Tuned, confirm, shortlist
from gpusim.tuning.trials import ELITES, Trials

GRID = 32
SPREAD = 0.12  # The second round spreads this far around the elites, in the unit cube.
NEIGHBOURS, NEIGHBOUR_SPREAD = 8, 0.02  # Neighbours differ by about 4% in the target.
STAFFING_DEVIATIONS = 3
OneNumber = StaticSettings | QueueSettings


def search(
    problem: Problem, base: RuleSettings, advance: Advance = ignore, writable: Callable[[Any], Any] = lambda rule: rule
) -> Shortlist:
    """Search with the same effort for every rule: half of it spread evenly, with `base` itself, and half near the best.

    With a margin, the search runs on a fleet that has lost that share of its capacity. `writable` gives the nearest
    settings that the user's file can hold.
    """
    if isinstance(base, OneNumber):
        return _search_one_number(problem, base, advance)
    searched, candidates = problem.with_margin, problem.settings.tune.candidates
    peak = _peak_gpus(searched.fit)

    def at(points: np.ndarray) -> list[RuleSettings]:
        return [writable(settings_at(base, point, problem.spec, peak)) for point in points.clip(0, 1).tolist()]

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

    return shortlist(problem, problem.search, trials, neighbours, part_of(advance, 0.3))


def try_one(problem: Problem, rule: RuleSettings, space: Sequence[RuleSettings] = ()) -> Tuned:
    """Rank given settings as if a search had found them."""
    fit, searched = (
        each.fit if isinstance(rule, OneNumber) else each.search for each in (problem, problem.with_margin)
    )
    trials = Trials(searched, space, by_day=problem.margin > 0)
    trials.run([rule])
    return confirm(problem, shortlist(problem, fit, trials))


def best_number(fit: Scenario, base: OneNumber) -> RuleSettings:
    """Return the number with the highest return, without computing any other metric."""

    def best_of(rules: list[RuleSettings]) -> RuleSettings:
        policy = build(rules, fit.spec)
        return rules[int(rollout(fit, policy, RETURNS, len(rules)).totals["return"].mean(1).argmax())]

    return _narrow(fit, base, best_of)


def best_constant(fit: Scenario, codec: Codec) -> ConstantPolicy:
    """Return the one action that earns the most, of an agent's levels and the points between them."""
    actions = torch.linspace(-1, 1, 2 * codec.levels - 1, device=fit.runtime.device)[:, None]
    returns = rollout(fit, ConstantPolicy(codec, actions), RETURNS, len(actions)).totals["return"].mean(1)
    return ConstantPolicy(codec, actions[returns.argmax()])


def _search_one_number(problem: Problem, base: OneNumber, advance: Advance) -> Shortlist:
    trials = Trials(problem.with_margin.fit, by_day=problem.margin > 0)

    def best_of(rules: list[RuleSettings]) -> RuleSettings:
        trials.run(rules)
        return next(trials.rules[index] for index in trials.order() if trials.rules[index] in rules)

    _narrow(trials.fit, base, best_of)
    return shortlist(problem, problem.fit, trials, advance=advance)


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

    low = fit.model.supply.min_gpus if isinstance(base, StaticSettings) else 0
    best = narrowed(low, _peak_gpus(fit), lambda grid: (rules := rules_with(grid)).index(best_of(rules)))
    return rules_with([best])[0]


def _peak_gpus(fit: Scenario) -> int:
    """Return the largest fixed fleet worth trying. Under an SLO it adds square-root staffing to the peak."""
    supply, slots = fit.model.supply, fit.peak_slots()
    if fit.slo and isinstance(fit, Span):
        slots = (slots + STAFFING_DEVIATIONS * math.sqrt(slots)) / fit.spec.nominal.capacity
    peak = max(supply.min_gpus, min(supply.max_gpus, math.ceil(slots / fit.model.service.slots)))
    if not (fit.slo and (fit.model.service.slows_under_load or supply.can_lose_gpus)):
        return peak
    # Where latency rises long before a replica is full, or spot may be missing, many times the peak can be needed.
    sizes = np.unique(np.geomspace(max(1, peak), supply.max_gpus, GRID).round().astype(int)).tolist()
    policy = build([StaticSettings(gpus=size) for size in sizes], fit.spec)
    meets = (overshoot(fit, rollout(fit, policy, COUNTS, len(sizes))) <= 0).tolist()
    return int(sizes[min(meets.index(True) + 1, len(sizes) - 1)] if any(meets) else supply.max_gpus)
