"""Everything that defines an env, built from settings in seconds and hours."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from gpusim.common.errors import GpusimError
from gpusim.runtime.trees import map_tensors
from gpusim.settings.env import FOREVER_S, EnvSettings, Routing
from gpusim.settings.fields import PerCluster, Range, extremes, scaled, typical
from gpusim.sim.model import Model
from gpusim.sim.params import HOUR_S, Params, as_tensors
from gpusim.sim.scoring import Scoring
from gpusim.sim.service import Service
from gpusim.sim.supply import INITIAL_UTILISATION, Supply
from gpusim.sim.view import AgentView, Anchor
from gpusim.workloads.demand import Cursor, Demand, DrawnDemand, EpisodeStart, SteadyDemand
from gpusim.workloads.poisson_table import PoissonTable
from gpusim.workloads.regimes import RegimeDemand
from gpusim.workloads.timeline import Timeline
from gpusim.workloads.workload import Workload

_AND_FILES = ", and files "
FIRST_SPOT_SHARE = 0.5  # Agents train with this share where the setting is `auto`.


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a kind of service builds from the settings."""

    service: Service
    supply: Supply
    view: AgentView
    scoring: Scoring
    demand: Demand
    timeline: Timeline | None  # None stands for a steady rate without end.
    max_steps: PerCluster
    job_work: float = 1.0
    service_params: Any = None  # This becomes `Params.service`, and is a tree of plain numbers.
    # Where the duration is a range, these are the last two fields at each of its evenly spaced values.
    by_duration: tuple[tuple[float, Any], ...] = ()
    rate_steps: float  # A step lasts this long, in the unit of time of env.job_arrival_rate.
    backlog_steps: float  # The arrivals of this many steps must fit in a 32-bit count.
    mean_rate: float | None = None  # These arrivals a step take the place of env.job_arrival_rate.
    notes: tuple[str, ...] = ()
    files: str = ""  # This text stands for what was read from files other than the trace.


class Kind(NamedTuple):
    """A kind of service, as `env.kind` names it."""

    service: type[Service]
    build: Callable[[EnvSettings, Workload, Routing, torch.device], Parts]
    anchor: Callable[..., Anchor]  # It rebuilds a saved policy's anchor from its fields.
    # It refuses settings that do not fit before any long work, and fills in those that follow from others.
    resolve: Callable[[EnvSettings], EnvSettings]
    keys: tuple[str, ...] = ()  # These keys of `env` are for this kind alone.
    manifest_keys: tuple[str, ...] = ("gpus_per_node",)  # The user's manifest gives these keys their defaults.
    routings: tuple[Routing, ...] = ("shared",)  # The first is the default.
    # It takes the slots of a replica, and gives an env that looks the same to an agent and needs no file.
    stand_in: Callable[[EnvSettings, int], EnvSettings] = lambda env, slots: env


class Calendar(NamedTuple):
    """The dates of the load, for rules that follow the clock."""

    start_s: float | None  # The load begins at this Unix time, if it has dates.
    steps: int


