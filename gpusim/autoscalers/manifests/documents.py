"""This module turns a file, as people save and paste it, into its YAML documents."""

import dataclasses
import io
import itertools
import re
import textwrap
from pathlib import Path
from typing import Any

import yaml

from gpusim.autoscalers.manifests.fields import Fields, split_documents
from gpusim.common.errors import GpusimError
from gpusim.common.text import as_text

MAX_BYTES, MAX_DOCUMENTS = 2**20, 1000
MAX_NODES, MAX_DEPTH = 100_000, 50  # These bound the keys and values of a whole file, with its aliases expanded.


@dataclasses.dataclass
class _Budget:
    nodes: int = MAX_NODES
    characters: int = 4 * MAX_BYTES


class _Loader(yaml.SafeLoader):
    """This loader refuses too large a file before it expands any alias.

    It also refuses a key that stands twice in a mapping, since programs differ in which of the two they take.
    """

    def __init__(self, text: str, budget: _Budget) -> None:
        super().__init__(text)
        self.budget, self.depth = budget, 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, self.depth = self.check_event(yaml.AliasEvent), self.depth + 1
        self._spend(None, self.depth)
        node = super().compose_node(parent, index)
        if is_alias or isinstance(node, yaml.ScalarNode):
            self._spend(node, self.depth)
        self.depth -= 1
        return node

    def _spend(self, node: Any, depth: int) -> None:
        """Charge for a node and all that it holds. None stands for one that has only begun."""
        self.budget.nodes -= node is None
        is_unfinished = node is not None and node.end_mark is None  # An alias then stands inside its own anchor.
        if is_unfinished or depth > MAX_DEPTH or min(self.budget.nodes, self.budget.characters) < 0:
            raise GpusimError(
                f"is too large or too deep, with over {MAX_NODES:,} keys and values or {MAX_DEPTH} levels once its "
                "aliases are expanded; keep only the autoscaler"
            )
        if isinstance(node, yaml.ScalarNode):
            self.budget.characters -= len(node.value)
        elif node is not None:
            for child in itertools.chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value:
                self.budget.nodes -= 1
                self._spend(child, depth + 1)

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise GpusimError(f"has the key {key.value[:40]!r} twice in one mapping; keep only one")
            seen.add(key.value)
        return node


def read_text(path: Path) -> str:
    """Return a file's text without code fences or a common indent. Windows line ends are kept."""
    if not path.is_file():
        raise GpusimError("there is no such file; check the path")
    if path.stat().st_size > MAX_BYTES:
        raise GpusimError("is over 1 MiB, which is too large for an autoscaler's config; keep only the autoscaler")
    raw = as_text(io.BufferedReader(io.BytesIO(path.read_bytes()), MAX_BYTES), newline="").read()
    text = re.sub(r"(?m)^[ \t]*```.*\n?", "", re.sub(r"\r\n?", "\n", raw).replace("\u00a0", " "))
    text = textwrap.dedent(text) if not re.search(r"(?m)^\S", text) else text
    return text.replace("\n", "\r\n") if "\r\n" in raw else text


def documents_of(text: str) -> list[Fields]:
    """Return the documents, whose paths start with their place in the file. Each object in a List is a document."""
    if re.search(r"\{\{-?\s*(\.Values|include|if)\b", text):
        raise GpusimError("is a Helm template; render it with `helm template` first")
    documents, lines_before, budget = list[Fields](), 0, _Budget()
    for index, part in enumerate(split_documents(text)):
        if index > MAX_DOCUMENTS:
            raise GpusimError(f"has over {MAX_DOCUMENTS:,} documents; keep only the autoscaler")
        try:
            documents += _unwrapped(Fields(_Loader(part, budget).get_single_data(), (index,)), budget)
        except GpusimError:
            raise
        except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:
            mark = getattr(error, "problem_mark", None)
            where = f" at line {lines_before + mark.line + 1}" if mark else ""
            raise GpusimError(f"is not valid YAML{where}; check its indentation and quotes") from None
        lines_before += part.count("\n")
    return documents


def _unwrapped(fields: Fields, budget: _Budget) -> list[Fields]:
    """Return the objects in a List from `kubectl get`, and parse any Serve config that they hold as a string."""
    if isinstance(fields.node, dict) and isinstance(fields.node.get("items"), list):
        fields = fields["items"]
    entries = fields if isinstance(fields.node, list) else [fields]
    objects = [each.as_root() for each in entries if isinstance(each.node, dict)]
    for each in objects:
        holders: list[Any] = [each["spec"].node, each["data"].node if each["kind"].node == "ConfigMap" else None]
        for holder in filter(lambda holder: isinstance(holder, dict), holders):
            for key, value in holder.items():
                if isinstance(value, str) and re.search(r"autoscaling_config|num_replicas", value):
                    holder[key] = _embedded(value, budget)
    return objects


def _embedded(text: str, budget: _Budget) -> Any:
    """Return the mapping that `text` holds, or else the text. A ConfigMap may hold code that mentions Ray's keys."""
    try:
        return parsed if isinstance(parsed := _Loader(text, budget).get_single_data(), dict) else text
    except yaml.YAMLError:
        return text
