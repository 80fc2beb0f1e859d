"""Policies by name: rules, tuned rules, trivial ones, the optimum, manifests, plug-ins and saved runs."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import get_args

from torch import Tensor

from gpusim.autoscalers import catalogue
from gpusim.autoscalers.caveats import caveats
from gpusim.autoscalers.queries.vllm import metric_on
from gpusim.autoscalers.reading import Manifest, read_manifest
from gpusim.autoscalers.slurm.rule import why_no_node_wakes
from gpusim.autoscalers.spaces import default_target
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS, has_tokens
from gpusim.commands.current import current_signals
from gpusim.commands.overlap import trained_seconds
from gpusim.common.errors import GpusimError, as_argument, log
from gpusim.common.files import CHECKPOINT
from gpusim.common.plugins import instantiate
from gpusim.common.progress import Advance, ignore
from gpusim.evaluation.feasibility import why_impossible
from gpusim.evaluation.optimum.exact import Optimum, solve, upper_bound
from gpusim.evaluation.optimum.queue import NoExactSolution
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import require_scoring_memory
from gpusim.policy import Policy
from gpusim.policy.codec import Codec
from gpusim.policy.trivial import RandomPolicy
from gpusim.report.wording import duration
from gpusim.rl.learners import own_network
from gpusim.rl.policy import LearnedPolicy, policy_from_saved
from gpusim.runtime import derive_seed
from gpusim.settings.rules import (
    HpaSettings,
    KedaSettings,
    Metric,
    QueueSettings,
    RuleSettings,
    Signal,
    SlurmSettings,
    StaticSettings,
)
from gpusim.storage.checkpoints import load_checkpoint
from gpusim.storage.curve import Curve
from gpusim.storage.folders import changed_fleet_keys, share_trained
from gpusim.tuning.choice import Tuned
from gpusim.tuning.purchasing import best_purchase, tune_with_purchase
from gpusim.tuning.search import best_constant, best_number, tune

RULES = tuple(catalogue.NAMES.values())
TUNED = "_tuned"
BY_SIGNAL: dict[str, Signal] = {f"keda_on_{signal}": signal for signal in get_args(Signal)}  # they exist only tuned
TRIVIAL = ("random", "constant")
Entry = RuleSettings | Policy


class Lineup:
    """Each name is looked up once. Warnings about the policies are logged, and kept in `notes`."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.settings, self.params = problem, problem.settings, problem.spec.params
        self.tuned: dict[str, Tuned] = {}  # by the rule's name
        self.curves: dict[str, Curve] = {}  # of saved runs
        self.notes: list[str] = []
        self._entries: dict[str, Entry] = {}
        self._problems: dict[str, Problem] = {}
        self._about_runs: list[str] = []

    @cached_property
    def _solution(self) -> Optimum | NoExactSolution:
        try:
            return solve(self.problem.spec, self.problem.runtime.device)
        except NoExactSolution as reason:
            return reason

    @property
    def optimum(self) -> float | None:
        return None if isinstance(self._solution, NoExactSolution) else self._solution.value

    def bound(self, advance: Advance = ignore) -> float | None:
        """A return that no policy can beat, where the optimum is not known."""
        in_hindsight = self.problem.scored.bound(advance)
        return upper_bound(self.problem.spec) if in_hindsight is None else in_hindsight

    @cached_property
    def current(self) -> Manifest | None:
        return None if self.settings.current is None else self._manifest(self.settings.current)

    def baselines(self) -> tuple[str, ...]:
        rules = self.problem.spec.scoring.baselines
        return (*(["current"] if self.current else []), *rules, *([] if self.optimum is None else ["optimal"]))

    def check(self, names: Sequence[str]) -> None:
        """Before scoring these: fail on bad input before any long work, and warn of what would mislead."""
        self.note(self.problem.spec.notes)
        require_scoring_memory(self.problem.scored)
        if len(set(names)) < len(names):
            raise GpusimError("a policy is listed twice; list each once")
        for name in self.settings.plugins:
            if name.removesuffix(TUNED) in (*RULES, "optimal", "current", self.settings.agent.name):
                raise GpusimError(f"the plug-in '{name}' has the name of one of gpusim's own policies; rename it")
        for name in names:
            if name.removesuffix(TUNED) in RULES or self._is_by_signal(name):
                base = self._base(name.removesuffix(TUNED), for_tuning=name.endswith(TUNED))
                stuck = why_no_node_wakes(base, self.params) if isinstance(base, SlurmSettings) else None
                if stuck and name.endswith(TUNED):
                    raise GpusimError(stuck)
            elif name not in TRIVIAL or name in self.settings.plugins:
                self.entry(name)
        if (self.problem.objective or any(name.endswith(TUNED) for name in names)) and (
            why := self.problem.too_short()
        ):
            self.note([why])
        if impossible := why_impossible(self.problem):
            self.note([impossible])
        self.note([*self._about_runs, *self.problem.caveats()])

    def entry(self, name: str, advance: Advance = ignore) -> Entry:
        """`advance` follows the search, where the name is that of a tuned rule."""
        if name not in self._entries:
            self._entries[name] = self._look_up(name, advance)
        return self._entries[name]

    def policy(self, name: str) -> Policy:
        entry, device = self.entry(name), self.problem.runtime.device
        return catalogue.build([entry], self.params, device) if isinstance(entry, RuleSettings) else entry

    def note(self, notes: Iterable[str]) -> None:
        for note in notes:
            if note not in self.notes:
                self.notes.append(note)
                log.warning(note)

    def _look_up(self, name: str, advance: Advance) -> Entry:
        if name in RULES:
            rule = self._base(name)
            if isinstance(rule, StaticSettings | QueueSettings) and None in dataclasses.astuple(rule):
                return best_number(self.problem.fit, rule)
            return rule
        if (system := name.removesuffix(TUNED)) in RULES or self._is_by_signal(name):
            self.tuned[system] = self.search(system, self.problem, advance)
            return self.tuned[system].rule
        if name in self.settings.plugins:
            return self._plugin(name)
        if name in TRIVIAL and not Path(name, CHECKPOINT).is_file():  # a run or a plug-in may have had the name first
            return self._trivial(name)
        if name == "optimal":
            if isinstance(self._solution, NoExactSolution):
                raise self._solution
            return self._solution
        if name == "current":
            if self.current is None:
                raise GpusimError("there is no current policy; add current=FILE, your autoscaler's YAML")
            return self.current.rule
        return (
            self._manifest(name).rule
            if Path(name).suffix.lower() in (".yaml", ".yml", ".json", ".conf")
            else self._saved_run(name)
        )

    @property
    def current_system(self) -> str | None:
        return None if self.current is None else catalogue.name_of(self.current.found.rule)

    def search(self, system: str, problem: Problem, advance: Advance) -> Tuned:
        base, is_own = self._base(system, for_tuning=True), system == self.current_system

        def writable(rule: RuleSettings) -> RuleSettings:
            return (
                catalogue.resolve(self.current.found.writable(rule), self.params) if self.current and is_own else rule
            )

        return tune_with_purchase(problem, lambda own, part: tune(own, base, part, writable), advance)

    def problem_for(self, name: str, policy: Policy | None = None) -> Problem:
        """Under `auto`, each policy has a purchase of its own. `policy` is for one that has no entry here."""
        if name not in self._problems:
            purchase = None
            if name.endswith(TUNED) and name.removesuffix(TUNED) in self.tuned:
                purchase = self.tuned[name.removesuffix(TUNED)].purchase
            elif "auto" in (self.settings.env.reserved_gpus, self.settings.env.spot_share):
                purchase = best_purchase(self.problem, self.policy(name) if policy is None else policy)
            same = (each for each in self._problems.values() if each.purchase == purchase)
            self._problems[name] = next(same, None) or self.problem.buying(purchase)
        return self._problems[name]

    def _base(self, name: str, for_tuning: bool = False) -> RuleSettings:
        """Tuning the user's own system starts from their own settings. Another system keeps their upper limit."""
        rule = self._keda_on(BY_SIGNAL[name]) if name in BY_SIGNAL else getattr(self.settings.rules, name)
        if for_tuning and self.current is not None:
            own = self._resolved(self._with_pod_phase(self.current.found.rule))
            if name == self.current_system:
                return own
            rule = catalogue.with_upper_limit(
                rule, min(catalogue.limits(own, self.params)[1], self.params.supply.max_gpus), self.params
            )
        return self._resolved(rule)

    def _is_by_signal(self, name: str) -> bool:
        return name.endswith(TUNED) and name.removesuffix(TUNED) in BY_SIGNAL and name not in self.settings.plugins

    def _keda_on(self, signal: Signal) -> KedaSettings:
        """On an LLM it reads vLLM's own metrics, so that its manifest holds the query that was simulated."""
        if signal in TOKEN_SIGNALS and not has_tokens(self.params.service):
            raise GpusimError(f"only env=llm has the signal {signal}; choose that, or remove it from tune.signals")
        target = default_target(signal, self.params)
        metric = metric_on(signal, target) if has_tokens(self.params.service) else Metric(signal=signal, target=target)
        return dataclasses.replace(self.settings.rules.keda, metric=metric, other_metrics=())

    def _with_pod_phase(self, rule: RuleSettings) -> RuleSettings:
        """No manifest says whether starting pods are Pending, so that comes from the settings."""
        phase = self.settings.rules.hpa.starting_pods
        return dataclasses.replace(rule, starting_pods=phase) if isinstance(rule, HpaSettings) else rule

    def _trivial(self, name: str) -> Policy:
        """They choose among the same actions as the agent of these settings."""
        problem, agent = self.problem, self.settings.agent
        codec = Codec.of(problem.spec, agent.reach, agent.anchor)
        if name == "constant":
            return best_constant(problem.fit, codec)
        return RandomPolicy(codec, derive_seed(self.settings.eval_seed, "random"), problem.runtime.device)

    def _manifest(self, path: str) -> Manifest:
        # A tuned copy of the current file has the same metrics, and stands beside its diff.
        is_own = path == self.settings.current or Path(path).with_suffix(".diff").is_file()
        manifest = read_manifest(
            path, current_signals(self.settings) if is_own else (), has_tokens(self.params.service)
        )
        self.note([f"{path}: {note}" for note in manifest.notes])
        if self.settings.run is None and (changed := changed_fleet_keys(folder := Path(path).parent, self.settings)):
            fix = f"to keep that fleet, add {as_argument('run', folder)}"
            self.note([f"{path} was tuned with {', '.join(changed)}, unlike now; {fix}"])
        if (gpus := manifest.found.replica_gpus) not in (None, self.params.replica_gpus):
            billed = self.params.replica_gpus
            self.note([f"{path} has {gpus} GPUs a replica, and is billed for {billed}; set env.gpus_per_replica"])
        stated, simulated = manifest.found.node_gpus, self.params.supply.node.gpus
        if isinstance(manifest.rule, SlurmSettings) and (stated or self.settings.env.gpus_per_node) != simulated:
            self.note([f"{path} is simulated with {simulated} GPU(s) a node; check env.gpus_per_node"])
        cold_start_s, deadline_s = self.settings.env.longest_cold_start_s, manifest.found.start_deadline_s
        if deadline_s is not None and cold_start_s > deadline_s:
            self.note(
                [
                    f"{path}: a cold start of {cold_start_s:g} s exceeds Knative's progress-deadline of "
                    f"{deadline_s:g} s, so a real revision would fail to start; raise that annotation"
                ]
            )
        return dataclasses.replace(manifest, rule=self._resolved(self._with_pod_phase(manifest.rule)))

    def _resolved(self, rule: RuleSettings) -> RuleSettings:
        rule = catalogue.resolve(rule, self.params)
        self.note(caveats(rule, self.params))
        return rule

    def _plugin(self, name: str) -> Policy:
        """A throwaway copy is tried on one observation, so that a mistake shows before any long work."""
        obs, node = self.problem.make_env().get_observations(), self.settings.plugins[name]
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
                f"'{name}' is neither a run folder nor one of {', '.join(RULES + TRIVIAL)}, optimal; check the name"
            )
        problem, saved = self.problem, load_checkpoint(name)
        policy = policy_from_saved(saved["policy"], problem.runtime.device, own_network(saved["policy"], problem))
        features = problem.make_env().get_observations()["policy"].shape[-1]
        if policy.codec.kind != problem.spec.kind or policy.num_features != features:
            raise GpusimError(f"{name} was trained on another kind of env or supply; use the env in its config.yaml")
        policy.codec = policy.codec.fitted_to(problem.spec)
        self.curves[name] = saved["progress"]["curve"]
        if (share := share_trained(name, saved["progress"])) < 1:
            self._about_runs.append(
                f"{name} is unfinished, at {share:.0%} of its training; continue it with {as_argument('resume', name)}"
            )
        if seconds := trained_seconds(name, saved, problem):
            self._about_runs.append(
                f"{name} trained on {duration(seconds)} of the days that it is scored on, which flatters it; "
                "score it on later days, with split=test and no more workload.test_days than it held out"
            )
        return policy
