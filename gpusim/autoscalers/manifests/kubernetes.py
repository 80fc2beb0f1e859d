"""HorizontalPodAutoscaler and KEDA ScaledObject manifests, both ways."""

import dataclasses
import re
from typing import Any

from gpusim.autoscalers.manifests.fields import Fields, as_number, as_quantity, camel_case, present, quantity
from gpusim.autoscalers.manifests.signals import METRIC_NAMES, SignalChooser
from gpusim.errors import GpusimError
from gpusim.settings.rules import Behavior, HpaSettings, KedaSettings, Metric, ScalingPolicy, ScalingRules, Signal

_KEDA_KEYS = (
    "min_replica_count",
    "max_replica_count",
    "idle_replica_count",
    "polling_interval",
    "cooldown_period",
    "initial_cooldown_period",
)
# By trigger type: the keys of its target and activation threshold, and the target's default.
_TRIGGERS: dict[str, tuple[str, str, float | None]] = {
    "prometheus": ("threshold", "activationThreshold", None),
    "aws-sqs-queue": ("queueLength", "activationQueueLength", 5),
    "rabbitmq": ("value", "activationValue", None),
}


def read_hpa(document: Fields, signal_of: SignalChooser) -> HpaSettings:
    spec, metrics, refused = document["spec"], [], []
    for entry in spec["metrics"]:
        kind = entry["type"].node
        if kind not in ("External", "Object", "Pods"):
            refused.append(str(kind))
            continue
        source = entry[entry["type"].take().lower()]
        name, target = str(source["metric"]["name"].take()), source["target"]
        target_type = target["type"].take() or "AverageValue"
        value = _required(target["value" if target_type == "Value" else "averageValue"])
        metrics.append(_metric(signal_of(name), "Pods" if kind == "Pods" else target_type, name, value))
    if not metrics:
        raise GpusimError(
            f"{' and '.join(refused) or 'Resource'} metrics, such as CPU and memory, are not simulated; "
            "scale on an External, Object or Pods metric"
        )
    least = spec["minReplicas"].take()
    return HpaSettings(
        min_replicas=1 if least is None else least,
        max_replicas=int(_required(spec["maxReplicas"])),
        metric=metrics[0],
        other_metrics=tuple(metrics[1:]),
        behavior=_read_behavior(spec["behavior"]),
    )


def read_keda(document: Fields, signal_of: SignalChooser) -> KedaSettings:
    spec, metrics = document["spec"], []
    if spec["advanced"]["scalingModifiers"]:
        raise GpusimError("scalingModifiers are not simulated; give the formula's result as one prometheus trigger")
    for trigger in (each for each in spec["triggers"] if str(each["type"].node) in _TRIGGERS):
        kind, metadata = trigger["type"].take(), trigger["metadata"]
        target_key, activation_key, default = _TRIGGERS[kind]
        known: Signal | None = None
        if kind == "aws-sqs-queue":
            known = "waiting" if str(metadata["scaleOnInFlight"].take()).lower() == "false" else "concurrency"
        if kind == "rabbitmq":
            known = {"QueueLength": "waiting", "MessageRate": "arrival_rate"}.get(str(metadata["mode"].take()))  # type: ignore[assignment]
        text = str(metadata["query"].take()) if kind == "prometheus" else kind
        target = default if default and not metadata[target_key] else _required(metadata[target_key])
        metric = _metric(signal_of(text, known), trigger["metricType"].take() or "AverageValue", text, target)
        metrics.append(dataclasses.replace(metric, activation_threshold=metadata[activation_key].take(quantity) or 0.0))
    if not metrics:
        found = ", ".join(str(each["type"].node) for each in spec["triggers"]) or "none"
        raise GpusimError(f"its triggers ({found}) are not simulated; use one of {', '.join(_TRIGGERS)}")
    given = present(**{key: spec[camel_case(key)].take() for key in _KEDA_KEYS})
    return KedaSettings(
        **present(min_replica_count=0, max_replica_count=100) | given,
        metric=metrics[0],
        other_metrics=tuple(metrics[1:]),
        behavior=_read_behavior(spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]),
    )


