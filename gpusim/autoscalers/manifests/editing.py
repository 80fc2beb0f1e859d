"""This module changes values in a user's YAML or JSON and leaves the rest alone. It also lists the changes."""

import difflib
import io
import json
import re
from typing import Any

import yaml
from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.comments import CommentedMap, CommentedSeq
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString, ScalarString

from gpusim.autoscalers.manifests.documents import documents_of
from gpusim.autoscalers.manifests.fields import Fields, Path, Quoted, split_documents
from gpusim.autoscalers.manifests.found import Edits
from gpusim.common.errors import GpusimError

# Each style gives the indent of mappings, of lists, and of a list's dash.
INDENTS = ((2, 2, 0), (2, 4, 2), (4, 4, 2), (4, 2, 0), (4, 6, 4))
MAX_LINES = 10_000  # Editing a longer document would take minutes.


def edited(text: str, edits: Edits) -> str:
    """Apply edits whose paths start with a document's number. A path that leads into a string edits the YAML in it."""
    documents = split_documents(text)
    for index, own in _by_first_key(edits).items():
        try:
            documents[index] = _edited_document(documents[index], own)
        except GpusimError:
            raise
        except (YAMLError, yaml.YAMLError, ValueError, TypeError):  # The reader and the editor differ on rare YAML.
            raise GpusimError(
                "the current file has YAML that cannot be edited; save it as plain YAML or JSON"
            ) from None
    return "".join(documents)


def diff_lines(text: str, edits: Edits) -> list[str]:
    """Return the old and the new value of each edited field, under the name of the mapping that holds it."""
    documents = documents_of(text)
    old = {field.path: field.node for document in documents for field in document.descendants()}
    sections: dict[Path, list[str]] = {}
    for path, new in edits.items():
        values = {"-": _matching_parts(new, old.get(path)), "+": new}
        sections.setdefault(path[:-1], []).extend(
            f"{sign}  {path[-1]}: {json.dumps(value, default=str)}"
            for sign, value in values.items()
            if value is not None
        )
    lines = []
    for path, changes in sections.items():
        root = next(each.root for each in documents if path[: each.root] == each.path)
        lines += [f"@@ {Fields(None, path, root=root).name} @@", *changes]
    return lines


