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
from gpusim.runtime.budget import CompileBudget
from gpusim.runtime.compiling import compiled
from gpusim.runtime.kernels.kernel import Reads, scan_kernel
from gpusim.runtime.trees import map_tensors, tensors_in

Carry = TypeVar("Carry")
# A body takes the carry, the constants and one step's inputs, and gives the carry and that step's outputs.
Body = Callable[[Carry, Any, Any], tuple[Carry, Any]]
Run = Callable[[Any, Any, Any], tuple[Any, Any]]  # A run does the same for many steps.
SHORT_S = 5.0  # A first run that is shorter than this ends before torch.compile has traced it.
EAGER_STEP_S = 5e-3  # A step of training takes about this long.


def scan(body: Body[Carry], carry: Carry, constants: Any, inputs: Any) -> tuple[Carry, Any]:
    """Run the steps eagerly. Every argument is a tree of tensors, and inputs and outputs have the steps first.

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
    """A `scan` of one body, which is compiled once that pays.

    A body `is_pure` if each cluster's results depend on that cluster's arguments alone. It then becomes one kernel,
    which serves every batch. Any other body goes through torch.compile, `unroll` steps to a call, or stays
    eager if that is None.

    If the caller `reads` only a part of the carry, a kernel does not update what that part and the outputs never need.
    """

    def __init__(
        self, runtime: Runtime, body: Body[Any], *, is_pure: bool, unroll: int | None = 1, reads: Reads | None = None
    ) -> None:
        self.runtime, self.body, self.unroll, self.reads = runtime, body, unroll, reads
        self._eager: Run = partial(scan, body)
        self._compiled: Run | None = None
        self.budget = CompileBudget(runtime.compile)  # Callers announce each run to it.
        if runtime.expected_calls is not None:  # Training compiles at once, so that a resumed run rounds alike.
            self.budget.expect(runtime.expected_calls * EAGER_STEP_S)
        self._kernel: Callable[..., tuple[Any, Any]] | None = None
        if is_pure and runtime.has_kernels:
            self._kernel = runtime.or_eager(self._build_kernel, self._without_kernel, False, self._without_kernel)

    @classmethod
    def shared(
        cls, runtime: Runtime, body: Callable[..., Any], *static: Any, is_pure: bool, key: Any = None, **options: Any
    ) -> "Scan":
        """Return the runtime's scan of `body` with these leading arguments, so that equal ones compile once."""
        build = partial(cls, runtime, partial(body, *static), is_pure=is_pure, **options)
        return runtime.cached((body, static, key, *options.items()), build)

    def __call__(self, carry: Carry, constants: Any, inputs: Any, batch: tuple[int, ...]) -> tuple[Carry, Any]:
        """Run the steps. Every tensor is one number, or ends in axes that broadcast against the `batch` of clusters."""
        if self._kernel is not None and self.budget.pays(is_kernel=True):
            return self._kernel(carry, constants, inputs, batch)
        return self._without_kernel(carry, constants, inputs, batch)

    def _build_kernel(self) -> Callable[..., tuple[Any, Any]]:
        kernel = scan_kernel(self.body, self.reads)

        def run(carry: Any, constants: Any, inputs: Any, batch: tuple[int, ...]) -> tuple[Any, Any]:
            # Candidates share their inputs, which are then not copied for each.
            columns = batch[-1:] if all(each.dim() <= 2 for each in tensors_in(inputs)) else batch
            flat = map_tensors(partial(_flatten, batch, 0), (carry, constants))
            result = kernel(*flat, map_tensors(partial(_flatten, columns, 1), inputs))
            return map_tensors(lambda each: each.unflatten(-1, batch), result)

        return run

    def _without_kernel(self, carry: Any, constants: Any, inputs: Any, batch: tuple[int, ...]) -> tuple[Any, Any]:
        is_short = self.budget.runs == 1 and self.budget.eager_s < SHORT_S
        if self._compiled is None and self.unroll and not is_short and self.budget.pays(is_kernel=False):
            # The first chunk is eager, so that a body with memory of its own sets it up before it is traced.
            fast = self.runtime.or_eager(partial(compiled, self._eager, self.unroll > 1), self._eager, must=False)
            calls = itertools.chain([self._eager], itertools.repeat(fast))
            self._compiled = _in_chunks(lambda *given: next(calls)(*_contiguous(given)), self.unroll, self._eager)
        return (self._compiled or self._eager)(carry, constants, inputs)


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
    """Return [*rows, clusters]. The first `leading` axes are rows, whatever their number. One number stays shared."""
    if not tensor.dim():
        return tensor
    rows = tensor.shape[: max(leading, tensor.dim() - len(batch))]
    padded = tensor.view(*rows, *[1] * (len(rows) + len(batch) - tensor.dim()), *tensor.shape[len(rows) :])
    return padded.expand(*rows, *batch).reshape(*rows, math.prod(batch))


def _contiguous(tree: Any) -> Any:
    """Return the tree with plain strides, since others would be compiled anew."""
    return map_tensors(Tensor.contiguous, tree)
