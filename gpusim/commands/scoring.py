"""Score policies on the held-out arrivals. `train`, `compare`, `tune` and `check` all end this way."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gpusim.autoscalers import catalogue
from gpusim.autoscalers.caveats import stuck_at_limit
from gpusim.commands.config.tasks import task_of
from gpusim.commands.inputs import Inputs
from gpusim.commands.policies import TUNED, Contender
from gpusim.commands.result import Contents
from gpusim.common.progress import Advance, part_of, progress
from gpusim.evaluation.base_stock import BaseStockPolicy
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.optimum.exact import hidden_bounds
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scenario import Span
from gpusim.evaluation.scores import Score, score_all
from gpusim.policy import Policy
from gpusim.policy.trivial import ConstantPolicy
from gpusim.report.assumptions import assumptions
from gpusim.report.summary import summarise
from gpusim.rl.frozen import frozen
from gpusim.settings.rules import RuleSettings
from gpusim.tuning.purchasing import purchase_for


def score_policies(
    inputs: Inputs, contenders: dict[str, Contender], simulated: Sequence[str] | None = None
) -> tuple[dict[str, Any], Contents]:
    """Return the summary without its verdict. Differences are from the user's current policy, or else from the first.

    Where the problem has an event simulation, it runs for the policies in `simulated`, or for all.
    """
    problem, scores = inputs.problem, dict[str, Score]()
    if isinstance(problem.scored, Span):  # Days of steps pay for a kernel.
        contenders = {name: _frozen(each, problem) for name, each in contenders.items()}
    with progress("scoring") as shown:
        keys = {}
        for name, each in contenders.items():
            fleet = each.problem or problem
            keys[name] = fleet, each.tuned.purchase if each.tuned else purchase_for(fleet, each.policy(fleet.spec))
        problems = {key: key[0].buying(key[1]) for key in keys.values()}
        for key, own in problems.items():
            sharing = {name: each for name, each in contenders.items() if keys[name] == key}
            scores |= _score(own, sharing, part_of(shown.advance, len(sharing) / len(contenders)))
        scores = {name: scores[name] for name in contenders}
    if "current" in scores and inputs.current is not None:
        rule, spec = contenders["current"].entry, keys["current"][0].spec
        stuck = isinstance(rule, RuleSettings) and stuck_at_limit(rule, scores["current"].timeline["requested"], spec)
        inputs.warn(f"the current policy {stuck}" if stuck else None)
    runs = {name: (problems[keys[name]], contenders[name], scores[name]) for name in simulated or contenders}
    events = _simulate(inputs, runs) if problem.simulates_events else {}
    with progress("hindsight bound") as shown:
        bound = problem.scored.bound(shown.advance)
    reference = "current" if "current" in scores else next(iter(scores))
    hidden = hidden_bounds(problem.spec)
    summary = summarise(problem.scored, scores, inputs.optimum, hidden.bound if hidden else bound, reference)
    if hidden:
        summary["visible_optimum"] = hidden.visible_optimum
    for name, each in contenders.items():
        summary["policies"][name]["settings"] = _settings_of(each.entry)
        if chosen := _chosen_purchase(problems[keys[name]]):
            summary["policies"][name]["purchase"] = chosen
    for name, score in events.items():
        summary["policies"][name]["replay"] = score and score.metrics
    summary["task"] = task_of(problem.settings, problem.has_python_workload)
    summary["scored"] |= {"split": problem.settings.split, "is_too_short": problem.too_short() is not None}
    summary["objective"] = dataclasses.asdict(problem.settings.slo) if problem.slo else None
    summary["tuning"] = {
        name.removesuffix(TUNED): {"tried": tuned.tried, "fit": tuned.fit, "frontier": tuned.frontier}
        for name, each in contenders.items()
        if (tuned := each.tuned)
    }
    contents = Contents(
        settings=problem.settings,
        python_workload=problem.has_python_workload,
        assumptions=assumptions(problem),
        timelines={name: score.timeline for name, score in scores.items()},
        hourly={name: (events.get(name) or score).hourly for name, score in scores.items() if score.hourly},
        curves={name: each.curve for name, each in contenders.items() if each.curve is not None},
    )
    return summary | {"warnings": inputs.warnings}, contents


def _frozen(contender: Contender, problem: Problem) -> Contender:
    entry = contender.entry
    return (
        contender
        if isinstance(entry, RuleSettings)
        else dataclasses.replace(contender, entry=frozen(entry, problem.runtime.device))
    )


def _score(problem: Problem, contenders: dict[str, Contender], advance: Advance) -> dict[str, Score]:
    """Score in the fluid model. The settings of one rule run as one batch."""
    batches: dict[object, dict[str, Any]] = {}
    for name, each in contenders.items():
        batches.setdefault(type(each.entry) if isinstance(each.entry, RuleSettings) else name, {})[name] = each.entry
    policies: list[tuple[Policy, int]] = []
    for batch in batches.values():
        first, *_ = entries = list(batch.values())
        space = [extreme for name in batch for extreme in contenders[name].space]
        is_rule = isinstance(first, RuleSettings)
        policies.append((catalogue.build(entries, problem.spec, space=space) if is_rule else first, len(entries)))
    order = [name for batch in batches.values() for name in batch]
    return dict(zip(order, score_all(problem.scored, policies, advance), strict=True))


def _simulate(inputs: Inputs, runs: dict[str, tuple[Problem, Contender, Score]]) -> dict[str, Score | None]:
    """Score in the event simulation. Each policy comes with its own problem and its score in the fluid model."""
    settings, scores = inputs.settings.eval, {}
    with progress("event simulation") as shown:
        for name, (problem, contender, fluid) in runs.items():
            assert isinstance(problem.scored, Span)
            shown.note, advance = name, part_of(shown.advance, 1 / len(runs))
            scores[name] = simulate_events(problem.scored, contender.policy(problem.spec), settings, fluid, advance)
    limit = f"eval.replay_requests={settings.replay_requests}"
    if any(score and score.metrics["replayed_share"] < 1 for score in scores.values()):
        covered = "the event simulation covers the worst hours and a sample of the rest"
        inputs.warn(f"there are more requests than {limit}, so {covered}")
    if skipped := ", ".join(name for name, score in scores.items() if score is None):
        inputs.warn(f"{skipped}: no event simulation, as the queue lasts too long for {limit}; raise that for one")
    return scores


def _chosen_purchase(problem: Problem) -> dict[str, float]:
    """Return the values that were chosen for the keys under `env.` that are `auto`."""
    values = problem.purchase._asdict() if problem.purchase else {}
    return {key: float(value) for key, value in values.items() if getattr(problem.settings.env, key) == "auto"}


def _settings_of(entry: RuleSettings | Policy) -> dict[str, Any] | None:
    if isinstance(entry, ConstantPolicy):
        return {"action": round(float(entry.settings), 6)}
    if isinstance(entry, BaseStockPolicy):
        return entry.describe()
    return dataclasses.asdict(entry) if isinstance(entry, RuleSettings) else None
