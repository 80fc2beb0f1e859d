"""This module runs a network's forward and backward passes as CPU kernels, with a sample in the place of a cluster.

A learner's update is traced as it stands, with its loss, autograd's operations and the optimiser's step. Each run of
operations on single samples becomes a kernel, which keeps a tile's activations in the cache. Torch runs the rest,
which is the sums over the batch and the changes to the weights.
"""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.kernels import cpu
from gpusim.runtime.kernels.ir import Unsupported
from gpusim.runtime.kernels.kernel import CPU, Kernel, for_each_layout, require_agreement
from gpusim.runtime.kernels.lowering import lower_map
from gpusim.runtime.kernels.tracing import Node, Trace, record
from gpusim.runtime.kernels.views import VIEWS
from gpusim.runtime.trees import rebuilder, tensors_in

Values = dict[Node, Tensor]


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with fused kernels. Its first tensor is [batch, ...]. It may change only tensors it holds."""

    def build(arguments: tuple[Any, ...]) -> _Plan:
        with torch.inference_mode(False):
            return _Plan(record(function, arguments, len(tensors_in(arguments)[0])))

    return for_each_layout(build)


class _Plan:
    """A plan is a list of stages. Torch runs the even ones, and each odd one is a kernel. Views are made where used."""

    def __init__(self, traced: Trace) -> None:
        self._traced, self._rebuild = traced, rebuilder(traced.result)
        self._results = _getter(traced.results)
        self._held = {node: node.example for node in traced.nodes if node.name == "captured"}
        if any(traced.clusters in each.shape for each in self._held.values()):
            raise Unsupported("a weight has an axis as long as the batch")
        stages, changed = dict[Node, int](), 0  # The weights last changed in that stage.
        for node in traced.nodes:
            if node.name not in ("argument", "captured", *VIEWS):
                before = stages if node.is_mutation else _sources([node])
                stage = max((stages.get(each, changed * (each in self._held)) for each in before), default=0)
                stages[node] = stage + (stage % 2 != (traced.clusters in node.example.shape))
                changed = stages[node] if node.is_mutation else changed
        self._steps: list[Callable[[Values], None]] = []
        for stage in sorted(set(stages.values())):
            own, others = ([node for node in stages if (stages[node] == stage) is wanted] for wanted in (True, False))
            needed = {*_sources(others), *map(_viewed, traced.results)}
            if stage % 2:
                self._steps.append(_Stage(traced, own, needed))
            else:
                self._steps += [_in_torch(node) for node in own]

    @torch.no_grad()
    def __call__(self, arguments: list[Tensor]) -> Any:
        values = self._held | dict(zip(self._traced.arguments, arguments, strict=True))
        for step in self._steps:
            step(values)
        return self._rebuild(iter(self._results(values)))


class _Stage:
    def __init__(self, whole: Trace, own: list[Node], needed: set[Node]) -> None:
        self._batch, self._outputs = whole.clusters, [node for node in own if node in needed]
        self._inputs = [node for node in _sources(own) if node not in own]
        shapes = {node: node.example.shape[:-1] for node in self._inputs}  # A batch that is last need not move.
        self._batch_axes = [(node, s.index(self._batch) if self._batch in s else None) for node, s in shapes.items()]
        views = [node for node in whole.nodes if node.name in VIEWS and _viewed(node) in (*own, *self._inputs)]
        nodes = [node for node in whole.nodes if node in own or (node in views and _is_used_by(node, own))]
        traced = Trace(self._batch, self._inputs, nodes, self._outputs, tuple(node.example for node in self._outputs))
        lowered = lower_map(traced, cpu.UNROLLED_ROWS)
        lanes = cpu.lanes_for(self._batch, 2 * cpu.LANES)  # Two vectors share each weight that is loaded.
        self._kernel = Kernel(traced, lowered, cpu.CpuLauncher(lowered.program, lanes, lowered.first_output), CPU)
        self._allocators = self._kernel.allocators(self._batch)
        self(values := {node: node.example for node in self._inputs})
        # Rounding can tip an argmax or the sign of an activation, which changes the whole sample.
        require_agreement(traced, tuple(values[node] for node in self._outputs), may_differ=0.05)

    def __call__(self, values: Values) -> None:
        inputs = [values[node] if axis is None else values[node].movedim(axis, -1) for node, axis in self._batch_axes]
        results = self._kernel.launch(inputs, [new() for new in self._allocators], self._batch, 1, 1)
        values.update(zip(self._outputs, results, strict=True))


def _in_torch(node: Node) -> Callable[[Values], None]:
    operation, arguments = partial(node.operation, **node.kwargs), _getter(node.args)
    return lambda values: values.__setitem__(node, operation(*arguments(values)))


def _getter(arg: Any) -> Callable[[Values], Any]:
    """Return a function that gives this argument's value. The arguments are walked once, and not in each call."""
    if isinstance(arg, Node) and arg.name in VIEWS:
        source, rest = _getter(arg.args[0]), arg.args[1:]
        return lambda values: arg.operation(source(values), *rest)
    if isinstance(arg, Node):
        return operator.itemgetter(arg)
    if not isinstance(arg, list | tuple):
        return lambda values: arg
    getters = list(map(_getter, arg))
    return lambda values: [get(values) for get in getters]


def _viewed(node: Node) -> Node:
    return _viewed(node.args[0]) if node.name in VIEWS else node


def _sources(nodes: Iterable[Node]) -> list[Node]:
    """Return the tensors that these operations read, directly or through views."""
    return list(dict.fromkeys(_viewed(source) for node in nodes for source in node.inputs))


def _is_used_by(view: Node, nodes: list[Node]) -> bool:
    return any(user in nodes or (user.name in VIEWS and _is_used_by(user, nodes)) for user in view.users)
