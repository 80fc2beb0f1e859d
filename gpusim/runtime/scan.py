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
        self._expected_s, self._runs = 0.0, 0

    def expect(self, steps: int, eager_s: float) -> None:
        """Announce a run of `steps`, each of about `eager_s` if run eagerly."""
        self._expected_s, self._runs = self._expected_s + steps * eager_s, self._runs + 1
        if self._compiled is None and self._pays(native=self.is_pure and self.runtime.has_native_kernels):
            self._compiled = self._compile_pure() if self.is_pure else self._compile_any()

    def __call__(self, carry: Carry, constants: Any, inputs: Any, batch: tuple[int, ...]) -> tuple[Carry, Any]:
        """Every tensor ends in axes that broadcast against the `batch` of clusters."""
        if self._compiled is None:
            return scan(self.body, carry, constants, inputs)
        if not self.is_pure:
            return self._compiled(carry, constants, inputs)
        flat = map_tensors(partial(_flatten, batch, 0), (carry, constants))
        result = self._compiled(*flat, map_tensors(partial(_flatten, batch, 1), inputs))
        return map_tensors(lambda each: each.unflatten(-1, batch), result)

    def _pays(self, native: bool) -> bool:
        is_short = self._runs == 1 and self._expected_s < SHORT_S and not native
        return not is_short and self.runtime.compile_pays(self._expected_s, native)

    def _compile_any(self) -> Run:
        """The first chunk is eager, so that a body with memory of its own sets it up before it is traced."""
        eager: Run = partial(scan, self.body)
        fast = self.runtime.or_eager(partial(compiled, eager), eager, must=False)
        calls = itertools.chain([eager], itertools.repeat(fast))
        return _in_chunks(lambda *arguments: next(calls)(*_contiguous(arguments)), self.unroll, eager)

    def _compile_pure(self) -> Run:
        eager: Run = partial(scan, self.body)
        through_torch = self.runtime.or_eager(self._through_torch, eager, must=False)
        if not self.runtime.has_native_kernels:
            return through_torch

        def without_kernel(*arguments: Any) -> tuple[Any, Any]:
            return (through_torch if self._pays(native=False) else eager)(*arguments)

        return self.runtime.or_eager(partial(native_scan, self.body), eager, must=False, if_unsupported=without_kernel)

    def _through_torch(self) -> Run:
        step = compiled(self.body)

        def any_batch(*arguments: Any) -> tuple[Any, Any]:
            arguments = _contiguous(arguments)
            for tensor in tensors_in(arguments):
                torch._dynamo.maybe_mark_dynamic(tensor, tensor.dim() - 1)
            return step(*arguments)

        run: Run = partial(scan, any_batch)
        if self.runtime.device.type != "cuda":
            return run
        run = graphed(run, self.runtime.device)  # a graph for each length that recurs, so a remainder gets its own
        return _in_chunks(run, GRAPH_STEPS, run)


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
