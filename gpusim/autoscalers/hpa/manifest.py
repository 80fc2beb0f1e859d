"""This module reads and writes HorizontalPodAutoscaler manifests, and the `behavior` that KEDA shares with them."""

from collections.abc import Callable
from typing import Any

from gpusim.autoscalers.manifests.fields import (
    Fields,
    Placeholder,
    as_quantity,
    camel_case,
    quantity,
    required,
    whole_number,
    without_none,
)
from gpusim.autoscalers.manifests.found import Edits, Found, Match, changed
from gpusim.autoscalers.manifests.metrics import METRIC_NAMES, Located, MetricReader
from gpusim.autoscalers.manifests.target import Draft, Target, deletion_step
from gpusim.settings.rules import Behavior, HpaSettings, Metric, ScalingPolicy, ScalingRules
from gpusim.sim.spec import EnvSpec


def find_hpa(document: Fields, documents: list[Fields]) -> list[Match] | None:
    if document["kind"].node != "HorizontalPodAutoscaler":
        return None
    is_made_by_keda = str(document["metadata"]["name"].node).startswith("keda-hpa-")
    return [] if is_made_by_keda else [Match(document, read_hpa)]


def read_hpa(document: Fields, reader: MetricReader) -> Found:
    spec, located = document["spec"], Located()
    least = spec["minReplicas"].take(whole_number)
    for entry in spec["metrics"]:
        kind = entry["type"].take(str)
        if kind not in ("External", "Object", "Pods"):
            entry.take()
            reader.left_out.append(
                f"{kind} metrics, such as CPU and memory, are not simulated; "
                "scale on an External, Object or Pods metric"
            )
            continue
        source = entry[kind.lower()]
        name, target = required(source["metric"]["name"], str), source["target"]
        target_type = target["type"].take() or "AverageValue"
        value = target["value" if target_type == "Value" else "averageValue"]
        reader.check_role("its metric", (each.node for each in source["metric"]["selector"].descendants()))
        fields = {"target": required(value), "type": "Pods" if kind == "Pods" else target_type}
        if metric := reader.named(name, least == 0, **fields):
            located.append((metric, value))
    first, *others = reader.require_any(
        located, "it has no metrics, and so scales on CPU, which is not simulated; add one"
    )
    rule = HpaSettings(
        min_replicas=1 if least is None else least,
        max_replicas=int(required(spec["maxReplicas"])),
        metric=first,
        other_metrics=tuple(others),
        behavior=read_behavior(spec["behavior"]),
    )

    def edits(tuned: HpaSettings) -> Edits:
        return (
            changed(rule, tuned, {"min_replicas": spec["minReplicas"].path})
            | target_edits(located, tuned.metrics, quantity_text)
            | behavior_edits(spec["behavior"], rule.behavior, tuned.behavior)
        )

    return Found(rule, edits, first_step=deletion_step("hpa", document))


def write_hpa(settings: HpaSettings, target: Target, env: EnvSpec) -> Draft:
    def entry(metric: Metric) -> dict[str, Any]:
        assert metric.target is not None
        kind = "Pods" if metric.type == "Pods" else "External"
        by = "Value" if metric.type == "Value" else "AverageValue"
        says_sum = by == "Value" or (metric.signal.endswith("p95") and kind != "Pods")
        name = METRIC_NAMES[metric.signal] + ("_avg" if metric.aggregate == "mean" else "_sum" * says_sum)
        amount = {"type": by, by[0].lower() + by[1:]: as_quantity(metric.target)}
        served = Placeholder(name, "the name under which your metrics adapter serves this")
        return {"type": kind, kind.lower(): {"metric": {"name": served}, "target": amount}}

    spec = without_none(
        scaleTargetRef=target.reference,
        minReplicas=settings.min_replicas,
        maxReplicas=settings.max_replicas,
        metrics=[entry(metric) for metric in settings.metrics],
        behavior=write_behavior(settings.behavior),
    )
    return Draft(
        "Replace each PLACEHOLDER, and apply it with kubectl.",
        {"apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": target.metadata, "spec": spec},
        ["minReplicas: 0 needs Kubernetes 1.37, or the feature gate HPAScaleToZero."] * (settings.min_replicas == 0),
    )


def quantity_text(value: float) -> int | str:
    return int(value) if value % 1 == 0 else as_quantity(value)


def target_edits(located: Located, tuned: tuple[Metric, ...], convert: Callable[[float], Any]) -> Edits:
    edits: Edits = {}
    for (metric, field), new in zip(located, tuned, strict=True):
        edits |= changed(metric, new, {"target": field.path}, convert)
    return edits


def read_behavior(behavior: Fields) -> Behavior | None:
    def rules(fields: Fields) -> ScalingRules:
        policies = tuple(
            ScalingPolicy(
                type=each["type"].take(), value=each["value"].take(), period_seconds=each["periodSeconds"].take()
            )
            for each in fields["policies"]
        )
        given = without_none(
            stabilization_window_seconds=fields["stabilizationWindowSeconds"].take(),
            select_policy=fields["selectPolicy"].take(),
            tolerance=fields["tolerance"].take(quantity),
        )
        return ScalingRules(policies=policies, **given)

    return Behavior(scale_up=rules(behavior["scaleUp"]), scale_down=rules(behavior["scaleDown"])) if behavior else None


def write_behavior(behavior: Behavior | None) -> dict[str, Any] | None:
    def rules(each: ScalingRules) -> dict[str, Any]:
        return without_none(
            stabilizationWindowSeconds=each.stabilization_window_seconds,
            selectPolicy=each.select_policy,
            tolerance=None if each.tolerance == 0.1 else as_quantity(each.tolerance),  # It needs a feature gate.
            policies=_policies(each.policies) or None,
        )

    return {"scaleUp": rules(behavior.scale_up), "scaleDown": rules(behavior.scale_down)} if behavior else None


def behavior_edits(fields: Fields, old: Behavior | None, new: Behavior | None) -> Edits:
    edits: Edits = {}
    for key, name in (("scaleUp", "scale_up"), ("scaleDown", "scale_down")) if new else ():
        before, after, path = getattr(old or Behavior(), name), getattr(new, name), fields[key].path
        paths = {each: (*path, camel_case(each)) for each in ("stabilization_window_seconds", "select_policy")}
        edits |= changed(before, after, paths) | changed(before, after, {"policies": (*path, "policies")}, _policies)
    return edits


def _policies(policies: tuple[ScalingPolicy, ...]) -> list[dict[str, Any]]:
    return [{"type": each.type, "value": each.value, "periodSeconds": each.period_seconds} for each in policies]
