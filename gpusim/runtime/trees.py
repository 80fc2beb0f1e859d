"""Trees of tensors: nested tuples and dicts, in which a feature that is off is `None`.

In every state the cluster axes come last, so a mask over clusters broadcasts against any leaf.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import KeyPath, MappingKey, tree_flatten_with_path, tree_map_with_path

T = TypeVar("T")


def map_tensors(function: Callable[..., Tensor], tree: T, *others: T) -> T:
    """Map a function over the tensors, and keep other leaves. Torch's `tree_map` would add a tenth to a step."""
    mapped: Any = tree
    if isinstance(tree, Tensor):
        mapped = function(tree, *others)
    elif isinstance(tree, dict):
        rest: Any = others
        mapped = {key: map_tensors(function, value, *[each[key] for each in rest]) for key, value in tree.items()}
    elif isinstance(tree, tuple):
        children = [map_tensors(function, *each) for each in zip(tree, *others, strict=True)]
        mapped = tuple(children) if type(tree) is tuple else type(tree)(*children)
    return mapped


def tree_where(mask: Tensor, chosen: T, other: T) -> T:
    """Return `chosen` for the clusters where `mask` holds, and `other` for the rest."""
    return map_tensors(lambda new, old: torch.where(mask, new, old), chosen, other)


def named_tensors(tree: Any) -> dict[str, Tensor]:
    """Return a flat dict for saving. A tensor's name is its field's, or its path from a dict key on, and is unique."""
    named: dict[str, Tensor] = {}
    for path, leaf in tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, Tensor):
            if _name(path) in named:
                raise ValueError(f"two fields of the state are named {_name(path)}; rename one")
            named[_name(path)] = leaf
    return named


def from_named_tensors(saved: Mapping[str, Tensor], like: T) -> T:
    """Undo `named_tensors`, with the structure and the device of `like`."""
    return tree_map_with_path(
        lambda path, leaf: saved[_name(path)].to(leaf.device) if isinstance(leaf, Tensor) else leaf, like
    )


def _name(path: KeyPath) -> str:
    first_key = next((at for at, each in enumerate(path) if isinstance(each, MappingKey)), -1)
    return "_".join(str(each).strip(".[]'") for each in path[first_key:])


# The functions below serve compiled calls. torch's own would take longer than a step of a few thousand clusters.


def flatten(tree: Any) -> tuple[list[Tensor], tuple[object, ...]]:
    """Return the tensors, and a key that is equal only for trees with the same names, types and shapes."""
    tensors: list[Tensor] = []
    layout: list[object] = []
    _collect((tree,), tensors, layout)
    return tensors, tuple(layout)


def _collect(children: Iterable[Any], tensors: list[Tensor], layout: list[object]) -> None:
    for child in children:
        if child is None:
            layout.append(None)
        elif isinstance(child, (tuple, list)):
            _collect(child, tensors, layout)
        elif isinstance(child, dict):
            layout += child
            _collect(child.values(), tensors, layout)
        else:
            tensors.append(child)
            layout += child.dtype, child.shape


def layout_of(tree: Any) -> tuple[object, ...]:
    return flatten(tree)[1]


def tensors_in(tree: Any) -> list[Tensor]:
    return flatten(tree)[0]


def rebuilder(tree: Any) -> Callable[[Iterator[Tensor]], Any]:
    """Return a function that puts tensors in the places of this tree's."""
    if tree is None:
        return lambda tensors: None
    if isinstance(tree, Tensor):
        return next
    if isinstance(tree, dict):
        fields = {key: rebuilder(child) for key, child in tree.items()}
        return lambda tensors: {key: rebuild(tensors) for key, rebuild in fields.items()}
    kind, children = type(tree), [rebuilder(child) for child in tree]
    return lambda tensors: tuple.__new__(kind, [rebuild(tensors) for rebuild in children])
