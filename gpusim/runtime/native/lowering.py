"""From a traced graph of torch operations on one tile of clusters to C++ loops."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node

Index = Sequence[str]  # a C++ expression for each axis
TYPES = {torch.bool: "i32", torch.int32: "i32", torch.int64: "i64", torch.float32: "float", torch.float64: "double"}
TYPES |= {torch.int16: "short"}
STACK_BYTES = 4096  # larger temporaries go on the heap

# Operands are converted to the result's type first, or for a comparison to their common type.
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
BINARY = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^"}
BINARY |= {"__lshift__": "<<", "__rshift__": ">>"}
FUNCTIONS = {"minimum": "minimum", "maximum": "maximum", "sign": "sign", "abs": "absolute", "lerp": "lerp"}
FUNCTIONS |= {"floor": "round_down", "ceil": "round_up", "trunc": "round_to_zero", "round": "round_to_even"}
FUNCTIONS |= {"sqrt": "square_root", "log1p": "log1p_of", "remainder": "modulo", "floor_divide": "floor_divide"}
FUNCTIONS |= {"exp": "exp_of"}
FORMULAS = {"rsub": "({1} - {0})", "neg": "(-{0})", "reciprocal": "(1 / {0})", "rsqrt": "(1 / square_root({0}))"}
FORMULAS |= {name: f"({{0}} {symbol} {{1}})" for name, symbol in (BINARY | COMPARISONS).items()}
COPIES = {"_to_copy", "clone", "alias", "detach", "lift_fresh_copy"}
FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1}


class Unsupported(Exception):
    """The function does something that has no native form."""


class Value(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype
    at: Callable[[Index], str]  # the C++ expression for one element
    is_stored: bool  # whether that is a plain read, which costs nothing to repeat

    def broadcast(self, index: Index, dtype: torch.dtype) -> str:
        own = index[len(index) - len(self.shape) :]
        element = self.at(["0" if size == 1 else at for size, at in zip(self.shape, own, strict=True)])
        if dtype == self.dtype:
            return element
        return f"({element} != 0)" if dtype == torch.bool else f"{TYPES[dtype]}({element})"


class Loop(NamedTuple):
    shape: tuple[int, ...]
    statements: list[str]
    is_alone: bool


class Program:
    """Collects the loops of one step. An operation that is used once is inlined, and neighbouring loops are fused."""

    def __init__(self) -> None:
        self.declarations: list[str] = []
        self.loops: list[Loop] = []
        self.buffers: list[Value] = []
        self.heap_bytes = 0
        self._shared = 0  # statements on shared numbers, at the head of `loops`

    def buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
        name, kind, size = f"b{len(self.declarations)}", TYPES[dtype], math.prod(shape)
        if 8 * size <= STACK_BYTES:
            self.declarations.append(f"alignas(64) {kind} {name}[{max(size, 1)}];")
        else:
            self.declarations.append(f"{kind}* __restrict {name} = ({kind}*)(heap + {self.heap_bytes});")
            self.heap_bytes += -(-8 * size // 64) * 64
        self.buffers.append(array(name, shape, dtype))
        return self.buffers[-1]

    def loop(self, shape: tuple[int, ...], statement: Callable[[Index], str], alone: bool = False) -> None:
        """A statement that may not vectorise needs a loop `alone`, or it would hold back its neighbours."""
        text = statement([f"i{axis}" for axis in range(len(shape))])
        last = self.loops[-1] if self.loops else None
        if not shape:  # shared numbers depend on nothing else, so they can come first
            self.loops.insert(self._shared, Loop((), [text], True))
            self._shared += 1
        elif last and last.shape == shape and len(shape) == 1 and not (alone or last.is_alone):
            last.statements.append(text)
        else:
            self.loops.append(Loop(shape, [text], alone))

    def take_code(self) -> str:
        """The loops so far. The last axis of each is vectorised."""
        lines = []
        for shape, statements, _ in self.loops:
            heads = [f"for (int i{axis} = 0; i{axis} < {size}; i{axis}++)" for axis, size in enumerate(shape)]
            lines += [*heads[:-1], *(f"EACH_LANE {head}" for head in heads[-1:])]
            lines += ["{", *(f"  {each};" for each in statements), "}"]
        self.loops, self._shared = [], 0
        return "\n".join(lines)

    def assign(self, target: Value, source: Value, alone: bool = False) -> Value:
        alone = alone or target.dtype == torch.int64
        self.loop(target.shape, lambda index: f"{target.at(index)} = {source.broadcast(index, target.dtype)}", alone)
        return target

    def stream(self, target: Value, source: Value) -> None:
        """Like `assign`, a row at a time, with stores that bypass the cache."""
        whole = source if any(source is each for each in self.buffers) else self.copy(source)
        for row in itertools.product(*map(range, target.shape[:-1])):
            start = [*map(str, row), "0"]
            call = f"stream(&{target.at(start)}, &{whole.at(start)}, {target.shape[-1] * target.dtype.itemsize})"
            self.loops.append(Loop((), [call], True))

    def copy(self, value: Value) -> Value:
        return self.assign(self.buffer(value.shape, value.dtype), value)

    def stored(self, value: Value) -> Value:
        return value if value.is_stored else self.copy(value)

    def lower(self, node: Node, values: dict[Node, Any]) -> Any:
        args: Any = torch.fx.node.map_arg(node.args, values.__getitem__)
        kwargs = node.kwargs
        if node.target is operator.getitem:
            return args[0][args[1]]
        name, example = getattr(node.target, "__name__", "").partition(".")[0], node.meta.get("val")
        if name == "unbind":
            source, axis = self.stored(args[0]), args[1] if len(args) > 1 else 0
            return [_select(source, axis, row) for row in range(source.shape[axis])]
        if not isinstance(example, Tensor) or example.dtype not in TYPES:
            raise Unsupported(f"{node.target} has no native form")
        shape, dtype = tuple(example.shape), example.dtype
        if name in VIEWS:
            source = self.stored(args[0])
            if source.dtype != dtype:
                raise Unsupported("a view cannot change the type")
            if source.shape and not shape and source.shape != (1,):
                raise Unsupported("one cluster's value is taken for all")
            return Value(shape, dtype, VIEWS[name](source, shape, *args[1:]), True)
        if name in ("cat", "stack", "gather", "scatter", "index", "sum", "cumsum"):
            return getattr(self, f"_{name}")(self.buffer(shape, dtype), *args)
        value = _elementwise(name, shape, dtype, args, kwargs)
        # It is stored if it would otherwise be computed again: for another user, or for each row of a larger one.
        (user, *others), size = node.users or [node], example.numel()
        is_used_once = not others and (user.name.startswith(("cat", "stack")) or _numel(user) <= size)
        return value if is_used_once else self.stored(value)

    def _cat(self, result: Value, pieces: Sequence[Value], axis: int = 0) -> Value:
        start = 0
        for piece in pieces:
            self.assign(Value(piece.shape, result.dtype, _slice(result, piece.shape, axis, start), True), piece)
            start += piece.shape[axis]
        return result

    def _stack(self, result: Value, pieces: Sequence[Value], axis: int = 0) -> Value:
        for row, piece in enumerate(pieces):
            self.assign(_select(result, axis, row), piece)
        return result

    def _gather(self, result: Value, source: Value, axis: int, rows: Value) -> Value:
        source, rows = self.stored(source), self.stored(rows)

        def element(index: Index) -> str:
            return source.at(_replaced(index, axis, f"within({rows.at(index)}, {source.shape[axis]})"))

        return self.assign(result, result._replace(at=element), alone=True)

    def _scatter(self, result: Value, base: Value, axis: int, rows: Value, source: Value) -> Value:
        if axis != 0 or len(result.shape) != 2 or not isinstance(source, Value) or rows.shape != source.shape:
            raise Unsupported("only a scatter among a cluster's rows has a native form")
        self.assign(result, base)

        def statement(index: Index) -> str:
            return f"{result.at([f'within({rows.at(index)}, {result.shape[0]})', index[1]])} = {source.at(index)}"

        self.loop(source.shape, statement, alone=True)
        return result

    def _index(self, result: Value, table: Value, indices: Sequence[Value | None]) -> Value:
        if len(table.shape) != 1 or indices[0] is None or indices[0].dtype == torch.bool:
            raise Unsupported("only a table with one axis can be indexed")
        return self._gather(result, self.stored(table)._replace(at=lambda index: table.at(index[:1])), 0, indices[0])

    def _cumsum(self, result: Value, source: Value, axis: int) -> Value:
        if len(result.shape) != 2:
            raise Unsupported("only a running sum over a cluster's rows has a native form")
        if axis % 2:  # of a transposed tensor, whose clusters come first
            return _transposed(self._cumsum(self.buffer(result.shape[::-1], result.dtype), _transposed(source), 0))

        def statement(index: Index) -> str:
            before = result.at(_replaced(index, axis, f"{index[axis]} - 1"))
            return f"{result.at(index)} = ({index[axis]} ? {before} : 0) + {source.broadcast(index, result.dtype)}"

        self.loop(result.shape, statement)
        return result

    def _sum(self, result: Value, source: Value, axes: Sequence[int] = ()) -> Value:
        if list(axes) != [0] or len(source.shape) < 2 or result.shape != source.shape[1:]:
            raise Unsupported("only a sum over the first axis has a native form")
        self.assign(result, _constant(0, result.dtype))
        self.loop(source.shape, lambda index: f"{result.at(index[1:])} += {source.broadcast(index, result.dtype)}")
        return result


def array(name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Value:
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]

    def element(index: Index) -> str:
        return f"{name}[{' + '.join(f'({at}) * {stride}' for at, stride in zip(index, strides, strict=True)) or 0}]"

    return Value(shape, dtype, element, True)


def _elementwise(name: str, shape: tuple[int, ...], dtype: torch.dtype, args: Sequence[Any], kwargs: Any) -> Value:
    if name in FILLS or name in ("full", "full_like", "new_full", "scalar_tensor"):
        return _constant(FILLS.get(name, args[-1]), dtype)._replace(shape=shape)
    options = {key: value for key, value in kwargs.items() if name not in COPIES}
    operands, types = list(args), [_common_type(*args) if name in COMPARISONS else dtype] * len(args)
    if name in COPIES:
        formula = "{0}"
    elif name == "where":
        formula, types[0] = f"select<{TYPES[dtype]}>({{0}}, {{1}}, {{2}})", torch.bool
    elif name in ("clamp", "clamp_min", "clamp_max"):
        formula, limits = "{0}", ("at_most",) if name == "clamp_max" else ("at_least", "at_most")
        for position, (limit, bound) in enumerate(zip(limits, args[1:], strict=False), 1):
            formula = formula if bound is None else f"{limit}({formula}, {{{position}}})"
    elif name == "round" and "decimals" in options:
        scale = f"{TYPES[dtype]}(1e{options.pop('decimals')})"
        formula = f"(round_to_even({{0}} * {scale}) / {scale})"
    elif name == "bitwise_not":
        formula = "({0} ^ 1)" if dtype == torch.bool else "(~{0})"
    elif name in FUNCTIONS:
        formula = f"{FUNCTIONS[name]}({', '.join(f'{{{position}}}' for position in range(len(args)))})"
    elif name in FORMULAS and len(args) <= 2 and not (name == "add" and dtype == torch.bool):
        formula = FORMULAS[name]
    else:
        raise Unsupported(f"{name} has no native form")
    if options:
        raise Unsupported(f"{name} has no native form with {', '.join(options)}")
    operands = [
        each if isinstance(each, Value) else _constant(each or 0, kind) for each, kind in zip(args, types, strict=True)
    ]

    def element(index: Index) -> str:
        return formula.format(*(each.broadcast(index, kind) for each, kind in zip(operands, types, strict=True)))

    return Value(shape, dtype, element, False)


def _constant(number: float, dtype: torch.dtype) -> Value:
    if isinstance(number, float) and not math.isfinite(number):
        text = '__builtin_nan("")' if math.isnan(number) else f"{'-' * (number < 0)}__builtin_inf()"
    else:
        text = float(number).hex() if isinstance(number, float) else f"{int(number)}LL"
    return Value((), dtype, lambda index: f"{TYPES[dtype]}({text})", True)


def _common_type(*operands: Any) -> torch.dtype:
    def example(each: Any) -> Any:
        return torch.empty(each.shape, dtype=each.dtype, device="meta") if isinstance(each, Value) else each

    return torch.result_type(*map(example, operands))


def _numel(node: Node) -> int:
    example = node.meta.get("val")
    return example.numel() if isinstance(example, Tensor) else 0


def _replaced(index: Index, axis: int, at: str) -> Index:
    return [at if position == axis % len(index) else each for position, each in enumerate(index)]


def _select(source: Value, axis: int, row: int) -> Value:
    axis, shape = axis % len(source.shape), source.shape
    at = str(row % shape[axis])
    element = source.at
    return Value(shape[:axis] + shape[axis + 1 :], source.dtype, lambda i: element([*i[:axis], at, *i[axis:]]), True)


def _slice(
    source: Value, shape: Any, axis: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Callable[[Index], str]:
    first = slice(start, end, step).indices(source.shape[axis])[0]
    return lambda index: source.at(_replaced(index, axis, f"{first} + {step} * ({index[axis]})"))


def _reshape(source: Value, shape: tuple[int, ...], *_: Any) -> Callable[[Index], str]:
    if [size for size in shape if size > 1] != [size for size in source.shape if size > 1]:
        raise Unsupported("only axes of length 1 can be added or removed")

    def element(index: Index) -> str:
        kept = iter([at for at, size in zip(index, shape, strict=True) if size > 1])
        return source.at([next(kept) if size > 1 else "0" for size in source.shape])

    return element


def _transposed(source: Value) -> Value:
    def element(index: Index) -> str:
        return source.at(index[::-1])

    return source._replace(shape=source.shape[::-1], at=element)


def _row(source: Value, shape: Any, axis: int, row: int) -> Callable[[Index], str]:
    return _select(source, axis, row).at


def _expand(source: Value, *_: Any) -> Callable[[Index], str]:
    return lambda index: source.broadcast(index, source.dtype)


def _permute(source: Value, shape: Any, axes: Sequence[int]) -> Callable[[Index], str]:
    order = [axis % len(axes) for axis in axes]
    return lambda index: source.at([index[order.index(axis)] for axis in range(len(order))])


# For each view: from its source, its shape and its arguments to the expression for an element.
VIEWS: dict[str, Callable[..., Callable[[Index], str]]] = {
    "select": _row,
    "expand": _expand,
    "slice": _slice,
    "permute": _permute,
    **dict.fromkeys(("view", "unsqueeze", "squeeze"), _reshape),
}
