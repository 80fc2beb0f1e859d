"""Tune each autoscaler, and recommend one. Every choice is made on the fit part, so the test part stays a test."""

import dataclasses
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from gpusim.autoscalers.catalogue import name_of
from gpusim.autoscalers.pretrained.ranges import outside_ranges
from gpusim.autoscalers.slurm.manifest import POWER_UP
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS, has_token_signals
from gpusim.autoscalers.writing import write_manifest
from gpusim.commands.fleets import CLOSE, NEAR, Best, Fleet, describe, for_screening, has_choice, read_fleets, within
from gpusim.commands.inputs import Inputs, read_inputs
from gpusim.commands.policies import (
    BY_SIGNAL,
    PRETRAINED,
    RULES,
    TUNED,
    Contender,
    Pending,
    finish,
    kept_minimum,
    resolve_policies,
)
from gpusim.commands.result import Result, in_run_folder
from gpusim.commands.scoring import score_policies
from gpusim.common.errors import GpusimError
from gpusim.common.files import mode_for_copy
from gpusim.common.progress import Advance, progress
from gpusim.evaluation.feasibility import why_impossible
from gpusim.evaluation.scenario import Span
from gpusim.report.verdict import with_verdict
from gpusim.settings.rules import RuleSettings, SlurmSettings
from gpusim.settings.run import RunSettings
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.tuning import evidence
from gpusim.tuning.choice import SloStatus, Tuned
from gpusim.tuning.purchasing import purchase_for
from gpusim.tuning.search import try_one
from gpusim.workloads.workload import OwnWorkload

DEPLOYABLE = ("slurm", "hpa", "keda", "kpa", "ray_serve", "static")
SCALED_BY_KEDA = (None, "hpa", "keda", "static")  # KEDA can take over from these systems, and apply a gauge.
CLEAR_SAVING = 0.1  # `pretrained` is one more thing to operate, so it must save this share of the best stock bill.
QUICK_SIMULATION_REQUESTS = 200_000
ROLLBACK = "rollback"  # The copy of the user's file has this name.


class Plan(NamedTuple):
    """What will be searched and scored. Making it refuses bad input, before any long work."""

    pending: dict[str, Pending]  # the current policy, each system's default, and each system's search
    own_system: str | None  # The recommendation stays with this system.
    private: dict[str, int]  # The user's file may hold passwords, so its copies get these modes and no summary.


class Choice(NamedTuple):
    policy: str
    chosen: Tuned
    tuned: dict[str, Tuned]  # the best settings of every system
    saving: float | None  # On the fit part the best edit saves this share, if the current policy holds.


def tune(settings: RunSettings, workload: OwnWorkload = None, always_save: bool = False) -> Result:
    return in_run_folder(settings, "tune", always_save, lambda lock: _tune(settings, workload, lock))


def _tune(settings: RunSettings, workload: OwnWorkload, lock: RunFolderLock) -> Result:
    if settings.policies == () or any(name.removesuffix(TUNED) not in RULES for name in settings.policies or ()):
        raise GpusimError(f"only rules can be tuned; list policies= from {', '.join(RULES)}")
    if has_choice(settings):
        return _tune_fleets(read_fleets(settings, workload), lock)
    inputs = read_inputs(settings, workload, advises=True)
    plan = _plan(inputs)
    lock.open(python_workload=inputs.problem.has_python_workload, filled=inputs.settings)
    contenders = finish(plan.pending)  # This searches each system, and confirms its best in the event simulation.
    choice = _choose(inputs, plan, contenders)
    return _report(inputs, plan, contenders, choice, _write(inputs, choice))


