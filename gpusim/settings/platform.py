"""A platform is what runs a fleet of servers. It routes their requests, reports their metrics and stops them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Literal

from gpusim.settings.env import EnvSettings, Routing

SERVING = ("inference", "llm")  # These kinds of env run on a platform.


@dataclass(frozen=True)
class Platform:
    """The defaults describe pods behind a Kubernetes Service, which are watched through Prometheus."""

    name: str = "a Kubernetes Service"
    routing: Routing = "random"
    metric_delay_s: float = 30.0
    gauges: Literal["sample", "mean"] | None = None  # With None, they are samples wherever they come late.
    grace_s: float = 30.0
    holds_above: int = 0  # The router holds the requests for which no replica has fewer than this. 0 means never.
    polls: bool = False  # It finds a replica with room by polling, and so falls between `routing` and one queue.

    def routings(self, slots: int) -> tuple[Routing, ...]:
        """Return the routings that describe it with these slots a replica. The first is simulated."""
        if not 0 < self.holds_above <= slots:
            return (self.routing,)
        return (self.routing, "shared") if self.polls else ("shared",)

    def fill(self, env: EnvSettings) -> EnvSettings:
        """Fill in the unset keys. The delay is rounded down, since a step adds its own age."""
        delay_s = math.floor(self.metric_delay_s / env.step_s + 1e-9) * env.step_s
        env = with_defaults(env, metric_delay_s=delay_s, grace_s=self.grace_s)
        return with_defaults(env, gauges=self.gauges or ("sample" if env.metric_delay_steps else "mean"))


SERVICE = Platform()


def with_defaults(env: EnvSettings, **defaults: Any) -> EnvSettings:
    return replace(env, **{key: value for key, value in defaults.items() if getattr(env, key) is None})
