"""From a file, as people save and paste it, to its YAML documents."""

import io
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from gpusim.autoscalers.manifests.fields import Fields, split_documents
from gpusim.common.errors import GpusimError
from gpusim.common.text import as_text

MAX_BYTES = 2**20


class _Loader(yaml.SafeLoader):
    """Refuses a key that stands twice in a mapping. Programs differ in which of the two they take."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise GpusimError(f"has the key {key.value[:40]!r} twice in one mapping; keep only one")
            seen.add(key.value)
        return node


def read_text(path: Path) -> str:
    """It keeps its line ends."""
    if not path.is_file():
        raise GpusimError("there is no such file; check the path")
    if path.stat().st_size > MAX_BYTES:
        raise GpusimError("is too large for an autoscaler's config; keep only the autoscaler")
    raw = as_text(io.BufferedReader(io.BytesIO(path.read_bytes()), MAX_BYTES), newline="").read()
    text = re.sub(r"(?m)^[ \t]*```.*\n?", "", re.sub(r"\r\n?", "\n", raw).replace("\u00a0", " "))
    text = textwrap.dedent(text) if not re.search(r"(?m)^\S", text) else text
    return text.replace("\n", "\r\n") if "\r\n" in raw else text


def documents_of(text: str) -> list[Fields]:
    """Each one's path starts with its place in the file. The objects in a List are documents too."""
    if re.search(r"\{\{-?\s*(\.Values|include|if)\b", text):
        raise GpusimError("is a Helm template; render it with `helm template` first")
    documents, lines_before = [], 0
    for index, part in enumerate(split_documents(text)):
        try:
            documents += _unwrapped(Fields(yaml.load(part, _Loader), (index,)))
        except GpusimError:
            raise
        except (yaml.YAMLError, RecursionError, ValueError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f" at line {lines_before + mark.line + 1}" if mark else ""
            raise GpusimError(f"is not valid YAML{where}; check its indentation and quotes") from None
        lines_before += part.count("\n")
    return documents


def _unwrapped(fields: Fields) -> list[Fields]:
    """`kubectl get` wraps objects in a List. A RayService or a ConfigMap holds a Serve config as a string."""
    if isinstance(fields.node, dict) and isinstance(fields.node.get("items"), list):
        fields = fields["items"]
    entries = fields if isinstance(fields.node, list) else [fields]
    objects = [each.as_root() for each in entries if isinstance(each.node, dict)]
    for each in objects:
        holders = [each["spec"].node, each["data"].node if each["kind"].node == "ConfigMap" else None]
        for holder in filter(lambda holder: isinstance(holder, dict), holders):
            for key, value in holder.items():
                if isinstance(value, str) and re.search(r"autoscaling_config|num_replicas", value):
                    holder[key] = _embedded(value)
    return objects


def _embedded(text: str) -> Any:
    """A ConfigMap may also hold code that mentions those keys."""
    try:
        return parsed if isinstance(parsed := yaml.load(text, _Loader), dict) else text
    except yaml.YAMLError:
        return text