def _tune_fleets(fleets: list[Fleet], lock: RunFolderLock) -> Result:
    """Search the fleets in ever larger rounds, of ever fewer fleets. The current policy stays on today's fleet."""
    inputs = {fleet: fleet.inputs for fleet in fleets if fleet.inputs}
    plans = {fleet: _plan(own) for fleet, own in inputs.items() if not fleet.refusal}
    python_workload = next(iter(inputs.values())).problem.has_python_workload
    lock.open(python_workload=python_workload)
    found = {fleet: dict[str, Contender]() for fleet in plans}

    def search(fleet: Fleet, names: Iterable[str]) -> Best:
        found[fleet] |= finish({name: plans[fleet].pending[name] for name in names if name not in found[fleet]})
        return _best(inputs[fleet], plans[fleet], found[fleet])

    screened = {fleet: own for fleet in plans if len(plans) > 1 and (own := for_screening(inputs[fleet]))}
    bests = {fleet: _screen(own) for fleet, own in screened.items()}
    whole = {fleet: search(fleet, _first_searches(plans[fleet])) for fleet in (within(NEAR, bests) if bests else plans)}
    if not any(plan.own_system for plan in plans.values()):
        whole |= {fleet: search(fleet, plans[fleet].pending) for fleet in within(CLOSE, whole)}
    bests |= whole
    today = next((fleet for fleet in inputs if fleet.is_today), None)

    def finished(fleet: Fleet) -> tuple[dict[str, Contender], Choice]:
        bests[fleet] = search(fleet, plans[fleet].pending)
        contenders = {name: found[fleet][name] for name in plans[fleet].pending}
        if today is not None and (current := inputs[today].current) is not None:
            contenders["current"] = Contender(current.rule, problem=inputs[today].problem)
        return contenders, _choose(inputs[fleet], plans[fleet], contenders)

    contenders, choice = finished(chosen := min(whole, key=lambda fleet: whole[fleet].tuned.rank))
    if choice.policy == "current" and today in plans and today is not chosen:
        saving = choice.saving
        contenders, choice = finished(chosen := today)
        choice = choice._replace(saving=saving)
    lock.settle_on(chosen.settings, python_workload, inputs[chosen].settings)
    manifests = _write(inputs[chosen], choice)
    return _report(inputs[chosen], plans[chosen], contenders, choice, manifests, describe(fleets, bests, chosen))


def _screen(inputs: Inputs) -> Best:
    plan = _plan(inputs)
    return _best(inputs, plan, finish({name: plan.pending[name] for name in _first_searches(plan)}))


def _best(inputs: Inputs, plan: Plan, contenders: dict[str, Contender]) -> Best:
    return Best(*_choose(dataclasses.replace(inputs, current=None), plan, contenders)[:2])


def _first_searches(plan: Plan) -> list[str]:
    """Return the searches that rank the fleets: that of the user's own system, or else a fixed fleet and one scaler."""
    if plan.own_system:
        return [plan.own_system + TUNED]
    tuned = [name for name in plan.pending if name.endswith(TUNED)]
    deployable = [name for name in tuned if name.removesuffix(TUNED) in DEPLOYABLE] or tuned
    scalers = sorted((name for name in deployable if name != "static_tuned"), key=lambda name: name != "keda_tuned")
    return [*scalers[:1], *(name for name in deployable if name == "static_tuned")]


def _plan(inputs: Inputs) -> Plan:
    problem, settings = inputs.problem, inputs.settings
    if impossible := why_impossible(problem):
        raise GpusimError(impossible)
    systems, own = [name.removesuffix(TUNED) for name in settings.policies or ()], None
    if not systems:  # Unless the user lists some, the advice stays with their own system, or with Slurm for long jobs.
        slurm = "slurm" if "slurm" in (*problem.spec.scoring.baselines, inputs.current_system) else None
        systems = [name for name in (*DEPLOYABLE, "predictive") if name != "slurm" or slurm]
        systems += [PRETRAINED] * bool(problem.slo and _suits_pretrained(inputs))
        own = inputs.current_system if inputs.current_system in DEPLOYABLE else slurm
    if (signals := settings.tune.signals) == "all":  # This leaves out utilisation, which is `running` in other units.
        lacking = {"utilisation", *(() if has_token_signals(problem.spec.model.service) else TOKEN_SIGNALS)}
        signals = tuple(signal for signal in BY_SIGNAL.values() if signal not in lacking)
    searched = [*systems, *(name for name, signal in BY_SIGNAL.items() if signal in signals)]
    untuned = [name for name in systems if name not in ("static", "queue")]  # Those two have no default to show.
    names = [*["current"] * bool(inputs.current), *untuned, *(name + TUNED for name in searched)]
    private = {}
    if inputs.current is not None:
        inputs.current.require_editable()
    if settings.current is not None:
        mode = mode_for_copy(Path(settings.current).expanduser())
        private = {_file_of(inputs, name): mode for name in ("current", ROLLBACK, inputs.current_system or "current")}
    return Plan(resolve_policies(inputs, names), own, private)


