"""One CPU kernel makes all of an update's sums over the batch, which are the gradients of its weights."""

import itertools
import math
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

# A tile sums a run of samples. The tiles are then added in order, so the number of threads changes no bit.
SHORTEST_RUN, LONGEST_RUN, MOST_TILES = 64, 512, 128
HEIGHT, SUMS = 3, 12  # A block of sums stays in registers. It has this many rows, and this many sums in all.
Factors = tuple[Tensor, Tensor]  # They are [copies, rows, batch], and stand for the product of each row with each.


def factors(node: Node, placed: Callable[[Any], Any], batch: int) -> Factors | None:
    """Return the node as a product over the batch, or None if this kernel cannot make it."""
    run = math.gcd(batch, LONGEST_RUN)
    if node.name not in ("mm", "bmm", "sum") or run < SHORTEST_RUN or batch > run * MOST_TILES:
        return None
    left, *others = placed(node.args)
    if node.name == "sum":
        if left.dim() not in (2, 3) or not others or [axis % left.dim() for axis in others[0]] != [left.dim() - 2]:
            return None
        left, others = left.new_ones(*left.shape[:-2], 1, left.shape[-2]), [left]
    left, right = (each if each.dim() == 3 else each[None] for each in (left, others[0].mT))
    fits = all((each.shape[-1], each.stride(-1), each.dtype) == (batch, 1, torch.float32) for each in (left, right))
    return (left, right) if fits and node.example.dtype == torch.float32 and node.example.is_contiguous() else None


def launches_of(products: list[Factors]) -> tuple[list[cpu.Launch], tuple[Tensor, ...]]:
    """Return the launches that make the products, and the flat tensors that they fill."""
    sizes, batch = [len(left) * left.shape[1] * right.shape[1] for left, right in products], products[0][0].shape[-1]
    run, program = math.gcd(batch, LONGEST_RUN), Program()
    by_tile, target = (
        torch.empty(batch // run, sum(sizes), dtype=torch.float32),
        program.tensor("element", torch.float32),
    )
    for product, start in zip(products, itertools.accumulate(sizes, initial=0), strict=False):
        _add_product(program, product, run, target, program.tile * sum(sizes) + start)
    tensors = [by_tile, *itertools.chain(*products)]
    launches = [cpu.Launch(cpu.CpuLauncher(program, cpu.LANES), tensors, len(by_tile) * cpu.LANES)]
    if len(by_tile) > 1:
        launches.append(in_place.launch_of([(lambda *tiles: [reduce(operator.add, tiles)], by_tile.unbind())]))
    return launches, by_tile[0].split(sizes)


def _add_product(program: Program, product: Factors, run: int, target: Memory, start: Row) -> None:
    """Add the code for one product. Each lane sums every `LANES`th sample of the tile's run."""
    (left, right), memories = product, [program.tensor("flat", torch.float32) for _ in range(2)]
    (copies, rows, _), columns = left.shape, right.shape[1]

    def load(factor: Tensor, memory: Memory, samples: Row, copy: int, row: Row) -> Op:
        return program.load(memory, samples + copy * factor.stride(0) + row * factor.stride(1))

    for copy in range(copies):
        for own_rows in blocks(program, rows, HEIGHT):
            for own_columns in blocks(program, columns, SUMS // len(own_rows)):
                zero = program.constant(0, torch.float32)
                sums = {(row, column): Accumulator(zero) for column in own_columns for row in own_rows}
                with program.loop(run // cpu.LANES) as step:
                    samples = program.tile * run + step * cpu.LANES
                    firsts = {row: load(left, memories[0], samples, copy, row) for row in own_rows}
                    for column in own_columns:
                        second = load(right, memories[1], samples, copy, column)
                        for row, first in firsts.items():
                            sums[row, column].set(first.apply("fma", second, sums[row, column].get()))
                for (row, column), total in sums.items():
                    program.store(target, start + (row + copy * rows) * columns + column, total.get().apply("total"))
