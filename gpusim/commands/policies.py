"""Policies by name: rules, tuned rules, trivial ones, the optimum, manifests, plug-ins and saved runs."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import get_args

from torch import Tensor

from gpusim.autoscalers import catalogue
from gpusim.autoscalers.gauge import through_gauge
from gpusim.autoscalers.queries.vllm import metric_on
from gpusim.autoscalers.slurm.rule import why_no_node_wakes
from gpusim.autoscalers.spaces import default_target
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS, has_token_signals
from gpusim.commands.inputs import Inputs, manifest_at
from gpusim.commands.overlap import trained_on_service, trained_seconds
from gpusim.common.errors import GpusimError, as_argument
from gpusim.common.files import CHECKPOINT
from gpusim.common.plugins import instantiate
from gpusim.common.progress import Advance, part_of, progress
from gpusim.evaluation.base_stock import best_base_stock
from gpusim.evaluation.feasibility import why_impossible
from gpusim.evaluation.optimum.queue import NoExactSolution
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import require_scoring_memory
from gpusim.policy import Policy
from gpusim.policy.codec import Codec
from gpusim.policy.rule import as_rule
from gpusim.policy.trivial import RandomPolicy
from gpusim.report.wording import duration
from gpusim.rl.frozen import frozen
from gpusim.rl.learners import own_network
from gpusim.rl.policy import policy_from_saved
from gpusim.runtime import derive_seed
from gpusim.settings.rules import KedaSettings, Metric, PretrainedSettings, RuleSettings, Signal, SlurmSettings
from gpusim.sim.spec import EnvSpec
from gpusim.storage.checkpoints import load_checkpoint
from gpusim.storage.curve import Curve
from gpusim.storage.folders import share_trained
from gpusim.tuning.choice import Found, Tuned
from gpusim.tuning.edits import near_own_triggers
from gpusim.tuning.purchasing import tune_with_purchase
from gpusim.tuning.search import OneNumber, best_constant, best_number, search

RULES = tuple(catalogue.NAMES.values())
TUNED = "_tuned"
PRETRAINED = catalogue.NAMES[PretrainedSettings]
SERVED = "serve:"  # Before a run folder, this stands for its policy as KEDA applies it from `gpusim serve`.
BY_SIGNAL: dict[str, Signal] = {f"keda_on_{signal}": signal for signal in get_args(Signal)}  # They exist only tuned.
TRIVIAL = ("random", "constant")
SERVICE_BASELINES = ("hpa", "hpa_tuned", "predictive_tuned")  # Over many services, each gets its own search.
YARDSTICKS = ("base_stock", "bayes", "optimal")  # They exist on the classic model alone.
BUILT_IN = (*RULES, *(name + TUNED for name in (*RULES, *BY_SIGNAL)), *TRIVIAL, *YARDSTICKS, "current")


@dataclasses.dataclass(frozen=True)
class Contender:
    """A policy to score. A rule is kept as its settings, so that several of one rule can run as one batch."""

    entry: RuleSettings | Policy
    tuned: Tuned | None = None
    curve: Curve | None = None  # the learning curve of a saved run
    problem: Problem | None = None  # It is set for a policy that runs on another fleet than the rest.

    @property
    def space(self) -> Sequence[RuleSettings]:
        return self.tuned.space if self.tuned else ()

    def policy(self, spec: EnvSpec) -> Policy:
        entry = self.entry
        return catalogue.build([entry], spec, space=self.space) if isinstance(entry, RuleSettings) else entry


Pending = Callable[[Advance], Contender]  # It does the long work that a policy needs, such as its search.


def baselines(inputs: Inputs) -> tuple[str, ...]:
    rules = SERVICE_BASELINES if inputs.settings.workload.paths else inputs.problem.spec.scoring.baselines
    solved = {"bayes": inputs.bayes, "optimal": inputs.solution}
    best = (name for name, policy in solved.items() if not isinstance(policy, NoExactSolution))
    return (*["current"] * bool(inputs.current), *rules, *best)


def beside_agent(inputs: Inputs) -> tuple[str, ...]:
    """Return the policies that an agent is scored beside. Over many services, `random` would take most of the time."""
    if inputs.settings.policies is not None:
        return inputs.settings.policies
    return (*(("constant",) if inputs.settings.workload.paths else TRIVIAL), *baselines(inputs))


def resolve_policies(inputs: Inputs, names: Sequence[str]) -> dict[str, Pending]:
    """Look up the policies to score. Refuse bad input before any long work, and warn of what would mislead."""
    problem = inputs.problem
    inputs.warn(*problem.spec.notes)
    require_scoring_memory(problem.scored)
    if len(set(names)) < len(names):
        raise GpusimError("a policy is listed twice; list each once")
    for name in inputs.settings.plugins:
        if name in (*BUILT_IN, inputs.settings.agent.name):
            raise GpusimError(f"the plug-in '{name}' has the name of one of gpusim's own policies; rename it")
    pending = {name: resolve_policy(inputs, name) for name in names}
    chooses = problem.slo or any(name.endswith(TUNED) for name in names)
    inputs.warn(problem.too_short() if chooses else None, why_impossible(problem), *problem.caveats())
    return pending


def finish(pending: dict[str, Pending]) -> dict[str, Contender]:
    """Run the searches, with one progress bar for all."""
    contenders, searches = {}, sum(name.endswith(TUNED) for name in pending)
    with progress("tuning") as shown:
        for name, work in pending.items():
            shown.note = name.removesuffix(TUNED)
            contenders[name] = work(part_of(shown.advance, 1 / max(searches, 1)))
    return contenders


def resolve_policy(inputs: Inputs, name: str) -> Pending:
    """Check and load the policy of this name now, and leave any search for later."""
    problem, agent = inputs.problem, inputs.settings.agent
    if name in BUILT_IN and name in (inputs.settings.policies or ()) and Path(name, CHECKPOINT).is_file():
        raise GpusimError(f"{name} is both a run folder and a policy of gpusim's; write ./{name}, or rename the folder")
    if name in BUILT_IN and name.endswith(TUNED):
        tuner = tuner_of(inputs, name.removesuffix(TUNED))
        return lambda advance: Contender((tuned := tuner(problem, advance)).rule, tuned)
    if name in RULES:
        rule = inputs.resolved(getattr(inputs.settings.rules, name))
        if isinstance(rule, OneNumber) and None in dataclasses.astuple(rule):
            return lambda advance: Contender(best_number(problem.fit, rule))
        return lambda advance: Contender(rule)
    if name in TRIVIAL:  # They choose among the same actions as the agent of these settings.
        codec = Codec.of(problem.spec, agent.reach, agent.anchor)
        if name == "constant":
            return lambda advance: Contender(best_constant(problem.fit, codec))
        seed = derive_seed(inputs.settings.eval_seed, "random")
        return lambda advance: Contender(RandomPolicy(codec, seed, problem.runtime.device))
    if name == "base_stock":
        if name not in problem.spec.scoring.baselines:
            raise GpusimError("base_stock is for the classic model; on a fleet, compare with predictive_tuned")
        return lambda advance: Contender(best_base_stock(problem.fit))
    loaded = _load(inputs, name)
    return lambda advance: loaded


def tuner_of(inputs: Inputs, system: str) -> Callable[[Problem, Advance], Tuned]:
    """Return the search of a system. That of the user's own starts from their settings, and others keep their limit."""
    spec, current = inputs.problem.spec, inputs.current
    base = _keda_on(inputs, BY_SIGNAL[system]) if system in BY_SIGNAL else getattr(inputs.settings.rules, system)
    if current is not None:
        own = inputs.from_manifest(current.found.rule)
        most = min(catalogue.limits(own, spec)[1], spec.model.supply.max_gpus)
        base = own if system == inputs.current_system else catalogue.with_upper_limit(base, most, spec)
    base = inputs.resolved(base)
    if isinstance(base, SlurmSettings) and (stuck := why_no_node_wakes(base, spec)):
        raise GpusimError(stuck)

    is_own, floor = system == inputs.current_system, kept_minimum(inputs)

    def writable(rule: RuleSettings) -> RuleSettings:
        rule = catalogue.at_least(rule, floor, spec)
        return catalogue.resolve(
            current.found.writable(near_own_triggers(rule, base)) if current and is_own else rule, spec
        )

    def searched(problem: Problem, advance: Advance) -> Found:
        return search(problem, base, advance, writable, is_own)

    return lambda problem, advance: tune_with_purchase(problem, searched, advance)