@dataclass(frozen=True, kw_only=True)
class EnvSpec:
    kind: str
    env: EnvSettings  # Here the keys that were unset have their values.
    routing: Routing
    device: torch.device
    model: Model
    nominal: Params[float]  # A list counts here as its mean, and a range as its middle.
    lists: dict[str, tuple[float, ...]]  # These parameters have an entry for each cluster.
    ranges: dict[str, Range]  # These parameters are drawn at each reset.
    by_duration: dict[str, Any]  # `Parts.by_duration` as fields of `Params`, whose leaves are float64 [durations]
    fixed_delays: frozenset[str]  # These delays are the model's longest in every cluster, and None in `params`.
    cold_start: int  # A replica on a new node takes this many steps to start, on average in the slowest cluster.
    longest_episode: int
    workload: Workload
    timeline: Timeline | None
    demand: Demand
    scoring: Scoring
    table: PoissonTable | None  # If there is a table, an env draws its arrivals from it, inside its step.
    notes: tuple[str, ...]  # A reader of the results should know these things about the input.
    files: str

    @classmethod
    def of(
        cls, parts: Parts, env: EnvSettings, workload: Workload, routing: Routing, device: torch.device
    ) -> "EnvSpec":
        values = _values_in_steps(parts, env, workload)
        if extremes(values["arrival_rate"])[1] * parts.backlog_steps > 2**30:
            raise GpusimError(
                "the queue could outgrow 32-bit counts; lower env.job_arrival_rate, workload.scale or the run's length"
            )
        lists = {name: value for name, value in values.items() if isinstance(value, tuple)}
        if counts := {len(value) for value in lists.values()} - {env.num_envs}:
            raise GpusimError(
                f"a per-cluster list has {min(counts)} entries for {env.num_envs} clusters; match env.num_envs"
            )
        ranges = {name: value for name, value in values.items() if isinstance(value, Range)}
        nominal = Params(**{name: typical(value) for name, value in values.items()}, service=parts.service_params)
        if env.reserved_gpus == "auto":
            nominal = nominal._replace(reserved_gpus=_first_reservation(parts, nominal))
        has_budget = env.initial_budget is not None
        return cls(
            kind=env.kind,
            env=env,
            routing=routing,
            device=device,
            model=Model(parts.service, parts.supply, parts.view, env.step_s, has_budget, env.metric_delay_steps),
            nominal=nominal,
            lists=lists,
            ranges=ranges,
            by_duration=_as_table(parts.by_duration, device),
            fixed_delays=frozenset({"cold_start", "metric_delay"} - {*lists, *ranges}),
            cold_start=env.start_steps,
            longest_episode=int(extremes(parts.max_steps)[1]),
            workload=workload,
            timeline=parts.timeline,
            demand=parts.demand,
            scoring=parts.scoring,
            table=_rate_table(parts, values["arrival_rate"], device) if env.sampler == "table" else None,
            notes=(*(workload.trace.warnings if workload.trace else ()), *parts.notes),
            files=parts.files,
        )

    @cached_property
    @torch.inference_mode(False)  # Scoring may ask first, and training takes gradients through these tensors.
    def params(self) -> Params:
        """Return the nominal numbers as tensors that all clusters share. `listed` and `draw_ranges` replace some."""
        fixed: dict[str, Any] = dict.fromkeys(self.fixed_delays)
        return as_tensors(self.nominal, self.device)._replace(**fixed)

    @cached_property
    @torch.inference_mode(False)
    def listed(self) -> dict[str, Tensor]:
        """Return the parameters that are given as lists, each as float64 [clusters]."""
        return {name: torch.tensor(each, dtype=torch.float64, device=self.device) for name, each in self.lists.items()}

    @property
    def is_random(self) -> bool:
        """Return whether two runs of one policy from one place on the timeline can differ."""
        return self.demand.is_random or self.model.has_shocks or bool(self.varying)

    @property
    def hides_regime(self) -> bool:
        return isinstance(self.demand, RegimeDemand) and not self.demand.is_visible

    def start(self, clusters: int, origins: Tensor | None, generator: torch.Generator) -> tuple[Cursor, EpisodeStart]:
        """Draw the start of an episode in each cluster, as `Demand.init` does, and the seed of its shocks."""
        cursor, start = self.demand.init(clusters, origins, generator)
        if not self.model.has_shocks:
            return cursor, start
        seed = torch.randint(2**30, (clusters,), generator=generator, device=self.device, dtype=torch.int32)
        return cursor, start._replace(seed=seed)

    def draw_ranges(self, count: int, generator: torch.Generator) -> dict[str, Any]:
        """Draw the fields of `Params` that are ranges. A duration comes with all numbers that follow from it."""
        drawn: dict[str, Any] = {}
        for name, span in self.ranges.items():
            uniform = torch.rand(count, generator=generator, device=self.device, dtype=torch.float64)
            if name == "max_steps":
                drawn[name] = (span.low + uniform * (span.high + 1 - span.low)).floor()
            elif name == "job_work":
                rows = (uniform * len(self.by_duration[name])).long()
                drawn |= map_tensors(partial(torch.take, index=rows), self.by_duration)
            else:
                drawn[name] = span.low + uniform * (span.high - span.low)
        return drawn

    def with_room_for(self, **longest: int) -> "EnvSpec":
        """Return the same fleet in a model that serves any `cold_start` or `metric_delay` of up to these steps."""
        model, supply = self.model, self.model.supply
        supply = replace(supply, replica_start=max(supply.replica_start, longest.get("cold_start", 0)))
        model = replace(model, supply=supply, metric_delay=max(model.metric_delay, longest.get("metric_delay", 0)))
        return replace(self, model=model, fixed_delays=self.fixed_delays - longest.keys())

    def highest(self, name: str) -> float:
        """Return the highest value that any cluster has for this field of `Params`."""
        return extremes((self.lists | self.ranges).get(name, getattr(self.nominal, name)))[1]

    @property
    def varying(self) -> set[str]:
        """Return the names of the parameters that differ by cluster."""
        return {*self.ranges, *self.lists}

    @property
    def calendar(self) -> Calendar:
        trace, line = self.workload.trace, self.timeline
        return Calendar(trace.start_s if trace else None, len(line.profile) if line else self.longest_episode)

    @property
    def fit_dates(self) -> tuple[float, float] | None:
        """Return the Unix times at which the fit part begins and ends, if the trace has dates."""
        if (start_s := self.calendar.start_s) is None or self.timeline is None:
            return None
        return start_s, start_s + self.timeline.fit_steps * self.model.step_s

    @property
    def peak_load(self) -> float:
        """Return the GPUs that the highest arrival rate of the fit part would keep busy."""
        peak = self.highest("arrival_rate")
        if isinstance(self.demand, RegimeDemand):
            peak = float(self.demand.chain.rates.max())
        elif self.timeline is not None:
            peak *= float(self.timeline.profile[: self.timeline.fit_steps].max())
        return peak * self.highest("job_work") / self.model.service.slots

    @property
    def load_signature(self) -> str:
        of_files = f"{_AND_FILES}{zlib.crc32(self.files.encode()):x}" * bool(self.files)
        return "" if self.timeline is None else self.timeline.signature + of_files

    @property
    def trace_digest(self) -> str | None:
        """Return a hash of the trace. It covers the file's own CVs only where the arrivals are drawn with them."""
        if (trace := self.workload.trace) is None:
            return self.workload.members_digest if self.workload.members else None
        dispersion = None if self.timeline is None else self.timeline.dispersion
        if trace.arrival_cvs is None or dispersion is None or self.workload.settings.arrival_cv is not None:
            return trace.digest
        return f"{trace.digest}{zlib.crc32(dispersion.astype('<f4').tobytes()):x}"

    def require_same_load(self, signature: str, digest: str | None) -> None:
        """Refuse to resume a run on another load. A checkpoint of version 1 has no digest."""
        own, saved = self.load_signature.partition(_AND_FILES), signature.partition(_AND_FILES)
        if own[0] == saved[0] and own != saved:
            raise GpusimError(
                "the profile or the spot trace has changed since the run began; restore it, or start anew"
            )
        if own == saved and digest in (None, self.trace_digest):
            return
        if self.workload.members:
            raise GpusimError(
                "a trace was changed, added or removed since the run began, or is read differently; give the "
                "originals as workload.paths=, or start a new run"
            )
        raise GpusimError(
            "the trace has changed since the run began, or is read differently; give the original as "
            "workload.path=FILE, name its columns as they were read then, or start a new run"
        )


