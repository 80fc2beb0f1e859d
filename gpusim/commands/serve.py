"""Run a policy on a live fleet, or write the manifests that do."""

import dataclasses
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from gpusim.autoscalers import catalogue
from gpusim.autoscalers.gauge import behind_gauge
from gpusim.autoscalers.gauge_manifest import as_arguments, stated_keys, write_served
from gpusim.autoscalers.manifests.target import Target
from gpusim.autoscalers.pretrained.history import HISTORY_HOURS
from gpusim.commands import config
from gpusim.commands.export import without_trace
from gpusim.commands.inputs import inputs_of
from gpusim.commands.platform import fill_settings
from gpusim.commands.policies import PRETRAINED
from gpusim.commands.questions import problem_of, require_stated
from gpusim.common.errors import GpusimError
from gpusim.common.files import CHECKPOINT, atomic_write
from gpusim.deploy import loop
from gpusim.deploy.controller import Controller
from gpusim.evaluation.problem import Problem
from gpusim.policy import Policy
from gpusim.rl.learners import own_network
from gpusim.rl.policy import policy_from_saved
from gpusim.runtime import Runtime
from gpusim.settings.platform import SERVING
from gpusim.settings.rules import PretrainedSettings
from gpusim.settings.run import RunSettings
from gpusim.sim.params import HOUR_S
from gpusim.sim.services.fleet import HORIZONS
from gpusim.sim.spec import EnvSpec
from gpusim.storage.checkpoints import load_checkpoint, policy_alone
from gpusim.storage.folders import stored_settings, with_stored_fleet
from gpusim.traces.prometheus.live import LiveFleet

HISTORY_HORIZONS = 5  # After this many time constants, an average has forgotten 99% of where it began.


class Served(NamedTuple):
    policy: Policy
    entry: PretrainedSettings | dict[str, Any]  # the rule's resolved settings, or the run's checkpoint
    spec: EnvSpec  # It is built from `stated_keys` alone, as it is in the pod.
    least: int  # the fewest replicas that the policy asks for
    history_s: float
    target: Target


def serve(settings: RunSettings, say: Callable[[str], object]) -> NoReturn:
    served = load_served(settings)
    loop.run(controller_of(served, settings), settings.serve, say, _described(served))


def export_manifests(settings: RunSettings, path: Path) -> list[str]:
    """Write the file, and return the lines to show."""
    served = load_served(settings)
    if settings.serve.prometheus is not None:  # This refuses what the pod would refuse.
        deployment = settings.serve.deployment or served.target.name
        own = dataclasses.replace(settings.serve, deployment=deployment)
        controller_of(served, dataclasses.replace(settings, serve=own))
    if isinstance(served.entry, dict) and served.entry["policy"]["architecture"] is None:
        raise GpusimError("the run's agent has a network of its own, whose code no manifest holds; export it as ONNX")
    policy = policy_alone(served.entry) if isinstance(served.entry, dict) else served.entry
    text = write_served(policy, served.target, served.spec, settings.serve)
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path, is_new=True) as file:
        file.write(text.encode())
    return [_described(served), f"Wrote {path}. Its first lines say how to apply it."]


def controller_of(served: Served, settings: RunSettings) -> Controller:
    own, step_s = settings.serve, round(served.spec.model.step_s)
    fleet = LiveFleet(own, step_s, served.spec.model.metric_delay * step_s, own.policy == PRETRAINED)
    if not served.least and fleet.is_vllm:
        raise GpusimError(
            "vLLM's series come from the replicas, and cannot wake a fleet from zero; keep a minimum, as with "
            "env.min_gpus=1, or add serve.queries.requests with a gateway's count"
        )
    history_s = served.history_s if own.history_s is None else own.history_s
    return Controller(served.policy, served.spec, fleet, history_s, Runtime("cpu", settings.compile))


