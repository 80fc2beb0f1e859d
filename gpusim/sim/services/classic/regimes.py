"""The classic model under an arrival rate that follows a Markov chain, as in `surge` and `tide`."""

import dataclasses
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import extremes
from gpusim.sim.params import Params, Value, as_float32
from gpusim.sim.service import Observation, Served, zero_counts
from gpusim.sim.services.classic import model as classic
from gpusim.sim.spec import Parts
from gpusim.sim.supply import Fleet
from gpusim.sim.view import Shaping, symlog
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.regimes import Chain, RegimeDemand
from gpusim.workloads.workload import Workload


def build(env: EnvSettings, workload: Workload, device: torch.device) -> Parts:
    if not workload.is_steady or not isinstance(env.job_arrival_rate, float):
        raise GpusimError(
            "env.regime_rates sets the load here; remove the workload and any list or range of env.job_arrival_rate, "
            "or choose another env="
        )
    chain = Chain(np.array(env.regime_rates) * workload.settings.scale, np.array(env.regime_transitions))
    demand = RegimeDemand(chain, env.regime_visible, device)
    parts, mean_rate = classic.build(env, workload, device), chain.mean_rate(int(extremes(env.episode_steps)[1]))
    shown = len(chain.rates) if env.regime_visible else 0
    description = f"The classic model, with an arrival rate that follows a {'visible' if shown else 'hidden'} regime."
    return dataclasses.replace(
        parts,
        service=Regimes(env.slots_per_gpu, demand.rates if shown else None),
        view=RegimeView(classic.QueueAnchor(env.slots_per_gpu), shown, mean_rate),
        scoring=dataclasses.replace(parts.scoring, description=description),
        demand=demand,
        mean_rate=mean_rate,
        backlog_steps=parts.backlog_steps * chain.rates.max() / (mean_rate or 1.0),
    )


class RegimesState(NamedTuple):
    queue: classic.ClassicState
    regime: Tensor | None  # int32 [*B] of the coming step; None where it is hidden


class Regimes(classic.Classic):
    """Where the regime is hidden, `expected_jobs` is the mean rate over an episode."""

    def __init__(self, slots: int, visible_rates: Tensor | None) -> None:
        super().__init__(slots)
        self.rates = None if visible_rates is None else visible_rates.float()

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> RegimesState:  # type: ignore[override]
        return RegimesState(super().init(load, gpus, start), None if self.rates is None else zero_counts(gpus))

    def serve(  # type: ignore[override]
        self, params: Params, state: RegimesState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[RegimesState, Served]:
        queue, served = super().serve(params, state.queue, fleet, was_ready, arrivals)
        regime = None if arrivals.next_regime is None else arrivals.next_regime.expand_as(queue.backlog)
        return RegimesState(queue, regime), served

    def measure(self, params: Params, state: RegimesState, fleet: Fleet) -> dict[str, Tensor]:  # type: ignore[override]
        obs = super().measure(params, state.queue, fleet)
        if params.supply.cold_start:
            obs["next_ready_gpus"] = fleet.next_ready
        if self.rates is not None and state.regime is not None:
            obs |= {"regime": state.regime, "expected_jobs": self.rates[state.regime]}
        return obs


@dataclass(frozen=True)
class RegimeView(classic.ClassicView):
    regimes: int  # 0 where they are hidden
    mean_rate: float
    feature_params: ClassVar[tuple[str, ...]] = ("max_steps", "initial_budget")

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        per_job, slots = 1 / max(self.mean_rate, 1), self.anchor.slots
        steps_left = as_float32(params.max_steps) - obs["time_step"].float()
        columns = [
            symlog(obs["queue_size"].float() * per_job),
            (obs["incoming_jobs"].float() * per_job - 1).clamp_max(8),
            steps_left.clamp_max(16) * 0.0625,
            steps_left.clamp_max(4) * 0.25,
        ]
        if params.supply.cold_start:
            gpus = (obs["active_gpus"], obs["next_ready_gpus"])
            columns += [(count.float() * (slots * per_job) - 1).clamp_max(8) for count in gpus]
        columns += [(obs["regime"] == regime).float() for regime in range(self.regimes)]
        if params.has_budget:
            share_left = (obs["current_budget"] / params.initial_budget).float().clamp(0, 1)
            columns += [share_left, steps_left / as_float32(params.max_steps)]
        return columns

    def shaping(self, params: Params) -> Shaping:
        """The classic potential at the mean rate. At the regime's own, every change of regime would add noise."""
        classic_shaping = super().shaping(params)

        def at_mean_rate(obs: Observation) -> Observation:
            return {**obs, "expected_jobs": torch.full_like(obs["expected_jobs"], self.mean_rate)}

        return lambda obs, reward, next_obs: classic_shaping(at_mean_rate(obs), reward, at_mean_rate(next_obs))

    def onnx_inputs(self, params: Params) -> list[str]:
        names = ["time_step", "queue_size", "incoming_jobs", "expected_jobs", *["current_budget"] * params.has_budget]
        names += ["active_gpus", "next_ready_gpus"] * (params.supply.cold_start > 0)
        return names + ["regime"] * (self.regimes > 0)
