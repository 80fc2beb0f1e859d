"""Checking for memory before it is needed, and keeping it once it is had."""

import contextlib
import ctypes
import platform
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from gpusim.common.errors import GpusimError

OWN_CGROUPS, CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
SMALL_BYTES = 2**26  # Reading the limits would take longer than most work on less memory than this.
CGROUP_FILES = {  # Versions 2 and 1 have these names for the limit, the use, and the keys of cached files.
    "": ("memory.max", "memory.current", ("inactive_file", "active_file")),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", ("total_inactive_file", "total_active_file")),
}


def require_memory(size: int, device: torch.device, what: str, fix: str) -> None:
    """Refuse an allocation of `size` bytes that cannot fit, before trying it."""
    if device.type == "meta" or size < SMALL_BYTES:
        return
    free = free_memory(device)
    if size > free:
        raise GpusimError(f"{what} needs {size / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} GiB free; {fix}")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":  # The driver counts torch's cache as used, but torch can use it again.
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    return min([psutil.virtual_memory().available, *_free_in_cgroups()])


def _free_in_cgroups() -> Iterator[int]:
    """Yield the bytes left under each limit on this process, such as a container's. Cached files count as free."""
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller not in CGROUP_FILES:
            continue
        own = Path(group.lstrip("/"))
        for folder in (CGROUPS / controller / level for level in (own, *own.parents)):
            limit_file, used_file, cached_keys = CGROUP_FILES[controller]
            with contextlib.suppress(OSError, ValueError):  # There is no such file, or the limit is "max".
                limit, used = (int((folder / name).read_text()) for name in (limit_file, used_file))
                stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                yield limit - used + sum(int(stats.get(key, 0)) for key in cached_keys)


def keep_freed_memory() -> None:
    """Have glibc reuse up to 2 GiB of freed memory, for the whole process.

    It otherwise hands a large step's tensors back to the system, and page faults take up to two thirds of the next.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # These numbers are from malloc.h.
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
