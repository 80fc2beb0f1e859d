"""Demonstration files hold measurements and GPU deltas as NumPy arrays. See docs/reference/file-formats.md."""

import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from gpusim.common.errors import GpusimError, as_argument, log
from gpusim.common.files import atomic_write, check_version
from gpusim.policy import Policy
from gpusim.rl.agents.collect import collect
from gpusim.rl.agents.env import AgentEnv
from gpusim.runtime.trees import map_tensors
from gpusim.sim.env import ClusterEnv
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec
from gpusim.sim.state import NO_BUDGET, features
from gpusim.storage.migrations import demonstrations_from_v1

VERSION = 2
_OUTCOMES = ("rewards", "dones", "time_outs")
# `next_` + `ready_gpus` is the name of an array already, so this measurement is stored under another name.
_STORED_AS = {"next_ready_gpus": "soon_ready_gpus"}


@dataclass(frozen=True)
class Demonstrations:
    """The recorded steps of a policy. Every tensor is [steps, clusters, ...]."""

    obs: dict[str, Tensor]
    actions: Tensor  # GPU deltas
    next_obs: dict[str, Tensor]  # the observations after each step, or an empty dict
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
        del obs["policy"], next_obs["policy"]  # Any release can derive its features from the measurements.
        return cls(obs, deltas, next_obs, dict(zip(_OUTCOMES, outcomes, strict=True)))

    def save(self, path: Path, is_new: bool = False) -> None:
        tensors = [("actions", self.actions), *self.outcomes.items()]
        for prefix, obs in (("", self.obs), ("next_", self.next_obs)):
            tensors += [(_name(prefix, key), value) for key, value in obs.items()]
        arrays: dict[str, Any] = {name: value.cpu().numpy() for name, value in tensors}
        if len(arrays) < len(tensors):
            raise ValueError("two arrays of a recording have one name; add the measurement to _STORED_AS")
        with atomic_write(path, is_new) as file:
            np.savez_compressed(file, version=VERSION, **arrays)

    @classmethod
    def load(cls, path: Path, env: ClusterEnv) -> "Demonstrations":
        arrays = _read_arrays(path)
        check_version(path, version := arrays.pop("version", np.array(1)).tolist(), VERSION)
        if "actions" not in arrays or arrays["actions"].size == 0 or arrays["actions"].ndim not in (1, 2):
            raise GpusimError(f"{path} needs an array 'actions' of GPU deltas, shaped [steps] or [steps, clusters]")
        shape = arrays["actions"].shape
        example: dict[str, Any] = env.get_observations().exclude("policy").to_dict()
        if version == 1 and "next_ready_gpus" in example and "soon_ready_gpus" not in arrays:
            arrays = demonstrations_from_v1(arrays, str(path))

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
            names = {key: _name(prefix, key) for key in example}
            given = {key: tensor(name, example[key].shape[1:]) for key, name in names.items() if name in arrays}
            if prefix and not given:
                return {}
            obs = _complete(env.spec, given)
            if missing := [name for key, name in names.items() if key not in (*obs, "critic")]:
                raise GpusimError(f"{path} lacks {', '.join(missing)}; add them, or use the env it was recorded on")
            return {key: obs[key].to(like.dtype) for key, like in example.items() if key in obs}

        outcomes = {name: tensor(name).float() for name in _OUTCOMES if name in arrays}
        return cls(group(""), tensor("actions").float(), group("next_"), outcomes)

    def for_env(self, env: ClusterEnv) -> dict[str, Any]:
        """Return the arguments of `add_bulk` in the env's terms: whole observations, GPU deltas and its own rewards."""

        def whole(obs: dict[str, Tensor]) -> dict[str, Tensor] | None:
            return _with_critic(env, obs | {"policy": _features(env.spec, obs)}, obs) if obs else None

        return self._flat(whole(self.obs), self.actions[..., None], whole(self.next_obs), self.outcomes.get("rewards"))

    def for_agent(self, task: AgentEnv) -> dict[str, Any]:
        """Return the arguments of `add_bulk` in the agent's terms: features, actions in [-1, 1] and shaped rewards."""
        spec, actions = task.env.spec, task.codec.encode(self.obs, self.actions)
        if (beyond := float((actions.abs() > 1.001).float().mean())) > 0.01:
            log.warning(f"{beyond:.0%} of the demonstrated actions are beyond agent.reach and were clipped; raise it")
        obs, next_obs, rewards = _with_critic(task.env, {"policy": _features(spec, self.obs)}, self.obs), None, None
        if self.has_outcomes:
            next_obs = _with_critic(task.env, {"policy": _features(spec, self.next_obs)}, self.next_obs)
            rewards = task.shape_reward(self.obs, self.outcomes["rewards"], self.next_obs)
        return self._flat(obs, actions.clamp(-1, 1), next_obs, rewards)

    def _flat(self, obs: Any, actions: Tensor, next_obs: Any, rewards: Tensor | None) -> dict[str, Any]:
        """Lay the clusters end to end. Each ends in a time-out, so that no return runs from one into the next."""
        zeros = torch.zeros_like(self.actions)
        dones, time_outs = (self.outcomes.get(name, zeros).bool() for name in ("dones", "time_outs"))
        time_outs[-1] |= ~dones[-1]
        dones[-1] = True
        fields = {"obs": obs, "actions": actions, "next_obs": next_obs, "rewards": rewards, "dones": dones}
        return map_tensors(lambda values: values.transpose(0, 1).flatten(0, 1), fields | {"time_outs": time_outs})


def load_demonstrations(path: str | Path, env: ClusterEnv | AgentEnv) -> dict[str, Any]:
    """Read a demonstration file as the keywords of `ReplayBuffer.add_bulk`, each [N, ...], in the terms of `env`."""
    path = Path(path).expanduser()
    if isinstance(env, AgentEnv):
        return Demonstrations.load(path, env.env).for_agent(env)
    if not isinstance(env, ClusterEnv):
        raise GpusimError("load_demonstrations needs the env that they are for; pass one from gpusim.make_env")
    return Demonstrations.load(path, env).for_env(env)


def _name(prefix: str, key: str) -> str:
    return prefix + _STORED_AS.get(key, key)


def _features(spec: EnvSpec, obs: Observation) -> Tensor:
    return features(spec.model, spec.params._replace(**spec.listed), obs)


def _with_critic(env: ClusterEnv, obs: dict[str, Tensor], recorded: Observation) -> dict[str, Tensor]:
    """Add the critic's features, if the env shows them. Those that were hidden and not recorded are 0."""
    if not env.has_critic:
        return obs
    hidden = env.get_observations()["critic"].shape[-1] - obs["policy"].shape[-1]
    return obs | {"critic": recorded["critic"] if "critic" in recorded else pad(obs["policy"], (0, hidden))}


def _complete(spec: EnvSpec, logged: dict[str, Tensor]) -> dict[str, Tensor]:
    """Add the measurements that can be derived from those in the file."""
    if not {"queue_size", "incoming_jobs"} <= set(logged):
        return logged
    if not spec.model.has_budget:
        logged = {"current_budget": torch.full_like(logged["queue_size"], NO_BUDGET)} | logged
    return spec.model.view.complete(spec.params, logged)


def _read_arrays(path: Path) -> dict[str, np.ndarray]:
    if not path.is_file():
        raise GpusimError(f"there is no file {path}; write one with `gpusim record {as_argument('out', path)}`")
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error):
        raise GpusimError(f"{path} is not an intact .npz of plain arrays; save it with numpy.savez") from None
