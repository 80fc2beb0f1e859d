"""Tune each autoscaler, and recommend one. Every choice is made on the fit part, so the test part stays a test."""

import dataclasses
from typing import Any

from gpusim.autoscalers.catalogue import name_of
from gpusim.autoscalers.manifests import DEFAULT_WORKLOAD, write_manifest
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem, problem_of
from gpusim.experiments import folders
from gpusim.experiments.lineup import RULES, TUNED, Lineup
from gpusim.experiments.result import Result, write_result
from gpusim.experiments.scoring import claim_folder, score_lineup
from gpusim.progress import Advance, part_of, progress
from gpusim.report.verdict import with_verdict
from gpusim.settings.run import RunSettings
from gpusim.tuning import search
from gpusim.tuning.choice import Holds, Tuned
from gpusim.tuning.stress import stress_cases, stressed_figures
from gpusim.workloads.workload import OwnWorkload

DEPLOYABLE = ("hpa", "keda", "kpa", "ray_serve", "static")


def tune(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> Result:
    folders.check_is_free(settings)
    listed = (*DEPLOYABLE, "predictive") if settings.policies is None else settings.policies
    systems = [name.removesuffix(TUNED) for name in listed]
    if not systems or not set(systems) <= set(RULES):
        raise GpusimError(f"only rules can be tuned; list policies= from {', '.join(RULES)}")
    lineup = Lineup(Problem.of(settings, workload))
    untuned = [name for name in systems if name not in ("static", "queue")]  # those two have no default to show
    names = (*(["current"] if lineup.current else []), *untuned, *(name + TUNED for name in systems))
    lineup.check(names)
    cases = stress_cases(lineup.problem)
    folder = claim_folder(lineup.problem, "tune", always_save)

    summary, contents = score_lineup(lineup, names, {}, [name for name in names if name not in untuned])
    target = lineup.current.workload if lineup.current else DEFAULT_WORKLOAD
    manifests = {
        f"{name}.yaml": write_manifest(each.rule, lineup.params, target) for name, each in lineup.tuned.items()
    }
    policy, choice = _choose(lineup, systems)
    file = f"{policy.removesuffix(TUNED)}.yaml"
    if policy == "current" and lineup.current:
        manifests[file] = lineup.current.text
    summary["recommended"] = {
        "policy": policy,
        "system": name_of(choice.rule),
        "file": file,
        "yaml": manifests[file],
        "fit": choice.fit,
        "rejected_by_replay": choice.rejected,
    }
    with progress("margin and stress") as shown:
        summary["recommended"] |= {
            "margin": _margin(lineup, choice, part_of(shown.advance, 0.8)),
            "stress": {name: stressed_figures(case, choice.rule) for name, case in cases.items()},
        }
    result = Result(with_verdict(summary), dataclasses.replace(contents, manifests=manifests))
    if folder is not None:
        write_result(result, folder)
    return result


def _choose(lineup: Lineup, systems: list[str]) -> tuple[str, Tuned]:
    """The user's current policy comes first, so that it stays unless another is strictly better."""
    options = {"current": search.try_one(lineup.problem, lineup.current.rule)} if lineup.current else {}
    options |= {
        name + TUNED: lineup.tuned[name] for name in [name for name in systems if name in DEPLOYABLE] or systems
    }
    return min(options.items(), key=lambda option: option[1].rank)


def _margin(lineup: Lineup, choice: Tuned, advance: Advance) -> dict[str, Any] | None:
    """Its cost is on the fit part, against the same search with no margin."""
    problem, settings, extra_cost = lineup.problem, lineup.settings, None
    if not problem.margin:
        return None
    if holds := choice.holds <= Holds.WITH_MARGIN:
        bare = dataclasses.replace(
            settings,
            tune=dataclasses.replace(settings.tune, margin=0),
            eval=dataclasses.replace(settings.eval, replay=problem.replays and settings.eval.routing != "shared"),
        )
        base = lineup.base(name_of(choice.rule), for_tuning=True)
        cheapest = search.tune(problem_of(bare, problem.runtime, problem.spec), base, advance)
        if cheapest.holds == Holds.FULLY and cheapest.fit["cost"]:
            extra_cost = choice.fit["cost"] / cheapest.fit["cost"] - 1
    on_worse_days = choice.holds == Holds.FULLY
    return {"share": problem.margin, "holds": holds, "holds_on_worse_days": on_worse_days, "extra_cost": extra_cost}
