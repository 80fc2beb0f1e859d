"""Back-propagation through the simulator. The fluid model's cost has an exact gradient, so no critic is needed."""

import copy
import math
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor, nn

from gpusim.evaluation.conditions import Conditions
from gpusim.rl.agents.constraint import Constraint, Dual
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import SATURATION_PENALTY, learning_rate_share, seeded_weights
from gpusim.rl.networks import Adam
from gpusim.rl.policy import Actor, Architecture
from gpusim.runtime.adjoint import Adjoint, Differentiated
from gpusim.runtime.memory import require_memory
from gpusim.runtime.scan import scan
from gpusim.runtime.trees import from_named_tensors, map_tensors, named_tensors, tree_where
from gpusim.settings.agent import BPTTSettings
from gpusim.sim.lateness import StepRecord, record_of
from gpusim.sim.params import Params, cost_unit
from gpusim.sim.services.fleet import WAITING_FEATURE
from gpusim.sim.source import Source
from gpusim.sim.state import State, initial_state, observe
from gpusim.sim.step import step
from gpusim.sim.view import headroom_unit
from gpusim.storage.migrations import clusters_from_v2
from gpusim.workloads.demand import Arrivals, Cursor

# A feedback loop can blow up the gradient of a rare window, so gradients are clipped.
MAX_ACTION_GRAD = 3000.0  # the limit, in GPU-steps per unit of headroom


def straight_through_round(gpus: Tensor) -> Tensor:
    """Round to whole GPUs, but pass the gradient on as if there were no rounding."""
    return gpus + (gpus.round() - gpus).detach()


