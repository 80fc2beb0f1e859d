"""The CUDA back end. It prints a program as C++ in which one thread runs one cluster.

The NVRTC that torch's wheels bring builds it, and the driver launches it on torch's current stream. A CUDA graph can
capture such a launch.
"""

import array
import ctypes
import math
import struct
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

import torch
from torch import Tensor

from gpusim.runtime.code_cache import cached
from gpusim.runtime.kernels.ir import COMPARISONS, FUNCTIONS, OPERATORS, Loop, Op, Program

UNROLLED_ROWS = 64
BLOCK, WARP = 128, 32
WARP_BLOCKS = 512  # A batch of up to this many warps gets a block for each, which spreads it over the multiprocessors.

_TYPES = {torch.bool: "bool", torch.int16: "short", torch.int32: "int", torch.int64: "long long"}
_TYPES |= {torch.float32: "float", torch.float64: "double"}
_KERNEL = """
template <class To, class From> __device__ __forceinline__ To bitcast(From value) {{
  To bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}}

struct Launch {{ long long clusters, steps, period; char* scratch; void* tensors[{tensors}]; }};

extern "C" __global__ void __launch_bounds__({block}) kernel(const Launch launch) {{
  const long long clusters = launch.clusters, cluster = (long long)blockIdx.x * blockDim.x + threadIdx.x;
  if (cluster >= clusters) return;
  const long long column = (unsigned)cluster % (unsigned)launch.period;
{body}
}}
"""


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


def source(program: Program) -> str:
    lines = [f"{_TYPES[dtype]} variable{place};" for place, dtype in enumerate(program.variables)]
    _print(program.body, lines, {})
    return _KERNEL.format(tensors=program.tensors, block=BLOCK, body="\n".join(lines))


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


def _print(statements: list[Op | Loop], lines: list[str], names: dict[Op | Loop, str]) -> None:
    for each in statements:
        names[each] = name = f"v{len(names)}"
        if isinstance(each, Loop):
            lines.append(f"#pragma unroll {1 if each.count is None else 4}")
            lines.append(f"for (long long {name} = 0; {name} < {each.count or 'launch.steps'}; {name}++) {{")
            _print(each.body, lines, names)
            lines.append("}")
        elif each.name == "store":
            only_once = "if (cluster == 0) " * (each.detail[0].space == "shared")
            lines.append(f"{only_once}{_element(each, each.args[1:], names)} = {names[each.args[0]]};")
        else:
            lines.append(f"const {_TYPES[each.dtype]} {name} = {_expression(each, names)};")


def _expression(op: Op, names: dict[Op | Loop, str]) -> str:
    name, kind, args = op.name, _TYPES[op.dtype], [names[each] for each in op.args]
    if name == "constant":
        if not op.dtype.is_floating_point:
            return f"({kind}){op.detail % 2**64}ull"
        value = float.fromhex(op.detail)
        return op.detail if math.isfinite(value) else f"bitcast<double>(0x{struct.pack('>d', value).hex()}ull)"
    if name == "load":
        return _element(op, op.args, names)
    if name in FUNCTIONS:
        return f"{name}{'f' * (op.dtype == torch.float32)}({', '.join(args)})"
    if name in ("add", "sub", "mul", "shl") and not op.dtype.is_floating_point:  # Only unsigned numbers wrap in C++.
        args = [f"(unsigned {'long long' if op.dtype == torch.int64 else 'int'}){each}" for each in args]
    if name in OPERATORS or name in COMPARISONS:
        return f"{args[0]} {(OPERATORS | COMPARISONS)[name]} {args[1]}"
    return {"cast": "{0}", "bitcast": f"bitcast<{kind}>({{0}})", "neg": "-{0}", "select": "{0} ? {1} : {2}"}[
        name
    ].format(*args)


def _element(op: Op, own_row: tuple[Op, ...], names: dict[Op | Loop, str]) -> str:
    (space, dtype, place), row = op.detail
    if space == "variable":
        return f"variable{place}"
    terms = [
        str(row.offset),
        *(f"{names[loop]} * {factor}" for loop, factor in row.terms),
    ]
    terms += [names[each] for each in own_row]
    column = {"inputs": " * launch.period + column", "shared": ""}.get(space, " * clusters + cluster")
    start = f"(launch.scratch + {place} * clusters)" if space == "scratch" else f"launch.tensors[{place}]"
    element = f"(({_TYPES[dtype]}*){start})[({' + '.join(terms)}){column}]"
    # The read-only path tells the compiler that no store changes the value, so it can load early.
    is_given = op.name == "load" and space != "scratch" and dtype != torch.bool
    return f"__ldg(&{element})" if is_given else element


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
