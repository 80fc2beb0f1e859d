"""A traced and built function, called on trees of whole tensors."""

import importlib
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from gpusim.runtime.kernels.ir import Unsupported
from gpusim.runtime.kernels.lowering import Lowered, lower_map, lower_scan
from gpusim.runtime.kernels.pool import Pool
from gpusim.runtime.kernels.tracing import Trace, repeated, trace
from gpusim.runtime.trees import leaves_of, map_tensors, rebuilder, tensors_in

STREAMED_CLUSTERS = 2**15  # From here on, the results of a step outgrow the CPU's cache.


class Launcher(Protocol):
    lanes: int  # A batch must have at least this many clusters.

    def __call__(self, tensors: list[Tensor], clusters: int, steps: int, period: int) -> None: ...


def backend(device: torch.device) -> Any:
    """Each back end is imported only when it is needed."""
    return importlib.import_module(f"{__package__}.{device.type}")


class Kernel:
    """A built function. Each of its tensors is one shared number, or [*rows, clusters]."""

    def __init__(self, traced: Trace, lowered: Lowered, launcher: Launcher) -> None:
        self.lowered, self.launcher, self.device = lowered, launcher, traced.arguments[0].example.device
        self.captured = [each.to(self.device).contiguous() for each in lowered.captured]
        self._rebuild = rebuilder(traced.result)

    def empty_outputs(self, clusters: int, steps: int = 1) -> list[Tensor]:
        outputs, device = self.lowered.outputs, self.device
        return [torch.empty(each.shape(clusters, steps), dtype=each.dtype, device=device) for each in outputs]

    def launch(self, arguments: list[Tensor], outputs: list[Tensor], clusters: int, steps: int, period: int) -> Any:
        """Fill `outputs`, and return the function's result."""
        tensors = [*map(Tensor.contiguous, arguments), *self.captured, *outputs]
        self.launcher(tensors, clusters, steps, period)
        results = [tensors[at] if view is None else view(tensors[at], clusters) for at, view in self.lowered.results]
        return self._rebuild(iter(results))


class MapKernel(Kernel):
    """`function(*arguments)`, for arguments of this layout.

    The function returns a tuple. In a large batch only its first item, the next state, is kept in the CPU's cache.
    """

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._clusters = clusters = count_clusters(tensors := tensors_in(arguments))
        traced, target = trace(function, arguments), backend(device := tensors[0].device)
        lowered, self._paddings = lower_map(traced, target.UNROLLED_ROWS), list[int]()
        if device.type != "cpu":
            launcher = target.CudaLauncher(lowered.program, device)
        elif clusters < STREAMED_CLUSTERS or clusters % target.STREAMED_LANES:
            launcher = target.CpuLauncher(lowered.program, min(target.LANES, 1 << clusters.bit_length() - 1))
            self._paddings = [0] * len(lowered.outputs)
        else:
            first_output, state = lowered.program.tensors - len(lowered.outputs), tensors_in(traced.result[0])
            first_streamed = max([first_output, *(place + 1 for place, _ in lowered.results[: len(state)])])
            launcher = target.CpuLauncher(lowered.program, target.STREAMED_LANES, first_streamed, streams=True)
            places = range(first_output, lowered.program.tensors)
            self._paddings = [target.PADDING * (place >= first_streamed) for place in places]
        super().__init__(traced, lowered, launcher)
        examples = [node.example for node in traced.arguments]
        require_agreement(traced, self._run(examples, traced.clusters, self._new_pools(traced.clusters)))
        self._pools = self._new_pools(clusters)

    def __call__(self, arguments: list[Tensor]) -> Any:
        return self._run(arguments, self._clusters, self._pools)

    def _run(self, arguments: list[Tensor], clusters: int, pools: list[Pool]) -> Any:
        return self.launch(arguments, [pool.take() for pool in pools] or self.empty_outputs(clusters), clusters, 1, 1)

    def _new_pools(self, clusters: int) -> list[Pool]:
        """CUDA has none, since torch's allocator already keeps its memory."""
        pairs = zip(self.lowered.outputs, self._paddings, strict=False)
        return [Pool(output.shape(clusters, 1), output.dtype, padding) for output, padding in pairs]