def write_hpa(settings: HpaSettings, workload: str) -> dict[str, Any]:
    def entry(metric: Metric) -> dict[str, Any]:
        assert metric.target is not None
        kind, target = (
            "Pods" if metric.type == "Pods" else "External",
            "Value" if metric.type == "Value" else "AverageValue",
        )
        name = METRIC_NAMES[metric.signal] + (
            "_avg" if metric.aggregate == "mean" else "_sum" if target == "Value" else ""
        )
        amount = {"type": target, target[0].lower() + target[1:]: as_quantity(metric.target)}
        return {"type": kind, kind.lower(): {"metric": {"name": name}, "target": amount}}

    spec = present(
        scaleTargetRef={"apiVersion": "apps/v1", "kind": "Deployment", "name": workload},
        minReplicas=settings.min_replicas,
        maxReplicas=settings.max_replicas,
        metrics=[entry(metric) for metric in settings.metrics],
        behavior=_write_behavior(settings.behavior),
    )
    return {
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": {"name": workload},
        "spec": spec,
    }


def write_keda(settings: KedaSettings, workload: str) -> dict[str, Any]:
    def trigger(metric: Metric) -> dict[str, Any]:
        assert metric.target is not None
        metadata = {
            "serverAddress": "http://prometheus:9090",
            "query": f"{'avg' if metric.aggregate == 'mean' else 'sum'}({METRIC_NAMES[metric.signal]})",
            "threshold": as_number(metric.target),
            "activationThreshold": as_number(metric.activation_threshold),
        }
        return {"type": "prometheus", "metricType": metric.type, "metadata": metadata}

    behavior = _write_behavior(settings.behavior)
    spec = present(
        scaleTargetRef={"name": workload},
        **{camel_case(key): getattr(settings, key) for key in _KEDA_KEYS},
        advanced=behavior and {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
        triggers=[trigger(metric) for metric in settings.hpa.metrics],
    )
    return {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": {"name": workload}, "spec": spec}


def _metric(signal: Signal, kind: Any, text: str, target: float) -> Metric:
    is_sum = re.search(r"^\s*sum\b|_sum$", text)
    is_mean = re.search(r"^\s*avg\b|_avg$", text) or (signal == "utilisation" and kind == "Value" and not is_sum)
    return Metric(signal=signal, type=kind, aggregate="mean" if is_mean else "sum", target=target)


def _required(field: Fields) -> float:
    if not field:
        raise GpusimError(f"{field.name} is missing; add it")
    return float(field.take(quantity))


def _read_behavior(behavior: Fields) -> Behavior | None:
    def rules(fields: Fields) -> ScalingRules:
        policies = tuple(
            ScalingPolicy(
                type=each["type"].take(), value=each["value"].take(), period_seconds=each["periodSeconds"].take()
            )
            for each in fields["policies"]
        )
        given = present(
            stabilization_window_seconds=fields["stabilizationWindowSeconds"].take(),
            select_policy=fields["selectPolicy"].take(),
            tolerance=fields["tolerance"].take(quantity),
        )
        return ScalingRules(policies=policies, **given)

    return Behavior(scale_up=rules(behavior["scaleUp"]), scale_down=rules(behavior["scaleDown"])) if behavior else None


def _write_behavior(behavior: Behavior | None) -> dict[str, Any] | None:
    def rules(each: ScalingRules) -> dict[str, Any]:
        return present(
            stabilizationWindowSeconds=each.stabilization_window_seconds,
            selectPolicy=each.select_policy,
            tolerance=None if each.tolerance == 0.1 else as_quantity(each.tolerance),  # the field needs a feature gate
            policies=[{"type": p.type, "value": p.value, "periodSeconds": p.period_seconds} for p in each.policies]
            or None,
        )

    return {"scaleUp": rules(behavior.scale_up), "scaleDown": rules(behavior.scale_down)} if behavior else None
