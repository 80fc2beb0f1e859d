"""The actions and the reward of an adapter, as the `agent.` overrides of its env set them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpusim.commands.config.effects import require_reader
from gpusim.common.errors import GpusimError
from gpusim.policy import Policy
from gpusim.policy.codec import Codec
from gpusim.rl.actor_memory import takes_resets
from gpusim.sim.env import ClusterEnv
from gpusim.sim.service import Observation, require_observation


class Terms:
    """An action lies in [-1, 1]. A discrete one is the index of one of `levels` evenly spaced points of that range."""

    def __init__(self, env: ClusterEnv, is_discrete: bool) -> None:
        require_reader("adapters", env.overrides)  # An adapter scores no policy, so the overrides for that are refused.
        self._codec = Codec.of(env.spec, env.agent_setting("reach", 1.0), env.agent_setting("anchor", True))
        self.levels = self._codec.levels if is_discrete else None
        self._spec, self._is_shaped = env.spec, env.agent_setting("shaping", False)
        self._num_features = env.get_observations()["policy"].shape[-1]

    def deltas(self, obs: Observation, actions: Tensor) -> Tensor:
        """Return the GPUs to add for `actions`, of which there is one for each cluster."""
        actions = actions.reshape(*obs["time_step"].shape, 1).float()
        return self._codec.decode(obs, actions if self.levels is None else actions * (2 / (self.levels - 1)) - 1)

    def reward(self, obs: Observation, reward: Tensor, final_obs: Observation) -> Tensor:
        """Return the reward that the adapter pays for a step from `obs` to `final_obs`."""
        return self._spec.model.view.shaping(self._spec.nominal)(obs, reward, final_obs) if self._is_shaped else reward

    def policy(self, actor: Callable[[Any], Any], given: Callable[[Tensor], Any] = lambda tensor: tensor) -> Policy:
        """Return `actor`, which maps features [rows, F] to actions, as a policy. `given` converts its arguments."""
        if not callable(actor):
            raise GpusimError(f"a {type(actor).__name__} cannot act; pass a function from features to actions")
        resets = takes_resets(actor)

        @torch.compiler.disable
        @torch.no_grad()
        def policy(obs: Observation) -> Tensor:
            require_observation(obs)
            features, starts = obs["policy"], obs["time_step"].reshape(-1) == 0
            if features.shape[-1] != self._num_features or self._codec.anchor.required_key not in obs:
                raise GpusimError("this policy was trained on another kind of env; use the adapter's own env")
            if resets:
                actor.reset(given(starts))  # type: ignore[attr-defined]
            actions = torch.as_tensor(actor(given(features.reshape(len(starts), -1))), device=features.device)
            if actions.numel() != len(starts):
                raise GpusimError(f"the actor gave actions of shape {list(actions.shape)}; give one for each row")
            return self.deltas(obs, actions)

        return policy
