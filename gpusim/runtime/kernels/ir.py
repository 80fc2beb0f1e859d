"""The intermediate form is a program for one cluster, made of scalar operations, loops, loads and stores.

Both back ends give each operation IEEE's rounding, and fuse none, so they agree to the bit. Integers wrap.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

TYPES = (torch.bool, torch.int16, torch.int32, torch.int64, torch.float32, torch.float64)
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "shl": "<<", "shr": ">>"}
OPERATORS |= {"and": "&", "or": "|", "xor": "^"}
FUNCTIONS = ("floor", "ceil", "trunc", "rint", "sqrt", "fabs", "fma")  # C and LLVM have the same names for these.
# The other operations are constant, cast, bitcast, neg, select, load, store and swap. The CPU also has total, the sum
# of a value over the clusters of a tile.


class Unsupported(Exception):
    """The function does something that a kernel cannot."""


@dataclass(eq=False)
class Loop:
    count: int | None  # None stands for the steps of the launch.
    depth: int
    body: list["Op | Loop"] = field(default_factory=list)


TILES = Loop(None, 0)  # The CPU back end puts the whole program inside this loop.


@dataclass(frozen=True)
class Row:
    """A row's number is an offset plus multiples of loop counters. It is the same for every cluster."""

    offset: int = 0
    terms: tuple[tuple[Loop, int], ...] = ()

    def __add__(self, other: "Row | int") -> "Row":
        other = Row(other) if isinstance(other, int) else other
        return Row(self.offset + other.offset, self.terms + other.terms)

    def __mul__(self, factor: int) -> "Row":
        return Row(self.offset * factor, tuple((loop, own * factor) for loop, own in self.terms))


class Memory(NamedTuple):
    """A memory is the place that a load reads or a store writes.

    | Space | Holds | `place` |
    | clusters | A tensor [rows, clusters] | Its position among the launch's tensors |
    | inputs | A tensor [rows, width], in which cluster c has column c % period | The same |
    | shared | A number or a lookup table that all clusters share | The same |
    | flat | On the CPU, a tensor in which a tile reads or writes a run of elements from the row on | The same |
    | element | On the CPU, a tensor in which a tile reads or writes the row's element alone | The same |
    | scratch | A cluster's temporary rows | Their offset in the cluster's scratch, in bytes |
    | variable | One temporary number | Its position in `Program.variables` |
    """

    space: Literal["clusters", "inputs", "shared", "flat", "element", "scratch", "variable"]
    dtype: torch.dtype
    place: int


def binary(name: str) -> Callable[["Op", "Op | float"], "Op"]:
    """Return a function that applies the named operation to two operands."""
    return lambda left, right: left.apply(name, right)


@dataclass(eq=False)
class Op:
    """An op is one scalar operation and its result. Python's operators build further ops of the same type."""

    program: "Program"
    name: str
    dtype: torch.dtype
    args: tuple["Op", ...]
    depth: int  # It lies inside this many loops.
    # A constant has its value here. A load or a store has its memory and its row, and may add an int32 last argument
    # to that row. A swap has its two memories.
    detail: Any = None

    def apply(self, name: str, *others: "Op | float") -> "Op":
        args = (self, *map(self.like, others))
        return self.program.pure(name, torch.bool if name in COMPARISONS else self.dtype, args)

    def like(self, value: "Op | float") -> "Op":
        return value if isinstance(value, Op) else self.program.constant(value, self.dtype)

    def to(self, dtype: torch.dtype) -> "Op":
        if dtype == self.dtype:
            return self
        if self.name == "trunc" and dtype != torch.bool and not dtype.is_floating_point:  # The cast truncates anyway.
            return self.args[0].to(dtype)
        return self.apply("ne", 0) if dtype == torch.bool else self.program.pure("cast", dtype, (self,))

    def bits_as(self, dtype: torch.dtype) -> "Op":
        return self.program.pure("bitcast", dtype, (self,))

    def __neg__(self) -> "Op":
        return self.apply("neg") if self.dtype.is_floating_point else self.like(0) - self

    def __invert__(self) -> "Op":
        return self.apply("xor", -1)

    __add__ = binary("add")
    __sub__ = binary("sub")
    __mul__ = binary("mul")
    __truediv__ = binary("div")
    __and__ = binary("and")
    __or__ = binary("or")
    __lt__ = binary("lt")
    __gt__ = binary("gt")


