"""One CPU kernel makes all of an update's sums over the batch, which are the gradients of its weights."""

import itertools
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.kernels import cpu, in_place
from gpusim.runtime.kernels.across_rows import Accumulator, blocks
from gpusim.runtime.kernels.ir import Memory, Op, Program, Row
from gpusim.runtime.kernels.tracing import Node

RUN = 512  # A tile sums this many samples. The tiles are then added in order, so the threads change no bit.
HEIGHT, SUMS = 3, 12  # A block of sums stays in registers. It has this many rows, and this many sums in all.
Factors = tuple[Tensor, Tensor]  # They are [copies, rows, batch], and stand for the product of each row with each.


def factors(node: Node, placed: Callable[[Any], Any], batch: int) -> Factors | None:
    """Return the node as a product over the batch, or None if this kernel cannot make it."""
    if node.name not in ("mm", "bmm", "sum") or batch % RUN or not node.example.is_contiguous():
        return None
    left, *others = placed(node.args)
    if node.name == "sum":
        if left.dim() not in (2, 3) or not others or [axis % left.dim() for axis in others[0]] != [left.dim() - 2]:
            return None
        left, others = left.new_ones(*left.shape[:-2], 1, left.shape[-2]), [left]
    left, right = (each if each.dim() == 3 else each[None] for each in (left, others[0].mT))
    fits = all((each.shape[-1], each.stride(-1), each.dtype) == (batch, 1, torch.float32) for each in (left, right))
    return (left, right) if fits and node.example.dtype == torch.float32 else None


class BatchSums:
    """A call fills `results` from the factors, which must keep their places in memory."""

    def __init__(self, products: list[Factors]) -> None:
        sizes = [len(left) * left.shape[1] * right.shape[1] for left, right in products]
        self._totals = torch.empty(sum(sizes), dtype=torch.float32)
        self._by_tile = self._totals.new_empty(products[0][0].shape[-1] // RUN, sum(sizes))
        self.results, self._tensors = self._totals.split(sizes), [self._by_tile, *itertools.chain(*products)]
        program = Program()
        target = program.tensor("element", torch.float32)
        for (left, right), start in zip(products, itertools.accumulate(sizes, initial=0), strict=False):
            _add_product(program, left, right, target, program.tile * sum(sizes) + start)
        self._launcher = cpu.CpuLauncher(program, cpu.LANES)
        self._add_tiles = in_place.launch_of([(lambda _, *tiles: [reduce(operator.add, tiles)], [self._totals, *self._by_tile])])

    def __call__(self) -> None:
        self._launcher(self._tensors, len(self._by_tile) * cpu.LANES, 1, 1)
        self._add_tiles()


def _add_product(program: Program, left: Tensor, right: Tensor, target: Memory, start: Row) -> None:
    """Add the code for one product. Each lane sums every `LANES`th sample of the tile's run."""
    memories = [program.tensor("flat", torch.float32) for _ in range(2)]
    (copies, rows, _), columns = left.shape, right.shape[1]

    def load(factor: Tensor, memory: Memory, samples: Row, copy: int, row: Row) -> Op:
        return program.load(memory, samples + copy * factor.stride(0) + row * factor.stride(1))

    for copy in range(copies):
        for own_rows in blocks(program, rows, HEIGHT):
            for own_columns in blocks(program, columns, SUMS // len(own_rows)):
                zero = program.constant(0, torch.float32)
                sums = {(row, column): Accumulator(zero) for column in own_columns for row in own_rows}
                with program.loop(RUN // cpu.LANES) as step:
                    samples = program.tile * RUN + step * cpu.LANES
                    firsts = {row: load(left, memories[0], samples, copy, row) for row in own_rows}
                    for column in own_columns:
                        second = load(right, memories[1], samples, copy, column)
                        for row, first in firsts.items():
                            sums[row, column].set(first.apply("fma", second, sums[row, column].get()))
                for (row, column), total in sums.items():
                    program.store(target, start + (row + copy * rows) * columns + column, total.get().apply("total"))
