"""This module draws Poisson arrivals from a given random generator."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Poisson

# On CUDA torch sets 20 random numbers aside for a draw, but below a rate of 64 cuRAND uses about rate + 1. The next
# call would use some of them again, and be correlated with this one. No draw comes near this many.
CUDA_NUMBERS = 1024


class SeededPoisson(Poisson):
    """This Poisson distribution takes a generator. It skips torch's validation, which would sync with the device."""

    def __init__(self, rate: Tensor, generator: torch.Generator) -> None:
        super().__init__(rate, validate_args=False)
        self.generator = generator

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        counts = torch.poisson(self.rate.expand(*sample_shape, *self.rate.shape), generator=self.generator)
        if self.generator.device.type == "cuda":
            self.generator.set_offset(self.generator.get_offset() + CUDA_NUMBERS)
        return counts