def kept_minimum(inputs: Inputs) -> int:
    """Return the fewest replicas that tuned settings may have. The user's minimum may have reasons of its own."""
    if inputs.current is None or inputs.settings.tune.lower_minimum:
        return 0
    return catalogue.limits(inputs.from_manifest(inputs.current.found.rule), inputs.problem.spec)[0]


def _keda_on(inputs: Inputs, signal: Signal) -> KedaSettings:
    """Return KEDA on this signal. Where vLLM has a metric for it, the manifest holds the query that was simulated."""
    has_tokens = has_token_signals(inputs.problem.spec.model.service)
    if signal in TOKEN_SIGNALS and not has_tokens:
        raise GpusimError(f"only env=llm has the signal {signal}; choose that, or remove it from tune.signals")
    target = default_target(signal, inputs.problem.spec)
    metric = metric_on(signal, target) if has_tokens else Metric(signal=signal, target=target)
    return dataclasses.replace(inputs.settings.rules.keda, metric=metric, other_metrics=())


def _load(inputs: Inputs, name: str) -> Contender:
    if name in inputs.settings.plugins:
        return Contender(_plugin(inputs, name))
    if name in ("optimal", "bayes"):
        if isinstance(solved := inputs.solution if name == "optimal" else inputs.bayes, NoExactSolution):
            raise solved
        return Contender(solved)
    if name == "current":
        if inputs.current is None:
            raise GpusimError("there is no current policy; add current=FILE, your autoscaler's YAML")
        return Contender(inputs.current.rule)
    if Path(name).suffix.lower() in (".yaml", ".yml", ".json", ".conf"):
        return Contender(manifest_at(inputs, name).rule)
    if name.startswith(SERVED) and not Path(name).exists():
        run, spec = _saved_run(inputs, name.removeprefix(SERVED)), inputs.problem.spec
        return Contender(through_gauge(as_rule(frozen(run.policy(spec), spec.device)), spec.model.step_s))
    return _saved_run(inputs, name)


