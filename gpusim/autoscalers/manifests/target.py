"""What an autoscaler scales, for the files of other systems."""

import re
from dataclasses import dataclass
from typing import Any

from gpusim.autoscalers.manifests.fields import Fields, Placeholder, present

UNNAMED = Placeholder("model-server", "the name of your workload")
_RESOURCES = {"HorizontalPodAutoscaler": "hpa", "ScaledObject": "scaledobject"}


@dataclass(frozen=True)
class Target:
    name: str = UNNAMED
    namespace: str | None = None
    kind: str = "Deployment"
    api_version: str = "apps/v1"
    first_step: str | None = None  # before another system can take over

    @classmethod
    def of(cls, system: str, document: Fields, part: Fields) -> "Target":
        reference, metadata = document["spec"]["scaleTargetRef"], document["metadata"]
        own, namespace = (valid_name(metadata[key].take(str)) for key in ("name", "namespace"))
        name = valid_name(reference["name"].take(str) or part["name"].take(str) or own, keeps_dots=True) or UNNAMED
        first_step = {
            "kpa": "First move the workload out of Knative, which would go on scaling it.",
            "ray_serve": "First move the workload out of Ray Serve, which would go on scaling it.",
        }.get(system)
        if resource := _RESOURCES.get(str(document["kind"].node)):
            command = f"kubectl delete {resource} {own or 'NAME'}" + f" -n {namespace}" * bool(namespace)
            first_step = f"First delete the old autoscaler, or the two will fight: {command}"
        kind = reference["kind"].take(str) or cls.kind
        api_version = reference["apiVersion"].take(str) or cls.api_version
        return cls(name, namespace, kind, api_version, first_step)

    @property
    def reference(self) -> dict[str, Any]:
        return {"apiVersion": self.api_version, "kind": self.kind, "name": self.name}

    @property
    def metadata(self) -> dict[str, Any]:
        """Of a new object beside the workload. KEDA puts keda-hpa- before this name, and has 63 characters in all."""
        return present(
            name=self.name if self.name is UNNAMED else valid_name(self.name[:54], keeps_dots=False),
            namespace=self.namespace,
        )


def valid_name(text: Any, keeps_dots: bool = True) -> str | None:
    """As Kubernetes takes it. Such a name is also safe in a comment and in a command."""
    name = re.sub(r"[^a-z0-9.-]+" if keeps_dots else r"[^a-z0-9-]+", "-", str(text or "").lower())
    return name[:253].strip("-.") or None
