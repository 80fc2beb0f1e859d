"""From the settings that a search tried to the one that it recommends. Only the fit part is looked at."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache

import numpy as np

from gpusim.autoscalers.catalogue import build
from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.events import replay
from gpusim.evaluation import Metrics, final_metrics
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.evaluation.rollout import FIGURES
from gpusim.evaluation.scenario import Purchase, Scenario
from gpusim.evaluation.scores import figures_of
from gpusim.settings.rules import RuleSettings
from gpusim.tuning.trials import MISSES, MISSES_ON_WORSE_DAYS, SHORTLIST, Trials, pareto_front, rollouts

Neighbours = Callable[[int], list[RuleSettings]]  # of a candidate, by its index; none if it is not from the search
PASSING_NEIGHBOURS = 0.75
NEIGHBOUR_ROUNDS, ROUND_SIZE = 3, 12  # this many of the cheapest have their neighbours tried


class Holds(IntEnum):
    """How far a choice meets the objective on the fit part. Lower is better."""

    FULLY = 0  # with the margin, and on the worse half of the days too
    WITH_MARGIN = 1
    WITHOUT_MARGIN = 2
    NOT = 3


@dataclasses.dataclass(frozen=True)
class Tuned:
    rule: RuleSettings
    holds: Holds
    loss: tuple[float, ...]  # lower is better, and comparable between rules that hold equally far
    fit: Metrics  # the chosen settings' figures on the fit part
    tried: int
    frontier: list[tuple[float, float]]  # (cost, p95 of the lead latency) on the fit part
    purchase: Purchase | None  # that it was tuned under
    rejected: int = 0  # settings that passed in the scan and failed in the replay

    @property
    def rank(self) -> tuple[float, ...]:
        return self.holds, *self.loss


def choose(
    problem: Problem, fit: Scenario, trials: Trials, neighbours: Neighbours | None = None, advance: Advance = ignore
) -> Tuned:
    """`trials` ran with the margin, if there is one, and `fit` is their scenario at full capacity."""
    indices = trials.shortlist()
    if problem.objective:
        trials.complete(indices)
        order = trials.order()
        if problem.margin and neighbours and (steady := _first_with_passing_neighbours(trials, neighbours)) is not None:
            order.insert(0, order.pop(order.index(steady)))
            indices.append(steady)
        indices = [index for index in order if index in indices]
    rules = [trials.rules[index] for index in indices]
    figures = _figures(fit, rules, trials.space, part_of(advance, 0.5))
    p95 = f"{fit.lead_latency}_p95_s"
    costs, waits = np.array([(each.get("cost_per_30_days", each["cost"]), each[p95]) for each in figures]).T
    frontier = [(float(costs[index]), float(waits[index])) for index in pareto_front(costs, waits, SHORTLIST)]
    if not problem.objective:
        best = int(np.argmax([each["return_mean"] for each in figures]))
        loss: tuple[float, ...] = (-figures[best]["return_mean"],)
        return Tuned(rules[best], Holds.FULLY, loss, figures[best], len(trials.rules), frontier, problem.purchase)

    holds = [_holds(trials.results[index].miss, each) for index, each in zip(indices, figures, strict=True)]
    best, rejected = holds.index(min(holds)), 0
    if problem.replays:
        assert isinstance(problem, SpanProblem)
        best, rejected = _confirm(problem, trials, rules, holds, figures)
    advance(0.5)
    found, bill = final_metrics(figures[best]), figures[best]["cost"] + figures[best].get("unserved_cost", 0)
    loss = (found["late_share"], found[p95], bill) if holds[best] == Holds.NOT else (bill,)
    return Tuned(rules[best], holds[best], loss, figures[best], len(trials.rules), frontier, problem.purchase, rejected)


def _holds(miss: float, at_full_capacity: Metrics) -> Holds:
    if not at_full_capacity["meets_objective"]:
        return Holds.NOT
    return {0.0: Holds.FULLY, MISSES_ON_WORSE_DAYS: Holds.WITH_MARGIN}.get(miss, Holds.WITHOUT_MARGIN)


def _first_with_passing_neighbours(trials: Trials, neighbours: Neighbours) -> int | None:
    """A setting that passes among failing neighbours has been lucky with these days."""
    order = trials.order()
    best_miss = trials.results[order[0]].miss
    passing = [index for index in order if trials.results[index].miss == best_miss < MISSES]
    for first in range(0, min(len(passing), NEIGHBOUR_ROUNDS * ROUND_SIZE), ROUND_SIZE):
        around = {index: neighbours(index) for index in passing[first : first + ROUND_SIZE]}
        results = iter(trials.results_of([rule for rules in around.values() for rule in rules], trials.fit))
        for index, rules in around.items():
            if sum([next(results).miss < MISSES for _ in rules]) >= PASSING_NEIGHBOURS * len(rules):
                return index
    return None


def _confirm(
    problem: SpanProblem, trials: Trials, rules: list[RuleSettings], holds: list[Holds], figures: list[Metrics]
) -> tuple[int, int]:
    """Replay the best until one holds there too -> its place, and how many failed.

    What a replay finds is written to `holds` and `figures`.
    """

    @cache
    def replayed(place: int, with_margin: bool) -> Metrics | None:
        fleet = problem.with_margin if with_margin else problem
        assert isinstance(fleet, SpanProblem)
        policy = build([rules[place]], fleet.spec.params, fleet.runtime.device, space=trials.space)
        score = replay(fleet.fit_in_one_run, policy, problem.settings.eval)
        return None if score is None else score.figures

    def meets(place: int, with_margin: bool) -> bool:
        return (found := replayed(place, with_margin)) is not None and found["meets_objective"]

    checked: set[int] = set()

    def confirmed(place: int) -> bool:
        checked.add(place)
        return (not problem.margin or holds[place] > Holds.WITH_MARGIN or meets(place, True)) and meets(place, False)

    level = min(holds)
    places = [place for place, own in enumerate(holds) if own == level]
    # The replay may fail everything near the scan's edge, so beyond the first two only safer settings are tried.
    means = [f"{target.metric}_mean_s" for target in problem.objective]
    safer, slowness = places[:2], {place: math.prod(figures[place][key] for key in means) for place in places}
    for place in places[2:]:
        if slowness[place] < min(slowness[each] for each in (places[0], *safer[2:])):
            safer.append(place)
    best = places[0] if level == Holds.NOT else _first_passing(safer, confirmed)
    if best is None:
        best = min(
            checked, key=lambda place: (not meets(place, False), (replayed(place, False) or {}).get("late_share", 1))
        )
        holds[best] = Holds.WITHOUT_MARGIN if meets(best, False) else Holds.NOT
    elif level == Holds.NOT and meets(best, False):  # the replay has the last word, either way
        holds[best] = Holds.WITHOUT_MARGIN if problem.margin else Holds.FULLY
    figures[best]["replay"] = replayed(best, False)
    return best, sum(not confirmed(place) for place in checked - {best})


def _first_passing(places: list[int], passes: Callable[[int], bool]) -> int | None:
    """By doubling strides and then bisection, taking later ones to be safer."""
    failed, at = -1, 0
    while not passes(places[at]):
        if at == len(places) - 1:
            return None
        failed, at = at, min(max(at + 1, 2 * at), len(places) - 1)
    while at - failed > 1:
        middle = (failed + at) // 2
        failed, at = (failed, middle) if passes(places[middle]) else (middle, at)
    return places[at]


def _figures(
    fit: Scenario, rules: list[RuleSettings], space: Sequence[RuleSettings], advance: Advance
) -> list[Metrics]:
    rows: list[Metrics] = []
    for run in rollouts(fit, rules, space, FIGURES, advance):
        columns = {name: values.tolist() for name, values in figures_of(fit, run).items() if values is not None}
        rows += [
            {"meets_objective": None} | dict(zip(columns, row, strict=True))
            for row in zip(*columns.values(), strict=True)
        ]
    return rows
