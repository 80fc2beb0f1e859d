"""What the engines share: heaps in arrays, averages over a step, and the call to the controller."""

import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numba import config, njit
from numba.extending import register_jitable

from gpusim.runtime.code_cache import library_folder
from gpusim.sim.engines import Link

ONE, TWO = np.uint64(1), np.uint64(2)  # Unsigned indices spare numba the check for negative ones.
# Numba notices a change only in a function's own file, and would keep the old code of what it calls.
_SOURCES = [
    text for path in sorted(Path(__file__).parents[1].rglob("*.py")) if b"@compiled" in (text := path.read_bytes())
]
CACHE = f"numba-{hashlib.sha256(b''.join(_SOURCES)).hexdigest()[:12]}"
# No engine allocates, and counting references would add a half. No function is passed as a C pointer.
_OPTIONS: dict[str, Any] = {"_nrt": False, "no_cfunc_wrapper": True}


def compiled_entry(function: Any) -> Any:
    """Compile a function that Python calls, with all that it calls in turn, into gpusim's cache."""
    settings: Any = config
    usual, settings.CACHE_DIR = settings.CACHE_DIR, library_folder(CACHE)  # Numba reads it as it decorates.
    try:
        return njit(cache=True, forceinline=True, nogil=True, **_OPTIONS)(function)
    finally:
        settings.CACHE_DIR = usual


def compiled(function: Any) -> Any:
    """Compile a function into those that call it. Python gets no entry to that code, which is slow to compile."""
    return register_jitable(forceinline=True, **_OPTIONS)(function)


def compiled_apart(function: Any) -> Any:
    """Compile a function that only some loads need, and keep it out of the loops that call it."""
    return register_jitable(forceinline=False, **_OPTIONS)(function)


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
    """Push a pair onto a min-heap that holds `size` pairs so far."""
    at = size
    while at and keys[(at - 1) >> 1] > key:
        parent = (at - 1) >> 1
        keys[at], values[at], at = keys[parent], values[parent], parent
    keys[at], values[at] = key, value


@compiled
def pop(keys: np.ndarray, values: np.ndarray, size: int) -> int:
    """Remove the pair with the least key from a heap of `size` pairs, and return its value."""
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


def new_level(steps: int) -> np.ndarray:
    """Return a *level*, which is a count that changes over time.

    Each step's row holds the count's net change, and how far its mean over the step lies below its closing value.
    """
    return np.zeros((steps + 1, 2))


@compiled
def change(level: np.ndarray, time: float, amount: float) -> None:
    """Add `amount` to a level, at a time in the current step or in a later one."""
    step = np.uint64(min(time, len(level) - 1))
    level[step, 0] += amount
    level[step, 1] += amount * (time - step)


@compiled
def close(level: np.ndarray, step: int) -> tuple[float, float]:
    """Return a level's count at the end of `step`, and its mean over the step. Steps must be closed in order."""
    level[step + 1, 0] += level[step, 0]
    return level[step, 0], max(0.0, level[step, 0] - level[step, 1])


@compiled
def hand_over(link: Link, control: Any, step: int, report: tuple[float, ...], busy: float) -> bool:
    """Report a step to the controller and record its reply. Return whether the controller has failed."""
    for index, value in enumerate(report):
        link.report[index] = value
    link.busy[step] = busy
    failed = control(link.argument)
    for index, value in enumerate(link.reply):
        link.replies[step, index] = value
    return bool(failed)
