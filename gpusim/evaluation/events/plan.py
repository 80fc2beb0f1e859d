"""Which hours to replay, when there are too many requests for all of them."""

from typing import NamedTuple

import numpy as np

BACKGROUND = 0.02  # an hour with no late request is as likely to be drawn as its arrivals times this would make it
LONGEST_OVERRUN = 4  # times the limit, which queues that outlast their hours may add up to
SHORT_QUEUE = 0.25  # of a step's arrivals


class Plan(NamedTuple):
    stretches: list[range]  # of steps, counted from the start of the warm-up. Each is replayed by itself
    weights: np.ndarray  # [scored steps] how many steps each stands for; 0 where it is not scored


def whole(warm_up: int, steps: int) -> Plan:
    return Plan([range(warm_up + steps)], np.ones(steps))


def sample(
    counts: np.ndarray, queue: np.ndarray, late: np.ndarray, worst: int, hour: int, lead_in: int, limit: int
) -> Plan | None:
    """Hours are drawn with chances in proportion to the scan's late requests, so the worst ones are certain.

    Weighting each by its inverse chance keeps totals unbiased (Horvitz-Thompson). `counts` is [warm-up + steps]
    arrivals. The scan gives `queue` [steps], `late` [hours] and the `worst` hour. None: queues last too long to cut.
    """
    steps, warm_up = len(queue), len(counts) - len(queue)
    arrivals = np.add.reduceat(counts[warm_up:], np.arange(0, steps, hour)).astype(float)
    chances = _chances(late + BACKGROUND * arrivals + 1e-9, arrivals * (1 + lead_in / hour), worst, limit)
    order = np.argsort(chances, kind="stable")
    drawn = order[np.diff(np.floor(chances[order].cumsum() + 0.5), prepend=0) > 0]
    weights = np.zeros(len(chances))
    weights[drawn] = 1 / chances[drawn]
    weights = weights.repeat(hour)[:steps]

    # A stretch starts and ends where the scan had no queue to speak of.
    is_calm = np.append(np.ones(warm_up, bool), queue <= SHORT_QUEUE * counts[warm_up:])
    calm, stretches = np.flatnonzero(np.r_[True, is_calm[:-1], True]), list[range]()
    for begin in warm_up + np.sort(drawn) * hour:
        first = calm[np.searchsorted(calm, max(0, begin - lead_in), side="right") - 1]
        first = first if first > warm_up else 0  # the scan's fleet is not known during the warm-up
        stop = calm[np.searchsorted(calm, min(begin + hour, len(counts)))]
        stretches.append(range(stretches.pop().start if stretches and first <= stretches[-1].stop else first, stop))
    requests = sum(counts[each.start : each.stop].sum() for each in stretches)
    return Plan(stretches, weights) if requests <= LONGEST_OVERRUN * max(limit, 2 * arrivals.max()) else None


def _chances(sizes: np.ndarray, costs: np.ndarray, worst: int, limit: int) -> np.ndarray:
    """In proportion to `sizes`, at most 1, and with an expected cost of `limit`, or else of at least one more hour."""

    def scaled(factor: float) -> np.ndarray:
        return np.where(np.arange(len(sizes)) == worst, 1.0, np.minimum(1.0, sizes * factor))

    low, high = np.log(1e-3 / sizes.sum()), np.log(1 / sizes.min())
    for _ in range(60):
        chances = scaled(np.exp(middle := (low + high) / 2))
        low, high = (middle, high) if chances @ costs < limit or chances.sum() < 2 else (low, middle)
    return scaled(np.exp(high))
