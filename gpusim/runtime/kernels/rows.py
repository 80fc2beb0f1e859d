"""One cluster sees a tensor as a few rows in registers, or as many rows in memory."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from gpusim.runtime.kernels.ir import Memory, Op, Program, Row, Unsupported

Index = tuple[Row | None, ...]  # It has a row for each axis, and None for the axis of clusters.
Shape = Sequence[int]


class Value(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    at: Callable[[Index], Op]  # It builds the operations for one element.
    memory: Memory | None = None  # The tensor is the whole of this memory.

    def broadcast(self, index: Index, dtype: torch.dtype) -> Op:
        own = index[len(index) - len(self.shape) :]
        return self.at(tuple(Row() if size == 1 else row for size, row in zip(self.shape, own, strict=True))).to(dtype)


class Rows:
    """This class builds code over rows. An axis of up to `unrolled` rows is unrolled, and a longer one is a loop."""

    def __init__(self, program: Program, clusters: int, unrolled: int) -> None:
        self.program, self.clusters, self.unrolled = program, clusters, unrolled

    def count(self, shape: Shape) -> int:
        return math.prod(size for size in shape if size != self.clusters)

    def is_short(self, shape: Shape) -> bool:
        return all(size <= self.unrolled or size == self.clusters for size in shape)

    def each(self, shape: Shape) -> Iterator[Index]:
        """Yield the index of every element. What the caller builds for it lands inside any loop."""
        if not shape:
            yield ()
        elif shape[0] == self.clusters:
            if self.clusters in shape[1:]:
                raise Unsupported("a tensor has two axes of clusters")
            yield from ((None, *rest) for rest in self.each(shape[1:]))
        elif shape[0] <= self.unrolled:
            yield from ((Row(row), *rest) for row in range(shape[0]) for rest in self.each(shape[1:]))
        else:
            with self.program.loop(shape[0]) as row:
                yield from ((row, *rest) for rest in self.each(shape[1:]))

    def flat(self, shape: Shape, index: Index) -> Row:
        """Return an element's row in memory."""
        flat = Row()
        for size, row in zip(shape, index, strict=True):
            if (row is None) != (size == self.clusters):
                raise Unsupported("one cluster reads the value of another")
            flat = flat if row is None else flat * size + row
        return flat

    def in_memory(self, memory: Memory, shape: Shape, first: Row = Row()) -> Value:  # noqa: B008
        def element(index: Index) -> Op:
            return self.program.load(memory, first + self.flat(shape, index))

        return Value(tuple(shape), memory.dtype, element, memory)

    def write(self, memory: Memory, value: Value, first: Row = Row()) -> None:  # noqa: B008
        for index in self.each(value.shape):
            self.program.store(memory, first + self.flat(value.shape, index), value.at(index))

    def in_scratch(self, value: Value) -> Value:
        memory = self.program.scratch(value.dtype, self.count(value.shape))
        self.write(memory, value)
        return self.in_memory(memory, value.shape)

    def built(self, shape: Shape, dtype: torch.dtype, elements: Iterator[tuple[Index, Op]]) -> Value:
        """Return a tensor that keeps these elements, so that reading one costs no more than a load."""
        if self.is_short(shape):
            registers = {self.flat(shape, index): element for index, element in elements}
            return Value(tuple(shape), dtype, lambda index: registers[self.flat(shape, index)])
        memory = self.program.scratch(dtype, self.count(shape))
        for index, element in elements:
            self.program.store(memory, self.flat(shape, index), element)
        return self.in_memory(memory, shape)

    def kept(self, value: Value) -> Value:
        return self.built(value.shape, value.dtype, ((index, value.at(index)) for index in self.each(value.shape)))


def with_row(index: Index, axis: int, row: Row | None) -> Index:
    return tuple(row if position == axis % len(index) else each for position, each in enumerate(index))


def moved(index: Index, axis: int, offset: int, stride: int = 1) -> Index:
    if (row := index[axis]) is None:
        if (offset, stride) != (0, 1):
            raise Unsupported("one cluster reads the value of another")
        return index
    return with_row(index, axis, row * stride + offset)


def inserted(index: Index, axis: int, row: Row) -> Index:
    axis %= len(index) + 1
    return (*index[:axis], row, *index[axis:])
