"""Read what a command is given: the fleet, its load and the user's own autoscaler."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from gpusim.autoscalers import catalogue
from gpusim.autoscalers.caveats import caveats
from gpusim.autoscalers.reading import Manifest
from gpusim.commands.platform import fill_settings, read_for
from gpusim.commands.questions import problem_of
from gpusim.common.errors import as_argument, log
from gpusim.evaluation.optimum.exact import Optimum, bayes, solve
from gpusim.evaluation.optimum.queue import NoExactSolution
from gpusim.evaluation.problem import Problem
from gpusim.policy import Policy
from gpusim.settings.rules import HpaSettings, RuleSettings, SlurmSettings
from gpusim.settings.run import RunSettings
from gpusim.storage.folders import changed_fleet_keys
from gpusim.workloads.workload import OwnWorkload, Workload


@dataclass(frozen=True)
class Inputs:
    problem: Problem
    current: Manifest | None = None  # the user's own autoscaler, with its rule resolved
    warnings: list[str] = dataclasses.field(default_factory=list)  # All that `warn` has logged go into the summary.
    shown: set[str] = dataclasses.field(default_factory=set)  # The fleets of one command log each warning once.
    is_held_out: bool = False  # This is one of many services. Their warnings are merged, and only then logged.

    @property
    def settings(self) -> RunSettings:
        return self.problem.settings

    @property
    def current_system(self) -> str | None:
        return None if self.current is None else catalogue.name_of(self.current.found.rule)

    @cached_property
    def solution(self) -> Optimum | NoExactSolution:
        try:
            return solve(self.problem.spec, self.problem.runtime.device)
        except NoExactSolution as reason:
            return reason

    @cached_property
    def bayes(self) -> Policy | NoExactSolution:
        try:
            return bayes(self.problem.spec, self.problem.runtime.device)
        except NoExactSolution as reason:
            return reason

    @property
    def optimum(self) -> float | None:
        return None if isinstance(self.solution, NoExactSolution) else self.solution.value

    def warn(self, *warnings: str | None) -> None:
        for warning in warnings:
            if warning and warning not in self.warnings:
                self.warnings.append(warning)
                if warning not in self.shown and not self.is_held_out:
                    self.shown.add(warning)
                    log.warning(warning)

    def resolved(self, rule: RuleSettings) -> RuleSettings:
        """Fill in the rule's settings that follow the env, and warn of what it cannot do there."""
        rule = catalogue.resolve(rule, self.problem.spec)
        self.warn(*caveats(rule, self.problem.spec))
        return rule

    def from_manifest(self, rule: RuleSettings) -> RuleSettings:
        """Resolve a manifest's rule. No manifest says whether starting pods are Pending, so the settings do."""
        phase = self.settings.rules.hpa.starting_pods
        return self.resolved(dataclasses.replace(rule, starting_pods=phase) if isinstance(rule, HpaSettings) else rule)


def read_inputs(settings: RunSettings, workload: Workload | OwnWorkload, advises: bool = False) -> Inputs:
    """Read the user's manifest and the load, and build the fleet. A command that `advises` guesses no fact."""
    filled = fill_settings(settings, workload)
    return inputs_of(problem_of(filled, workload, advises), filled.current, filled.note)


def inputs_of(
    problem: Problem, manifest: Manifest | None = None, note: str | None = None, shown: set[str] | None = None
) -> Inputs:
    """Return the inputs of a fleet that is already built. The user's manifest is read, unless it is given."""
    inputs, path = Inputs(problem, shown=set() if shown is None else shown), problem.settings.current
    inputs.warn(note)
    return inputs if path is None else dataclasses.replace(inputs, current=manifest_at(inputs, path, manifest))


def manifest_at(inputs: Inputs, path: str, manifest: Manifest | None = None) -> Manifest:
    """Return the file's autoscaler with its rule resolved, and warn where the file describes another fleet."""
    settings, supply = inputs.settings, inputs.problem.spec.model.supply
    manifest = manifest or read_for(settings, path)
    inputs.warn(*(f"{path}: {note}" for note in manifest.notes))
    if settings.run is None and (changed := changed_fleet_keys(folder := Path(path).parent, settings)):
        fix = f"to keep that fleet, add {as_argument('run', folder)}"
        inputs.warn(f"{path} was tuned with {', '.join(changed)}, unlike now; {fix}")
    inputs.warn(*(f"{path}: {note}" for note in manifest.workload.differences(inputs.problem.spec.env)))
    stated = manifest.found.node_gpus or settings.env.gpus_per_node
    if isinstance(manifest.rule, SlurmSettings) and stated != supply.node.gpus:
        inputs.warn(f"{path} is simulated with {supply.node.gpus} GPU(s) a node; check env.gpus_per_node")
    cold_start_s, deadline_s = settings.env.longest_cold_start_s, manifest.found.start_deadline_s
    if deadline_s is not None and cold_start_s > deadline_s:
        inputs.warn(
            f"{path}: a cold start of {cold_start_s:g} s exceeds Knative's progress-deadline of "
            f"{deadline_s:g} s, so a real revision would fail to start; raise that annotation"
        )
    return dataclasses.replace(manifest, rule=inputs.from_manifest(manifest.rule))
