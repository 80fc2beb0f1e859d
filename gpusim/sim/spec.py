"""Everything that defines an env, from settings in seconds and hours."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
import torch

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import PerCluster, Range, extremes, scaled
from gpusim.sim.params import HOUR_S, Calendar, Params, Value, typical
from gpusim.sim.scoring import Scoring
from gpusim.sim.service import Service
from gpusim.sim.supply import Supply
from gpusim.sim.supply.on_demand import OPENING_UTILISATION
from gpusim.sim.view import AgentView
from gpusim.workloads.demand import Demand
from gpusim.workloads.poisson_table import PoissonTable
from gpusim.workloads.regimes import RegimeDemand
from gpusim.workloads.timeline import Timeline
from gpusim.workloads.workload import Workload

_AND_FILES = ", and files "
FIRST_SPOT_SHARE = 0.5  # under `auto`, what agents train with


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a service module builds."""

    service: Service
    supply: Supply
    view: AgentView
    scoring: Scoring
    demand: Demand
    timeline: Timeline | None  # None: a steady rate, without end
    max_steps: PerCluster
    rate_steps: float  # the length of a step, in the unit of time that env.job_arrival_rate is given in
    backlog_steps: float  # the arrivals of this many steps must fit in a 32-bit count
    mean_rate: float | None = None  # arrivals a step, in place of env.job_arrival_rate
    notes: tuple[str, ...] = ()
    files: str = ""  # stands for what was read from files other than the trace


@dataclass(frozen=True)
class EnvSpec:
    kind: str
    params: Params
    ranges: dict[str, Range]  # the parameters that are drawn at each reset
    workload: Workload
    timeline: Timeline | None
    demand: Demand
    scoring: Scoring
    longest_episode: int
    table: PoissonTable | None  # if set, an env draws its arrivals from this, inside its step
    notes: tuple[str, ...]  # what a reader of the results should know about the input
    files: str  # as in `Parts`

    @classmethod
    def of(cls, parts: Parts, env: EnvSettings, workload: Workload, device: torch.device) -> "EnvSpec":
        line, hours = parts.timeline, env.step_s / HOUR_S
        rate = scaled(env.job_arrival_rate, workload.settings.scale * parts.rate_steps)
        if parts.mean_rate is not None:
            rate = parts.mean_rate
        values: dict[str, PerCluster] = {
            "max_steps": parts.max_steps,
            "initial_budget": env.initial_budget or math.inf,
            "arrival_rate": rate if line is None or line.mean_rate is None else line.mean_rate,
            "job_revenue": env.job_revenue,
            "gpu_price": env.gpu_step_price if env.gpu_hour_price is None else scaled(env.gpu_hour_price, hours),
            "wait_penalty": env.wait_step_penalty,
            "cold_start": scaled(env.cold_start_s, (1 - 1e-12) / env.step_s),  # so that 0.3 / 0.1 rounds up to 3
        }
        values["gpu_price"] = scaled(values["gpu_price"], env.replica_gpus)
        if env.wait_hour_penalty is not None:
            values["wait_penalty"] = scaled(env.wait_hour_penalty, hours)
        if extremes(values["arrival_rate"])[1] * parts.backlog_steps > 2**30:
            raise GpusimError(
                "the queue could outgrow 32-bit counts; lower env.job_arrival_rate, env.max_steps or env.step_s"
            )
        longest = int(extremes(parts.max_steps)[1])
        on_device = {name: _on_device(value, env.num_envs, device) for name, value in values.items()}
        params = Params(
            **on_device,
            step_s=env.step_s,
            service=parts.service,
            supply=parts.supply,
            view=parts.view,
            calendar=Calendar(
                workload.trace.start_s if workload.trace else None, len(line.profile) if line else longest
            ),
            replica_gpus=env.replica_gpus,
            metric_delay=env.metric_delay_steps,
            spot_share=FIRST_SPOT_SHARE if env.spot_share == "auto" else env.spot_share,
        )
        params = params._replace(reserved_gpus=_reservation(env, params, line))
        ranges = {name: span for name, span in values.items() if isinstance(span, Range)}

        table = _rate_table(params, parts, ranges, device) if env.sampler == "table" else None
        notes = (*(workload.trace.warnings if workload.trace else ()), *parts.notes)
        return cls(
            env.kind, params, ranges, workload, line, parts.demand, parts.scoring, longest, table, notes, parts.files
        )

    @property
    def varying(self) -> set[str]:
        """The parameters that differ by cluster, as a range or as a list."""
        return {*self.ranges, *self.params.per_cluster()}

    @property
    def load_signature(self) -> str:
        of_files = f"{_AND_FILES}{zlib.crc32(self.files.encode()):x}" * bool(self.files)
        return "" if self.timeline is None else self.timeline.signature + of_files

    @property
    def fit_dates(self) -> tuple[float, float] | None:
        """The Unix times at which the fit part begins and ends, if the trace has dates."""
        trace = self.workload.trace
        if trace is None or trace.start_s is None or self.timeline is None:
            return None
        return trace.start_s, trace.start_s + self.timeline.fit_steps * self.params.step_s

    @property
    def peak_load(self) -> float:
        """The GPUs that the highest arrival rate of the fit part would keep busy."""
        rate, line = self.params.arrival_rate, self.timeline
        peak = self.ranges["arrival_rate"].high if "arrival_rate" in self.ranges else float(torch.as_tensor(rate).max())
        if isinstance(self.demand, RegimeDemand):
            peak = float(self.demand.chain.rates.max())
        elif line is not None:
            peak *= float(line.profile[: line.fit_steps].max())
        return peak * self.params.service.job_work / self.params.service.slots

    @property
    def trace_digest(self) -> str | None:
        return None if self.workload.trace is None else self.workload.trace.digest

    def require_same_load(self, signature: str, digest: str | None) -> None:
        """A checkpoint of 0.1.0 has no digest."""
        own, saved = self.load_signature.partition(_AND_FILES), signature.partition(_AND_FILES)
        if own[0] == saved[0] and own != saved:
            raise GpusimError(
                "the profile or the spot trace has changed since the run began; restore it, or start anew"
            )
        if own != saved or digest not in (None, self.trace_digest):
            raise GpusimError(
                "the trace has changed since the run began; give the original as workload.path=FILE, or start a new run"
            )

    def draw_ranges(self, count: int, generator: torch.Generator, device: torch.device) -> dict[str, torch.Tensor]:
        drawn = {}
        for name, span in self.ranges.items():
            uniform = torch.rand(count, generator=generator, device=device, dtype=torch.float64)
            if name == "max_steps":
                drawn[name] = (span.low + uniform * (span.high + 1 - span.low)).floor()
            else:
                drawn[name] = span.low + uniform * (span.high - span.low)
        return drawn


