"""The env as agents see it, with features, actions in [-1, 1] and a shaped reward."""

from functools import partial
from typing import Any

from rsl_rl.env import VecEnv
from tensordict import TensorDict
from torch import Tensor, nn

from gpusim.common.errors import GpusimError
from gpusim.policy.codec import Codec
from gpusim.rl.policy import LearnedPolicy
from gpusim.settings.agent import LearnerSettings
from gpusim.sim.env import ClusterEnv
from gpusim.sim.service import Observation
from gpusim.sim.source import Draws
from gpusim.sim.view import Shaping


class AgentEnv(VecEnv):
    """A wrapper of `ClusterEnv` that shows the features alone, takes actions in [-1, 1], and pays the shaped reward.

    The keywords are the `agent.` settings of the same names, and follow the env's overrides unless given.
    It is an rsl_rl `VecEnv` too.
    """

    num_actions = 1
    memory: Any = None  # A subclass keeps here the tensors that each step replaces, so that a snapshot has them.

    def __init__(
        self,
        env: ClusterEnv,
        *,
        anchor: bool | None = None,
        shaping: bool | None = None,
        reach: float | None = None,
        discount: float | None = None,
    ) -> None:
        if not isinstance(env, ClusterEnv):
            raise GpusimError("AgentEnv wraps a ClusterEnv; pass one from gpusim.make_env")
        spec = env.spec
        anchor = env.agent_setting("anchor", True) if anchor is None else anchor
        shaping = env.agent_setting("shaping", True) if shaping is None else shaping
        reach = env.agent_setting("reach", 1.0) if reach is None else reach
        discount = env.agent_setting("discount", None) if discount is None else discount
        self.env, self.runtime, self.seed = env, env.runtime, env.cfg["seed"]
        self.num_envs, self.device, self.cfg = env.num_envs, env.device, env.cfg
        self.max_episode_length = env.max_episode_length
        self.codec = Codec.of(spec, reach, anchor)
        self.shape_reward: Shaping = spec.model.view.shaping(spec.nominal) if shaping else _unshaped
        horizon = 20 + 2 * spec.cold_start  # A decision shows its worth within a couple of cold starts.
        self.discount = 1 - 1 / horizon if discount is None else discount
        self._seen = env.episodes, env.get_observations()
        self.num_features, self.levels = self.measurements["policy"].shape[-1], self.codec.levels
        # The critic's features end in this many columns that no policy may see.
        self.num_privileged = self.measurements.get("critic", self.measurements["policy"]).shape[-1] - self.num_features
        self._advance = env.runtime.compile_fn(self._transition, eager_s=env.eager_step_s + 7e-4, is_pure=True)

    @classmethod
    def of(cls, env: ClusterEnv, settings: LearnerSettings) -> "AgentEnv":
        switches = {"anchor": settings.anchor, "shaping": settings.shaping}
        return cls(env, **switches, reach=settings.reach, discount=settings.discount)

    @property
    def measurements(self) -> TensorDict:
        """Return the whole of the env's current observation."""
        if self._seen[0] is not self.env.episodes:  # The env was reset, restored or stepped from outside.
            self._seen = self.env.episodes, self.env.get_observations()
        return self._seen[1]

    @property
    def snapshot(self) -> tuple[Any, dict[str, Tensor], Any]:
        """Return `ClusterEnv.snapshot` together with the current observation and the memory."""
        return self.env.snapshot, dict(self.measurements), self.memory

    @snapshot.setter
    def snapshot(self, snapshot: tuple[Any, dict[str, Tensor], Any]) -> None:
        self.env.snapshot, measurements, self.memory = snapshot
        self._seen = self.env.episodes, self.env.pack(dict(measurements))

    def get_observations(self) -> TensorDict:
        return _features_of(self.measurements)

    def reset(self, seed: int | None = None, *, where: Tensor | None = None) -> TensorDict:
        self.env.reset(seed, where=where)
        return self.get_observations()

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """Step with actions [num_envs] or [num_envs, 1]. The extras gain `env_reward` and `final_measurements`."""
        return self.step_with(actions, None)

    def step_with(self, actions: Tensor, draws: Draws | None) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        """Step with random draws that were made beforehand, as a CUDA graph must. With None, the env draws now."""
        actions = self.env.per_cluster(actions, "actions").float()
        advance = partial(self._advance, _transposed(self.measurements))
        obs, reward, done, extras = self.env.step_with(actions, draws or self.env.draw(), advance)
        self._seen, final = (self.env.episodes, obs), extras["final_obs"]
        extras |= {"final_measurements": final, "final_obs": _features_of(final)}
        return _features_of(obs), reward, done, extras

    def policy(self, actor: nn.Module) -> LearnedPolicy:
        """Wrap a module that maps features to actions as a policy that acts in the `ClusterEnv`."""
        return LearnedPolicy(actor, self.codec, self.num_features)

    @property
    def episode_length_buf(self) -> Tensor:
        return self.env.episode_length_buf

    @episode_length_buf.setter
    def episode_length_buf(self, steps: Tensor) -> None:
        self.env.episode_length_buf = steps

    def _transition(self, measured: dict[str, Tensor], carry: Any, actions: Tensor, *rest: Any) -> tuple[Any, ...]:
        before = _transposed(measured)
        carry, obs, reward, done, extras = self.env.transition(
            carry, self.codec.decode(before, actions[:, None]), *rest
        )
        return carry, obs, self.shape_reward(before, reward, extras["final_obs"]), done, extras | {"env_reward": reward}


def _unshaped(obs: Observation, reward: Tensor, next_obs: Observation) -> Tensor:
    return reward


def _features_of(obs: TensorDict) -> TensorDict:
    features: dict[Any, Any] = {"policy": obs["policy"]}
    if (critic := obs.get("critic", None)) is not None:
        features["critic"] = critic
    return TensorDict._new_unsafe(features, batch_size=obs.batch_size, device=obs.device, nested=False)


def _transposed(obs: Observation) -> dict[str, Tensor]:
    """Return the measurements with their axes swapped. A compiled function takes the axis of clusters last."""
    measured = ((name, value) for name, value in obs.items() if name not in ("policy", "critic"))
    return {name: value.T if value.dim() == 2 else value for name, value in measured}
