"""What a kind of service says about how its policies are scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from gpusim.common.progress import Advance
from gpusim.runtime import Runtime
from gpusim.sim.engines import EngineFactory
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.waits import QueueHistory, Setbacks, Waits
from gpusim.workloads.demand import Arrivals, EpisodeStart
from gpusim.workloads.requests import RequestSource

UNSERVED_PRICE_FACTOR = 2.0  # Undone work costs what a half-idle fleet would have paid to do it.

# It takes each draw's numbers, and the offered work and the arrivals [draws, steps]. It gives returns [draws] that no
# policy can beat, even one that knows the future.
Bounds = Callable[[Model, Sequence[Params[float]], np.ndarray, np.ndarray, Advance], np.ndarray]
# It takes a block of the queue's history, of `Served.latency` and of the arrivals, and gives latencies' histories.
Histories = Callable[[Params, QueueHistory, Any, Arrivals], dict[str, QueueHistory]]


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """Policies are scored by their means over separate episodes."""

    description: str  # The report describes the model with this sentence or two.
    # Each latency is tallied by its class. The first describes a policy where no SLO says otherwise.
    latencies: dict[str, type[Waits]]
    histories: Histories | None = None  # Every latency besides `wait` needs a history from here.
    # No fleet beats these latencies, which each row of `SpanScoring.requests` has on an idle replica.
    alone_s: dict[str, np.ndarray] = field(default_factory=dict)
    baselines: tuple[str, ...]  # An agent is compared with these rules by default.
    validation_episodes: int  # Each point of a learning curve takes this many.
    drop_wait: float = 0.0  # A dropped job counts as having waited this many steps. It is 0 if none can be dropped.
    has_prefixes: bool = False  # The load says which prompts begin alike, so a router can follow the caches.
    has_exact_optimum: bool = False  # `gpusim.evaluation.optimum` solves these dynamics.
    assumptions: dict[str, str] = field(default_factory=dict)  # These rows add to or replace those of the report.


@dataclass(frozen=True, kw_only=True)
class SpanScoring(Scoring):
    """Policies are scored by their totals over one long span of a timeline, after a warm-up."""

    baselines: tuple[str, ...] = ("static", "hpa", "predictive_tuned")
    warm_up_s: float
    parallel_windows: bool  # A warm-up washes out the past, so windows of a span can run side by side.
    # It takes arrivals [steps, draws], and gives the float64 slots that would be busy if nothing ever waited.
    offered_work: Callable[[Runtime, Params, Arrivals, EpisodeStart], Tensor]
    bounds: Bounds
    # Where a job can lose its work, this finds the waits that grow again. It takes a block of `Served.latency`, the
    # block's first step, and the index of the next job to arrive after each step, int64 [steps, draws].
    setbacks: Callable[[Any, int, Tensor], Setbacks] | None = None
    # The event simulation needs the next two. A service without them is scored in the fluid model alone.
    requests: RequestSource | None = None
    engine: EngineFactory | None = None
    left_out: str = "Any slowdown of a GPU as its slots fill."


def smallest_fleet(model: Model) -> int:
    """Return the GPUs that every policy must pay for. A spent budget or lost spot takes even those of `min_gpus`."""
    return 0 if model.has_budget or model.supply.can_lose_gpus else model.supply.min_gpus


def work_bounds(
    model: Model, params: Sequence[Params[float]], offered: np.ndarray, arrivals: np.ndarray, advance: Advance
) -> np.ndarray:
    """Return the `Bounds` under which all arrivals earn, and only their work or the smallest fleet is paid for."""
    paid = np.maximum(offered.sum(1) / model.service.slots, smallest_fleet(model) * arrivals.shape[1])
    revenues, prices = np.array([(each.job_revenue, each.gpu_price) for each in params]).T
    return revenues * arrivals.sum(1) - prices * paid
