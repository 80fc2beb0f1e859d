"""Users' own classes, named in their config by `_target_`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from gpusim.errors import GpusimError


def make_importable(folder: str) -> None:
    if (path := str(Path(folder).resolve())) not in sys.path:
        sys.path.append(path)


def instantiate(node: dict[str, Any]) -> Any:
    """Call the node's `_target_` with its other keys. What that returns must be callable in turn."""
    target, arguments = node["_target_"], {key: value for key, value in node.items() if key != "_target_"}
    try:
        build = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise GpusimError(f"cannot import {target} ({error}); install it, or put it in the --config-dir") from None
    try:
        built = build(**arguments)
    except TypeError as error:
        raise GpusimError(f"cannot build {target}: {error}; check the keys beside its _target_") from None
    if not callable(built):
        raise GpusimError(f"{target} gives an object that cannot be called; add a __call__ method")
    return built
