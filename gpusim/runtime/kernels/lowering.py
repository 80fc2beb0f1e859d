"""This module turns a trace into a program that reads the arguments, runs one or many steps, and writes the results."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.runtime.kernels.ir import TYPES, Memory, Program, Row, Unsupported
from gpusim.runtime.kernels.operations import lower
from gpusim.runtime.kernels.rows import Rows, Value
from gpusim.runtime.kernels.tracing import Node, Trace
from gpusim.runtime.kernels.views import VIEWS

View = Callable[[Tensor, int], Tensor]  # It takes the number of clusters too.


class Output(NamedTuple):
    rows: tuple[int, ...] | None  # None stands for one number that all clusters share.
    dtype: torch.dtype
    is_by_step: bool = False

    def shape(self, clusters: int, steps: int) -> tuple[int, ...]:
        return () if self.rows is None else (*[steps] * self.is_by_step, *self.rows, clusters)


class Lowered(NamedTuple):
    """The tensors of a launch are the arguments, then `captured`, and then `outputs`."""

    program: Program
    captured: list[Tensor]  # The function holds these itself.
    outputs: list[Output]
    results: list[tuple[int, View | None]]  # Each result is a tensor of the launch, or a view of one.

    @property
    def first_output(self) -> int:
        return self.program.tensors - len(self.outputs)


def lower_map(trace: Trace, unrolled: int) -> Lowered:
    """Return a program that calls the function once."""
    lowering = _Lowering(trace, unrolled)
    results = []
    for result in trace.results:
        node, view = _without_view(result, trace.clusters)
        results.append((trace.arguments.index(node) if node in trace.arguments else lowering.output(node).place, view))
    lowering.run(trace.nodes)
    return Lowered(lowering.program, lowering.captured, lowering.outputs, results)


def lower_scan(trace: Trace, unrolled: int, carried: int, by_step: int) -> Lowered:
    """Return a program that loops over steps.

    After each step, the first `carried` results replace the first arguments. The last `by_step` arguments have a new
    value in each step.
    """
    lowering = _Lowering(trace, unrolled, by_step)
    program, rows, values, carry = lowering.program, lowering.rows, lowering.values, trace.arguments[:carried]
    cells = [_Carried(rows, values[node]) for node in carry]
    lowering.hoist({*carry, *trace.arguments[len(trace.arguments) - by_step :]})
    lasting_bytes = program.scratch_bytes  # Each step writes the scratch after this anew.
    with program.loop(None) as step:
        values |= {node: cell.read() for node, cell in zip(carry, cells, strict=True)}
        for node in trace.arguments[len(trace.arguments) - by_step :]:
            memory, shape = values[node].memory, values[node].shape
            assert memory is not None
            values[node] = rows.in_memory(memory, shape, step * rows.count(shape))._replace(memory=None)
        lowering.run(trace.nodes)
        outputs = [lowering.write(node, step) for node in trace.results[carried:]]
        changed = [each for each in zip(cells, carry, trace.results, strict=False) if each[1] is not each[2]]
        # Every new value is complete before any old one is overwritten.
        own = {cell.memory for cell in cells if cell.memory}
        new = [values[node] for _, _, node in changed]
        new = [each if each.memory and each.memory not in own else rows.kept(each) for each in new]
        memories = [each.memory for each in new]
        for (cell, _, _), value, memory in zip(changed, new, memories, strict=True):
            is_fresh = memory is not None and memory.space == "scratch" and memory.place >= lasting_bytes
            cell.write(value, may_take=is_fresh and memories.count(memory) == 1)
    values |= {node: cell.read() for node, cell in zip(carry, cells, strict=True)}
    lowering.written.clear()
    finals = [lowering.write(node) for node in carry]
    return Lowered(program, lowering.captured, lowering.outputs, [(place, None) for place in finals + outputs])


class _Lowering:
    def __init__(self, trace: Trace, unrolled: int, by_step: int = 0) -> None:
        self.trace, self.program = trace, Program()
        self.rows = Rows(self.program, trace.clusters, unrolled)
        self.values: dict[Node, Value] = {}
        self.outputs: list[Output] = []
        self.written: dict[Node, Memory] = {}
        captured = [node for node in trace.nodes if node.name == "captured"]
        self.captured = [node.example for node in captured]
        inputs = trace.arguments[len(trace.arguments) - by_step :]
        for node in (*trace.arguments, *captured):
            shape, dtype = node.example.shape, node.example.dtype
            if dtype not in TYPES:
                raise Unsupported(f"a kernel has no {dtype}")
            if node in captured and trace.clusters in shape and any(user.name != "index" for user in node.users):
                raise Unsupported("the function holds a tensor with a value for each cluster")
            is_shared = node in captured or trace.clusters not in shape
            memory = self.program.tensor("shared" if is_shared else "inputs" if node in inputs else "clusters", dtype)
            self.values[node] = self.rows.in_memory(memory, shape)

    def hoist(self, varying: set[Node]) -> None:
        """Lower what the `varying` arguments do not reach. `Program` moves only registers out of a loop."""
        for node in self.trace.nodes:
            if node in varying:
                varying.update(node.users)
        fixed = [node for node in self.trace.nodes if node not in varying and node not in self.values]
        self.run(fixed)
        for node in fixed:
            if (
                node.name not in ("full", *VIEWS)
                and self.values[node].memory is None
                and varying.intersection(node.users)
            ):
                self.values[node] = self.rows.kept(self.values[node])

    def run(self, nodes: Sequence[Node]) -> None:
        def value_of(arg: Any) -> Any:
            if isinstance(arg, Node):
                return self.values[arg]
            return list(map(value_of, arg)) if isinstance(arg, list) else arg

        for node in nodes:
            if node not in self.values:
                self.values[node] = lower(self.rows, node, list(map(value_of, node.args)))
            if node in self.written:  # Writing at once frees a register, and overlaps the work that follows.
                self.rows.write(self.written[node], self.values[node])

    def output(self, node: Node, is_by_step: bool = False) -> Memory:
        """Make the node an output, if it is not one yet. If `run` comes later, it writes the output."""
        if node not in self.written:
            shape, dtype, clusters = node.example.shape, node.example.dtype, self.trace.clusters
            if clusters not in (shape[-1:] if is_by_step else shape) and (shape or is_by_step):
                raise Unsupported("a result does not end in the axis of clusters")
            rows = tuple(size for size in shape if size != clusters)
            self.outputs.append(Output(rows if shape else None, dtype, is_by_step))
            self.written[node] = self.program.tensor("clusters" if shape else "shared", dtype)
        return self.written[node]

    def write(self, node: Node, step: Row | None = None) -> int:
        """Write the node as an output, if it is not one yet, and return its place among the tensors of a launch."""
        if node not in self.written:
            value = self.values[node]
            self.rows.write(self.output(node, step is not None), value, (step or Row()) * self.rows.count(value.shape))
        return self.written[node].place


class _Carried:
    """A carried tensor lasts from step to step. A short one lives in variables, which stay in registers."""

    def __init__(self, rows: Rows, first: Value) -> None:
        self.rows, self.shape, self.dtype = rows, first.shape, first.dtype
        is_short, count = rows.is_short(first.shape), rows.count(first.shape)
        self.memory: Memory | None = None if is_short else rows.program.scratch(first.dtype, count)
        self.variables: Sequence[Memory] = [rows.program.variable(first.dtype) for _ in range(count * is_short)]
        self.write(first)

    def read(self) -> Value:
        rows = self.rows
        if self.memory is not None:
            return rows.in_memory(self.memory, self.shape)
        pairs = zip(rows.each(self.shape), self.variables, strict=True)
        return rows.built(self.shape, self.dtype, ((index, rows.program.load(each, Row())) for index, each in pairs))

    def write(self, value: Value, may_take: bool = False) -> None:
        """Replace the tensor. If it `may_take` the value's memory, it leaves its own there."""
        if (value.shape, value.dtype) != (self.shape, self.dtype):
            raise Unsupported("the carry changes its shape or its type")
        if self.memory is not None and value.memory is not None and may_take:
            self.rows.program.swap(self.memory, value.memory)
        elif self.memory is not None:
            self.rows.write(self.memory, value)
        for index, variable in zip(self.rows.each(self.shape) if self.variables else (), self.variables, strict=True):
            self.rows.program.store(variable, Row(), value.at(index))


def _without_view(node: Node, clusters: int) -> tuple[Node, View | None]:
    """Return the node to write for a result, and the view that gives the result. In memory the clusters come last."""
    shape = node.example.shape
    if node.name == "expand" and not node.args[0].example.dim() and len(shape) == 1:
        return node.args[0], lambda tensor, clusters: tensor.expand(clusters)
    if clusters not in shape[:-1]:
        return node, None
    axis, is_transpose = shape.index(clusters), node.name == "permute" and node.args[0].example.shape[-1] == clusters
    return node.args[0] if is_transpose and len(shape) == 2 else node, lambda tensor, _: tensor.movedim(-1, axis)
