"""A function as one graph of torch.compile, and as a CUDA graph."""

import importlib.util
import re
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from tensordict.nn import CudaGraphModule

from gpusim.runtime.native.library import cxx
from gpusim.runtime.trees import layout_of, rebuilder, tensors_in

R = TypeVar("R")


def missing_compiler(device: torch.device, native: bool = False) -> str | None:
    """What torch.compile lacks on this device, or with `native` what gpusim's own CPU kernels lack; and the fix."""
    if not shutil.which(cxx()):
        return f"the C++ compiler {cxx()} was not found; install it, or set CXX"
    if native:
        return None
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h was not found; install python3-dev"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton was not found; run: pip install triton"
    if device.type == "cuda" and (version := torch.cuda.get_device_capability(device)[0]) < 7:
        return f"Triton needs compute capability 7, and this GPU has {version}; use compile=false"
    return None


def compiled(function: Callable[..., R], check_indices: bool = True) -> Callable[..., R]:
    def traced(*args: Any) -> R:
        return function(*args)

    # Dynamo caps recompilations per code object, and a process may build any number of envs and agents.
    traced.__code__ = traced.__code__.replace()
    torch._dynamo.config.trace_autograd_ops = True  # lets loss, gradient and optimiser step share one graph
    options: dict[str, Any] = {"guard_filter_fn": _worth_checking, "size_asserts": False}  # the guards check sizes
    options["assert_indirect_indexing"] = check_indices
    return torch.compile(traced, fullgraph=True, dynamic=False, options=options)


def _worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Checking that gpusim's and torch's own globals are unchanged would add a tenth to a small call."""
    return [not re.search(r"G\['__import_(gpusim|torch)(_dot_|')", guard.name) for guard in guards]


def graphed(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """Unlike mode="reduce-overhead", CudaGraphModule copies its outputs, so a replay changes nothing it returned."""
    graphs: dict[tuple[object, ...], CudaGraphModule] = {}

    def replay(*args: Any) -> Any:
        # A graph's buffers have fixed shapes and types, and belong to the mode that they were made in.
        kind = (torch.is_inference_mode_enabled(), *layout_of(args))
        with torch.cuda.device(device):
            if kind not in graphs:
                rebuild = rebuilder(args)
                graphs[kind] = CudaGraphModule(lambda *flat: function(*rebuild(iter(flat))), warmup=3, device=device)
            return graphs[kind](*tensors_in(args))

    return replay
