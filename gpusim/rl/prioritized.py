"""Prioritised experience replay (Schaul et al., 2016), in its proportional form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.rl.buffer import Observations, ReplayBuffer

EPSILON = 1e-6  # This is added to every error, so that every transition can still be drawn.


class PrioritizedReplayBuffer(ReplayBuffer):
    """A replay buffer that draws each transition in proportion to its priority, `(|TD error| + 1e-6) ** alpha`.

    A new transition gets the highest priority so far. After each sample, `importance_weights` [B, 1] holds `probability
    ** -beta` divided by the batch's largest, and `update_priorities` takes the errors of that sample.
    """

    def __init__(
        self,
        num_envs: int,
        capacity: int,
        obs: Observations,
        actions_shape: Sequence[int],
        device: str | torch.device = "cpu",
        seed: int = 0,
        *,
        alpha: float = 0.6,
        beta: float = 0.4,
    ) -> None:
        for name, value in (("alpha", alpha), ("beta", beta)):
            if not (isinstance(value, int | float) and 0 <= value <= 1):
                raise GpusimError(f"buffer.{name}={value} is not valid; give a number from 0 to 1")
        super().__init__(num_envs, capacity, obs, actions_shape, device, seed)
        self.alpha, self.beta, self._first_beta = alpha, beta, beta
        self.priorities = self.rewards.new_zeros(capacity, num_envs)
        self._highest = self.rewards.new_ones(())
        self._sampled: Tensor | None = None  # int64 [B] flat indices of the last sample
        self._is_newer = torch.zeros_like(self._continues)  # whether a row was written after the last sample
        self._has_newer = False  # The host knows whether any was, so that the usual update pays nothing for it.

    def follow_schedules(self, progress: float) -> None:
        """Raise `beta` towards 1, where the importance weights undo all of the bias."""
        self.beta = self._first_beta + (1 - self._first_beta) * min(progress, 1.0)

    def update_priorities(self, td_errors: Tensor) -> None:
        """Set priorities from the last sample's errors, [B] or [B, 1]. A transition drawn twice keeps the larger.

        A transition that has been written over since the sample passes nothing on to the one in its place.
        """
        if self._sampled is None or td_errors.numel() != len(self._sampled):
            raise GpusimError("priorities belong to the last sample; pass one TD error for each of its transitions")
        errors = td_errors.detach().to(self.priorities).flatten().abs().nan_to_num(0.0, posinf=0.0)
        priorities = (errors + EPSILON) ** self.alpha
        if self._has_newer:
            is_gone = self._is_newer.index_select(0, self._sampled // self.num_envs)
            priorities = torch.where(is_gone, self.priorities.view(-1).index_select(0, self._sampled), priorities)
        self.priorities.view(-1).scatter_reduce_(0, self._sampled, priorities, "amax", include_self=False)
        self._highest = torch.maximum(self._highest, priorities.max())

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"highest_priority": self._highest, "beta": self.beta}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._highest, self.beta = saved["highest_priority"].to(self._highest), saved["beta"]
        self._sampled = None

    def _stored(self) -> dict[str, Tensor]:
        return super()._stored() | {"priorities": self.priorities}

    def _after_write(self, rows: slice) -> None:
        self.priorities[rows] = self._highest
        self._is_newer[rows].fill_(True)
        self._has_newer = True

    def _draw(self, batch_size: int, only_complete: bool) -> Tensor:
        """Draw from a running sum of the priorities, which is a single kernel where a sum tree would be many."""
        priorities = self.priorities[: self.size]
        if only_complete and self._incomplete_rows:
            priorities = priorities * self._is_complete[: self.size, None]
        totals = priorities.flatten().cumsum(0, dtype=torch.float64)
        shares = 1 - totals.new_empty(batch_size).uniform_(generator=self.generator)  # These lie in (0, 1].
        self._sampled = torch.searchsorted(totals, shares * totals[-1])
        self._is_newer.fill_(False)
        self._has_newer = False
        drawn = self.priorities.view(-1).index_select(0, self._sampled)
        self.importance_weights = ((drawn.min() / drawn) ** self.beta)[:, None]
        return self._sampled
