"""The fields that tuning changed in a user's YAML, as the lines of a diff that is safe to share."""

import json
from collections.abc import Sequence
from typing import Any

from gpusim.autoscalers.manifests.documents import descendants
from gpusim.autoscalers.manifests.fields import Fields, Path
from gpusim.autoscalers.manifests.found import Edits


def changed_fields(documents: Sequence[Fields], edits: Edits) -> list[str]:
    """Return the old and the new value of each edited field, under the name of the mapping that holds it."""
    old = {field.path: field.node for document in documents for field in descendants(document)}
    sections: dict[Path, list[str]] = {}
    for path, new in edits.items():
        values = {"-": _shaped_like(new, old.get(path)), "+": new}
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


def _shaped_like(new: Any, old: Any) -> Any:
    """Return only those parts of `old` that `new` has too, since gpusim understands no others."""
    if isinstance(new, dict) and isinstance(old, dict):
        return {key: _shaped_like(value, old[key]) for key, value in new.items() if key in old}
    if isinstance(new, list | tuple) and isinstance(old, list):
        return [_shaped_like(new[0], each) for each in old] if new else []
    return None if isinstance(old, dict | list) else old
