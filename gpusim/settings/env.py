"""The `env` group."""

import math
from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from gpusim.settings.fields import (
    Column,
    Count,
    NonNegative,
    PerCluster,
    Positive,
    Share,
    TimeUnit,
    Whole,
    extremes,
    settings,
)

MAX_GPUS = 2**24  # counts stay exact in float32 up to here
MAX_COLD_START_STEPS = 10_000
MAX_DELAY_STEPS = 1000
MAX_REGIMES = 32
# A preset's version rises whenever the same seed and actions would give other arrivals, observations or rewards.
PRESET_VERSIONS = dict.fromkeys(("easy", "medium", "hard", "surge", "tide", "batch", "llm"), 1) | {"inference": 2}


_SUPPLY_KEYS = (
    *("reserved_gpus", "reserved_hour_price", "spot_share", "spot_hour_price", "spot_trace", "spot_notice_s"),
    *("spot_fallback", "gpus_per_node", "node_start_s", "node_idle_s"),
)


@settings
class SpotTraceSettings:
    """A table of the spot GPUs that are available over time. The keys mean what they do under `workload`."""

    path: str | None = None
    scale: Positive = 1.0
    time_column: Column | None = None
    time_unit: TimeUnit | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    time_zone: str | None = None
    decimal: Literal["point", "comma"] | None = None
    value_column: Column | None = None


