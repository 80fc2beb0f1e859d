"""Trees of tensors: nested tuples and dicts, in which a feature that is off is `None`.

In every state the cluster axes come last, so a mask over clusters broadcasts against any leaf.
"""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import KeyPath, tree_flatten_with_path, tree_map, tree_map_with_path

T = TypeVar("T")


def map_tensors(function: Callable[..., Tensor], tree: T, *others: T) -> T:
    return tree_map(lambda leaf, *rest: function(leaf, *rest) if isinstance(leaf, Tensor) else leaf, tree, *others)


def tree_where(mask: Tensor, chosen: T, other: T) -> T:
    """`chosen` for the clusters where `mask` holds, and `other` for the rest."""
    return map_tensors(lambda new, old: torch.where(mask, new, old), chosen, other)


def named_tensors(tree: Any) -> dict[str, Tensor]:
    """A flat dict for saving. Each tensor goes by its own field's name, which must be unique in the tree."""
    return {_name(path): leaf for path, leaf in tree_flatten_with_path(tree)[0] if isinstance(leaf, Tensor)}


def from_named_tensors(saved: Mapping[str, Tensor], like: T) -> T:
    """The inverse of `named_tensors`, with the structure and the device of `like`."""
    return tree_map_with_path(
        lambda path, leaf: saved[_name(path)].to(leaf.device) if isinstance(leaf, Tensor) else leaf, like
    )


def _name(path: KeyPath) -> str:
    last: Any = path[-1]
    return str(last.name if hasattr(last, "name") else last.key)
