"""TorchRL's `EnvBase`, on the env's own device."""

import secrets
from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from gpusim.adapters import FEATURE_LIMIT
from gpusim.adapters.terms import Terms
from gpusim.common.errors import needs_extra
from gpusim.policy import Policy
from gpusim.sim.env import ClusterEnv

with needs_extra("torchrl"):
    from torchrl.data import Bounded, Categorical, Composite, Unbounded
    from torchrl.envs import EnvBase

__all__ = ["TorchRLEnv"]


class TorchRLEnv(EnvBase):
    """A TorchRL env over a `ClusterEnv`. `observation` holds the features, and the measurements keep their names."""

    def __init__(self, env: ClusterEnv, discrete: bool = False) -> None:
        count, device = env.num_envs, env.device
        super().__init__(device=device, batch_size=torch.Size([count]))
        if not env.is_seeded:  # As in Gymnasium, workers that are made alike must not share a stream.
            env.reset(seed=secrets.randbits(62))
        self._clusters, self._terms, self._obs = env, Terms(env, discrete), env.get_observations()
        specs = {name: Unbounded(each.shape, device, each.dtype) for name, each in self._obs.exclude("policy").items()}
        specs["observation"] = Bounded(-FEATURE_LIMIT, FEATURE_LIMIT, self._obs["policy"].shape, device)
        if env.latency_limit is not None:
            specs["cost"] = Unbounded((count, 1), device)
        self.observation_spec = Composite(specs, shape=(count,), device=device)
        levels = self._terms.levels
        self.action_spec = Categorical(levels, (count,), device) if levels else Bounded(-1.0, 1.0, (count, 1), device)
        self.reward_spec = Unbounded((count, 1), device)
        flags = {name: Categorical(2, (count, 1), device, torch.bool) for name in ("done", "terminated", "truncated")}
        self.done_spec = Composite(flags, shape=(count,), device=device)

    def policy(self, actor: Callable[[torch.Tensor], torch.Tensor]) -> Policy:
        """Return a policy for `gpusim.score`. `actor` maps features [rows, F] to an action for each row.

        An actor with a memory needs `reset(starts)`, which is told before every call which rows start an episode.
        """
        return self._terms.policy(actor)

    def _reset(self, tensordict: TensorDictBase | None = None, **unused: Any) -> TensorDict:
        chosen = None if tensordict is None else tensordict.get("_reset", None)
        self._obs = self._clusters.reset(where=None if chosen is None else chosen.reshape(-1))
        packed = self._packed(self._obs)
        return (
            packed if self._clusters.latency_limit is None else packed.set("cost", self.observation_spec["cost"].zero())
        )

    def _step(self, tensordict: TensorDictBase) -> TensorDict:
        before = self._obs
        self._obs, reward, done, extras = self._clusters.step(self._terms.deltas(before, tensordict["action"]))
        reward = self._terms.reward(before, reward, extras["final_obs"])
        truncated = extras["time_outs"]
        outcome = {"reward": reward, "done": done, "terminated": done & ~truncated, "truncated": truncated}
        if "cost" in extras:
            outcome["cost"] = extras["cost"]
        return self._packed(extras["final_obs"]).update({name: each[:, None] for name, each in outcome.items()})

    def _set_seed(self, seed: int | None) -> None:
        self._obs = self._clusters.reset(seed)

    def _packed(self, obs: TensorDict) -> TensorDict:
        """Return a copy of `obs` under TorchRL's keys. TorchRL writes into it, and `obs` shares the env's state."""
        return obs.clone().rename_key_("policy", "observation").contiguous()
