"""The C++ source of a kernel: one traced step, inside loops over tiles of clusters and over time."""

import math
from collections.abc import Callable, Container
from importlib import resources
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from gpusim.runtime.native.lowering import TYPES, Index, Program, Unsupported, Value, array

View = Callable[[Tensor, int], Tensor]  # takes the number of clusters too
TEMPLATE = """
extern "C" int kernel(void** p, i64 clusters, i64 steps, int threads) {{
  int failed = 0;
  #pragma omp parallel num_threads(threads) if (threads > 1)
  {{
    char* heap = (char*)__builtin_malloc({heap_bytes} + 1);
    {declarations}
    if (!heap) failed = 1;
    #pragma omp for schedule(static) nowait
    for (i64 tile = 0; tile < (clusters + {lanes} - 1) / {lanes}; tile++) {{
      if (!heap) continue;
      const i64 first = at_most<i64>(tile * {lanes}, clusters - {lanes});  // the last tile overlaps the one before
      {before}
      for (i64 step = 0; step < steps; step++) {{
        {each_step}
      }}
      {after}
    }}
    finish_streams();
    __builtin_free(heap);
  }}
  return failed;
}}
"""


class Layout(NamedTuple):
    """A tensor in memory is [*rows, clusters], with the steps in front if it changes by step."""

    rows: tuple[int, ...] | None  # None: one number that all clusters share
    dtype: torch.dtype


class Source(NamedTuple):
    """The kernel's pointers are the arguments, then `tables`, and then `outputs`."""

    text: str
    tables: list[Tensor]  # tensors that the function holds itself
    outputs: list[Layout]
    results: list[tuple[int, View | None]]  # for each of the function's: an output, and a view


def write_source(graph: GraphModule, lanes: int, carried: int, by_step: int, streamed: Container[int] = ()) -> Source:
    """The first `carried` results replace the first arguments at each step. The last `by_step` arguments change.

    The results at the positions `streamed` are written past the cache.
    """
    program, values, tables = Program(), dict[Node, Any](), list[Tensor]()
    arguments = [node for node in graph.graph.nodes if node.op == "placeholder"]
    pointers, fixed = len(arguments), len(arguments) - by_step
    for position, node in enumerate(arguments):
        example = node.meta["val"]
        if example.dtype not in TYPES:
            raise Unsupported(f"{example.dtype} has no native form")
        values[node] = _in_memory(position, tuple(example.shape), example.dtype, position >= fixed)
        if position < carried or (position < fixed and by_step):  # read once, and then kept at hand
            values[node] = program.copy(values[node])
    before = program.take_code()

    for node in graph.graph.nodes:
        if node.op == "get_attr":
            tables.append(table := getattr(graph, str(node.target)).contiguous())
            if table.dim() and any("index" not in user.name for user in node.users):
                raise Unsupported("it holds a tensor that is not a lookup table")
            values[node] = array(_pointer(pointers, table.dtype), tuple(table.shape), table.dtype)
            pointers += 1
        elif node.op == "call_function":
            values[node] = program.lower(node, values)

    returned: Any = graph.graph.output_node().args[0]
    outputs: list[Layout] = []

    def write(value: Value, is_by_step: bool, is_streamed: bool = False) -> int:
        if value.shape[-1:] not in ((), (lanes,)):
            raise Unsupported("a result does not end in the axis of clusters")
        target = _in_memory(pointers + len(outputs), value.shape, value.dtype, is_by_step)
        if is_streamed and value.shape and value.dtype != torch.bool:
            program.stream(target, value)
        else:  # in a single step, many arrays written side by side would compete for the same cache sets
            program.assign(target, value, alone=not is_by_step)
        outputs.append(Layout(value.shape[:-1] if value.shape else None, value.dtype))
        return len(outputs) - 1

    written: dict[Node, int] = {}
    results: list[tuple[int, View | None]] = []
    for position, result in enumerate(returned[carried:], carried):
        node, view = _without_view(result, is_by_step=by_step > 0)
        if node not in written:
            written[node] = write(values[node], by_step > 0, position in streamed)
        results.append((written[node], view))
    carry = [values[node] for node in arguments[:carried]]
    _replace_carry(program, carry, [values[node] for node in returned[:carried]])
    each_step = program.take_code()
    results[:0] = [(write(value, is_by_step=False), None) for value in carry]

    parts = {"before": before, "each_step": each_step, "after": program.take_code()}
    names = [f"void* const p{position} = p[{position}];" for position in range(pointers + len(outputs))]
    declarations = "\n".join([*names, *program.declarations])
    body = TEMPLATE.format(lanes=lanes, heap_bytes=program.heap_bytes, declarations=declarations, **parts)
    return Source(resources.files(__package__).joinpath("prelude.h").read_text() + body, tables, outputs, results)


def _replace_carry(program: Program, carry: list[Value], new: list[Value]) -> None:
    """Every new value is complete before any old one is overwritten."""
    if [value[:2] for value in carry] != [value[:2] for value in new]:
        raise Unsupported("the carry changes its shape or type")
    changed = [(old, value) for old, value in zip(carry, new, strict=True) if value is not old]
    temporaries = {id(value) for value in program.buffers} - {id(value) for value in carry}
    copies = [value if id(value) in temporaries else program.copy(value) for _, value in changed]
    for (old, _), copy in zip(changed, copies, strict=True):
        program.assign(old, copy)


def _without_view(node: Any, is_by_step: bool) -> tuple[Node, View | None]:
    """A result that is a transpose or a broadcast is written as its source, and returned as a view of that."""
    if node.target is torch.ops.aten.permute.default and not is_by_step:
        source, axes = node.args
        return source, lambda tensor, clusters: tensor.permute(axes)
    if node.target is torch.ops.aten.expand.default and not is_by_step and node.meta["val"].stride() == (0,):
        return node.args[0], lambda tensor, clusters: tensor.expand(clusters)
    return node, None


def _in_memory(position: int, shape: tuple[int, ...], dtype: torch.dtype, is_by_step: bool) -> Value:
    """One tile of the tensor behind a pointer."""
    pointer, rows = _pointer(position, dtype), shape[:-1]
    strides = [math.prod(rows[axis + 1 :]) for axis in range(len(rows))]

    def element(index: Index) -> str:
        if not shape:
            return f"{pointer}[{'step' if is_by_step else 0}]"
        row = [f"step * {math.prod(rows)}" if is_by_step else "0"]
        row += [f"({at}) * {stride}" for at, stride in zip(index[:-1], strides, strict=True)]
        return f"{pointer}[({' + '.join(row)}) * clusters + first + {index[-1]}]"

    return Value(shape, dtype, element, True)


def _pointer(position: int, dtype: torch.dtype) -> str:
    return f"(({'u8' if dtype == torch.bool else TYPES[dtype]}*)p{position})"
