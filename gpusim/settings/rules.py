"""The `rules` group. Each autoscaler keeps upstream's defaults, and upstream's names in snake case."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from gpusim.settings.fields import Count, NonNegative, Positive, Share, Whole, settings

Signal = Literal[
    "waiting", "running", "concurrency", "arrival_rate", "utilisation", "kv_usage", "token_rate", "ttft_p95", "tpot_p95"
]
# A query may also read the percentage of the time in which a GPU runs any request, or the mean wait in seconds.
Measured = Literal[Signal, "gpu_busy", "queue_time"]
Window = Annotated[int, Field(ge=0, le=3600)]
Replicas = Annotated[int, Field(ge=0, lt=2**31)]
LEAST_KPA_TARGET = 0.01  # Knative refuses a lower one.


@settings
class StaticSettings:
    gpus: Replicas | None = None  #: Size of the fleet. If unset, it is the best size on the fit part.


@settings
class QueueSettings:
    #: GPUs beyond those that the queue needs. If unset, it is the best number on the fit part.
    extra_gpus: Replicas | None = None


@settings
class Schedule:
    start: str  #: Cron expression for when the schedule begins to apply.
    end: str  #: Cron expression for when the schedule stops applying.
    timezone: str  #: Time zone of the cron expressions, such as `Europe/Berlin`.
    replicas: Replicas  #: Replicas that the schedule asks for while it applies.


@settings
class Metric:
    signal: Signal = "concurrency"  #: Signal that the autoscaler reads.
    type: Literal["AverageValue", "Value", "Pods"] = "AverageValue"  #: Kubernetes' type of the target.
    aggregate: Literal["sum", "mean"] = "sum"  #: How the signal is combined over the ready replicas.
    #: Target of the signal. If unset, it is the level at which a replica serves 70% of what it can.
    target: Annotated[float, Field(ge=0.001)] | None = None
    activation_threshold: NonNegative = 0.0  #: Value above which the trigger wakes an idle fleet (KEDA only).
    #: Further signal that keeps the trigger active while it is above that value (KEDA only).
    activation_signal: Signal | None = None
    schedule: Schedule | None = None  #: Cron trigger, in place of `signal` and `aggregate` (KEDA only).
    query: str | None = None  #: PromQL query, in place of `signal` and `aggregate` (KEDA only).
    query_signal: Measured | None = None  #: Signal that the query's series measures, if its name does not say.
    query_is_share: bool = False  #: Whether the query's utilisation runs from 0 to 1, if its name does not say.

    @property
    def is_plain(self) -> bool:
        """Return whether the metric reads `signal` directly, with no query or schedule."""
        return not (self.query or self.schedule)


@settings
class ScalingPolicy:
    type: Literal["Pods", "Percent"]  #: Whether the scaling policy limits a count of pods or a percentage.
    value: Annotated[int, Field(gt=0, lt=2**31)]  #: Largest change in one period.
    period_seconds: Annotated[int, Field(gt=0, le=1800)]  #: Seconds in the scaling policy's period.


@settings
class ScalingRules:
    #: Seconds of earlier recommendations that hold a change back. If unset, it is 0 up and 300 down.
    stabilization_window_seconds: Window | None = None
    #: Which scaling policy applies: the one that allows the most change, the least, or none.
    select_policy: Literal["Max", "Min", "Disabled"] = "Max"
    tolerance: NonNegative = 0.1  #: Relative distance from the target within which nothing changes.
    #: Limits on the rate of change, each with `type`, `value` and `period_seconds`. If empty, Kubernetes' apply.
    policies: tuple[ScalingPolicy, ...] = ()


@settings
class Behavior:
    scale_up: ScalingRules = field(default_factory=ScalingRules)
    scale_down: ScalingRules = field(default_factory=ScalingRules)


@settings
class HpaSettings:
    #: Fewest replicas. If unset, it follows `env.min_gpus`, and is at least 1. 0 needs Kubernetes 1.37.
    min_replicas: Replicas | None = None
    max_replicas: Replicas | None = None  #: Most replicas. If unset, it follows `env.max_gpus`.
    metric: Metric = field(default_factory=Metric)
    other_metrics: tuple[Metric, ...] = ()  #: Further metrics, each with the keys of `metric`.
    behavior: Behavior | None = None  #: Kubernetes' `behavior` block. Without one, HPA runs another algorithm.
    #: Phase of the starting pods. A `Pods` metric counts `Running` ones as missing, and `Pending` ones as unready.
    starting_pods: Literal["Running", "Pending"] = "Running"

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return (self.metric, *self.other_metrics)


@settings
class KedaSettings:
    min_replica_count: Replicas | None = None  #: Fewest replicas. If unset, it follows `env.min_gpus`.
    max_replica_count: Replicas | None = None  #: Most replicas. If unset, it follows `env.max_gpus`.
    idle_replica_count: Literal[0] | None = None  #: Replicas while no trigger is active.
    polling_interval: Count = 30  #: Seconds between KEDA's checks of the triggers.
    cooldown_period: Whole = 300  #: Seconds from the last active trigger until the fleet scales to zero.
    initial_cooldown_period: Whole = 0  #: Seconds from the start until the fleet may first scale to zero.
    metric: Metric = field(default_factory=Metric)
    other_metrics: tuple[Metric, ...] = ()  #: Further triggers, each with the keys of `metric`.
    behavior: Behavior | None = None  #: `behavior` block of the HPA that KEDA creates.

    @property
    def may_sleep(self) -> bool:
        """Return whether the fleet may scale to zero."""
        return self.min_replica_count == 0 or self.idle_replica_count is not None

    @property
    def hpa(self) -> HpaSettings:
        """Return the settings of the HPA that KEDA creates."""
        return HpaSettings(
            min_replicas=max(1, self.min_replica_count or 0),
            max_replicas=self.max_replica_count,
            metric=self.metric,
            other_metrics=self.other_metrics,
            behavior=self.behavior,
        )


@settings
class KpaSettings:
    min_scale: Replicas | None = None  #: Fewest replicas. If unset, it follows `env.min_gpus`.
    max_scale: Replicas | None = None  #: Most replicas. If unset, it follows `env.max_gpus`.
    metric: Literal["concurrency", "rps"] = "concurrency"  #: Signal that Knative reads.
    #: Target for one replica, before the percentage. If unset, it follows the env.
    target: Annotated[float, Field(ge=LEAST_KPA_TARGET)] | None = None
    container_concurrency: Whole = 0  #: Most requests that a replica runs at once. 0 sets no limit.
    target_utilization_percentage: Annotated[float, Field(ge=1, le=100)] = 70.0  #: Percentage of the target to aim for.
    window: Annotated[float, Field(ge=6, le=3600)] = 60.0  #: Seconds in the stable window.
    #: Length of the panic window, as a percentage of the stable window.
    panic_window_percentage: Annotated[float, Field(ge=1, le=100)] = 10.0
    #: Wanted replicas, as a percentage of the ready ones, at which panic begins.
    panic_threshold_percentage: Annotated[float, Field(ge=110, le=1000)] = 200.0
    scale_down_delay: Annotated[float, Field(ge=0, le=3600)] = 0.0  #: Seconds for which scaling down waits.
    activation_scale: Count = 1  #: Fewest replicas while there is any load.
    scale_to_zero_pod_retention_period: NonNegative = 0.0  #: Seconds for which the last pod is at least kept.
    max_scale_up_rate: Annotated[float, Field(gt=1)] = 1000.0  #: Most wanted replicas for each ready one.
    max_scale_down_rate: Annotated[float, Field(gt=1)] = 2.0  #: Most ready replicas for each wanted one.
    enable_scale_to_zero: bool = True  #: Whether the fleet may scale to zero.
    scale_to_zero_grace_period: NonNegative = 30.0  #: Seconds from going inactive until the last pod goes.


@settings
class RayServeSettings:
    min_replicas: Replicas | None = None  #: Fewest replicas. If unset, it follows `env.min_gpus`.
    max_replicas: Replicas | None = None  #: Most replicas. If unset, it follows `env.max_gpus`.
    target_ongoing_requests: Positive | None = None  #: Target for one replica. If unset, it follows the env.
    upscale_delay_s: NonNegative = 30.0  #: Seconds for which more replicas must be wanted before scaling up.
    downscale_delay_s: NonNegative = 600.0  #: Seconds for which fewer replicas must be wanted before scaling down.
    #: Seconds before the last replica goes. If unset, it is `downscale_delay_s`.
    downscale_to_zero_delay_s: NonNegative | None = None
    look_back_period_s: Annotated[float, Field(gt=0, le=3600)] = 30.0  #: Seconds of requests that Ray reads.
    aggregation_function: Literal["mean", "max", "min"] = "mean"  #: How the look-back period is summarised.
    upscaling_factor: Positive = 1.0  #: Factor on each increase in replicas.
    downscaling_factor: Positive = 1.0  #: Factor on each decrease in replicas.
    max_ongoing_requests: Count | None = None  #: Most requests that a replica takes. If unset, it is the env's slots.


@settings
class PredictiveSettings:
    min_gpus: Replicas | None = None  #: Smallest size of the fleet. If unset, it follows `env.min_gpus`.
    smoothing_s: Positive = 30.0  #: Time constant, in seconds, that smooths the load.
    trend_s: Positive = 900.0  #: Time constant, in seconds, that smooths the load's slope.
    trend_share: Share = 0.5  #: Share of the load's slope that the forecast uses.
    headroom: Annotated[float, Field(gt=-1)] = 0.15  #: Extra capacity, as a share of the forecast.
    spare_gpus: NonNegative = 0.0  #: Extra capacity, as a fixed number of GPUs.
    backlog_s: Positive = 600.0  #: Seconds in which to clear the backlog.
    release_s: Positive = 300.0  #: Time constant, in seconds, of scaling down.


@settings
class PretrainedSettings:
    #: Fewest replicas, and always at least one. If unset, it follows `env.min_gpus`.
    min_replicas: Replicas | None = None
    max_replicas: Replicas | None = None  #: Most replicas. If unset, it follows `env.max_gpus`.
    #: Extra capacity, as a share of the size that the network chooses.
    headroom: Annotated[float, Field(gt=-1, le=100)] = 0.0


@settings
class SlurmSettings:
    """The defaults are those of AWS ParallelCluster."""

    suspend_time: Whole | None = 600  #: Seconds that a node is idle before it is suspended. `null` means never.
    min_nodes: Replicas | None = None  #: Nodes that are kept on. If unset, it follows `env.min_gpus`.
    max_nodes: Replicas | None = None  #: Most nodes. If unset, it follows `env.max_gpus`.
    resume_timeout: Whole = 2100  #: Seconds that a node may take to boot before it is marked down.
    suspend_timeout: Annotated[int, Field(ge=0, le=7200)] = 120  #: Seconds before a suspended node can be woken.
    resume_rate: Whole = 0  #: Most nodes that are woken in a minute. 0 sets no limit.
    suspend_rate: Whole = 0  #: Most nodes that are suspended in a minute. 0 sets no limit.
    spare_nodes: Replicas = 0  #: Idle nodes that stay on beside the busy ones.


RuleSettings = (
    SlurmSettings
    | StaticSettings
    | QueueSettings
    | HpaSettings
    | KedaSettings
    | KpaSettings
    | RayServeSettings
    | PredictiveSettings
    | PretrainedSettings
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
    pretrained: PretrainedSettings = field(default_factory=PretrainedSettings)

    def __post_init__(self) -> None:
        if not all(metric.is_plain for metric in self.hpa.metrics):
            raise ValueError("an HPA has no query or schedule; set those under rules.keda")
