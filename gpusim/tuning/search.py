"""Search the settings of a rule on the fit part."""

import dataclasses
import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from scipy.stats import qmc

from gpusim.autoscalers.catalogue import autoscaler_of, build, settings_at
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
from gpusim.tuning.choice import Found, Tuned, confirm
from gpusim.tuning.edits import Writable, changed_fields, edited, plainer
from gpusim.tuning.trials import ELITES, Trials
from gpusim.tuning.worlds import WIDTH, Judge, grounds_of

GRID = 32
SPREAD = 0.12  # The second round spreads this far around the elites, in the unit cube.
KEPT = 0.45  # A candidate keeps each field of the user's own settings with this chance.
TRADE_OFFS = 24
STAFFING_DEVIATIONS = 3
ROUTED_RESERVE = 2  # Replicas with their own queues wait while others idle, so up to this many times the peak can pay.
OneNumber = StaticSettings | QueueSettings


def search(
    problem: Problem,
    base: RuleSettings,
    advance: Advance = ignore,
    writable: Writable = lambda rule: rule,
    is_own: bool = False,
) -> Found:
    """Search with the same effort for every rule: half of it spread evenly, with `base` itself, and half near the best.

    Under an SLO, one harsh world ranks the candidates by their risk. The worlds then show what risk is low enough, once
    after each round. If `base` is the user's own, the search changes as little of it as it can.
    """
    if isinstance(base, OneNumber):
        return _search_one_number(problem, base, writable, advance)
    if (choices := autoscaler_of(base).ladder) is not None:
        return _search_ladder(problem, [writable(each) for each in choices(base)], advance)
    grounds, candidates, spec = grounds_of(problem), problem.settings.tune.candidates, problem.spec
    peak, is_plain = _peak_gpus(grounds.harsh), is_own or bool(problem.slo)
    extremes = [writable(settings_at(base, [end] * DIMENSIONS, spec, peak)) for end in (0.0, 1.0)]
    fields = dict(edit for each in extremes for edit in changed_fields(each, base)) if is_own else {}

    def at(point: list[float]) -> RuleSettings:
        """Return the settings at a point. Its last coordinates say which of the user's fields are kept."""
        rule = writable(settings_at(base, point, spec, peak))
        kept = [edit for edit, place in zip(fields.items(), point[DIMENSIONS:], strict=True) if place < KEPT]
        return edited(rule, kept, writable) if kept else rule

    changes = (lambda rule: is_own * len(list(changed_fields(rule, base)))) if is_plain else None
    trials, judge = Trials(grounds.harsh, [base, *extremes], changes), Judge(problem, [base, *extremes])
    rng = np.random.default_rng(derive_seed(problem.settings.eval_seed, "tuning"))
    spread = qmc.Halton(DIMENSIONS + len(fields), seed=rng).random(candidates // 2 - 1)
    trials.run([*map(at, spread.tolist()), writable(base)], part_of(advance, 0.4))
    best = cheapest_holding(trials, judge)

    elites = spread[[index for index in trials.order() if index < len(spread)][:ELITES]]
    count = candidates - len(trials.rules)
    steps = rng.normal(0, SPREAD, (count, spread.shape[1])) * rng.uniform(0.2, 1.5, (count, 1))
    trials.run([*map(at, (elites[np.arange(count) % len(elites)] + steps).clip(0, 1).tolist())], part_of(advance, 0.5))
    best = cheapest_holding(trials, judge, best)

    options = [trials.rules[best], *(plainer(trials, best, base, writable) if is_plain else [])]
    options = options[::-1][: WIDTH - 1] + options[:1]  # The plainest come first.
    shares = judge.shares(options) if problem.slo else [1.0] * len(options)
    chosen = next(
        rule for rule, share in zip(options, shares, strict=True) if share >= min(shares[-1], judge.confidence)
    )
    advance(0.1)
    ladder, own = trials.ladder(), trials.results[best]
    safer = [trials.rules[index] for index in ladder if trials.results[index][:2] < own[:2]]
    rungs, trade_offs = ([trials.rules[index] for index in each] for each in (ladder, trials.trade_offs(TRADE_OFFS)))
    return _found(judge, [chosen, *safer], rungs, trade_offs, len(trials.rules))


def cheapest_holding(trials: Trials, judge: Judge, known: int | None = None) -> int:
    """Return the cheapest candidate that holds, and set the trials' bar to its risk. `known` held in the last round."""
    if judge.grounds.worlds is None:
        return trials.order()[0]
    ladder = trials.ladder()
    if known is not None:
        ladder = [index for index in ladder if trials.results[index].loss < trials.results[known].loss] + [known]
    best = ladder[judge.first_holding([trials.rules[index] for index in ladder])]
    if judge.shares([trials.rules[best]])[0] < 0:
        best = trials.ladder()[-1]
    trials.bar = trials.results[best].risk
    return best


def _found(
    judge: Judge, rules: list[RuleSettings], ladder: list[RuleSettings], trade_offs: list[RuleSettings], tried: int
) -> Found:
    return Found(rules, lambda rule: judge.shares([rule])[0], ladder, trade_offs, judge.space, tried, judge.grounds.fit)


def try_one(problem: Problem, rule: RuleSettings, space: Sequence[RuleSettings] = ()) -> Tuned:
    """Rank given settings as if a search had found them."""
    return confirm(problem, _found(Judge(problem, space), [rule], [rule], [], 1))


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


def _search_one_number(problem: Problem, base: OneNumber, writable: Writable, advance: Advance) -> Found:
    """Search the whole numbers. Under an SLO they are a ladder, since a larger fleet is safer."""
    fit, (key,) = problem.fit, dataclasses.asdict(base)
    least = fit.model.supply.min_gpus * isinstance(base, StaticSettings)
    if problem.slo:
        most = min(fit.model.supply.max_gpus, 4 * _peak_gpus(grounds_of(problem).harsh))
        numbers = np.unique(np.geomspace(1, most + 1, 4096).round().astype(int) - 1)
        rules = (writable(type(base)(**{key: int(each)})) for each in numbers[numbers >= least])
        return _search_ladder(problem, list(dict.fromkeys(rules)), advance)
    trials = Trials(fit)
    rule = writable(_narrow(fit, base, lambda rules: rules[_best_of(trials, list(map(writable, rules)))]))
    return _found_by_return(problem, trials, rule, advance)


def _search_ladder(problem: Problem, ladder: list[RuleSettings], advance: Advance) -> Found:
    """Search settings that grow ever safer and dearer."""
    if not problem.slo:
        trials = Trials(problem.fit)
        best = narrowed(0, len(ladder) - 1, lambda rungs: _best_of(trials, [ladder[rung] for rung in rungs]))
        return _found_by_return(problem, trials, ladder[best], advance)
    best = (judge := Judge(problem, ())).first_holding(ladder)
    near = ladder[best // 3 : 2 * best + 4]
    shown = near[:: -(-len(near) // TRADE_OFFS)]
    advance(1.0)
    return _found(judge, ladder[best:], ladder[: best + 1][-4 * TRADE_OFFS :], shown, judge.tried)


def _best_of(trials: Trials, rules: list[RuleSettings]) -> int:
    trials.run(rules)
    return rules.index(next(trials.rules[index] for index in trials.order() if trials.rules[index] in rules))


def _found_by_return(problem: Problem, trials: Trials, rule: RuleSettings, advance: Advance) -> Found:
    advance(1.0)
    shown = [trials.rules[index] for index in trials.trade_offs(TRADE_OFFS)]
    return dataclasses.replace(_found(Judge(problem, ()), [rule], [rule], shown, len(trials.rules)), fit=trials.fit)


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
    high = min(fit.model.supply.max_gpus, _peak_gpus(fit) * (1 if fit.spec.routing == "shared" else ROUTED_RESERVE))
    best = narrowed(low, high, lambda grid: (rules := rules_with(grid)).index(best_of(rules)))
    return rules_with([best])[0]


def _strain(fit: Scenario) -> float:
    """Return the factor by which the fleet's conditions raise its load, beyond the work that is offered."""
    return float((fit.params.slowdown / fit.params.capacity).max()) if fit.model.service.scales_capacity else 1.0


def _peak_gpus(fit: Scenario) -> int:
    """Return the largest fixed fleet worth trying. Under an SLO it adds square-root staffing to the peak."""
    supply, slots = fit.model.supply, fit.peak_slots()
    if fit.slo and isinstance(fit, Span):
        slots = (slots + STAFFING_DEVIATIONS * math.sqrt(slots)) * _strain(fit)
    peak = max(supply.min_gpus, min(supply.max_gpus, math.ceil(slots / fit.model.service.slots)))
    if not (fit.slo and (fit.model.service.slows_under_load or supply.can_lose_gpus)):
        return peak
    # Where latency rises long before a replica is full, or spot may be missing, many times the peak can be needed.
    sizes = np.unique(np.geomspace(max(1, peak), supply.max_gpus, GRID).round().astype(int)).tolist()
    policy = build([StaticSettings(gpus=size) for size in sizes], fit.spec)
    meets = (overshoot(fit, rollout(fit, policy, COUNTS, len(sizes))) <= 0).tolist()
    return int(sizes[min(meets.index(True) + 1, len(sizes) - 1)] if any(meets) else supply.max_gpus)
