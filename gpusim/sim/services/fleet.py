"""What the services of real fleets share: times in seconds, prices by the hour, and features from moving averages."""

import hashlib
import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings, Routing
from gpusim.settings.fields import extremes
from gpusim.settings.platform import SERVICE, with_defaults
from gpusim.sim.params import Params, cost_unit
from gpusim.sim.service import Observation, Service, mean_work
from gpusim.sim.spec import Parts
from gpusim.sim.supply.building import fleet_supply
from gpusim.sim.view import AgentView, Shaping, headroom_unit, symlog
from gpusim.workloads.timeline import Timeline

# The moving averages have these time constants, in cold starts: the scale on which scaling decisions play out.
HORIZONS = (1 / 8, 1 / 2, 2.0, 8.0, 32.0)
VOLATILITY_HORIZON = 16.0
REACH = 1.5  # A full action moves this many units of headroom.
LEVELS = 25
WAITING_FEATURE = len(HORIZONS) + 1  # This column of the features has the queue.
# A fleet of servers runs behind a Kubernetes Service, and is watched through Prometheus, unless the settings say more.
ROUTINGS: tuple[Routing, ...] = ("random", "round_robin", "two_choices", "least_busy", "shared")
COLD_START_SIGMA = 0.2
SERVING_KEYS = ("timeout_s", "replica_mtbf_s")


def resolve_fleet(env: EnvSettings) -> EnvSettings:
    if env.regime_rates is not None:
        raise GpusimError("regimes are for the classic model; remove env.regime_rates, or choose env=surge")
    if env.gpu_hour_price is None or env.wait_hour_penalty is None:
        raise GpusimError("fleets are priced by the hour; set env.gpu_hour_price and env.wait_hour_penalty")
    if (env.gpu_step_price, env.wait_step_penalty) != (EnvSettings.gpu_step_price, EnvSettings.wait_step_penalty):
        raise GpusimError("per-step prices are for the classic presets; use env.gpu_hour_price and its penalty")
    return with_defaults(env, cold_start_sigma=COLD_START_SIGMA)


def resolve_serving(env: EnvSettings) -> EnvSettings:
    return SERVICE.fill(resolve_fleet(env))


@dataclass(frozen=True)
class LoadAnchor:
    """The anchor is the recent load, half a unit of headroom, and GPUs to clear the queue."""

    slots: int
    queue_gpus: float  # Each waiting slot adds this many GPUs.
    duration_steps: float | None = None  # `queue_gpus` is for requests of this length, and follows an observed one.
    required_key: ClassVar[str] = "load_averages"

    def locate(self, obs: Observation, reach: float) -> tuple[Tensor, Tensor]:
        load = obs["load_averages"][..., 0]
        unit = headroom_unit(load)
        for_queue = obs["waiting_slots"].float() * self.queue_gpus
        if self.duration_steps is not None and "duration_steps" in obs:
            for_queue = for_queue * (obs["duration_steps"].float() * (1 / self.duration_steps))
        return load + 0.5 * unit + for_queue, reach * unit

    def load_and_queue(self, obs: Observation) -> Tensor:
        return torch.stack([obs["load_averages"][..., 0], obs["waiting_slots"].float() / self.slots], -1)

    def level(self, obs: Observation) -> Tensor:
        return obs["load_averages"][..., 0]


