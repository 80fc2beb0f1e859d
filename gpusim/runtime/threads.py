"""How many CPU threads torch should use."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

ELEMENTS_PER_THREAD = 2**16


@contextmanager
def threads_for(elements: int) -> Iterator[None]:
    """For many short operations on tensors of this size, unless OMP_NUM_THREADS says how many to use.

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
