"""A user's own agent and buffer, named by `_target_`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.common.plugins import construct
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import Learner, as_global_stream
from gpusim.rl.buffer import ReplayBuffer
from gpusim.rl.policy import LearnedPolicy
from gpusim.settings.agent import BufferSettings

METHODS = ("advance", "metrics", "state_dict", "load_state_dict")
PLAIN = (Tensor, str, bytes, int, float, bool, type(None))


def build_buffer(task: AgentEnv, settings: BufferSettings, example: dict[str, Tensor]) -> ReplayBuffer:
    """The seed is set afterwards, so that a subclass's constructor need not take one."""
    arguments = (task.num_envs, settings.capacity, example, (1,), task.device)
    buffer = ReplayBuffer(*arguments) if settings.plugin is None else construct(settings.plugin, *arguments)
    if not isinstance(buffer, ReplayBuffer):
        raise GpusimError(f"buffer._target_ gives a {type(buffer).__name__}; name a subclass of gpusim.ReplayBuffer")
    buffer.generator.manual_seed(task.runtime.seed_for(task.seed, "buffer"))
    return buffer


class OwnLearner:
    """Code of the user's own may draw from torch's global stream. This seeds that stream, and saves it with the run."""

    def __init__(self, task: AgentEnv, target: str, build: Callable[[], Learner]) -> None:
        self._target, self._generator = target, task.runtime.generator(task.seed, "global")
        with as_global_stream(self._generator):
            self.learner = learner = build()
        missing = [name for name in METHODS if not callable(getattr(learner, name, None))]
        missing += ["policy = env.policy(actor)"] * (not isinstance(getattr(learner, "policy", None), LearnedPolicy))
        if missing:
            raise GpusimError(
                f"{target} is no gpusim.OffPolicyAgent, and as a gpusim.Learner lacks {missing[0]}; add it"
            )
        self.policy = learner.policy

    def advance(self, progress: float) -> int:
        with as_global_stream(self._generator):
            transitions = self.learner.advance(progress)
        if not isinstance(transitions, int) or transitions < 1:
            raise GpusimError(f"{self._target}.advance returned {transitions!r}; return the transitions that it used")
        return transitions

    def metrics(self) -> dict[str, Tensor]:
        return self.learner.metrics()

    def state_dict(self) -> dict[str, Any]:
        state = self.learner.state_dict()
        self._require_plain(state)
        return {"own": state, "generator": self._generator.get_state()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        try:
            self.learner.load_state_dict(saved["own"])
        except (KeyError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:200]
            raise GpusimError(f"{self._target} cannot load the run's state ({reason}); restore its code") from None
        self._generator.set_state(saved["generator"])

    def _require_plain(self, value: Any) -> None:
        """Anything else could be saved, and then never loaded."""
        if isinstance(value, dict | list | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                self._require_plain(each)
        elif not isinstance(value, torch.Tensor) and type(value) not in PLAIN:
            raise GpusimError(
                f"the state of {self._target} holds a {type(value).__name__}; keep only tensors and plain data in it"
            )
