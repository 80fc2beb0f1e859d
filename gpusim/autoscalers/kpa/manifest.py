"""This module reads and writes Knative's annotations, and reads its `config-autoscaler` ConfigMap."""

import dataclasses
import re
import zlib
from collections.abc import Callable
from typing import Any

from gpusim.autoscalers.manifests import platforms
from gpusim.autoscalers.manifests.fields import (
    Fields,
    Placeholder,
    Quoted,
    as_number,
    camel_case,
    duration,
    without_none,
)
from gpusim.autoscalers.manifests.found import Edits, Found, Match
from gpusim.autoscalers.manifests.target import Draft, Target
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import KpaSettings
from gpusim.sim.spec import EnvSpec

PREFIX = "autoscaling.knative.dev/"
CONFIG_MAP, BURST = "config-autoscaler", "target-burst-capacity"
DEADLINE, DEFAULT_DEADLINE_S = "serving.knative.dev/progress-deadline", 600.0
FIRST_STEP = "First move the workload out of Knative, which would go on scaling it."
_ANNOTATIONS: dict[str, Callable[[Any], Any]] = {
    "metric": str,
    "target": float,
    "target-utilization-percentage": float,
    "window": duration,
    "panic-window-percentage": float,
    "panic-threshold-percentage": float,
    "min-scale": int,
    "max-scale": int,
    "activation-scale": int,
    "scale-down-delay": duration,
    "scale-to-zero-pod-retention-period": duration,
}
_CLUSTER_WIDE: dict[str, Callable[[Any], Any]] = {
    "max-scale-up-rate": float,
    "max-scale-down-rate": float,
    "enable-scale-to-zero": str,
    "scale-to-zero-grace-period": duration,
}
_PARSERS = _ANNOTATIONS | _CLUSTER_WIDE
_CONFIG_MAP_NAMES = {
    "window": "stable-window",
    "target-utilization-percentage": "container-concurrency-target-percentage",
}
_DEFAULT_TARGETS = {
    "concurrency": ("container-concurrency-target-default", 100.0),
    "rps": ("requests-per-second-target-default", 200.0),
}


def find_kpa(document: Fields, documents: list[Fields]) -> list[Match] | None:
    is_service = document["kind"].node == "Service" and "knative" in str(document["apiVersion"].node)
    if is_service or _annotated_mappings(document):
        return [Match(document, lambda part, reader: read_kpa(part, documents))]
    return None


def _annotated_mappings(document: Fields) -> list[Fields]:
    return [each for each in document.mappings() if any(str(key).startswith(PREFIX) for key in each.node)]


def read_kpa(document: Fields, documents: list[Fields]) -> Found:
    """Read the annotations on a Service's template. Other objects and pasted parts may have them anywhere."""
    if document["spec"]["runLatest"] or document["spec"]["release"]:
        raise GpusimError("spec.runLatest and spec.release are no longer served; use spec.template")
    template = document["spec"]["template"]
    places = _annotated_mappings(document)
    if not places or "knative" in str(document["apiVersion"].node):
        places = [template["metadata"]["annotations"]]
    if len(places) > 1:
        raise GpusimError(f"has Knative's annotations in both {places[0].name} and {places[1].name}; keep only one")
    limits = [each["spec"]["containerConcurrency"] for each in (template, document["template"], document)]
    found = read_annotated(places, next(filter(None, limits), limits[0]), documents, {}, {})
    if "knative" not in str(document["apiVersion"].node):
        return found
    name, traffic = template["metadata"]["name"], [each["revisionName"] for each in document["spec"]["traffic"]]
    names = [each for each in (name, *traffic) if each and each.take(str) == name.node]

    def edits(tuned: KpaSettings) -> Edits:
        """Also rename a template that has its own name, since Knative refuses any change under the old one."""
        changes = found.edits(tuned)
        stem = re.sub(r"-tuned-[0-9a-f]{6}$", "", str(name.node))[:50]
        renamed = f"{stem}-tuned-{zlib.crc32(repr((name.node, changes.values())).encode()) % 16**6:06x}"
        return changes | {each.path: renamed for each in names if changes}

    is_pinned = any(each and each.node != name.node for each in traffic)
    notes = ["its traffic goes to other revisions too, and those keep their own settings"] * is_pinned
    return dataclasses.replace(found, edits=edits, notes=notes)


