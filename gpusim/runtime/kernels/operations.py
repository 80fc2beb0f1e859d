"""Each traced torch operation, as operations on one cluster's rows."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from gpusim.runtime.kernels.functions import ELEMENTWISE, at_least, at_most, pick, row_within, where
from gpusim.runtime.kernels.ir import COMPARISONS, TYPES, Op, Row, Unsupported
from gpusim.runtime.kernels.rows import Index, Rows, Value, inserted, moved
from gpusim.runtime.kernels.tracing import Node

COPIES = ("_to_copy", "clone", "alias", "detach")
FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
FILLS_WITH_VALUE = ("full", "full_like", "new_full", "scalar_tensor")


def lower(rows: Rows, node: Node, args: list[Any]) -> Value:
    """`args` are the node's own, with values in place of nodes."""
    name, shape, dtype = node.name, tuple(node.example.shape), node.example.dtype
    if dtype not in TYPES:
        raise Unsupported(f"a kernel has no {dtype}")
    if name in FILLS or name in FILLS_WITH_VALUE:
        return Value(shape, dtype, lambda _: rows.program.constant(FILLS.get(name, args[-1]), dtype))
    if name in VIEWS:
        if args[0].dtype != dtype:
            raise Unsupported("a view cannot change the type")
        source_index = VIEWS[name](args[0].shape, shape, *args[1:])
        return Value(shape, dtype, lambda index: args[0].at(source_index(index)))
    if name in ACROSS_ROWS:
        return ACROSS_ROWS[name](rows, shape, dtype, *args)
    value = Value(shape, dtype, _elementwise(rows, node, args))
    # A long tensor with a single use is computed where it is used, which saves a loop and its memory.
    is_used_once = len(node.users) == 1 and node.users[0].name not in VIEWS
    return value if is_used_once and not rows.is_short(shape) else rows.kept(value)


def _elementwise(rows: Rows, node: Node, args: list[Any]) -> Callable[[Index], Op]:
    name, dtype = node.name, node.operand_type or node.example.dtype
    options, types = {} if name in COPIES else dict(node.kwargs), [dtype] * len(args)
    function: Callable[..., Op]
    if name in COPIES:
        function = lambda value: value  # noqa: E731
    elif name in COMPARISONS:
        function, types = (lambda left, right: left.apply(name, right)), [torch.promote_types(dtype, torch.int16)] * 2
    elif name == "where":
        function, types[0] = where, torch.bool
    elif name == "clamp":
        function = _clamp
    elif name == "round" and "decimals" in options:
        scale = 10.0 ** options.pop("decimals")
        function = lambda value: (value * scale).apply("rint") / scale  # noqa: E731
    elif name in ELEMENTWISE and (len(args) <= 2 or name == "lerp"):
        function = ELEMENTWISE[name]
    else:
        raise Unsupported(f"a kernel has no {name}")
    if options:
        raise Unsupported(f"a kernel has no {name} with {', '.join(options)}")

    def operand(value: Any, dtype: torch.dtype, index: Index) -> Any:
        if isinstance(value, Value):
            return value.broadcast(index, dtype)
        return None if value is None else rows.program.constant(value, dtype)

    return lambda index: function(*(operand(*each, index) for each in zip(args, types, strict=True)))


def _clamp(value: Op, low: Op | None = None, high: Op | None = None) -> Op:
    value = value if low is None else at_least(value, low)
    return value if high is None else at_most(value, high)


def _cat(rows: Rows, shape: Any, dtype: torch.dtype, pieces: Sequence[Value], axis: int = 0) -> Value:
    def elements() -> Iterator[tuple[Index, Op]]:
        start = 0
        for piece in pieces:
            yield from ((moved(index, axis, start), piece.at(index).to(dtype)) for index in rows.each(piece.shape))
            start += piece.shape[axis]

    return rows.built(shape, dtype, elements())


def _stack(rows: Rows, shape: Any, dtype: torch.dtype, pieces: Sequence[Value], axis: int = 0) -> Value:
    elements = (
        (inserted(index, axis, Row(row)), piece.at(index).to(dtype))
        for row, piece in enumerate(pieces)
        for index in rows.each(piece.shape)
    )
    return rows.built(shape, dtype, elements)


