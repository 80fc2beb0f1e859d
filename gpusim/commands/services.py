"""Score policies on one service, or on each held-out service of many."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from gpusim.commands.config.tasks import task_of
from gpusim.commands.inputs import Inputs, manifest_at
from gpusim.commands.policies import Contender, finish, resolve_policies
from gpusim.commands.result import Contents
from gpusim.commands.scoring import score_policies
from gpusim.common.errors import GpusimError
from gpusim.common.progress import progress
from gpusim.evaluation.problem import FLEET_RANGES, PoolProblem, Problem
from gpusim.policy import Policy
from gpusim.report.assumptions import assumptions
from gpusim.report.services import summarise_services
from gpusim.rl.policy import fitted_to
from gpusim.settings.fields import typical
from gpusim.workloads.pool import merged_notes, split_notes

# It scores the caller's own policies, and then the named ones. It returns what `score_policies` does.
Scoring = Callable[[Mapping[str, Policy]], tuple[dict[str, Any], Contents]]


def plan_scoring(inputs: Inputs, names: Sequence[str]) -> Scoring:
    """Refuse bad input now, and leave the searches and the scoring for later."""
    if isinstance(inputs.problem, PoolProblem):
        return _plan_services(inputs, inputs.problem, names)
    pending = resolve_policies(inputs, names)
    return lambda own: score_policies(inputs, {name: Contender(each) for name, each in own.items()} | finish(pending))


def _plan_services(inputs: Inputs, pool: PoolProblem, names: Sequence[str]) -> Scoring:
    if pool.spec.highest("job_revenue"):
        raise GpusimError("services are compared by the ratios of their costs; remove env.job_revenue")
    services = {name: _inputs_of(inputs, problem) for name, problem in pool.services.items()}
    plans = {name: plan_scoring(each, names) for name, each in services.items()}
    early = {name: list(each.warnings) for name, each in services.items()}
    unsaid = {name: [each for each in notes if each not in inputs.warnings] for name, notes in early.items()}
    inputs.warn(*split_notes(pool.spec.workload), *merged_notes(unsaid))

    def scoring(own: Mapping[str, Policy]) -> tuple[dict[str, Any], Contents]:
        summaries = {}
        with progress("services") as shown:
            for name, each in services.items():
                shown.note, spec = name, each.problem.spec
                summary, contents = plans[name]({key: fitted_to(policy, spec) for key, policy in own.items()})
                summaries[name] = summary | {"keys": _keys_of(each.problem)}
                shown.advance(1 / len(services))
        inputs.warn(*merged_notes({name: each.warnings[len(early[name]) :] for name, each in services.items()}))
        trained = [name for name, each in pool.spec.workload.members.items() if not each.is_held_out]
        shared = {"task": task_of(pool.settings), "training_services": trained, "warnings": inputs.warnings}
        about_all: dict[str, Any] = {"settings": pool.settings, "assumptions": assumptions(pool)}
        return summarise_services(summaries) | shared, dataclasses.replace(
            contents, **about_all, timelines={}, hourly={}
        )

    return scoring


def _inputs_of(pool: Inputs, problem: Problem) -> Inputs:
    inputs, path = Inputs(problem, is_held_out=True), problem.settings.current
    return inputs if path is None else dataclasses.replace(inputs, current=manifest_at(inputs, path))


def _keys_of(problem: Problem) -> dict[str, Any]:
    """Return the keys that tell this service and its fleet from the others."""
    groups = {"env": problem.spec.env, "workload": problem.settings.workload}
    values = {key: getattr(groups[group], name) for key in FLEET_RANGES for group, name in [key.split(".")]}
    numbers = {key: None if value is None else typical(value) for key, value in values.items()}
    return {"workload.path": problem.settings.workload.path, **numbers}
