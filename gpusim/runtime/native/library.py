"""From C++ source to a loaded function, through a cache on disk that all runs share."""

import ctypes
import hashlib
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch._inductor.runtime.runtime_utils import cache_dir

# No contraction into FMA and no fast math, so that every result is rounded as in eager mode.
FLAGS = [
    "-std=c++17",
    "-O2",
    "-shared",
    "-fPIC",
    "-fwrapv",
    "-ffp-contract=off",
    "-fno-math-errno",
    "-fno-trapping-math",
]
FLAGS += ["-fopenmp" if sys.platform == "linux" else "-fopenmp-simd"]
GCC_FLAGS = [
    "-fpeel-loops",  # keeps short loops in registers
    "-fno-tree-loop-distribute-patterns",  # and out of memcpy
    "-fno-tree-forwprop",  # which would turn Threefry's shifts into signed rotations, and those do not vectorise
]
VECTOR_FLAGS = {
    "AVX2": ["-mavx2", "-mfma"],
    "AVX512": ["-mavx512f", "-mavx512dq", "-mavx512vl", "-mavx512bw", "-mfma", "-mprefer-vector-width=512"],
}


class BuildFailed(Exception):
    pass


def cxx() -> str:
    """The compiler that torch.compile uses too."""
    return os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")


def load(source: str) -> Callable[..., int]:
    command = [cxx(), *FLAGS, *VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), [])]
    command += GCC_FLAGS * (sys.platform == "linux" and "clang" not in cxx())
    name = hashlib.sha256(" ".join([platform.machine(), *command, source]).encode()).hexdigest()[:32]
    path = Path(cache_dir(), "gpusim", f"{name}.so")
    if not path.exists():
        build(command, source, path)
    kernel = ctypes.CDLL(str(path)).kernel
    kernel.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_int]
    return kernel


def build(command: list[str], source: str, path: Path) -> None:
    """The file appears whole or not at all, so that runs can share the folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        run = subprocess.run([*command, "-x", "c++", "-", "-o", built], input=source, capture_output=True, text=True)
        if run.returncode:
            raise BuildFailed(next((line for line in run.stderr.splitlines() if "error" in line), f"{cxx()} failed"))
        built.replace(path)
