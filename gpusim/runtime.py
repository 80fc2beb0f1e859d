"""Where tensors live, how code is compiled, and where random streams come from."""

import ctypes
import functools
import hashlib
import os
import platform
import re
import shutil
import sysconfig
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import psutil
import torch
from tensordict.nn import CudaGraphModule
from torch.utils._pytree import tree_leaves

from gpusim.errors import GpusimError, log
from gpusim.ranks import ALONE, Ranks

P = ParamSpec("P")
R = TypeVar("R")

COMPILE_PAYS_AFTER_S = 30.0  # eager seconds in one function that justify compiling it


class Runtime:
    """A device and a compile mode, shared by everything in a run."""

    def __init__(
        self, device: str | torch.device = "auto", compile: bool | Literal["auto"] = False, ranks: Ranks = ALONE
    ) -> None:
        self.device = resolve_device(device)
        self.compile, self.ranks = compile, ranks
        self.compile_seconds = 0.0

    def generator(self, seed: int, purpose: str) -> torch.Generator:
        """A stream on the device, independent of the streams for other purposes and ranks."""
        device = "cpu" if self.device.type == "meta" else self.device
        return torch.Generator(device).manual_seed(self.seed_for(seed, purpose))

    def seed_for(self, seed: int, purpose: str) -> int:
        return derive_seed(seed, f"{purpose}/{self.ranks.rank}" if self.ranks.rank else purpose)

    def expecting(self, eager_seconds: float) -> "Runtime":
        """Settle `auto` for work whose length is known in advance."""
        pays = eager_seconds > COMPILE_PAYS_AFTER_S
        return Runtime(self.device, pays if self.compile == "auto" else self.compile, self.ranks)

    def unit(self, function: Callable[P, R], *, eager_s: float = 1e-3, graphs: bool = True) -> Callable[P, R]:
        """Run `function` as one compiled unit, replayed as a CUDA graph on CUDA, or leave it eager.

        Under `auto` the function runs eagerly until it has earned its compile time, at an estimated `eager_s` a call.
        Counting calls, not reading a clock, keeps the switch reproducible. `graphs=False` is for functions that rebind
        Python attributes, which a graph replay would skip.
        """
        if self.compile is False:
            return function
        eager_calls = int(COMPILE_PAYS_AFTER_S / eager_s) if self.compile == "auto" else 0
        ready: Callable[..., R] | None = None

        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            nonlocal eager_calls, ready
            if ready is not None:
                return ready(*args, **kwargs)
            if eager_calls > 0:
                eager_calls -= 1
                return function(*args, **kwargs)
            started = time.perf_counter()
            ready = _compiled(function) if _has_compiler() else function
            if graphs and self.device.type == "cuda" and self.ranks.size == 1:
                ready = _graphed(ready, self.device)
            result = ready(*args, **kwargs)
            self.compile_seconds += time.perf_counter() - started
            return result

        return call


def resolve_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|meta|cuda(:\d{1,2})?", str(name)):
        raise GpusimError(f"device={name} is not supported; use device=auto, cpu, cuda or cuda:N")
    device = torch.device(name)
    if device.type != "cuda":
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise GpusimError(f"device={name}, but torch sees {torch.cuda.device_count()} CUDA devices; use device=cpu")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def derive_seed(seed: int, purpose: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{purpose}".encode()).digest()[:7], "little")


def require_memory(size: int, device: torch.device, what: str, fix: str) -> None:
    """Refuse an allocation of `size` bytes that cannot fit, before trying it."""
    if device.type == "meta":
        return
    free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else psutil.virtual_memory().available
    if size > free:
        raise GpusimError(f"{what} needs {size / 2**30:,.1f} GiB, but {device} has {free / 2**30:,.1f} GiB free; {fix}")


def keep_freed_memory() -> None:
    """Have glibc reuse up to 2 GiB of freed memory, for the whole process.

    It otherwise maps every block over 32 MiB afresh, and a step then spends two thirds of its time in page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4  # malloc.h
        ctypes.CDLL(None).mallopt(mmap_max, 0)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def missing_compiler() -> str | None:
    """What `torch.compile` lacks, and the fix."""
    if not any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"])):
        return "no C++ compiler found, so running eagerly; install g++ or set CXX for the compiled path"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "no Python.h found, so running eagerly; install python3-dev for the compiled path"
    return None


@functools.cache
def _has_compiler() -> bool:
    if missing := missing_compiler():
        log.warning(missing)
    return missing is None


def _compiled(function: Callable[..., R]) -> Callable[..., R]:
    def unit(*args: Any, **kwargs: Any) -> R:
        return function(*args, **kwargs)

    # Dynamo caps recompilations per code object, and a process may build any number of envs and agents.
    unit.__code__ = unit.__code__.replace()
    torch._dynamo.config.trace_autograd_ops = True  # lets loss, gradient and optimiser step share one graph
    return torch.compile(unit, fullgraph=True, dynamic=False, options={"guard_filter_fn": _worth_checking})


def _worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Checking that gpusim's and torch's own globals are unchanged would cost as much as a step of 4,096 clusters."""
    return [not re.search(r"G\['__import_(gpusim|torch)(_dot_|')", guard.name) for guard in guards]


def _graphed(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Unlike mode="reduce-overhead", CudaGraphModule copies its outputs, so a replay changes nothing it returned."""
    graphs: dict[tuple[object, ...], CudaGraphModule] = {}

    def replay(*args: Any) -> Any:
        # A graph's input buffers have fixed dtypes, and belong to the mode that they were made in.
        kind = (torch.is_inference_mode_enabled(), *(getattr(leaf, "dtype", leaf) for leaf in tree_leaves(args)))
        with torch.cuda.device(device):
            if kind not in graphs:
                graphs[kind] = CudaGraphModule(function, warmup=3, device=device)
            return graphs[kind](*args)

    return replay