@dataclass(frozen=True)
class FleetView(AgentView):
    """The view of a service that measures `ready_gpus` and `waiting_slots`.

    Its memory is five moving averages of the load, in GPUs, and one of the relative gap between a fast and a slow
    one. No feature is a clock, which on a binned trace would reveal the phase of the bins.
    """

    service: Service
    cold_start: int
    has_budget: bool
    supply_keys: tuple[str, ...]  # The supply adds these keys to the observation.
    shows_duration: bool = False

    feature_params: ClassVar[tuple[str, ...]] = ("initial_budget",)
    load_input: ClassVar[str] = "incoming_jobs"  # An exported policy needs this measurement for the load.

    @property
    def onnx_inputs(self) -> list[str]:
        measured = ["active_gpus", "ready_gpus", "waiting_slots", self.load_input]
        measured += ["duration_steps"] * self.shows_duration
        return [*measured, *["current_budget"] * self.has_budget, *self.supply_keys, "load_averages"]

    def anchor(self, params: Params[float]) -> LoadAnchor:
        duration = params.job_work if self.shows_duration else None
        return LoadAnchor(self.service.slots, self._queue_gpus(params.job_work), duration)

    def init_averages(self, params: Params, obs: Observation) -> Tensor:
        """Return the first averages. They are never all zeros, which an exported policy takes for its first call."""
        load = self.service.load(params.job_work, obs).float()
        return torch.stack([load] * len(HORIZONS) + [torch.full_like(load, 1e-6)])

    def update_averages(self, params: Params, averages: Tensor, obs: Observation) -> Tensor:
        # The small terms keep an idle fleet's averages out of the slow denormal range.
        load, (*old, volatility) = self.service.load(params.job_work, obs).float() + 1e-6, averages.unbind()
        new = [each + (load - each) * self._rate(horizon) for each, horizon in zip(old, HORIZONS, strict=True)]
        gap = (new[0] - new[2]).abs() / (new[2] + 1) + 1e-6
        return torch.stack([*new, volatility + (gap - volatility) * self._rate(VOLATILITY_HORIZON)])

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        load, *slower, volatility = obs["load_averages"].unbind(-1)
        per_unit = 1 / headroom_unit(load)
        queue_gpus = self._queue_gpus(mean_work(params.job_work, obs))
        per_waiting = per_unit if self.service.holds_gpus else per_unit * queue_gpus.float()
        columns = [
            *((average - load) * per_unit for average in slower),
            (obs["active_gpus"] - load) * per_unit,
            (obs["ready_gpus"] - load) * per_unit,
            obs["waiting_slots"].float() * per_waiting,
            volatility * 10,
            (load + 1).rsqrt(),
        ]
        columns = [symlog(column) for column in columns]
        if self.has_budget:
            columns.append((obs["current_budget"] / params.initial_budget).float().clamp(0, 1))
        for name in self.supply_keys:
            columns.append(symlog((obs[name].float() - load * (name == "reserved_gpus")) * per_unit))
        return columns

    def action_range(self, params: Params[float], reach: float) -> tuple[float, int]:
        return REACH * reach, LEVELS

    def shaping(self, params: Params[float]) -> Shaping:
        """Take out the price of the GPUs that the load needed, and scale what is left to order 1."""
        unit = cost_unit(params)

        def shaped(obs: Observation, reward: Tensor, next_obs: Observation) -> Tensor:
            needed = self.service.load(params.job_work, {**next_obs, "waiting_slots": torch.zeros_like(reward)})
            waste = (reward + needed * params.gpu_price) / (headroom_unit(obs["load_averages"][..., -2]) * unit)
            # One shortage costs as much as hours of idling, and would swamp a squared loss. The logarithm shrinks it.
            return symlog(waste) / 10

        return shaped

    def penalised_jobs(self, obs: Observation) -> Tensor:
        return obs["waiting_slots"]

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        obs = {"busy_slots": torch.zeros_like(logged["queue_size"]), "waiting_slots": logged["queue_size"]} | logged
        if "load_averages" in obs:
            return obs
        steps = [{name: values[index] for name, values in obs.items()} for index in range(len(obs["queue_size"]))]
        averages = [self.init_averages(params, steps[0])]
        for measured in steps[1:]:
            averages.append(self.update_averages(params, averages[-1], measured))
        return {"load_averages": torch.stack(averages).movedim(1, -1), "time_step": obs["queue_size"] * 0} | obs

    def from_onnx(self, params: Params, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        is_first = inputs["load_averages"].sum(1) == 0
        updated = self.update_averages(params, inputs["load_averages"].T, inputs)
        averages = torch.where(is_first, self.init_averages(params, inputs), updated)
        return inputs | {"load_averages": averages.T}, is_first

    def _rate(self, horizon: float) -> float:
        return -math.expm1(-1 / (horizon * max(self.cold_start, 4)))

    def _queue_gpus(self, job_work: Any) -> Any:
        """Return the GPUs that would clear one waiting slot in four cold starts."""
        return self.service.waiting_work(job_work) / (4 * max(self.cold_start, 1))


def fleet_parts(
    env: EnvSettings,
    service: Service,
    timeline: Timeline,
    device: torch.device,
    *,
    view: type[FleetView] = FleetView,
    notes: list[str],
    files: str = "",
    **own: Any,
) -> Parts:
    """Add what all fleets share to the service's `own` fields of `Parts`."""
    supply, about_supply = fleet_supply(env, len(timeline.profile), service.holds_gpus, device)
    if supply.market is not None and supply.market.most_gpus is not None:
        files = hashlib.sha256(supply.market.most_gpus.tobytes()).hexdigest() + files
    fits = extremes(env.episode_steps)[1] <= timeline.shortest_fit
    return Parts(
        service=service,
        supply=supply,
        view=view(
            service, env.start_steps, env.initial_budget is not None, supply.observed, bool(own.get("by_duration"))
        ),
        timeline=timeline,
        max_steps=env.episode_steps if fits else float(timeline.shortest_fit),
        rate_steps=env.step_s,
        backlog_steps=float(timeline.profile.sum()) if service.holds_gpus else 10,  # Only whole jobs queue as counts.
        files=files,
        notes=(*notes, *about_supply),
        **own,
    )
