"""The writer of a new manifest takes a `Target`, which the user's own file names, and returns a `Draft`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gpusim.autoscalers.manifests.fields import Fields, Placeholder, without_none

UNNAMED = Placeholder("model-server", "the name of your workload")


@dataclass(frozen=True)
class Target:
    """This is the workload that an autoscaler scales."""

    name: str = UNNAMED
    namespace: str | None = None
    kind: str = "Deployment"
    api_version: str = "apps/v1"
    first_step: str | None = None  # The user must do this before another system can take over.

    @classmethod
    def of(cls, document: Fields, part: Fields, first_step: str | None) -> "Target":
        reference, metadata = document["spec"]["scaleTargetRef"], document["metadata"]
        own, namespace = (valid_name(metadata[key].take(str)) for key in ("name", "namespace"))
        name = valid_name(reference["name"].take(str) or part["name"].take(str) or own) or UNNAMED
        kind = reference["kind"].take(str) or cls.kind
        api_version = reference["apiVersion"].take(str) or cls.api_version
        return cls(name, namespace, kind, api_version, first_step)

    @property
    def reference(self) -> dict[str, Any]:
        return {"apiVersion": self.api_version, "kind": self.kind, "name": self.name}

    @property
    def metadata(self) -> dict[str, Any]:
        """Return a new object's metadata. KEDA puts keda-hpa- before its name, and allows 63 characters in all."""
        name = self.name if self.name is UNNAMED else valid_name(self.name[:54], keeps_dots=False)
        return without_none(name=name, namespace=self.namespace)


class Draft(NamedTuple):
    """A writer returns a new YAML file as its document and the comments that go above it."""

    instruction: str
    document: dict[str, Any]
    notes: Sequence[str] = ()
    grace_key: str = "terminationGracePeriodSeconds, and vLLM's --shutdown-timeout"  # These set the grace period.


def deletion_step(resource: str, document: Fields) -> str:
    """Return the instruction to delete the autoscaler in `document`, which kubectl knows as `resource`."""
    name, namespace = (valid_name(document["metadata"][key].take(str)) for key in ("name", "namespace"))
    command = f"kubectl delete {resource} {name or 'NAME'}" + f" -n {namespace}" * bool(namespace)
    return f"First delete the old autoscaler, or the two will fight: {command}"


def valid_name(text: Any, keeps_dots: bool = True) -> str | None:
    """Return `text` as a name that Kubernetes accepts. Such a name is also safe in a comment and in a command."""
    name = re.sub(r"[^a-z0-9.-]+" if keeps_dots else r"[^a-z0-9-]+", "-", str(text or "").lower())
    return name[:253].strip("-.") or None
