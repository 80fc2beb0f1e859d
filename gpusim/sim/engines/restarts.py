"""What it takes to start the requests of a lost replica again, since a slot knows only when it is next free."""

from typing import NamedTuple

import numpy as np

from gpusim.sim.engines.common import change, compiled

LOGGED, CUT_OFF = range(2)  # in `Restarts.counts`


class Restarts(NamedTuple):
    is_needed: bool  # whether a replica can be lost
    counts: np.ndarray
    log: np.ndarray  # [room, 3] the start, end and duration of requests that have been given a slot
    cut_off: np.ndarray  # [room] the durations of those that must start again

    def with_room(self, more: int, now: float) -> "Restarts":
        if not self.is_needed:
            return self
        forget_ended(self, now)
        room = int(self.counts.sum()) + more
        return self._replace(log=np.resize(self.log, (room, 3)), cut_off=np.resize(self.cut_off, room))


def new_restarts(is_needed: bool) -> Restarts:
    return Restarts(is_needed, np.zeros(2, np.int64), np.zeros((1, 3)), np.zeros(1))


@compiled
def remember(restarts: Restarts, start: float, duration: float) -> None:
    row, restarts.counts[LOGGED] = restarts.counts[LOGGED], restarts.counts[LOGGED] + 1
    restarts.log[row, 0], restarts.log[row, 1], restarts.log[row, 2] = start, start + duration, duration


@compiled
def forget_ended(restarts: Restarts, now: float) -> None:
    log, kept = restarts.log, 0
    for row in range(restarts.counts[LOGGED]):
        if log[row, 1] > now:
            log[kept, 0], log[kept, 1], log[kept, 2], kept = log[row, 0], log[row, 1], log[row, 2], kept + 1
    restarts.counts[LOGGED] = kept


@compiled
def cut_off(restarts: Restarts, end: float, now: float, started: np.ndarray, finished: np.ndarray) -> bool:
    """The request that would end at `end` is taken out of the two levels -> whether it had started."""
    log, counts, row = restarts.log, restarts.counts, 0
    while row + 1 < counts[LOGGED] and log[row, 1] != end:
        row += 1
    has_started, last = log[row, 0] < now, counts[LOGGED] - 1
    change(finished, end, -1.0)
    if has_started:
        change(finished, now, 1.0)
    else:
        change(started, log[row, 0], -1.0)
    restarts.cut_off[counts[CUT_OFF]] = log[row, 2]
    log[row, 0], log[row, 1], log[row, 2] = log[last, 0], log[last, 1], log[last, 2]
    counts[LOGGED], counts[CUT_OFF] = last, counts[CUT_OFF] + 1
    return bool(has_started)


@compiled
def next_cut_off(restarts: Restarts) -> float:
    """-> its duration."""
    restarts.counts[CUT_OFF] -= 1
    return float(restarts.cut_off[restarts.counts[CUT_OFF]])
