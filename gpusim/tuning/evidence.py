"""What stands behind a choice: its confidence, where it breaks, and what else would save money."""

from typing import Any

import numpy as np

from gpusim.autoscalers import catalogue
from gpusim.evaluation import Metrics
from gpusim.evaluation.conditions import Conditions
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.evaluation.scenario import MONTH_S
from gpusim.evaluation.scores import score
from gpusim.settings.rules import RuleSettings
from gpusim.tuning.choice import Tuned
from gpusim.tuning.search import cheapest_holding
from gpusim.tuning.trials import LEADERS, Trials
from gpusim.tuning.uncertainty import Uncertain, harsh, harshest, uncertain_inputs
from gpusim.tuning.worlds import Judge, Worlds, grounds_of

STRAINS = (1.1, 1.2, 1.35, 1.5, 2.0, 3.0)  # Each input is made this many times worse, until the settings break.
LONGEST = Conditions(cold_start=STRAINS[-1], metric_delay=STRAINS[-1])
STRESS = {
    "1.5x load": Conditions(load=1.5),
    "2x cold start": Conditions(cold_start=2.0),
    "10% longer durations": Conditions(duration=1.1),
    "5% fewer slots": Conditions(capacity=0.95),
}
MINIMA = 8  # The offer of a lower minimum tries this many.
LEAST_OFFER = 0.01  # A smaller saving is not worth offering.


def assumed(problem: Problem) -> dict[str, Any]:
    return {each.key: each.described() for each in uncertain_inputs(problem).values() if each.is_assumed}


def fresh_worlds(problem: Problem, chosen: Tuned) -> dict[str, Any]:
    """Return how the settings fare in worlds that played no part in choosing them."""
    inputs, count = uncertain_inputs(problem), 2 * problem.settings.tune.worlds
    worlds, periods = Worlds.draw(problem, count, "confidence"), problem.periods()[0]
    holds, lateness, cost = (each[0] for each in worlds.outcomes([chosen.rule], chosen.space))
    span_s = periods.steps * periods.model.step_s
    values = {each.key: each.value * getattr(worlds.conditions, name) for name, each in inputs.items()}
    return {
        "span_s": span_s * worlds.per if periods.per == "span" else None,
        "ranges": {each.key: each.described() for each in inputs.values()},
        "inputs": {key: each.round(3).tolist() for key, each in values.items()},
        "holds": holds.tolist(),
        "lateness": lateness.round(4).tolist(),
        "cost": (cost * (MONTH_S / span_s if periods.per == "span" else 1)).round(2).tolist(),
    }


def sensitivity(problem: Problem, chosen: Tuned) -> dict[str, Any]:
    """Return the input whose range moves the lateness most, and the value of each at which the SLO breaks.

    Each input moves alone, on the fit part.
    """
    inputs, fit = uncertain_inputs(problem), problem.search
    levels = {name: [each.factors[0], each.factors[-1], *_strained(each)] for name, each in inputs.items()}
    rows = [Conditions(**{name: level}) for name, own in levels.items() for level in own]
    chosen_draws = np.tile(np.arange(fit.draws), (len(rows), 1))
    worlds = Worlds(fit, chosen_draws, Conditions(*np.array(rows).T), LONGEST)
    holds, lateness, _ = (each.reshape(len(inputs), -1) for each in worlds.outcomes([chosen.rule], chosen.space))
    breaks_at = {}
    for (name, each), held in zip(inputs.items(), holds, strict=True):
        broken = [level for level, is_held in zip(levels[name][2:], held[2:], strict=True) if not is_held]
        breaks_at[each.key] = float(f"{each.value * broken[0]:.3g}") if broken else None
    swings = lateness[:, 1] - lateness[:, 0]
    return {"matters_most": list(breaks_at)[swings.argmax()] if swings.max() > 0 else None, "breaks_at": breaks_at}


