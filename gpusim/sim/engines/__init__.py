"""Simulations of every request, in continuous time. They run on the CPU, compiled by numba. Times are in steps.

An engine knows nothing of rules or prices. After each step it reports what a controller could measure, and is told how
many GPUs are ready for the next.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpusim.sim.params import Params
from gpusim.workloads.requests import RequestBatch

REPORTED = ("jobs", "queue_size", "waiting_slots", "busy_slots", "draining")  # the order of `Link.report`
DROPPED, NOT_STARTED = -1.0, -2.0  # in place of a wait


class Link(NamedTuple):
    """Between an engine and its controller."""

    report: np.ndarray  # [len(REPORTED)] the engine writes this, and then calls the controller
    reply: np.ndarray  # which writes this: first the GPUs that are ready for the next step, and those requested
    replies: np.ndarray  # [steps, len(reply)] the reply after each step
    busy: np.ndarray  # [steps] slots in use, on average
    argument: int  # for the controller


class Engine(Protocol):
    """It keeps its fleet from one call to the next. The link's last step lasts until all work is done."""

    def run(self, requests: RequestBatch, waits: np.ndarray, steps: range, link: Link, control: Any) -> int:
        """Fill in `waits` -> how many requests, from the first, have one. The others must lead the next batch."""


# From the parameters, the routing, the number of steps and a random stream.
EngineFactory = Callable[[Params, str, int, np.random.Generator], Engine]