def _choose(inputs: Inputs, plan: Plan, contenders: dict[str, Contender]) -> Choice:
    """Choose the best deployable system. The current policy stays if it holds and little is to be saved."""
    problem, options = inputs.problem, {}
    if inputs.current is not None:
        rule, fleet = contenders["current"].entry, contenders["current"].problem or problem
        assert isinstance(rule, RuleSettings)
        options["current"] = try_one(fleet.buying(purchase_for(fleet, contenders["current"].policy(fleet.spec))), rule)
    tuned = {name.removesuffix(TUNED): each.tuned for name, each in contenders.items() if each.tuned}
    systems = [name for name in tuned if plan.own_system in (None, name)]
    deployable = [name for name in systems if name in DEPLOYABLE or name in BY_SIGNAL]
    if deployable and PRETRAINED in systems and _pretrained_wins(inputs, tuned):
        deployable = [PRETRAINED]
    options |= {name + TUNED: tuned[name] for name in deployable or systems}
    policy, best = min(options.items(), key=lambda option: option[1].rank)
    saving = None
    if (current := options.get("current")) and current.status == SloStatus.FULLY:
        now, tuned_to = (each.fit["cost"] if problem.slo else each.loss[-1] for each in (current, best))
        saving = (now - tuned_to) / (abs(now) or 1)
        if saving < inputs.settings.tune.min_saving:
            policy, best = "current", current
    return Choice(policy, best, tuned, saving)


def _suits_pretrained(inputs: Inputs) -> bool:
    spec = inputs.problem.spec
    return spec.kind == "inference" and inputs.current_system in SCALED_BY_KEDA and not outside_ranges(spec)


def _pretrained_wins(inputs: Inputs, tuned: dict[str, Tuned]) -> bool:
    """Return whether `pretrained` holds, and clearly beats every stock autoscaler on the fit part."""
    if (own := tuned.get(PRETRAINED)) is None or own.status != SloStatus.FULLY or not _suits_pretrained(inputs):
        return False
    stock = (each for name, each in tuned.items() if name in DEPLOYABLE or name in BY_SIGNAL)
    return all(each.status > own.status or own.loss[-1] <= (1 - CLEAR_SAVING) * each.loss[-1] for each in stock)


def _write(inputs: Inputs, choice: Choice) -> dict[str, str]:
    """Return the manifests by file name. The user's own system gets their own file back, with a diff."""
    files, current = {}, inputs.current
    for name, tuned in choice.tuned.items():
        file = _file_of(inputs, name)
        if current is not None and name == inputs.current_system:
            files[file] = current.with_settings(tuned.rule)
            files[f"{name}.diff"] = current.diff(tuned.rule, Path(inputs.settings.current or "").name, file)
        else:
            files[file] = write_manifest(tuned.rule, inputs.problem.spec, current.target if current else None)
    if current is not None and choice.policy == "current":
        files[_file_of(inputs, "current")] = current.with_settings(None)
    elif current is not None:  # An API server would refuse its own old fields, and a text format has none.
        files[_file_of(inputs, ROLLBACK)] = current.text if current.text_format else current.with_settings(None)
    return files


