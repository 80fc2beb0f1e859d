"""Choose the hours to simulate, when there are too many requests for all of them."""

from typing import NamedTuple

import numpy as np

BACKGROUND = 0.02  # This share of an hour's arrivals counts as late, so that calm hours are drawn too.
LONGEST_OVERRUN = 4  # Queues that outlast their hours may take the requests to this many times the limit.
SHORT_QUEUE = 0.25  # A queue of this share of a step's arrivals counts as none.


class Plan(NamedTuple):
    segments: list[range]  # These steps, counted from the start of the warm-up, are simulated apart.
    weights: np.ndarray  # [scored steps] the steps that each stands for, or 0 where it is not scored


def sample_hours(
    counts: np.ndarray, queue: np.ndarray, late: np.ndarray, worst: int, hour: int, lead_in: int, limit: int
) -> Plan | None:
    """Draw hours with chances in proportion to the fluid model's late requests, so that the worst ones are certain.

    Weighting each by its inverse chance keeps totals unbiased (Horvitz-Thompson). `counts` is [warm-up + steps]
    arrivals. The fluid model gives `queue` [steps], `late` [hours] and the `worst` hour. The result is None if queues
    last too long to cut.
    """
    steps, warm_up = len(queue), len(counts) - len(queue)
    arrivals = np.add.reduceat(counts[warm_up:], np.arange(0, steps, hour)).astype(float)
    chances = _chances(late + BACKGROUND * arrivals + 1e-9, arrivals * (1 + lead_in / hour), worst, limit)
    order = np.argsort(chances, kind="stable")
    drawn = order[np.diff(np.floor(chances[order].cumsum() + 0.5), prepend=0) > 0]
    weights = np.zeros(len(chances))
    weights[drawn] = 1 / chances[drawn]
    weights = weights.repeat(hour)[:steps]

    # A segment starts and ends where the fluid model had no queue to speak of.
    is_calm = np.append(np.ones(warm_up, bool), queue <= SHORT_QUEUE * counts[warm_up:])
    calm, segments = np.flatnonzero(np.r_[True, is_calm[:-1], True]), list[range]()
    for begin in warm_up + np.sort(drawn) * hour:
        first = calm[np.searchsorted(calm, max(0, begin - lead_in), side="right") - 1]
        first = first if first > warm_up else 0  # The fluid fleet's size is not recorded during the warm-up.
        stop = calm[np.searchsorted(calm, min(begin + hour, len(counts)))]
        segments.append(range(segments.pop().start if segments and first <= segments[-1].stop else first, stop))
    requests = sum(counts[each.start : each.stop].sum() for each in segments)
    return Plan(segments, weights) if requests <= LONGEST_OVERRUN * max(limit, 2 * arrivals.max()) else None


def _chances(sizes: np.ndarray, costs: np.ndarray, worst: int, limit: int) -> np.ndarray:
    """Return chances in proportion to `sizes`, with an expected cost of `limit`, or of at least one more hour."""

    def scaled(factor: float) -> np.ndarray:
        return np.where(np.arange(len(sizes)) == worst, 1.0, np.minimum(1.0, sizes * factor))

    low, high = np.log(1e-3 / sizes.sum()), np.log(1 / sizes.min())
    for _ in range(60):
        chances = scaled(np.exp(middle := (low + high) / 2))
        low, high = (middle, high) if chances @ costs < limit or chances.sum() < 2 else (low, middle)
    return scaled(np.exp(high))
