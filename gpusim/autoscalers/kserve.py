"""This module reads KServe's InferenceService, whose predictor is scaled by Knative or by KEDA."""

import dataclasses
import math

from gpusim.autoscalers.hpa import manifest as kubernetes
from gpusim.autoscalers.kpa import manifest as knative
from gpusim.autoscalers.manifests.fields import Fields, required
from gpusim.autoscalers.manifests.found import Edits, Found, Match, Priority, changed
from gpusim.autoscalers.manifests.metrics import Located, MetricReader
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import KedaSettings, KpaSettings

PREFIX = "serving.kserve.io/"


def find_kserve(document: Fields, documents: list[Fields]) -> list[Match] | None:
    if document["kind"].node != "InferenceService":
        return None
    annotations = document["metadata"]["annotations"]
    scaler, mode = (annotations[PREFIX + key].take() for key in ("autoscalerClass", "deploymentMode"))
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
        elif metric := reader.queried(required(source["query"], str), target=required(target)):
            located.append((metric, target))
    first, *others = reader.require_any(located, "its predictor has no autoScaling.metrics; add one")
    least = 1 if not predictor["minReplicas"] else predictor["minReplicas"].take(int)
    most = max(1, least, predictor["maxReplicas"].take(int) or 0)
    rule = KedaSettings(min_replica_count=least, max_replica_count=most, metric=first, other_metrics=tuple(others))

    def writable(tuned: KedaSettings) -> KedaSettings:
        """Keep the limits and round the targets. KServe passes on no more, and some releases truncate targets."""
        first, *others = (
            dataclasses.replace(new, target=round(new.target)) if new != old and (new.target or 0) >= 1 else old
            for old, new in zip(rule.hpa.metrics, tuned.hpa.metrics, strict=True)
            if new.target is not None
        )
        return dataclasses.replace(
            rule, min_replica_count=tuned.min_replica_count, metric=first, other_metrics=tuple(others)
        )

    def edits(tuned: KedaSettings) -> Edits:
        targets = kubernetes.target_edits(located, tuned.hpa.metrics, kubernetes.quantity_text)
        return changed(rule, tuned, {"min_replica_count": predictor["minReplicas"].path}) | targets

    return Found(rule, edits, writable)


def _refuse(document: Fields, reader: MetricReader) -> Found:
    raise GpusimError(
        "this InferenceService is scaled on CPU or memory, or from outside, which is not simulated; "
        "give the HPA or ScaledObject that scales it, or use autoscalerClass keda"
    )
