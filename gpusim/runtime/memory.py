"""Checking for memory before it is needed, and keeping it once it is had."""

import ctypes
import platform

import psutil
import torch

from gpusim.errors import GpusimError


def require_memory(size: int, device: torch.device, what: str, fix: str) -> None:
    """Refuse an allocation of `size` bytes that cannot fit, before trying it."""
    if device.type == "meta":
        return
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if size > free:
        raise GpusimError(f"{what} needs {size / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} GiB free; {fix}")


def keep_freed_memory() -> None:
    """Have glibc reuse up to 2 GiB of freed memory, for the whole process.

    It otherwise hands a large step's tensors back to the system, and page faults take up to two thirds of the next.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
