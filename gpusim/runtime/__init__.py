"""Where tensors live, how code is compiled, and where random streams come from."""

import hashlib
import math
import re
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any, Literal, TypeVar, cast

import torch

from gpusim.common.errors import GpusimError, log
from gpusim.runtime.budget import CompileBudget
from gpusim.runtime.compiling import compiled, missing_compiler
from gpusim.runtime.graphs import graphed
from gpusim.runtime.kernels.fusion import fused
from gpusim.runtime.kernels.ir import Unsupported
from gpusim.runtime.kernels.kernel import map_kernel
from gpusim.runtime.ranks import ALONE, Ranks

Call = Callable[..., Any]
F = TypeVar("F", bound=Call)
T = TypeVar("T")
KEPT_PROGRAMS = 64


class Runtime:
    """A device and a compile mode, shared by everything in a run."""

    def __init__(
        self, device: str | torch.device = "auto", compile: bool | Literal["auto"] = False, ranks: Ranks = ALONE
    ) -> None:
        self.device = resolve_device(device)
        self.compile, self.ranks = compile, ranks
        self.compile_seconds = 0.0
        self.expected_calls: float | None = None
        self._programs: dict[object, Any] = {}

    def generator(self, seed: int, purpose: str) -> torch.Generator:
        """Return a stream on the device, independent of the streams for other purposes and ranks."""
        device = "cpu" if self.device.type == "meta" else self.device
        return torch.Generator(device).manual_seed(self.seed_for(seed, purpose))

    def seed_for(self, seed: int, purpose: str) -> int:
        return derive_seed(seed, f"{purpose}/{self.ranks.rank}" if self.ranks.rank else purpose)

    @property
    def has_kernels(self) -> bool:
        return self.device.type != "meta"

    @property
    def has_graphs(self) -> bool:
        """Return whether launches are captured as CUDA graphs. That takes so little time that it always pays."""
        return self.device.type == "cuda" and self.compile is not False and self.ranks.size == 1

    def cached(self, key: object, build: Callable[[], T]) -> T:
        """Return the compiled program for this key. The least recently used one makes room for a new one."""
        program = self._programs[key] = self._programs.pop(key, None) or build()
        if len(self._programs) > KEPT_PROGRAMS:
            del self._programs[next(iter(self._programs))]
        return program

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the compiled code, which cannot be pickled."""
        return vars(self) | {"_programs": {}}

    def expecting_calls(self, calls: float) -> "Runtime":
        """Return a runtime for a run of known length, in which each function compiles at once or never."""
        runtime = Runtime(self.device, self.compile, self.ranks)
        runtime.expected_calls = calls
        return runtime

    def compile_fn(self, function: F, *, eager_s: float = 1e-3, is_pure: bool = False, is_network: bool = False) -> F:
        """Return `function` as compiled code. Its arguments are trees of tensors.

        Under `auto` it runs eagerly until compiling pays, at an estimated saving of `eager_s` a call. A function that
        `is_pure`, as in `Scan`, becomes a kernel, and each of its tensors must end in the axis of clusters, or be one
        number. One that `is_network` takes a batch of samples, and is `fused` on the CPU. Any other goes through
        torch.compile, and is a graph on CUDA.
        """
        fast = self._once_it_pays(self.or_eager(partial(compiled, function), function, True), function, eager_s, False)
        if self.has_kernels and (is_pure or (is_network and self.device.type == "cpu")):
            kernel = self.or_eager(partial(map_kernel if is_pure else fused, function), function, True, fast)
            saving_s = math.inf if self.has_graphs else eager_s  # A graph would keep the eager calls for good.
            return cast(F, self._once_it_pays(kernel, function, saving_s, is_kernel=True))
        return cast(
            F, self.or_eager(partial(graphed, fast, self.device), fast, False, fast) if self.has_graphs else fast
        )

    def or_eager(
        self, compiler: Callable[[], Call], eager: Call, must: bool, if_unsupported: Call | None = None
    ) -> Call:
        """Call what `compiler` returns. If that fails, warn and run eagerly, or with `must` fail under compile=true.

        `if_unsupported` is given for anything but torch.compile. It takes over where a kernel cannot be made.
        """
        current: Call | None = None
        has_given_up = False

        def call(*args: Any) -> Any:
            nonlocal current, has_given_up
            if has_given_up and current is not None:
                return current(*args)
            started = time.perf_counter() - self.compile_seconds if current is None else None
            try:
                current = current or compiler()
                result = current(*args)
            except (GpusimError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # Compilers fail in many ways, and before the function has changed anything.
                if isinstance(error, Unsupported) and if_unsupported is not None:
                    log.debug(f"no kernel: {error}")
                    current, has_given_up = if_unsupported, True
                    return current(*args)
                result = eager(*args)  # A fault of the function's own is raised here, as it is.
                missing = None if if_unsupported else missing_compiler(self.device)
                reason = missing or next(iter(str(error).strip().splitlines()), type(error).__name__)
                if must and self.compile is True and not missing:
                    raise GpusimError(f"compiling failed ({reason}); use compile=auto to run eagerly then") from error
                _warn_once(f"running eagerly, as compiling failed: {reason}")
                current, has_given_up = eager, True
            if started is not None:
                self.compile_seconds = time.perf_counter() - started  # This takes in what nested calls added.
            return result

        return call

    def _once_it_pays(self, fast: Call, eager: Call, eager_s: float, is_kernel: bool) -> Call:
        budget = CompileBudget(self.compile)
        if self.compile != "auto" or self.expected_calls is not None:
            return fast if budget.expect((self.expected_calls or 0) * eager_s).pays(is_kernel) else eager
        return lambda *args: (fast if budget.expect(eager_s).pays(is_kernel) else eager)(*args)


@cache
def _warn_once(message: str) -> None:
    log.warning(message)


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
