"""This module lowers each traced torch operation to operations on one cluster's rows."""

from collections.abc import Callable
from functools import reduce
from operator import mul
from typing import Any

import torch

from gpusim.runtime.kernels.across_rows import ACROSS_ROWS, PRODUCTS
from gpusim.runtime.kernels.functions import ELEMENTWISE, MAX_OPERANDS, at_least, at_most, where
from gpusim.runtime.kernels.ir import COMPARISONS, TYPES, Op, Unsupported, binary
from gpusim.runtime.kernels.rows import Index, Rows, Value
from gpusim.runtime.kernels.tracing import Node
from gpusim.runtime.kernels.views import VIEWS

COPIES = ("_to_copy", "clone")


def lower(rows: Rows, node: Node, args: list[Any]) -> Value:
    """Return the value of one node. `args` are the node's arguments, with values in place of nodes."""
    name, shape, dtype = node.name, tuple(node.example.shape), node.example.dtype
    if dtype not in TYPES:
        raise Unsupported(f"a kernel has no {dtype}")
    if name == "full":
        return Value(shape, dtype, lambda _: rows.program.constant(args[-1], dtype))
    if name in VIEWS:
        if args[0].dtype != dtype:
            raise Unsupported("a view cannot change the type")
        source_index = VIEWS[name](args[0].shape, shape, *args[1:])
        return Value(shape, dtype, lambda index: args[0].at(source_index(index)))
    if name in ACROSS_ROWS and set(node.kwargs) <= {"dtype"}:
        return ACROSS_ROWS[name](rows, shape, dtype, *args)
    value = Value(shape, dtype, _elementwise(rows, node, args))
    # A long tensor with a single use is computed where it is used, which saves a loop and its memory.
    is_used_once = len(node.users) == 1 and node.users[0].name not in (*VIEWS, *PRODUCTS)
    return value if is_used_once and not rows.is_short(shape) else rows.kept(value)


def _elementwise(rows: Rows, node: Node, args: list[Any]) -> Callable[[Index], Op]:
    name, dtype = node.name, node.operand_type or node.example.dtype
    options, types = {} if name in COPIES else dict(node.kwargs), [dtype] * len(args)
    function: Callable[..., Op]
    if name in COPIES:
        function = lambda value: value  # noqa: E731
    elif name in COMPARISONS:
        function, types = binary(name), [torch.promote_types(dtype, torch.int16)] * 2
    elif name == "where":
        function, types[0] = where, torch.bool
    elif name == "masked_fill":
        function, types[1] = lambda value, mask, fill: where(mask, fill, value), torch.bool
    elif name == "clamp":
        function = _clamp
    elif name == "round" and "decimals" in options:
        scale = 10.0 ** options.pop("decimals")
        function = lambda value: (value * scale).apply("rint") / scale  # noqa: E731
    elif name == "pow" and args[1] in (1, 2, 3):
        function = lambda value, _: reduce(mul, [value] * int(args[1]))  # noqa: E731
    elif name in ELEMENTWISE and len(args) <= MAX_OPERANDS.get(name, 2):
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
