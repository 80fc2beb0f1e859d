"""This module lowers joins, lookups, sums and products, in which an element depends on other rows of its cluster."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from gpusim.runtime.kernels.functions import ELEMENTWISE, pick, row_within, where
from gpusim.runtime.kernels.ir import Memory, Op, Program, Row, Unsupported
from gpusim.runtime.kernels.rows import Index, Rows, Value, inserted, moved, with_row

PRODUCT_COLUMNS = 6  # A matrix product keeps this many sums in registers.
PRODUCT_ROWS = 8  # A wider product is a loop on every device. NVRTC would take many minutes over an unrolled layer.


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


def _slice_backward(rows: Rows, shape: Any, dtype: torch.dtype, part: Value, _: Any, axis: int, *place: int) -> Value:
    start, end, step = slice(*place).indices(shape[axis])
    if step != 1:
        raise Unsupported("a kernel has no gradient of a strided slice")

    def zeros(count: int) -> Value:
        sizes = tuple(count if position == axis % len(shape) else size for position, size in enumerate(shape))
        return Value(sizes, dtype, lambda _: rows.program.constant(0, dtype))

    return _cat(rows, shape, dtype, [zeros(start), part, zeros(shape[axis] - end)], axis)


def _select_backward(rows: Rows, shape: Any, dtype: torch.dtype, part: Value, _: Any, axis: int, row: int) -> Value:
    row, sizes = row % shape[axis], tuple(1 if at == axis % len(shape) else size for at, size in enumerate(shape))
    kept = Value(sizes, dtype, lambda index: part.at(index[:axis] + index[axis:][1:]))
    return _slice_backward(rows, shape, dtype, kept, None, axis, row, row + 1)


def _gather(rows: Rows, shape: Any, dtype: torch.dtype, source: Value, axis: int, chosen: Value) -> Value:
    count = _count_rows(rows, source, axis)
    if rows.is_short(source.shape):
        registers = [source.at(index) for index in rows.each(source.shape)]
        return rows.kept(Value(shape, dtype, lambda index: pick(registers, row_within(chosen.at(index), count))))
    memory = source.memory if source.memory and source.memory.space == "scratch" else rows.in_scratch(source).memory
    assert memory is not None
    return rows.kept(Value(shape, dtype, lambda at: rows.program.load(memory, Row(), row_within(chosen.at(at), count))))


def _scatter(
    adds: bool, rows: Rows, shape: Any, dtype: torch.dtype, base: Value, axis: int, chosen: Value, source: Any
) -> Value:
    count, result = _count_rows(rows, base, axis), rows.in_scratch(base)
    if not isinstance(source, Value) or result.memory is None:
        raise Unsupported("a kernel scatters only tensors")
    for index in rows.each(chosen.shape):
        row, value = row_within(chosen.at(index), count), source.at(index)
        rows.program.store(
            result.memory, Row(), rows.program.load(result.memory, Row(), row) + value if adds else value, row
        )
    return result


def _lookup(rows: Rows, shape: Any, dtype: torch.dtype, table: Value, indices: Sequence[Value | None]) -> Value:
    chosen, memory = indices[0], table.memory
    if not (memory and memory.space == "shared" and len(table.shape) == 1 and chosen and chosen.dtype != torch.bool):
        raise Unsupported("a kernel indexes only a table with one axis")
    size = table.shape[0]
    return rows.kept(Value(shape, dtype, lambda at: rows.program.load(memory, Row(), row_within(chosen.at(at), size))))


class Accumulator:
    """An accumulator is a number that a loop over rows updates."""

    def __init__(self, first: Op) -> None:
        self._program = first.program
        self._variable: Memory = first.program.variable(first.dtype)
        self.set(first)

    def get(self) -> Op:
        return self._program.load(self._variable, Row())

    def set(self, value: Op) -> Op:
        self._program.store(self._variable, Row(), value)
        return value


def _cumsum(rows: Rows, shape: Any, dtype: torch.dtype, source: Value, axis: int) -> Value:
    _count_rows(rows, source, axis)
    total = Accumulator(rows.program.constant(0, dtype))
    sums = ((index, total.set(total.get() + source.at(index).to(dtype))) for index in rows.each(shape))
    return rows.built(shape, dtype, sums)


def _reduce(name: str, rows: Rows, shape: Any, dtype: torch.dtype, source: Value, axes: Any = (), *_: Any) -> Value:
    axes = [axes] if isinstance(axes, int) else axes or ()
    if len(axes) != 1 or (count := source.shape[axes[0]]) == rows.clusters:
        raise Unsupported(f"a kernel has {name} only over one axis of a cluster's rows")
    program, place = rows.program, with_row if len(shape) == len(source.shape) else inserted

    def element(index: Index) -> Op:
        def values() -> Iterator[Op]:
            return (source.at(place(index, axes[0], row or Row())) for (row,) in rows.each([count]))

        if name in ("sum", "mean"):
            total = Accumulator(program.constant(0, dtype))
            for value in values():
                total.set(total.get() + value.to(dtype))
            return total.get() if name == "sum" else total.get() / count
        best = Accumulator(source.at(place(index, axes[0], Row())))
        row, best_row = Accumulator(program.constant(0, torch.int32)), Accumulator(program.constant(0, torch.int32))
        for value in values():
            best_row.set(where(value > best.get(), row.get(), best_row.get()))
            best.set(ELEMENTWISE["minimum" if name == "amin" else "maximum"](best.get(), value))
            row.set(row.get() + 1)
        return best_row.get().to(dtype) if name == "argmax" else best.get()

    return rows.kept(Value(shape, dtype, element))


def _product(rows: Rows, shape: Any, dtype: torch.dtype, *operands: Value) -> Value:
    """Return [..., clusters, inner] @ [..., inner, columns], plus the bias that may come first."""
    *bias, left, right = operands
    if not bias and shape[-1] == rows.clusters != shape[-2]:  # Autograd transposes a product to suit the strides.
        return _transposed(_product(rows, _swapped(shape), dtype, _transposed(right), _transposed(left)))
    if left.shape[-2] != rows.clusters or rows.clusters in right.shape:
        raise Unsupported("a kernel multiplies only a cluster's rows by shared weights")
    if rows.unrolled > PRODUCT_ROWS and max(left.shape[-1], shape[-1]) > PRODUCT_ROWS:
        left, rows = rows.in_scratch(left), Rows(rows.program, rows.clusters, PRODUCT_ROWS)

    def block(lead: Index, columns: list[Row]) -> Iterator[tuple[Index, Op]]:
        indices = [(*lead, None, column) for column in columns]
        totals = [
            Accumulator(bias[0].broadcast(at, dtype) if bias else rows.program.constant(0, dtype)) for at in indices
        ]
        for (inner,) in rows.each(left.shape[-1:]):
            value = left.at((*lead, None, inner))
            for index, total in zip(indices, totals, strict=True):
                total.set(value.apply("fma", right.at((*lead, inner, index[-1])), total.get()))
        yield from ((index, total.get()) for index, total in zip(indices, totals, strict=True))

    def elements() -> Iterator[tuple[Index, Op]]:
        for lead in rows.each(shape[:-2]):
            for columns in blocks(rows.program, shape[-1], shape[-1] if rows.is_short(shape) else PRODUCT_COLUMNS):
                yield from block(lead, columns)

    return rows.built(shape, dtype, elements())


def _transposed(value: Value) -> Value:
    return Value(_swapped(value.shape), value.dtype, lambda index: value.at(_swapped(index)))


def _swapped(axes: Sequence[Any]) -> tuple[Any, ...]:
    return (*axes[:-2], axes[-1], axes[-2])


def blocks(program: Program, count: int, width: int) -> Iterator[list[Row]]:
    """Yield `count` rows in blocks. What the caller builds for the whole blocks lands inside a loop over them."""
    first = count - count % width if count > width else 0
    if first:
        with program.loop(count // width) as number:
            yield [number * width + row for row in range(width)]
    if first < count:
        yield [Row(row) for row in range(first, count)]


def _count_rows(rows: Rows, value: Value, axis: int) -> int:
    if len(value.shape) != 2 or value.shape[1 - axis % 2] != rows.clusters:
        raise Unsupported("a kernel has this operation only among a cluster's own rows")
    return value.shape[axis]


PRODUCTS = ("mm", "addmm", "bmm", "baddbmm")
ACROSS_ROWS: dict[str, Callable[..., Value]] = {
    "cat": _cat,
    "stack": _stack,
    "slice_backward": _slice_backward,
    "select_backward": _select_backward,
    "gather": _gather,
    "scatter": partial(_scatter, False),
    "scatter_add": partial(_scatter, True),
    "index": _lookup,
    "cumsum": _cumsum,
    **{name: partial(_reduce, name) for name in ("sum", "mean", "amin", "amax", "argmax")},
    **dict.fromkeys(PRODUCTS, _product),
}
