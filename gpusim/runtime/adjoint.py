"""The gradient of a scan's total cost, by a second scan that runs backwards. Both become kernels."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.runtime import Runtime
from gpusim.runtime.scan import Scan
from gpusim.runtime.trees import map_tensors, rebuilder, tensors_in

# A body takes the carry, the constants, one step's inputs and its offsets. It gives the carry, the step's cost
# [clusters] and any other outputs. Each cluster's results must depend on that cluster's arguments alone.
Body = Callable[[Any, Any, Any, Tensor], tuple[Any, Tensor, Any]]


class Differentiated(NamedTuple):
    carry: Any
    costs: Tensor  # [steps, clusters]
    outputs: Any
    gradients: Tensor  # the slope of each cluster's total cost in each of its offsets


class Adjoint:
    """Differentiate a scan with respect to `offsets`, such as those that a body adds to a policy's actions.

    The forward scan keeps each step's carry. The backward scan repeats the step from it, so no graph is kept.
    """

    def __init__(self, runtime: Runtime, body: Body) -> None:
        self._forward = Scan(runtime, partial(_forward_step, body), is_pure=True)
        self._backward = Scan(runtime, partial(_backward_step, body), is_pure=True)

    @torch.no_grad()
    def __call__(self, carry: Any, constants: Any, inputs: Any, offsets: Tensor) -> Differentiated:
        """Run the steps. `offsets` is [steps, *rows, clusters], and the other arguments are as in `Scan`."""
        batch = offsets.shape[-1:]
        for each in (self._forward, self._backward):
            each.budget.expect(len(offsets) * 5e-3)
        last, (carries, costs, outputs) = self._forward(carry, constants, (inputs, offsets), batch)
        slopes = tuple(map(torch.zeros_like, _floats_in(last)))
        steps = map_tensors(lambda each: each.flip(0), (carries, inputs, offsets))
        return Differentiated(last, costs, outputs, self._backward(slopes, constants, steps, batch)[1].flip(0))


def _forward_step(body: Body, carry: Any, constants: Any, given: tuple[Any, Tensor]) -> tuple[Any, Any]:
    after, cost, outputs = body(carry, constants, *given)
    return after, (carry, cost, outputs)


def _backward_step(
    body: Body, slopes: tuple[Tensor, ...], constants: Any, given: tuple[Any, Any, Tensor]
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Turn the slopes of the later cost in the carry after a step into those before it."""
    carry, inputs, offsets = given
    tracked = [each.detach().requires_grad_(each.is_floating_point()) for each in (*tensors_in(carry), offsets)]
    with torch.enable_grad():
        after, cost, _ = body(rebuilder(carry)(iter(tracked)), constants, inputs, tracked[-1])
    pairs = zip((cost, *_floats_in(after)), (torch.ones_like(cost), *slopes), strict=True)
    results, weights = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    sources = _floats_in(tracked)
    found = torch.autograd.grad(results, sources, weights, allow_unused=True)
    *before, gradient = (torch.zeros_like(a) if b is None else b for a, b in zip(sources, found, strict=True))
    return tuple(before), gradient


def _floats_in(tree: Any) -> list[Tensor]:
    return [each for each in tensors_in(tree) if each.is_floating_point()]
