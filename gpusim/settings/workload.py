"""The `workload` group."""

from typing import Annotated, Literal

from pydantic import Field

from gpusim.settings.fields import Column, Count, NonNegative, Plugin, Positive, Share, TimeUnit, settings

Tokens = Annotated[float, Field(ge=1, le=1e8)]
Sigma = Annotated[float, Field(ge=0, le=3)]
# The keys that change what is read from a file. The others apply to a trace that has already been read.
READING_KEYS = {
    *("path", "time_column", "time_unit", "date_order", "time_zone", "decimal", "duration_column", "duration_unit"),
    *("end_column", "gpus_column", "tokens_in_column", "tokens_out_column", "tokens_in_per_s", "tokens_out_per_s"),
    *("value_column", "values", "series", "bin_s", "gaps", "zeros_are_gaps"),
}


@settings
class WorkloadSettings:
    kind: Literal["poisson", "daily", "bursts", "steps", "spikes", "trace"] = "poisson"
    scale: Positive = 1.0
    test_days: NonNegative | None = None  # unset: the last 30%

    # Synthetic shapes. Their mean rate is env.job_arrival_rate.
    days: Positive = 7.0
    shape_seed: int = 0
    daily_swing: Share = 0.6
    weekend_dip: Share = 0.3
    peak: Positive = 3.0  # a burst's, step's or spike's rate over the base rate
    every_s: Positive = 7200.0
    lasts_s: Positive = 600.0
    plugin: Plugin | None = None  # the user's own shape, in place of that of `kind`

    # Job sizes, where the trace gives none.
    duration_s: Positive | None = None
    duration_scale: Positive = 1.0  # on every duration, a trace's own too
    durations: Literal["fixed", "exponential", "lognormal"] | None = None
    duration_sigma: Positive = 1.0
    job_gpus: tuple[Count, ...] | None = None
    tokens_in: Tokens | None = None  # the mean of a lognormal, for env=llm
    tokens_out: Tokens | None = None
    tokens_in_sigma: Sigma = 0.8  # of the logarithm; 0: all requests are alike
    tokens_out_sigma: Sigma = 0.8

    # Traces. Unset keys are detected.
    path: str | None = None
    time_column: Column | None = None
    time_unit: TimeUnit | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    time_zone: str | None = None
    decimal: Literal["point", "comma"] | None = None
    duration_column: Column | None = None
    duration_unit: TimeUnit | None = None
    end_column: Column | None = None
    gpus_column: Column | None = None
    tokens_in_column: Column | None = None
    tokens_out_column: Column | None = None
    tokens_in_per_s: Positive | None = None
    tokens_out_per_s: Positive | None = None
    value_column: Column | None = None
    values: Literal["count", "rate", "counter", "events"] | None = None
    series: str | None = None
    bin_s: Positive | None = None
    gaps: Literal["zero", "interpolate"] | None = None
    zeros_are_gaps: bool = False

    def __post_init__(self) -> None:
        if self.kind == "trace" and not self.path:
            raise ValueError("workload=trace needs a file; add workload.path=FILE")
        if self.kind != "trace" and self.path:
            raise ValueError(f"workload={self.kind} reads no file; use workload=trace or remove workload.path")
        if self.kind == "trace" and self.plugin:
            raise ValueError("a load comes from a file or from workload.plugin; remove one of the two")
        if (self.tokens_in_per_s is None) != (self.tokens_out_per_s is None):
            raise ValueError("set both workload.tokens_in_per_s and workload.tokens_out_per_s")
        if self.job_gpus == ():
            raise ValueError("workload.job_gpus is empty; list the job sizes, as in [1,1,2,8]")
