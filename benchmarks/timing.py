"""What every benchmark shares: a timer, and a description of the machine."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

Contenders = Mapping[str, tuple[Callable[[], Any], float]]  # Each has a call, and the work that the call does.
Rates = dict[str, dict[str, float]]


class Clock(NamedTuple):
    device: torch.device
    seconds: float = 0.1
    rounds: int = 45
    warm_up_calls: int = 5  # These calls compile, and capture CUDA graphs.

    def rates(self, contenders: Contenders) -> Rates:
        """Return each contender's work a second. They take turns, so that a slow spell falls on all of them."""
        samples: dict[str, list[float]] = {name: [] for name in contenders}
        for call, _ in contenders.values():
            for _ in range(self.warm_up_calls):
                self.wait_for(call())
        with torch.compiler.set_stance("fail_on_recompile"):
            for _ in range(self.rounds):
                for name, (call, work) in contenders.items():
                    time.sleep(0.02)  # This lets the last contender's threads stop spinning.
                    count, result, started = 0, None, time.perf_counter()
                    while count == 0 or time.perf_counter() - started < self.seconds:
                        count, result = count + 1, call()
                    self.wait_for(result)
                    samples[name].append(count * work / (time.perf_counter() - started))
        return {
            name: {"median": statistics.median(each), "lowest": min(each), "highest": max(each)}
            for name, each in samples.items()
        }

    def wait_for(self, result: Any) -> None:
        if hasattr(result, "block_until_ready"):
            result.block_until_ready()
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)


def machine(device: torch.device) -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    cpu = next((line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor())
    cpu += f" ({torch.backends.cpu.get_cpu_capability()})"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu
    return f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"
