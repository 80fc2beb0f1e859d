"""The routers of the event simulation. A place is an index among the ready replicas."""

from typing import get_args

import numpy as np

from gpusim.settings.env import Routing
from gpusim.sim.engines.common import compiled

CODES = {name: code for code, name in enumerate(get_args(Routing))}
SHARED, LEAST_BUSY, ROUND_ROBIN, TWO_CHOICES, PREFIX = (
    CODES[each] for each in ("shared", "least_busy", "round_robin", "two_choices", "prefix")
)


@compiled
def picks(routing: int, ready: int, turn: int, rng: np.random.Generator) -> tuple[int, int]:
    """Return the two places of which the less busy gets request number `turn`. They differ only for two choices."""
    first = turn % ready if routing == ROUND_ROBIN else int(rng.random() * ready)
    if routing != TWO_CHOICES or ready == 1:
        return first, first
    second = int(rng.random() * (ready - 1))
    return first, second + (second >= first)
