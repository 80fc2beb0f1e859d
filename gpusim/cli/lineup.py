"""Policies by name: rules, tuned rules, the optimum, manifests and saved runs."""

import dataclasses
from functools import cached_property
from pathlib import Path

from torch import Tensor

from gpusim.autoscalers import catalogue
from gpusim.autoscalers.manifests import Manifest, read_manifest
from gpusim.errors import GpusimError, log
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scores import Score, score_all
from gpusim.optimum.exact import NoExactSolution, Optimum, solve
from gpusim.plugins import instantiate
from gpusim.policy import Policy
from gpusim.policy.codec import Codec
from gpusim.policy.learned import LearnedPolicy, load_policy
from gpusim.settings.rules import QueueSettings, Rule, StaticSettings
from gpusim.tuning.search import Tuned, best_number, tune

RULES = tuple(catalogue.NAMES.values())
TUNED = "_tuned"


class Lineup:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings, self.params = problem, problem.settings, problem.model.params
        self.tuned: dict[str, Tuned] = {}  # by the rule's name
        self.runs: dict[str, LearnedPolicy] = {}  # by the folder's name
        self.notes = list(problem.model.workload.notes)

    @cached_property
    def _solution(self) -> Optimum | NoExactSolution:
        try:
            return solve(self.problem.model, self.problem.runtime.device)
        except NoExactSolution as reason:
            return reason

    @property
    def optimum(self) -> float | None:
        return self._solution.value if isinstance(self._solution, Optimum) else None

    @cached_property
    def current(self) -> Manifest | None:
        return None if self.settings.current is None else self._manifest(self.settings.current)

    def baselines(self) -> tuple[str, ...]:
        rules = ("static", "queue") if self.params.is_classic else ("static", "hpa", "predictive_tuned")
        return (*(["current"] if self.current else []), *rules, *([] if self.optimum is None else ["optimal"]))

    def check(self, names: tuple[str, ...]) -> None:
        """Fail on bad input before any long work, and before a folder is made."""
        if len(set(names)) < len(names):
            raise GpusimError("a policy is listed twice; list each once")
        for name in self.settings.plugins:
            if name.removesuffix(TUNED) in (*RULES, "optimal", "current", self.settings.agent.name):
                raise GpusimError(f"the plug-in '{name}' has the name of one of gpusim's own policies; rename it")
        for name in names:
            if name.removesuffix(TUNED) in RULES:
                self._base(name.removesuffix(TUNED), for_tuning=name.endswith(TUNED))
            else:
                self.entry(name)
        self._note(self.problem.caveats())

    def entry(self, name: str) -> Rule | Policy:
        if name in RULES:
            rule = self._base(name)
            is_open = isinstance(rule, StaticSettings | QueueSettings) and None in dataclasses.astuple(rule)
            return best_number(self.problem.fit, rule) if is_open else rule  # type: ignore[arg-type]
        if name.removesuffix(TUNED) in RULES:
            return self.tune(name.removesuffix(TUNED)).rule
        if name in self.settings.plugins:
            return self._plugin(name)
        if name == "optimal":
            if isinstance(self._solution, NoExactSolution):
                raise self._solution
            return self._solution
        if name == "current":
            if self.current is None:
                raise GpusimError("there is no current policy; add current=FILE, your autoscaler's YAML")
            return self.current.rule
        if Path(name).suffix in (".yaml", ".yml", ".json"):
            return self._manifest(name).rule
        if name not in self.runs:
            self.runs[name] = self._saved_run(name)
        return self.runs[name]

    def policy(self, name: str) -> Policy:
        entry = self.entry(name)
        return catalogue.build([entry], self.params, self.problem.runtime.device) if isinstance(entry, Rule) else entry

    def tune(self, name: str) -> Tuned:
        if name not in self.tuned:
            settings, base = self.settings, self._base(name, for_tuning=True)
            self.tuned[name] = tune(
                self.problem.fit, base, settings.tune.candidates, settings.slo.p95_wait_s, settings.seed
            )
        return self.tuned[name]

    def score(self, entries: dict[str, Rule | Policy]) -> dict[str, Score]:
        """Settings of one rule run as one batch."""
        batches: dict[object, list[str]] = {}
        for name, entry in entries.items():
            batches.setdefault(type(entry) if isinstance(entry, Rule) else name, []).append(name)
        policies: list[tuple[Policy, int]] = []
        for names in batches.values():
            first, batch = entries[names[0]], [entries[name] for name in names]
            policy = (
                catalogue.build(batch, self.params, self.problem.runtime.device) if isinstance(first, Rule) else first
            )
            policies.append((policy, len(names)))
        order = [name for names in batches.values() for name in names]
        scores = dict(zip(order, score_all(self.problem.scored, policies, self.settings.slo.p95_wait_s), strict=True))
        return {name: scores[name] for name in entries}

    def _base(self, name: str, for_tuning: bool = False) -> Rule:
        """Tuning the user's own system starts from their own settings."""
        if for_tuning and self.current is not None and catalogue.name_of(self.current.rule) == name:
            return self.current.rule
        return self._resolved(getattr(self.settings.rules, name))

    def _manifest(self, path: str) -> Manifest:
        signals = self.settings.current_signal if path == self.settings.current else ()
        manifest = read_manifest(path, [signals] if isinstance(signals, str) else signals or ())
        self._note([f"{path}: {note}" for note in manifest.notes])
        return dataclasses.replace(manifest, rule=self._resolved(manifest.rule))

    def _resolved(self, rule: Rule) -> Rule:
        rule = catalogue.resolve(rule, self.params)
        self._note(catalogue.caveats(rule, self.params))
        return rule

    def _plugin(self, name: str) -> Policy:
        """A throwaway copy is tried on one observation, so that a mistake shows before any long work."""
        obs, node = self.problem.make_env(self.problem.runtime).get_observations(), self.settings.plugins[name]
        try:
            actions = instantiate(node)(dict(obs))
        except KeyError as error:
            raise GpusimError(f"{name} reads obs[{error}], which this env lacks; choose another env=") from None
        if not isinstance(actions, Tensor) or actions.numel() != len(obs):
            raise GpusimError(f"{name} gave no tensor with a GPU delta for each cluster; check what it returns")
        return instantiate(node)

    def _saved_run(self, name: str) -> LearnedPolicy:
        if not Path(name).expanduser().exists():
            raise GpusimError(
                f"'{name}' is neither a run folder nor one of {', '.join(RULES)}, optimal; check the name"
            )
        problem = self.problem
        policy = load_policy(name, problem.runtime.device)
        try:
            policy(problem.make_env(problem.runtime).get_observations())
        except GpusimError as error:
            raise GpusimError(f"{name}: {error}") from None
        own = Codec.of(self.params)
        if (own.queue_gpus == 0) != (policy.codec.queue_gpus == 0):
            raise GpusimError(f"{name} was trained on another kind of env; use the env in its config.yaml")
        # The network is scale-free, so it takes this env's limits and slots, and keeps only its own action range.
        policy.codec = dataclasses.replace(own, reach=policy.codec.reach, levels=policy.codec.levels)
        return policy

    def _note(self, notes: list[str]) -> None:
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                log.warning(note)
