"""A function as one graph of torch.compile."""

import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import torch

from gpusim.runtime import code_cache

R = TypeVar("R")
# By default Inductor writes the state to memory every few unrolled steps, and splits its loop there.
KEEP_IN_REGISTERS = {"realize_opcount_threshold": 100, "realize_acc_reads_threshold": 64}


def missing_compiler(device: torch.device) -> str | None:
    """Return what torch.compile lacks on this device, and the fix."""
    compiler = os.environ.get("CXX") or {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++")
    if not shutil.which(compiler):
        return f"the C++ compiler {compiler} was not found; install it, or set CXX"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python.h was not found; install python3-dev"
    if device.type == "cuda" and importlib.util.find_spec("triton") is None:
        return "Triton was not found; run: pip install triton"
    if device.type == "cuda" and (version := torch.cuda.get_device_capability(device)[0]) < 7:
        return f"Triton needs compute capability 7, and this GPU has {version}; use compile=false"
    return None


def compiled(function: Callable[..., R], is_unrolled: bool = False) -> Callable[..., R]:
    def traced(*args: Any) -> R:
        return function(*args)

    # Dynamo caps recompilations per code object, and a process may build any number of envs and agents.
    traced.__code__ = traced.__code__.replace()
    torch._dynamo.config.trace_autograd_ops = True  # lets loss, gradient and optimiser step share one graph
    options: dict[str, Any] = {"guard_filter_fn": _worth_checking}
    backend = partial(inductor, KEEP_IN_REGISTERS if is_unrolled else {})
    return torch.compile(traced, fullgraph=True, dynamic=False, backend=backend, options=options)


def inductor(tuning: dict[str, Any], graph: torch.fx.GraphModule, inputs: Sequence[Any], **_: Any) -> Any:
    """Compile with Inductor, in gpusim's private cache. Its own is in the temporary folder, which others can write."""
    from torch._inductor.compile_fx import compile_fx
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    headers = Path(default_cache_dir())  # Precompiled headers always go there.
    headers.mkdir(code_cache.OWNER_ONLY, exist_ok=True)
    options = tuning | {"cpp_cache_precompile_headers": code_cache.is_private(headers.stat())}
    options["size_asserts"] = False  # The guards check sizes.
    chosen = cache_dir()
    os.environ[code_cache.VARIABLE] = code_cache.library_folder("inductor")
    try:
        return compile_fx(graph, list(inputs), config_patches=options)
    finally:
        os.environ[code_cache.VARIABLE] = chosen


def _worth_checking(guards: Sequence[Any]) -> list[bool]:
    """Checking that gpusim's and torch's own globals are unchanged would add a tenth to a small call."""
    return [not re.search(r"G\['__import_(gpusim|torch)(_dot_|')", guard.name) for guard in guards]
