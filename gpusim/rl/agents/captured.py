"""An off-policy iteration as one CUDA graph: act, step the env, store the transition, sample and update."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from gpusim.rl.agents.compiled_agent import CompiledAgent
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.buffer import ReplayBuffer
from gpusim.runtime.graphs import Graph, copy_tensors
from gpusim.runtime.trees import map_tensors, tensors_in
from gpusim.sim.source import Draws

Iteration = Callable[[Tensor, Draws], tuple[Tensor, Tensor]]  # It returns the next features and the TD errors.


class CapturedIteration:
    """An iteration as a CUDA graph. A graph repeats no Python, so all that changes lies in tensors that it overwrites.

    The env's draws are made before each launch, because a graph cannot hold the skip that keeps torch's Poisson draws
    independent on CUDA. The classic presets draw many steps at once, and so pay nothing for that.
    """

    def __init__(self, iteration: Iteration, task: AgentEnv, agent: CompiledAgent, buffer: ReplayBuffer) -> None:
        self._iteration, self._task, self._agent = iteration, task, agent
        self._generators = [agent.generator, buffer.generator]
        self._graphs: dict[int, Graph] = {}
        self._state: Any = None
        self._draws: Any = None

    def __call__(self, features: Tensor, draws: Draws) -> tuple[Tensor, Tensor]:
        task, agent, updates = self._task, self._agent, self._agent.updates
        if self._state is None:
            self._state, self._draws = map_tensors(Tensor.clone, ((task.snapshot, features), draws))
        elif features is not self._state[1] or task.env.snapshot is not self._state[0][0]:
            copy_tensors(self._state, (task.snapshot, features))  # The env was loaded or reset since the last call.
        copy_tensors(self._draws, draws)
        if (phase := updates % agent.update_cycle) not in self._graphs:
            self._graphs[phase] = Graph(self._in_place, task.device, self._generators)
        try:
            td_errors = self._graphs[phase]()
        finally:  # A capture that fails has done nothing on the device.
            task.snapshot, agent.updates = self._state[0], updates
        agent.updates += agent.settings.updates_per_step
        return self._state[1], td_errors

    def _in_place(self) -> Tensor:
        self._task.snapshot = self._state[0]
        features, td_errors = self._iteration(self._state[1], self._draws)
        old = {each.untyped_storage().data_ptr() for each in tensors_in(self._state)}

        def unshared(new: Tensor, target: Tensor) -> Tensor:
            """Clone a new tensor if it is a view of another old one, which the copy would overwrite."""
            return new.clone() if new is not target and new.untyped_storage().data_ptr() in old else new

        copy_tensors(self._state, map_tensors(unshared, (self._task.snapshot, features), self._state))
        return td_errors
