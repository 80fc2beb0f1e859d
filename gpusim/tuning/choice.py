"""Confirm the settings that a search chose, looking only at the fit part."""

import dataclasses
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
from gpusim.tuning.trials import pareto_front, rollouts


class SloStatus(IntEnum):
    """How far a choice meets the SLO. Lower is better."""

    FULLY = 0  # It holds on the fit part, and in enough of the worlds.
    ON_FIT_DAYS = 1
    NOT = 2


@dataclasses.dataclass(frozen=True)
class Found:
    """What a search found in the fluid model."""

    rules: list[RuleSettings]  # The choice comes first. Ever safer settings follow, in case its confirmation fails.
    share: Callable[[RuleSettings], float]  # It is `Judge.shares` for one setting.
    ladder: list[RuleSettings]  # These are safer than all cheaper ones, from the cheapest up.
    trade_offs: list[RuleSettings]  # These show cost against latency.
    space: Sequence[RuleSettings]  # These extremes of the search space let all its settings share compiled code.
    tried: int
    fit: Scenario  # The settings' metrics are taken on this.


@dataclasses.dataclass(frozen=True)
class Tuned:
    rule: RuleSettings
    space: Sequence[RuleSettings]
    status: SloStatus
    loss: tuple[float, ...]  # Lower is better. It is comparable between rules of equal status, and ends with money.
    fit: Metrics  # the chosen settings' metrics on the fit part
    tried: int
    ladder: list[RuleSettings]
    frontier: list[tuple[float, float]]  # the cost and the lead latency's p95 of the best trade-offs on the fit part
    purchase: Purchase | None  # The rule was tuned under this purchase.
    rejected: int  # This many settings passed in the fluid model and failed in the event simulation.

    @property
    def rank(self) -> tuple[float, ...]:
        return self.status, *self.loss

    def policy(self, spec: EnvSpec) -> RulePolicy:
        return build([self.rule], spec, space=self.space)


def confirm(problem: Problem, found: Found, advance: Advance = ignore) -> Tuned:
    """Take the search's choice. Under an SLO it must hold in the event simulation too, if that is run."""
    rule, events, rejected = found.rules[0], {}, 0
    if problem.slo and problem.simulates_events:
        assert isinstance(problem, SpanProblem)
        rule, events["replay"], rejected = _first_confirmed(problem, found)
    metrics, p95 = _metrics(found, [rule, *found.trade_offs], advance), f"{problem.fit.lead_latency}_p95_s"
    costs, waits = np.array([(each.get("cost_per_30_days", each["cost"]), each[p95]) for each in metrics]).T
    frontier = [(float(costs[index]), float(waits[index])) for index in pareto_front(costs, waits, len(costs))]

    fit: Metrics = metrics[0] | events
    status, loss = SloStatus.FULLY, [-metrics[0]["return_mean"]]
    if problem.slo:
        loss, final = [fit["cost"] + fit.get("unserved_cost", 0)], final_metrics(fit)
        if not final["meets_objective"] or None in events.values():
            status, loss = SloStatus.NOT, [final["late_share"], final[p95], *loss]
        elif problem.margin and (share := found.share(rule)) < problem.settings.tune.confidence - 1e-9:
            status, loss = SloStatus.ON_FIT_DAYS, [-share, *loss]
    return Tuned(
        rule, found.space, status, tuple(loss), fit, found.tried, found.ladder, frontier, problem.purchase, rejected
    )


def _first_confirmed(problem: SpanProblem, found: Found) -> tuple[RuleSettings, Metrics | None, int]:
    """Simulate the events of ever safer settings. Return the first that holds, its metrics, and how many failed."""
    checked = set[int]()

    @cache
    def simulated(place: int) -> Metrics | None:
        checked.add(place)
        policy = build([found.rules[place]], problem.spec, space=found.space)
        score = simulate_events(problem.fit_in_one_run, policy, problem.settings.eval)
        return None if score is None else score.metrics

    def meets(place: int) -> bool:
        return (metrics := simulated(place)) is not None and metrics["meets_objective"]

    if (best := first_passing(list(range(len(found.rules))), meets)) is None:
        best = min(checked, key=lambda place: (simulated(place) or {}).get("late_share", 1))
    return found.rules[best], simulated(best), sum(not meets(place) for place in checked - {best})


def first_passing(places: list[int], passes: Callable[[int], bool]) -> int | None:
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


def _metrics(found: Found, rules: list[RuleSettings], advance: Advance) -> list[Metrics]:
    fit, rows = found.fit, list[Metrics]()
    for run in rollouts(fit, rules, found.space, METRICS, advance):
        columns = {name: values.tolist() for name, values in compute_metrics(fit, run).items() if values is not None}
        rows += [
            {"meets_objective": None} | dict(zip(columns, row, strict=True))
            for row in zip(*columns.values(), strict=True)
        ]
    return rows
