"""A log of running requests, so that those of a lost replica can start again. A slot knows only when it is free."""

from typing import NamedTuple

import numpy as np

from gpusim.sim.engines import NOT_STARTED
from gpusim.sim.engines.common import change, compiled

LOGGED, CUT_OFF, CARRIED = range(3)  # These index `Restarts.counts`.
START, END, DURATION, ROW = range(4)  # These are the columns of `Restarts.log`. ROW is a row of the batch of requests.


class Restarts(NamedTuple):
    """A request that has not ended may still be cut off, so it is carried into the next batch of requests."""

    is_needed: bool  # It is true where a replica can be lost.
    counts: np.ndarray
    log: np.ndarray  # [room, 4] requests that have been given a slot
    cut_off: np.ndarray  # [room, 4] requests that must start again
    lost_work: np.ndarray  # [1] slot-steps that were lost since the last report
    times: np.ndarray  # the arrival times of the batch
    waits: np.ndarray  # the waits of the batch

    def for_batch(self, times: np.ndarray, waits: np.ndarray) -> "Restarts":
        if not self.is_needed:
            return self
        log, cut_off = (np.resize(each, (len(times) + 1, 4)) for each in (self.log, self.cut_off))
        return self._replace(log=log, cut_off=cut_off, times=times, waits=waits)

    def settled(self, started: int, now: float) -> int:
        """Return how many of the first `started` requests have a final wait, and count rows from the next one."""
        forget_ended(self, now)
        unfinished = self.log[: self.counts[LOGGED], ROW], self.cut_off[: self.counts[CUT_OFF], ROW]
        done = int(np.concatenate(unfinished).min(initial=started))
        for rows in unfinished:
            rows -= done
        self.counts[CARRIED] = started - done
        return done


def new_restarts(is_needed: bool) -> Restarts:
    return Restarts(is_needed, np.zeros(3, np.int64), *np.zeros((2, 1, 4)), *np.zeros((3, 1)))


@compiled
def remember(restarts: Restarts, start: float, duration: float, row: int) -> None:
    """Log a request that has been given a slot. Its `row` is counted from after the carried requests."""
    entry, restarts.counts[LOGGED] = restarts.log[restarts.counts[LOGGED]], restarts.counts[LOGGED] + 1
    entry[START], entry[END], entry[DURATION] = start, start + duration, duration
    entry[ROW] = row + restarts.counts[CARRIED]


@compiled
def forget_ended(restarts: Restarts, now: float) -> None:
    log, kept = restarts.log, 0
    for index in range(restarts.counts[LOGGED]):
        if log[index, END] > now:
            _copy(log[index], log[kept])
            kept += 1
    restarts.counts[LOGGED] = kept


@compiled
def cut_off(restarts: Restarts, end: float, now: float, started: np.ndarray, finished: np.ndarray) -> bool:
    """Take the request that would end at `end` out of the two levels, and return whether it had started."""
    log, counts, index = restarts.log, restarts.counts, 0
    while index + 1 < counts[LOGGED] and log[index, END] != end:
        index += 1
    has_started, last = log[index, START] < now, counts[LOGGED] - 1
    change(finished, end, -1.0)
    if has_started:
        change(finished, now, 1.0)
        restarts.lost_work[0] += now - log[index, START]
    else:
        change(started, log[index, START], -1.0)
    restarts.waits[int(log[index, ROW])] = NOT_STARTED
    _copy(log[index], restarts.cut_off[counts[CUT_OFF]])
    _copy(log[last], log[index])
    counts[LOGGED], counts[CUT_OFF] = last, counts[CUT_OFF] + 1
    return bool(has_started)


@compiled
def start_again(restarts: Restarts, start: float) -> float:
    """Start the next request that was cut off, and return when it ends."""
    restarts.counts[CUT_OFF] -= 1
    entry = restarts.cut_off[restarts.counts[CUT_OFF]]
    row = int(entry[ROW])
    restarts.waits[row] = start - restarts.times[row]
    remember(restarts, start, entry[DURATION], row - restarts.counts[CARRIED])
    return float(start + entry[DURATION])


@compiled
def _copy(source: np.ndarray, target: np.ndarray) -> None:
    for column in range(len(source)):
        target[column] = source[column]
