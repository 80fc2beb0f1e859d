"""The actions and the reward of an adapter, as the `agent.` overrides of its env set them."""

from torch import Tensor

from gpusim.commands.config.effects import require_reader
from gpusim.policy.codec import Codec
from gpusim.sim.env import ClusterEnv
from gpusim.sim.service import Observation


def codec_of(env: ClusterEnv) -> Codec:
    """Return an adapter's codec. An adapter scores no policy, so the overrides for that are refused."""
    require_reader("adapters", env.overrides)
    return Codec.of(env.spec, env.agent_setting("reach", 1.0), env.agent_setting("anchor", True))


def reward_of(env: ClusterEnv, obs: Observation, reward: Tensor, final_obs: Observation) -> Tensor:
    """Return the reward that the adapter pays for a step from `obs` to `final_obs`."""
    if not env.agent_setting("shaping", False):
        return reward
    return env.spec.model.view.shaping(env.spec.nominal)(obs, reward, final_obs)