def read_annotated(
    places: list[Fields], limit: Fields, documents: list[Fields], own: dict[str, Fields], defaults: dict[str, Any]
) -> Found:
    """Read the annotations in `places`, where later ones win. A field in `own` replaces the annotation of its key."""
    if any("hpa" in str(each[PREFIX + "class"].take()) for each in places):
        raise GpusimError(
            "the class hpa.autoscaling.knative.dev scales on CPU or memory, which are not simulated; use the KPA class"
        )
    config_map = next((each for each in documents if each["metadata"]["name"].node == CONFIG_MAP), Fields(None))
    fields, data = {}, config_map["data"]
    for key in _ANNOTATIONS:
        spellings = [each[PREFIX + spelling] for each in places[::-1] for spelling in (key, camel_case(key))]
        fields[key] = own[key] if key in own else next(filter(None, spellings), places[0][PREFIX + key])
    given = without_none(**{key: field.take(_ANNOTATIONS[key]) for key, field in fields.items()})
    if (metric := given.get("metric", "concurrency")) not in _DEFAULT_TARGETS:
        raise GpusimError(f"the metric '{metric}' is not simulated; use concurrency or rps")
    shared = without_none(**{key: data[_CONFIG_MAP_NAMES.get(key, key)].take(read) for key, read in _PARSERS.items()})
    # The ConfigMap's utilisation is a fraction up to 1 and a percent above, and is for concurrency alone.
    if (share := shared.pop("target-utilization-percentage", None)) is not None and metric == "concurrency":
        shared["target-utilization-percentage"] = share * 100 if share <= 1 else share
    concurrency, (key, default) = limit.take(int) or 0, _DEFAULT_TARGETS[metric]
    target = (concurrency if metric == "concurrency" else 0) or data[key].take(float) or default
    values: dict[str, Any] = {"min-scale": 0, "max-scale": 0, "target": target} | shared | defaults | given
    rule = KpaSettings(
        container_concurrency=concurrency, **{key.replace("-", "_"): value for key, value in values.items()}
    )

    def edits(tuned: KpaSettings) -> Edits:
        return {
            field.path: int(float(text)) if key in own else Quoted(text)
            for key, field in fields.items()
            if (text := _text(tuned, key)) != _text(rule, key)
        }

    deadlines = [each[DEADLINE].take(duration) for each in places[::-1]]
    deadline_s = next(filter(None, deadlines), DEFAULT_DEADLINE_S)
    bursts = [each[PREFIX + spelling] for each in places[::-1] for spelling in (BURST, camel_case(BURST))]
    burst = next(filter(None, bursts), data[BURST]).take(float)
    platform = platforms.knative(concurrency, has_activator=burst != 0)
    return Found(
        rule, edits, first_step=FIRST_STEP, other_document=config_map, start_deadline_s=deadline_s, platform=platform
    )


def write_kpa(settings: KpaSettings, target: Target, env: EnvSpec) -> Draft:
    """Return a Service, with a note for each cluster-wide setting that is not Knative's default."""
    annotations = {PREFIX + key: _text(settings, key) for key in _ANNOTATIONS}
    if settings.activation_scale == 1 or settings.activation_scale < (settings.min_scale or 0):  # Knative refuses it.
        del annotations[PREFIX + "activation-scale"]
    container = {"image": Placeholder("your-image", "your container")}
    spec = {"containerConcurrency": settings.container_concurrency, "containers": [container]}
    service = {
        "apiVersion": "serving.knative.dev/v1",
        "kind": "Service",
        "metadata": target.metadata,
        "spec": {"template": {"metadata": {"annotations": annotations}, "spec": spec}},
    }
    notes = [
        f"It was scored with {key}: {text} in the {CONFIG_MAP} ConfigMap."
        for key in _CLUSTER_WIDE
        if (text := _text(settings, key)) != _text(KpaSettings(), key)
    ]
    instruction = "Copy the annotations and containerConcurrency into your Service, or replace each PLACEHOLDER."
    return Draft(instruction, service, notes, "timeoutSeconds")


def _text(settings: KpaSettings, key: str) -> str:
    value, read = getattr(settings, key.replace("-", "_")), _PARSERS[key]
    return str(value).lower() if read is str else as_number(value) + "s" * (read is duration)
