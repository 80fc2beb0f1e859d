"""The `serve` group."""

from dataclasses import field
from typing import Annotated

from pydantic import Field

from gpusim.settings.fields import settings
from gpusim.settings.pull import Text

KubernetesName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?$")]


@settings
class LiveQuerySettings:
    """Each PromQL query replaces a default. `$selector` stands for the selector, and `$window` for a rate's range."""

    requests: Text | None = None  #: Arrivals a second, or the bare name of a counter that ends in `_total` or `_count`.
    queue: Text | None = None  #: Requests that wait.
    running: Text | None = None  #: Requests that run, for `pretrained`.
    replicas: Text | None = None  #: Replicas that are ready or starting.
    ready_replicas: Text | None = None  #: Replicas that are ready.


@settings
class ServeSettings:
    policy: str | None = None  #: Policy to run: `pretrained`, or a run folder. If unset, it is that of `run`.
    prometheus: Text | None = None  #: Address of the Prometheus, up to `/api/v1`.
    selector: Text = ""  #: Labels of the fleet's series, such as `{namespace="chat"}`.
    #: Name of the Deployment or StatefulSet that is scaled. If unset, it follows from the names of vLLM's pods.
    deployment: KubernetesName | None = None
    #: Namespace of that Deployment or StatefulSet. If unset, it is the one in `serve.selector`.
    namespace: KubernetesName | None = None
    one_fleet: bool = False  #: Whether one fleet serves all the selected models and namespaces, so that they add up.
    host: Text = "127.0.0.1"  #: Address on which the gauge is offered.
    port: Annotated[int, Field(ge=0, le=65_535)] = 9100  #: Port on which the gauge is offered. 0 takes a free one.
    #: Seconds of history from which the policy's memory is rebuilt. If unset, it follows the policy.
    history_s: Annotated[float, Field(ge=0, le=30 * 86_400)] | None = None
    timeout_s: Annotated[float, Field(gt=0, le=3600)] = 60.0  #: Seconds to wait for one answer.
    image: Text | None = None  #: Container image that has the `gpusim` command, for `export`.
    #: Fewest replicas while there is no number, for `export`. If unset, the fleet keeps its size.
    fallback_replicas: Annotated[int, Field(ge=1, lt=2**31)] | None = None
    queries: LiveQuerySettings = field(default_factory=LiveQuerySettings)
