"""The catalogue lists every autoscaler, and takes any rule's settings to the code of its own system."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.descriptor import Autoscaler
from gpusim.autoscalers.hpa import HPA
from gpusim.autoscalers.keda import KEDA
from gpusim.autoscalers.kpa import KPA
from gpusim.autoscalers.predictive import PREDICTIVE
from gpusim.autoscalers.pretrained import PRETRAINED
from gpusim.autoscalers.ray_serve import RAY_SERVE
from gpusim.autoscalers.simple import QUEUE, STATIC
from gpusim.autoscalers.slurm import SLURM
from gpusim.autoscalers.spaces import Point
from gpusim.common.errors import GpusimError
from gpusim.policy.rule import RulePolicy
from gpusim.settings.rules import PredictiveSettings, Rules, RuleSettings, StaticSettings
from gpusim.sim.spec import EnvSpec

SIZE_KEYS = {StaticSettings: "gpus", PredictiveSettings: "min_gpus"}  # These hold the minimum of rules with no limits.
R = TypeVar("R", bound=RuleSettings)

# A YAML document belongs to the first of these that recognises it. For example, an HPA may have Knative's annotations.
AUTOSCALERS: tuple[Autoscaler[Any], ...] = (HPA, KEDA, SLURM, KPA, STATIC, RAY_SERVE, PREDICTIVE, PRETRAINED, QUEUE)
NAMES: dict[type, str] = {field.type: field.name for field in dataclasses.fields(Rules)}  # type: ignore[misc]
_BY_SETTINGS = {each.settings: each for each in AUTOSCALERS}


def name_of(rule: RuleSettings) -> str:
    return NAMES[type(rule)]


def autoscaler_of(rule: R) -> Autoscaler[R]:
    return _BY_SETTINGS[type(rule)]


def build(
    candidates: Sequence[RuleSettings],
    spec: EnvSpec,
    *,
    space: Sequence[RuleSettings] = (),
    shape: tuple[int, ...] | None = None,
) -> RulePolicy:
    """Return one policy for many settings of one rule. Each takes a row of the batch, unless `shape` lays them out.

    `space` holds the extremes of a search space. Batches from within it share their compiled code.
    """
    shape = shape or ((1,) if len(candidates) == 1 else (len(candidates), 1))
    batch = BatchedSettings(candidates, space, shape, spec.device)
    policy = autoscaler_of(candidates[0]).build(batch, spec)
    if any(usable_share(each, spec) < 1 for each in (*candidates, *space)):
        policy.capacity = batch.tensor(lambda each: usable_share(each, spec))
    return policy


def settings_at(base: RuleSettings, coordinates: Iterable[float], spec: EnvSpec, peak_gpus: int) -> RuleSettings:
    """Return the resolved settings `base`, tuned as a point of the unit cube says."""
    point = Point(iter(coordinates), spec, peak_gpus, limits(base, spec)[1], usable_share(base, spec))
    return autoscaler_of(base).space(base, point)


def resolve(rule: R, spec: EnvSpec) -> R:
    """Fill in the unset settings that follow the env, and check the limits."""
    autoscaler = autoscaler_of(rule)
    rule = with_upper_limit(autoscaler.with_defaults(rule, spec), spec.model.supply.max_gpus, spec)
    if (keys := autoscaler.limits) is not None:
        unit, lower, upper = keys.unit(spec), keys.lower_key, keys.upper_key
        rule = _with_default(rule, lower, math.ceil(spec.model.supply.min_gpus / unit))
        low, high = (each // unit for each in limits(rule, spec))
        if low > high or high == 0:
            raise GpusimError(
                f"{name_of(rule)} has {lower}={low} and {upper}={high}; keep {lower} <= {upper}, and {upper} above 0"
            )
    return rule


def limits(rule: RuleSettings, spec: EnvSpec) -> tuple[int, int]:
    """Return the fewest and the most replicas that a resolved rule allows."""
    if (keys := autoscaler_of(rule).limits) is None:
        return spec.model.supply.min_gpus, spec.model.supply.max_gpus
    low, high = (getattr(rule, key) * keys.unit(spec) for key in (keys.lower_key, keys.upper_key))
    return low, spec.model.supply.max_gpus if keys.zero_is_unlimited and high == 0 else high


def with_upper_limit(rule: R, most: int, spec: EnvSpec) -> R:
    """Limit the rule to `most` replicas, unless it has an upper limit of its own."""
    keys = autoscaler_of(rule).limits
    return rule if keys is None else _with_default(rule, keys.upper_key, math.ceil(most / keys.unit(spec)))


def with_minimum(rule: R, least: int, spec: EnvSpec) -> R:
    """Return the rule with a lower limit of `least` replicas. A rule that has no such limit stays as it is."""
    if key := SIZE_KEYS.get(type(rule)):
        return _with(rule, key, least)
    keys = autoscaler_of(rule).limits
    return rule if keys is None else _with(rule, keys.lower_key, math.ceil(least / keys.unit(spec)))


def at_least(rule: R, least: int, spec: EnvSpec) -> R:
    """Return the nearest settings that never have fewer than `least` replicas."""
    if key := SIZE_KEYS.get(type(rule)):
        return _with(rule, key, max(least, getattr(rule, key)))
    low, high = limits(rule, spec)
    if high < least and (keys := autoscaler_of(rule).limits):  # A search of Slurm's settings may lower the upper limit.
        rule = _with(rule, keys.upper_key, math.ceil(least / keys.unit(spec)))
    return with_minimum(rule, least, spec) if low < least else rule


def _with(rule: R, key: str, value: Any) -> R:
    return dataclasses.replace(rule, **{key: value})


def _with_default(rule: R, key: str, value: Any) -> R:
    return _with(rule, key, value) if getattr(rule, key) is None else rule


def usable_share(rule: RuleSettings, spec: EnvSpec) -> float:
    """Return the share of a replica's slots that the rule's cap on concurrent requests leaves usable."""
    slots, keys = spec.model.service.slots, autoscaler_of(rule).slot_limit
    return min(1.0, (getattr(rule, keys[0]) or slots) / slots) if keys and spec.model.service.scales_capacity else 1.0
