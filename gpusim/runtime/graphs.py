"""This module captures CUDA graphs, which repeat a function's launches with no Python between them."""

import gc
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.trees import layout_of, map_tensors

WARM_UP_CALLS = 3  # These build kernels and set libraries up, which a capture cannot do.
_is_nested = ContextVar("is_nested", default=False)


class Graph:
    """A graph runs `function` eagerly a few times, then captures it, and from then on replays it.

    A replay repeats the work on the device alone. It reads and writes the very tensors that the captured call did, so
    each replay overwrites the last one's result. It draws new numbers from the `generators`.
    """

    def __init__(
        self, function: Callable[[], Any], device: torch.device, generators: Sequence[torch.Generator] = ()
    ) -> None:
        self._function, self._device, self._generators = function, device, generators
        self._calls, self._result = 0, None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> Any:
        if self._graph is None:
            self._calls, token = self._calls + 1, _is_nested.set(True)
            try:
                if self._calls <= WARM_UP_CALLS:
                    return self._function()
                self._result, self._graph = capture(self._function, self._device, self._generators)
            finally:
                _is_nested.reset(token)
        self._graph.replay()
        return self._result


def capture(function: Callable[[], Any], device: torch.device, generators: Sequence[torch.Generator]) -> Any:
    """Return the function's result, which holds no values until the first replay, and the graph."""
    gc.collect()  # Destroying an old graph during the capture would spoil it.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    for generator in generators:
        graph.register_generator_state(generator)
    try:  # After a failure, torch neither leaves the stream nor releases the generators.
        with torch.cuda.device(device), torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
            return function(), graph
    except RuntimeError:
        for generator in (*generators, torch.cuda.default_generators[device.index]):
            generator.graphsafe_set_state(generator.clone_state())
        raise


def graphed(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Return `function` as a graph that copies its arguments in and its results out. Both are trees of tensors.

    Inside another graph it is a plain call, since that graph captures its launches.
    """
    graphs: dict[tuple[object, ...], tuple[Any, Graph]] = {}

    def call(*arguments: Any) -> Any:
        if _is_nested.get():
            return function(*arguments)
        # A graph's tensors have fixed shapes and types, and belong to the mode that they were made in.
        if (kind := (torch.is_inference_mode_enabled(), *layout_of(arguments))) not in graphs:
            fixed = map_tensors(Tensor.clone, arguments)
            graphs[kind] = fixed, Graph(lambda: function(*fixed), device)
        copy_tensors(graphs[kind][0], arguments)
        return map_tensors(Tensor.clone, graphs[kind][1]())

    return call


def copy_tensors(targets: Any, sources: Any) -> None:
    """Copy one tree into another. Tensors of one type and layout share a launch."""
    groups: dict[object, list[tuple[Tensor, Tensor]]] = {}

    def group(target: Tensor, source: Tensor) -> Tensor:
        if target is not source:
            groups.setdefault((target.dtype, target.stride() == source.stride()), []).append((target, source))
        return target

    map_tensors(group, targets, sources)
    for pairs in groups.values():
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
