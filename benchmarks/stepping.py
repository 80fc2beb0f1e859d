"""Measure the speed, start-up and memory of `env.step` beside its peers, and how they scale."""

import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Container
from functools import cache, partial
from itertools import accumulate
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from torch.distributions import Poisson
from torch.utils._pytree import tree_leaves

from benchmarks.memory import run_python
from benchmarks.peers import PEERS, RATE, Unavailable, check
from benchmarks.timing import Clock, Rates
from gpusim import make_env
from gpusim.runtime import Runtime

OURS = {
    "gpusim, table": ["compile=true", "env.sampler=table"],
    "gpusim, torch": ["compile=true"],
    "gpusim, torch, eager": ["compile=false"],
}
INDUCTOR = "gpusim, table, through torch.compile"
BARE = "bare Poisson.sample"
CHECKED_CLUSTERS = 65_536  # A peer is checked against gpusim on at most this many clusters.


def stepper(name: str, clusters: int, device: torch.device) -> Callable[[], Any]:
    if name in OURS:
        return partial(make_env("hard", clusters, device, overrides=OURS[name]).step, torch.zeros(clusters).to(device))
    if name == INDUCTOR:
        with mock.patch.object(Runtime, "has_kernels", False):
            return stepper("gpusim, table", clusters, device)
    if name == BARE:
        return Poisson(torch.full((clusters,), RATE, device=device), validate_args=False).sample
    peer = PEERS[name](clusters, device)
    peer.hold(np.zeros(clusters, np.float32))
    return peer.step


def steps(clock: Clock, clusters: int, skipped: dict[str, str], only: Container[str] | None = None) -> Rates:
    names = [name for name in (*OURS, BARE, *PEERS) if only is None or name in only]
    names += [INDUCTOR] * (INDUCTOR in (only or ()))
    for name in (name for name in PEERS if name in names):
        try:
            _check_once(name, min(clusters, CHECKED_CLUSTERS), clock.device)
        except (ImportError, Unavailable) as reason:
            skipped[f"{name} at {clusters:,} clusters"] = str(reason)
            names.remove(name)
    return clock.rates({name: (stepper(name, clusters, clock.device), clusters) for name in names})


def fleet_steps(clock: Clock, clusters: int) -> Rates:
    """Return the fleets' steps a second, with the default sampler and the built-in loads."""
    contenders, idle = {}, torch.zeros(clusters, device=clock.device)
    for env in ("inference", "batch"):
        for label, mode in (("compiled", "true"), ("eager", "false")):
            step = make_env(env, clusters, clock.device, overrides=[f"compile={mode}"]).step
            contenders[f"{env}, {label}"] = (partial(step, idle), clusters)
    return clock.rates(contenders)


def start_up(name: str, clusters: int, device: torch.device) -> dict[str, float | None]:
    """Return the time and memory to a first step in a fresh process with an empty cache, without the imports."""
    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, TORCHINDUCTOR_CACHE_DIR=empty):
        return json.loads(run_python("-m", __name__, name, str(clusters), str(device))[0])


def scaling(clock: Clock, sizes: list[int]) -> dict[int, dict[str, float]]:
    calls = {size: stepper("gpusim, table", size, clock.device) for size in sizes}
    rates = clock.rates({str(size): (call, size) for size, call in calls.items()})
    return {size: rates[str(size)] | {"peak_bytes": _peak_bytes(size, clock.device) / size} for size in sizes}


def traffic(clock: Clock) -> dict[str, float]:
    """Return the bytes that a step must read and write for one cluster, and the bytes a second of a large copy."""
    env = make_env("hard", 1024, clock.device, overrides=["compile=false", "env.sampler=table"])
    obs, reward, done, extras = env.step(torch.zeros(1024))
    outputs = tree_leaves([dict(obs), reward, done, extras | {"final_obs": dict(extras["final_obs"])}])
    needed = sum(obs[name].nbytes for name in ("time_step", "active_gpus", "queue_size", "current_budget"))
    needed += reward.nbytes + 2 * extras["total_reward"].nbytes  # A step reads the action, and rewrites the total.
    source, target = torch.ones(2, 2**26, device=clock.device)
    copy = clock.rates({"copy": (partial(target.copy_, source), 2 * source.nbytes)})["copy"]["median"]
    written = sum({each.data_ptr(): each.untyped_storage().nbytes() for each in outputs}.values())
    return {"bytes_per_cluster_step": (needed + written) // 1024, "copy_bytes_per_s": copy}


@cache
def _check_once(peer: str, clusters: int, device: torch.device) -> None:
    check(PEERS[peer](clusters, device), clusters)


def _peak_bytes(clusters: int, device: torch.device) -> int:
    """Return the peak bytes of a new env's tensors, while a caller holds one step's results and takes the next."""

    def run() -> None:
        step = stepper("gpusim, table", clusters, device)
        for _ in range(4):
            _held = step()

    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        run()
        return torch.cuda.max_memory_allocated(device) - before
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


if __name__ == "__main__":
    for module in ("scipy.stats", "torch._dynamo", *["jax"] * sys.argv[1].startswith("JAX")):
        importlib.import_module(module)
    where, resident, began = torch.device(sys.argv[3]), psutil.Process().memory_info().rss, time.perf_counter()
    step = stepper(sys.argv[1], int(sys.argv[2]), where)
    Clock(where).wait_for(step())
    seconds = time.perf_counter() - began
    for _ in range(20):
        step()
    status = Path("/proc/self/status")  # getrusage would report the parent's peak.
    peak = int(status.read_text().partition("VmHWM:")[2].split()[0]) * 1024 if status.exists() else None
    print(json.dumps({"first_step_s": seconds, "peak_mb": peak and (peak - resident) / 1e6}))
