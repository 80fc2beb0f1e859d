"""Settings of the rule-based autoscalers: upstream's names in snake case, upstream's defaults, times in seconds.

Targets and replica limits that are unset follow the env: 70% of capacity, and env.min_gpus to env.max_gpus.
"""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from gpusim.settings.fields import Count, NonNegative, Positive, Share, Whole, settings

Signal = Literal[
    "waiting", "running", "concurrency", "arrival_rate", "utilisation", "kv_usage", "token_rate", "ttft_p95", "tpot_p95"
]
Window = Annotated[int, Field(ge=0, le=3600)]
Replicas = Annotated[int, Field(ge=0, lt=2**31)]


@settings
class StaticSettings:
    gpus: Replicas | None = None  # unset: the best size on the fit part


@settings
class QueueSettings:
    extra_gpus: Replicas | None = None  # beyond those that the queue needs; unset: the best on the fit part


@settings
class Schedule:
    """KEDA's cron trigger."""

    start: str
    end: str
    timezone: str
    replicas: Replicas


@settings
class Metric:
    signal: Signal = "concurrency"
    type: Literal["AverageValue", "Value", "Pods"] = "AverageValue"
    aggregate: Literal["sum", "mean"] = "sum"  # over ready replicas
    target: Annotated[float, Field(ge=0.001)] | None = None
    activation_threshold: NonNegative = 0.0  # KEDA only
    # Either of these replaces `signal` and `aggregate`.
    schedule: Schedule | None = None
    query: str | None = None  # PromQL
    query_signal: Signal | None = None  # what its series measures, where the name does not say
    query_is_share: bool = False  # its utilisation runs from 0 to 1, where the name does not say

    @property
    def is_plain(self) -> bool:
        """Whether it reads `signal` directly, with no query or schedule."""
        return not (self.query or self.schedule)


@settings
class ScalingPolicy:
    type: Literal["Pods", "Percent"]
    value: Annotated[int, Field(gt=0, lt=2**31)]
    period_seconds: Annotated[int, Field(gt=0, le=1800)]


@settings
class ScalingRules:
    stabilization_window_seconds: Window | None = None  # unset: 0 up, 300 down
    select_policy: Literal["Max", "Min", "Disabled"] = "Max"
    tolerance: NonNegative = 0.1
    policies: tuple[ScalingPolicy, ...] = ()  # empty: Kubernetes' defaults


@settings
class Behavior:
    scale_up: ScalingRules = field(default_factory=ScalingRules)
    scale_down: ScalingRules = field(default_factory=ScalingRules)


@settings
class HpaSettings:
    min_replicas: Replicas | None = None
    max_replicas: Replicas | None = None
    metric: Metric = field(default_factory=Metric)
    other_metrics: tuple[Metric, ...] = ()
    behavior: Behavior | None = None  # Kubernetes runs another algorithm when there is none
    starting_pods: Literal["Running", "Pending"] = "Running"  # their phase, which matters to a Pods metric

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return (self.metric, *self.other_metrics)


@settings
class KedaSettings:
    min_replica_count: Replicas | None = None
    max_replica_count: Replicas | None = None
    idle_replica_count: Literal[0] | None = None
    polling_interval: Count = 30
    cooldown_period: Whole = 300
    initial_cooldown_period: Whole = 0
    metric: Metric = field(default_factory=Metric)
    other_metrics: tuple[Metric, ...] = ()
    behavior: Behavior | None = None

    @property
    def hpa(self) -> HpaSettings:
        """The HPA that KEDA creates."""
        return HpaSettings(
            min_replicas=max(1, self.min_replica_count or 0),
            max_replicas=self.max_replica_count,
            metric=self.metric,
            other_metrics=self.other_metrics,
            behavior=self.behavior,
        )


@settings
class KpaSettings:
    min_scale: Replicas | None = None
    max_scale: Replicas | None = None
    metric: Literal["concurrency", "rps"] = "concurrency"
    target: Positive | None = None
    container_concurrency: Whole = 0
    target_utilization_percentage: Annotated[float, Field(ge=1, le=100)] = 70.0
    window: Annotated[float, Field(ge=6, le=3600)] = 60.0
    panic_window_percentage: Annotated[float, Field(ge=1, le=100)] = 10.0
    panic_threshold_percentage: Annotated[float, Field(ge=110, le=1000)] = 200.0
    scale_down_delay: Annotated[float, Field(ge=0, le=3600)] = 0.0
    activation_scale: Count = 1
    scale_to_zero_pod_retention_period: NonNegative = 0.0
    max_scale_up_rate: Annotated[float, Field(gt=1)] = 1000.0
    max_scale_down_rate: Annotated[float, Field(gt=1)] = 2.0
    enable_scale_to_zero: bool = True
    scale_to_zero_grace_period: NonNegative = 30.0


@settings
class RayServeSettings:
    min_replicas: Replicas | None = None
    max_replicas: Replicas | None = None
    target_ongoing_requests: Positive | None = None
    upscale_delay_s: NonNegative = 30.0
    downscale_delay_s: NonNegative = 600.0
    downscale_to_zero_delay_s: NonNegative | None = None
    look_back_period_s: Annotated[float, Field(gt=0, le=3600)] = 30.0
    aggregation_function: Literal["mean", "max", "min"] = "mean"
    upscaling_factor: Positive = 1.0
    downscaling_factor: Positive = 1.0
    max_ongoing_requests: Count | None = None  # a replica takes no more; unset: the env's slots


@settings
class PredictiveSettings:
    min_gpus: Replicas | None = None
    smoothing_s: Positive = 30.0  # of the load
    trend_s: Positive = 900.0  # over which its slope is measured
    trend_share: Share = 0.5  # of the slope that the forecast believes
    headroom: Annotated[float, Field(gt=-1)] = 0.15  # share of the forecast
    spare_gpus: NonNegative = 0.0
    backlog_s: Positive = 600.0  # to clear the backlog in
    release_s: Positive = 300.0  # time constant of scaling down


@settings
class SlurmSettings:
    """The defaults are those of AWS ParallelCluster."""

    suspend_time: Whole | None = 600  # for which a node stays idle; null: for ever
    min_nodes: Replicas | None = None  # that are kept on
    max_nodes: Replicas | None = None
    resume_timeout: Whole = 1800  # a node that takes longer to boot is marked down
    suspend_timeout: Annotated[int, Field(ge=0, le=7200)] = 120  # before a suspended node can be woken
    resume_rate: Whole = 0  # nodes a minute; 0: no limit
    suspend_rate: Whole = 0
    spare_nodes: Replicas = 0  # idle nodes that stay on beside the busy ones, as a count in SuspendExcNodes asks


RuleSettings = (
    SlurmSettings
    | StaticSettings
    | QueueSettings
    | HpaSettings
    | KedaSettings
    | KpaSettings
    | RayServeSettings
    | PredictiveSettings
)


@settings
class Rules:
    static: StaticSettings = field(default_factory=StaticSettings)
    queue: QueueSettings = field(default_factory=QueueSettings)
    hpa: HpaSettings = field(default_factory=HpaSettings)
    keda: KedaSettings = field(default_factory=KedaSettings)
    kpa: KpaSettings = field(default_factory=KpaSettings)
    ray_serve: RayServeSettings = field(default_factory=RayServeSettings)
    slurm: SlurmSettings = field(default_factory=SlurmSettings)
    predictive: PredictiveSettings = field(default_factory=PredictiveSettings)

    def __post_init__(self) -> None:
        if not all(metric.is_plain for metric in self.hpa.metrics):
            raise ValueError("an HPA has no query or schedule; set those under rules.keda")
