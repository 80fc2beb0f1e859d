"""What every benchmark shares: a timer, and a description of the machine."""

import platform
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch


def rates(
    calls: dict[str, Callable[[], object]], device: torch.device, seconds: float = 0.2, rounds: int = 5
) -> dict[str, float]:
    """Median calls a second. The contenders take turns, so that a slow spell of the machine falls on all of them."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for call in calls.values():
        for _ in range(4):  # compile, and capture CUDA graphs
            call()
    for _ in range(rounds):
        for name, call in calls.items():
            _wait_for(device)
            count, started = 0, time.perf_counter()
            while time.perf_counter() - started < seconds:
                call()
                count += 1
            _wait_for(device)
            samples[name].append(count / (time.perf_counter() - started))
    return {name: statistics.median(each) for name, each in samples.items()}


def machine(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    names = (
        [line.split(":")[1].strip() for line in info.read_text().splitlines() if "model name" in line]
        if info.exists()
        else []
    )
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else next(iter(names), platform.processor())
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
