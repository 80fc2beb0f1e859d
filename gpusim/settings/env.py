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

MAX_GPUS = 2**24  # Counts stay exact in float32 up to this number.
MAX_COLD_START_STEPS = 10_000
MAX_DELAY_STEPS = 1000
MAX_REGIMES = 32
FOREVER_S = 1e9  # A grace period of this length never ends.
MAX_PRICE = 1e15  # Rewards are float32, and learners square them.
# A preset's version rises whenever the same seed and actions would give other arrivals, observations or rewards.
PRESET_VERSIONS = dict.fromkeys(("easy", "medium", "hard", "surge", "tide", "surge_hidden", "tide_hidden"), 1)
PRESET_VERSIONS |= {"inference": 3, "llm": 2, "batch": 2, "servegen": 1}
Routing = Literal["shared", "least_busy", "random", "round_robin", "two_choices", "prefix"]


_SUPPLY_KEYS = (
    *("reserved_gpus", "reserved_hour_price", "spot_share", "spot_hour_price", "spot_trace", "spot_notice_s"),
    *("spot_fallback", "gpus_per_node", "node_start_s", "node_idle_s"),
)


@settings
class SpotTraceSettings:
    """These keys say how to read the table of the spot GPUs that are available over time."""

    path: str | None = None  #: File of the spot GPUs available over time. If unset, spot is never lost.
    scale: Positive = 1.0  #: Factor on the counts in the spot trace.
    time_column: Column | None = None  #: Spot trace's column of times. If unset, it is detected.
    time_unit: TimeUnit | None = None  #: Unit of the spot trace's times. If unset, it is detected.
    date_order: Literal["dmy", "mdy", "ymd"] | None = None  #: Order of day, month and year in the spot trace.
    time_zone: str | None = None  #: Time zone of the spot trace's times, where they have none.
    decimal: Literal["point", "comma"] | None = None  #: Decimal mark of the spot trace.
    value_column: Column | None = None  #: Spot trace's column of counts. If unset, it is detected.


