"""Exploration noise. It is drawn on the device, and the host counts the transitions that have passed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError


class GaussianNoise:
    """Exploration by uniform actions during a warm-up, and then by annealed Gaussian noise, clipped to `[low, high]`.

    `scale_schedule`, a list of `(timestep, scale)` points joined by straight lines, replaces `initial_scale`,
    `final_scale` and `scale_timesteps`. The defaults suit one env; the shipped agents scale them to the run.
    """

    def __init__(
        self,
        low: float | Tensor = -1.0,
        high: float | Tensor = 1.0,
        *,
        random_timesteps: int = 1000,
        stddev: float = 0.1,
        initial_scale: float = 1.0,
        final_scale: float = 0.02,
        scale_timesteps: int = 10_000,
        scale_schedule: Sequence[tuple[float, float]] | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        points = scale_schedule or [
            (random_timesteps, initial_scale),
            (random_timesteps + scale_timesteps, final_scale),
        ]
        self._times, self._scales = np.array(points, dtype=float).T
        if (np.diff(self._times) < 0).any():
            raise GpusimError("scale_schedule goes back in time; list its (timestep, scale) points in order")
        self.low, self.high, self.random_timesteps, self.stddev = low, high, random_timesteps, stddev
        self.generator = generator
        self.last_timestep = 0

    def scale(self, timestep: float) -> float:
        return float(np.interp(timestep, self._times, self._scales))

    def __call__(self, actions: Tensor, explore: bool = True, timestep: int | None = None) -> tuple[Tensor, Tensor]:
        """Return noisy actions [B, ...] and log-probabilities [B], which are zeros. `timestep` sets the counter."""
        log_probs = actions.new_zeros(len(actions))
        if timestep is not None:
            self.last_timestep = timestep
        if not explore:
            return actions, log_probs
        if self.last_timestep < self.random_timesteps:
            actions = _uniform_like(actions, self.low, self.high, self.generator)
        else:
            actions = normal_around(actions, self.scale(self.last_timestep) * self.stddev, self.generator)
            actions = actions.clamp_min(self.low).clamp_max(self.high)
        if timestep is None:
            self.last_timestep += len(actions)
        return actions, log_probs

    def get_state(self) -> dict[str, Any]:
        return {"cur_scale": self.scale(self.last_timestep), "last_timestep": self.last_timestep}

    def set_state(self, state: dict[str, Any]) -> None:
        self.last_timestep = state["last_timestep"]


class WarmUpSampling:
    """A sampler of a Gaussian policy. Rank 0, which collects in the real env, acts uniformly during a warm-up."""

    def __init__(
        self,
        low: float | Tensor = -1.0,
        high: float | Tensor = 1.0,
        *,
        random_timesteps: int = 8000,
        rank: int = 0,
        generator: torch.Generator | None = None,
    ) -> None:
        self.low, self.high, self.generator = low, high, generator
        self.random_timesteps = random_timesteps if rank == 0 else 0
        self.last_timestep = 0

    def __call__(self, mean: Tensor, stddev: Tensor, explore: bool = True, timestep: int | None = None) -> Tensor:
        """Sample actions around `mean` [B, ...]. `timestep` sets the counter."""
        now = self.last_timestep = self.last_timestep if timestep is None else timestep
        if not explore:
            return mean
        if timestep is None:
            self.last_timestep += len(mean)
        if now < self.random_timesteps:
            return _uniform_like(mean, self.low, self.high, self.generator)
        return normal_around(mean, stddev, self.generator)


def normal_around(mean: Tensor, stddev: float | Tensor, generator: torch.Generator | None) -> Tensor:
    return mean + stddev * torch.empty_like(mean).normal_(generator=generator)


def _uniform_like(
    actions: Tensor, low: float | Tensor, high: float | Tensor, generator: torch.Generator | None
) -> Tensor:
    return torch.empty_like(actions).uniform_(generator=generator) * (high - low) + low
