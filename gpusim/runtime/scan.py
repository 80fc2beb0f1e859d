"""A step function run over time, like `jax.lax.scan`."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from gpusim.runtime import Runtime
from gpusim.runtime.compiling import compiled, graphed
from gpusim.runtime.native.kernel import native_scan
from gpusim.runtime.trees import map_tensors, tensors_in

Carry = TypeVar("Carry")
Body = Callable[[Carry, Any, Any], tuple[Carry, Any]]  # carry, constants, one step's inputs -> carry, its outputs
Run = Callable[[Any, Any, Any], tuple[Any, Any]]  # the same, with inputs and outputs for many steps
GRAPH_STEPS = 32  # in one CUDA graph
SHORT_S = 5.0  # a first run shorter than this ends before torch.compile has traced it


def scan(body: Body[Carry], carry: Carry, constants: Any, inputs: Any) -> tuple[Carry, Any]:
    """Eagerly. Every argument is a tree of tensors. Inputs and outputs have the steps as their first axis.

    A body that needs no inputs can be given a `range`.
    """
    leaves, structure = tree_flatten(inputs)
    columns = [itertools.repeat(None) if leaf is None else leaf for leaf in leaves]
    outputs = []
    for step in zip(*columns, strict=False):
        carry, output = body(carry, constants, tree_unflatten(step, structure))
        outputs.append(output)
    return carry, map_tensors(lambda *steps: torch.stack(steps), *outputs)


class Scan:
    """`scan` of one body, compiled once that pays.

    A body `is_pure` if each cluster's results depend on that cluster's arguments alone. Its compiled code then serves
    every batch: as one native loop on the CPU, and replayed as a graph on CUDA. Any other body goes through
    torch.compile, `unroll` steps to a call.
    """

    def __init__(self, runtime: Runtime, body: Body[Any], *, is_pure: bool, unroll: int = 1) -> None:
        self.runtime, self.body, self.is_pure, self.unroll = runtime, body, is_pure, unroll
        self._compiled: Run | None = None
        self._expected_s = 0.0

    def expect(self, steps: int, eager_s: float) -> None:
        """Announce a run of `steps`, each of about `eager_s` if run eagerly."""
        is_first, self._expected_s = self._expected_s == 0, self._expected_s + steps * eager_s
        native = self.is_pure and self.runtime.has_native_kernels
        is_short = is_first and self._expected_s < SHORT_S and not native
        if self._compiled is None and not is_short and self.runtime.compile_pays(self._expected_s, native):
            attempts: list[Callable[[], Run]] = [self._through_torch]
            if native:
                attempts.insert(0, partial(native_scan, self.body))
            self._compiled = self.runtime.first_that_works(attempts, partial(scan, self.body), must=False)

    def __call__(self, carry: Carry, constants: Any, inputs: Any, batch: tuple[int, ...]) -> tuple[Carry, Any]:
        """Every tensor ends in axes that broadcast against the `batch` of clusters."""
        if self._compiled is None:
            return scan(self.body, carry, constants, inputs)
        if not self.is_pure:
            return self._compiled(carry, constants, inputs)
        flat = map_tensors(partial(_flatten, batch, 0), (carry, constants))
        result = self._compiled(*flat, map_tensors(partial(_flatten, batch, 1), inputs))
        return map_tensors(lambda each: each.unflatten(-1, batch), result)

    def _through_torch(self) -> Run:
        eager: Run = partial(scan, self.body)
        if not self.is_pure:
            # The first chunk is eager, so that a body with memory of its own sets it up before it is traced.
            calls = itertools.chain([eager], itertools.repeat(compiled(eager)))
            return _in_chunks(lambda *arguments: next(calls)(*_contiguous(arguments)), self.unroll, eager)

        step = compiled(self.body)

        def any_batch(*arguments: Any) -> tuple[Any, Any]:
            arguments = _contiguous(arguments)
            for tensor in tensors_in(arguments):
                torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 1)
            return step(*arguments)

        run = partial(scan, any_batch)
        device = self.runtime.device
        return _in_chunks(graphed(run, device), GRAPH_STEPS, run) if device.type == "cuda" else run


def _in_chunks(whole: Run, length: int, rest: Run) -> Run:
    """`whole` takes exactly `length` steps at a time, and `rest` takes what is left over."""

    def run(carry: Any, constants: Any, inputs: Any) -> tuple[Any, Any]:
        steps, outputs = len(tensors_in(inputs)[0]), []
        for first in range(0, steps, length):
            chunk = map_tensors(lambda each: each[first : first + length], inputs)  # noqa: B023
            carry, output = (whole if first + length <= steps else rest)(carry, constants, chunk)
            outputs.append(output)
        return carry, map_tensors(lambda *parts: torch.cat(parts), *outputs)

    return run


def _flatten(batch: tuple[int, ...], leading: int, tensor: Tensor) -> Tensor:
    """-> [*rows, clusters]. The first `leading` axes are rows, whatever their number."""
    rows = tensor.shape[: max(leading, tensor.dim() - len(batch))]
    padded = tensor.view(*rows, *[1] * (len(rows) + len(batch) - tensor.dim()), *tensor.shape[len(rows) :])
    return padded.expand(*rows, *batch).reshape(*rows, math.prod(batch))


def _contiguous(tree: Any) -> Any:
    """Other strides would be compiled anew."""
    return map_tensors(Tensor.contiguous, tree)
