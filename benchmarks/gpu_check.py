"""Check and time gpusim on this machine's GPU in under ten minutes, and write one JSON file to send in.

Each part runs in a process of its own, with a time limit, so that one failure does not stop the others.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
BUDGET_S = 570.0
SIZES = (4096, 65_536, 2**20, 2**22)
# The tests that need nothing beyond pytest, and that say most about a device.
TESTS = ("test_no_host_sync.py", "autoscalers/test_controllers.py", "runtime/test_scan.py", "sim/test_arrivals.py")


def commands(device: str, out: Path) -> dict[str, tuple[float, list[str]]]:
    """By name: the most seconds that a part may take, and its arguments to Python."""
    gpusim, here = ["-m", "gpusim"], f"device={device}"
    tests = [f"tests/{name}" for name in TESTS] + ["-k", device.partition(":")[0], "-q", "-p", "no:cacheprovider"]
    train = ["env=hard", "train.total_steps=100_000", "train.log_lines=1", "eval.episodes=2048", "compile=false"]
    tune = ["workload.days=3", "policies=[hpa]", "tune.candidates=512", "slo.p95_wait_s=5", "compile=true"]
    measure = ["-m", "benchmarks.gpu_check", f"--device={device}", "--measure"]
    return {
        "doctor": (90, [*gpusim, "doctor", here]),
        "step": (120, [*measure, "step"]),
        "scan": (90, [*measure, "scan"]),
        "training": (150, [*measure, "training"]),
        "train command": (60, [*gpusim, "train", here, *train, f"out={out / 'train'}"]),
        "tune command": (120, [*gpusim, "tune", here, *tune, f"out={out / 'tune'}"]),
        "tests": (240, ["-m", "pytest", *tests]),
    }


def run_part(arguments: list[str], limit_s: float) -> dict[str, Any]:
    started, pipe = time.monotonic(), subprocess.PIPE
    command = [sys.executable, "-u", *arguments]
    with subprocess.Popen(command, cwd=ROOT, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True) as child:
        try:
            output, status = child.communicate(timeout=limit_s)[0], "passed" if child.returncode == 0 else "failed"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)  # with any compiler that it started
            output, status = child.communicate()[0], "timed out"
    lines = output.decode(errors="replace").replace(str(ROOT), ".").splitlines()
    results = [json.loads(line) for line in lines if line.startswith('{"')]
    log = [line for line in lines if not line.startswith('{"')][-60:]
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "results": results, "log": log}


def measure(part: str, device_name: str) -> None:
    """Print a line of JSON for each size, so that a later failure loses none."""
    from benchmarks import scoring, stepping, training
    from benchmarks.timing import Clock, machine
    from gpusim.runtime import resolve_device

    clock, skipped = Clock(resolve_device(device_name), rounds=5), dict[str, str]()

    def report(**fields: Any) -> None:
        print(json.dumps(fields | ({"skipped": skipped} if skipped else {})), flush=True)

    if part == "step":
        report(machine=machine(clock.device), **(traffic := stepping.traffic(clock)))
        for size in SIZES:
            rates = stepping.steps(clock, size, skipped, only=("gpusim, table", "JAX, table"))
            moved = rates["gpusim, table"]["median"] * traffic["bytes_per_cluster_step"]
            report(clusters=size, cluster_steps_per_s=rates, share_of_bandwidth=moved / traffic["copy_bytes_per_s"])
    elif part == "scan":
        for size, rates in scoring.hpa_scans(clock, SIZES):
            report(clusters=size, cluster_steps_per_s=rates)
    else:  # each size is compiled anew, and an iteration of the largest would take a CPU seconds
        for size, batch in ((4096, 8192), (2**20, 32_768)) if clock.device.type == "cuda" else ((4096, 512),):
            rates = training.transitions(clock, size, batch, skipped, eager_too=False)
            report(clusters=size, batch_size=batch, transitions_per_s=rates)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--out", type=Path, default=Path("gpu-check.json"))
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure(options.measure, options.device)
        return 0

    deadline, parts = time.monotonic() + BUDGET_S, dict[str, Any]()
    report = {"version": 1, "device": options.device, "python": platform.python_version(), "parts": parts}
    with tempfile.TemporaryDirectory() as scratch:
        planned = commands(options.device, Path(scratch))
        for index, (name, (limit_s, arguments)) in enumerate(planned.items()):
            left_s = deadline - time.monotonic() - 30 * (len(planned) - index - 1)  # every later part gets a turn
            parts[name] = run_part(arguments, min(limit_s, left_s))
            print(f"{name}: {parts[name]['status']} in {parts[name]['seconds']:.0f} s", flush=True)
            options.out.write_text(json.dumps(report, indent=2) + "\n")
    print(f"Wrote {options.out}")
    return int(any(part["status"] != "passed" for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
