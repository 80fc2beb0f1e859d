"""Check and time gpusim on this machine's GPU in under ten minutes, and write one JSON file to send in.

Each part runs in a process of its own, with a time limit, so that one failure does not stop the others. The
benchmarks run alone, and then the rest side by side.
"""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]
BUDGET_S = 570.0
BENCHMARK_S = {"step benchmark": 160.0, "scoring benchmark": 100.0, "training benchmark": 120.0}
SIZES = (4096, 65_536, 2**20, 2**22)
COMPARED_SIZE = 2**20  # The step is timed through torch.compile too, which takes half a minute for each size.
# These files have CUDA tests that need only pytest and hypothesis. A rehearsal on the CPU takes the first few.
TESTS = ["runtime/test_kernels.py", "runtime/test_scan.py", "agents/test_captured.py", "sim/test_classic.py"]
TESTS += ["autoscalers/test_controllers.py", "autoscalers/test_worked_cases.py", "test_buffer.py", "test_doctor.py"]
TESTS += ["test_no_host_sync.py", "workloads/test_poisson_table.py", "evaluation/test_evaluator.py", "test_optimum.py"]
TESTS += ["agents/test_learners.py", "agents/test_bptt.py", "agents/test_baseline.py", "agents/test_history_cnn.py"]
TESTS += ["sim/test_regimes.py", "test_prioritized.py", "test_rsl_rl.py", "autoscalers/test_manifest_cases.py"]
REHEARSED_TESTS = 5
Parts = dict[str, list[str]]  # Each part has a name and its arguments to Python.


def timed_parts(device: str) -> Parts:
    measure = ["-m", "benchmarks.gpu_check", f"--device={device}", "--measure"]
    return {f"{name} benchmark": [*measure, name] for name in ("step", "scoring", "training")}


def untimed_parts(device: str, out: Path) -> Parts:
    gpusim, here, kind = ["-m", "gpusim"], f"device={device}", device.partition(":")[0]
    train = ["env=hard", "train.total_steps=100_000", "train.log_lines=1", "eval.episodes=2048"]
    tune = ["workload.days=3", "policies=[hpa]", "tune.candidates=512", "slo.p95_wait_s=5", "compile=true"]
    tune += ["eval.replay=false"]  # The event simulation would run on the CPU.
    parts = {
        "train": [*gpusim, "train", here, *train, f"out={out / 'train'}"],
        "tune": [*gpusim, "tune", here, *tune, f"out={out / 'tune'}"],
    }
    for name in TESTS if kind == "cuda" else TESTS[:REHEARSED_TESTS]:
        parts[f"tests/{name}"] = [
            "-m",
            "pytest",
            f"tests/{name}",
            "-k",
            kind,
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
        ]
    return parts


def run_part(arguments: list[str], limit_s: float) -> dict[str, Any]:
    started, pipe = time.monotonic(), subprocess.PIPE
    command = [sys.executable, "-u", *arguments]
    env = os.environ | ({} if "--measure" in arguments else {"OMP_NUM_THREADS": "1"})
    env["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # Otherwise JAX takes three quarters of the GPU's memory.
    with subprocess.Popen(
        command, cwd=ROOT, env=env, stdout=pipe, stderr=subprocess.STDOUT, start_new_session=True
    ) as child:
        try:
            output, status = child.communicate(timeout=limit_s)[0], "passed" if child.returncode == 0 else "failed"
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)  # This also kills any compiler that the part started.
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
            names = ("gpusim, table", "gpusim, torch", "JAX, table", *[stepping.INDUCTOR] * (size == COMPARED_SIZE))
            rates = stepping.steps(clock, size, skipped, only=names)
            moved = rates["gpusim, table"]["median"] * traffic["bytes_per_cluster_step"]
            report(clusters=size, cluster_steps_per_s=rates, share_of_bandwidth=moved / traffic["copy_bytes_per_s"])
    elif part == "scoring":
        for size, rates in scoring.hpa_rollouts(clock, SIZES):
            report(clusters=size, cluster_steps_per_s=rates)
    else:  # Each size is compiled anew, and an iteration of the largest would take seconds on a CPU.
        sizes = ((512, 512), (4096, 4096), (2**20, 32_768)) if clock.device.type == "cuda" else ((4096, 512),)
        for size, batch in sizes:
            modes = {"gpusim": "auto", "gpusim, eager": "false"} | (
                {"gpusim, compile=true": "true"} if size == 4096 else {}
            )
            rates = training.transitions(clock, size, batch, skipped, modes)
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

    deadline, parts, lock = time.monotonic() + BUDGET_S, dict[str, Any](), threading.Lock()
    report = {"version": 1, "device": options.device, "python": platform.python_version(), "parts": parts}

    def run(name: str, arguments: list[str], limit_s: float) -> None:
        part = run_part(arguments, max(1.0, min(limit_s, deadline - time.monotonic())))
        with lock:
            parts[name] = part
            print(f"{name}: {part['status']} in {part['seconds']:.0f} s", flush=True)
            options.out.write_text(json.dumps(report, indent=2) + "\n")

    for name, arguments in timed_parts(options.device).items():
        run(name, arguments, BENCHMARK_S[name])
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(os.cpu_count()) as pool:
        untimed = untimed_parts(options.device, Path(scratch))
        list(pool.map(lambda name: run(name, untimed[name], BUDGET_S), untimed))
    print(f"Wrote {options.out}")
    return int(any(part["status"] != "passed" for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
