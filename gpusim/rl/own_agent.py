"""The wrapper around a learner that runs a user's own agent or buffer, which `_target_` names."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import Learner, as_global_stream
from gpusim.rl.policy import LearnedPolicy

METHODS = ("advance", "metrics", "state_dict", "load_state_dict")
PLAIN = (str, bytes, int, float, bool, type(None))


class OwnLearner:
    """A wrapper that checks a user's learner, and seeds and saves torch's global stream, which it may draw from."""

    def __init__(self, task: AgentEnv, target: str, build: Callable[[], Learner]) -> None:
        self._target, self._generator = target, task.runtime.generator(task.seed, "global")
        with as_global_stream(self._generator):
            self.learner = learner = build()
        missing = [name for name in METHODS if not callable(getattr(learner, name, None))]
        if not isinstance(getattr(learner, "policy", None), LearnedPolicy):
            missing.append("policy = env.policy(actor)")
        if missing:
            raise GpusimError(
                f"{target} is no gpusim.OffPolicyAgent, and as a gpusim.Learner lacks {missing[0]}; add it"
            )
        if learner.policy.has_memory:  # Scoring shares the actor, and so would overwrite the memories of training.
            raise GpusimError(
                f"the actor of {target} keeps state between calls, which training does not support; "
                "make its actions depend on its features alone"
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
        """Refuse all but tensors and plain data, since anything else could be saved but never loaded."""
        if isinstance(value, dict | list | tuple):
            for each in value.values() if isinstance(value, dict) else value:
                self._require_plain(each)
        elif not isinstance(value, Tensor) and type(value) not in PLAIN:
            raise GpusimError(
                f"the state of {self._target} holds a {type(value).__name__}; keep only tensors and plain data in it"
            )
