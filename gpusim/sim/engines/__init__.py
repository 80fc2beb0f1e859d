"""The engines of the event simulation. They run on the CPU, compiled by numba. Time is continuous, and in steps.

An engine knows nothing of rules or prices. After each step it reports what a controller could measure, and is told how
many GPUs are ready for the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.workloads.requests import RequestBatch

READY, REQUESTED, LOST, USABLE, FAILED = range(5)  # `Link.reply` begins with these counts of the next step's `Fleet`.
DROPPED, NOT_STARTED = -1.0, -2.0  # These stand in place of a wait.


class Link(NamedTuple):
    """The memory through which an engine and its controller exchange numbers."""

    report: np.ndarray  # The engine writes the measurements and the draining GPUs here, and calls the controller.
    reply: np.ndarray  # The controller writes its answer here.
    replies: np.ndarray  # [steps, len(reply)] the reply after each step
    busy: np.ndarray  # [steps] slot-steps of work done, less earlier work that was lost in the step
    counted: np.ndarray  # [steps, counters] what each step adds to `Service.counters`
    argument: int  # The engine passes this to the controller's C function.


class Engine(Protocol):
    """An engine keeps its fleet from one call to the next. The link's last step lasts until all work is done."""

    # The engine times these latencies. The penalty for waiting is charged on the last.
    latencies: tuple[str, ...]

    def run(self, requests: RequestBatch, latencies: np.ndarray, steps: range, link: Link, control: Any) -> int:
        """Fill in `latencies` [names, requests], and return how many requests, from the first, have all of theirs.

        The caller puts the other requests at the head of the next batch.
        """


# A factory takes the model and its numbers, the routing, the number of steps and a random stream.
EngineFactory = Callable[[Model, Params[float], str, int, np.random.Generator], Engine]
