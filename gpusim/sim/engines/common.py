"""What the engines share: heaps in arrays, averages over a step, and the call to the controller."""

from typing import Any

import numpy as np
from numba import config, njit

from gpusim.runtime.code_cache import library_folder
from gpusim.sim.engines import Link

ONE, TWO = np.uint64(1), np.uint64(2)  # unsigned indices spare numba the check for negative ones


def compiled(function: Any) -> Any:
    """Compile with numba, into gpusim's cache. No engine allocates, and counting references would add a half."""
    settings: Any = config
    usual, settings.CACHE_DIR = settings.CACHE_DIR, library_folder("numba")  # Numba reads it as it decorates.
    try:
        return njit(cache=True, forceinline=True, nogil=True, _nrt=False)(function)  # type: ignore[call-overload]
    finally:
        settings.CACHE_DIR = usual


@compiled
def sift_down(heap: np.ndarray, size: int, index: int, value: float) -> None:
    """Put `value` at `index` of a min-heap, or below it. `heap[size]` must be infinite."""
    at, end = np.uint64(index), np.uint64(size)
    while TWO * at + ONE < end:
        child = TWO * at + ONE
        child += np.uint64(heap[child + ONE] < heap[child])
        if heap[child] >= value:
            break
        heap[at], at = heap[child], child
    heap[at] = value


@compiled
def push(keys: np.ndarray, values: np.ndarray, size: int, key: float, value: int) -> None:
    """Onto a min-heap of pairs that holds `size` so far."""
    at = size
    while at and keys[(at - 1) >> 1] > key:
        parent = (at - 1) >> 1
        keys[at], values[at], at = keys[parent], values[parent], parent
    keys[at], values[at] = key, value


@compiled
def pop(keys: np.ndarray, values: np.ndarray, size: int) -> int:
    """-> the value with the least key, of the `size` in the heap."""
    least, at, end = values[0], np.uint64(0), np.uint64(size - 1)
    key, value, keys[end] = keys[end], values[end], np.inf
    if end:
        while TWO * at + ONE < end:
            child = TWO * at + ONE
            child += np.uint64(keys[child + ONE] < keys[child])
            if keys[child] >= key:
                break
            keys[at], values[at], at = keys[child], values[child], child
        keys[at], values[at] = key, value
    return int(least)


def with_room(heap: np.ndarray, size: int, more: int) -> np.ndarray:
    return np.concatenate([heap[:size], np.empty(more + 1, heap.dtype)])


def new_level(steps: int) -> np.ndarray:
    """A count that changes over time. For each step: its net change, and what the mean lacks of the closing count."""
    return np.zeros((steps + 1, 2))


@compiled
def change(level: np.ndarray, time: float, amount: float) -> None:
    """At a time in the current step, or in a later one."""
    step = np.uint64(min(time, len(level) - 1))
    level[step, 0] += amount
    level[step, 1] += amount * (time - step)


@compiled
def close(level: np.ndarray, step: int) -> tuple[float, float]:
    """-> the count at the end of `step`, and its mean over it. Steps are closed in order."""
    level[step + 1, 0] += level[step, 0]
    return level[step, 0], max(0.0, level[step, 0] - level[step, 1])


@compiled
def hand_over(link: Link, control: Any, step: int, report: tuple[float, ...], busy: float) -> bool:
    """-> whether the controller has failed."""
    for index, value in enumerate(report):
        link.report[index] = value
    link.busy[step] = busy
    failed = control(link.argument)
    for index, value in enumerate(link.reply):
        link.replies[step, index] = value
    return bool(failed)
