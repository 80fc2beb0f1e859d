"""Knative's annotations and its `config-autoscaler` ConfigMap, both ways."""

from collections.abc import Callable
from typing import Any

from gpusim.autoscalers.manifests.fields import Fields, as_number, camel_case, duration, present
from gpusim.errors import GpusimError
from gpusim.settings.rules import KpaSettings

PREFIX = "autoscaling.knative.dev/"
CONFIG_MAP = "config-autoscaler"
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
_CONFIG_MAP_NAMES = {
    "window": "stable-window",
    "target-utilization-percentage": "container-concurrency-target-percentage",
}
_DEFAULT_TARGETS = {
    "concurrency": ("container-concurrency-target-default", 100.0),
    "rps": ("requests-per-second-target-default", 200.0),
}


def read_kpa(document: Fields, config_map: Fields) -> KpaSettings:
    template, data = document["spec"]["template"], config_map["data"]
    annotations = template["metadata"]["annotations"] if template else _pasted_annotations(document)
    if "hpa" in str(annotations[PREFIX + "class"].take()):
        raise GpusimError(
            "the class hpa.autoscaling.knative.dev scales on CPU or memory, which are not simulated; use the KPA class"
        )
    values = present(
        **{
            key: data[_CONFIG_MAP_NAMES.get(key, key)].take(read)
            for key, read in (_ANNOTATIONS | _CLUSTER_WIDE).items()
        }
    )
    for key, read in _ANNOTATIONS.items():
        for spelling in (key, camel_case(key)):
            values |= present(**{key: annotations[PREFIX + spelling].take(read)})
    metric = values.get("metric", "concurrency")
    if metric not in _DEFAULT_TARGETS:
        raise GpusimError(f"the metric '{metric}' is not simulated; use concurrency or rps")
    limit = (template if template else document)["spec"]["containerConcurrency"].take(int) or 0
    key, default = _DEFAULT_TARGETS[metric]
    target = (limit if metric == "concurrency" else 0) or data[key].take(float) or default
    values = {"min-scale": 0, "max-scale": 0, "target": target} | values
    return KpaSettings(container_concurrency=limit, **{key.replace("-", "_"): value for key, value in values.items()})


def write_kpa(settings: KpaSettings, workload: str) -> list[dict[str, Any]]:
    def text(source: KpaSettings, key: str, read: Callable[[Any], Any]) -> str:
        value = getattr(source, key.replace("-", "_"))
        return str(value).lower() if read is str else as_number(value) + "s" * (read is duration)

    annotations = {PREFIX + key: text(settings, key, read) for key, read in _ANNOTATIONS.items()}
    if settings.activation_scale == 1:  # Knative refuses the annotation below 2
        del annotations[PREFIX + "activation-scale"]
    spec = {"containerConcurrency": settings.container_concurrency, "containers": [{"image": "your-image"}]}
    template = {"metadata": {"annotations": annotations}, "spec": spec}
    service = {
        "apiVersion": "serving.knative.dev/v1",
        "kind": "Service",
        "metadata": {"name": workload},
        "spec": {"template": template},
    }
    data = {
        key: value
        for key, read in _CLUSTER_WIDE.items()
        if (value := text(settings, key, read)) != text(KpaSettings(), key, read)
    }
    config_map = {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": CONFIG_MAP, "namespace": "knative-serving"},
        "data": data,
    }
    return [service, config_map] if data else [service]


def _pasted_annotations(document: Fields) -> Fields:
    """People paste the annotations alone, or with a level or two above them."""
    places = (
        document["template"]["metadata"]["annotations"],
        document["metadata"]["annotations"],
        document["annotations"],
    )
    return next(filter(None, places), document)
