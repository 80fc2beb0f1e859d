"""What a kind of service says about how its policies are scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpusim.common.progress import Advance
from gpusim.runtime import Runtime
from gpusim.sim.engines import EngineFactory
from gpusim.sim.params import Params
from gpusim.sim.supply.prices import can_lose_gpus
from gpusim.sim.waits import FirstTokens, LaterTokens, QueueHistory, Setbacks, Waits
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.requests import RequestSource

UNSERVED_PRICE_FACTOR = 2.0  # undone work costs what a half-idle fleet would have paid to do it
# Each draw's parameters, offered work and arrivals [draws, steps] -> returns [draws] that no policy can beat, even
# knowing the future.
Bounds = Callable[[Sequence[Params], np.ndarray, np.ndarray, Advance], np.ndarray]


class TokenScoring(NamedTuple):
    """For a service that has a TTFT and a TPOT. Both dicts are by those names, in lower case."""

    # From a block of the queue's history, of `Served.latency` and of the arrivals.
    histories: Callable[[Params, QueueHistory, Any, Arrivals], dict[str, QueueHistory]]
    alone_s: dict[str, np.ndarray]  # [rows of `SpanScoring.requests`] on an idle replica


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """Means over separate episodes."""

    description: str  # the model in a sentence or two, for the report
    waits: type[Waits]
    baselines: tuple[str, ...]  # the rules that an agent is compared with by default
    validation_episodes: int  # for each point of a learning curve
    drop_wait: float = 0.0  # steps that a dropped job counts as having waited; 0 where no job can be dropped
    has_exact_optimum: bool = False  # `gpusim.optimum` solves these dynamics
    tokens: TokenScoring | None = None
    assumptions: dict[str, str] = field(default_factory=dict)  # more rows for the report, or other words for some

    @property
    def latencies(self) -> dict[str, type[Waits]]:
        """What is tallied, and by which class. The first describes a policy where no objective says otherwise."""
        return ({"ttft": FirstTokens, "tpot": LaterTokens} if self.tokens else {}) | {"wait": self.waits}


@dataclass(frozen=True, kw_only=True)
class SpanScoring(Scoring):
    """Totals over one long span of a timeline, after a warm-up."""

    baselines: tuple[str, ...] = ("static", "hpa", "predictive_tuned")
    warm_up_s: float
    parallel_windows: bool  # a warm-up washes out the past, so windows of a span can run side by side

    # Arrivals [steps, draws] -> float64 [steps, draws] slots that would be busy if nothing ever waited.
    offered_work: Callable[[Runtime, Arrivals, EpisodeStart], Tensor]
    bounds: Bounds
    # Where a job can lose its work, this finds the waits that grow again. It takes a block of `Served.latency`, the
    # block's first step, and the index of the next job to arrive after each step, int64 [steps, draws].
    setbacks: Callable[[Any, int, Tensor], Setbacks] | None = None

    # For the replay. A service with no engine has none.
    requests: RequestSource | None = None
    engine: EngineFactory | None = None
    routings: tuple[str, ...] = ("shared",)  # that the engine has. The first is what the scan assumes

    left_out: str = "Failures, and any slowdown of a GPU as its slots fill."


def draw_by_draw(bound: Callable[[Params, np.ndarray, np.ndarray], float]) -> Bounds:
    """From a quick bound for one draw."""
    return partial(_of_each_draw, bound)


def _of_each_draw(
    bound: Callable[..., float], params: Sequence[Params], offered: np.ndarray, arrivals: np.ndarray, advance: Advance
) -> np.ndarray:
    return np.array([bound(*draw) for draw in zip(params, offered, arrivals, strict=True)])


def smallest_fleet(params: Params) -> int:
    """That any policy pays for. A spent budget, or lost spot, takes even the GPUs below `min_gpus`."""
    return 0 if params.has_budget or can_lose_gpus(params) else params.supply.min_gpus


def work_bound(params: Params, gpu_steps: float, arrivals: np.ndarray) -> float:
    """The return if all arrivals [steps] earn, and only `gpu_steps` of work, or the smallest fleet, is paid for."""
    paid = max(gpu_steps, smallest_fleet(params) * len(arrivals))
    return float(params.job_revenue * arrivals.sum() - params.gpu_price * paid)
