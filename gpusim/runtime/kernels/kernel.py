"""A traced and built function, called on trees of whole tensors."""

from collections.abc import Callable, Sequence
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


class Kernel:
    """`function(*arguments)` for a batch of any size. Each tensor is one shared number, or [*rows, clusters].

    With `is_scan`, the function is the body of a scan, and the arguments are its carry, its constants and its inputs.
    Each input is then [steps, *rows, period], and cluster c takes column c % period.
    """

    def __init__(
        self, function: Callable[..., Any], arguments: Sequence[Any], is_scan: bool, lanes: int | None = None
    ) -> None:
        """`lanes` is the most clusters that a tile on the CPU may have."""
        tensors, self._by_step = tensors_in(tuple(arguments)), len(tensors_in(arguments[2])) if is_scan else 0
        self.device, clusters = tensors[0].device, count_clusters(tensors[: len(tensors) - self._by_step])
        if is_scan:
            arguments = (*arguments[:2], map_tensors(lambda steps: steps[0], arguments[2]))
        traced, carried = trace(function, arguments), len(tensors_in(arguments[0]))

        def lower(unrolled: int) -> Lowered:
            return lower_scan(traced, unrolled, carried, self._by_step) if is_scan else lower_map(traced, unrolled)

        self.lowered, self.launcher = _build(
            lower, self.device, lanes, streamed_after=None if is_scan else (traced, clusters)
        )
        self._captured = [each.to(self.device).contiguous() for each in self.lowered.captured]
        self._rebuild = rebuilder(traced.result)
        self._check(traced)

    def tensors(self, arguments: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Return the tensors of a launch."""
        return [*map(Tensor.contiguous, arguments), *self._captured, *outputs]

    def __call__(
        self, arguments: list[Tensor], clusters: int, steps: int = 1, outputs: list[Tensor] | None = None
    ) -> Any:
        """Return the function's result. `outputs` are filled in place of new tensors."""
        period = arguments[-1].shape[-1] if self._by_step else 1
        if self._by_step and (lanes := self.launcher.lanes) > 1:  # A tile may start at the last column, and wrap.
            inputs = [repeated(each, period + lanes - 1) for each in arguments[-self._by_step :]]
            arguments = arguments[: -self._by_step] + inputs
        if outputs is None:
            outputs = [
                torch.empty(each.shape(clusters, steps), dtype=each.dtype, device=self.device)
                for each in self.lowered.outputs
            ]
        tensors = self.tensors(arguments, outputs)
        self.launcher(tensors, clusters, steps, period)
        results = [tensors[at] if view is None else view(tensors[at], clusters) for at, view in self.lowered.results]
        return self._rebuild(iter(results))

    def _check(self, traced: Trace) -> None:
        """Compare one step with the traced call, since this compiler may never have met this machine."""
        arguments = [node.example for node in traced.arguments]
        fixed = len(arguments) - self._by_step
        result = self(arguments[:fixed] + [each[None] for each in arguments[fixed:]], traced.clusters)
        for own, eager in zip(tensors_in(result), tensors_in(traced.result), strict=True):
            own, eager = own.cpu().double().flatten(), eager.cpu().double().flatten()
            if not torch.allclose(own, eager, rtol=1e-4, atol=1e-4, equal_nan=True):
                raise RuntimeError("a kernel disagrees with eager mode")


def _build(
    lower: Callable[[int], Lowered], device: torch.device, lanes: int | None, streamed_after: tuple[Trace, int] | None
) -> tuple[Lowered, Launcher]:
    """Each back end is imported only when it is needed."""
    if device.type == "cuda":
        from gpusim.runtime.kernels import cuda

        lowered = lower(cuda.UNROLLED_ROWS)
        return lowered, cuda.CudaLauncher(lowered.program, device)
    from gpusim.runtime.kernels import cpu

    lowered, first_streamed = lower(cpu.UNROLLED_ROWS), None
    if streamed_after and streamed_after[1] >= STREAMED_CLUSTERS and streamed_after[1] % cpu.LANES == 0:
        kept = len(tensors_in(streamed_after[0].result[0]))
        first_streamed = 1 + max((place for place, _ in lowered.results[:kept]), default=0)
    return lowered, cpu.CpuLauncher(lowered.program, min(lanes or cpu.LANES, cpu.LANES), first_streamed)


def map_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a kernel, which is built at the first call with each layout of arguments.

    The function returns a tuple. In a large batch only its first item, the next state, is kept in the CPU's cache.
    """
    kernels: dict[object, tuple[Kernel, list[Pool], int]] = {}

    def call(*arguments: Any) -> Any:
        leaves = leaves_of(arguments)
        layout = tuple([leaf if leaf is None else (leaf.dtype, leaf.shape) for leaf in leaves])
        tensors = [leaf for leaf in leaves if leaf is not None]
        if (found := kernels.get(layout)) is None:
            clusters = count_clusters(tensors)
            kernel = Kernel(function, arguments, is_scan=False, lanes=1 << clusters.bit_length() - 1)
            outputs = kernel.lowered.outputs if kernel.device.type == "cpu" else []
            found = kernels[layout] = kernel, [Pool(each.shape(clusters, 1), each.dtype) for each in outputs], clusters
        kernel, pools, clusters = found
        return kernel(tensors, clusters, 1, [pool.take() for pool in pools] or None)

    return call


def scan_kernel(body: Callable[..., Any]) -> Callable[..., Any]:
    """Return `scan` of this body as a kernel. One kernel serves every size of batch, and any number of steps."""
    kernels: dict[object, Kernel] = {}

    def call(carry: Any, constants: Any, inputs: Any) -> tuple[Any, Any]:
        fixed, by_step = tensors_in((carry, constants)), tensors_in(inputs)
        layout = [leaf if leaf is None else (leaf.dtype, leaf.shape[:-1]) for leaf in leaves_of((carry, constants))]
        layout += [leaf if leaf is None else (leaf.dtype, leaf.shape[1:-1]) for leaf in leaves_of(inputs)]
        if (key := tuple(layout)) not in kernels:
            kernels[key] = Kernel(body, (carry, constants, inputs), is_scan=True)
        kernel, clusters, steps = kernels[key], count_clusters(fixed), len(by_step[0])
        if len({(len(each), each.shape[-1]) for each in by_step}) != 1:
            raise Unsupported("the inputs differ in their steps or their columns")
        if clusters >= (lanes := kernel.launcher.lanes):
            return kernel(fixed + by_step, clusters, steps)
        result = kernel([repeated(each, lanes) for each in fixed] + by_step, lanes, steps)
        return map_tensors(lambda each: each[..., :clusters], result)

    return call


def count_clusters(tensors: list[Tensor]) -> int:
    """A kernel checks nothing, and would read past the end of a shorter tensor."""
    sizes = {each.shape[-1] for each in tensors if each.dim()}
    if len(sizes) != 1 or len({each.device for each in tensors}) != 1:
        raise Unsupported("the arguments do not all end in one axis of clusters, on one device")
    return sizes.pop()
