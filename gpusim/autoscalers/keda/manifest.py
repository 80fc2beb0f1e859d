"""This module reads and writes KEDA's ScaledObject."""

import dataclasses
from typing import Any

from gpusim.autoscalers.hpa import manifest as kubernetes
from gpusim.autoscalers.manifests.fields import (
    Fields,
    Placeholder,
    Quoted,
    as_number,
    camel_case,
    plain_number,
    required,
    whole_number,
    without_none,
)
from gpusim.autoscalers.manifests.found import Edits, Found, Match, changed
from gpusim.autoscalers.manifests.metrics import METRIC_NAMES, Located, MetricReader
from gpusim.autoscalers.manifests.platforms import BROKER, BROKER_TRIGGERS
from gpusim.autoscalers.manifests.target import Draft, Target, deletion_step
from gpusim.autoscalers.queries import vllm
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Behavior, KedaSettings, Metric, RuleSettings, Schedule, Signal, StaticSettings
from gpusim.sim.spec import EnvSpec

PREFIX = "autoscaling.keda.sh/"
PAUSES = ("paused-replicas", "paused", "paused-scale-in", "paused-scale-out")
_KEYS = (
    "min_replica_count",
    "max_replica_count",
    "idle_replica_count",
    "polling_interval",
    "cooldown_period",
    "initial_cooldown_period",
)
_DEFAULT_LIMITS: dict[str, Any] = {"min_replica_count": 0, "max_replica_count": 100}
# This maps a trigger's type to the keys of its target and its activation threshold, and to the target's default.
_TRIGGERS: dict[str, tuple[str, str, float | None]] = {
    "prometheus": ("threshold", "activationThreshold", None),
    "aws-sqs-queue": ("queueLength", "activationQueueLength", 5),
    "rabbitmq": ("value", "activationValue", None),
    "cron": ("", "", 1),
}
_WHOLE_TARGETS = ("queueLength",)  # KEDA builds no scaler if one of these is a fraction.


def find_keda(document: Fields, documents: list[Fields]) -> list[Match] | None:
    if document["kind"].node == "ScaledJob":
        raise GpusimError("a KEDA ScaledJob is not simulated; give a ScaledObject")
    return [Match(document, read_keda)] if document["kind"].node == "ScaledObject" else None


def read_keda(document: Fields, reader: MetricReader) -> Found:
    spec, located = document["spec"], Located()
    if spec["advanced"]["scalingModifiers"]["formula"].node:  # A live object has the mapping even if it is empty.
        raise GpusimError("scalingModifiers are not simulated; give the formula's result as one prometheus trigger")
    kinds = [required(trigger["type"], str) for trigger in spec["triggers"]]
    reader.sources += kinds
    for trigger, kind in zip(spec["triggers"], kinds, strict=True):
        if kind not in _TRIGGERS:
            trigger.take()
            reader.left_out.append(
                f"the trigger of type {kind[:40]} is not simulated; use one of {', '.join(_TRIGGERS)}"
            )
        elif metric := _read_trigger(kind, trigger, reader):
            located.append((metric, trigger["metadata"][_TRIGGERS[kind][0]]))
    first, *others = reader.require_any(located, "it has no triggers; add one")
    spec["advanced"]["horizontalPodAutoscalerConfig"]["name"].take()
    behavior = spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"]
    given = without_none(**{key: spec[camel_case(key)].take() for key in _KEYS})
    rule = KedaSettings(
        **_DEFAULT_LIMITS | given,
        metric=first,
        other_metrics=tuple(others),
        behavior=kubernetes.read_behavior(behavior),
    )
    annotations = {name: document["metadata"]["annotations"][PREFIX + name] for name in PAUSES}
    pauses = {name: each for name, each in annotations.items() if each and str(each.take()).lower() != "false"}

    def writable(tuned: KedaSettings) -> KedaSettings:
        first, *others = (
            dataclasses.replace(metric, target=max(1, round(metric.target or 0)))
            if field.path[-1] in _WHOLE_TARGETS
            else metric
            for metric, (_, field) in zip(tuned.hpa.metrics, located, strict=True)
        )
        return dataclasses.replace(tuned, metric=first, other_metrics=tuple(others))

    def edits(tuned: KedaSettings) -> Edits:
        return (
            changed(rule, tuned, {key: spec[camel_case(key)].path for key in _KEYS})
            | kubernetes.target_edits(located, tuned.hpa.metrics, lambda value: Quoted(as_number(value)))
            | kubernetes.behavior_edits(behavior, rule.behavior, tuned.behavior)
            | {each.path: None for each in pauses.values()}
        )

    notes = [f"it is simulated as paused by {PREFIX}{name}; a tuned file removes that annotation" for name in pauses]
    paused = _while_paused(rule, pauses)
    platform = BROKER if BROKER_TRIGGERS & set(kinds) and "prometheus" not in kinds else None
    return Found(rule, edits, writable, paused, notes, deletion_step("scaledobject", document), platform=platform)


