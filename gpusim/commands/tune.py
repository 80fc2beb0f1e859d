"""Tune each autoscaler, and recommend one. Every choice is made on the fit part, so the test part stays a test."""

import dataclasses
from pathlib import Path
from typing import Any

from gpusim.autoscalers.catalogue import name_of
from gpusim.autoscalers.slurm.manifest import POWER_UP
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS, has_tokens
from gpusim.autoscalers.writing import write_manifest
from gpusim.commands.current import with_current_sizes
from gpusim.commands.lineup import BY_SIGNAL, RULES, TUNED, Lineup
from gpusim.commands.result import Result, in_run_folder
from gpusim.commands.scoring import score_lineup
from gpusim.common.errors import GpusimError
from gpusim.common.files import mode_for_copy
from gpusim.common.progress import Advance, part_of, progress
from gpusim.evaluation.feasibility import why_impossible
from gpusim.evaluation.problem import Problem, problem_of
from gpusim.evaluation.scenario import Span
from gpusim.report.verdict import with_verdict
from gpusim.settings.rules import SlurmSettings
from gpusim.settings.run import RunSettings
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.tuning import search
from gpusim.tuning.choice import Holds, Tuned
from gpusim.tuning.stress import stress_cases, stressed_figures
from gpusim.workloads.workload import OwnWorkload

DEPLOYABLE = ("slurm", "hpa", "keda", "kpa", "ray_serve", "static")
QUICK_REPLAY_REQUESTS = 200_000


