"""Demonstration files: measurements and GPU deltas as plain NumPy arrays. docs/demonstrations.md has the format."""

import math
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusim.agents.collect import collect
from gpusim.agents.learner import Task
from gpusim.buffer import ReplayBuffer
from gpusim.errors import GpusimError, log
from gpusim.files import atomic_write, check_version
from gpusim.policy import Policy
from gpusim.sim.env import ClusterEnv
from gpusim.sim.params import Params
from gpusim.sim.service import Observation
from gpusim.sim.state import features

VERSION = 1
_OUTCOMES = ("rewards", "dones", "time_outs")


@dataclass(frozen=True)
class Demonstrations:
    """Every tensor is [steps, clusters, ...]."""

    obs: dict[str, Tensor]
    actions: Tensor  # GPU deltas
    next_obs: dict[str, Tensor]  # may be empty
    outcomes: dict[str, Tensor]  # any of rewards, dones and time_outs

    @property
    def has_outcomes(self) -> bool:
        return bool(self.next_obs) and "rewards" in self.outcomes

    @classmethod
    def record(cls, env: ClusterEnv, policy: Policy, steps: int) -> "Demonstrations":
        def act(obs: Observation) -> tuple[Tensor, Tensor]:
            deltas = policy(obs).reshape(-1).float().round()
            return deltas, deltas

        env.reset()
        obs, deltas, next_obs, *outcomes = collect(env, act, steps)
        env.raise_if_bad_input()
        del obs["policy"], next_obs["policy"]  # a file holds measurements, from which any release can derive features
        return cls(obs, deltas, next_obs, dict(zip(_OUTCOMES, outcomes, strict=True)))

    def save(self, path: Path) -> None:
        tensors = {"actions": self.actions, **self.outcomes, **self.obs}
        tensors |= {f"next_{key}": value for key, value in self.next_obs.items()}
        arrays: dict[str, Any] = {key: value.cpu().numpy() for key, value in tensors.items()}
        with atomic_write(path) as file:
            np.savez_compressed(file, version=VERSION, **arrays)

    @classmethod
    def load(cls, path: Path, env: ClusterEnv) -> "Demonstrations":
        arrays = _read_arrays(path)
        check_version(path, arrays.pop("version", np.array(VERSION)).tolist(), VERSION)
        if "actions" not in arrays or arrays["actions"].size == 0 or arrays["actions"].ndim not in (1, 2):
            raise GpusimError(f"{path} needs an array 'actions' of GPU deltas, shaped [steps] or [steps, clusters]")
        shape = arrays["actions"].shape
        example: dict[str, Any] = env.get_observations().exclude("policy").to_dict()

        def tensor(name: str, each: tuple[int, ...] = ()) -> Tensor:
            array = arrays[name]
            if array.shape != (*shape, *each) or array.dtype.kind not in "biuf":
                raise GpusimError(
                    f"{path}: '{name}' is {array.dtype} {array.shape}; save numbers shaped {shape + each}"
                )
            if np.isnan(array).any() or (np.isinf(array).any() and not name.endswith("current_budget")):
                raise GpusimError(f"{path}: '{name}' holds NaN or infinity; remove those steps")
            return torch.as_tensor(array.astype(np.float64), device=env.device).reshape(shape[0], -1, *each)

        def group(prefix: str) -> dict[str, Tensor]:
            given = {
                key: tensor(prefix + key, like.shape[1:]) for key, like in example.items() if prefix + key in arrays
            }
            if prefix and not given:
                return {}
            obs = _complete(env.model.params, given)
            if missing := [prefix + key for key in example if key not in obs]:
                raise GpusimError(f"{path} lacks {', '.join(missing)}; add them, or use the env it was recorded on")
            return {key: obs[key].to(like.dtype) for key, like in example.items()}

        outcomes = {name: tensor(name).float() for name in _OUTCOMES if name in arrays}
        return cls(group(""), tensor("actions").float(), group("next_"), outcomes)

    def add_to(self, buffer: ReplayBuffer, task: Task) -> None:
        """Write in the agent's terms, re-cut to the buffer's number of envs."""
        params, actions = task.env.model.params, task.codec.encode(self.obs, self.actions)
        if (beyond := float((actions.abs() > 1.001).float().mean())) > 0.01:
            log.warning(f"{beyond:.0%} of the demonstrated actions are beyond agent.reach and were clipped; raise it")
        zeros = torch.zeros_like(self.actions)
        dones, time_outs = (self.outcomes.get(name, zeros).bool() for name in ("dones", "time_outs"))
        time_outs[-1] |= ~dones[-1]  # clusters are laid end to end, and no return may run from one into the next
        dones[-1] = True

        def recut(values: Tensor) -> Tensor:
            line = values.transpose(0, 1).flatten(0, 1)
            steps = math.ceil(len(line) / buffer.num_envs)
            index = torch.arange(steps * buffer.num_envs, device=line.device) % len(line)
            return line[index].unflatten(0, (buffer.num_envs, steps)).transpose(0, 1)

        next_obs, rewards = None, None
        if self.has_outcomes:
            next_obs = {"policy": recut(features(params, self.next_obs))}
            rewards = recut(task.shape_reward(self.obs, self.outcomes["rewards"], self.next_obs))
        obs = {"policy": recut(features(params, self.obs))}
        buffer.add_bulk(obs, recut(actions.clamp(-1, 1)), next_obs, rewards, recut(dones), time_outs=recut(time_outs))


def _complete(params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
    if not {"queue_size", "incoming_jobs"} <= set(logged):
        return logged
    if not params.has_budget:
        logged = {"current_budget": torch.full_like(logged["queue_size"], torch.inf)} | logged
    return params.view.complete(params, logged)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise GpusimError(f"there is no file {path}; write one with `gpusim record out={path}`")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error):
        raise GpusimError(f"{path} is not an intact .npz of plain arrays; save it with numpy.savez") from None
