"""The gradient of a scan's total cost, by a second scan that runs backwards. Both become kernels."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.runtime import Runtime
from gpusim.runtime.scan import EAGER_STEP_S, Scan
from gpusim.runtime.trees import map_tensors, tensors_in

# A body takes the carry, the constants, one step's inputs and its offsets. It gives the carry, the step's cost
# [clusters] and any other outputs. Each cluster's results must depend on that cluster's arguments alone.
Body = Callable[[Any, Any, Any, Tensor], tuple[Any, Any, Any]]
# Where a step's cost depends on later steps, the body gives a tree in its place. This turns the trees into costs.
Pricing = Callable[[Any], Tensor]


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
        # torch.compile cannot follow a call of autograd, so a body that makes no kernel stays eager.
        self._forward = Scan(runtime, partial(_forward_step, body), is_pure=True, unroll=None)
        self._backward = Scan(runtime, partial(_backward_step, body), is_pure=True, unroll=None)

    @torch.no_grad()
    def __call__(
        self, carry: Any, constants: Any, inputs: Any, offsets: Tensor, price: Pricing = lambda costs: costs
    ) -> Differentiated:
        """Run the steps. `offsets` is [steps, *rows, clusters], and the other arguments are as in `Scan`."""
        batch = offsets.shape[-1:]
        for each in (self._forward, self._backward):
            each.budget.expect(len(offsets) * EAGER_STEP_S)
        last, (carries, unpriced, outputs) = self._forward(carry, constants, (inputs, offsets), batch)
        with torch.enable_grad():
            costs = price(tracked := _tracked(unpriced))
        weights = _slopes([costs], [torch.ones_like(costs)], _floats_in(tracked))
        slopes = tuple(map(torch.zeros_like, _floats_in(last)))
        steps = map_tensors(lambda each: each.flip(0), (carries, inputs, offsets, weights))
        gradients = self._backward(slopes, constants, steps, batch)[1].flip(0)
        return Differentiated(last, costs.detach(), outputs, gradients)


def _forward_step(body: Body, carry: Any, constants: Any, given: tuple[Any, Tensor]) -> tuple[Any, Any]:
    after, cost, outputs = body(carry, constants, *given)
    return after, (carry, cost, outputs)


def _backward_step(
    body: Body, slopes: tuple[Tensor, ...], constants: Any, given: tuple[Any, Any, Tensor, tuple[Tensor, ...]]
) -> tuple[tuple[Tensor, ...], Tensor]:
    """Turn the slopes of the total cost in a step's own cost, and in the carry after it, into those before it."""
    carry, inputs, offsets, weights = given
    carry, offsets = _tracked((carry, offsets))
    with torch.enable_grad():
        after, costs, _ = body(carry, constants, inputs, offsets)
    *before, gradient = _slopes(_floats_in((costs, after)), (*weights, *slopes), _floats_in((carry, offsets)))
    return tuple(before), gradient


def _slopes(results: Sequence[Tensor], weights: Sequence[Tensor], sources: list[Tensor]) -> tuple[Tensor, ...]:
    """Return the slopes of the weighted results in each source, which are 0 where they do not depend on it."""
    results, weights = zip(*(pair for pair in zip(results, weights, strict=True) if pair[0].requires_grad), strict=True)
    found = torch.autograd.grad(results, sources, weights, allow_unused=True)
    return tuple(torch.zeros_like(a) if b is None else b for a, b in zip(sources, found, strict=True))


def _tracked(tree: Any) -> Any:
    return map_tensors(lambda each: each.detach().requires_grad_(each.is_floating_point()), tree)


def _floats_in(tree: Any) -> list[Tensor]:
    return [each for each in tensors_in(tree) if each.is_floating_point()]
