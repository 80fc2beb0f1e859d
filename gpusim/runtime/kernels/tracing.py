"""Record the torch operations that one call of a function makes."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from gpusim.runtime.kernels.ir import COMPARISONS, Unsupported
from gpusim.runtime.trees import rebuilder, tensors_in

FEWEST_CLUSTERS, CLUSTER_MULTIPLE = 80, 16


@dataclass(eq=False)
class Node:
    """One tensor of the call. Its name is that of an ATen operation, or `argument`, or `captured`."""

    name: str
    example: Tensor
    args: tuple[Any, ...] = ()  # Tensors appear here as their nodes.
    kwargs: dict[str, Any] = field(default_factory=dict)
    users: list["Node"] = field(default_factory=list)
    operand_type: torch.dtype | None = None  # A comparison converts its operands to this type.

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
    """Call `function` on a few of the clusters. Each tensor is one shared number, or ends in the axis of clusters."""
    tensors = tensors_in(tuple(arguments))
    rows = {size + near for each in tensors for size in each.shape[:-1] for near in range(-2, 3)}
    clusters = next(size for size in itertools.count(FEWEST_CLUSTERS, CLUSTER_MULTIPLE) if size not in rows)
    with torch.inference_mode(False), torch.no_grad():
        examples = [repeated(each, clusters) if each.dim() else each.clone() for each in tensors]
        try:
            with _Recorder(examples) as recorder:
                result = function(*rebuilder(tuple(arguments))(iter(examples)))
        except RuntimeError as error:  # For example, the function holds a tensor with a value for each cluster.
            raise Unsupported(str(error)) from error
    results = [recorder.node_of(each) for each in tensors_in(result)]
    nodes, needed = list(recorder.nodes.values()), set(results)
    for node in reversed(nodes):
        for source in node.inputs if node in needed else ():
            needed.add(source)
            source.users.append(node)
    return Trace(clusters, nodes[: len(examples)], [each for each in nodes if each in needed], results, result)


def repeated(tensor: Tensor, columns: int) -> Tensor:
    """Return a copy whose last axis is cut or repeated to this length."""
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
        name = func.__name__.partition(".")[0]
        if func._schema.is_mutable or torch.Tag.nondeterministic_seeded in func.tags:
            raise Unsupported(f"{name} is not pure")
        result, nodes = func(*args, **kwargs or {}), tuple(self.node_of(args))
        if name == "unbind":
            for row, each in enumerate(result):
                self.nodes[id(each)] = Node("select", each, (nodes[0], nodes[1] if nodes[1:] else 0, row))
        elif not isinstance(result, Tensor):
            raise Unsupported(f"{name} gives no tensor")
        elif id(result) not in self.nodes:
            operand_type = torch.result_type(*args) if name in COMPARISONS else None
            self.nodes[id(result)] = Node(name, result, nodes, kwargs or {}, operand_type=operand_type)
        return result
