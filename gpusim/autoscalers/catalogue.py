"""From the settings of a rule to the policy that runs it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from gpusim.autoscalers.controller import Columns
from gpusim.autoscalers.hpa import Hpa
from gpusim.autoscalers.keda import Keda
from gpusim.autoscalers.kpa import Kpa
from gpusim.autoscalers.predictive import Predictive
from gpusim.autoscalers.ray_serve import RayServe
from gpusim.autoscalers.simple import QueueRule, Static
from gpusim.errors import GpusimError
from gpusim.policy import Policy
from gpusim.settings import rules
from gpusim.settings.rules import Metric, Rule
from gpusim.sim.params import Params

R = TypeVar("R", bound=Rule)

NAMES: dict[type, str] = {field.type: field.name for field in dataclasses.fields(rules.RuleSettings)}  # type: ignore[misc]
DEFAULT_UTILISATION = 0.7
_CONTROLLERS: dict[str, Any] = {"hpa": Hpa, "keda": Keda, "kpa": Kpa, "ray_serve": RayServe, "predictive": Predictive}
_LIMITS = {
    "hpa": ("min_replicas", "max_replicas"),
    "keda": ("min_replica_count", "max_replica_count"),
    "kpa": ("min_scale", "max_scale"),
    "ray_serve": ("min_replicas", "max_replicas"),
}


def name_of(rule: Rule) -> str:
    return NAMES[type(rule)]


def build(
    settings: Sequence[Any], params: Params, device: torch.device, shape: tuple[int, ...] | None = None
) -> Policy:
    """One policy for many settings of one rule: a row of the batch each, or laid out in `shape`."""
    name, column = name_of(settings[0]), Columns(settings, shape, device)
    if name == "static":
        return Static(column(lambda each: each.gpus, torch.int32))
    if name == "queue":
        return QueueRule(column(lambda each: each.extra_gpus, torch.int32), params.slots)
    return _CONTROLLERS[name](column, params)


def target_at(utilisation: float, signal: str, params: Params) -> float:
    """The per-replica target that keeps this share of a GPU's slots in use."""
    full = {"arrival_rate": params.slots / (params.job_work * params.step_s), "utilisation": 100}.get(
        signal, params.slots
    )
    return max(0.001, round(float(f"{utilisation * full:.3g}"), 3))


def resolve(rule: R, params: Params) -> R:
    """Fill in what follows the env, and check the limits."""
    name = name_of(rule)
    defaults: dict[str, Any] = {"min_gpus": params.min_gpus}
    if name in _LIMITS:
        least, most = _LIMITS[name]
        defaults = {least: max(params.min_gpus, int(name == "hpa")), most: params.max_gpus}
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


def limits(rule: Rule, params: Params) -> tuple[int, int]:
    if name_of(rule) not in _LIMITS:
        return params.min_gpus, params.max_gpus
    low, high = (getattr(rule, key) for key in _LIMITS[name_of(rule)])
    return low, params.max_gpus if isinstance(rule, rules.KpaSettings) and high == 0 else high


def caveats(rule: Rule, params: Params) -> list[str]:
    """Where the simulation departs from what this rule would really do."""
    name, notes = name_of(rule), []
    if (
        isinstance(rule, rules.StaticSettings)
        and not params.min_gpus <= (rule.gpus or params.min_gpus) <= params.max_gpus
    ):
        notes.append(
            f"static asks for {rule.gpus} GPUs, but env.min_gpus and env.max_gpus hold it to {params.min_gpus} to "
            f"{params.max_gpus}"
        )
    if isinstance(rule, rules.KpaSettings) and rule.container_concurrency not in (0, params.slots):
        notes.append(
            f"containerConcurrency is {rule.container_concurrency}, but env.slots_per_gpu is {params.slots}; match them"
        )
    if name in _LIMITS:
        controller = _CONTROLLERS[name]
        finest = controller.loop_s * controller.sub_steps_allowed
        if isinstance(rule, rules.KedaSettings) and rule.polling_interval < controller.loop_s:
            finest = rule.polling_interval
        if params.step_s > finest:
            notes.append(
                f"{name} reacts faster than a {params.step_s:g} s step shows; "
                f"for its full detail use env.step_s={finest:g}"
            )
        low, high = limits(rule, params)
        if low < params.min_gpus or high > params.max_gpus:
            notes.append(
                f"{name} allows {low} to {high} replicas, but env.min_gpus and env.max_gpus hold it to "
                f"{params.min_gpus} to {params.max_gpus}"
            )
    return notes