def _plugin(inputs: Inputs, name: str) -> Policy:
    """Build a plug-in. A throwaway copy is tried on one observation, so that a mistake shows before any long work."""
    obs, node = inputs.problem.make_env().get_observations(), inputs.settings.plugins[name]
    try:
        actions = instantiate(node)(dict(obs))
    except KeyError as error:
        raise GpusimError(f"{name} reads obs[{error}], which this env lacks; choose another env=") from None
    if not isinstance(actions, Tensor) or actions.numel() != len(obs):
        raise GpusimError(f"{name} gave no tensor with a GPU delta for each cluster; check what it returns")
    return instantiate(node)


def _saved_run(inputs: Inputs, name: str) -> Contender:
    if not Path(name).expanduser().exists():
        raise GpusimError(
            f"'{name}' is neither a run folder nor one of {', '.join(RULES + TRIVIAL + YARDSTICKS)}; check the name"
        )
    problem, saved = inputs.problem, load_checkpoint(name)
    policy = policy_from_saved(saved["policy"], problem.runtime.device, own_network(saved["policy"], problem))
    features = problem.make_env().get_observations()["policy"].shape[-1]
    if policy.codec.kind != problem.spec.kind or policy.num_features != features:
        raise GpusimError(f"{name} was trained on another kind of env or supply; use the env in its config.yaml")
    policy.codec = policy.codec.fitted_to(problem.spec)
    if (share := share_trained(name, saved["progress"])) < 1:
        resume = as_argument("resume", name)
        inputs.warn(f"{name} is unfinished, at {share:.0%} of its training; continue it with {resume}")
    if seconds := trained_seconds(name, saved, problem):
        inputs.warn(
            f"{name} trained on {duration(seconds)} of the days that it is scored on, which flatters it; "
            "score it on later days, with split=test and no more workload.test_days than it held out"
        )
    elif inputs.is_held_out and trained_on_service(saved, problem.spec.workload.trace):
        inputs.warn(f"{name} trained on the fit days of this service, which is therefore not held out from it")
    return Contender(policy, curve=saved["progress"]["curve"])