@settings
class EnvSettings:
    """A `PerCluster` value is a number, a list with one entry per cluster, or `{low, high}`, drawn at each reset."""

    preset: str | None = None  #: Name of the preset that these settings started from. `env=` sets it.
    kind: str = "classic"  #: Kind of service: `classic`, `inference`, `llm` or `batch`. The preset sets it.
    num_envs: Count = 512  #: Clusters that are stepped at once.
    #: Poisson sampler. `table` is several times faster, but serves only a finite set of rates.
    sampler: Literal["torch", "table"] = "torch"
    #: Whether observations have the key `critic`. With `auto`, they do under a hidden regime, and in a fleet with
    #: settings that differ by cluster. The built-in agents never read it.
    critic: bool | Literal["auto"] = "auto"

    step_s: Positive = 1.0  #: Seconds in a step. The classic model uses it only to bin a trace.
    max_steps: PerCluster | None = None  #: Steps in an episode. If unset, `env.window_s` sets the length.
    window_s: Positive = 7200.0  #: Seconds in an episode, where `env.max_steps` is unset.
    initial_budget: PerCluster | None = None  #: Money that a cluster starts with. If unset, it has no budget.
    #: Mean arrivals: a step in the classic model, and a second in fleets. A trace brings its own rate.
    job_arrival_rate: PerCluster = 1.0
    #: Arrivals a step in each regime of the classic model. They replace `env.job_arrival_rate`.
    regime_rates: tuple[NonNegative, ...] | None = None
    #: Transition matrix of the regimes. Row i holds the chances of each regime after regime i.
    regime_transitions: tuple[tuple[Share, ...], ...] | None = None
    regime_visible: bool = True  #: Whether policies can see the regime.

    cold_start_s: PerCluster = 0.0  #: Mean seconds from asking for a replica until it serves.
    #: Standard deviation of the logarithm of a start's length. If unset, it is 0.2. The classic model has none.
    cold_start_sigma: Annotated[float, Field(ge=0, le=1)] | None = None
    #: Age, in seconds, of the measurements that a fleet's policy sees. If unset, it is that of the platform in
    #: `current`, or else the 30 s of Prometheus, rounded down to whole steps. On `batch` it is then 0.
    metric_delay_s: PerCluster | None = None
    #: Whether a gauge, such as the running requests, is a `sample` of one moment or the `mean` over a step. If unset,
    #: it is what the platform in `current` reports, or else a sample wherever there is a metric delay.
    gauges: Literal["sample", "mean"] | None = None
    #: Seconds until a released replica is killed, and its unfinished requests are dropped. If unset, it is what
    #: `current` says, or 30. Batch jobs are never killed.
    grace_s: NonNegative | None = None
    timeout_s: Positive | None = None  #: Seconds after which a client cancels a request that has not finished.
    retries: Annotated[int, Field(ge=0, le=10)] = 0  #: Times that a client tries again after a timeout.
    #: Mean seconds between failures of one replica. A failure drops its requests, and it then starts again.
    replica_mtbf_s: Positive | None = None
    slots_per_gpu: Count = 1  #: Requests that a whole replica runs at once, even if it has several GPUs.
    #: Serving profile of `env=llm`, in place of `env.slots_per_gpu`: a file from `gpusim calibrate`, or the name of a
    #: shipped one. If unset, it is `llama-8b`.
    profile: str | None = None
    #: vLLM's `--max-num-seqs` on `llm`. If unset, it is what `current` says, or the profile's.
    max_num_seqs: Count | None = None
    #: vLLM's `--max-num-batched-tokens` on `llm`. If unset, it is what `current` says, or the profile's.
    max_num_batched_tokens: Count | None = None
    #: Tokens that a replica's KV cache holds on `llm`. If unset, it is the profile's.
    kv_cache_tokens: Count | None = None
    #: Whether each replica of `llm` caches prefixes, as vLLM does by default. If unset, it does, unless `current` has
    #: `--no-enable-prefix-caching`. Only a load with prefixes or a `workload.prefix_hit_rate` gets hits.
    prefix_caching: bool | None = None
    #: GPUs in a replica. If unset, it is what `current` asks for, or the profile's, or 1.
    gpus_per_replica: Count | None = None
    min_gpus: Whole = 0  #: Fewest GPUs that a fleet may have.
    max_gpus: Count | None = None  #: Most GPUs that a fleet may have.
    initial_gpus: Whole | None = None  #: GPUs at the start. If unset, there are enough for the initial load.
    queue_limit: Whole | None = None  #: Most requests that may wait on `inference`. The rest are dropped.
    drop_wait_s: Positive = 300.0  #: Seconds that a dropped request counts as having waited.

    job_revenue: PerCluster = 0.0  #: Revenue for each job served.
    gpu_hour_price: PerCluster | None = None  #: Price of one GPU for an hour, on demand.
    wait_hour_penalty: PerCluster | None = None  #: Penalty for one job that waits for an hour.
    gpu_step_price: PerCluster = 2.5  #: Price of one GPU for a step, where `env.gpu_hour_price` is unset.
    wait_step_penalty: PerCluster = 1.0  #: Penalty for a job that waits a step, where the hourly one is unset.

    #: Reserved GPUs, which are always paid for and are used first. `auto` chooses each policy's best count.
    reserved_gpus: Annotated[int, Field(ge=0, le=MAX_GPUS)] | Literal["auto"] = 0
    reserved_hour_price: NonNegative | None = None  #: Price of one reserved GPU for an hour.
    #: Share of the nodes above the reservation that is asked for as spot, rounded down. `auto` chooses each policy's
    #: best of 0, 0.25, 0.5, 0.75 and 1, and agents then train with 0.5.
    spot_share: Share | Literal["auto"] = 0.0
    spot_hour_price: NonNegative | None = None  #: Price of one spot GPU for an hour.
    spot_trace: SpotTraceSettings = field(default_factory=SpotTraceSettings)
    spot_notice_s: NonNegative = 0.0  #: Seconds from a spot warning to the loss, rounded down to whole steps.
    spot_fallback: bool = False  #: Whether GPUs on demand cover missing spot GPUs.
    #: GPUs in a node. Nodes are billed whole. If unset, a node is one replica.
    gpus_per_node: Annotated[int, Field(ge=1, le=4096)] | None = None
    node_start_s: NonNegative = 0.0  #: Seconds that a new node takes to start, before its replicas' cold start.
    node_idle_s: NonNegative = 0.0  #: Seconds for which a node stays after it was last needed.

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
        if extremes(self.metric_delay_s or 0.0)[1] / self.step_s > MAX_DELAY_STEPS:
            raise ValueError(f"env.metric_delay_s spans over {MAX_DELAY_STEPS:,} steps; lower it, or raise env.step_s")
        for key in ("job_revenue", "gpu_hour_price", "wait_hour_penalty", "gpu_step_price", "wait_step_penalty"):
            if extremes(getattr(self, key) or 0.0)[1] > MAX_PRICE:
                raise ValueError(f"env.{key} is over {MAX_PRICE:g}; give prices in a larger unit of money")
        if self.retries and self.timeout_s is None:
            raise ValueError("a client tries again only after a timeout; add env.timeout_s, or remove env.retries")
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
        """Return the steps that a replica on a new node takes to start."""
        return self.cold_start_steps + self.steps_of(self.node_start_s)

    @property
    def supply_keys(self) -> list[str]:
        """Return the keys for reservations, spot and nodes that are set."""
        return [key for key in _SUPPLY_KEYS if getattr(self, key) not in (None, 0, SpotTraceSettings())]

    @property
    def metric_delay_steps(self) -> int:
        return self.steps_of(extremes(self.metric_delay_s or 0.0)[1])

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
