"""Poisson arrivals from a stream of one's own."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Poisson


class SeededPoisson(Poisson):
    """`torch.distributions.Poisson` with a generator. Settings are checked up front: validation would sync."""

    def __init__(self, rate: Tensor, generator: torch.Generator) -> None:
        super().__init__(rate, validate_args=False)
        self.generator = generator

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return torch.poisson(self.rate.expand(*sample_shape, *self.rate.shape), generator=self.generator)
