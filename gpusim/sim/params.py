"""The constants of the dynamics, in steps, from settings in seconds and hours."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import PerCluster, Range, extremes
from gpusim.workloads.poisson_table import PoissonTable
from gpusim.workloads.sizes import JobList, RequestShape
from gpusim.workloads.workload import Workload

HOUR_S = 3600.0
DUST = 1e-9  # of a GPU-step
UNSERVED_PRICE_FACTOR = 2.0  # undone work costs what a half-idle fleet would have paid to do it
Value = float | Tensor  # the same for all clusters, or float64 [clusters]


class Params(NamedTuple):
    max_steps: Value
    initial_budget: Value
    arrival_rate: Value  # mean jobs a step
    job_revenue: Value
    gpu_price: Value  # a GPU-step
    wait_penalty: Value  # a waiting job-step

    step_s: float = 1.0
    cold_start: int = 0
    slots: int = 1
    min_gpus: int = 0
    max_gpus: int = 2**24
    initial_gpus: int | None = 1
    queue_limit: int | None = None
    drop_wait: float = 0.0
    requests: RequestShape | None = None
    jobs: JobList | None = None

    @property
    def is_classic(self) -> bool:
        return self.requests is None and self.jobs is None

    @property
    def has_budget(self) -> bool:
        return isinstance(self.initial_budget, Tensor) or self.initial_budget != math.inf

    @property
    def working_bytes(self) -> int:
        """Roughly what one cluster needs during a step."""
        return 256 + 16 * self.cold_start + (0 if self.jobs is None else 40 * self.max_gpus)

    @property
    def job_work(self) -> float:
        """Slot-steps that the mean job needs."""
        if self.jobs is not None:
            return self.jobs.mean_work
        return 1.0 if self.requests is None else self.requests.mean


@dataclass(frozen=True)
class Model:
    """Everything that defines a problem. Parameters named in `ranges` are drawn at each reset."""

    params: Params
    ranges: dict[str, Range]
    workload: Workload
    longest_episode: int
    table: PoissonTable | None = None  # an env draws its arrivals from this, inside its step

    @property
    def varying(self) -> set[str]:
        """The parameters that differ by cluster, as a range or as a list."""
        return {*self.ranges, *(name for name, value in self.params._asdict().items() if isinstance(value, Tensor))}

    def draw_ranges(self, count: int, generator: torch.Generator, device: torch.device) -> dict[str, Tensor]:
        drawn = {}
        for name, span in self.ranges.items():
            uniform = torch.rand(count, generator=generator, device=device, dtype=torch.float64)
            if name == "max_steps":
                drawn[name] = (span.low + uniform * (span.high + 1 - span.low)).floor()
            else:
                drawn[name] = span.low + uniform * (span.high - span.low)
        return drawn


def build_model(env: EnvSettings, workload: Workload, device: torch.device, scale: float = 1.0) -> Model:
    """`scale` multiplies `env.job_arrival_rate`; a trace comes already scaled."""
    line, hours = workload.timeline, env.step_s / HOUR_S
    rate = _times(env.job_arrival_rate, scale * (1.0 if env.kind == "classic" else env.step_s))
    max_steps = env.max_steps or float(max(1, round(env.window_s / env.step_s)))
    if line is not None and env.kind != "classic" and extremes(max_steps)[1] > line.fit_steps:
        max_steps = float(line.fit_steps)
    values: dict[str, PerCluster] = {
        "max_steps": max_steps,
        "initial_budget": env.initial_budget or math.inf,
        "arrival_rate": rate if line is None or line.mean_rate is None else line.mean_rate,
        "job_revenue": env.job_revenue,
        "gpu_price": env.gpu_step_price if env.gpu_hour_price is None else _times(env.gpu_hour_price, hours),
        "wait_penalty": env.wait_step_penalty
        if env.wait_hour_penalty is None
        else _times(env.wait_hour_penalty, hours),
    }
    longest = int(extremes(max_steps)[1])
    if extremes(values["arrival_rate"])[1] * (longest if env.kind == "classic" else 10) > 2**30:
        raise GpusimError(
            "the queue could outgrow 32-bit counts; lower env.job_arrival_rate, env.max_steps or env.step_s"
        )
    params = Params(
        **{name: _value(value, env.num_envs, device) for name, value in values.items()},
        step_s=env.step_s,
        cold_start=math.ceil(env.cold_start_s / env.step_s - 1e-9),
        slots=env.slots_per_gpu,
        min_gpus=env.min_gpus,
        max_gpus=env.gpu_limit,
        initial_gpus=env.initial_gpus,
        queue_limit=env.queue_limit,
        drop_wait=env.drop_wait_s / env.step_s,
        requests=workload.requests,
        jobs=workload.jobs,
    )
    ranges = {name: span for name, span in values.items() if isinstance(span, Range)}
    if env.sampler == "torch":
        return Model(params, ranges, workload, longest)
    if line is not None or "arrival_rate" in ranges:
        raise GpusimError("env.sampler=table needs a classic env with steady arrival rates; use env.sampler=torch")
    return Model(params, ranges, workload, longest, PoissonTable.of(params.arrival_rate, env.num_envs, device))


def typical(value: Value) -> float:
    """One number to stand for a parameter. It reads from the device, so it is for set-up only."""
    return float(value.mean()) if isinstance(value, Tensor) else value


def _times(value: PerCluster, factor: float) -> PerCluster:
    if isinstance(value, Range):
        return Range(value.low * factor, value.high * factor)
    return tuple(each * factor for each in value) if isinstance(value, tuple) else value * factor


def _value(value: PerCluster, clusters: int, device: torch.device) -> Value:
    if isinstance(value, Range):
        return (value.low + value.high) / 2
    if not isinstance(value, tuple):
        return value
    if len(value) != clusters:
        raise GpusimError(f"a per-cluster list has {len(value)} entries for {clusters} clusters; match env.num_envs")
    return torch.tensor(value, dtype=torch.float64, device=device)
