"""This module reads KServe's InferenceService, whose predictor is scaled by Knative or by KEDA."""

import dataclasses
import math

from gpusim.autoscalers.hpa import manifest as kubernetes
from gpusim.autoscalers.kpa import manifest as knative
from gpusim.autoscalers.manifests.fields import Fields, Quoted, as_number, plain_number, required
from gpusim.autoscalers.manifests.found import Edits, Found, Match, Priority, changed
from gpusim.autoscalers.manifests.metrics import Located, MetricReader
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Behavior, KedaSettings, KpaSettings, ScalingRules

PREFIX = "serving.kserve.io/"
DEFAULT_WINDOWS_S = {"scaleUp": 0, "scaleDown": 300}  # KServe's ConfigMap comes with these.


def find_kserve(document: Fields, documents: list[Fields]) -> list[Match] | None:
    if document["kind"].node != "InferenceService":
        return None
    annotations = document["metadata"]["annotations"]
    scaler, mode = (annotations[PREFIX + key].take() for key in ("autoscalerClass", "deploymentMode"))
    mode = mode or document["status"]["deploymentMode"].node  # A cluster's default mode shows only there.
    if scaler == "keda":
        return [Match(document, _read_with_keda)]
    if scaler in ("hpa", "external", "none") or mode in ("RawDeployment", "Standard", "ModelMesh"):
        return [Match(document, _refuse, Priority.SCALED_FROM_OUTSIDE)]
    return [Match(document, lambda part, reader: _read_with_knative(part, documents))]


def _read_with_knative(document: Fields, documents: list[Fields]) -> Found:
    """Read the Knative settings. The predictor's own fields win over annotations."""
    predictor = document["spec"]["predictor"]
    places = [document["metadata"]["annotations"], predictor["annotations"]]
    own = {"min-scale": predictor["minReplicas"], "max-scale": predictor["maxReplicas"]}
    own |= {
        key: predictor[name] for key, name in (("target", "scaleTarget"), ("metric", "scaleMetric")) if predictor[name]
    }
    found = knative.read_annotated(places, predictor["containerConcurrency"], documents, own, {"min-scale": 1})

    def writable(tuned: KpaSettings) -> KpaSettings:
        """Round `scaleTarget` up to a whole number, and lower the utilisation to make up for that."""
        if "target" not in own or tuned.target is None or tuned.target % 1 == 0:
            return tuned
        share = tuned.target_utilization_percentage * tuned.target / math.ceil(tuned.target)
        return dataclasses.replace(
            tuned, target=math.ceil(tuned.target), target_utilization_percentage=max(1, round(share, 1))
        )

    return dataclasses.replace(found, writable=writable)


def _read_with_keda(document: Fields, reader: MetricReader) -> Found:
    predictor, located = document["spec"]["predictor"], Located()
    for entry in predictor["autoScaling"]["metrics"]:
        source, target = entry["external"]["metric"], entry["external"]["target"]["value"]
        if entry["type"].take(str) != "External" or source["backend"].take() != "prometheus":
            entry.take()
            reader.left_out.append(
                f"KServe's {entry['type'].node} metric is not simulated; use an External one from Prometheus"
            )
        elif metric := reader.queried(required(source["query"], str), target=required(target, plain_number)):
            located.append((metric, target))
    first, *others = reader.require_any(located, "its predictor has no autoScaling.metrics; add one")
    least = 1 if not predictor["minReplicas"] else predictor["minReplicas"].take(int)
    most = max(1, least, predictor["maxReplicas"].take(int) or 0)
    behavior, windows = predictor["autoScaling"]["behavior"], []
    for direction, default in DEFAULT_WINDOWS_S.items():
        window = behavior[direction]["stabilizationWindowSeconds"]
        windows.append(window.take() if window else default)
    rule = KedaSettings(
        min_replica_count=least,
        max_replica_count=most,
        metric=first,
        other_metrics=tuple(others),
        behavior=_behavior_of(*windows),
    )

    def writable(tuned: KedaSettings) -> KedaSettings:
        """Keep what KServe passes on to KEDA: the minimum, the targets and the two stabilisation windows."""
        assert tuned.behavior is not None
        up, down = (each.stabilization_window_seconds for each in (tuned.behavior.scale_up, tuned.behavior.scale_down))
        kept = {key: getattr(tuned, key) for key in ("min_replica_count", "metric", "other_metrics")}
        return dataclasses.replace(rule, behavior=_behavior_of(up, down), **kept)

    def edits(tuned: KedaSettings) -> Edits:
        return (
            changed(rule, tuned, {"min_replica_count": predictor["minReplicas"].path})
            # KServe passes a target's text on as it is, and KEDA cannot parse a quantity such as 350m.
            | kubernetes.target_edits(located, tuned.hpa.metrics, lambda value: Quoted(as_number(value)))
            | kubernetes.behavior_edits(behavior, rule.behavior, tuned.behavior)
        )

    return Found(rule, edits, writable)


def _behavior_of(up_s: int | None, down_s: int | None) -> Behavior:
    up, down = (ScalingRules(stabilization_window_seconds=seconds) for seconds in (up_s, down_s))
    return Behavior(scale_up=up, scale_down=down)


def _refuse(document: Fields, reader: MetricReader) -> Found:
    raise GpusimError(
        "this InferenceService is scaled on CPU or memory, or from outside, which is not simulated; "
        "give the HPA or ScaledObject that scales it, or use autoscalerClass keda"
    )
