"""Gymnasium's `Env` and `VectorEnv`. Importing this module registers an id, such as `gpusim/Easy-v0`, per preset."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from gpusim.adapters import FEATURE_LIMIT, frames
from gpusim.adapters.terms import Terms
from gpusim.commands.api import make_env
from gpusim.common.errors import GpusimError, needs_extra
from gpusim.policy import Policy
from gpusim.settings.env import PRESET_VERSIONS
from gpusim.sim.service import ready_gpus
from gpusim.workloads.shapes import Shape

with needs_extra("gymnasium"):
    import gymnasium
    from gymnasium.spaces import Box, Discrete
    from gymnasium.vector import AutoresetMode, VectorEnv
    from gymnasium.vector.utils import batch_space

__all__ = ["GymEnv", "GymVectorEnv"]

Arrays = dict[str, np.ndarray]
RENDERING = {"render_modes": ["rgb_array"], "render_fps": 10}


class GymVectorEnv(VectorEnv):
    """A vector env over one `ClusterEnv`. `info` holds the measurements, and under `SameStep` the `final_` entries."""

    metadata: dict[str, Any] = {"autoreset_mode": AutoresetMode.SAME_STEP, **RENDERING}  # noqa: RUF012

    def __init__(
        self,
        num_envs: int = 1,
        name: str = "medium",
        device: str = "cpu",
        overrides: Sequence[str] = (),
        workload: Shape | None = None,
        render_mode: str | None = None,
        autoreset_mode: str | AutoresetMode = AutoresetMode.SAME_STEP,
        discrete: bool = False,
    ) -> None:
        if render_mode not in (None, "rgb_array"):
            raise GpusimError(f"render_mode={render_mode!r} is not supported; use 'rgb_array'")
        if getattr(autoreset_mode, "value", autoreset_mode) not in ("SameStep", "NextStep"):
            raise GpusimError(f"autoreset_mode={autoreset_mode!r} is not supported; use 'SameStep' or 'NextStep'")
        self.metadata = self.metadata | {"autoreset_mode": AutoresetMode(autoreset_mode)}
        self.num_envs, self._env = num_envs, make_env(name, num_envs, device, overrides=overrides, workload=workload)
        self._terms, self._obs = Terms(self._env, discrete), self._env.get_observations()
        self._ended = np.zeros(num_envs, bool)  # Under NextStep, the next step of these clusters is a reset.
        self.render_mode, self._history = render_mode, deque[np.ndarray](maxlen=frames.STEPS)
        self.single_observation_space = Box(-FEATURE_LIMIT, FEATURE_LIMIT, self._obs["policy"].shape[1:])
        self.single_action_space = Box(-1.0, 1.0, (1,)) if self._terms.levels is None else Discrete(self._terms.levels)
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, Arrays]:
        """Reset all clusters, or only those in `options["reset_mask"]`, which is bool [num_envs]."""
        super().reset(seed=seed)
        mask = np.asarray((options or {}).get("reset_mask", np.ones(self.num_envs, bool)))
        if mask.shape != (self.num_envs,) or mask.dtype != bool:
            raise GpusimError(f"reset_mask is {mask.dtype} {mask.shape}; pass {self.num_envs} booleans")
        obs = self._env.reset(seed=int(self.np_random.integers(2**62)), where=self._tensor(mask))
        self._ended = self._ended & ~mask
        return self._observe(self._obs.where(self._tensor(self._ended), obs) if self._ended.any() else obs)

    def step(self, actions: Any) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        obs, *outcome, extras = self._env.step(self._terms.deltas(self._obs, self._checked(actions)))
        outcome[0] = self._terms.reward(self._obs, outcome[0], extras["final_obs"])
        reward, done, truncated = (_array(each) for each in (*outcome, extras["time_outs"]))
        finals: dict[str, Any] = {}
        cost = {"cost": _array(extras["cost"]), "_cost": np.ones_like(done)} if "cost" in extras else {}
        if self.metadata["autoreset_mode"] == AutoresetMode.NEXT_STEP:
            obs = extras["final_obs"]
            if self._ended.any():  # The step that these clusters took is thrown away.
                ended = self._tensor(self._ended)
                obs = self._env.reset(where=ended).where(ended, obs)
                reward[self._ended] = done[self._ended] = truncated[self._ended] = 0
                if cost:
                    cost["cost"][self._ended] = 0
            self._ended = done.copy()
        elif done.any():
            final_features, final_info = self._split(extras["final_obs"])
            finals = {
                "final_obs": final_features,
                "_final_obs": done,
                "final_info": final_info | cost,
                "_final_info": done,
            }
        features, measurements = self._observe(obs)
        return features, reward, done & ~truncated, truncated, measurements | cost | finals

    def render(self) -> tuple[np.ndarray, ...] | None:
        """Return a picture for each cluster, which shows the last 100 steps of its episode."""
        if self.render_mode is None or not self._history:
            return None
        history, ages = np.stack(self._history, 1), _array(self._obs["time_step"])
        return tuple(frames.draw(steps[-1 - age :]) for steps, age in zip(history, ages, strict=True))

    def policy(self, actor: Callable[[np.ndarray], Any]) -> Policy:
        """Return a policy for `gpusim.score`. `actor` maps features [rows, F] to an action for each row.

        An actor with a memory needs `reset(starts)`, which is told before every call which rows start an episode.
        """
        return self._terms.policy(actor, _array)

    def _checked(self, actions: Any) -> torch.Tensor:
        actions, levels = np.array(actions, np.float32), self._terms.levels
        is_valid = np.isfinite(actions) if levels is None else np.isin(actions, np.arange(levels))
        if actions.size != self.num_envs or not is_valid.all():
            wanted = "finite number(s) in [-1, 1]" if levels is None else f"whole number(s) from 0 to {levels - 1}"
            raise GpusimError(f"got actions of shape {actions.shape}; pass {self.num_envs} {wanted}")
        return self._tensor(actions)

    def _observe(self, obs: Any) -> tuple[np.ndarray, Arrays]:
        self._obs = obs
        if self.render_mode is not None:
            lines = (
                self._env.spec.model.service.load(self._env.params.job_work, obs),
                obs["active_gpus"],
                ready_gpus(obs),
                obs["queue_size"],
            )
            self._history.append(np.stack([_array(line) for line in lines], 1))
        return self._split(obs)

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, device=self._env.device)

    def _split(self, obs: Any) -> tuple[np.ndarray, Arrays]:
        info = {name: _array(value) for name, value in obs.items()}
        features = info.pop("policy")
        return features, info | {f"_{name}": np.ones(self.num_envs, bool) for name in info}


class GymEnv(gymnasium.Env):
    """A Gymnasium env of one cluster. `info` holds the measurements."""

    metadata = RENDERING

    def __init__(self, name: str = "medium", **settings: Any) -> None:
        self._batch = GymVectorEnv(1, name, **settings, autoreset_mode=AutoresetMode.SAME_STEP)
        self.render_mode = self._batch.render_mode
        self.observation_space = self._batch.single_observation_space
        self.action_space = self._batch.single_action_space

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[np.ndarray, Arrays]:
        super().reset(seed=seed)
        self._batch.np_random = self.np_random
        features, info = self._batch.reset()
        return features[0], _first(info)

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, Arrays]:
        features, reward, terminated, truncated, info = self._batch.step(action)
        features, info = info.get("final_obs", features), info.get("final_info", info)
        return features[0], float(reward[0]), bool(terminated[0]), bool(truncated[0]), _first(info)

    def render(self) -> Any:
        pictures = self._batch.render()
        return pictures and pictures[0]

    def policy(self, actor: Callable[[np.ndarray], Any]) -> Policy:
        """Return a policy for `gpusim.score`, as `GymVectorEnv.policy` does. The actor is shown batches."""
        return self._batch.policy(actor)


def _array(values: torch.Tensor) -> np.ndarray:
    """Return a NumPy copy, which a wrapper may change freely."""
    return values.cpu().numpy().copy()


def _first(info: Arrays) -> Arrays:
    return {name: values[0] for name, values in info.items() if not name.startswith("_")}


for _name, _version in PRESET_VERSIONS.items():
    gymnasium.register(
        f"gpusim/{_name.title().replace('_', '')}-v{_version - 1}",  # Gymnasium counts versions from 0.
        f"{__name__}:GymEnv",
        vector_entry_point=f"{__name__}:GymVectorEnv",
        kwargs={"name": _name},
    )