class BPTTLearner:
    """A learner whose fleets keep running through the fit part. Each iteration differentiates the next window's cost.

    A GPU is paid for a cold start before it serves, so a window's last decisions would show only their cost. Those
    steps are simulated for the sake of the earlier decisions, and are not learned from.
    """

    def __init__(self, task: AgentEnv, settings: BPTTSettings, constraint: Constraint | None = None) -> None:
        """With a `constraint`, the cost is its Lagrangian, and otherwise it is the env's own."""
        env = task.env
        self.task, self.settings, self.constraint = task, settings, constraint
        # The features resolve a backlog. An SLO of seconds turns on queues that are a thousand times shorter.
        magnified = None if constraint is None else WAITING_FEATURE
        architecture = Architecture(task.num_features, 1, settings.hidden, "tanh", magnified=magnified)
        with seeded_weights(task.seed):
            self.actor = Actor(architecture).to(env.device)
        spec, conditions = env.spec, Conditions()
        if constraint is not None:
            spec, conditions = constraint.worlds(env.num_envs)
            task.codec, first_action = constraint.widened(task.codec)
            self._shift_output(math.atanh(first_action))
        self.optimiser = Adam(self.actor.parameters(), settings.learning_rate)
        self.policy = task.policy(self.actor)
        self._frozen = copy.deepcopy(self.actor).requires_grad_(False)
        self._adjoint = Adjoint(task.runtime, self._step)
        self._trained = nn.ModuleList([self.actor, self.optimiser])
        self._source = Source(spec, env.num_envs, task.runtime.generator(task.seed, "agent"))
        self._drawn = self._source.restart().drawn  # A fleet keeps its draw of the ranges for the whole run.
        if spec.demand.is_random:  # The load of a request log cannot be scaled.
            powers = torch.linspace(-1, 1, env.num_envs, dtype=torch.float64, device=env.device)
            rate = (spec.listed | self._drawn).get("arrival_rate", spec.params.arrival_rate)
            self._drawn["arrival_rate"] = rate * settings.load_spread**powers
        self.model, self.params = spec.model, spec.params._replace(**spec.listed | self._drawn)
        self.params = conditions.applied_to(self.params, spec)
        self.state, self._cursor = self._new_episodes()
        self.steps = settings.window * max(env.spec.cold_start, 4)
        self.tail = settings.tail * max(env.spec.cold_start, 4) + (0 if constraint is None else constraint.limit_steps)
        self.transitions = (self.steps + self.tail) * env.num_envs
        # The backward pass keeps about this many bytes of each transition.
        kept = 600 + 8 * self.model.supply.rows + 2 * self.model.service.state_bytes
        require_memory(self.transitions * kept, env.device, "agent=bptt", "lower env.num_envs, or raise env.step_s")
        self._cost, self._cost_unit = torch.zeros((), device=env.device), cost_unit(env.spec.nominal)

    def advance(self, progress: float) -> int:
        rate_share = learning_rate_share(self.settings, progress)
        if self.constraint is not None:
            self.constraint.update(self.actor.network, self.task.codec, progress, rate_share)
        if self.model.has_budget:  # Only a fleet with a budget has episodes that end.
            has_ended = self.state.time_step >= self.params.max_steps
            self.state, self._cursor = tree_where(has_ended, self._new_episodes(), (self.state, self._cursor))
        steps = self.steps + self.tail
        self._cursor, arrivals = scan(self._draw_step, self._cursor, None, range(steps))
        offsets = torch.zeros(steps, self.task.env.num_envs, device=self._cost.device)
        self.state, costs, features, action_grads = self.differentiate(arrivals, offsets)
        self._cost = costs.mean()

        # With the cost's gradient in each action known, the weights' gradient takes one pass over the whole window.
        action_grads = action_grads[: self.steps, :, None].clamp(-MAX_ACTION_GRAD, MAX_ACTION_GRAD)
        # Without normalising, one fleet-wide shortage would stall Adam for most of a run.
        action_grads = action_grads / (action_grads.abs().mean() + 1e-8)
        unsquashed = self.actor.network(features[: self.steps].mT)
        self.optimiser.scale_rate(rate_share)
        self.optimiser.minimise((unsquashed.tanh() * action_grads + SATURATION_PENALTY * unsquashed.square()).mean())
        return self.transitions

    def finish(self) -> None:
        """Move a constrained policy just inside the SLO, since the multiplier leaves it on either side."""
        if self.constraint is not None:
            self._shift_output(self.constraint.check.least_shift(self.actor.network, self.task.codec))

    @torch.no_grad()
    def _shift_output(self, shift: float) -> None:
        *_, bias = self.actor.parameters()
        bias.add_(shift)

    def differentiate(self, arrivals: Arrivals, offsets: Tensor) -> Differentiated:
        """Simulate a window with `offsets` [steps, fleets] added to the actions. The outputs are [steps, F, fleets]."""
        self._frozen.load_state_dict(self.actor.state_dict())
        assert self.state.load_averages is not None
        # All fleets share one unit, so that money at the peak counts as much as money at night.
        unit = self._cost_unit * headroom_unit(self.state.load_averages[0]).mean()

        def price(given: tuple[Tensor, StepRecord]) -> Tensor:
            costs, records = given
            return (costs if self.constraint is None else costs + self.constraint.penalty(self.params, records)) / unit

        return self._adjoint(self.state, self.params, arrivals, offsets, price)

    def _draw_step(self, cursor: Cursor, *_: object) -> tuple[Cursor, Arrivals]:
        return self._source.next(cursor, self._drawn)

    def _step(self, state: State, params: Params, arrivals: Arrivals, offset: Tensor) -> tuple[State, Any, Tensor]:
        obs = observe(self.model, params, state)
        wanted = self.task.codec.wanted_gpus(obs, self._frozen(obs["policy"]) + offset[:, None])
        state, outcome = step(self.model, params, state, straight_through_round(wanted) - obs["active_gpus"], arrivals)
        if self.constraint is None:
            return state, (-outcome.reward, None), obs["policy"].T
        record = record_of(outcome.served, state.incoming_jobs, arrivals, self.constraint.has_tokens)
        return state, (self.constraint.bill(params, outcome), record), obs["policy"].T

    def _new_episodes(self) -> tuple[State, Cursor]:
        env, restart = self.task.env, self._source.restart()
        state = initial_state(self.model, self.params, (env.num_envs,), restart.start)
        return state._replace(supply=map_tensors(Tensor.float, state.supply)), restart.cursor

    def metrics(self) -> dict[str, Tensor]:
        metrics = {"loss": self._cost, "learning_rate": self.optimiser.learning_rate}
        if self.constraint is not None:
            metrics |= {name: torch.tensor(getattr(self.constraint.dual, name)) for name in ("multiplier", "lateness")}
        return metrics

    def state_dict(self) -> dict[str, Any]:
        state = named_tensors((self.state, self._cursor))
        own: dict[str, Any] = {
            "trained": self._trained.state_dict(),
            "state": state,
            "source": self._source.state_dict(),
        }
        if self.constraint is not None:
            own |= {"dual": asdict(self.constraint.dual), "reach": self.task.codec.reach}
        return own

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._trained.load_state_dict(saved["trained"])
        self._source.load_state_dict(saved["source"])
        own = (self.state, self._cursor)
        self.state, self._cursor = from_named_tensors(clusters_from_v2(saved["state"], named_tensors(own)), own)
        if self.constraint is not None:
            self.constraint.dual = Dual(**saved["dual"])
            self.task.codec = self.policy.codec = replace(self.task.codec, reach=saved["reach"])
