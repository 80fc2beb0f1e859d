"""A new manifest, for a system that the user has no file of."""

import dataclasses
import io
import json
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from gpusim.autoscalers.catalogue import name_of
from gpusim.autoscalers.hpa import manifest as kubernetes
from gpusim.autoscalers.keda import manifest as keda
from gpusim.autoscalers.kpa import manifest as knative
from gpusim.autoscalers.manifests.fields import Placeholder, present
from gpusim.autoscalers.manifests.target import Target
from gpusim.autoscalers.ray_serve import manifest as ray
from gpusim.autoscalers.slurm.manifest import write_slurm_conf
from gpusim.settings import rules
from gpusim.settings.rules import RuleSettings
from gpusim.sim.params import Params

_HEADERS = {
    "hpa": "Replace each PLACEHOLDER, and apply it with kubectl.",
    "keda": "Replace each PLACEHOLDER, add any authenticationRef that Prometheus needs, and apply it with kubectl.",
    "kpa": "Copy the annotations and containerConcurrency into your Service, or replace each PLACEHOLDER.",
    "ray_serve": "An entry of `deployments` in your Serve config.",
    "static": "A patch for your workload: kubectl patch --filename FILE --patch-file FILE",
}


def write_manifest(rule: RuleSettings, params: Params, target: Target | None = None) -> str:
    if isinstance(rule, rules.SlurmSettings):
        return write_slurm_conf(rule, params.supply.node.gpus)
    target, name = target or Target(), name_of(rule)
    header = [_HEADERS.get(name, "No production system runs this rule. These are its gpusim settings.")]
    header += [target.first_step] if target.first_step and name in _HEADERS else []
    document: dict[str, Any]
    match rule:
        case rules.HpaSettings():
            document = kubernetes.write_hpa(rule, target)
        case rules.KedaSettings():
            document = keda.write_keda(rule, target)
        case rules.KpaSettings():
            document, cluster_wide = knative.write_kpa(rule, target)
            header += [
                f"It was scored with {key}: {value} in the {knative.CONFIG_MAP} ConfigMap."
                for key, value in cluster_wide.items()
            ]
        case rules.RayServeSettings():
            document = ray.write_ray_serve(rule, target, params.service.slots)
        case rules.StaticSettings():
            metadata = present(name=target.name, namespace=target.namespace)
            document = {
                "apiVersion": target.api_version,
                "kind": target.kind,
                "metadata": metadata,
                "spec": {"replicas": rule.gpus},
            }
        case _:
            document = {"rules": {name: dataclasses.asdict(rule)}}
    writer, out = YAML(), io.StringIO()
    writer.width = 2**20
    writer.dump(_marked(document), out)
    return "".join(f"# {line}\n" for line in header) + out.getvalue()


def _marked(node: Any) -> Any:
    """Placeholders get a comment. Text that YAML 1.1, which Kubernetes reads, would take for another type is quoted."""
    if isinstance(node, dict):
        mapping = CommentedMap((key, _marked(value)) for key, value in node.items())
        for key, value in node.items():
            if isinstance(value, Placeholder):
                mapping.yaml_add_eol_comment(f"PLACEHOLDER: {value.meaning}", key, column=0)
        return mapping
    if isinstance(node, list):
        return list(map(_marked, node))
    if isinstance(node, str):
        is_plain = (
            node[:1].isalpha()
            and node.lower() not in ("y", "n", "yes", "no", "on", "off")
            and json.dumps(node) == f'"{node}"'
        )
        return str(node) if is_plain else DoubleQuotedScalarString(node)
    return node
