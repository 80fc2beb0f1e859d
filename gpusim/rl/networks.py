"""Networks, and an optimiser that can train them inside a compiled function."""

import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from gpusim.runtime.ranks import ALONE


def mlp(inputs: int, outputs: int, hidden: Sequence[int], copies: int | None = None) -> nn.Sequential:
    """Build an MLP. With `copies`, that many independent ones run as one, from [B, inputs] to [copies, B, outputs]."""
    layers: list[nn.Module] = []
    for width_in, width_out in itertools.pairwise([inputs, *hidden, outputs]):
        linear = nn.Linear(width_in, width_out) if copies is None else BatchedLinear(copies, width_in, width_out)
        layers += [linear, nn.LeakyReLU(0.1)]  # Most plain ReLU units die in a long run at these learning rates.
    with torch.no_grad():  # Outputs start near 0, which as an action is the codec's anchor.
        for parameter in layers[-2].parameters():
            parameter.mul_(0.1)
    return nn.Sequential(*layers[:-1])


class Magnifier(nn.Module):
    """A layer that appends one input on a logarithmic scale, so that a thousandth of its usual size shows."""

    def __init__(self, column: int) -> None:
        super().__init__()
        self.column = column

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, (x[..., self.column : self.column + 1].abs() * 1000).log1p() * 0.5], -1)


class BatchedLinear(nn.Module):
    def __init__(self, copies: int, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5  # nn.Linear uses the same bound.
        self.weight = nn.Parameter(torch.empty(copies, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(copies, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


class Adam(nn.Module):
    """The Adam optimiser, as torch's functional form over state that is held in buffers.

    `torch.optim.Adam.step` breaks a compiled graph. This class does not, and its state is saved with its owner's.
    """

    learning_rate: Tensor

    def __init__(self, weights: Iterable[Tensor], learning_rate: float) -> None:
        super().__init__()
        self.weights, self.base_rate = list(weights), learning_rate
        self.ranks = ALONE  # Gradients are averaged over these processes.
        self.means = [torch.zeros_like(weight) for weight in self.weights]
        self.squares = [torch.zeros_like(weight) for weight in self.weights]
        self.counts = [weight.new_zeros(()) for weight in self.weights]
        for index, tensor in enumerate(self.means + self.squares + self.counts):
            self.register_buffer(f"state_{index}", tensor)
        self.register_buffer("learning_rate", self.weights[0].new_full((), learning_rate))

    def scale_rate(self, share: float) -> None:
        """Set the learning rate to this share of its initial value."""
        self.learning_rate.fill_(self.base_rate * share)

    def minimise(self, loss: Tensor) -> None:
        # The gradients must be contiguous, since the fused kernel pairs elements by their place in memory.
        gradients = [each.contiguous() for each in torch.autograd.grad(loss, self.weights, materialize_grads=True)]
        gradients = self.ranks.mean(gradients)
        compiling = torch.compiler.is_compiling()
        with torch.no_grad():
            adam(
                *(self.weights, gradients, self.means, self.squares, [], self.counts),
                foreach=False,
                fused=not compiling,  # The compiler does its own fusing.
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
