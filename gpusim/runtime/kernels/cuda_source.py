"""This module prints a program as CUDA C++, in which one thread runs one cluster. The source needs no header."""

import math
import struct

import torch

from gpusim.runtime.kernels.ir import COMPARISONS, FUNCTIONS, OPERATORS, Loop, Op, Program

BLOCK = 128  # A block has at most this many threads.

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


def source(program: Program) -> str:
    lines = [f"{_TYPES[dtype]} variable{place};" for place, dtype in enumerate(program.variables)]
    lines += [f"char* rows{each.place} = launch.scratch + {each.place} * clusters;" for each in program.swapped]
    _print(program.body, lines, {})
    return _KERNEL.format(tensors=program.tensors, block=BLOCK, body="\n".join(lines))


def _print(statements: list[Op | Loop], lines: list[str], names: dict[Op | Loop, str]) -> None:
    for each in statements:
        names[each] = name = f"v{len(names)}"
        if isinstance(each, Loop):
            lines.append(f"#pragma unroll {1 if each.count is None else 4}")
            lines.append(f"for (long long {name} = 0; {name} < {each.count or 'launch.steps'}; {name}++) {{")
            _print(each.body, lines, names)
            lines.append("}")
        elif each.name == "swap":
            one, other = (f"rows{memory.place}" for memory in each.detail)
            lines.append(f"char* const {name} = {one}; {one} = {other}; {other} = {name};")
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
    templates = {"cast": "{0}", "bitcast": f"bitcast<{kind}>({{0}})", "neg": "-{0}", "select": "{0} ? {1} : {2}"}
    return templates[name].format(*args)


def _element(op: Op, own_row: tuple[Op, ...], names: dict[Op | Loop, str]) -> str:
    (space, dtype, place), row = op.detail
    if space == "variable":
        return f"variable{place}"
    terms = [str(row.offset), *(f"{names[loop]} * {factor}" for loop, factor in row.terms)]
    terms += [names[each] for each in own_row]
    column = {"inputs": " * launch.period + column", "shared": ""}.get(space, " * clusters + cluster")
    start = f"(launch.scratch + {place} * clusters)" if space == "scratch" else f"launch.tensors[{place}]"
    start = f"rows{place}" if op.detail[0] in op.program.swapped else start
    element = f"(({_TYPES[dtype]}*){start})[({' + '.join(terms)}){column}]"
    # The read-only path tells the compiler that no store changes the value, so it can load early.
    is_given = op.name == "load" and space != "scratch" and dtype != torch.bool
    return f"__ldg(&{element})" if is_given else element
