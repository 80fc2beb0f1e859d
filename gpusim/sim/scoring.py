"""What a kind of service says about how its policies are scored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from gpusim.runtime import Runtime
from gpusim.sim.params import Params
from gpusim.sim.waits import Waits
from gpusim.workloads.demand import Arrivals, EpisodeStart

UNSERVED_PRICE_FACTOR = 2.0  # undone work costs what a half-idle fleet would have paid to do it


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """Means over separate episodes."""

    description: str  # the model in a sentence or two, for the report
    waits: type[Waits]
    baselines: tuple[str, ...]  # the rules that an agent is compared with by default
    validation_episodes: int  # for each point of a learning curve
    drop_wait: float = 0.0  # steps that a dropped job counts as having waited; 0 where no job can be dropped
    has_exact_optimum: bool = False  # `gpusim.optimum` solves these dynamics


@dataclass(frozen=True, kw_only=True)
class SpanScoring(Scoring):
    """Totals over one long span of a timeline, after a warm-up."""

    baselines: tuple[str, ...] = ("static", "hpa", "predictive_tuned")
    warm_up_s: float
    parallel_windows: bool  # a warm-up washes out the past, so windows of a span can run side by side

    # Arrivals [steps, draws] -> float64 [steps, draws] slots that would be busy if nothing ever waited.
    offered_work: Callable[[Runtime, Arrivals, EpisodeStart], Tensor]
    # For one draw, offered work and arrivals [steps] -> a return that no policy can beat, even knowing the future.
    bound: Callable[[Params, np.ndarray, np.ndarray], float]


def smallest_fleet(params: Params) -> int:
    """That any policy pays for. A spent budget releases even the GPUs below `min_gpus`."""
    return 0 if params.has_budget else params.supply.min_gpus