def _read_trigger(kind: str, trigger: Fields, reader: MetricReader) -> Metric | None:
    metadata, (target_key, activation_key, default) = trigger["metadata"], _TRIGGERS[kind]
    for each in (trigger["name"], trigger["authenticationRef"], metadata["serverAddress"], metadata["authModes"]):
        each.take()
    read_target = whole_number if target_key in _WHOLE_TARGETS else plain_number
    fields: dict[str, Any] = {
        "type": trigger["metricType"].take() or "AverageValue",
        "target": default if default and not metadata[target_key] else required(metadata[target_key], read_target),
        "activation_threshold": metadata[activation_key].take(plain_number) or 0.0,
    }
    if kind == "prometheus":
        return reader.queried(required(metadata["query"], str), **fields)
    if kind == "cron":
        from gpusim.autoscalers.queries.schedule import check

        times = {key: required(metadata[key], str) for key in ("start", "end", "timezone")}
        check(schedule := Schedule(replicas=required(metadata["desiredReplicas"], whole_number), **times))
        return reader.noted("the cron trigger", Metric(schedule=schedule, **fields))
    measured: Signal = "waiting" if str(metadata["scaleOnInFlight"].take()).lower() == "false" else "concurrency"
    if kind == "rabbitmq":
        if (mode := metadata["mode"].take(str)) not in ("QueueLength", "MessageRate"):
            reader.left_out.append(f"RabbitMQ's mode {str(mode)[:40]} is not simulated; use QueueLength or MessageRate")
            return None
        protocol, host = metadata["protocol"].take(), str(metadata["host"].take())
        is_http = (
            mode == "MessageRate" or protocol == "http" or (protocol in (None, "auto") and host.startswith("http"))
        )
        counts_running = is_http and str(metadata["excludeUnacknowledged"].take()).lower() != "true"
        measured = "concurrency" if counts_running else "waiting"
        if mode == "MessageRate":  # The trigger is also active while the queue holds messages.
            measured, fields["activation_signal"] = "arrival_rate", measured
    return reader.known(f"the {kind} trigger", measured, **fields)


def _while_paused(rule: KedaSettings, pauses: dict[str, Fields]) -> RuleSettings | None:
    if "paused-replicas" in pauses:
        return StaticSettings(gpus=pauses["paused-replicas"].take(whole_number))
    for pause, direction in (("paused-scale-in", "scale_down"), ("paused-scale-out", "scale_up")):
        if pause in pauses or "paused" in pauses:
            behavior = rule.behavior or Behavior()
            disabled = dataclasses.replace(getattr(behavior, direction), select_policy="Disabled")
            rule = dataclasses.replace(rule, behavior=dataclasses.replace(behavior, **{direction: disabled}))
    if {"paused", "paused-scale-in"} & set(pauses):  # These also stop KEDA's own step to zero.
        rule = dataclasses.replace(rule, min_replica_count=max(1, rule.min_replica_count or 0), idle_replica_count=None)
    return rule if pauses else None


def _query_of(metric: Metric) -> str:
    if metric.query in vllm.QUERIES.values() or (metric.is_plain and metric.signal in TOKEN_SIGNALS):
        return Placeholder(metric.query or vllm.last_step_query(metric), "add the labels that select your model")
    plain = f"{'avg' if metric.aggregate == 'mean' else 'sum'}({METRIC_NAMES[metric.signal]})"
    return metric.query or Placeholder(plain, "your own series that measures this")


def write_keda(settings: KedaSettings, target: Target, env: EnvSpec) -> Draft:
    def trigger(metric: Metric) -> dict[str, Any]:
        assert metric.target is not None
        if (schedule := metric.schedule) is not None:
            times = {"timezone": schedule.timezone, "start": schedule.start, "end": schedule.end}
            return {"type": "cron", "metadata": times | {"desiredReplicas": str(schedule.replicas)}}
        metadata = {
            "serverAddress": Placeholder("http://prometheus:9090", "your Prometheus"),
            "query": _query_of(metric),
            "threshold": as_number(metric.target),
            "activationThreshold": as_number(metric.activation_threshold),
        }
        return {"type": "prometheus", "metricType": metric.type, "metadata": metadata}

    behavior = kubernetes.write_behavior(settings.behavior)
    keys = _KEYS if settings.may_sleep else _DEFAULT_LIMITS  # KEDA warns of the others where they have no effect.
    spec = without_none(
        scaleTargetRef=target.reference,
        **{camel_case(key): getattr(settings, key) for key in keys},
        advanced=behavior and {"horizontalPodAutoscalerConfig": {"behavior": behavior}},
        triggers=[trigger(metric) for metric in settings.hpa.metrics],
    )
    return Draft(
        "Replace each PLACEHOLDER, add any authenticationRef that Prometheus needs, and apply it with kubectl.",
        {"apiVersion": "keda.sh/v1alpha1", "kind": "ScaledObject", "metadata": target.metadata, "spec": spec},
        [
            f"It was scored as active while {each.activation_signal} is too, which no Prometheus trigger can hold."
            for each in settings.hpa.metrics
            if each.activation_signal
        ],
    )
