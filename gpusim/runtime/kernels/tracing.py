"""Record the torch operations that one call of a function makes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpusim.runtime.kernels.ir import COMPARISONS, Unsupported
from gpusim.runtime.trees import map_tensors, tensors_in

FEWEST_CLUSTERS, CLUSTER_MULTIPLE = 176, 16
FILLS = {"zeros": 0, "zeros_like": 0, "new_zeros": 0, "ones": 1, "ones_like": 1, "new_ones": 1}
FILLS_WITH_VALUE = ("full", "full_like", "new_full", "scalar_tensor")
FINISHING = ("masked_fill_", "logical_and_")  # Autograd's formulas apply these in place, to their own results.
aten = torch.ops.aten


@dataclass(eq=False)
class Node:
    """One tensor of the call. Its name is that of an ATen operation, or `argument`, or `captured`."""

    name: str
    example: Tensor
    operation: Any = None
    args: tuple[Any, ...] = ()  # Tensors appear here as their nodes.
    kwargs: dict[str, Any] = field(default_factory=dict)
    users: list["Node"] = field(default_factory=list)
    operand_type: torch.dtype | None = None  # A comparison converts its operands to this type.

    is_mutation: bool = False  # It changes tensors in place. It was recorded and not run, and has no result.

    @property
    def inputs(self) -> list["Node"]:
        flat = itertools.chain.from_iterable(each if isinstance(each, list) else [each] for each in self.args)
        return [each for each in flat if isinstance(each, Node)]


class Trace(NamedTuple):
    clusters: int  # An axis of this length is the axis of clusters.
    arguments: list[Node]
    nodes: list[Node]  # The operations that the results depend on, in order.
    results: list[Node]
    result: Any  # The call returned this tree.


def trace(function: Callable[..., Any], arguments: Sequence[Any]) -> Trace:
    """Call a pure function on a few of the clusters. Each tensor is one shared number, or ends in their axis."""
    tensors = tensors_in(tuple(arguments))
    rows = {size + near for each in tensors for size in each.shape[:-1] for near in range(-2, 3)}
    clusters = next(size for size in itertools.count(FEWEST_CLUSTERS, CLUSTER_MULTIPLE) if size not in rows)
    with torch.inference_mode(False), torch.no_grad():
        traced = record(
            function,
            map_tensors(lambda each: repeated(each, clusters), tuple(arguments)),
            clusters,
        )
    if any(node.is_mutation for node in traced.nodes):
        raise Unsupported("the function changes a tensor in place")
    return traced


def record(function: Callable[..., Any], arguments: tuple[Any, ...], clusters: int) -> Trace:
    """Call the function on copies of the arguments. The call changes nothing."""
    arguments = map_tensors(Tensor.clone, arguments)
    try:
        with _Recorder(examples := tensors_in(arguments)) as recorder:
            result = function(*arguments)
    except RuntimeError as error:  # For example, the function holds a tensor with a value for each cluster.
        raise Unsupported(str(error)) from error
    results = [recorder.node_of(each) for each in tensors_in(result)]
    nodes = list(recorder.nodes.values())
    needed = {*results, *(node for node in nodes if node.is_mutation)}
    for node in reversed(nodes):
        for source in node.inputs if node in needed else ():
            needed.add(source)
            source.users.append(node)
    return Trace(clusters, nodes[: len(examples)], [each for each in nodes if each in needed], results, result)


def without_unread(traced: Trace, carried: int, read: set[int]) -> Trace:
    """Return a step of a scan that updates only what its outputs, or the `read` places of its carry, ever depend on."""
    live, needed = read | set(range(carried, len(traced.results))), set[Node]()
    while fresh := {traced.results[place] for place in live} - needed:
        needed |= fresh
        for node in reversed(traced.nodes):
            needed.update(node.inputs if node in needed else ())
        live |= {place for place in range(carried) if traced.arguments[place] in needed}
    for node in traced.nodes:
        node.users = [user for user in node.users if user in needed]
    results = [node if place in live else traced.arguments[place] for place, node in enumerate(traced.results)]
    return traced._replace(nodes=[node for node in traced.nodes if node in needed], results=results)


def repeated(tensor: Tensor, columns: int) -> Tensor:
    """Return a copy whose last axis is cut or repeated to this length. One shared number stays as it is."""
    if not tensor.dim():
        return tensor
    whole, rest = divmod(columns, tensor.shape[-1])
    return torch.cat([*[tensor] * whole, tensor[..., :rest]], -1).contiguous()


class _Recorder(TorchDispatchMode):
    """Unlike `make_fx`, it keeps no fake tensor beside each real one, and so takes a tenth of the time."""

    def __init__(self, arguments: list[Tensor]) -> None:
        super().__init__()
        self.nodes = {id(each): Node("argument", each) for each in arguments}

    def node_of(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self.node_of(each) for each in value]
        return self.nodes.setdefault(id(value), Node("captured", value)) if isinstance(value, Tensor) else value

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, nodes, kwargs = func.__name__.partition(".")[0], tuple(self.node_of(args)), kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported(f"{name} draws random numbers")
        if any(isinstance(each, Tensor) and self.node_of(each).name != "captured" for each in kwargs.values()):
            raise Unsupported(f"{name} takes a tensor by keyword")
        if name in FINISHING and self._is_unread(nodes[0]):
            self.nodes[id(nodes[0])] = self.nodes.pop(id(args[0]))  # The old value keeps a node of its own.
            name = name.removesuffix("_")
        elif func._schema.is_mutable:
            if not (isinstance(nodes[0], list) and all(each.name == "captured" for each in nodes[0])):
                raise Unsupported(f"{name} changes a tensor in place, as only an optimiser's step may")
            self._add(Node(name, torch.empty(0), func, nodes, kwargs, is_mutation=True))
            return None
        if name == "div" and not kwargs and not isinstance(args[1], Tensor):
            # On CUDA torch would multiply by the reciprocal, and a kernel is checked against this result.
            result = args[0] / args[0].new_full((), args[1], dtype=torch.result_type(args[0], 1.0))
        else:
            result = func(*args, **kwargs)
        if name in ("unbind", "split"):
            axis, start = (*args, 0)[1 if name == "unbind" else 2], 0
            for row, each in enumerate(result):
                if name == "unbind":
                    self._add(Node("select", each, aten.select.int, (nodes[0], axis, row)))
                else:
                    self._add(
                        Node(
                            "slice", each, aten.slice.Tensor, (nodes[0], axis, start, start := start + each.shape[axis])
                        )
                    )
        elif not isinstance(result, Tensor):
            raise Unsupported(f"{name} gives no tensor")
        elif name in FILLS or name in FILLS_WITH_VALUE:  # It reads no tensor's values, and so depends on none.
            self._add(
                Node(
                    "full", result, torch.full, (list(result.shape), FILLS.get(name, args[-1])), {"dtype": result.dtype}
                )
            )
        elif name != "arange":  # A range depends on no tensor, and so counts as captured.
            operand_type = torch.result_type(*args) if name in COMPARISONS else None
            self._add(Node(name, result, func, nodes, kwargs, operand_type=operand_type))
        return result

    def _is_unread(self, node: Node) -> bool:
        """Return whether the call made this tensor and has not used it yet, so that nothing else sees a change."""
        is_own = node.operation is not None and node.example._base is None
        return is_own and not any(node in each.inputs for each in self.nodes.values())

    def _add(self, node: Node) -> None:
        self.nodes.setdefault(id(node.example), node)
