"""Where tensors live, how code is compiled, and where random streams come from."""

import hashlib
import re
import time
from collections.abc import Callable
from typing import Literal, ParamSpec, TypeVar

import torch

from gpusim.errors import GpusimError
from gpusim.ranks import ALONE, Ranks
from gpusim.runtime.compiling import compiled, graphed, has_compiler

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

    def resolve_auto_compile(self, eager_seconds: float) -> "Runtime":
        """Settle `auto` for work whose length is known in advance."""
        pays = eager_seconds > COMPILE_PAYS_AFTER_S
        return Runtime(self.device, pays if self.compile == "auto" else self.compile, self.ranks)

    def compile_fn(
        self, function: Callable[P, R], *, eager_s: float = 1e-3, graphs: bool = True, check_indices: bool = True
    ) -> Callable[P, R]:
        """Run `function` as one compiled unit, replayed as a CUDA graph on CUDA, or leave it eager.

        Under `auto` the function runs eagerly until it has earned its compile time, at an estimated `eager_s` a call.
        Counting calls, not reading a clock, keeps the switch reproducible. `graphs=False` is for functions that rebind
        Python attributes, which a graph replay would skip. `check_indices=False` is for those whose indices cannot be
        out of range.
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
            ready = compiled(function, check_indices) if has_compiler() else function
            if graphs and self.device.type == "cuda" and self.ranks.size == 1:
                ready = graphed(ready, self.device)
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