def _values_in_steps(parts: Parts, env: EnvSettings, workload: Workload) -> dict[str, PerCluster]:
    """Return the fields of `Params`. Ranges are drawn in this order."""
    rate = scaled(env.job_arrival_rate, workload.settings.mean_scale * parts.rate_steps)
    for given in (parts.mean_rate, None if parts.timeline is None else parts.timeline.mean_rate):
        rate = rate if given is None else given
    if isinstance(scale := workload.settings.scale, Range):
        if not isinstance(parts.demand, DrawnDemand | SteadyDemand) or isinstance(rate, tuple | Range):
            raise GpusimError(
                "a range of workload.scale needs one rate to draw arrivals at, and no request log, regimes, or list "
                "or range of rates; give one number"
            )
        rate = scaled(scale, rate / typical(scale))
    job_work: PerCluster = parts.job_work
    if isinstance(workload.settings.duration_s, Range):
        if not parts.by_duration:
            raise GpusimError("a range of workload.duration_s needs env=inference, and no request log; give one number")
        job_work = Range(parts.by_duration[0][0], parts.by_duration[-1][0])
    hours = env.step_s / HOUR_S
    price = env.gpu_step_price if env.gpu_hour_price is None else scaled(env.gpu_hour_price, hours)
    penalty = env.wait_step_penalty if env.wait_hour_penalty is None else scaled(env.wait_hour_penalty, hours)
    per_second = (1 - 1e-12) / env.step_s  # The factor lets 0.3 / 0.1 round up to 3.
    return {
        "max_steps": parts.max_steps,
        "initial_budget": env.initial_budget or math.inf,
        "arrival_rate": rate,
        "job_work": job_work,
        "job_revenue": env.job_revenue,
        "gpu_price": scaled(price, env.replica_gpus),
        "wait_penalty": penalty,
        "reserved_price": (env.reserved_hour_price or 0.0) * hours,
        "spot_price": (env.spot_hour_price or 0.0) * hours,
        "reserved_gpus": 0.0 if env.reserved_gpus == "auto" else float(env.reserved_gpus),
        "spot_share": FIRST_SPOT_SHARE if env.spot_share == "auto" else env.spot_share,
        "cold_start": scaled(env.cold_start_s, per_second),
        "metric_delay": scaled(env.metric_delay_s or 0.0, per_second),
        "capacity": 1.0,
        "slowdown": 1.0,
        "grace": min(FOREVER_S if env.grace_s is None else env.grace_s, FOREVER_S) / env.step_s,
        "timeout": (env.timeout_s or math.inf) / env.step_s,
        "failure_chance": -math.expm1(-env.step_s / (env.replica_mtbf_s or math.inf)),
    }


