"""What the training loop asks of an algorithm, and helpers that algorithms share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor

from gpusim.rl.policy import LearnedPolicy
from gpusim.runtime import derive_seed
from gpusim.settings.agent import LearnerSettings

RUN = 10**9  # exploration counts in billionths of the run, whether steps or seconds measure it
SATURATION_PENALTY = 1e-3  # a saturated tanh passes no gradient, and would never recover


class Learner(Protocol):
    """Anything with these gets the logs, checkpoints, resuming and scoring. `AgentEnv.policy` makes the `policy`."""

    policy: LearnedPolicy

    def advance(self, progress: float) -> int:
        """Do one iteration at `progress`, from 0 to 1, and return the transitions it used."""

    def metrics(self) -> dict[str, Tensor]:
        """Scalars to log, still on the device."""

    def state_dict(self) -> dict[str, Any]:
        """Tensors and plain data only, since loading a checkpoint runs no code."""

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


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


@contextmanager
def as_global_stream(generator: torch.Generator) -> Iterator[None]:
    """For code that draws from torch's global stream: lend it a run's own, which can be saved and restored."""
    device = generator.device
    shared = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    callers = shared.get_state()
    shared.set_state(generator.get_state())
    try:
        yield
    finally:
        generator.set_state(shared.get_state())
        shared.set_state(callers)