class ScanKernel(Kernel):
    """`scan` of a body, for any number of clusters and steps.

    Each input is [steps, *rows, period], and cluster c takes its column c % period.
    """

    def __init__(self, body: Callable[..., Any], carry: Any, constants: Any, inputs: Any, lanes: int = 0) -> None:
        """On the CPU, `lanes` sets the clusters of a tile."""
        traced = trace(body, (carry, constants, map_tensors(lambda steps: steps[0], inputs)))
        target, by_step = backend(device := traced.arguments[0].example.device), len(tensors_in(inputs))
        lowered = lower_scan(traced, target.UNROLLED_ROWS, len(tensors_in(carry)), by_step)
        if device.type == "cpu":
            super().__init__(traced, lowered, target.CpuLauncher(lowered.program, lanes or target.LANES))
        else:
            super().__init__(traced, lowered, target.CudaLauncher(lowered.program, device))
        examples = [node.example for node in traced.arguments]
        require_agreement(traced, self(examples[:-by_step], [each[None] for each in examples[-by_step:]]))

    def __call__(self, fixed: list[Tensor], inputs: list[Tensor]) -> Any:
        """`fixed` are the tensors of the carry and of the constants."""
        clusters, steps, period, lanes = (
            count_clusters(fixed),
            len(inputs[0]),
            count_clusters(inputs),
            self.launcher.lanes,
        )
        if any(len(each) != steps for each in inputs):
            raise Unsupported("the inputs differ in their steps")
        if clusters < lanes:
            result = self([repeated(each, lanes) for each in fixed], inputs)
            return map_tensors(lambda each: each[..., :clusters], result)
        if lanes > 1:  # A tile may start at the last column, and wrap around.
            inputs = [repeated(each, period + lanes - 1) for each in inputs]
        return self.launch(fixed + inputs, self.empty_outputs(clusters, steps), clusters, steps, period)


def require_agreement(traced: Trace, result: Any, may_differ: float = 0.0) -> None:
    """Compare a kernel's result with the traced call's, since this compiler may never have met this machine."""
    for own, eager in zip(tensors_in(result), tensors_in(traced.result), strict=True):
        own, eager = (each.detach().cpu().double().flatten() for each in (own, eager))
        size = float(eager.nan_to_num(0, 0, 0).abs().mean()) if may_differ else 1.0  # Gradients are far below 1.
        if (~own.isclose(eager, rtol=1e-4, atol=1e-4 * size, equal_nan=True)).double().mean() > may_differ:
            raise RuntimeError("a kernel disagrees with eager mode")


def map_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a kernel, which is built at the first call with each layout of arguments."""
    kernels: dict[object, MapKernel] = {}

    def call(*arguments: Any) -> Any:
        leaves = leaves_of(arguments)
        layout = tuple([leaf if leaf is None else (leaf.dtype, leaf.shape) for leaf in leaves])
        if (kernel := kernels.get(layout)) is None:
            kernel = kernels[layout] = MapKernel(function, arguments)
        return kernel([leaf for leaf in leaves if leaf is not None])

    return call


def scan_kernel(body: Callable[..., Any]) -> Callable[..., Any]:
    """Return `scan` of this body as a kernel, which is built at the first call with each layout of rows."""
    kernels: dict[object, ScanKernel] = {}

    def call(carry: Any, constants: Any, inputs: Any) -> Any:
        layout = [leaf if leaf is None else (leaf.dtype, leaf.shape[:-1]) for leaf in leaves_of((carry, constants))]
        layout += [leaf if leaf is None else (leaf.dtype, leaf.shape[1:-1]) for leaf in leaves_of(inputs)]
        if (key := tuple(layout)) not in kernels:
            kernels[key] = ScanKernel(body, carry, constants, inputs)
        return kernels[key](tensors_in((carry, constants)), tensors_in(inputs))

    return call


def count_clusters(tensors: list[Tensor]) -> int:
    """A kernel checks nothing, and would read past the end of a shorter tensor."""
    sizes = {each.shape[-1] for each in tensors if each.dim()}
    if len(sizes) != 1 or len({each.device for each in tensors}) != 1:
        raise Unsupported("the arguments do not all end in one axis of clusters, on one device")
    return sizes.pop()
