"""A step function run over time, like `jax.lax.scan`."""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from gpusim.errors import log
from gpusim.runtime import Runtime
from gpusim.runtime.trees import map_tensors

Carry = TypeVar("Carry")
Body = Callable[[Carry, Any, Any], tuple[Carry, Any]]  # carry, constants, one step's inputs -> carry, its outputs
SHORT_S = 5.0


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
    """`scan` of one body, compiled once that pays. The compiled code then serves every later call.

    A body `is_pure` if it depends on nothing that changes but its arguments. `unroll` steps are compiled as one.
    """

    def __init__(self, runtime: Runtime, body: Body[Any], *, is_pure: bool, unroll: int = 1) -> None:
        self.runtime, self.body, self.is_pure, self.unroll = runtime, body, is_pure, unroll
        self._compiled: Callable[..., tuple[Any, Any]] | None = None
        self._expected_s, self._may_compile, self._has_run = 0.0, True, False

    def expect(self, steps: int, eager_s: float) -> None:
        """Announce a run of `steps`, each of about `eager_s` if run eagerly."""
        is_first, self._expected_s = self._expected_s == 0, self._expected_s + steps * eager_s
        runtime = self.runtime.resolve_auto_compile(self._expected_s / 2)
        is_short = is_first and self._expected_s < SHORT_S  # tracing alone would take longer
        if self._compiled is None and self._may_compile and runtime.compile and not is_short:
            self._compiled = runtime.compile_fn(self._unrolled, graphs=False)

    def __call__(self, carry: Carry, constants: Any, inputs: Any, batch: tuple[int, ...]) -> tuple[Carry, Any]:
        """Every tensor ends in axes that broadcast against the `batch` of clusters."""
        steps, done, outputs = _count_steps(inputs), 0, []
        while done < steps:
            is_compiled = self._compiled is not None and self._has_run and done + self.unroll <= steps
            end = done + self.unroll if self._compiled is not None else steps
            chunk = map_tensors(lambda leaf: leaf[done:end], inputs)  # noqa: B023
            try:
                # The first chunk is eager, so that a body with memory of its own sets it up before it is traced.
                run = self._compiled if is_compiled and self._compiled else self._unrolled
                carry, output = run(carry, constants, chunk)
            except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
                log.warning(f"this policy is scored eagerly, as it does not compile: {str(error).splitlines()[0]}")
                self._compiled, self._may_compile = None, False
                continue
            done, self._has_run = end, True
            outputs.append(output)
        return carry, outputs[0] if len(outputs) == 1 else map_tensors(lambda *parts: torch.cat(parts), *outputs)

    def _unrolled(self, carry: Carry, constants: Any, inputs: Any) -> tuple[Carry, Any]:
        carry, outputs = scan(self.body, carry, constants, inputs)
        return map_tensors(Tensor.contiguous, carry), outputs  # other strides would be compiled anew


def _count_steps(inputs: Any) -> int:
    return next(len(leaf) for leaf in tree_leaves(inputs) if leaf is not None)