def _gather(rows: Rows, shape: Any, dtype: torch.dtype, source: Value, axis: int, chosen: Value) -> Value:
    _require_rows_of_clusters(rows, source, axis)
    count = source.shape[0]
    if rows.is_short(source.shape):
        registers = [source.at((Row(row), None)) for row in range(count)]
        return rows.kept(Value(shape, dtype, lambda index: pick(registers, row_within(chosen.at(index), count))))
    memory = source.memory if source.memory and source.memory.space == "scratch" else rows.in_scratch(source).memory
    assert memory is not None
    return rows.kept(Value(shape, dtype, lambda at: rows.program.load(memory, Row(), row_within(chosen.at(at), count))))


def _scatter(rows: Rows, shape: Any, dtype: torch.dtype, base: Value, axis: int, chosen: Value, source: Any) -> Value:
    _require_rows_of_clusters(rows, base, axis)
    if not isinstance(source, Value):
        raise Unsupported("a kernel scatters only tensors")
    result = rows.in_scratch(base)
    assert result.memory is not None
    for index in rows.each(chosen.shape):
        rows.program.store(result.memory, Row(), source.at(index), row_within(chosen.at(index), shape[0]))
    return result


def _lookup(rows: Rows, shape: Any, dtype: torch.dtype, table: Value, indices: Sequence[Value | None]) -> Value:
    chosen, memory = indices[0], table.memory
    if (
        memory is None
        or memory.space != "shared"
        or len(table.shape) != 1
        or chosen is None
        or chosen.dtype == torch.bool
    ):
        raise Unsupported("a kernel indexes only a table with one axis")
    size = table.shape[0]
    return rows.kept(Value(shape, dtype, lambda at: rows.program.load(memory, Row(), row_within(chosen.at(at), size))))


def _running_sums(rows: Rows, source: Value, axis: int, dtype: torch.dtype) -> Iterator[tuple[Index, Op]]:
    """Yield each index with the sum up to it. The last item is the total, with the axis left out of its index."""
    if len(source.shape) != 2 or source.shape[axis] == rows.clusters:
        raise Unsupported("a kernel sums only over a cluster's rows")
    program, total = rows.program, rows.program.variable(dtype)
    program.store(total, Row(), program.constant(0, dtype))
    for index in rows.each(source.shape):
        program.store(total, Row(), running := program.load(total, Row()) + source.at(index).to(dtype))
        yield index, running
    yield (None,), program.load(total, Row())


def _cumsum(rows: Rows, shape: Any, dtype: torch.dtype, source: Value, axis: int) -> Value:
    return rows.built(shape, dtype, (each for each in _running_sums(rows, source, axis, dtype) if len(each[0]) == 2))


def _sum(rows: Rows, shape: Any, dtype: torch.dtype, source: Value, axes: Sequence[int] = (), *_: Any) -> Value:
    if len(axes) != 1 or shape != (rows.clusters,):
        raise Unsupported("a kernel sums only over a cluster's rows")
    *_sums, total = _running_sums(rows, source, axes[0], dtype)
    return rows.built(shape, dtype, iter([total]))


def _require_rows_of_clusters(rows: Rows, value: Value, axis: int) -> None:
    if axis != 0 or value.shape[1:] != (rows.clusters,):
        raise Unsupported("a kernel gathers and scatters only among a cluster's rows")


ACROSS_ROWS: dict[str, Callable[..., Value]] = {
    "cat": _cat,
    "stack": _stack,
    "gather": _gather,
    "scatter": _scatter,
    "index": _lookup,
    "cumsum": _cumsum,
    "sum": _sum,
}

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


def _reshape(source: Any, shape: Any, *_: Any) -> SourceIndex:
    if [size for size in shape if size != 1] != [size for size in source if size != 1]:
        raise Unsupported("a kernel only adds and removes axes of length 1")

    def source_index(index: Index) -> Index:
        kept = (row for row, size in zip(index, shape, strict=True) if size != 1)
        return tuple(Row() if size == 1 else next(kept) for size in source)

    return source_index


# Each takes the source's shape, the view's shape and the operation's arguments.
VIEWS: dict[str, Callable[..., SourceIndex]] = {
    "select": _select,
    "slice": _slice,
    "expand": _expand,
    "permute": _permute,
    **dict.fromkeys(("view", "unsqueeze", "squeeze"), _reshape),
}
