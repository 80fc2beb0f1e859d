"""rsl_rl's PPO, with one correction."""

from typing import Any

from rsl_rl import algorithms
from tensordict import TensorDict
from torch import Tensor


class PPO(algorithms.PPO):
    """Bootstraps a time-out from the episode's final observation. rsl_rl's takes the one before it."""

    def process_env_step(
        self, obs: TensorDict, rewards: Tensor, dones: Tensor, extras: dict[str, Any]
    ) -> dict[str, Tensor]:
        final_values = self.critic(extras["final_obs"]).detach()[:, 0]
        return super().process_env_step(obs, rewards + self.gamma * final_values * extras["time_outs"], dones, {})
