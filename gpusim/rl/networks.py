"""Networks, and the optimiser that trains them inside a compiled unit."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from gpusim.runtime.ranks import ALONE


def mlp(inputs: int, outputs: int, hidden: Sequence[int], copies: int | None = None) -> nn.Sequential:
    """With `copies`, that many independent networks run as one: [B, inputs] -> [copies, B, outputs]."""
    layers: list[nn.Module] = []
    for width_in, width_out in itertools.pairwise([inputs, *hidden, outputs]):
        linear = nn.Linear(width_in, width_out) if copies is None else BatchedLinear(copies, width_in, width_out)
        layers += [linear, nn.LeakyReLU(0.1)]  # most plain ReLU units die over a long run at these learning rates
    with torch.no_grad():  # outputs start near 0, which as an action is the codec's anchor
        for parameter in layers[-2].parameters():
            parameter.mul_(0.1)
    return nn.Sequential(*layers[:-1])


class BatchedLinear(nn.Module):
    def __init__(self, copies: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # as nn.Linear
        self.weight = nn.Parameter(torch.empty(copies, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(copies, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


class Adam(nn.Module):
    """torch's functional Adam over state held as buffers.

    `torch.optim.Adam.step` breaks a compiled graph. This does not, and its state is saved with its owner's.
    """

    learning_rate: Tensor

    def __init__(self, weights: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__()
        self.weights, self.base_rate = list(weights), learning_rate
        self.ranks = ALONE  # whose gradients are averaged
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.counts = [weight.new_zeros(()) for weight in self.weights]
        for index, tensor in enumerate(self.means + self.squares + self.counts):
            self.register_buffer(f"state_{index}", tensor)
        self.register_buffer("learning_rate", self.weights[0].new_full((), learning_rate))

    def scale_rate(self, share: float) -> None:
        """Learn at this share of the first rate."""
        self.learning_rate.fill_(self.base_rate * share)

    def minimise(self, loss: Tensor) -> None:
        # The fused kernel pairs elements by their place in memory.
        gradients = [each.contiguous() for each in torch.autograd.grad(loss, self.weights, materialize_grads=True)]
        gradients = self.ranks.mean(gradients)
        compiling = torch.compiler.is_compiling()
        with torch.no_grad():
            adam(
                *(self.weights, gradients, self.means, self.squares, [], self.counts),
                foreach=False,
                fused=not compiling,  # the compiler does its own fusing
                capturable=compiling,
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=self.learning_rate,
                weight_decay=0.0,
                eps=1e-8,
                maximize=False,
            )


@torch.no_grad()
def polyak_update(target: nn.Module, source: nn.Module, rate: float) -> None:
    """Move a target network's weights towards the source's."""
    torch._foreach_lerp_(list(target.parameters()), list(source.parameters()), rate)
