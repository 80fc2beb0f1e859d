"""What has become of each request. A slot knows only when it is free, so a replica's requests are looked up here."""

from typing import Any, NamedTuple

import numpy as np

from gpusim.sim.engines import DROPPED, NOT_STARTED
from gpusim.sim.engines.common import change, compiled, compiled_entry, new_level, sift_down
from gpusim.workloads.requests import RequestBatch

NONE = -1  # This stands in place of a row or a replica.
# `end` is infinite while a request waits to be sent again. `replica` is NONE unless a kill would cut the request off.
ENTRY = np.dtype(
    [(name, np.float64) for name in ("sent", "start", "end")]
    + [(name, np.int32) for name in ("replica", "tries", "behind")],
    align=True,
)
TALLY = np.dtype(
    [(name, np.int64) for name in ("admitted", "head", "oldest", "cut_off", "first_retry", "last_retry")]
    + [("lost_work", np.float64)]
)
MOST_CARRIED = 2**20  # A request that still runs after this many later ones is left to finish, whatever happens.


class Ledger(NamedTuple):
    """A ledger has an entry for each row of the batch of requests.

    In `tally`, `head` is the first row that has not been tried, and every row before `oldest` has ended. The requests
    that were `cut_off` form a stack, and the retries a queue. `behind` links both.
    """

    timeout: float
    retries: int
    tally: np.ndarray  # TALLY [1]
    started: np.ndarray  # a level (see `new_level`) of the requests that have left the queue
    finished: np.ndarray  # a level of the requests that have ended
    entries: np.ndarray
    times: np.ndarray
    durations: np.ndarray
    waits: np.ndarray

    @classmethod
    def empty(cls, timeout: float, retries: int, steps: int) -> "Ledger":
        tally = np.array([(0, 0, 0, NONE, NONE, NONE, 0.0)], TALLY)
        return cls(timeout, retries, tally, new_level(steps), new_level(steps), np.empty(0, ENTRY), *np.empty((3, 0)))

    def for_batch(self, requests: RequestBatch, slowdown: float, waits: np.ndarray) -> "Ledger":
        entries = np.empty(len(waits), ENTRY)
        entries[: len(self.entries)] = self.entries
        return self._replace(
            entries=entries, times=requests.times, durations=requests.durations * slowdown, waits=waits
        )

    def settled(self, now: float) -> tuple["Ledger", int]:
        """Forget the first requests, whose waits are final. Return the ledger of the rest, and how many those were."""
        tally, done = self.tally[0], forget_ended(self, now)
        if (overdue := tally["head"] - MOST_CARRIED) > done:
            done += int(np.append(np.isinf(self.entries["end"][done:overdue]), True).argmax())
        entries = self.entries[done : tally["head"]].copy()
        entries["behind"] = np.maximum(entries["behind"] - done, NONE)
        for name in ("cut_off", "first_retry", "last_retry"):
            tally[name] = max(tally[name] - done, NONE)
        tally["head"], tally["oldest"] = len(entries), 0
        return self._replace(entries=entries), done


@compiled_entry
def forget_ended(ledger: Ledger, now: float) -> int:
    """Return the first row that has not ended."""
    tally = ledger.tally[0]
    while tally.oldest < tally.head and ledger.entries[tally.oldest].end <= now:
        tally.oldest += 1
    return int(tally.oldest)


@compiled
def next_try(ledger: Ledger, arrived: int) -> tuple[int, float]:
    """Return the row at the front of the router's queue, and when it was sent. That time is infinite if there is none.

    Requests that were cut off go first. The first `arrived` rows and the retries follow, in the order of sending.
    """
    tally = ledger.tally[0]
    if tally.cut_off != NONE:
        return tally.cut_off, ledger.entries[tally.cut_off].sent
    while tally.head < arrived and ledger.waits[tally.head] == DROPPED:
        ledger.entries[tally.head].end, ledger.entries[tally.head].replica = 0.0, NONE
        tally.head += 1
    sent = ledger.times[tally.head] if tally.head < arrived else np.inf
    if tally.first_retry != NONE and ledger.entries[tally.first_retry].sent < sent:
        return tally.first_retry, ledger.entries[tally.first_retry].sent
    return tally.head, sent


@compiled
def serve(ledger: Ledger, row: int, now: float, free_at: np.ndarray, slots: int, replica: int) -> float:
    """Queue the row that `next_try` gave for the first free slot in the heap `free_at`. Return when the try ends."""
    entry = _taken(ledger, row)
    start, deadline = max(now, free_at[0]), max(now, entry.sent + ledger.timeout)
    end = min(start + ledger.durations[row], deadline)
    if start <= end:
        sift_down(free_at, slots, 0, end)
    change(ledger.started, min(start, end), 1.0)
    if start + ledger.durations[row] > deadline:
        ledger.tally[0].lost_work += max(0.0, end - start)
        _time_out(ledger, row, end)
    else:
        change(ledger.finished, end, 1.0)
        entry.start, entry.end, entry.replica, ledger.waits[row] = start, end, replica, start - ledger.times[row]
    return float(end)


@compiled
def give_up(ledger: Ledger, row: int, now: float) -> None:
    """Let the row that `next_try` gave time out in the router's queue."""
    _taken(ledger, row)
    change(ledger.started, now, 1.0)
    _time_out(ledger, row, now)


@compiled
def refuse(ledger: Ledger, row: int) -> None:
    """Drop the row that `next_try` gave, since the queues are full."""
    entry = _taken(ledger, row)
    entry.end, entry.replica, ledger.waits[row] = 0.0, NONE, DROPPED
    ledger.tally[0].admitted -= 1


@compiled
def kill(ledger: Ledger, row: int, time: float, restarts: bool) -> None:
    """End a request with its replica at `time`. It is dropped, unless it `restarts`."""
    entry, tally = ledger.entries[row], ledger.tally[0]
    change(ledger.finished, entry.end, -1.0)
    if entry.start >= time:
        change(ledger.started, entry.start, -1.0)
        change(ledger.started, time, 1.0)
    change(ledger.finished, time, 1.0)
    tally.lost_work += max(0.0, time - entry.start)
    entry.end, entry.replica, ledger.waits[row] = time, NONE, DROPPED
    if restarts:
        entry.end, entry.behind, ledger.waits[row] = np.inf, tally.cut_off, NOT_STARTED
        tally.cut_off, tally.admitted = row, tally.admitted + 1


@compiled
def _taken(ledger: Ledger, row: int) -> Any:
    """Take the row off the front of the router's queue, and return its entry."""
    entry, tally = ledger.entries[row], ledger.tally[0]
    if row == tally.head:
        entry.sent, entry.tries, tally.head = ledger.times[row], 0, row + 1
    elif row == tally.cut_off:
        tally.cut_off = entry.behind
    else:
        tally.first_retry = entry.behind
    return entry


@compiled
def _time_out(ledger: Ledger, row: int, time: float) -> None:
    entry, tally = ledger.entries[row], ledger.tally[0]
    entry.replica = NONE
    if entry.tries == ledger.retries:
        change(ledger.finished, time, 1.0)
        entry.end, ledger.waits[row] = time, DROPPED
        return
    change(ledger.started, time, -1.0)  # The request is back in the queue.
    entry.sent, entry.end, entry.tries, entry.behind = time, np.inf, entry.tries + 1, NONE
    if tally.first_retry == NONE:
        tally.first_retry = row
    else:
        ledger.entries[tally.last_retry].behind = row
    tally.last_retry = row
