"""From the settings of a rule to the policy that runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from gpusim.autoscalers import hpa, keda, kpa, predictive, ray_serve, simple
from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.controller import Controller
from gpusim.errors import GpusimError
from gpusim.policy.rule import RulePolicy
from gpusim.settings import rules
from gpusim.settings.rules import Metric, RuleSettings
from gpusim.sim.params import Params

R = TypeVar("R", bound=RuleSettings)

NAMES: dict[type, str] = {field.type: field.name for field in dataclasses.fields(rules.Rules)}  # type: ignore[misc]
DEFAULT_UTILISATION = 0.7
_BUILDERS: dict[str, Callable[[BatchedSettings[Any], Params], RulePolicy]] = {
    "static": simple.build_static,
    "queue": simple.build_queue,
    "hpa": hpa.build,
    "keda": keda.build,
    "kpa": kpa.build,
    "ray_serve": ray_serve.build,
    "predictive": predictive.build,
}
_CONTROLLERS: dict[str, type[Controller]] = {
    "hpa": hpa.Hpa,
    "keda": keda.Keda,
    "kpa": kpa.Kpa,
    "ray_serve": ray_serve.RayServe,
}
_LIMITS = {
    "hpa": ("min_replicas", "max_replicas"),
    "keda": ("min_replica_count", "max_replica_count"),
    "kpa": ("min_scale", "max_scale"),
    "ray_serve": ("min_replicas", "max_replicas"),
}


def name_of(rule: RuleSettings) -> str:
    return NAMES[type(rule)]


def build(
    candidates: Sequence[RuleSettings],
    params: Params,
    device: torch.device,
    *,
    space: Sequence[RuleSettings] = (),
    shape: tuple[int, ...] | None = None,
) -> RulePolicy:
    """One policy for many settings of one rule: a row of the batch each, or laid out in `shape`.

    `space` holds the extremes of a search space. Batches from within it share their compiled code.
    """
    shape = shape or ((1,) if len(candidates) == 1 else (len(candidates), 1))
    return _BUILDERS[name_of(candidates[0])](BatchedSettings(candidates, space, shape, device), params)


def target_at(utilisation: float, signal: str, params: Params) -> float:
    """The per-replica target that keeps this share of a GPU's slots in use."""
    slots = params.service.slots
    full = {"arrival_rate": slots / (params.service.job_work * params.step_s), "utilisation": 100}.get(signal, slots)
    return max(0.001, round(float(f"{utilisation * full:.3g}"), 3))


def resolve(rule: R, params: Params) -> R:
    """Fill in what follows the env, and check the limits."""
    name = name_of(rule)
    defaults: dict[str, Any] = {"min_gpus": params.supply.min_gpus}
    if name in _LIMITS:
        least, most = _LIMITS[name]
        defaults = {least: max(params.supply.min_gpus, int(name == "hpa")), most: params.supply.max_gpus}
    changes: dict[str, Any] = {}

    def with_target(metric: Metric) -> Metric:
        return dataclasses.replace(
            metric, target=metric.target or target_at(DEFAULT_UTILISATION, metric.signal, params)
        )

    if isinstance(rule, rules.HpaSettings | rules.KedaSettings):
        changes = {"metric": with_target(rule.metric), "other_metrics": tuple(map(with_target, rule.other_metrics))}
    if isinstance(rule, rules.KpaSettings):
        defaults["target"] = target_at(1, "arrival_rate" if rule.metric == "rps" else "concurrency", params)
    if isinstance(rule, rules.RayServeSettings):
        defaults["target_ongoing_requests"] = target_at(DEFAULT_UTILISATION, "concurrency", params)
    rule = dataclasses.replace(
        rule, **changes, **{key: value for key, value in defaults.items() if getattr(rule, key, 0) is None}
    )
    if name in _LIMITS:
        low, high = limits(rule, params)
        if not int(name == "hpa") <= low <= high or high == 0:
            raise GpusimError(
                f"{name} has {least}={low} and {most}={high}; keep {int(name == 'hpa')} <= {least} <= {most}"
            )
    return rule


def limits(rule: RuleSettings, params: Params) -> tuple[int, int]:
    if name_of(rule) not in _LIMITS:
        return params.supply.min_gpus, params.supply.max_gpus
    low, high = (getattr(rule, key) for key in _LIMITS[name_of(rule)])
    return low, params.supply.max_gpus if isinstance(rule, rules.KpaSettings) and high == 0 else high


def caveats(rule: RuleSettings, params: Params) -> list[str]:
    """Where the simulation departs from what this rule would really do."""
    name, notes, slots = name_of(rule), [], params.service.slots
    least, most = params.supply.min_gpus, params.supply.max_gpus
    held = f"but env.min_gpus and env.max_gpus hold it to {least} to {most}"
    if isinstance(rule, rules.StaticSettings) and not least <= (rule.gpus or least) <= most:
        notes.append(f"static asks for {rule.gpus} GPUs, {held}")
    if isinstance(rule, rules.KpaSettings) and rule.container_concurrency not in (0, slots):
        notes.append(
            f"containerConcurrency is {rule.container_concurrency}, but env.slots_per_gpu is {slots}; match them"
        )
    if name in _LIMITS:
        controller = _CONTROLLERS[name]
        finest = controller.loop_s * controller.max_sub_steps
        if isinstance(rule, rules.KedaSettings) and rule.polling_interval < controller.loop_s:
            finest = rule.polling_interval
        if params.step_s > finest:
            notes.append(
                f"{name} reacts faster than a {params.step_s:g} s step shows; "
                f"for its full detail use env.step_s={finest:g}"
            )
        low, high = limits(rule, params)
        if low < least or high > most:
            notes.append(f"{name} allows {low} to {high} replicas, {held}")
    return notes