@settings
class EnvSettings:
    """A `PerCluster` value is a number, a list with one entry per cluster, or `{low, high}`, drawn at each reset."""

    preset: str | None = None  # the name of the shipped file that these settings started from
    kind: str = "classic"  # of service: classic, inference, llm or batch
    num_envs: Count = 512
    sampler: Literal["torch", "table"] = (
        "torch"  # table: several times faster, for Poisson arrivals at a finite set of rates
    )

    step_s: Positive = 1.0
    max_steps: PerCluster | None = None
    window_s: Positive = 7200.0  # an episode's length where max_steps is unset
    initial_budget: PerCluster | None = None
    job_arrival_rate: PerCluster = 1.0  # a step in the classic model, a second in fleets
    regime_rates: tuple[NonNegative, ...] | None = None  # arrivals a step in each regime, in place of job_arrival_rate
    regime_transitions: tuple[tuple[Share, ...], ...] | None = None  # row i: the chances of the regime after i
    regime_visible: bool = True

    cold_start_s: PerCluster = 0.0
    metric_delay_s: PerCluster = 0.0  # the age of the measurements that a policy sees
    slots_per_gpu: Count = 1  # of a whole replica, where that has several GPUs
    profile: str | None = None  # of an LLM engine: a file from `gpusim calibrate`, or the name of a shipped one
    gpus_per_replica: Count | None = None  # unset: as the profile says, or else the manifest in `current`, or 1
    min_gpus: Whole = 0
    max_gpus: Count | None = None
    initial_gpus: Whole | None = None  # unset: enough for the opening load
    queue_limit: Whole | None = None
    drop_wait_s: Positive = 300.0  # the wait that a dropped request counts as

    job_revenue: PerCluster = 0.0
    gpu_hour_price: PerCluster | None = None
    wait_hour_penalty: PerCluster | None = None
    gpu_step_price: PerCluster = 2.5  # the classic prices, used where the hourly ones are unset
    wait_step_penalty: PerCluster = 1.0

    reserved_gpus: Annotated[int, Field(ge=0, le=MAX_GPUS)] | Literal["auto"] = 0  # always paid for, and used first
    reserved_hour_price: NonNegative | None = None
    spot_share: Share | Literal["auto"] = 0.0  # of the GPUs above the reservation
    spot_hour_price: NonNegative | None = None
    spot_trace: SpotTraceSettings = field(default_factory=SpotTraceSettings)
    spot_notice_s: NonNegative = 0.0  # from the warning to the loss
    spot_fallback: bool = False  # whether GPUs on demand cover missing spot
    gpus_per_node: Annotated[int, Field(ge=1, le=4096)] | None = None  # billed whole; unset: a node is a replica
    node_start_s: NonNegative = 0.0  # before the cold start of a replica on a new node
    node_idle_s: NonNegative = 0.0  # for which a node stays after it was last needed

    def __post_init__(self) -> None:
        if self.min_gpus > self.gpu_limit or self.gpu_limit > MAX_GPUS:
            raise ValueError(f"keep env.min_gpus <= env.max_gpus <= {MAX_GPUS}")
        if self.replica_limits[0] > self.replica_limits[1] or not self.replica_limits[1]:
            raise ValueError(f"no whole number of replicas of {self.replica_gpus} GPUs fits; raise env.max_gpus")
        if self.max_steps is not None:
            shortest, longest = extremes(self.max_steps)
            if not 1 <= shortest <= longest < 2**31 or shortest % 1 or longest % 1:
                raise ValueError("env.max_steps must be a whole number from 1 to 2^31 - 1")
        if self.initial_budget is not None and extremes(self.initial_budget)[0] == 0:
            raise ValueError("env.initial_budget must be above 0; set it to null for no budget")
        if self.longest_cold_start_s / self.step_s > MAX_COLD_START_STEPS:
            raise ValueError(f"env.cold_start_s spans over {MAX_COLD_START_STEPS} steps; raise env.step_s")
        if extremes(self.metric_delay_s)[1] / self.step_s > MAX_DELAY_STEPS:
            raise ValueError(f"env.metric_delay_s spans over {MAX_DELAY_STEPS:,} steps; lower it, or raise env.step_s")
        self._check_regimes()
        self._check_supply()

    def _check_supply(self) -> None:
        if self.reserved_gpus and self.reserved_hour_price is None:
            raise ValueError("a reservation needs its price; add env.reserved_hour_price")
        if self.spot_share and self.spot_hour_price is None:
            raise ValueError("spot GPUs need their price; add env.spot_hour_price")
        if (self.gpus_per_node or 1) > self.gpu_limit:
            raise ValueError("no whole node fits; raise env.max_gpus to env.gpus_per_node or more")
        for key in ("node_start_s", "node_idle_s", "spot_notice_s"):
            if getattr(self, key) / self.step_s > MAX_COLD_START_STEPS:
                raise ValueError(f"env.{key} spans over {MAX_COLD_START_STEPS} steps; lower it, or raise env.step_s")

    def _check_regimes(self) -> None:
        count, rows = len(self.regime_rates or ()), self.regime_transitions
        if self.regime_rates is None and rows is None:
            if not self.regime_visible:
                raise ValueError("this env has no regime to hide; choose env=surge or env=tide")
        elif not 1 <= count <= MAX_REGIMES:
            raise ValueError(f"give env.regime_rates a list of 1 to {MAX_REGIMES} arrival rates")
        elif rows is None or [len(row) for row in rows] != [count] * count:
            raise ValueError(
                f"env.regime_rates has {count} rate(s); give env.regime_transitions {count} row(s) of {count}"
            )
        elif any(abs(sum(row) - 1) > 1e-6 for row in rows):
            raise ValueError(
                "each row of env.regime_transitions holds the chances of the next regime; make it sum to 1"
            )

    @property
    def longest_cold_start_s(self) -> float:
        return extremes(self.cold_start_s)[1]

    @property
    def cold_start_steps(self) -> int:
        return self.steps_of(self.longest_cold_start_s)

    @property
    def start_steps(self) -> int:
        """Of a replica on a new node."""
        return self.cold_start_steps + self.steps_of(self.node_start_s)

    @property
    def supply_keys(self) -> list[str]:
        """Those of reservations, spot and nodes that are set."""
        return [key for key in _SUPPLY_KEYS if getattr(self, key) not in (None, 0, SpotTraceSettings())]

    @property
    def metric_delay_steps(self) -> int:
        return self.steps_of(extremes(self.metric_delay_s)[1])

    def steps_of(self, seconds: float) -> int:
        return math.ceil(seconds / self.step_s - 1e-9)

    @property
    def episode_steps(self) -> PerCluster:
        return self.max_steps or float(max(1, round(self.window_s / self.step_s)))

    @property
    def replica_gpus(self) -> int:
        return self.gpus_per_replica or 1

    @property
    def replica_limits(self) -> tuple[int, int]:
        return self.replicas_for(self.min_gpus), self.gpu_limit // self.replica_gpus

    def replicas_for(self, gpus: int) -> int:
        return -(-gpus // self.replica_gpus)

    @property
    def gpu_limit(self) -> int:
        return self.max_gpus or max(1, MAX_GPUS // self.slots_per_gpu)
