"""A traced and built function, called on trees of whole tensors."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from gpusim.runtime.kernels.ir import Unsupported
from gpusim.runtime.kernels.lowering import Lowered, lower_map, lower_scan
from gpusim.runtime.kernels.pool import Pool
from gpusim.runtime.kernels.tracing import Trace, repeated, trace, without_unread
from gpusim.runtime.trees import flatten, map_tensors, rebuilder, tensors_in

CPU = torch.device("cpu")
FEWEST_CUDA_CLUSTERS = 128  # A thread of a GPU is slower than a core, so a smaller scan runs on the CPU.
Reads = Callable[[Any], Any]  # It picks some tensors from a scan's carry.


class Launcher(Protocol):
    lanes: int  # A batch must have at least this many clusters.

    def padding(self, place: int) -> int | None:
        """Return the unused columns after each row of this output, or None if it needs no pool of memory."""

    def __call__(self, tensors: list[Tensor], clusters: int, steps: int, period: int) -> None: ...


def backend(device: torch.device) -> Any:
    """Each back end is imported only when it is needed."""
    return importlib.import_module(f"{__package__}.{device.type}")


class Kernel:
    """A built function. Each of its tensors is shared by all clusters, or is [*rows, clusters]."""

    def __init__(self, traced: Trace, lowered: Lowered, launcher: Launcher, device: torch.device) -> None:
        self.lowered, self.launcher, self.device = lowered, launcher, device
        self.captured = [each.to(device).contiguous() for each in lowered.captured]
        self._rebuild = rebuilder(traced.result)

    def allocators(self, clusters: int) -> list[Callable[[], Tensor]]:
        """Return a source of memory for each output of a single step."""
        allocators: list[Callable[[], Tensor]] = []
        for place, output in enumerate(self.lowered.outputs, self.lowered.first_output):
            shape, padding = output.shape(clusters, 1), self.launcher.padding(place)
            new = partial(torch.empty, shape, dtype=output.dtype, device=self.device)
            allocators.append(new if padding is None else Pool(shape, output.dtype, padding).take)
        return allocators

    def launch(self, arguments: list[Tensor], outputs: list[Tensor], clusters: int, steps: int, period: int) -> Any:
        """Fill `outputs`, and return the function's result."""
        tensors = [*map(Tensor.contiguous, arguments), *self.captured, *outputs]
        self.launcher(tensors, clusters, steps, period)
        results = [tensors[at] if view is None else view(tensors[at], clusters) for at, view in self.lowered.results]
        return self._rebuild(iter(results))


class MapKernel(Kernel):
    """`function(*arguments)`, for arguments of this layout. The function returns a tuple, led by its next state."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._clusters = clusters = count_clusters(tensors := tensors_in(arguments))
        traced, target = trace(function, arguments), backend(device := tensors[0].device)
        lowered = lower_map(traced, target.UNROLLED_ROWS)
        state = lowered.results[: len(tensors_in(traced.result[0]))]
        first_result = max([lowered.first_output, *(place + 1 for place, _ in state)])
        super().__init__(traced, lowered, target.map_launcher(lowered.program, device, clusters, first_result), device)
        examples = [node.example for node in traced.arguments]
        outputs = [new() for new in self.allocators(traced.clusters)]
        require_agreement(self.launch(examples, outputs, traced.clusters, 1, 1), traced.result)
        self._allocators = self.allocators(clusters)

    def __call__(self, arguments: list[Tensor]) -> Any:
        return self.launch(arguments, [new() for new in self._allocators], self._clusters, 1, 1)


class ScanKernel(Kernel):
    """`scan` of a body, for any number of clusters and steps. It runs on `device`, wherever its arguments lie.

    Each input is [steps, *rows, period], and cluster c takes its column c % period.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        arguments: tuple[Any, Any, Any],
        device: torch.device,
        launcher: Any = None,
        reads: Reads | None = None,
    ) -> None:
        """`launcher` builds one from a program, in place of the back end's choice. `Scan` describes `reads`."""
        carry, constants, inputs = arguments
        traced = trace(body, (carry, constants, map_tensors(lambda steps: steps[0], inputs)))
        target, by_step, carried = backend(device), len(tensors_in(inputs)), tensors_in(carry)
        if reads is not None:
            read = set(map(id, tensors_in(reads(carry))))
            traced = without_unread(traced, len(carried), {at for at, each in enumerate(carried) if id(each) in read})
        lowered = lower_scan(traced, target.UNROLLED_ROWS, len(carried), by_step)
        built = launcher(lowered.program) if launcher else target.scan_launcher(lowered.program, device)
        super().__init__(traced, lowered, built, device)
        examples, expected = ([node.example for node in nodes] for nodes in (traced.arguments, traced.results))
        require_agreement(self(examples[:-by_step], [each[None] for each in examples[-by_step:]]), expected)

    def __call__(self, fixed: list[Tensor], inputs: list[Tensor]) -> Any:
        """`fixed` are the tensors of the carry and of the constants."""
        clusters, steps, period = count_clusters(fixed), len(inputs[0]), count_clusters(inputs)
        if any(len(each) != steps or each.device != fixed[0].device for each in inputs):
            raise Unsupported("the inputs differ in their steps or their device")
        if (home := fixed[0].device) != self.device:
            result = self(*([each.to(self.device) for each in group] for group in (fixed, inputs)))
            return map_tensors(lambda each: each.to(home), result)
        if clusters < (lanes := self.launcher.lanes):
            result = self([repeated(each, lanes) for each in fixed], inputs)
            return map_tensors(lambda each: each[..., :clusters], result)
        # A copy on another device would keep the weights that a network had when it was traced.
        self.captured = [each.to(home).contiguous() for each in self.lowered.captured]
        if lanes > 1:  # A tile may start at the last column, and wrap around.
            inputs = [repeated(each, period + lanes - 1) for each in inputs]
        outputs = [
            torch.empty(each.shape(clusters, steps), dtype=each.dtype, device=home) for each in self.lowered.outputs
        ]
        return self.launch(fixed + inputs, outputs, clusters, steps, period)


