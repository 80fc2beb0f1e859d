"""The CPU back end builds a kernel with llvmlite, without a C++ compiler, and runs it on torch's OpenMP threads."""

import array
import ctypes
import itertools
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import llvmlite.binding as llvm
import torch
from torch import Tensor

from gpusim.runtime.code_cache import cached
from gpusim.runtime.kernels.ir import Loop, Op, Program
from gpusim.runtime.kernels.llvm_source import PADDING, source

UNROLLED_ROWS = 8
LANES = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 8  # The clusters of a tile fill a vector.
SCAN_LANES = 16  # A step is a long chain of operations. With two narrow vectors, one works while the other waits.
STREAMED_CLUSTERS = 2**15  # From here on, the results of a step outgrow the cache.
STREAMED_LANES = 16  # A store that bypasses the cache should fill a line of it.
THREAD_WORK = 2**21  # Another thread is worth waking for this many scalar operations.
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)
_LIBRARIES = itertools.count()  # Each loaded kernel needs a name of its own.


def scan_launcher(program: Program, device: torch.device) -> "CpuLauncher":
    return CpuLauncher(program, SCAN_LANES)


def map_launcher(program: Program, device: torch.device, clusters: int, first_result: int) -> "CpuLauncher":
    """Build one step. The next step does not read the tensors from `first_result` on, so large ones skip the cache."""
    if clusters >= STREAMED_CLUSTERS and not clusters % STREAMED_LANES:
        return CpuLauncher(program, STREAMED_LANES, first_result, streams=True)
    return CpuLauncher(program, lanes_for(clusters, LANES))


def lanes_for(clusters: int, most: int) -> int:
    return min(most, 1 << clusters.bit_length() - 1)


class CpuLauncher:
    def __init__(self, program: Program, lanes: int, first_padded: int | None = None, streams: bool = False) -> None:
        self.lanes, self._scratch_bytes, self._work = lanes, program.scratch_bytes * lanes, _operations(program.body)
        text = source(program, lanes, first_padded, streams)
        self._first_padded = program.tensors if first_padded is None else first_padded
        code = cached(f"{_machine_name()}\n{text}", lambda: _build(text))
        self._library = llvm.JITLibraryBuilder().add_object_img(code).add_current_process().export_symbol("kernel")
        self._library = self._library.link(_jit(), f"kernel{next(_LIBRARIES)}")
        self.function = ENTRY(self._library["kernel"])

    def padding(self, place: int) -> int:
        return PADDING * (place >= self._first_padded)

    def launch_block(self, tensors: list[Tensor], clusters: int, steps: int, period: int, threads: int = 1) -> Any:
        """Return the array whose address `function` takes, and the scratch that it points to."""
        scratch = torch.empty(self._scratch_bytes * threads, dtype=torch.uint8) if self._scratch_bytes else None
        team = _team_functions() if threads > 1 else (0, 0)
        header = (clusters, steps, period, 0 if scratch is None else scratch.data_ptr(), *team)
        return array.array("Q", [*header, *map(Tensor.data_ptr, tensors)]), scratch

    def bound(self, tensors: list[Tensor], clusters: int, steps: int, period: int) -> tuple[Callable[[], Any], Any]:
        """Return a call that runs the kernel on the tensors' present addresses, and memory that must outlive it."""
        threads = min(torch.get_num_threads(), clusters // self.lanes, 1 + clusters * steps * self._work // THREAD_WORK)
        threads = threads if _openmp() is not None else 1
        memory = self.launch_block(tensors, clusters, steps, period, threads)
        block = ctypes.c_void_p(memory[0].buffer_info()[0])
        if threads > 1:
            return partial(_openmp().GOMP_parallel, self.function, block, threads, 0), memory
        return partial(self.function, block), memory

    def __call__(self, tensors: list[Tensor], clusters: int, steps: int, period: int) -> None:
        call, _memory = self.bound(tensors, clusters, steps, period)
        call()


class Launch:
    """A launch runs one step on the same tensors at every call. It is prepared again if one of them has moved."""

    def __init__(self, launcher: CpuLauncher, tensors: list[Tensor], clusters: int) -> None:
        self._launcher, self._tensors, self._clusters, self._key = launcher, tensors, clusters, list[int]()

    def __call__(self) -> None:
        if (key := [torch.get_num_threads(), *map(Tensor.data_ptr, self._tensors)]) != self._key:
            self._key, (self._call, self._memory) = key, self._launcher.bound(self._tensors, self._clusters, 1, 1)
        self._call()


def _operations(statements: list[Op | Loop]) -> int:
    return sum((each.count or 1) * _operations(each.body) if isinstance(each, Loop) else 1 for each in statements)


@cache
def _machine_name() -> str:
    return f"{llvm.llvm_version_info} {llvm.get_process_triple()} {_cpu()}"


def _cpu() -> tuple[str, str]:
    return llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(*_cpu(), reloc="pic", jit=True)


@cache
def _jit() -> Any:
    return llvm.create_lljit_compiler(_machine())


def _build(text: str) -> bytes:
    machine, module = _machine(), llvm.parse_assembly(text, llvm.create_context())
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return bytes(machine.emit_object(module))


@cache
def _openmp() -> Any:
    """Return the OpenMP library that torch runs on, or None if it has none with GCC's interface."""
    library = ctypes.CDLL(torch._C.__file__)
    return library if hasattr(library, "GOMP_parallel") else None


@cache
def _team_functions() -> tuple[Any, ...]:
    functions = (_openmp().omp_get_thread_num, _openmp().omp_get_num_threads)
    return tuple(ctypes.cast(each, ctypes.c_void_p).value for each in functions)
