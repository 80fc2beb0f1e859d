"""Back-propagation through the simulator: the fluid's cost has an exact gradient, so no critic has to estimate it."""

import copy
from typing import Any

import torch
from torch import Tensor, nn

from gpusim.agents.learner import SATURATION_PENALTY, Task, learning_rate_share, seeded_weights
from gpusim.errors import GpusimError
from gpusim.networks import Adam
from gpusim.policy.learned import Actor, Architecture, LearnedPolicy
from gpusim.runtime.memory import require_memory
from gpusim.settings.agent import BPTTSettings
from gpusim.sim.observation import margin_gpus, observe
from gpusim.sim.source import Source
from gpusim.sim.state import State, initial_state, reset_where
from gpusim.sim.step import step
from gpusim.workloads.workload import Demand

LARGEST_SLOPE = 3000.0  # in GPU-steps per margin; a feedback loop can blow up the gradient of a rare window


class BPTTLearner:
    """Fleets run on and on through the fit part, and each iteration differentiates the cost of the next window.

    A GPU is paid for a cold start before it serves, so a window's last decisions would show only their cost. They are
    simulated, for the sake of the earlier ones, and not learned from.
    """

    def __init__(self, task: Task, settings: BPTTSettings) -> None:
        env = task.env
        if env.model.params.requests is None:
            raise GpusimError("agent=bptt needs the fluid model of env=inference; for this env choose agent=dqn")
        self.task, self.settings = task, settings
        with seeded_weights(task.seed):
            self.actor = Actor(Architecture(task.num_features, 1, settings.hidden, "tanh")).to(env.device)
        self.optimiser = Adam(self.actor.parameters(), settings.learning_rate)
        self.policy = LearnedPolicy(self.actor, task.codec)
        self._frozen = copy.deepcopy(self.actor).requires_grad_(False)
        self._trained = nn.ModuleList([self.actor, self.optimiser])
        self._source = Source(env.model, env.num_envs, task.runtime.generator(task.seed, "agent"), env.device)
        self._drawn = self._source.restart().drawn  # a fleet keeps its draw of the ranges for the whole run
        if env.model.workload.is_random:  # a replayed log has only the load that it has
            powers = torch.linspace(-1, 1, env.num_envs, dtype=torch.float64, device=env.device)
            rate = self._drawn.get("arrival_rate", env.model.params.arrival_rate)
            self._drawn["arrival_rate"] = rate * settings.load_spread**powers
        self.params = env.model.params._replace(**self._drawn)  # type: ignore[arg-type]
        self.state = self._opening()
        self.steps = settings.window * max(self.params.cold_start, 4)
        self.tail = settings.tail * max(self.params.cold_start, 4)
        self.transitions = (self.steps + self.tail) * env.num_envs
        held = self.transitions * (600 + 8 * self.params.cold_start)  # bytes that the backward pass keeps
        require_memory(held, env.device, "agent=bptt", "lower env.num_envs, or raise env.step_s")
        self._cost = torch.zeros((), device=env.device)

    def advance(self, progress: float) -> int:
        if self.params.has_budget:  # only money makes a fleet's life finite
            self.state = reset_where(self.state.time_step >= self.params.max_steps, self._opening(), self.state)
        demands = [
            self._source.demand(self.state._replace(time_step=self.state.time_step + ahead), self._drawn)
            for ahead in range(self.steps + self.tail)
        ]
        nudges = torch.zeros(len(demands), self.task.env.num_envs, 1, device=self._cost.device, requires_grad=True)
        cost, features, state = self.window_cost(demands, nudges)
        self.state, self._cost = _detached(state), cost.detach().mean() / len(demands)

        # With the slope of the cost in each action known, the weights' gradient takes one pass over the whole window.
        (slopes,) = torch.autograd.grad(cost.sum(), nudges)
        slopes = slopes[: self.steps].clamp(-LARGEST_SLOPE, LARGEST_SLOPE)
        slopes = slopes / (slopes.abs().mean() + 1e-8)  # or one fleet-wide shortage would stall Adam for most of a run
        unsquashed = self.actor.network(features[: self.steps])
        self.optimiser.scale_rate(learning_rate_share(self.settings, progress))
        self.optimiser.minimise((unsquashed.tanh() * slopes + SATURATION_PENALTY * unsquashed.square()).mean())
        return self.transitions

    def window_cost(self, demands: list[Demand], nudges: Tensor) -> tuple[Tensor, Tensor, State]:
        """nudges [steps, fleets, 1] are added to the actions -> cost [fleets], features [steps, fleets, F], state."""
        self._frozen.load_state_dict(self.actor.state_dict())
        state, seen = self.state, []
        for demand, nudge in zip(demands, nudges.unbind(), strict=True):
            state, features = self._differentiable_step(state, demand, nudge)
            seen.append(features)
        assert self.state.load_averages is not None
        # One unit for the run, not one a fleet: a dollar at the peak counts as much as a dollar at night.
        unit = self.task.shape_reward.unit * margin_gpus(self.state.load_averages[0]).mean()
        return (self.state.total_reward - state.total_reward) / unit, torch.stack(seen), state

    def _differentiable_step(self, state: State, demand: Demand, nudge: Tensor) -> tuple[State, Tensor]:
        obs = observe(self.params, state)
        wanted = self.task.codec.wanted_gpus(obs, self._frozen(obs["policy"]) + nudge)
        wanted = wanted + (wanted.round() - wanted).detach()  # whole GPUs, with the gradient of divisible ones
        return step(self.params, state, wanted - state.active_gpus, demand)[0], obs["policy"].detach()

    def _opening(self) -> State:
        env = self.task.env
        state = initial_state(self.params, (env.num_envs,), env.device, self._source.restart().opening)
        ready_within = None if state.ready_within is None else state.ready_within.float()
        return state._replace(active_gpus=state.active_gpus.float(), ready_within=ready_within)

    def metrics(self) -> dict[str, Tensor]:
        return {"loss": self._cost, "learning_rate": self.optimiser.learning_rate}

    def state_dict(self) -> dict[str, Any]:
        state = {name: value for name, value in self.state._asdict().items() if value is not None}
        return {"trained": self._trained.state_dict(), "state": state, "source": self._source.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trained.load_state_dict(saved["trained"])
        self._source.load_state_dict(saved["source"])
        self.state = State(**{name: value.to(self.task.env.device) for name, value in saved["state"].items()})


def _detached(state: State) -> State:
    return State(*(None if field is None else field.detach() for field in state))  # type: ignore[arg-type]
