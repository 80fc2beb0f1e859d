"""What the training loop asks of an algorithm, and what it gives one."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from gpusim.policy.codec import Codec
from gpusim.policy.learned import LearnedPolicy
from gpusim.runtime import Runtime, derive_seed
from gpusim.settings.agent import LearnerSettings
from gpusim.sim.env import ClusterEnv
from gpusim.sim.view import Shaping

RUN = 10**9  # exploration counts in billionths of the run, whether steps or seconds measure it
SATURATION_PENALTY = 1e-3  # a saturated tanh passes no gradient, and would never recover


class Learner(Protocol):
    policy: LearnedPolicy

    def advance(self, progress: float) -> int:
        """Do one iteration at `progress`, from 0 to 1, and return the transitions it used."""

    def metrics(self) -> dict[str, Tensor]:
        """Scalars to log, still on the device."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


@dataclass(frozen=True)
class Task:
    """An env in the terms that agents learn in."""

    env: ClusterEnv
    codec: Codec
    shape_reward: Shaping  # for learning only: every reported figure uses the env's own reward
    discount: float
    num_features: int
    runtime: Runtime
    seed: int

    @classmethod
    def of(cls, env: ClusterEnv, settings: LearnerSettings, runtime: Runtime, seed: int) -> "Task":
        params = env.model.params
        horizon = 20 + 2 * params.supply.cold_start  # a decision shows its worth within a couple of cold starts
        discount = 1 - 1 / horizon if settings.discount is None else settings.discount
        num_features = env.get_observations()["policy"].shape[-1]
        codec, shaping = Codec.of(env.model, settings.reach), params.view.shaping(params)
        return cls(env, codec, shaping, discount, num_features, runtime, seed)


def between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(progress, 1.0)


def learning_rate_share(settings: LearnerSettings, progress: float) -> float:
    return between(1.0, settings.final_learning_rate_share, progress)


@contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    """Networks built inside get weights from `seed`, and the caller's global stream is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        yield