def _matching_parts(new: Any, old: Any) -> Any:
    """Return only those parts of `old` that `new` has too, since gpusim understands no others."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: _matching_parts(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list | tuple) and isinstance(old, list):
        return [_matching_parts(new[0], each) for each in old] if new else []
    return None if isinstance(old, dict | list) else old


def _edited_document(text: str, edits: Edits) -> str:
    try:
        data = json.loads(text)
    except ValueError:
        pass
    else:
        indent = re.search(r"\n([ \t]+)", text)
        dumped = json.dumps(_applied(data, edits), indent=indent and indent[1], ensure_ascii=False)
        return dumped + text[len(text.rstrip()) :]
    head = match[0] if (match := re.match(r"---[ \t]*(#.*)?\n", text)) else ""
    text = text[len(head) :]
    if text.count("\n") > MAX_LINES:
        raise GpusimError(f"the current file has a document of over {MAX_LINES:,} lines; keep only the autoscaler")
    loader, dumps = YAML(), {}
    loader.preserve_quotes = True
    data = loader.load(text)
    for indents in INDENTS:
        dumps[indents] = _dumped(data, indents)
        if dumps[indents] == text:
            break
    indents = max(dumps, key=lambda each: len(set(dumps[each].splitlines()) & set(text.splitlines())))
    after = _dumped(_applied(data, edits), indents)
    restored = _with_original_lines(text, dumps[indents], after)
    try:
        return head + (restored if yaml.safe_load(restored) == yaml.safe_load(after) else after)
    except yaml.YAMLError:
        return head + after


def _dumped(data: Any, indents: tuple[int, int, int]) -> str:
    round_trip, out = YAML(), io.StringIO()
    round_trip.width = 2**20
    round_trip.indent(*indents)
    round_trip.dump(data, out)
    return out.getvalue()


def _with_original_lines(original: str, unedited: str, after: str) -> str:
    """Put back the lines that ruamel restyled, such as `{ a: 1 }` or `null`, unless an edit touches them."""
    own, base, new = (text.splitlines(True) for text in (original, unedited, after))
    kept = {
        first + offset: then + offset
        for first, then, size in difflib.SequenceMatcher(None, base, new, autojunk=False).get_matching_blocks()
        for offset in range(size)
    }
    opcodes = difflib.SequenceMatcher(None, base, own, autojunk=False).get_opcodes()
    for _, begin, end, own_begin, own_end in reversed([each for each in opcodes if each[0] != "equal"]):
        is_paired = end - begin == own_end - own_begin
        spans = [(begin + n, begin + n + 1, [own[own_begin + n]]) for n in range(end - begin)] if is_paired else []
        for first, stop, lines in spans[::-1] or [(begin, end, own[own_begin:own_end])]:
            places = [kept.get(line) for line in range(first, stop)]
            if places and (start := places[0]) is not None and places == list(range(start, start + len(places))):
                new[start : start + len(places)] = lines
    return "".join(line if line.endswith("\n") or line is new[-1] else f"{line}\n" for line in new)


def _applied(node: Any, edits: Edits) -> Any:
    if () in edits:
        return _styled(edits[()], node)
    if not edits:
        return node
    if isinstance(node, str):
        return LiteralScalarString(_edited_document(str(node), edits))
    node = CommentedMap() if node is None else _unshared(node)
    # The later entries of a list come first, so that removing one moves no other.
    for key, own in sorted(_by_first_key(edits).items(), key=lambda item: -item[0] if isinstance(item[0], int) else 0):
        is_there = key in node if isinstance(node, dict) else key < len(node)
        if own.get((), False) is None:
            if is_there:
                del node[key]
        elif is_there:
            is_merged = isinstance(node, CommentedMap) and key not in dict(node.non_merged_items())
            node[key] = _applied(_copied(node[key]) if is_merged else node[key], own)
        elif any(value is not None for value in own.values()):
            node[key] = _applied(None, own)
    return node


def _styled(value: Any, old: Any) -> Any:
    """Return `value` in the type and the quotes of `old`. A list or a mapping changes entry by entry."""
    if isinstance(value, dict):
        node = _unshared(old) if isinstance(old, dict) else CommentedMap()
        for key, each in value.items():
            node[key] = _styled(each, node.get(key))
        return node
    if isinstance(value, list):
        items = _unshared(old) if isinstance(old, list) else CommentedSeq()
        is_flow = bool(items) and isinstance(items[0], CommentedMap) and items[0].fa.flow_style()
        while len(items) > len(value):
            del items[-1]
        for index, each in enumerate(value):
            if index < len(items):
                items[index] = _styled(each, items[index])
            else:
                items.append(_styled(each, None))
                if is_flow:
                    items[index].fa.set_flow_style()
        return items
    if value == old:
        return old
    if isinstance(old, ScalarString):
        return type(old)(str(value))
    if isinstance(value, Quoted) and not isinstance(old, str):
        return DoubleQuotedScalarString(value)
    return str(value) if isinstance(old, str) else value


def _unshared(node: Any) -> Any:
    """Copy a node that has an anchor, since it may stand elsewhere in the file and must not change there."""
    return _copied(node) if getattr(getattr(node, "anchor", None), "value", None) else node


def _copied(node: Any) -> Any:
    if isinstance(node, dict):
        return CommentedMap((key, _copied(value)) for key, value in node.items())
    return CommentedSeq(map(_copied, node)) if isinstance(node, list) else node


def _by_first_key(edits: Edits) -> dict[Any, Edits]:
    groups: dict[Any, Edits] = {}
    for (first, *rest), value in edits.items():
        groups.setdefault(first, {})[tuple(rest)] = value
    return groups
