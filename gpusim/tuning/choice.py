"""Choose among the settings that a search tried, looking only at the fit part."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache

import numpy as np

from gpusim.autoscalers.catalogue import build
from gpusim.common.progress import Advance, ignore
from gpusim.evaluation import Metrics, final_metrics
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.metrics import compute_metrics
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.evaluation.rollout import METRICS
from gpusim.evaluation.scenario import Purchase, Scenario
from gpusim.policy.rule import RulePolicy
from gpusim.settings.rules import RuleSettings
from gpusim.sim.spec import EnvSpec
from gpusim.tuning.trials import MISSES, MISSES_ON_WORSE_DAYS, SHORTLIST, Trials, pareto_front, rollouts

Neighbours = Callable[[int], list[RuleSettings]]  # It gives the settings near a candidate of the search, by its index.
PASSING_NEIGHBOURS = 0.75
NEIGHBOUR_ROUNDS, ROUND_SIZE = 3, 12  # This many of the cheapest settings have their neighbours tried.


class SloStatus(IntEnum):
    """How far a choice meets the SLO on the fit part. Lower is better."""

    FULLY = 0  # It holds with the margin, and on the worse half of the days too.
    WITH_MARGIN = 1
    WITHOUT_MARGIN = 2
    NOT = 3


@dataclasses.dataclass(frozen=True)
class Shortlist:
    """The best settings of a search in the fluid model, with their metrics on the fit part at full capacity."""

    rules: list[RuleSettings]  # Under an SLO they are in order, with the best first.
    metrics: list[Metrics]
    statuses: list[SloStatus]
    space: Sequence[RuleSettings]  # These extremes of the search space let all its settings share compiled code.
    tried: int


@dataclasses.dataclass(frozen=True)
class Tuned:
    rule: RuleSettings
    space: Sequence[RuleSettings]
    status: SloStatus
    loss: tuple[float, ...]  # Lower is better. It is comparable between rules of equal status.
    fit: Metrics  # the chosen settings' metrics on the fit part
    tried: int
    frontier: list[tuple[float, float]]  # the cost and the lead latency's p95 of the best trade-offs on the fit part
    purchase: Purchase | None  # The rule was tuned under this purchase.
    rejected: int  # This many settings passed in the fluid model and failed in the event simulation.

    @property
    def rank(self) -> tuple[float, ...]:
        return self.status, *self.loss

    def policy(self, spec: EnvSpec) -> RulePolicy:
        return build([self.rule], spec, space=self.space)


def shortlist(
    problem: Problem, fit: Scenario, trials: Trials, neighbours: Neighbours | None = None, advance: Advance = ignore
) -> Shortlist:
    """Score the best trials in full. They ran with any margin, and `fit` is their scenario at full capacity."""
    indices = trials.shortlist()
    if problem.slo:
        trials.complete(indices)
        order = trials.order()
        if problem.margin and neighbours and (steady := _first_with_passing_neighbours(trials, neighbours)) is not None:
            order.insert(0, order.pop(order.index(steady)))
            indices.append(steady)
        indices = [index for index in order if index in indices]
    rules = [trials.rules[index] for index in indices]
    metrics = _metrics(fit, rules, trials.space, advance)
    pairs = zip(indices, metrics, strict=True)
    statuses = [_status(trials.results[index].miss, each) if problem.slo else SloStatus.FULLY for index, each in pairs]
    return Shortlist(rules, metrics, statuses, trials.space, len(trials.rules))


def confirm(problem: Problem, found: Shortlist) -> Tuned:
    """Choose the best of the shortlist. Under an SLO it must hold in the event simulation too, if that is run."""
    p95 = f"{problem.fit.lead_latency}_p95_s"
    costs, waits = np.array([(each.get("cost_per_30_days", each["cost"]), each[p95]) for each in found.metrics]).T
    frontier = [(float(costs[index]), float(waits[index])) for index in pareto_front(costs, waits, SHORTLIST)]
    status = min(found.statuses)
    best = found.statuses.index(status) if problem.slo else int(np.argmax([m["return_mean"] for m in found.metrics]))
    fit, rejected = found.metrics[best], 0
    if problem.slo and problem.simulates_events:
        assert isinstance(problem, SpanProblem)
        best, status, events, rejected = _first_confirmed(problem, found)
        fit = found.metrics[best] | {"replay": events}
    loss: tuple[float, ...] = (fit["cost"] + fit.get("unserved_cost", 0) if problem.slo else -fit["return_mean"],)
    if status == SloStatus.NOT:
        loss = (final_metrics(fit)["late_share"], final_metrics(fit)[p95], *loss)
    return Tuned(found.rules[best], found.space, status, loss, fit, found.tried, frontier, problem.purchase, rejected)


def _status(miss: float, at_full_capacity: Metrics) -> SloStatus:
    if not at_full_capacity["meets_objective"]:
        return SloStatus.NOT
    return {0.0: SloStatus.FULLY, MISSES_ON_WORSE_DAYS: SloStatus.WITH_MARGIN}.get(miss, SloStatus.WITHOUT_MARGIN)


def _first_with_passing_neighbours(trials: Trials, neighbours: Neighbours) -> int | None:
    """Return the best setting whose neighbours mostly pass too. Any other has been lucky with these days."""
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


def _first_confirmed(problem: SpanProblem, found: Shortlist) -> tuple[int, SloStatus, Metrics | None, int]:
    """Simulate the events of the best settings until one holds there too.

    Return its place, its status and its metrics in the event simulation, and how many settings failed.
    """
    status, checked = min(found.statuses), set[int]()

    @cache
    def simulated(place: int, with_margin: bool) -> Metrics | None:
        fleet = problem.with_margin if with_margin else problem
        policy = build([found.rules[place]], fleet.spec, space=found.space)
        score = simulate_events(fleet.fit_in_one_run, policy, problem.settings.eval)
        return None if score is None else score.metrics

    def meets(place: int, with_margin: bool) -> bool:
        return (metrics := simulated(place, with_margin)) is not None and metrics["meets_objective"]

    def confirmed(place: int) -> bool:
        checked.add(place)
        return (not problem.margin or status > SloStatus.WITH_MARGIN or meets(place, True)) and meets(place, False)

    # Everything near the fluid model's edge may fail, so beyond the first two only safer settings are tried.
    places = [place for place, own in enumerate(found.statuses) if own == status]
    means = [f"{target.latency}_mean_s" for target in problem.slo]
    safer, slowness = places[:2], {place: math.prod(found.metrics[place][key] for key in means) for place in places}
    for place in places[2:]:
        if slowness[place] < min(slowness[each] for each in (places[0], *safer[2:])):
            safer.append(place)
    best, final = places[0] if status == SloStatus.NOT else _first_passing(safer, confirmed), status
    if best is None:
        best = min(checked, key=lambda at: (not meets(at, False), (simulated(at, False) or {}).get("late_share", 1)))
        final = SloStatus.WITHOUT_MARGIN if meets(best, False) else SloStatus.NOT
    elif status == SloStatus.NOT and meets(best, False):  # The event simulation has the last word, either way.
        final = SloStatus.WITHOUT_MARGIN if problem.margin else SloStatus.FULLY
    return best, final, simulated(best, False), sum(not confirmed(place) for place in checked - {best})


def _first_passing(places: list[int], passes: Callable[[int], bool]) -> int | None:
    """Find the first place that passes, by doubling strides and then bisection. Later places are taken to be safer."""
    failed, at = -1, 0
    while not passes(places[at]):
        if at == len(places) - 1:
            return None
        failed, at = at, min(max(at + 1, 2 * at), len(places) - 1)
    while at - failed > 1:
        middle = (failed + at) // 2
        failed, at = (failed, middle) if passes(places[middle]) else (middle, at)
    return places[at]


def _metrics(
    fit: Scenario, rules: list[RuleSettings], space: Sequence[RuleSettings], advance: Advance
) -> list[Metrics]:
    rows: list[Metrics] = []
    for run in rollouts(fit, rules, space, METRICS, advance):
        columns = {name: values.tolist() for name, values in compute_metrics(fit, run).items() if values is not None}
        rows += [
            {"meets_objective": None} | dict(zip(columns, row, strict=True))
            for row in zip(*columns.values(), strict=True)
        ]
    return rows
