"""This module runs a network's forward and backward passes as CPU kernels, with a sample in the place of a cluster.

A learner's update is traced as it stands, with its loss, autograd's operations and the optimiser's step. Each run of
operations on single samples becomes a kernel, which keeps a tile's activations in the cache. `batch_sums` then makes
the gradients, `in_place` changes the weights, and torch runs whatever is left. As in a CUDA graph, each tensor has a
fixed place, so a call repeats the same few launches with almost no Python between them.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, groupby
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.kernels import batch_sums, cpu, in_place
from gpusim.runtime.kernels.ir import Unsupported
from gpusim.runtime.kernels.kernel import for_each_layout, require_agreement
from gpusim.runtime.kernels.llvm_source import PADDING
from gpusim.runtime.kernels.lowering import lower_map
from gpusim.runtime.kernels.tracing import Node, Trace, record
from gpusim.runtime.kernels.views import VIEWS
from gpusim.runtime.trees import rebuilder, tensors_in


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` with fused kernels. Its first tensor is [batch, ...]. It may change only tensors it holds."""

    def build(arguments: tuple[Any, ...]) -> _Plan:
        with torch.inference_mode(False):
            traced = record(function, arguments, len(tensors_in(arguments)[0]))
            with torch.no_grad():
                return _Plan(traced)

    return for_each_layout(build)


