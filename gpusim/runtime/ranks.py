"""This module connects the processes of a `torchrun` job. A lone process is a job of one rank, and sends nothing."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, distributed
from torch.utils._pytree import tree_map_only

from gpusim.common.errors import GpusimError


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1

    def largest(self, *values: float) -> Sequence[float]:
        """Return each value's maximum over the ranks, so that all decide alike. It never waits on a GPU."""
        if self.size == 1:
            return values
        shared = torch.tensor(values, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX)
        return shared.tolist()

    def mean(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.size == 1:
            return tensors
        flat = torch.cat([each.flatten() for each in tensors]) / self.size
        distributed.all_reduce(flat)
        parts = flat.split([each.numel() for each in tensors])
        return [part.view_as(each) for part, each in zip(parts, tensors, strict=True)]

    def gather(self, own: Any) -> list[Any]:
        """Return every rank's value on rank 0, and an empty list on the other ranks."""
        if self.size == 1:
            return [own]
        everyone = [None] * self.size if self.rank == 0 else []
        distributed.gather_object(tree_map_only(Tensor, Tensor.cpu, own), everyone or None, dst=0)
        return everyone


ALONE = Ranks()


@contextmanager
def joined(device: str) -> Iterator[Ranks]:
    """Join the job that the environment variables describe, if they describe one. Each rank takes its own GPU."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ALONE
        return
    on_cuda, local_rank = device != "cpu" and torch.cuda.is_available(), int(os.environ.get("LOCAL_RANK", 0))
    if ":" in device or (on_cuda and local_rank >= torch.cuda.device_count()):
        raise GpusimError("each rank needs a GPU of its own; use device=cuda, and no more processes than GPUs")
    if on_cuda:
        torch.cuda.set_device(local_rank)
    try:
        distributed.init_process_group("cpu:gloo,cuda:nccl" if on_cuda else "gloo")
    except ValueError as error:
        raise GpusimError(f"WORLD_SIZE is set, but there is no job ({error}); unset it, or use torchrun") from None
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    except RuntimeError as error:
        if not isinstance(error, distributed.DistError) and not re.search("gloo|NCCL|by peer", str(error)):
            raise
        raise GpusimError("another rank has stopped; the last checkpoint is kept, so continue with resume=") from None
    finally:
        distributed.destroy_process_group()
