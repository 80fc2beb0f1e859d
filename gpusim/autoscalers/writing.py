"""This module writes a new manifest for a system of which the user has no file."""

import dataclasses
import io
import json
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from gpusim.autoscalers.catalogue import autoscaler_of, name_of
from gpusim.autoscalers.manifests.fields import Placeholder
from gpusim.autoscalers.manifests.target import Target
from gpusim.settings.env import FOREVER_S
from gpusim.settings.platform import SERVING
from gpusim.settings.rules import RuleSettings
from gpusim.sim.spec import EnvSpec


def write_manifest(rule: RuleSettings, spec: EnvSpec, target: Target | None = None) -> str:
    """Return the text of a new file that runs `rule` on the workload `target`."""
    target, write = target or Target(), autoscaler_of(rule).write
    if write is None:
        header = ["No production system runs this rule. These are its gpusim settings."]
        return _as_yaml(header, {"rules": {name_of(rule): dataclasses.asdict(rule)}})
    draft = write(rule, target, spec)
    if isinstance(draft, str):
        return draft
    header = [draft.instruction, *filter(None, [target.first_step]), *draft.notes]
    if spec.env.kind in SERVING:
        grace = "without end" if (spec.env.grace_s or 0) >= FOREVER_S else f"of {spec.env.grace_s:g} s"
        header.append(f"It was scored with {spec.routing} routing, and a grace period {grace} ({draft.grace_key}).")
    return _as_yaml(header, draft.document)


def _as_yaml(header: list[str], document: dict[str, Any]) -> str:
    writer, out = YAML(), io.StringIO()
    writer.width = 2**20
    writer.dump(_with_yaml_style(document), out)
    return "".join(f"# {line}\n" for line in header) + out.getvalue()


def _with_yaml_style(node: Any) -> Any:
    """Add a comment to each placeholder. Quote any text that Kubernetes' YAML 1.1 would take for another type."""
    if isinstance(node, dict):
        mapping = CommentedMap((key, _with_yaml_style(value)) for key, value in node.items())
        for key, value in node.items():
            if isinstance(value, Placeholder):
                mapping.yaml_add_eol_comment(f"PLACEHOLDER: {value.meaning}", key, column=0)
        return mapping
    if isinstance(node, list):
        return list(map(_with_yaml_style, node))
    if isinstance(node, str):
        is_plain = (
            node[:1].isalpha()
            and node.lower() not in ("y", "n", "yes", "no", "on", "off")
            and json.dumps(node) == f'"{node}"'
        )
        return str(node) if is_plain else DoubleQuotedScalarString(node)
    return node