def margin(problem: Problem, chosen: Tuned, ladder: list[RuleSettings]) -> dict[str, Any]:
    """Return whether the SLO holds with the whole margin, and what is paid above settings that only just meet it."""
    (days, _), inputs, fit = problem.periods(), uncertain_inputs(problem), grounds_of(problem).fit
    weak, each_day = Conditions(capacity=1 - problem.margin), np.arange(days.draws)

    def outcomes(chosen_days: np.ndarray) -> Any:
        return Worlds(days, chosen_days, weak, harshest(inputs)).outcomes([chosen.rule], chosen.space)

    worse = np.argsort(-outcomes(each_day[:, None]).lateness[0])[: -(-days.draws // 2)]
    on_all, on_worse = outcomes(np.stack([each_day, np.resize(worse, days.draws)])).holds[0].tolist()
    plain = Worlds(fit, np.arange(fit.draws)[None], Conditions(), harshest(inputs))
    holds, _, cost = (each[:, 0] for each in plain.outcomes([chosen.rule, *ladder], chosen.space))
    extra_cost = float(cost[0] / cost[holds].min() - 1) if holds[0] and cost[holds].min() else None
    return {"share": problem.margin, "holds": on_all, "holds_on_worse_days": on_worse, "extra_cost": extra_cost}


def stress(problem: Problem, chosen: Tuned) -> dict[str, Metrics]:
    """Return the metrics of the scored part in a few named worlds."""
    service, policy, cases = problem.spec.model.service, chosen.policy(problem.spec), list(STRESS)
    cases = cases[: 2 + isinstance(problem, SpanProblem) + service.has_adjustable_slots]
    return {name: score(problem.scored.under(STRESS[name], LONGEST), policy).metrics for name in cases}


def offers(problem: Problem, chosen: Tuned, floor: int) -> list[dict[str, Any]]:
    """Return changes beyond the user's file, each with the share of the bill that it would save at the same risk.

    The settings for each are taken from the search's ladder, so tuning again may save more. `floor` is the minimum
    that the search kept.
    """
    spec, inputs = problem.spec, uncertain_inputs(problem)
    usual, trials = harsh(inputs), Trials(grounds_of(problem).harsh, chosen.space)
    (own,) = trials.results_of([chosen.rule], trials.fit)
    if not own.cost:
        return []

    def saving(conditions: Conditions, fleet: Problem = problem, is_same_fleet: bool = False) -> float:
        same, *others = trials.results_of(
            [chosen.rule, *chosen.ladder], fleet.search.under(conditions, harshest(inputs))
        )
        # Measuring changes what is known and not the fleet, so both bills are then taken in the measured world.
        now = same.cost if is_same_fleet else own.cost
        return 1 - min((each.cost for each in (same, *others) if each.risk <= own.risk), default=now) / (now or 1)

    found: list[tuple[str, str, Any, float]] = []
    if floor > max(1, spec.model.supply.min_gpus):
        found += [("minimum", "tune.lower_minimum", True, 1 - _cost_below(problem, chosen, floor) / own.cost)]
    better = "prefix" if spec.scoring.has_prefixes else "least_busy"
    if spec.routing not in ("shared", "prefix", better) and not problem.settings.tune.routers:  # Those were tuned.
        found += [("router", "eval.routing", better, saving(usual, problem.variant(eval={"routing": better})))]
    if (start := inputs.get("cold_start")) and spec.env.cold_start_steps > 1:
        found += [("start", start.key, start.value / 2, saving(usual._replace(cold_start=usual.cold_start / 2)))]
    for name, each in inputs.items():
        if each.is_assumed:
            measured = usual._replace(**{name: (typical := float(each.at(0.5)))})
            found += [("measure", each.key, float(f"{each.value * typical:.3g}"), saving(measured, is_same_fleet=True))]
    worthwhile = sorted((each for each in found if each[-1] >= LEAST_OFFER), key=lambda each: -each[-1])
    return [dict(zip(("change", "key", "value", "saving"), each, strict=True)) for each in worthwhile]


def _cost_below(problem: Problem, chosen: Tuned, floor: int) -> float:
    """Return the cost, in the harsh world, of the cheapest settings that hold with a minimum below `floor`."""
    least, trials = max(1, problem.spec.model.supply.min_gpus), Trials(grounds_of(problem).harsh, chosen.space)
    minima = np.unique(np.linspace(least, floor, MINIMA).round().astype(int)).tolist()
    lowered = [catalogue.with_minimum(chosen.rule, each, problem.spec) for each in minima]
    lowered += [catalogue.with_minimum(each, least, problem.spec) for each in chosen.ladder]
    trials.run(list(dict.fromkeys([chosen.rule, *lowered]))[:LEADERS])  # Screening more could drop the chosen rule.
    best = cheapest_holding(trials, judge := Judge(problem, chosen.space))
    return trials.results[best if judge.shares([trials.rules[best]])[0] >= judge.confidence - 1e-9 else 0].cost


def _strained(input_: Uncertain) -> list[float]:
    is_falling = input_.factors[-1] < input_.factors[0]
    return [1 / strain if is_falling else strain for strain in STRAINS]
