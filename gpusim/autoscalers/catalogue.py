"""From the settings of a rule to the policy that runs it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from gpusim.autoscalers import predictive, simple
from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.controller import Controller
from gpusim.autoscalers.hpa import rule as hpa
from gpusim.autoscalers.keda import rule as keda
from gpusim.autoscalers.kpa import rule as kpa
from gpusim.autoscalers.queries.metrics import expression_of, reads_tokens, require_valid
from gpusim.autoscalers.ray_serve import rule as ray_serve
from gpusim.autoscalers.slurm import rule as slurm
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS, has_tokens, steady_token_signals
from gpusim.common.errors import GpusimError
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
    "slurm": slurm.build,
    "predictive": predictive.build,
}
CONTROLLERS: dict[str, type[Controller]] = {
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
    "slurm": ("min_nodes", "max_nodes"),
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
    batch = BatchedSettings(candidates, space, shape, device)
    policy = _BUILDERS[name_of(candidates[0])](batch, params)
    if any(usable_share(each, params) < 1 for each in (*candidates, *space)):
        policy.capacity = batch.tensor(lambda each: usable_share(each, params))
    return policy


def target_at(utilisation: float, signal: str, params: Params) -> float:
    """The per-replica target that keeps this share of a GPU's slots in use."""
    slots = params.service.slots
    full = {"arrival_rate": slots / (params.service.job_work * params.step_s), "utilisation": 100}.get(signal, slots)
    target = utilisation * full
    if signal in TOKEN_SIGNALS:
        target = steady_token_signals(params.service, target, 1)[signal]
    return max(0.001, round(float(f"{target:.3g}"), 3))


def default_target(signal: str, params: Params, factor: float = 1.0) -> float:
    """For 70% of the requests a second that a replica can serve."""
    share = params.service.share_of_slots(DEFAULT_UTILISATION)
    return target_at(factor * (DEFAULT_UTILISATION if signal == "arrival_rate" else share), signal, params)


def resolve(rule: R, params: Params) -> R:
    """Fill in what follows the env, and check the limits."""
    name = name_of(rule)
    defaults: dict[str, Any] = {"min_gpus": params.supply.min_gpus}
    if name in _LIMITS:
        least, most = _LIMITS[name]
        defaults = {least: max(params.supply.min_gpus, int(name == "hpa")), most: params.supply.max_gpus}
    if isinstance(rule, rules.SlurmSettings):
        defaults = dict(zip(_LIMITS[name], slurm.node_limits(params), strict=True))
    changes: dict[str, Any] = {}

    def with_target(metric: Metric) -> Metric:
        require_valid(metric)
        if reads_tokens(expression_of(metric)) and not has_tokens(params.service):
            raise GpusimError(f"{name} reads tokens or the KV cache; choose env=llm, or another rules.{name}.metric")
        if metric.schedule is not None:
            return dataclasses.replace(metric, target=metric.target or 1.0)
        if metric.query is not None and metric.target is None:
            raise GpusimError(f"{name} has a query and no target; add rules.{name}.metric.target, in the query's units")
        return dataclasses.replace(metric, target=metric.target or default_target(metric.signal, params))

    if isinstance(rule, rules.HpaSettings | rules.KedaSettings):
        changes = {"metric": with_target(rule.metric), "other_metrics": tuple(map(with_target, rule.other_metrics))}
    if isinstance(rule, rules.KpaSettings):
        signal = "arrival_rate" if rule.metric == "rps" else "concurrency"
        defaults["target"] = default_target(signal, params, 1 / DEFAULT_UTILISATION)  # Knative takes 70% of it
    if isinstance(rule, rules.RayServeSettings):
        defaults["target_ongoing_requests"] = default_target("concurrency", params)
    rule = dataclasses.replace(
        rule, **changes, **{key: value for key, value in defaults.items() if getattr(rule, key, 0) is None}
    )
    if name in _LIMITS:
        low, high = (each // _unit(rule, params) for each in limits(rule, params))
        if not int(name == "hpa") <= low <= high or high == 0:
            raise GpusimError(
                f"{name} has {least}={low} and {most}={high}; keep {int(name == 'hpa')} <= {least} <= {most}"
            )
    return rule


def limits(rule: RuleSettings, params: Params) -> tuple[int, int]:
    """In replicas."""
    if name_of(rule) not in _LIMITS:
        return params.supply.min_gpus, params.supply.max_gpus
    low, high = (getattr(rule, key) * _unit(rule, params) for key in _LIMITS[name_of(rule)])
    return low, params.supply.max_gpus if isinstance(rule, rules.KpaSettings) and high == 0 else high


def _unit(rule: RuleSettings, params: Params) -> int:
    """The replicas in one of what its limits count."""
    return params.supply.node.replicas if isinstance(rule, rules.SlurmSettings) else 1


def with_upper_limit(rule: R, most: int, params: Params) -> R:
    """Unless it has one of its own."""
    key = _LIMITS[name_of(rule)][1] if name_of(rule) in _LIMITS else None
    changes: dict[str, Any] = {key: -(-most // _unit(rule, params))} if key and getattr(rule, key) is None else {}
    return dataclasses.replace(rule, **changes)


def slot_limit(rule: RuleSettings) -> int | None:
    """The requests that it lets a replica run at once, if it limits them."""
    if isinstance(rule, rules.KpaSettings):
        return rule.container_concurrency or None
    return rule.max_ongoing_requests if isinstance(rule, rules.RayServeSettings) else None


def usable_share(rule: RuleSettings, params: Params) -> float:
    """Of a GPU's slots."""
    slots = params.service.slots
    return min(1.0, (slot_limit(rule) or slots) / slots) if params.service.scales_capacity else 1.0
