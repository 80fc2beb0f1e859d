"""Score a lineup on the held-out arrivals. `train`, `compare` and `tune` all end this way."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from gpusim.autoscalers import catalogue
from gpusim.autoscalers.caveats import stuck_at_limit
from gpusim.commands.lineup import TUNED, Entry, Lineup
from gpusim.commands.result import Contents
from gpusim.common.progress import Advance, part_of, progress
from gpusim.evaluation.events import replay
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.evaluation.scores import Score, score_all
from gpusim.policy import Policy
from gpusim.policy.trivial import ConstantPolicy
from gpusim.report.assumptions import assumptions
from gpusim.report.summary import summarise
from gpusim.settings.env import PRESET_VERSIONS
from gpusim.settings.rules import RuleSettings


def score_lineup(
    lineup: Lineup, names: Sequence[str], given: dict[str, Policy], replayed: Sequence[str] | None = None
) -> tuple[dict[str, Any], Contents]:
    """-> the summary, short of its verdict. Differences are from the user's current policy, or else from the first.

    Where the problem asks for a replay, it is of the policies in `replayed`, or of all.
    """
    problem, entries = lineup.problem, dict[str, Entry](given)
    searches = sum(name.endswith(TUNED) for name in names)
    with progress("tuning") as shown:
        for name in names:
            shown.note = name.removesuffix(TUNED)
            entries[name] = lineup.entry(name, part_of(shown.advance, 1 / max(searches, 1)))
    with progress("scoring") as shown:
        problems = {name: lineup.problem_for(name, given.get(name)) for name in entries}
        scores: dict[str, Score] = {}
        for own in dict.fromkeys(problems.values()):
            sharing = {name: entry for name, entry in entries.items() if problems[name] is own}
            scores |= _score(own, sharing, part_of(shown.advance, len(sharing) / len(entries)))
        scores = {name: scores[name] for name in entries}
    if "current" in scores and lineup.current is not None:
        stuck = stuck_at_limit(lineup.current.rule, scores["current"].timeline["requested"], lineup.params)
        lineup.note([f"the current policy {stuck}"] if stuck else [])
    replays = _replay(lineup, {name: entries[name] for name in replayed or entries}, scores) if problem.replays else {}
    with progress("hindsight bound") as shown:
        bound = lineup.bound(shown.advance)

    reference = "current" if "current" in scores else next(iter(scores))
    summary = summarise(problem.scored, scores, lineup.optimum, bound, reference)
    for name, entry in entries.items():
        summary["policies"][name]["settings"] = _settings_of(entry)
        if chosen := _chosen_purchase(problems[name]):
            summary["policies"][name]["purchase"] = chosen
    for name, score in replays.items():
        summary["policies"][name]["replay"] = score and score.figures
    preset = problem.settings.env.preset
    summary["task"] = {"name": preset, "version": PRESET_VERSIONS.get(str(preset))}
    summary["scored"]["split"] = problem.settings.split
    summary["objective_p95_wait_s"] = problem.settings.slo.p95_wait_s
    summary["objective"] = dataclasses.asdict(problem.settings.slo) if problem.objective else None
    summary["scored"]["is_too_short"] = problem.too_short() is not None
    summary["tuning"] = {
        name: {"tried": tuned.tried, "fit": tuned.fit, "frontier": tuned.frontier}
        for name, tuned in lineup.tuned.items()
    }
    contents = Contents(
        settings=problem.settings,
        python_workload=problem.has_python_workload,
        assumptions=assumptions(problem),
        timelines={name: score.timeline for name, score in scores.items()},
        hourly={name: (replays.get(name) or score).hourly for name, score in scores.items() if score.hourly},
        curves=lineup.curves,
    )
    return summary | {"warnings": lineup.notes}, contents


def _score(problem: Problem, entries: dict[str, Entry], advance: Advance) -> dict[str, Score]:
    """Settings of one rule run as one batch."""
    batches: dict[object, dict[str, Any]] = {}
    for name, entry in entries.items():
        batches.setdefault(type(entry) if isinstance(entry, RuleSettings) else name, {})[name] = entry
    policies: list[tuple[Policy, int]] = []
    for batch in batches.values():
        first, *_ = members = list(batch.values())
        is_rule = isinstance(first, RuleSettings)
        policy = catalogue.build(members, problem.spec.params, problem.runtime.device) if is_rule else first
        policies.append((policy, len(members)))
    order = [name for batch in batches.values() for name in batch]
    scores = dict(zip(order, score_all(problem.scored, policies, advance), strict=True))
    return {name: scores[name] for name in entries}


def _replay(lineup: Lineup, entries: dict[str, Entry], scans: dict[str, Score]) -> dict[str, Score | None]:
    problem, replays = lineup.problem, {}
    with progress("replaying") as shown:
        for name, entry in entries.items():
            shown.note, policy = name, lineup.policy(name) if isinstance(entry, RuleSettings) else entry
            advance = part_of(shown.advance, 1 / len(entries))
            own = lineup.problem_for(name)
            assert isinstance(own, SpanProblem)
            replays[name] = replay(own.scored, policy, problem.settings.eval, scans[name], advance)
    limit = f"eval.replay_requests={problem.settings.eval.replay_requests}"
    if any(score and score.figures["replayed_share"] < 1 for score in replays.values()):
        lineup.note(
            [f"there are more requests than {limit}, so the replay covers the worst hours and a sample of the rest"]
        )
    if skipped := [name for name, score in replays.items() if score is None]:
        lineup.note(
            [f"{', '.join(skipped)}: not replayed, as the queue lasts too long for {limit}; raise that to do so"]
        )
    return replays


def _chosen_purchase(problem: Problem) -> dict[str, float]:
    """By the keys under `env.` that are `auto`."""
    values = problem.purchase._asdict() if problem.purchase else {}
    return {key: float(value) for key, value in values.items() if getattr(problem.settings.env, key) == "auto"}


def _settings_of(entry: Entry) -> dict[str, Any] | None:
    if isinstance(entry, ConstantPolicy):
        return {"action": round(float(entry.settings), 6)}
    return dataclasses.asdict(entry) if isinstance(entry, RuleSettings) else None
