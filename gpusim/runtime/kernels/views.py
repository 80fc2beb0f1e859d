"""This module lowers each view to a map from its indices to those of its source, so a view costs a kernel nothing."""

from collections.abc import Callable, Sequence
from typing import Any

from gpusim.runtime.kernels.ir import Row, Unsupported
from gpusim.runtime.kernels.rows import Index, inserted, moved

SourceIndex = Callable[[Index], Index]


def _select(source: Any, shape: Any, axis: int, row: int) -> SourceIndex:
    return lambda index: inserted(index, axis, Row(row % source[axis]))


def _slice(source: Any, shape: Any, axis: int = 0, start: Any = None, end: Any = None, step: int = 1) -> SourceIndex:
    return lambda index: moved(index, axis, slice(start, end, step).indices(source[axis])[0], step)


def _expand(source: Any, shape: Any, *_: Any) -> SourceIndex:
    new_axes = len(shape) - len(source)
    return lambda index: tuple(Row() if size == 1 else row for size, row in zip(source, index[new_axes:], strict=True))


def _permute(source: Any, shape: Any, axes: Sequence[int]) -> SourceIndex:
    order = [axis % len(axes) for axis in axes]
    return lambda index: tuple(index[order.index(axis)] for axis in range(len(order)))


def _transpose(source: Any, shape: Any, first: int = 0, second: int = -1) -> SourceIndex:
    axes = list(range(len(shape)))
    axes[first], axes[second] = axes[second], axes[first]
    return _permute(source, shape, axes)


def _reshape(source: Any, shape: Any, *_: Any) -> SourceIndex:
    if [size for size in shape if size != 1] != [size for size in source if size != 1]:
        raise Unsupported("a kernel only adds and removes axes of length 1")

    def source_index(index: Index) -> Index:
        kept = (row for row, size in zip(index, shape, strict=True) if size != 1)
        return tuple(Row() if size == 1 else next(kept) for size in source)

    return source_index


# Each function takes the source's shape, the view's shape and the operation's arguments.
VIEWS: dict[str, Callable[..., SourceIndex]] = {
    "select": _select,
    "slice": _slice,
    "expand": _expand,
    "permute": _permute,
    **dict.fromkeys(("t", "transpose"), _transpose),
    **dict.fromkeys(("view", "unsqueeze", "squeeze", "alias", "detach"), _reshape),
}
