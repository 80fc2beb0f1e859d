"""This package simulates, tunes, reads and writes Kubernetes' Horizontal Pod Autoscaler (HPA)."""

import dataclasses
from typing import Literal, TypeVar

from gpusim.autoscalers.descriptor import Autoscaler, Limits, slots_in_words
from gpusim.autoscalers.hpa.manifest import find_hpa, write_hpa
from gpusim.autoscalers.hpa.rule import Hpa, build
from gpusim.autoscalers.queries.metrics import (
    OVERLOAD,
    can_wake,
    expression_of,
    reads_tokens,
    require_valid,
    steady_level,
)
from gpusim.autoscalers.spaces import Point, default_target
from gpusim.autoscalers.token_signals import has_token_signals
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Behavior, HpaSettings, KedaSettings, Metric, ScalingPolicy, ScalingRules
from gpusim.sim.spec import EnvSpec

S = TypeVar("S", HpaSettings, KedaSettings)


def with_default_targets(name: str, rule: S, spec: EnvSpec) -> S:
    """Check the metrics of the rule `name`, and give each a target if it has none."""

    def with_target(metric: Metric) -> Metric:
        require_valid(metric)
        if reads_tokens(expression_of(metric)) and not has_token_signals(spec.model.service):
            raise GpusimError(f"{name} reads tokens or the KV cache; choose env=llm, or another rules.{name}.metric")
        if metric.schedule is not None:
            return dataclasses.replace(metric, target=metric.target or 1.0)
        if metric.query is not None and metric.target is None:
            raise GpusimError(f"{name} has a query and no target; add rules.{name}.metric.target, in the query's units")
        return dataclasses.replace(metric, target=metric.target or default_target(metric.signal, spec))

    return dataclasses.replace(
        rule, metric=with_target(rule.metric), other_metrics=tuple(map(with_target, rule.other_metrics))
    )


def metric_caveats(name: str, rule: HpaSettings, spec: EnvSpec, low: int | None, may_sleep: bool) -> list[str]:
    """Return the warnings about an HPA's metrics. `low` is the lower limit, which KEDA may set below its HPA's."""
    assert low is not None and rule.max_replicas is not None
    metrics, notes = rule.metrics, []
    tolerance = (rule.behavior or Behavior()).scale_up.tolerance
    highest = [steady_level(each, OVERLOAD, max(1, low), spec) for each in metrics]
    if low < rule.max_replicas and all(
        level <= (each.target or 0) * (1 + tolerance) for level, each in zip(highest, metrics, strict=True)
    ):
        notes.append(
            f"{name} can never scale up: its metric stops at {highest[0]:g} with {slots_in_words(spec)}, "
            f"and the target of {metrics[0].target:g} cannot be reached and passed by {tolerance:.0%}"
        )
    if may_sleep and not any(can_wake(each, spec) for each in metrics):
        notes.append(
            f"{name} may scale to zero, and can then never wake: its metrics come from the pods; "
            "keep a replica, or add a trigger on a router's metric"
        )
    return notes


def tuned_behavior(base: Behavior | None, point: Point) -> Behavior:
    """Return the stabilisation windows and the scaling policies at a point. The tolerances stay as in `base`."""

    def policy(kind: Literal["Pods", "Percent"], low: float, high: float) -> ScalingPolicy:
        return ScalingPolicy(type=kind, value=round(point.log_uniform(low, high)), period_seconds=60)

    base, pods = base or Behavior(), policy("Pods", 1, 4 + point.peak_gpus / 2)
    up = ScalingRules(
        stabilization_window_seconds=point.choice((0, 0, 30, 60)),
        policies=(pods, policy("Percent", 2, 400)),
        tolerance=base.scale_up.tolerance,
    )
    down = ScalingRules(
        stabilization_window_seconds=point.choice((0, 30, 60, 120, 180, 300, 600)),
        policies=(policy("Percent", 1, 100),),
        tolerance=base.scale_down.tolerance,
    )
    return Behavior(scale_up=up, scale_down=down)


def _with_defaults(rule: HpaSettings, spec: EnvSpec) -> HpaSettings:
    if rule.min_replicas is None:
        rule = dataclasses.replace(rule, min_replicas=max(1, spec.model.supply.min_gpus))
    if rule.min_replicas == 0 and all(each.type == "Pods" for each in rule.metrics):
        raise GpusimError("hpa has min_replicas=0, which needs an External or an Object metric; raise it to 1")
    return with_default_targets("hpa", rule, spec)


def _space(base: HpaSettings, point: Point) -> HpaSettings:
    return dataclasses.replace(
        base,
        min_replicas=point.lower_limit(fewest=int(base.min_replicas != 0)),  # Only Kubernetes 1.37 and later take 0.
        metric=point.with_targets([base.metric])[0],
        behavior=tuned_behavior(base.behavior, point),
        other_metrics=point.with_targets(base.other_metrics),
    )


HPA = Autoscaler(
    HpaSettings,
    build,
    controller=Hpa,
    limits=Limits("min_replicas", "max_replicas"),
    with_defaults=_with_defaults,
    caveats=lambda rule, spec: metric_caveats("hpa", rule, spec, rule.min_replicas, rule.min_replicas == 0),
    space=_space,
    find=find_hpa,
    write=write_hpa,
)
