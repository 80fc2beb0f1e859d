"""The CUDA back end builds a kernel with the NVRTC in torch's wheels, and launches it through the driver.

A launch goes on torch's current stream, and so a CUDA graph can capture it.
"""

import array
import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.code_cache import cached
from gpusim.runtime.kernels.cuda_source import BLOCK, source
from gpusim.runtime.kernels.ir import Program

UNROLLED_ROWS = 64
WARP = 32
WARP_BLOCKS = 512  # A batch of up to this many warps gets a block for each, which spreads it over the multiprocessors.


def scan_launcher(program: Program, device: torch.device) -> "CudaLauncher":
    return CudaLauncher(program, device)


def map_launcher(program: Program, device: torch.device, clusters: int, first_result: int) -> "CudaLauncher":
    return CudaLauncher(program, device)


class CudaLauncher:
    lanes = 1

    def __init__(self, program: Program, device: torch.device) -> None:
        self._device, self._scratch_bytes, text = device, program.scratch_bytes, source(program)
        architecture = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
        image = cached(f"{architecture} {torch.version.cuda}\n{text}", lambda: build(text, architecture)[0])
        handle, module, self._context, self._function = c_int(), c_void_p(), c_void_p(), c_void_p()
        _call("cuDeviceGet", byref(handle), device.index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), handle)  # Torch runs in this context too.
        self._in_context("cuModuleLoadData", byref(module), image)
        self._in_context("cuModuleGetFunction", byref(self._function), module, b"kernel")

    def padding(self, place: int) -> None:
        """Return None, so that no output is pooled. Torch's allocator already keeps CUDA memory for reuse."""

    def __call__(self, tensors: list[Tensor], clusters: int, steps: int, period: int) -> None:
        size, threads = self._scratch_bytes * clusters, WARP if clusters <= WARP * WARP_BLOCKS else BLOCK
        scratch = torch.empty(size, dtype=torch.uint8, device=self._device) if size else None
        header = (clusters, steps, period, 0 if scratch is None else scratch.data_ptr())
        block = array.array("Q", [*header, *map(Tensor.data_ptr, tensors)])  # The driver copies it during the call.
        shape, stream = (-(-clusters // threads), 1, 1, threads, 1, 1), torch.cuda.current_stream(self._device)
        arguments = byref(c_void_p(block.buffer_info()[0]))
        self._in_context("cuLaunchKernel", self._function, *shape, 0, stream.cuda_stream, arguments, None)

    def _in_context(self, name: str, *arguments: Any) -> None:
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            _call(name, *arguments)
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))


def build(text: str, architecture: str) -> tuple[bytes, str]:
    """Return the cubin, and the compiler's report on registers and spills."""
    nvrtc, program = _nvrtc(), c_void_p()
    options = [f"--gpu-architecture={architecture}", "--std=c++17", "--fmad=false", "--ptxas-options=-v", "-w"]

    def result(name: str) -> bytes:
        getattr(nvrtc, f"nvrtcGet{name}Size")(program, byref(size := c_size_t()))
        getattr(nvrtc, f"nvrtcGet{name}")(program, data := ctypes.create_string_buffer(size.value))
        return data.raw

    nvrtc.nvrtcCreateProgram(byref(program), text.encode(), b"kernel.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*map(str.encode, options)))
    cubin, report = b"" if failed else result("CUBIN"), result("ProgramLog").decode().rstrip("\0")
    nvrtc.nvrtcDestroyProgram(byref(program))
    if failed:
        raise RuntimeError(report or f"NVRTC gave error {failed}")
    return cubin, report


@cache
def _nvrtc() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("nvrtc").abs_path)


@cache
def driver() -> Any:
    library = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    library.cuLaunchKernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    return library


def _call(name: str, *arguments: Any) -> None:
    if code := getattr(driver(), name)(*arguments):
        driver().cuGetErrorString(code, byref(message := c_char_p()))
        raise RuntimeError(f"{name} failed: {(message.value or b'unknown error').decode()}")
