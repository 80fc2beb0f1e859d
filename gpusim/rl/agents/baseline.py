"""A value baseline fitted by ridge regression, and generalised advantage estimation on top of it.

Everything is time-major, `[..., steps, envs]`. Leading axes are independent tasks, each with its own fit.
"""

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError

TRIES = 5  # Each try of a fit has ten times the ridge of the one before.


class LinearFeatureBaseline:
    """A baseline that is linear in the clipped observation, its square, and three powers of the time in the episode.

    Feed it scaled features, since clipping erases a raw budget. It works in float64, because in float32 the normal
    equations lose nearly all their digits. `coefficients`, `[..., 2 F + 4]` or None before a fit, can be read and set.
    """

    def __init__(self, ridge: float = 1e-5) -> None:
        self.ridge = ridge
        self.coefficients: Tensor | None = None

    def fit(self, obs: Tensor, time_steps: Tensor, returns: Tensor, mask: Tensor | None = None) -> None:
        """Fit `returns` [..., steps, envs] to `obs` [..., steps, envs, F], leaving out steps where `mask` is false."""
        features, targets = _features(obs, time_steps), returns.double()[..., None]
        if mask is not None:
            features, targets = (torch.where(mask[..., None], each, 0.0) for each in (features, targets))
        features, targets = features.flatten(-3, -2), targets.flatten(-3, -2)
        gram, moments = features.mT @ features, features.mT @ targets
        identity = torch.eye(gram.shape[-1], dtype=gram.dtype, device=gram.device)

        # All tries are solved at once, and each task keeps its first success, so that the device is read only once.
        solution = torch.full_like(moments[..., 0], torch.nan)
        for attempt in reversed(range(TRIES)):
            candidate, failure = torch.linalg.solve_ex(gram + identity * (self.ridge * 10**attempt), moments)
            is_good = (failure == 0)[..., None] & candidate.isfinite().all(-2)
            solution = torch.where(is_good, candidate[..., 0], solution)
        if not solution.isfinite().all():
            raise GpusimError("the linear baseline could not be fitted; check the observations and rewards for NaN")
        self.coefficients = solution

    def predict(self, obs: Tensor, time_steps: Tensor) -> Tensor:
        """Return the values [..., steps, envs] in float64. They are zeros before a fit."""
        if self.coefficients is None:
            return torch.zeros_like(time_steps, dtype=torch.float64)
        return (_features(obs, time_steps) * self.coefficients[..., None, None, :]).sum(-1)


def calculate_gae_advantages(
    obs: Tensor, rewards: Tensor, dones: Tensor, discount: float, gae_lambda: float
) -> tuple[Tensor, Tensor]:
    """Fit a fresh baseline, and return (advantages, discounted returns) in float64, not normalised.

    `obs` is [..., steps, envs, F], and the others are [..., steps, envs]. Every env starts an episode at step 0. The
    return of an episode that is still running at the last step is unknown, so its steps are not fitted, and get zeros.
    """
    dones = dones.bool()
    goes_on, is_whole = ~dones, in_whole_episode(dones)
    rewards = torch.where(is_whole, rewards.double(), 0.0)
    returns = _sum_backwards(rewards, goes_on.double() * discount)

    index = torch.arange(dones.shape[-2], device=dones.device)[:, None]
    next_start = ((index + 1) * dones).cummax(-2).values
    time_steps = index - torch.cat([torch.zeros_like(next_start[..., :1, :]), next_start[..., :-1, :]], -2)

    baseline = LinearFeatureBaseline()
    baseline.fit(obs, time_steps, returns, is_whole)
    values = torch.where(is_whole, baseline.predict(obs, time_steps), 0.0)
    td_errors = rewards + discount * values.roll(-1, -2) * (goes_on & is_whole) - values
    return _sum_backwards(td_errors, goes_on.double() * (discount * gae_lambda)), returns


def in_whole_episode(dones: Tensor) -> Tensor:
    """Return whether each step's episode ends within the batch."""
    return dones.flip(-2).cummax(-2).values.flip(-2)


def _features(obs: Tensor, time_steps: Tensor) -> Tensor:
    clipped, time = obs.double().clamp(-10, 10), time_steps.double()[..., None] / 100
    return torch.cat([clipped, clipped**2, time, time**2, time**3, torch.ones_like(time)], -1)


def _sum_backwards(terms: Tensor, weights: Tensor) -> Tensor:
    sums, later = [], torch.zeros_like(terms[..., 0, :])
    for term, weight in zip(reversed(terms.unbind(-2)), reversed(weights.unbind(-2)), strict=True):
        later = term + weight * later
        sums.append(later)
    return torch.stack(sums[::-1], -2)