def load_served(settings: RunSettings) -> Served:
    if (name := settings.serve.policy or settings.run) is None:
        raise GpusimError("there is no policy; add serve.policy=pretrained, or run=FOLDER, which `gpusim train` wrote")
    settings, is_rule = dataclasses.replace(settings, device="cpu", compile=False), settings.serve.policy == PRETRAINED
    saved = None if is_rule else _checkpoint(name, settings)
    if {settings.env.kind, saved["policy"]["codec"]["kind"] if saved else settings.env.kind} - set(SERVING):
        raise GpusimError("serve scales a fleet that serves requests; use a policy of env=inference or env=llm")
    if settings.env.step_s % 1:
        raise GpusimError("Prometheus is read at whole seconds; use a policy with a whole env.step_s")
    if saved and _is_as_trained(settings):
        return _run_on(saved, _as_trained(settings, saved["policy"]["codec"]), settings, Target())
    filled = fill_settings(settings)
    inputs = inputs_of(problem_of(filled, None), filled.current, filled.note)
    if settings.serve.policy is not None:
        require_stated(filled, inputs.problem.spec.workload)
    keys, target = stated_keys(inputs.problem.spec), inputs.current.target if inputs.current else Target()
    if saved:
        return _run_on(saved, keys, settings, target)
    rule, spec = inputs.resolved(settings.rules.pretrained), _problem(keys, settings).spec
    assert isinstance(rule, PretrainedSettings)
    policy, history_s = behind_gauge(catalogue.build([rule], spec)), HISTORY_HOURS * HOUR_S
    least = max(catalogue.limits(rule, spec)[0], spec.model.supply.min_gpus)
    return Served(policy, rule, spec, least, history_s, target)


def _checkpoint(name: str, settings: RunSettings) -> dict[str, Any]:
    if not (path := Path(name).expanduser()).exists():
        raise GpusimError(f"'{name}' is neither a run folder nor {PRETRAINED}; check serve.policy")
    if settings.serve.policy is None and not (path / CHECKPOINT).exists():
        raise GpusimError(f"{name} holds no trained policy; to take only its fleet, add serve.policy={PRETRAINED}")
    return load_checkpoint(name)


def _is_as_trained(settings: RunSettings) -> bool:
    """Return whether the checkpoint's own numbers describe the fleet, so that the run's trace is not needed."""
    if settings.run is None or settings.serve.policy is not None or settings.env.reserved_gpus == "auto":
        return False
    stored, given = config.validate(stored_settings(settings.run, settings)), with_stored_fleet(settings, settings.run)
    return all(getattr(stored, key) == getattr(given, key) for key in ("env", "workload", "current"))


def _as_trained(settings: RunSettings, codec: dict[str, Any]) -> dict[str, Any]:
    keys = stated_keys(without_trace(settings, codec).spec)
    return keys | {f"env.{key}": codec[key] * keys["env.gpus_per_replica"] for key in ("min_gpus", "max_gpus")}


def _run_on(saved: dict[str, Any], keys: dict[str, Any], settings: RunSettings, target: Target) -> Served:
    problem = _problem(keys, settings)
    spec, policy = problem.spec, policy_from_saved(saved["policy"], actor=own_network(saved["policy"], problem))
    features = problem.make_env().get_observations()["policy"].shape[-1]
    if policy.num_features != features or spec.env.node_start_s:
        raise GpusimError(
            "the policy reads a budget, nodes or spot GPUs, which no query gives, or its reservation differs; train it "
            "without them, or export it as ONNX"
        )
    policy.codec = policy.codec.fitted_to(spec)
    history_s = HISTORY_HORIZONS * HORIZONS[-1] * max(spec.cold_start, 4) * spec.model.step_s
    return Served(policy, saved, spec, spec.model.supply.min_gpus, history_s, target)


def _problem(keys: dict[str, Any], settings: RunSettings) -> Problem:
    stated = config.compose(["env=inference", "device=cpu", "compile=false", *as_arguments(keys)])
    return Problem.of(dataclasses.replace(stated, agent=settings.agent))


def _described(served: Served) -> str:
    return f"The fleet is {shlex.join(as_arguments(stated_keys(served.spec)))}"
