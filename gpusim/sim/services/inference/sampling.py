"""What a scrape sees of the fluid: the gauges at one moment, which vary more than their means over a step."""

from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from gpusim.runtime.trees import map_tensors
from gpusim.sim.services.inference.shape import RequestShape
from gpusim.sim.services.inference.short_waits import seen_in_steps
from gpusim.sim.tensors import at_most, clamp

LARGEST_VARIATION = 6.0  # Wilson and Hilferty's formula for a gamma variable holds up to this squared CV.


class Sample(NamedTuple):
    """The gauges at one moment of the last step. Each is [*B]."""

    sampled_busy: Tensor
    sampled_waiting: Tensor
    score: Tensor  # float32 the standard normal number behind both


class Sampling(NamedTuple):
    """The part of the occupancy's variance that the fluid lacks, as numbers or as tensors."""

    unseen: Any  # its share of the whole variance
    memory: Any  # its correlation from one step to the next

    @classmethod
    def of(cls, durations: np.ndarray, drawn: RequestShape | None) -> "Sampling":
        """Return that part. Work that is `drawn` is smoother than a log's, so it lacks some slow changes too."""
        if drawn is None:
            return cls(1 - seen_in_steps(durations), 0.0)
        unseen = max(1 - drawn.drawn_variance, 1 - seen_in_steps(durations))
        return cls(unseen, (1 - drawn.later_share) * (1 - (1 - seen_in_steps(durations)) / unseen))

    def draw(
        self,
        last: Sample,
        noise: Tensor,
        busy: Tensor,
        burstiness: Tensor,
        waiting: Tensor,
        chance: Tensor,
        queues: Tensor,
    ) -> Sample:
        """Return a sample around the means `busy` and `waiting`.

        The occupancy's variance is `burstiness` times its mean, until all slots are taken. Each of the `queues` is
        empty but for this `chance`, so their sum is taken as gamma distributed.
        """
        unseen, memory, mean, burstiness, chance = map_tensors(Tensor.float, (*self, busy, burstiness, chance))
        score = last.score * memory + noise * (1 - memory * memory).sqrt()
        deviation = at_most((mean * (burstiness * unseen) + 1e-12).sqrt() * (1 - chance), mean)
        ninth = (2 - chance) / (chance * queues.float()).maximum((2 - chance) * (1 / LARGEST_VARIATION)) * (1 / 9)
        root = clamp(1 - ninth + score * ninth.sqrt(), low=0)
        return Sample(clamp(busy + score * deviation, low=0), waiting * (root * root * root), score)
