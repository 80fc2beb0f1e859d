"""Gymnasium's `Env` and `VectorEnv`. Importing this module registers `gpusim/Easy-v0` and the other ids."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpusim.adapters import FEATURE_LIMIT
from gpusim.api import make_env
from gpusim.errors import GpusimError, needs_extra
from gpusim.policy.codec import Codec
from gpusim.workloads.shapes import Shape

with needs_extra("gymnasium"):
    import gymnasium
    from gymnasium.spaces import Box
    from gymnasium.vector import AutoresetMode, VectorEnv
    from gymnasium.vector.utils import batch_space

__all__ = ["GymEnv", "GymVectorEnv"]

Arrays = dict[str, np.ndarray]


class GymVectorEnv(VectorEnv):
    """One batched `ClusterEnv`. `info` holds the measurements; where a cluster has reset, also the `final_` entries."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP, "render_modes": []}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        name: str = "medium",
        device: str = "cpu",
        overrides: Sequence[str] = (),
        workload: Shape | None = None,
        render_mode: None = None,
    ) -> None:
        if render_mode is not None:
            raise GpusimError("a cluster has nothing to draw; remove render_mode")
        self.num_envs, self._env = num_envs, make_env(name, num_envs, device, overrides=overrides, workload=workload)
        self._codec, self._obs = Codec.of(self._env.model), self._env.get_observations()
        self.single_observation_space = Box(-FEATURE_LIMIT, FEATURE_LIMIT, self._obs["policy"].shape[1:])
        self.single_action_space = Box(-1.0, 1.0, (1,))
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, Arrays]:
        super().reset(seed=seed)
        self._obs = self._env.reset(seed=int(self.np_random.integers(2**62)))
        return self._split(self._obs)

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions = np.array(actions, np.float32)
        if actions.size != self.num_envs or not np.isfinite(actions).all():
            raise GpusimError(f"got actions of shape {actions.shape}; pass {self.num_envs} finite number(s) in [-1, 1]")
        deltas = self._codec.decode(self._obs, torch.as_tensor(actions.reshape(-1, 1), device=self._env.device))
        self._obs, *outcome, extras = self._env.step(deltas)
        reward, done, truncated = (_array(each) for each in (*outcome, extras["time_outs"]))
        features, measurements = self._split(self._obs)
        info: dict[str, Any] = dict(measurements)
        if done.any():
            final_features, final_info = self._split(extras["final_obs"])
            info |= {"final_obs": final_features, "_final_obs": done, "final_info": final_info, "_final_info": done}
        return features, reward, done & ~truncated, truncated, info

    def _split(self, obs: Any) -> tuple[np.ndarray, Arrays]:
        info = {name: _array(value) for name, value in obs.items()}
        features = info.pop("policy")
        return features, info | {f"_{name}": np.ones(self.num_envs, bool) for name in info}


class GymEnv(gymnasium.Env):
    """One cluster. `info` holds its measurements."""

    def __init__(self, name: str = "medium", **settings: Any) -> None:
        self._batch = GymVectorEnv(1, name, **settings)
        self.observation_space, self.action_space = (
            self._batch.single_observation_space,
            self._batch.single_action_space,
        )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, Arrays]:
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        features, info = self._batch.reset()
        return features[0], _first(info)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Arrays]:
        features, reward, terminated, truncated, info = self._batch.step(action)
        features, info = info.get("final_obs", features), info.get("final_info", info)
        return features[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), _first(info)


def _array(values: torch.Tensor) -> np.ndarray:
    """A copy, so that a wrapper may change it."""
    return values.cpu().numpy().copy()


def _first(info: Arrays) -> Arrays:
    return {name: values[0] for name, values in info.items() if not name.startswith("_")}


for _name in ("easy", "medium", "hard", "inference", "batch"):
    gymnasium.register(
        f"gpusim/{_name.title()}-v0",
        f"{__name__}:GymEnv",
        vector_entry_point=f"{__name__}:GymVectorEnv",
        kwargs={"name": _name},
    )