class Program:
    """A program makes each pure operation only once, and places it outside every loop that it does not depend on."""

    tile = Row(0, ((TILES, 1),))  # On the CPU, this is the number of the tile.

    def __init__(self) -> None:
        self.body: list[Op | Loop] = []
        self.tensors = 0  # A launch passes this many.
        self.variables: list[torch.dtype] = []
        self.scratch_bytes = 0  # Each cluster needs this much.
        self.swapped: list[Memory] = []  # These scratch memories change their places as the program runs.
        self._blocks = [self.body]
        self._made: dict[object, Op] = {}

    def tensor(self, space: Literal["clusters", "inputs", "shared", "flat", "element"], dtype: torch.dtype) -> Memory:
        """Declare the next tensor of a launch."""
        self.tensors += 1
        return Memory(space, dtype, self.tensors - 1)

    def variable(self, dtype: torch.dtype) -> Memory:
        self.variables.append(dtype)
        return Memory("variable", dtype, len(self.variables) - 1)

    def scratch(self, dtype: torch.dtype, rows: int) -> Memory:
        place, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + -(-rows * dtype.itemsize // 8) * 8
        return Memory("scratch", dtype, place)

    def constant(self, value: float, dtype: torch.dtype) -> Op:
        """Return a constant. A float is kept as hex text, which tells -0.0 from 0.0 and makes NaN equal to itself."""
        with np.errstate(over="ignore"):
            exact = np.array(value).astype(str(dtype).removeprefix("torch.")).item()
        return self.pure("constant", dtype, (), exact.hex() if dtype.is_floating_point else int(exact))

    def pure(self, name: str, dtype: torch.dtype, args: tuple[Op, ...], detail: Any = None, depth: int = 0) -> Op:
        if (key := (name, dtype, args, detail)) not in self._made:
            depth = max([depth, *(each.depth for each in args)])
            self._made[key] = Op(self, name, dtype, args, depth, detail)
            self._blocks[depth].append(self._made[key])
        return self._made[key]

    def load(self, memory: Memory, row: Row, *own_row: Op) -> Op:
        if memory.space in ("variable", "scratch", "flat", "element"):
            return self._in_order("load", memory, row, own_row)
        depth = max((loop.depth for loop, _ in row.terms), default=0)  # A kernel never writes what it reads here.
        return self.pure("load", memory.dtype, own_row, (memory, row), depth)

    def store(self, memory: Memory, row: Row, value: Op, *own_row: Op) -> None:
        self._in_order("store", memory, row, (value, *own_row))

    def swap(self, one: Memory, other: Memory) -> None:
        """Let two scratch memories of equal size change places, which is quicker than a copy."""
        self.swapped += [one, other]
        self._blocks[-1].append(Op(self, "swap", one.dtype, (), len(self._blocks) - 1, (one, other)))

    @contextmanager
    def loop(self, count: int | None) -> Iterator[Row]:
        """Repeat what the block builds, at least once. The row is the loop's counter."""
        loop = Loop(count, len(self._blocks))
        self._blocks.append(loop.body)
        yield Row(0, ((loop, 1),))
        self._blocks.pop()
        self._blocks[-1].append(loop)

    def _in_order(self, name: str, memory: Memory, row: Row, args: tuple[Op, ...]) -> Op:
        self._blocks[-1].append(op := Op(self, name, memory.dtype, args, len(self._blocks) - 1, (memory, row)))
        return op
