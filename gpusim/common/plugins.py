"""This module builds the user's own classes, which a config names with `_target_`."""

import pkgutil
import sys
from pathlib import Path
from typing import Any

from gpusim.common.errors import GpusimError


def make_importable(folder: str) -> None:
    if (path := str(Path(folder).resolve())) not in sys.path:
        sys.path.append(path)


def construct(node: dict[str, Any], *arguments: Any) -> Any:
    """Call the node's `_target_` with `arguments`, and with its other keys as keywords."""
    target, keywords = node["_target_"], {key: value for key, value in node.items() if key != "_target_"}
    try:
        build = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise GpusimError(f"cannot import {target} ({error}); install it, or put it in the --config-dir") from None
    try:
        return build(*arguments, **keywords)
    except TypeError as error:
        raise GpusimError(f"cannot build {target}: {error}; check the keys beside its _target_") from None


def instantiate(node: dict[str, Any]) -> Any:
    """Build the user's policy or workload, and check that it is callable."""
    if not callable(built := construct(node)):
        raise GpusimError(f"{node['_target_']} gives an object that cannot be called; add a __call__ method")
    return built