def _report(
    inputs: Inputs,
    plan: Plan,
    contenders: dict[str, Contender],
    choice: Choice,
    manifests: dict[str, str],
    fleets: list[dict[str, Any]] | None = None,
) -> Result:
    """Score every policy on the test part, and gather the evidence for the recommendation."""
    scored, chosen, file = inputs.problem.scored, choice.chosen, _file_of(inputs, choice.policy.removesuffix(TUNED))
    # The event simulation is for the tuned policies and their reference, and for the rest only where it is quick.
    is_quick = isinstance(scored, Span) and scored.first_draw_counts.sum() <= QUICK_SIMULATION_REQUESTS
    simulated = [name for place, name in enumerate(contenders) if is_quick or contenders[name].tuned or place == 0]
    summary, contents = score_policies(inputs, contenders, simulated)
    if file in plan.private and file.endswith(".conf") and isinstance(chosen.rule, SlurmSettings):
        inputs.warn(POWER_UP if chosen.rule.min_nodes else None)
    price = inputs.settings.env.gpu_hour_price
    with progress("confidence") as shown:
        summary["recommended"] = {
            "policy": choice.policy,
            "system": name_of(chosen.rule),
            "file": file,
            "yaml": None if file in plan.private else manifests[file],
            "diff": manifests.get(str(Path(file).with_suffix(".diff"))),
            "rollback": rollback if (rollback := _file_of(inputs, ROLLBACK)) in manifests else None,
            "switch": _switch(inputs, choice, plan.own_system) if plan.own_system else None,
            "fit": chosen.fit,
            "rejected_by_replay": chosen.rejected,
            "best_saving_on_fit_days": choice.saving,
            "profile": inputs.settings.env.profile,
            "routing": inputs.problem.spec.routing,
            "assumed_gpu_hour_price": price if "env.gpu_hour_price" in inputs.problem.assumed else None,
            **_evidence(inputs, choice, shown.advance),
        }
    if signals := _ranked_signals(choice.tuned):
        summary["signals"] = signals
    if fleets:
        summary["fleets"] = fleets
    return Result(with_verdict(summary), dataclasses.replace(contents, manifests=manifests, modes=plan.private))


def _file_of(inputs: Inputs, system: str) -> str:
    if inputs.current is not None and system in ("current", ROLLBACK, inputs.current_system):
        return system + inputs.current.suffix
    return system + (".conf" if system == "slurm" else ".yaml")


def _ranked_signals(tuned: dict[str, Tuned]) -> dict[str, Any]:
    """Return the compared signals, from best to worst on the fit part."""
    return {
        BY_SIGNAL[name]: {
            "policy": name + TUNED,
            "file": f"{name}.yaml",
            "fit": each.fit,
            "holds_with_margin": each.status == SloStatus.FULLY,
        }
        for name, each in sorted(tuned.items(), key=lambda pair: pair[1].rank)
        if name in BY_SIGNAL
    }


def _switch(inputs: Inputs, choice: Choice, own_system: str) -> dict[str, Any]:
    """Return the best of the other systems on the fit days."""
    others = [name for name in DEPLOYABLE if name in choice.tuned and name != own_system]
    name = min(others, key=lambda name: choice.tuned[name].rank)
    name = PRETRAINED if _pretrained_wins(inputs, choice.tuned) else name
    is_better = choice.tuned[name].rank < choice.chosen.rank
    return {"system": name, "policy": name + TUNED, "file": _file_of(inputs, name), "is_better_on_fit_days": is_better}


def _evidence(inputs: Inputs, choice: Choice, advance: Advance) -> dict[str, Any]:
    problem, chosen = inputs.problem.buying(choice.chosen.purchase), choice.chosen
    found: dict[str, Any] = {"assumed": evidence.assumed(problem), "stress": evidence.stress(problem, chosen)}
    found |= dict.fromkeys(("confidence", "worlds", "sensitivity", "margin")) | {"offers": []}
    if not problem.margin:
        return found
    searched = choice.tuned.get(name_of(chosen.rule), chosen) if choice.policy == "current" else chosen
    chosen = dataclasses.replace(chosen, space=searched.space)
    worlds = evidence.fresh_worlds(problem, chosen)
    found["worlds"] = worlds | {"wanted": problem.settings.tune.confidence}
    found["confidence"] = sum(worlds["holds"]) / len(worlds["holds"])
    advance(0.4)
    found |= {"sensitivity": evidence.sensitivity(problem, chosen)}
    found |= {"margin": evidence.margin(problem, chosen, searched.ladder)}
    advance(0.3)
    if chosen.status == SloStatus.FULLY:
        found["offers"] = evidence.offers(problem, searched, kept_minimum(inputs))
    return found
