"""This module shows progress on stderr, as a bar in a terminal and otherwise as an occasional plain line."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

Advance = Callable[[float], object]  # It takes the share of the work that was just done.
LINE_EVERY_S = 15.0
MIN_SHARE_TO_ESTIMATE = 0.01  # Before this share is done, the time is mostly compilation.
BAR_FORMAT = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"


def ignore(share: float) -> None:
    """Discard the progress of work that nobody follows."""


def part_of(advance: Advance, weight: float) -> Advance:
    """Return the `Advance` of a task that makes up the share `weight` of the work."""
    return lambda share: advance(share * weight)


class Progress:
    def __init__(self, label: str, bar: tqdm, done: float) -> None:
        self.label, self.note, self.done, self._bar = label, "", done, bar
        self._first, self._started = done, time.monotonic()
        self._last_line = self._started

    def advance(self, share: float) -> None:
        self.done, now = min(1.0, self.done + share), time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(self.note, refresh=False)
            self._bar.update(self.done - self._bar.n)
        elif now - self._last_line >= LINE_EVERY_S and self._first < self.done < 1:
            left = tqdm.format_interval(round((now - self._started) * (1 - self.done) / (self.done - self._first)))
            estimate = f", about {left} left" if self.done - self._first >= MIN_SHARE_TO_ESTIMATE else ""
            note = f"; {self.note}" if self.note else ""
            print(f"{self.label}: {self.done:.0%} done{estimate}{note}", file=sys.stderr, flush=True)
            self._last_line = now


@contextmanager
def progress(label: str, done: float = 0.0) -> Iterator[Progress]:
    options = {"bar_format": BAR_FORMAT, "mininterval": 0.5, "delay": 0.5, "leave": False, "disable": None}
    with tqdm(desc=label, total=1.0, initial=done, **options) as bar:
        yield Progress(label, bar, done)