def tune(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> Result:
    return in_run_folder(
        settings, "tune", always_save, lambda lock: _tune(with_current_sizes(settings), workload, lock)
    )


def _tune(settings: RunSettings, workload: OwnWorkload, lock: RunFolderLock) -> Result:
    systems = [name.removesuffix(TUNED) for name in settings.policies or ()]
    if settings.policies == () or not set(systems) <= set(RULES):
        raise GpusimError(f"only rules can be tuned; list policies= from {', '.join(RULES)}")
    lineup = Lineup(Problem.of(settings, workload))
    if impossible := why_impossible(lineup.problem):
        raise GpusimError(impossible)
    if settings.policies is None:
        has_slurm = settings.env.kind == "batch" or lineup.current_system == "slurm"
        systems = [name for name in (*DEPLOYABLE, "predictive") if name != "slurm" or has_slurm]
    by_signal = _compared_signals(lineup)
    untuned = [name for name in systems if name not in ("static", "queue")]  # those two have no default to show
    names = (*(["current"] if lineup.current else []), *untuned, *(name + TUNED for name in systems + by_signal))
    lineup.check(names)
    cases = stress_cases(lineup.problem)
    copies = {}  # The user's own file may hold passwords, so its copies stay private and out of the results.
    if lineup.current is not None and settings.current is not None:
        mode = mode_for_copy(Path(settings.current).expanduser())
        copies = {_file_of(lineup, name): mode for name in ("current", lineup.current_system or "current")}
    lock.open(python_workload=lineup.problem.has_python_workload)

    # The replay follows one draw, so rows from it and from the scan do not compare well. Where it is quick, all get it.
    scored = lineup.problem.scored
    is_quick = isinstance(scored, Span) and scored.first_draw_counts.sum() <= QUICK_REPLAY_REQUESTS
    replayed = [name for name in names if is_quick or name not in untuned or name == names[0]]
    summary, contents = score_lineup(lineup, names, {}, replayed)
    manifests, (policy, choice) = _manifests(lineup), _choose(lineup, systems + by_signal)
    file = _file_of(lineup, policy.removesuffix(TUNED))
    if policy == "current" and lineup.current:
        manifests[file] = lineup.current.with_settings(None)
    summary["recommended"] = {
        "policy": policy,
        "system": name_of(choice.rule),
        "file": file,
        "yaml": None if file in copies else manifests[file],
        "diff": manifests.get(str(Path(file).with_suffix(".diff"))),
        "switch": _switch(lineup, choice) if _own_system(lineup) else None,
        "fit": choice.fit,
        "rejected_by_replay": choice.rejected,
    }
    if file in copies and file.endswith(".conf") and isinstance(choice.rule, SlurmSettings) and choice.rule.min_nodes:
        lineup.note([POWER_UP])
    if by_signal:
        summary["signals"] = _ranked_signals(lineup, by_signal)
    with progress("margin and stress") as shown:
        summary["recommended"] |= {
            "margin": _margin(lineup, policy, choice, part_of(shown.advance, 0.8)),
            "stress": {
                name: stressed_figures(case.buying(choice.purchase), choice.rule) for name, case in cases.items()
            },
        }
    return Result(with_verdict(summary), dataclasses.replace(contents, manifests=manifests, modes=copies))


def _compared_signals(lineup: Lineup) -> list[str]:
    """As the names of their systems. `all` leaves out utilisation, which is `running` in other units."""
    if (wanted := lineup.settings.tune.signals) != "all":
        return [name for name, signal in BY_SIGNAL.items() if signal in wanted]
    lacking = {"utilisation", *(() if has_tokens(lineup.params.service) else TOKEN_SIGNALS)}
    return [name for name, signal in BY_SIGNAL.items() if signal not in lacking]


def _ranked_signals(lineup: Lineup, systems: list[str]) -> dict[str, Any]:
    """From best to worst on the fit part."""
    return {
        BY_SIGNAL[name]: {
            "policy": name + TUNED,
            "file": f"{name}.yaml",
            "fit": lineup.tuned[name].fit,
            "holds_with_margin": lineup.tuned[name].holds <= Holds.WITH_MARGIN,
        }
        for name in sorted(systems, key=lambda name: lineup.tuned[name].rank)
    }


def _manifests(lineup: Lineup) -> dict[str, str]:
    """By file name. The user's own system gets their own file back, with a diff."""
    files, current = {}, lineup.current
    for name, tuned in lineup.tuned.items():
        file = _file_of(lineup, name)
        if current is not None and name == lineup.current_system:
            files[file] = current.with_settings(tuned.rule)
            files[f"{name}.diff"] = current.diff(tuned.rule, Path(lineup.settings.current or "").name, file)
        else:
            files[file] = write_manifest(tuned.rule, lineup.params, current.target if current else None)
    return files


def _file_of(lineup: Lineup, system: str) -> str:
    if lineup.current is not None and system in ("current", lineup.current_system):
        return system + lineup.current.suffix
    return system + (".conf" if system == "slurm" else ".yaml")


def _own_system(lineup: Lineup) -> str | None:
    """The one that a recommendation stays with, unless the user lists some: their own, or for long jobs Slurm."""
    if lineup.settings.policies is not None:
        return None
    if lineup.current_system in DEPLOYABLE:
        return lineup.current_system
    return "slurm" if lineup.settings.env.kind == "batch" else None


def _choose(lineup: Lineup, systems: list[str]) -> tuple[str, Tuned]:
    """The user's current policy comes first, so that it stays unless another is strictly better."""
    options = {"current": search.try_one(lineup.problem_for("current"), lineup.current.rule)} if lineup.current else {}
    systems = [name for name in systems if _own_system(lineup) in (None, name)]
    deployable = [name for name in systems if name in DEPLOYABLE or name in BY_SIGNAL]
    options |= {name + TUNED: lineup.tuned[name] for name in deployable or systems}
    return min(options.items(), key=lambda option: option[1].rank)


def _switch(lineup: Lineup, choice: Tuned) -> dict[str, Any]:
    """The best of the other systems on the fit days."""
    others = [name for name in DEPLOYABLE if name in lineup.tuned and name != _own_system(lineup)]
    name = min(others, key=lambda name: lineup.tuned[name].rank)
    is_better = lineup.tuned[name].rank < choice.rank
    return {"system": name, "policy": name + TUNED, "file": _file_of(lineup, name), "is_better_on_fit_days": is_better}


def _margin(lineup: Lineup, policy: str, choice: Tuned, advance: Advance) -> dict[str, Any] | None:
    """Its cost is on the fit part, against the same search with no margin."""
    problem, settings, extra_cost = lineup.problem, lineup.settings, None
    if not problem.margin:
        return None
    if holds := choice.holds <= Holds.WITH_MARGIN:
        bare = dataclasses.replace(
            settings,
            tune=dataclasses.replace(settings.tune, margin=0),
            eval=dataclasses.replace(settings.eval, replay=problem.replays and not problem.routes_as_scanned),
        )
        system = name_of(choice.rule) if policy == "current" else policy.removesuffix(TUNED)
        cheapest = lineup.search(system, problem_of(bare, problem.runtime, problem.spec), advance)
        if cheapest.holds == Holds.FULLY and cheapest.fit["cost"]:
            extra_cost = choice.fit["cost"] / cheapest.fit["cost"] - 1
    on_worse_days = choice.holds == Holds.FULLY
    return {"share": problem.margin, "holds": holds, "holds_on_worse_days": on_worse_days, "extra_cost": extra_cost}
