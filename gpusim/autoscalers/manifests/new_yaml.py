"""This module gives the text of a new YAML file."""

import io
import json
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from gpusim.autoscalers.manifests.fields import Placeholder


def as_yaml(header: list[str], *documents: dict[str, Any]) -> str:
    """Return the documents under the header's lines, which become comments."""
    writer, out = YAML(), io.StringIO()
    writer.width = 2**20
    writer.dump_all(map(_with_yaml_style, documents), out)
    return "".join(f"# {line}\n" for line in header) + out.getvalue()


def _with_yaml_style(node: Any) -> Any:
    """Add a comment to each placeholder. Quote any text that Kubernetes' YAML 1.1 would take for another type."""
    if isinstance(node, dict | list):
        entries = list(node.items() if isinstance(node, dict) else enumerate(node))
        styled = [(key, _with_yaml_style(value)) for key, value in entries]
        block = CommentedMap(styled) if isinstance(node, dict) else CommentedSeq(value for _, value in styled)
        for key, value in entries:
            if isinstance(value, Placeholder):
                block.yaml_add_eol_comment(f"PLACEHOLDER: {value.meaning}", key, column=0)
        return block
    if isinstance(node, str):
        is_plain = (
            node[:1].isalpha()
            and node.lower() not in ("y", "n", "yes", "no", "on", "off")
            and json.dumps(node) == f'"{node}"'
        )
        return str(node) if is_plain else DoubleQuotedScalarString(node)
    return node