def require_agreement(result: Any, expected: Any, may_differ: float = 0.0) -> None:
    """Compare a kernel's result with the traced call's, since this compiler may never have met this machine."""
    for own, eager in zip(tensors_in(result), tensors_in(expected), strict=True):
        own, eager = (each.detach().cpu().double().flatten() for each in (own, eager))
        size = float(eager.nan_to_num(0, 0, 0).abs().mean()) if may_differ else 1.0  # Gradients are far below 1.
        if (~own.isclose(eager, rtol=1e-4, atol=1e-4 * size, equal_nan=True)).double().mean() > may_differ:
            raise RuntimeError("a kernel disagrees with eager mode")


def map_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return `function` as a kernel, which is built at the first call with each layout of arguments."""
    return for_each_layout(partial(MapKernel, function))


def for_each_layout(build: Callable[[tuple[Any, ...]], Callable[[list[Tensor]], Any]]) -> Callable[..., Any]:
    """Return a function of trees. It builds a kernel once for each layout of arguments, and passes it their tensors."""
    kernels: dict[object, Callable[[list[Tensor]], Any]] = {}

    def call(*arguments: Any) -> Any:
        tensors, layout = flatten(arguments)
        if (kernel := kernels.get(layout)) is None:
            kernel = kernels[layout] = build(arguments)
        return kernel(tensors)

    return call


def scan_kernel(body: Callable[..., Any], reads: Reads | None = None) -> Callable[..., Any]:
    """Return `scan` of this body as a kernel, which is built at the first call with each layout of rows."""
    kernels: dict[object, ScanKernel] = {}

    def call(carry: Any, constants: Any, inputs: Any) -> Any:
        (fixed, fixed_layout), (by_step, input_layout) = flatten((carry, constants)), flatten(inputs)
        device = fixed[0].device if count_clusters(fixed) >= FEWEST_CUDA_CLUSTERS else CPU
        rows = [(len(each), each[:-1]) if isinstance(each, torch.Size) else each for each in fixed_layout]
        rows += [each[1:-1] if isinstance(each, torch.Size) else each for each in input_layout]
        if (key := (device, *rows)) not in kernels:
            kernels[key] = ScanKernel(body, (carry, constants, inputs), device, reads=reads)
        return kernels[key](fixed, by_step)

    return call


def count_clusters(tensors: list[Tensor]) -> int:
    """Return the length of the axis of clusters. A kernel would read past the end of a shorter tensor."""
    sizes = {each.shape[-1] for each in tensors if each.dim()}
    if len(sizes) != 1 or len({each.device for each in tensors}) != 1:
        raise Unsupported("the arguments do not all end in one axis of clusters, on one device")
    return sizes.pop()
