"""An ensemble of regression networks that run as one batch. Each is fitted to its own split of the data."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gpusim.rl.networks import Adam, mlp

VALIDATION_SHARE = 0.2
BATCH_SIZE, BATCHES_PER_CHECK, MOST_CHECKS, PATIENCE = 256, 40, 25, 3
LEARNING_RATE = 3e-3


class Ensemble(nn.Module):
    input_mean: Tensor
    input_scale: Tensor
    target_mean: Tensor
    target_scale: Tensor

    def __init__(self, inputs: int, outputs: int, hidden: Sequence[int], size: int) -> None:
        super().__init__()
        self.size, self.network = size, mlp(inputs, outputs, hidden, copies=size)
        for name, width in (("input", inputs), ("target", outputs)):
            self.register_buffer(f"{name}_mean", torch.zeros(width))
            self.register_buffer(f"{name}_scale", torch.ones(width))

    def forward(self, inputs: Tensor) -> Tensor:
        """Return each model's predictions [size, B, outputs] for its inputs [size, B, inputs]."""
        return self.network((inputs - self.input_mean) / self.input_scale) * self.target_scale + self.target_mean

    def fit(self, inputs: Tensor, targets: Tensor, generator: torch.Generator) -> Tensor:
        """Fit the models to inputs [N, inputs] and targets [N, outputs], and return their normalised held-out errors.

        A model ends with the weights of its best check, and stops after `PATIENCE` worse ones. Each check reads one
        flag from the device.
        """
        device = inputs.device
        self.input_mean, self.input_scale = inputs.mean(0), inputs.std(0, correction=0) + 1e-6
        self.target_mean, self.target_scale = targets.mean(0), targets.std(0, correction=0) + 1e-6
        order = torch.rand(self.size, len(inputs), generator=generator, device=device).argsort(1)
        cut = int(len(inputs) * VALIDATION_SHARE)
        held_out, training = order[:, : max(cut, 1)], order[:, cut:]

        def errors(rows: Tensor) -> Tensor:
            return ((self(inputs[rows]) - targets[rows]) / self.target_scale).square().mean((1, 2))

        weights: list[Tensor] = list(self.network.parameters())
        optimiser, best = Adam(weights, LEARNING_RATE), [weight.detach().clone() for weight in weights]
        lowest = errors(held_out).detach()
        misses = torch.zeros_like(lowest)
        for _ in range(MOST_CHECKS):
            shape = (BATCHES_PER_CHECK, self.size, BATCH_SIZE)
            for picks in torch.randint(training.shape[1], shape, generator=generator, device=device):
                optimiser.minimise(errors(training.gather(1, picks)).sum())
            with torch.no_grad():
                error = errors(held_out)
                improved = (error < lowest) & (misses < PATIENCE)
                lowest, misses = torch.where(improved, error, lowest), torch.where(improved, 0, misses + 1)
                best = [torch.where(improved[:, None, None], new, old) for new, old in zip(weights, best, strict=True)]
            if (misses >= PATIENCE).all():
                break
        with torch.no_grad():
            torch._foreach_copy_(weights, best)
        return lowest