def _reservation(env: EnvSettings, params: Params, line: Timeline | None) -> float:
    """For `auto`, a first guess from the load of the fit part. Agents train with it."""
    if env.reserved_gpus != "auto":
        return float(env.reserved_gpus)
    assert line is not None and params.supply.prices is not None and params.supply.prices.reserved is not None
    # The last GPU pays if it is in use for a larger share of the time than its price is of that on demand.
    share = params.supply.prices.reserved * params.replica_gpus / max(typical(params.gpu_price), 1e-300)
    level = np.quantile(line.profile[: line.fit_steps], max(0.0, 1 - share))
    load = level * typical(params.arrival_rate) * params.service.job_work / params.service.slots
    return float(min(round(load / OPENING_UTILISATION), params.supply.max_gpus) * params.replica_gpus * (share < 1))


def _rate_table(params: Params, parts: Parts, ranges: dict[str, Range], device: torch.device) -> PoissonTable:
    """With a rate for each cluster, for each regime, or for each step of the fit part."""
    line, rate = parts.timeline, params.arrival_rate
    if "arrival_rate" in ranges or not parts.demand.is_plain_poisson or (line and isinstance(rate, torch.Tensor)):
        raise GpusimError(
            "env.sampler=table needs Poisson arrivals of equal size, at a finite set of rates; use env.sampler=torch"
        )
    if isinstance(parts.demand, RegimeDemand):
        return PoissonTable.of(torch.as_tensor(parts.demand.chain.rates), device)
    return PoissonTable.of(rate if line is None else torch.as_tensor(line.profile[: line.fit_steps]) * rate, device)


def _on_device(value: PerCluster, clusters: int, device: torch.device) -> Value:
    if isinstance(value, Range):
        return (value.low + value.high) / 2
    if not isinstance(value, tuple):
        return value
    if len(value) != clusters:
        raise GpusimError(f"a per-cluster list has {len(value)} entries for {clusters} clusters; match env.num_envs")
    return torch.tensor(value, dtype=torch.float64, device=device)
