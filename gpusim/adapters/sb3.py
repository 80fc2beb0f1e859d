"""Stable-Baselines3's `VecEnv`, over one batched env."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpusim.common.errors import GpusimError, needs_extra
from gpusim.policy import Policy
from gpusim.workloads.shapes import Shape

with needs_extra("sb3", "stable_baselines3"):
    from stable_baselines3.common.base_class import BaseAlgorithm
    from stable_baselines3.common.vec_env import VecEnv
    from stable_baselines3.common.vec_env.base_vec_env import VecEnvIndices

from gpusim.adapters.gymnasium import GymVectorEnv  # The extra sb3 brings Gymnasium too, so its error comes first.

__all__ = ["SB3VecEnv"]


class SB3VecEnv(VecEnv):
    """`num_envs` clusters of the env `name`. Each cluster's `info` holds its measurements before any reset."""

    def __init__(
        self,
        name: str,
        num_envs: int,
        discrete: bool = False,
        overrides: Sequence[str] = (),
        *,
        device: str = "cpu",
        workload: Shape | None = None,
        render_mode: str | None = None,
    ) -> None:
        self._batch = GymVectorEnv(num_envs, name, device, overrides, workload, render_mode, discrete=discrete)
        super().__init__(num_envs, self._batch.single_observation_space, self._batch.single_action_space)
        self._returns, self._actions = np.zeros(num_envs), np.zeros(0)

    def reset(self) -> np.ndarray:
        features, info = self._batch.reset(seed=self._seeds[0])  # All clusters share one random stream.
        self._reset_seeds()
        self._reset_options()
        self.reset_infos, self._returns = _by_cluster(info), np.zeros(self.num_envs)
        return features

    def step_async(self, actions: np.ndarray) -> None:
        self._actions = actions

    def step_wait(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, list[dict[str, Any]]]:
        features, rewards, terminated, truncated, info = self._batch.step(self._actions)
        infos, dones = _by_cluster(info.get("final_info", info)), terminated | truncated
        self._returns += rewards
        for each, is_truncated in zip(infos, truncated.tolist(), strict=True):
            each["TimeLimit.truncated"] = is_truncated
        for index in dones.nonzero()[0]:
            episode = {"r": float(self._returns[index]), "l": int(infos[index]["time_step"])}
            infos[index] |= {"terminal_observation": info["final_obs"][index], "episode": episode}
        self._returns[dones] = 0
        return features, rewards, dones, infos

    def policy(self, model: Any) -> Policy:
        """Return a trained model's deterministic actions as a policy for `gpusim.score`.

        A function from features to actions may stand in for the model.
        """
        return self._batch.policy(_Predictor(model) if hasattr(model, "predict") else model)

    def get_images(self) -> Sequence[np.ndarray | None]:
        return self._batch.render() or [None] * self.num_envs

    def close(self) -> None:
        self._batch.close()

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Any]:
        return [getattr(self._batch, attr_name) for _ in self._get_indices(indices)]

    def set_attr(self, attr_name: str, value: Any, indices: VecEnvIndices = None) -> None:
        raise GpusimError("the clusters are one batch, with no attributes of their own; use overrides=")

    def env_method(self, method_name: str, *args: Any, indices: VecEnvIndices = None, **kwargs: Any) -> list[Any]:
        raise GpusimError("the clusters are one batch, with no methods of their own; call those of the VecEnv")

    def env_is_wrapped(self, wrapper_class: type, indices: VecEnvIndices = None) -> list[bool]:
        return [False for _ in self._get_indices(indices)]


class _Predictor:
    """This actor calls a model's `predict` through any `VecNormalize` that it has, and carries a recurrent state."""

    def __init__(self, model: Any) -> None:
        self._normaliser = model.get_vec_normalize_env() if isinstance(model, BaseAlgorithm) else None
        self._model, self._state, self._starts = model, None, np.zeros(0, bool)

    def reset(self, starts: np.ndarray) -> None:
        self._starts, self._state = starts, None if starts.all() else self._state

    def __call__(self, features: Any) -> np.ndarray:
        features = features if self._normaliser is None else self._normaliser.normalize_obs(features)
        actions, self._state = self._model.predict(features, self._state, self._starts, deterministic=True)
        return actions


def _by_cluster(info: dict[str, np.ndarray]) -> list[dict[str, Any]]:
    names = [name for name in info if not name.startswith("_")]
    return [dict(zip(names, row, strict=True)) for row in zip(*(info[name] for name in names), strict=True)]
