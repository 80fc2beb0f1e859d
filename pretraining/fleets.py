"""A batch of random fleets, each with its own load, requests, delays, routing and prices."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from gpusim.autoscalers.pretrained import ranges
from gpusim.autoscalers.pretrained.features import Facts
from gpusim.runtime.trees import map_tensors
from gpusim.settings.env import EnvSettings, Routing
from gpusim.settings.workload import WorkloadSettings
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.services import build_spec
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.bursts import draw_counts
from gpusim.workloads.demand import Arrivals
from gpusim.workloads.workload import Workload
from pretraining.loads import Load, log_uniform

ROUTED: tuple[Routing, ...] = ("random", "random", "random", "round_robin", "two_choices", "least_busy")
LONGEST_START = ranges.COLD_START_S[1] / ranges.STEP_S
USUAL_SHARE = 0.4
CPU = torch.device("cpu")


class Fleet(NamedTuple):
    """The numbers of one fleet, or tensors [fleets] of them."""

    params: Params[Any]
    facts: Facts
    freshness: Any  # In a step, the measured arrivals move this share of the way to the real ones. 1 is no smoothing.


def spec_of(routing: Routing, workload: WorkloadSettings, **keys: Any) -> EnvSpec:
    """Return a fleet whose starts all take the same time, since starts of varying length come in whole replicas."""
    env = EnvSettings(kind="inference", step_s=ranges.STEP_S, cold_start_sigma=0.0, gpu_hour_price=1.0, **keys)
    return build_spec(env, Workload(workload), routing, CPU)


def widest_model(routing: Routing) -> Model:
    """Return a model with room for every fleet. It has one slot, which each fleet's `capacity` multiplies."""
    keys = {"cold_start_s": ranges.COLD_START_S[1], "metric_delay_s": ranges.METRIC_DELAY_S[1]}
    return spec_of(routing, WorkloadSettings(days=0.01), min_gpus=1, wait_hour_penalty=1.0, **keys).model


def draw_fleet(routings: Sequence[Routing], rng: np.random.Generator) -> Fleet:
    """Draw a fleet. Each setting is often the preset's, and is otherwise most likely near the middle of its range."""

    def around(low: float, high: float) -> float:
        return (log_uniform(rng, low, high) * log_uniform(rng, low, high)) ** 0.5

    def either(usual: Any, other: Any) -> Any:
        return usual if rng.random() < USUAL_SHARE else other

    slots, duration_s = either(16, round(around(*ranges.SLOTS))), either(2.0, around(*ranges.DURATION_S))
    durations = either("fixed", str(rng.choice(["exponential", "lognormal"])))
    spec = spec_of(
        routings[int(rng.integers(len(routings)))],
        WorkloadSettings(days=0.01, duration_s=duration_s, durations=durations),
        slots_per_gpu=slots,
        cold_start_s=either(180.0, log_uniform(rng, *ranges.COLD_START_S)),
        metric_delay_s=either(30.0, ranges.STEP_S * rng.integers(round(ranges.METRIC_DELAY_S[1] / ranges.STEP_S) + 1)),
        wait_hour_penalty=either(1.6, around(*ranges.BACKLOG_PRICE)) * duration_s / slots,
    )
    numbers, slots, replicas = spec.nominal, spec.model.service.slots, log_uniform(rng, *ranges.MEAN_LOAD)
    params = numbers._replace(
        arrival_rate=replicas * slots / numbers.job_work,
        # The policy is told the settings, which are somewhat off.
        capacity=slots * (1.0 if rng.random() < 0.8 else rng.uniform(0.85, 1)),
        slowdown=either(1.0, around(0.6, 1 / 0.6)),
        cold_start=min(LONGEST_START, (numbers.cold_start or 0) * either(1.0, around(0.7, 1.6))),
    )
    return Fleet(params, Facts.of(spec), 1.0 if rng.random() < 0.75 else log_uniform(rng, 0.25, 1))


def stacked(fleets: Sequence[Fleet]) -> Fleet:
    params, *rest = tree_map(lambda *values: torch.tensor(values, dtype=torch.float64), *fleets)
    return Fleet(params, *map_tensors(Tensor.float, tuple(rest)))


class Library:
    """A library holds the loads as tensors, and draws arrivals from them."""

    def __init__(self, loads: Sequence[Load], generator: torch.Generator) -> None:
        self.profiles, self.cvs = (
            torch.tensor(np.stack(each), dtype=torch.float32) for each in zip(*loads, strict=True)
        )
        self.peaks = torch.tensor([np.quantile(each.profile, 0.95) for each in loads], dtype=torch.float32)
        self.steps, self.generator = self.profiles.shape[1], generator

    def arrivals(self, params: Params, load: Tensor, position: Tensor, steps: int) -> Arrivals:
        """Draw [steps, fleets] arrivals. Each fleet follows its own `load` from its own `position`."""
        places = load, position + torch.arange(steps)[:, None]
        dispersion = self.cvs[places].double().square()
        jobs = draw_counts(self.profiles[places] * params.arrival_rate, dispersion, self.generator)
        return Arrivals(jobs, params.service.shape.draw_work(jobs, self.generator), dispersion=dispersion)
