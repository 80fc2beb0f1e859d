"""The classic model: every job takes one slot for one step, and an episode ends with its clock or its budget."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import extremes
from gpusim.sim.params import Params, Value, as_float32, cost_unit, money_left, typical
from gpusim.sim.scoring import Scoring
from gpusim.sim.service import Observation, Served, Service, zero_counts
from gpusim.sim.spec import Parts
from gpusim.sim.supply import Fleet
from gpusim.sim.supply.on_demand import OnDemand
from gpusim.sim.view import Shaping
from gpusim.sim.waits import JobWaits
from gpusim.workloads.demand import Arrivals, EpisodeStart, build_demand
from gpusim.workloads.timeline import build_timeline
from gpusim.workloads.workload import Workload

REACH = 4.0  # of a full action, in standard deviations of a step's arrivals
MAX_LEVELS = 45

SCORING = Scoring(
    description="The classic model: a job takes one step on one slot, and running out of budget ends the episode.",
    waits=JobWaits,
    baselines=("static", "queue"),
    validation_episodes=2048,
    has_exact_optimum=True,
)


def check(env: EnvSettings) -> None:
    if env.replica_gpus != 1:
        raise GpusimError("env.gpus_per_replica applies to env=inference only; remove it")
    if env.queue_limit is not None:
        raise GpusimError("env.queue_limit applies to env=inference only; remove it")
    if env.metric_delay_s:
        raise GpusimError("env.metric_delay_s applies to fleets only; remove it, or choose env=inference")


def build(env: EnvSettings, workload: Workload, device: torch.device) -> Parts:
    timeline = None if workload.is_steady else build_timeline(workload, env)
    return Parts(
        service=Classic(env.slots_per_gpu),
        supply=OnDemand(env.min_gpus, env.gpu_limit, env.initial_gpus, cold_start=env.cold_start_steps),
        view=ClassicView(QueueAnchor(env.slots_per_gpu)),
        scoring=SCORING,
        demand=build_demand(timeline, device),
        timeline=timeline,
        max_steps=env.episode_steps,
        rate_steps=1.0,
        backlog_steps=extremes(env.episode_steps)[1],
    )


class ClassicState(NamedTuple):
    backlog: Tensor  # int32 [*B] waiting jobs
    busy_slots: Tensor  # int32 [*B] in the last step


class Classic(Service):
    def __init__(self, slots: int) -> None:
        self.slots, self.job_work, self.waiting_work = slots, 1.0, 1 / slots

    def opening(self, params: Params, start: EpisodeStart) -> tuple[Value, Value]:
        load = params.arrival_rate / self.slots
        return load if start.level is None else load * start.level, 0

    def init(self, load: Value, gpus: Tensor, start: EpisodeStart) -> ClassicState:
        return ClassicState(zero_counts(gpus), zero_counts(gpus))

    def serve(
        self, params: Params, state: ClassicState, fleet: Fleet, was_ready: Tensor, arrivals: Arrivals
    ) -> tuple[ClassicState, Served]:
        capacity = fleet.ready if self.slots == 1 else fleet.ready * self.slots
        backlog = state.backlog + arrivals.jobs
        busy = torch.minimum(backlog, capacity)
        backlog = backlog - busy
        return ClassicState(backlog, busy), Served(busy, backlog.double(), busy, backlog, capacity)

    def measure(self, params: Params, state: ClassicState, fleet: Fleet) -> dict[str, Tensor]:
        rate = params.arrival_rate  # one that all clusters share is written once, and broadcast
        rate = rate.float() if isinstance(rate, Tensor) else fleet.ready.new_full((), rate, dtype=torch.float32)
        obs = {
            "queue_size": state.backlog,
            "busy_slots": state.busy_slots,
            "expected_jobs": rate.expand_as(fleet.ready),
        }
        return obs | {"ready_gpus": fleet.ready} if params.supply.cold_start else obs

    def load(self, obs: Observation) -> Tensor:
        return obs["incoming_jobs"] * (1 / self.slots)

    def terminated(self, params: Params, steps_left: Tensor, budget: Tensor) -> Tensor:
        """The clock is part of the task, so its last step is terminal."""
        return (steps_left <= 0) | (money_left(params, budget) <= 0)


@dataclass(frozen=True)
class QueueAnchor:
    """Enough GPUs for the queue and for one step's expected arrivals."""

    slots: int
    required_key: ClassVar[str] = "expected_jobs"

    def locate(self, obs: Observation, reach: float) -> tuple[Tensor, Tensor]:
        rate = obs["expected_jobs"]
        span = (reach * rate.clamp_min(1).sqrt()).ceil()
        return (obs["queue_size"] + rate.round()) / self.slots, span / self.slots

    def load_and_queue(self, obs: Observation) -> Tensor:
        return torch.stack([obs["incoming_jobs"], obs["queue_size"]], -1).float() / self.slots


