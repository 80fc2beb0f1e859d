"""What the services of real fleets share: times in seconds, prices by the hour, and features from moving averages."""

import hashlib
import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import extremes
from gpusim.sim.params import Params, cost_unit, typical
from gpusim.sim.scoring import SpanScoring
from gpusim.sim.service import Observation, Service
from gpusim.sim.spec import Parts
from gpusim.sim.supply.building import fleet_supply
from gpusim.sim.view import Shaping, headroom_unit, symlog
from gpusim.workloads.demand import Demand
from gpusim.workloads.timeline import Timeline

# Time constants of the moving averages, in cold starts: the scale on which scaling decisions play out.
HORIZONS = (1 / 8, 1 / 2, 2.0, 8.0, 32.0)
VOLATILITY_HORIZON = 16.0
REACH = 1.5  # of a full action, in units of headroom
LEVELS = 25


def check_fleet(env: EnvSettings) -> None:
    if env.regime_rates is not None:
        raise GpusimError("regimes are for the classic model; remove env.regime_rates, or choose env=surge")
    if env.gpu_hour_price is None or env.wait_hour_penalty is None:
        raise GpusimError("fleets are priced by the hour; set env.gpu_hour_price and env.wait_hour_penalty")
    if (env.gpu_step_price, env.wait_step_penalty) != (EnvSettings.gpu_step_price, EnvSettings.wait_step_penalty):
        raise GpusimError("per-step prices are for the classic presets; use env.gpu_hour_price and its penalty")


def fleet_parts(
    env: EnvSettings,
    view: "FleetView",
    scoring: SpanScoring,
    demand: Demand,
    timeline: Timeline,
    notes: list[str],
    device: torch.device,
    holds_work: bool = False,
) -> Parts:
    """`holds_work`: the service has `held_gpus`."""
    fits = extremes(env.episode_steps)[1] <= timeline.fit_steps
    supply, about_supply = fleet_supply(env, len(timeline.profile), holds_work, device)
    spot = None if supply.prices is None else supply.prices.most_spot
    return Parts(
        service=view.service,
        supply=supply,
        view=view,
        scoring=scoring,
        demand=demand,
        timeline=timeline,
        max_steps=env.episode_steps if fits else float(timeline.fit_steps),
        rate_steps=env.step_s,
        backlog_steps=10,
        files="" if spot is None else hashlib.sha256(spot.tobytes()).hexdigest(),
        notes=(*notes, *about_supply),
    )


@dataclass(frozen=True)
class LoadAnchor:
    """The recent load, half a unit of headroom, and GPUs to clear the queue."""

    slots: int
    queue_gpus: float  # for each waiting slot
    required_key: ClassVar[str] = "load_averages"

    def locate(self, obs: Observation, reach: float) -> tuple[Tensor, Tensor]:
        load = obs["load_averages"][..., 0]
        unit = headroom_unit(load)
        return load + 0.5 * unit + obs["waiting_slots"].float() * self.queue_gpus, reach * unit

    def load_and_queue(self, obs: Observation) -> Tensor:
        return torch.stack([obs["load_averages"][..., 0], obs["waiting_slots"].float() / self.slots], -1)


class FleetView:
    """For a service that measures `ready_gpus` and `waiting_slots`, and whose load follows from its arrivals.

    Its memory is five moving averages of the load, in GPUs, and one of the relative gap between a fast and a slow
    one. No feature is a clock, which on a binned trace would reveal the phase of the bins.
    """

    feature_params: ClassVar[tuple[str, ...]] = ("initial_budget",)
    load_input = "incoming_jobs"  # the measurement that an exported policy needs for the load

    def __init__(self, service: Service, cold_start: int) -> None:
        self.service = service
        self.anchor = LoadAnchor(service.slots, service.waiting_work / (4 * max(cold_start, 1)))  # in four cold starts
        self._rates = [-math.expm1(-1 / (horizon * max(cold_start, 4))) for horizon in (*HORIZONS, VOLATILITY_HORIZON)]

    def init_averages(self, obs: Observation) -> Tensor:
        """Never all zeros, which an exported policy takes for its first call."""
        load = self.service.load(obs)
        return torch.stack([load] * len(HORIZONS) + [torch.full_like(load, 1e-6)]).float()

    def update_averages(self, averages: Tensor, obs: Observation) -> Tensor:
        load = self.service.load(obs).float() + 1e-6  # keeps an idle fleet's averages out of the slow denormal range
        *old, volatility = averages.unbind()
        new = [average + (load - average) * rate for average, rate in zip(old, self._rates[:-1], strict=True)]
        gap = (new[0] - new[2]).abs() / (new[2] + 1) + 1e-6
        return torch.stack([*new, volatility + (gap - volatility) * self._rates[-1]])

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        load, *slower, volatility = obs["load_averages"].unbind(-1)
        per_unit = 1 / headroom_unit(load)
        columns = [
            *((average - load) * per_unit for average in slower),
            (obs["active_gpus"] - load) * per_unit,
            (obs["ready_gpus"] - load) * per_unit,
            obs["waiting_slots"].float() * (per_unit * (self.anchor.queue_gpus or 1.0)),
            volatility * 10,
            (load + 1).rsqrt(),
        ]
        columns = [symlog(column) for column in columns]
        if params.has_budget:
            columns.append((obs["current_budget"] / params.initial_budget).float().clamp(0, 1))
        for name in params.supply.observed:
            columns.append(symlog((obs[name].float() - load * (name == "reserved_gpus")) * per_unit))
        return columns

    def action_range(self, params: Params, reach: float) -> tuple[float, int]:
        return REACH * reach, LEVELS

    def shaping(self, params: Params) -> Shaping:
        """Takes out the price of the GPUs that the load needed, and scales what is left to order 1."""
        price, unit = typical(params.gpu_price), cost_unit(params)

        def shaped(obs: Observation, reward: Tensor, next_obs: Observation) -> Tensor:
            needed = self.service.load({**next_obs, "waiting_slots": torch.zeros_like(reward)})
            waste = (reward + needed * price) / (headroom_unit(obs["load_averages"][..., -2]) * unit)
            # One shortage costs as much as hours of idling, and would swamp a squared loss. The logarithm shrinks it.
            return symlog(waste) / 10

        return shaped

    def billed_gpus(self, obs: Observation) -> Tensor:
        return obs["active_gpus"]

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        obs = {"busy_slots": torch.zeros_like(logged["queue_size"]), "waiting_slots": logged["queue_size"]} | logged
        return self.with_logged_averages(obs)

    def with_logged_averages(self, obs: dict[str, Tensor]) -> dict[str, Tensor]:
        if "load_averages" in obs:
            return obs
        steps = [{name: values[index] for name, values in obs.items()} for index in range(len(obs["queue_size"]))]
        averages = [self.init_averages(steps[0])]
        for measured in steps[1:]:
            averages.append(self.update_averages(averages[-1], measured))
        derived = {"load_averages": torch.stack(averages).movedim(1, -1), "time_step": obs["queue_size"] * 0}
        return derived | obs

    def onnx_inputs(self, params: Params) -> list[str]:
        budget = ["current_budget"] * params.has_budget
        measured = ["active_gpus", "ready_gpus", "waiting_slots", self.load_input]
        return [*measured, *budget, *params.supply.observed, "load_averages"]

    def from_onnx(self, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        is_first = inputs["load_averages"].sum(1) == 0
        updated = self.update_averages(inputs["load_averages"].T, inputs)
        return inputs | {"load_averages": torch.where(is_first, self.init_averages(inputs), updated).T}, is_first
