"""The `pull` group."""

from dataclasses import field
from typing import Annotated, Literal

from pydantic import Field

from gpusim.settings.fields import settings

Text = Annotated[str, Field(max_length=4000)]


@settings
class QuerySettings:
    """Each PromQL query replaces vLLM's. `$selector` stands for the selector, and `$window` for a rate's range."""

    requests: Text | None = None  #: Requests a second, or the bare name of a counter that ends in `_total` or `_count`.
    tokens_in: Text | None = None  #: Prompt tokens a second, or the bare name of their counter.
    tokens_out: Text | None = None  #: Output tokens a second, or the bare name of their counter.
    duration_s: Text | None = None  #: Mean seconds that a request runs, without its wait.
    replicas: Text | None = None  #: Replicas of the fleet.
    queue: Text | None = None  #: Requests that wait.
    latency_s: Text | None = None  #: A high percentile of a latency that includes the wait, in seconds.
    start_s: Text | None = None  #: Seconds that a replica took to start, with a series for each start.
    prefix_hit_rate: Text | None = None  #: Share of the prompt tokens that the prefix cache held.


@settings
class PullSettings:
    url: Text | None = None  #: Address of the Prometheus, up to `/api/v1`.
    selector: Text = ""  #: Labels of the fleet's series, such as `{namespace="chat"}`.
    days: Annotated[float, Field(gt=0, le=366)] = 14.0  #: Days to read.
    end: Text | None = None  #: End of those days, as an ISO date or in Unix seconds. If unset, it is now.
    step_s: Annotated[int, Field(ge=5, le=3600)] = 60  #: Seconds between the rows that are written.
    #: What the time without data held. If unset, it is interpolated, and gpusim asks if it is over 15% of all.
    gaps: Literal["zero", "interpolate"] | None = None
    one_fleet: bool = False  #: Whether one fleet serves all the selected models and namespaces, so that they add up.
    timeout_s: Annotated[float, Field(gt=0, le=3600)] = 60.0  #: Seconds to wait for one answer.
    queries: QuerySettings = field(default_factory=QuerySettings)