class _Plan:
    """A plan is a list of stages. The odd ones work on single samples, and the even ones on sums and weights."""

    def __init__(self, traced: Trace) -> None:
        self._traced, self._batch, self._rebuild = traced, traced.clusters, rebuilder(traced.result)
        held = {node: node.example for node in traced.nodes if node.name == "captured"}
        if any(self._batch in each.shape for each in held.values()):
            raise Unsupported("a weight has an axis as long as the batch")
        stages, changed = dict[Node, int](), 0  # The weights last changed in that stage.
        constants = set[Node]()  # Their traced values hold for every call.
        for node in traced.nodes:
            if node.name not in ("argument", "captured") and constants.issuperset(node.inputs):
                constants.add(node)
            if node.name not in ("argument", "captured", *VIEWS):
                before = stages if node.is_mutation else _sources([node])
                stage = max((stages.get(each, changed * (each in held)) for each in before), default=0)
                stages[node] = stage + (stage % 2 != (self._batch in node.example.shape))
                changed = stages[node] if node.is_mutation else changed
        self._places, self._steps = held, list[Callable[[], object]]()
        for stage in sorted(set(stages.values())):
            own, others = ([node for node in stages if (stages[node] == stage) is wanted] for wanted in (True, False))
            if stage % 2:
                needed = {*_sources(others), *map(_viewed, traced.results)}
                self._add_passes(own, [node for node in own if node in needed])
                continue
            rest = self._add_sums([node for node in own if node not in constants])
            for is_mutation, nodes in groupby(rest, lambda node: node.is_mutation):
                (self._add_mutations if is_mutation else self._add_torch)(list(nodes))
        self._arguments, self._results = self._placed(traced.arguments), self._placed(traced.results)

    @torch.no_grad()
    def __call__(self, arguments: list[Tensor]) -> Any:
        torch._foreach_copy_(self._arguments, arguments)
        for step in self._steps:
            step()
        return self._rebuild(map(Tensor.clone, self._results))

    def _placed(self, arg: Any) -> Any:
        return _replaced(self._place_of, arg)

    def _place_of(self, node: Node) -> Tensor:
        """Return the node's fixed tensor, which starts with its traced value."""
        if node.name in VIEWS:
            return node.operation(*self._placed(node.args))
        if node not in self._places:
            example, place = node.example, torch.empty_like(node.example)
            if self._batch in example.shape:  # In memory the batch comes last, and its rows are padded.
                axis = example.shape.index(self._batch)
                rows = example.new_empty(*example.movedim(axis, -1).shape[:-1], self._batch + PADDING)
                place = rows[..., : self._batch].movedim(-1, axis)
            self._places[node] = place.copy_(example)
        return self._places[node]

    def _add_passes(self, own: list[Node], outputs: list[Node]) -> None:
        inputs = [node for node in _sources(own) if node not in own]
        views = [node for node in self._traced.nodes if node.name in VIEWS and _viewed(node) in (*own, *inputs)]
        nodes = [node for node in self._traced.nodes if node in own or (node in views and _is_used_by(node, own))]
        program = lower_map(Trace(self._batch, inputs, nodes, outputs, None), cpu.UNROLLED_ROWS).program
        tensors, examples = self._placed(inputs + outputs), [node.example for node in outputs]
        if not all(self._batch in each.shape or each.is_contiguous() for each in tensors):
            raise Unsupported("a weight is not contiguous")
        lanes = cpu.lanes_for(self._batch, 2 * cpu.LANES)  # Two vectors share each weight that is loaded.
        self._steps.append(launch := cpu.Launch(cpu.CpuLauncher(program, lanes, 0), tensors, self._batch))
        launch()
        # Rounding can tip an argmax or the sign of an activation, which changes the whole sample.
        require_agreement(self._placed(outputs), examples, may_differ=0.05)
        torch._foreach_copy_(self._placed(outputs), examples)  # The next stage is checked on the traced values too.

    def _add_sums(self, own: list[Node]) -> list[Node]:
        """Add the sums over the batch that a kernel can make, and return the other nodes."""
        products = {node: each for node in own if (each := batch_sums.factors(node, self._placed, self._batch))}
        if products:
            launches, sums = batch_sums.launches_of(list(products.values()))
            for launch in launches:
                launch()
            # The sums are compared as a whole, since a single one can cancel to almost nothing.
            expected = torch.cat([node.example.flatten() for node in products])
            require_agreement(torch.cat(sums), expected, may_differ=0.001)
            self._places |= {node: each.view_as(node.example) for node, each in zip(products, sums, strict=True)}
            self._steps += launches
        return [node for node in own if node not in products]

    def _add_mutations(self, nodes: list[Node]) -> None:
        def launch(place_of: Callable[[Node], Tensor]) -> cpu.Launch:
            changes = (in_place.changes_of(node.name, _replaced(place_of, node.args), node.kwargs) for node in nodes)
            return in_place.launch_of(chain.from_iterable(changes))

        def in_torch(place_of: Callable[[Node], Tensor]) -> list[Callable[[], object]]:
            return [partial(node.operation, *_replaced(place_of, node.args), **node.kwargs) for node in nodes]

        try:
            self._steps.append(launch(self._place_of))
        except Unsupported:
            self._steps += in_torch(self._place_of)
            return
        # The trace ran no mutation, so the kernel and torch each change a copy of the tensors.
        own, eager = ({each: self._place_of(each).clone() for node in nodes for each in node.inputs} for _ in range(2))
        launch(own.__getitem__)()
        for step in in_torch(eager.__getitem__):
            step()
        require_agreement(list(own.values()), list(eager.values()))

    def _add_torch(self, nodes: list[Node]) -> None:
        places = self._placed(nodes)
        calls = [partial(node.operation, *self._placed(node.args), **node.kwargs) for node in nodes]
        self._steps.append(lambda: [place.copy_(call()) for place, call in zip(places, calls, strict=True)])


def _replaced(function: Callable[[Node], Tensor], arg: Any) -> Any:
    """Return an operation's argument with a tensor in place of each node."""
    if isinstance(arg, list | tuple):
        return [_replaced(function, each) for each in arg]
    return function(arg) if isinstance(arg, Node) else arg


def _viewed(node: Node) -> Node:
    return _viewed(node.args[0]) if node.name in VIEWS else node


def _sources(nodes: Iterable[Node]) -> list[Node]:
    """Return the tensors that these operations read, directly or through views."""
    return list(dict.fromkeys(_viewed(source) for node in nodes for source in node.inputs))


def _is_used_by(view: Node, nodes: list[Node]) -> bool:
    return any(user in nodes or (user.name in VIEWS and _is_used_by(user, nodes)) for user in view.users)
