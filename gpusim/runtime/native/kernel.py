"""A traced and built function, called on trees of whole tensors."""

import array
import ctypes
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from gpusim.runtime.native import library
from gpusim.runtime.native.lowering import Unsupported
from gpusim.runtime.native.pool import Pool
from gpusim.runtime.native.source import write_source
from gpusim.runtime.trees import leaves_of, map_tensors, rebuilder, tensors_in

# Clusters in a tile. A scan keeps a tile's state at hand for many steps. A single step streams through memory.
SCAN_LANES, MAP_LANES = 16, 256
STREAMED_CLUSTERS = 2**15  # from here on, a step's results outgrow the cache
THREAD_WORK = 8192  # cluster-steps that are worth waking another thread for
ROWS_PER_STEP = 32  # a result with this many rows, such as one for each GPU, costs as much as another step


class Kernel:
    """`function(*arguments)` for any number of clusters that fills a tile.

    Each tensor is one shared number, or [*rows, clusters]. With `is_scan` the function is the body of a scan:
    the arguments are its carry, constants and inputs, and each input has the steps in front.
    """

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any], lanes: int, is_scan: bool) -> None:
        carried, by_step = (len(tensors_in(arguments[0])), len(tensors_in(arguments[2]))) if is_scan else (0, 0)
        if is_scan:
            arguments = (*arguments[:2], map_tensors(lambda steps: steps[0], arguments[2]))
        rebuild_arguments, result = rebuilder(arguments), []

        def flat(*tensors: Tensor) -> list[Tensor]:
            result.append(function(*rebuild_arguments(iter(tensors))))
            return tensors_in(result[0])

        with torch.inference_mode(False), torch.no_grad():
            tile = [(each[..., :lanes] if each.dim() else each).clone() for each in tensors_in(arguments)]
            try:
                graph = make_fx(flat)(*tile)
            except RuntimeError as error:  # such as a branch on a tensor's value
                raise Unsupported(str(error)) from error
        graph.graph.eliminate_dead_code()
        streamed = range(0)
        if not is_scan and _count_clusters(tensors_in(arguments)) >= STREAMED_CLUSTERS:
            streamed = range(len(tensors_in(result[0][0])), len(tensors_in(result[0])))
        self._source = write_source(graph, lanes, carried, by_step, streamed)
        self._run, self._rebuild = library.load(self._source.text), rebuilder(result[0])
        self._lanes = lanes
        self._step_work = 1 + max(math.prod(rows or ()) for rows, _ in self._source.outputs) // ROWS_PER_STEP
        self._tables = [table.data_ptr() for table in self._source.tables]
        self._stepped_outputs = len(self._source.outputs) - carried if is_scan else 0

    def output_shapes(self, clusters: int, steps: int) -> list[tuple[tuple[int, ...], torch.dtype]]:
        shapes = []
        for position, (rows, dtype) in enumerate(self._source.outputs):
            shape = () if rows is None else (*rows, clusters)
            shapes.append(((steps, *shape) if position < self._stepped_outputs else shape, dtype))
        return shapes

    @property
    def address(self) -> int:
        """Of `int kernel(pointers, clusters, steps, threads)`."""
        return int(ctypes.cast(self._run, ctypes.c_void_p).value or 0)  # type: ignore[arg-type]

    def pointers(self, tensors: list[Tensor], outputs: list[Tensor]) -> "array.array[int]":
        return array.array("Q", [*map(Tensor.data_ptr, tensors), *self._tables, *map(Tensor.data_ptr, outputs)])

    def __call__(self, tensors: list[Tensor], outputs: list[Tensor], clusters: int, steps: int) -> Any:
        """Fill `outputs`, and return them as the function's result."""
        tensors = [each.contiguous() for each in tensors]
        pointers = self.pointers(tensors, outputs)
        work = clusters * steps * self._step_work
        threads = min(torch.get_num_threads(), clusters // self._lanes, 1 + work // THREAD_WORK)
        if self._run(pointers.buffer_info()[0], clusters, steps, threads):
            raise MemoryError
        results = [outputs[at] if view is None else view(outputs[at], clusters) for at, view in self._source.results]
        return self._rebuild(iter(results))


def native_map(function: Callable[..., Any]) -> Callable[..., Any]:
    """Each argument's tensors are shared numbers or [*rows, clusters].

    The function returns a tuple. In a large batch only its first item, the next state, is kept in the cache.
    """
    kernels: dict[object, tuple[Kernel, list[Pool], int]] = {}

    def call(*arguments: Any) -> Any:
        leaves = leaves_of(arguments)
        layout = tuple([leaf if leaf is None else (leaf.dtype, leaf.shape) for leaf in leaves])
        tensors = [leaf for leaf in leaves if leaf is not None]
        if (found := kernels.get(layout)) is None:
            clusters = _count_clusters(tensors)
            kernel = Kernel(function, arguments, min(MAP_LANES, clusters), is_scan=False)
            found = kernels[layout] = kernel, [Pool(*each) for each in kernel.output_shapes(clusters, 1)], clusters
        kernel, pools, clusters = found
        return kernel(tensors, [pool.take() for pool in pools], clusters, 1)

    return call


def native_scan(body: Callable[..., Any]) -> Callable[..., Any]:
    """With the arguments of `scan`. One kernel serves every batch that fills a tile, and any number of steps."""
    kernels: dict[object, Kernel] = {}

    def call(carry: Any, constants: Any, inputs: Any) -> tuple[Any, Any]:
        arguments = (carry, constants, inputs)
        clusters, steps = _count_clusters(tensors_in(arguments)), len(tensors_in(inputs)[0])
        layout = [leaf if leaf is None else (leaf.dtype, leaf.shape[:-1]) for leaf in leaves_of((carry, constants))]
        layout += [leaf if leaf is None else (leaf.dtype, leaf.shape[1:-1]) for leaf in leaves_of(inputs)]
        if (key := (min(SCAN_LANES, clusters), *layout)) not in kernels:
            kernels[key] = Kernel(body, arguments, min(SCAN_LANES, clusters), is_scan=True)
        outputs = [torch.empty(shape, dtype=dtype) for shape, dtype in kernels[key].output_shapes(clusters, steps)]
        return kernels[key](tensors_in(arguments), outputs, clusters, steps)

    return call


def _count_clusters(tensors: list[Tensor]) -> int:
    """A kernel checks nothing, and would read past the end of a shorter tensor."""
    sizes = {each.shape[-1] for each in tensors if each.dim()}
    if len(sizes) != 1 or not all(each.is_cpu for each in tensors):
        raise Unsupported("the arguments do not all end in one axis of clusters")
    return sizes.pop()
