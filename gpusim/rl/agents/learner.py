"""The interface between the training loop and an algorithm, and helpers that algorithms share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from gpusim.rl.policy import LearnedPolicy
from gpusim.runtime import derive_seed
from gpusim.settings.agent import LearnerSettings

RUN = 10**9  # Exploration counts in billionths of the run, whether steps or seconds measure the run.
SATURATION_PENALTY = 1e-3  # A saturated tanh passes no gradient, and without a penalty would never recover.


class Learner(Protocol):
    """The members that an algorithm needs to be logged, saved, resumed and scored. `AgentEnv.policy` makes `policy`."""

    policy: LearnedPolicy

    def advance(self, progress: float) -> int:
        """Do one iteration at `progress`, from 0 to 1, and return the transitions it used."""

    def metrics(self) -> dict[str, Tensor]:
        """Return the scalars to log, still on the device."""

    def state_dict(self) -> dict[str, Any]:
        """Return the state as tensors and plain data only, since loading a checkpoint runs no code."""

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


def between(start: float, end: float, progress: float) -> float:
    return start + (end - start) * min(progress, 1.0)


def learning_rate_share(settings: LearnerSettings, progress: float) -> float:
    return between(1.0, settings.final_learning_rate_share, progress)


@contextmanager
def seeded_weights(seed: int) -> Iterator[None]:
    """Seed the weights of the networks that are built inside, and leave the caller's global stream as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(seed, "weights"))
        yield


@contextmanager
def as_global_stream(generator: torch.Generator) -> Iterator[None]:
    """Make `generator` torch's global stream for a while, so that what draws from it can be saved and resumed."""
    device = generator.device
    shared = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    callers = shared.get_state()
    shared.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(shared.get_state())
        shared.set_state(callers)
