"""Imagined episodes: recorded demand, a learned response of the cluster, and the known reward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpusim.common.errors import GpusimError
from gpusim.rl.agents.collect import Transitions
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.agents.learner import seeded_weights
from gpusim.rl.agents.mbmpo.ensemble import Ensemble
from gpusim.settings.agent import MBMPOSettings
from gpusim.sim.params import reward
from gpusim.sim.service import Observation
from gpusim.sim.state import features
from gpusim.sim.step import episode_ends
from gpusim.sim.supply.prices import itemised_bill

KEPT_TRANSITIONS = 200_000


class World(nn.Module):
    """A deterministic model would average bursts away, so arrivals are recorded and only the response is learned."""

    def __init__(self, task: AgentEnv, settings: MBMPOSettings, generator: torch.Generator) -> None:
        super().__init__()
        spec, obs = task.env.spec, task.env.get_observations()
        if varying := spec.varying - {"arrival_rate"}:
            raise GpusimError(
                f"agent=mbmpo needs one known reward, but {min(varying)} differs by cluster; set one value"
            )
        self.task, self.model, self.params, self.generator = task, spec.model, spec.params, generator
        self.measured = [name for name in ("queue_size", "waiting_slots", "busy_slots", "ready_gpus") if name in obs]
        self.predicted = self.measured + ["current_budget"] * self.model.has_budget
        # Observations do not show dropped requests, so the models learn the part of the reward that they hide.
        self.learns_reward = bool(spec.scoring.drop_wait)
        with seeded_weights(task.seed):
            outputs = len(self.predicted) + self.learns_reward
            self.ensemble = Ensemble(len(self.measured) + 3, outputs, settings.model_hidden, settings.models)
        self.to(task.env.device)
        self._real: dict[str, Tensor] = {}  # each [recorded episodes, ...]

    def learn(self, episodes: Transitions) -> Tensor:
        """Keep real episodes, and fit the models to all that are kept. Return their mean held-out error."""
        obs, after = episodes.obs, episodes.next_obs
        targets = [(after[name] - obs[name]).float() for name in self.predicted]
        hidden = episodes.rewards - self._shaped_reward(obs, after)
        changes = torch.stack([*targets, *[hidden] * self.learns_reward], -1)
        inputs = self._inputs(obs, after["active_gpus"], after["incoming_jobs"])
        new = {"inputs": inputs.transpose(0, 1), "changes": changes.transpose(0, 1), "demand": after["incoming_jobs"].T}
        new |= {f"first/{name}": values[0] for name, values in obs.items()}
        kept = max(len(new["demand"]), KEPT_TRANSITIONS // len(inputs))
        self._real = {name: torch.cat([self._real.get(name, rows[:0]), rows])[-kept:] for name, rows in new.items()}
        inputs, changes = (self._real[name].flatten(0, 1) for name in ("inputs", "changes"))
        return self.ensemble.fit(inputs, changes, self.generator).mean()

    @torch.no_grad()
    def imagine(self, act: Callable[[Tensor], Tensor], tasks: int, episodes: int) -> tuple[Tensor, ...]:
        """Return features, actions, rewards and dones [tasks, steps, episodes, ...]. Task k runs in model k % size."""
        recorded, steps = self._real["demand"], []
        picks = torch.randint(len(recorded), (tasks, episodes), generator=self.generator, device=recorded.device)
        obs = {name.removeprefix("first/"): rows[picks] for name, rows in self._real.items() if "/" in name}
        over = torch.zeros_like(picks, dtype=torch.bool)
        for incoming in recorded[picks].unbind(-1):
            actions = act(obs["policy"])
            after, hidden = self._respond(obs, self.task.codec.wanted_gpus(obs, actions).round(), incoming)
            done, _ = episode_ends(self.model, self.params, after["time_step"], after["current_budget"])
            steps.append((obs["policy"], actions, self._shaped_reward(obs, after) + hidden, done & ~over))
            obs, over = after, over | done
        return tuple(torch.stack(column, 1) for column in zip(*steps, strict=True))

    def _respond(self, obs: Observation, gpus: Tensor, incoming: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Return the next observation, and the part of the shaped reward that it hides."""
        inputs, size = self._inputs(obs, gpus, incoming), self.ensemble.size
        rounds = inputs.unflatten(0, (-1, size)).transpose(0, 1)  # [models, tasks / models, episodes, inputs]
        changes = self.ensemble(rounds.flatten(1, 2)).unflatten(1, rounds.shape[1:3]).transpose(0, 1).flatten(0, 1)
        after = {**obs, "time_step": obs["time_step"] + 1, "active_gpus": gpus, "incoming_jobs": incoming}
        for name, change in zip(self.predicted, changes.unbind(-1), strict=False):
            value = obs[name] + change
            # Counts stay whole and finite, even where a model runs away with itself.
            after[name] = value if name == "current_budget" else value.clamp(0, 2**24).round()
        if "load_averages" in obs:
            averages = self.model.view.update_averages(self.params, obs["load_averages"].movedim(-1, 0), after)
            after["load_averages"] = averages.movedim(0, -1)
        hidden = changes[..., len(self.predicted) :].sum(-1)
        return after | {"policy": features(self.model, self.params, after)}, hidden

    def _shaped_reward(self, obs: Observation, after: Observation) -> Tensor:
        return self.task.shape_reward(obs, self.observed_reward(obs, after), after)

    def observed_reward(self, obs: Observation, after: Observation) -> Tensor:
        """Return the reward as far as observations show it. They hide draining GPUs, idle nodes and lost spot."""
        params, view, replica_gpus = self.params, self.model.view, self.model.supply.replica_gpus
        gpus = view.billed_gpus(after).double() * replica_gpus
        spot = (gpus - params.reserved_gpus).clamp_min(0) * params.spot_share
        served = obs["queue_size"] + after["incoming_jobs"] - after["queue_size"]
        cost = itemised_bill(params, replica_gpus, gpus - spot, spot).cost
        return reward(params, served, cost, view.penalised_jobs(after).double()).float()

    def _inputs(self, obs: Observation, gpus: Tensor, incoming: Tensor) -> Tensor:
        columns = [*(obs[name] for name in self.measured), obs["active_gpus"], gpus, incoming]
        return torch.stack([column.float() for column in columns], -1)

    def get_extra_state(self) -> dict[str, Any]:
        return self._real

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._real = {name: rows.to(self.task.env.device) for name, rows in state.items()}
