"""Simulations of every request, in continuous time. They run on the CPU, compiled by numba. Times are in steps.

An engine knows nothing of rules or prices. After each step it reports what a controller could measure, and is told how
many GPUs are ready for the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.workloads.requests import RequestBatch

READY, REQUESTED, LOST, USABLE = range(4)  # how `Link.reply` begins: the next step's fleet, as in `Fleet`
DROPPED, NOT_STARTED = -1.0, -2.0  # in place of a wait


class Link(NamedTuple):
    """Between an engine and its controller."""

    report: np.ndarray  # the engine writes the service's metrics and the draining GPUs, and then calls the controller
    reply: np.ndarray  # which writes this
    replies: np.ndarray  # [steps, len(reply)] the reply after each step
    busy: np.ndarray  # [steps] slot-steps of work done, less earlier work that was lost in the step
    argument: int  # for the controller


class Engine(Protocol):
    """It keeps its fleet from one call to the next. The link's last step lasts until all work is done."""

    # What it times. The penalty for waiting is charged on the last.
    latencies: tuple[str, ...]

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        """Fill in `latencies` [names, requests] -> how many, from the first, have all. The rest lead the next batch."""


# It takes the model and its numbers, the routing, the number of steps and a random stream.
EngineFactory = Callable[[Model, Params[float], str, int, np.random.Generator], Engine]