def _as_table(rows: tuple[tuple[float, Any], ...], device: torch.device) -> dict[str, Any]:
    if not rows:
        return {}
    job_work, service = tree_map(lambda *column: torch.tensor(column, dtype=torch.float64, device=device), *rows)
    return {"job_work": job_work, "service": service}


def _first_reservation(parts: Parts, params: Params[float]) -> float:
    """Return a first guess for `auto`, from the load of the fit part. Agents train with it."""
    line, supply = parts.timeline, parts.supply
    assert line is not None
    # The last GPU pays if it is in use for a larger share of the time than its price is of that on demand.
    share = params.reserved_price * supply.replica_gpus / max(params.gpu_price, 1e-300)
    level = np.quantile(line.profile[: line.fit_steps], max(0.0, 1 - share))
    load = level * params.arrival_rate * params.job_work / parts.service.slots
    return float(min(round(load / INITIAL_UTILISATION), supply.max_gpus) * supply.replica_gpus * (share < 1))


def _rate_table(parts: Parts, rate: PerCluster, device: torch.device) -> PoissonTable:
    """Return a table with a rate for each cluster, for each regime, or for each step of the fit part."""
    line = parts.timeline
    if isinstance(rate, Range) or not parts.demand.is_plain_poisson or (line and isinstance(rate, tuple)):
        raise GpusimError(
            "env.sampler=table needs Poisson arrivals (workload.arrival_cv=1) of equal size, at a finite set of rates, "
            "from one load; use env.sampler=torch"
        )
    if isinstance(parts.demand, RegimeDemand):
        return PoissonTable.of(torch.as_tensor(parts.demand.chain.rates), device)
    rates = torch.tensor(rate, dtype=torch.float64)
    return PoissonTable.of(rates if line is None else torch.as_tensor(line.profile[: line.fit_steps]) * rates, device)
