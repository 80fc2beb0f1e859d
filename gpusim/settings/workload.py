"""The `workload` group."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from gpusim.settings.fields import (
    Column,
    Count,
    NonNegative,
    Plugin,
    Positive,
    PositiveOrRange,
    Share,
    TimeUnit,
    extremes,
    settings,
    typical,
)

Tokens = Annotated[float, Field(ge=1, le=1e8)]
Scale = Annotated[float, Field(ge=1e-9, le=1e9)]
Sigma = Annotated[float, Field(ge=0, le=3)]
EVERY_ROW = "*"  # This value of `workload.where` keeps even health checks and polls.
# The keys that change what is read from a file. The others apply to a trace that has already been read.
READING_KEYS = {
    *("path", "time_column", "time_unit", "date_order", "time_zone", "decimal", "duration_column", "duration_unit"),
    *("end_column", "gpus_column", "tokens_in_column", "tokens_out_column", "tokens_in_per_s", "tokens_out_per_s"),
    *("value_column", "values", "series", "bin_s", "gaps", "zeros_are_gaps", "where", "id_column", "arrival_cv_column"),
    *("prefix_column", "conversation_column"),
}


@settings
class WorkloadSettings:
    #: Shape of the load, or `trace` for a file. `workload=` sets it.
    kind: Literal["poisson", "daily", "bursts", "steps", "spikes", "trace"] = "poisson"
    #: Factor on the load. It repeats or skips a log's requests evenly. Any other load takes a range too.
    scale: PositiveOrRange = 1.0
    test_days: NonNegative | None = None  #: Days at the end that form the test part. If unset, it is the last 30%.

    #: Coefficient of variation of the gaps between a fleet's arrivals, where these are drawn from rates. 1 is Poisson.
    #: If unset, it is the trace's column of them, or else 1.9 for a file of rates and 1 for a built-in shape.
    arrival_cv: Annotated[float, Field(ge=0, le=100)] | None = None
    days: Positive = 7.0  #: Days that a synthetic load lasts.
    shape_seed: int = 0  #: Seed of the bursts, and of the job sizes that are drawn.
    daily_swing: Share = 0.6  #: Amplitude of the `daily` cycle, as a share of its mean.
    weekend_dip: Share = 0.3  #: Share by which the `daily` load falls at weekends.
    peak: Positive = 3.0  #: Rate in a burst, a step or a spike, over the base rate.
    every_s: Positive = 7200.0  #: Period of `steps` and `spikes`, or mean gap between `bursts`, in seconds.
    lasts_s: Positive = 600.0  #: Mean length of a burst, or time constant of a spike, in seconds.
    plugin: Plugin | None = None  #: Your own function of time, in place of the shape of `workload.kind`.

    #: Mean seconds that a job runs. It replaces a trace's own durations. If neither says, the service chooses. On
    #: `inference`, any load but a request log takes a range too.
    duration_s: PositiveOrRange | None = None
    duration_scale: Scale = 1.0  #: Factor on every duration, a trace's own too, and on a profile's times.
    #: Distribution of drawn durations. If unset, it is `fixed`, except for the built-in load of `batch`.
    durations: Literal["fixed", "exponential", "lognormal"] | None = None
    #: Standard deviation of the logarithm of lognormal durations.
    duration_sigma: Annotated[float, Field(gt=0, le=10)] = 1.0
    #: Job sizes in GPUs, drawn with equal chances. They replace a trace's own sizes.
    job_gpus: tuple[Count, ...] | None = None
    #: Mean tokens in a prompt on `env=llm`. It replaces a log's own counts. If neither says, it is 1,000.
    tokens_in: Tokens | None = None
    #: Mean tokens in an output on `env=llm`. It replaces a log's own counts. If neither says, it is 200.
    tokens_out: Tokens | None = None
    tokens_in_sigma: Sigma = 0.8  #: Standard deviation of the logarithm of prompt lengths. 0 makes all alike.
    tokens_out_sigma: Sigma = 0.8  #: Standard deviation of the logarithm of output lengths. 0 makes all alike.
    #: Measured share of the prompt tokens that hit the prefix cache on `env=llm`, which then holds for any fleet and
    #: router. It replaces a log's own prefixes.
    prefix_hit_rate: Annotated[float, Field(ge=0, lt=1)] | None = None
    #: Tokens in each block that a log's hashes stand for. If unset, it follows from the lengths of the prompts.
    prefix_block_tokens: Annotated[int, Field(ge=1, le=2**20)] | None = None

    path: str | None = None  #: Traffic file. Setting it chooses `workload=trace`.
    #: Traffic files of many services, as a folder, a pattern such as `logs/**/*.csv`, or a list of these and of files.
    #: Each training episode draws a service, and policies are scored on those that are held out.
    paths: str | tuple[str, ...] | None = None
    #: Files of `workload.paths` to use, in this order, each by the end of its path. `a|b` takes `b` where there is no
    #: `a`. If unset, all are used, in the order of their paths.
    services: tuple[str, ...] | None = None
    #: Names or patterns of the services that are scored and never trained on. If unset, they are every fourth, from
    #: the third on, or the last of two.
    held_out: tuple[str, ...] | None = None
    #: Requests a second to which each service of `workload.paths` is scaled, as the mean of its fit part, before
    #: `workload.scale`. If unset, each keeps its size.
    mean_rate: Scale | None = None
    #: Rows that are load, such as `path=/v1/*,model=a|b,status<500`. A bare value may stand in any column.
    where: Annotated[str, Field(max_length=10_000)] | None = None
    id_column: Column | None = None  #: Column of ids. Rows with one id are one request. `none` counts every row.
    time_column: Column | None = None  #: Column of arrival times.
    time_unit: TimeUnit | None = None  #: Unit of the times, where they are numbers.
    date_order: Literal["dmy", "mdy", "ymd"] | None = None  #: Order of day, month and year in the dates.
    time_zone: str | None = None  #: Time zone, such as `Europe/Berlin`, of times that have none.
    decimal: Literal["point", "comma"] | None = None  #: Decimal mark of the numbers.
    duration_column: Column | None = None  #: Column of durations.
    duration_unit: TimeUnit | None = None  #: Unit of the durations, where they are bare numbers.
    end_column: Column | None = None  #: Column of end times. Durations run to it from the start or the arrival.
    gpus_column: Column | None = None  #: Column of the GPUs that each job holds.
    tokens_in_column: Column | None = None  #: Column of prompt tokens.
    tokens_out_column: Column | None = None  #: Column of output tokens.
    #: Column with a list of the hashes of each prompt's blocks. If unset, it is `hash_ids`. `none` ignores that.
    prefix_column: Column | None = None
    #: Column that names each request's conversation, for a log with no block hashes. If unset, it is
    #: `conversation_id`. `none` ignores that.
    conversation_column: Column | None = None
    tokens_in_per_s: Positive | None = None  #: Prompt tokens a second, to turn token counts into durations.
    tokens_out_per_s: Positive | None = None  #: Output tokens a second, to turn token counts into durations.
    value_column: Column | None = None  #: Column of counts or rates.
    #: Column of each interval's `workload.arrival_cv`. If unset, it is a column named `arrival_cv`.
    arrival_cv_column: Column | None = None
    #: What the rows hold: a count for each interval, a rate, a running counter, or one request each (`events`).
    values: Literal["count", "rate", "counter", "events"] | None = None
    series: str | None = None  #: Series to sum: a name, a pattern with `*`, or labels such as `job=api,zone=a`.
    #: Seconds in the intervals that rows are pooled into. Counts add up, and rates are averaged.
    bin_s: Positive | None = None
    gaps: Literal["zero", "interpolate"] | None = None  #: How gaps in the load are filled. If unset, gpusim asks.
    #: Whether zeros are outages of the monitoring, and so count as gaps. If unset, `tune` and `check` ask where busy
    #: traffic stops at once.
    zeros_are_gaps: bool | None = None

    def __post_init__(self) -> None:
        if self.kind == "trace" and not (self.path or self.paths):
            raise ValueError("workload=trace needs a file; add workload.path=FILE")
        if self.kind != "trace" and (self.path or self.paths):
            key = "workload.path" + "s" * bool(self.paths)
            raise ValueError(f"workload={self.kind} reads no file; use workload=trace or remove {key}")
        if self.path and self.paths:
            raise ValueError("the load is one workload.path or many workload.paths; set one of the two to null")
        if () in (self.services, self.held_out) or "" in self.path_list:
            raise ValueError("workload.paths, services or held_out is empty; name a file, or set it to null")
        if self.duration_s and not 1e-9 <= extremes(self.duration_s)[0] <= extremes(self.duration_s)[1] <= 1e9:
            raise ValueError("workload.duration_s is out of range; keep it from 1e-9 to 1e9")
        if self.kind == "trace" and self.plugin:
            raise ValueError("a load comes from a file or from workload.plugin; remove one of the two")
        if (self.tokens_in_per_s is None) != (self.tokens_out_per_s is None):
            raise ValueError("set both workload.tokens_in_per_s and workload.tokens_out_per_s")
        if {self.prefix_column, self.conversation_column}.isdisjoint({None, "none"}):
            raise ValueError("prefixes come from one column; remove workload.prefix_column or conversation_column")
        if self.job_gpus == ():
            raise ValueError("workload.job_gpus is empty; list the job sizes, as in [1,1,2,8]")

    @property
    def path_list(self) -> tuple[str, ...]:
        return (self.paths,) if isinstance(self.paths, str) and self.paths else tuple(self.paths or ())

    @property
    def mean_scale(self) -> float:
        return typical(self.scale)

    @property
    def mean_duration_s(self) -> float | None:
        return None if self.duration_s is None else typical(self.duration_s)

    def for_file(self, path: str) -> "WorkloadSettings":
        """Return the settings of one file of `paths`."""
        return replace(self, path=path, paths=None, services=None, held_out=None, mean_rate=None)
