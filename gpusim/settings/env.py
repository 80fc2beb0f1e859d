"""The `env` group."""

from typing import Literal

from gpusim.settings.fields import Count, NonNegative, PerCluster, Positive, Whole, extremes, settings

MAX_GPUS = 2**24  # counts stay exact in float32 up to here
MAX_COLD_START_STEPS = 10_000


@settings
class EnvSettings:
    """A `PerCluster` value is a number, a list with one entry per cluster, or `{low, high}`, drawn at each reset."""

    kind: Literal["classic", "inference", "batch"] = "classic"
    num_envs: Count = 512
    sampler: Literal["torch", "table"] = "torch"  # table: several times faster, for steady rates in the classic model

    step_s: Positive = 1.0
    max_steps: PerCluster | None = None
    window_s: Positive = 7200.0  # an episode's length where max_steps is unset
    initial_budget: PerCluster | None = None
    job_arrival_rate: PerCluster = 1.0  # a step in the classic model, a second in fleets

    cold_start_s: NonNegative = 0.0
    slots_per_gpu: Count = 1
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

    def __post_init__(self) -> None:
        if self.min_gpus > self.gpu_limit or self.gpu_limit > MAX_GPUS:
            raise ValueError(f"keep env.min_gpus <= env.max_gpus <= {MAX_GPUS}")
        if self.max_steps is not None:
            shortest, longest = extremes(self.max_steps)
            if not 1 <= shortest <= longest < 2**31 or shortest % 1 or longest % 1:
                raise ValueError("env.max_steps must be a whole number from 1 to 2^31 - 1")
        if self.initial_budget is not None and extremes(self.initial_budget)[0] == 0:
            raise ValueError("env.initial_budget must be above 0; set it to null for no budget")
        if self.cold_start_s / self.step_s > MAX_COLD_START_STEPS:
            raise ValueError(f"env.cold_start_s spans over {MAX_COLD_START_STEPS} steps; raise env.step_s")
        if self.queue_limit is not None and self.kind != "inference":
            raise ValueError("env.queue_limit applies to env=inference only; remove it")
        if self.kind == "batch" and (self.slots_per_gpu != 1 or self.max_gpus is None):
            raise ValueError("batch jobs hold whole GPUs of a bounded fleet; set env.slots_per_gpu=1 and env.max_gpus")
        if self.kind != "classic":
            if self.gpu_hour_price is None or self.wait_hour_penalty is None:
                raise ValueError("fleets are priced by the hour; set env.gpu_hour_price and env.wait_hour_penalty")
            if (self.gpu_step_price, self.wait_step_penalty) != (2.5, 1.0):
                raise ValueError("per-step prices are for the classic presets; use env.gpu_hour_price and its penalty")

    @property
    def gpu_limit(self) -> int:
        return self.max_gpus or max(1, MAX_GPUS // self.slots_per_gpu)
