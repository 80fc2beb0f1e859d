"""A function as one compiled graph, and as a CUDA graph."""

import functools
import os
import re
import shutil
import sysconfig
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from tensordict.nn import CudaGraphModule
from torch.utils._pytree import tree_leaves

from gpusim.errors import log

R = TypeVar("R")


def missing_compiler() -> str | None:
    """What `torch.compile` lacks, and the fix."""
    if not any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++", "cl"])):
        return "no C++ compiler found, so running eagerly; install g++ or set CXX for the compiled path"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "no Python.h found, so running eagerly; install python3-dev for the compiled path"
    return None


@functools.cache
def has_compiler() -> bool:
    if missing := missing_compiler():
        log.warning(missing)
    return missing is None


def compiled(function: Callable[..., R], check_indices: bool) -> Callable[..., R]:
    def unit(*args: Any, **kwargs: Any) -> R:
        return function(*args, **kwargs)

    # Dynamo caps recompilations per code object, and a process may build any number of envs and agents.
    unit.__code__ = unit.__code__.replace()
    torch._dynamo.config.trace_autograd_ops = True  # lets loss, gradient and optimiser step share one graph
    options: dict[str, Any] = {"guard_filter_fn": _worth_checking, "size_asserts": False}  # the guards check sizes
    options["assert_indirect_indexing"] = check_indices
    return torch.compile(unit, fullgraph=True, dynamic=False, options=options)


def _worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Checking that gpusim's and torch's own globals are unchanged would add a tenth to a step of 4,096 clusters."""
    return [not re.search(r"G\['__import_(gpusim|torch)(_dot_|')", guard.name) for guard in guards]


def graphed(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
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
