"""This module decides how many CPU threads to use."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import TypeVar

import torch

T = TypeVar("T")
R = TypeVar("R")
ELEMENTS_PER_THREAD = 2**16


def in_parallel(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map on as many threads as torch uses. It pays for a function that releases the GIL, as NumPy and numba do."""
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(function, items))


@contextmanager
def threads_for(elements: int) -> Iterator[None]:
    """Limit torch's threads for many short operations on tensors of this size, unless OMP_NUM_THREADS is set.

    Threads meet at the end of every operation. On small tensors that costs more than they save, and when another
    program holds a core, all of them wait for the one that shares it.
    """
    before = torch.get_num_threads()
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, min(before, elements // ELEMENTS_PER_THREAD)))
    try:
        yield
    finally:
        torch.set_num_threads(before)
