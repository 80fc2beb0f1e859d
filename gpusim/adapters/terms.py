"""The actions and the reward of an adapter, as the `agent.` overrides of its env set them."""

from typing import Any

from torch import Tensor

from gpusim.policy.codec import Codec
from gpusim.sim.env import ClusterEnv
from gpusim.sim.service import Observation

# These hold unless they are overridden. A preset's own agent must not change what another library's agent sees.
DEFAULTS = {"reach": 1.0, "anchor": True, "shaping": False}


def codec_of(env: ClusterEnv) -> Codec:
    return Codec.of(env.spec, _setting(env, "reach"), _setting(env, "anchor"))


def reward_of(env: ClusterEnv, obs: Observation, reward: Tensor, final_obs: Observation) -> Tensor:
    """Return the reward that the adapter pays for a step from `obs` to `final_obs`."""
    if not _setting(env, "shaping"):
        return reward
    return env.spec.model.view.shaping(env.spec.nominal)(obs, reward, final_obs)


def _setting(env: ClusterEnv, key: str) -> Any:
    if env.settings is None or env.typed_keys.isdisjoint({"agent", f"agent.{key}"}):
        return DEFAULTS[key]
    return getattr(env.settings.agent, key)