@dataclass(frozen=True)
class ClassicView:
    anchor: QueueAnchor
    feature_params: ClassVar[tuple[str, ...]] = ("max_steps", "gpu_price")

    def init_averages(self, obs: Observation) -> None:
        return None

    def update_averages(self, averages: Tensor, obs: Observation) -> Tensor:
        return averages

    def features(self, params: Params, obs: Observation) -> list[Tensor]:
        slots, rate, max_steps = self.anchor.slots, obs["expected_jobs"], as_float32(params.max_steps)
        per_deviation = rate.clamp_min(1).rsqrt()
        queue = obs["queue_size"].float()
        steps_left = max_steps - obs["time_step"].float()
        # In slot-steps, and capped so that no budget, or a free GPU, stays finite.
        affordable = (obs["current_budget"].float() * (slots / as_float32(params.gpu_price + 1e-30))).clamp(0.0, 1e30)
        spare = affordable - queue - rate  # left over if this step served everything in sight
        columns = [
            (queue * per_deviation * 0.5).clamp_max(8),
            ((obs["incoming_jobs"] - rate) * per_deviation * 0.5).clamp(-8, 8),
            steps_left * (1 / max_steps),
            steps_left.clamp_max(4) * 0.25,
            (spare / (rate.clamp_min(1) * max_steps) * 4).clamp(-1, 4),
            # The best play changes sharply in the last few steps before the money runs out.
            (spare * per_deviation * 0.5).clamp(-4, 4),
            (affordable * per_deviation * 0.5).clamp_max(4),
        ]
        if params.supply.cold_start:
            gpus = (obs["active_gpus"], obs["ready_gpus"])
            columns += [((count * slots - rate) * per_deviation * 0.25).clamp(-8, 8) for count in gpus]
        return columns

    def action_range(self, params: Params, reach: float) -> tuple[float, int]:
        gpus = math.ceil(REACH * reach * math.sqrt(max(typical(params.arrival_rate), 1)))
        return REACH * reach, min(2 * gpus + 1, MAX_LEVELS)

    def shaping(self, params: Params) -> Shaping:
        """A difference of potentials, which leaves the best policy as it is (Ng, Harada and Russell, 1999).

        The potential is the profit on the jobs that time and money still allow. It charges an idle GPU at once for
        the profit that its share of the budget would have made later, which a discount would hide.
        """
        price, max_steps, unit = typical(params.gpu_price), typical(params.max_steps), cost_unit(params)
        profit = max(0.0, typical(params.job_revenue) - price / self.anchor.slots)  # on one job

        def jobs_allowed(obs: Observation) -> tuple[Tensor, Tensor]:
            steps_left = max_steps - obs["time_step"]
            by_time = torch.where(steps_left > 0, obs["queue_size"] + obs["expected_jobs"].double() * steps_left, 0.0)
            return by_time, obs["current_budget"].clamp_min(0) * (self.anchor.slots / (price or 1e-30))

        def shaped(obs: Observation, reward: Tensor, next_obs: Observation) -> Tensor:
            by_time, by_money = jobs_allowed(obs)
            gain = torch.minimum(*jobs_allowed(next_obs)) - torch.minimum(by_time, by_money)
            arrival_noise = (next_obs["incoming_jobs"] - obs["expected_jobs"]) * (by_time < by_money)  # has mean 0
            reward = reward + profit * (gain.float() - arrival_noise)
            return reward * obs["expected_jobs"].clamp_min(1).rsqrt() / (4 * unit)

        return shaped

    def billed_gpus(self, obs: Observation) -> Tensor:
        return obs["active_gpus"]

    def complete(self, params: Params, logged: dict[str, Tensor]) -> dict[str, Tensor]:
        zeros = torch.zeros_like(logged["queue_size"])
        return {"busy_slots": zeros, "expected_jobs": zeros + typical(params.arrival_rate)} | logged

    def onnx_inputs(self, params: Params) -> list[str]:
        names = ["time_step", "queue_size", "incoming_jobs", "expected_jobs", "current_budget"]
        return names + ["active_gpus", "ready_gpus"] * (params.supply.cold_start > 0)

    def from_onnx(self, inputs: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tensor]:
        return inputs, inputs["time_step"] == 0
