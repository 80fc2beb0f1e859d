"""A pool reuses the memory for one output of a function that is called again and again."""

import torch
from torch import Tensor

MAX_BUFFERS = 3  # This many buffers let a caller hold one step's results while it takes the next.


class Pool:
    """A pool hands out a buffer again once no tensor refers to it, so nothing that was returned is ever changed.

    That is cheaper than allocating, and a buffer stays in the cache of the core that wrote it last.
    """

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, padding: int = 0) -> None:
        """Make a pool of tensors in which `padding` unused columns follow each row."""
        self._shape, self._dtype = shape, dtype
        self._strides = torch.empty((*shape[:-1], shape[-1] + padding) if shape else (), device="meta").stride()
        self._buffers: list[tuple[Tensor, int, int, int]] = []  # each buffer, storage, idle use count and address

    def take(self) -> Tensor:
        for buffer, storage, idle_count, address in self._buffers:
            # A buffer that has moved went into shared memory, where another process may still read it.
            if torch._C._storage_Use_Count(storage) == idle_count and buffer.data_ptr() == address:
                return buffer.detach()
        with torch.inference_mode(False):
            buffer = torch.empty_strided(self._shape, self._strides, dtype=self._dtype)
        storage = buffer.untyped_storage()._cdata
        entry = (buffer, storage, torch._C._storage_Use_Count(storage), buffer.data_ptr())
        self._buffers = [*self._buffers[1 - MAX_BUFFERS :], entry]
        return buffer.detach()
