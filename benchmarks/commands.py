"""Whole commands, the step and the updates, beside an earlier release of gpusim in the same run."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[1]
PARTS = ("tune", "year", "busy", "calls")
REFERENCE = ["env=inference", "workload.time_unit=s", "workload.value_column=1", "workload.values=rate"]
REFERENCE += ["workload.zeros_are_gaps=true", "workload.duration_s=2", "workload.test_days=4"]
YEAR = ["compare", "env=inference", "policies=[hpa]", "workload.days=365"]
ROUNDS, ROUND_S = 15, 0.1


class Checkout:
    """Commands run in it with a compiler's cache of their own, which starts empty."""

    def __init__(self, source: Path, scratch: Path) -> None:
        self.scratch = Path(tempfile.mkdtemp(dir=scratch))
        self.env = os.environ | {"PYTHONPATH": str(source), "TORCHINDUCTOR_CACHE_DIR": str(self.scratch / "cache")}

    def run(self, *arguments: str) -> tuple[float, float]:
        """-> seconds, and the best return of any policy."""
        out, started = Path(tempfile.mkdtemp(dir=self.scratch)), time.perf_counter()
        command = [sys.executable, "-m", "gpusim", *arguments, f"out={out}"]
        subprocess.run(command, env=self.env, cwd=self.scratch, check=True, capture_output=True)
        seconds, policies = time.perf_counter() - started, json.loads((out / "summary.json").read_text())["policies"]
        return seconds, max(figures["return_mean"] for figures in policies.values())

    def worker(self) -> subprocess.Popen[str]:
        command, pipe = [sys.executable, __file__, "--worker"], subprocess.PIPE
        return subprocess.Popen(command, env=self.env, cwd=self.scratch, stdin=pipe, stdout=pipe, text=True)


def row(title: str, before: tuple[float, float], now: tuple[float, float]) -> None:
    times = f"{before[0]:.1f} s | {now[0]:.1f} s | {before[0] / now[0]:.2f}x"
    print(f"| {title} | {times} | {before[1]:,.1f}, {now[1]:,.1f} |", flush=True)


@contextmanager
def one_core_taken() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            yield
        finally:
            other.kill()


def compare_calls(release: Checkout, today: Checkout) -> None:
    """The two take turns, so that a slow spell of the machine falls on both."""
    cases = [f"step {env} compile={mode}" for env in ("hard", "inference", "batch") for mode in ("false", "true")]
    cases += [f"update {agent} compile=false" for agent in ("dqn", "td3", "sac")] + ["update dqn compile=true"]
    print("\n| Microseconds a call | Release | Now | Speed-up |\n|---|---|---|---|")
    with release.worker() as old, today.worker() as new:
        for case in cases:
            samples: list[list[float]] = [[], []]
            for _ in range(ROUNDS):
                for worker, own in zip((old, new), samples, strict=True):
                    assert worker.stdin and worker.stdout
                    print(case, file=worker.stdin, flush=True)
                    own.append(float(worker.stdout.readline()))
            before, now = (statistics.median(each) * 1e6 for each in samples)
            print(f"| {case} | {before:,.0f} | {now:,.0f} | {before / now:.2f}x |", flush=True)


def serve_calls() -> None:
    """In a checkout: time each case that is asked for. A step has 4,096 clusters."""
    from functools import cache, partial

    import torch

    import gpusim
    from gpusim.config import compose
    from gpusim.evaluation.problem import Problem
    from gpusim.training.loop import Training

    @cache
    def prepared(kind: str, name: str, mode: str) -> Callable[[], object]:
        call: Callable[[], object]
        if kind == "step":
            call = partial(gpusim.make_env(name, 4096, "cpu", overrides=[mode]).step, torch.zeros(4096))
        else:
            learner = vars(Training(Problem.of(compose([f"agent={name}", "device=cpu", mode]))))["learner"]
            learner.advance(0.0)
            call = partial(learner.agent.learn_from, learner.buffer, 0.95, 2, 1)
        for _ in range(5):
            call()
        return call

    for line in sys.stdin:
        call, count = prepared(*line.split()), 0
        time.sleep(0.02)  # lets the other process's threads stop spinning
        started = time.perf_counter()
        while time.perf_counter() - started < ROUND_S:
            call()
            count += 1
        print((time.perf_counter() - started) / count, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--release", default="ae467c8", help="a git revision")
    parser.add_argument("--trace", type=Path, help="ServeGen's chunk-5-trace.csv, which the part `tune` needs")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        return serve_calls()
    if "tune" in options.parts and options.trace is None:
        parser.error("give --trace, or leave `tune` out of --parts")

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        subprocess.run(["git", "archive", options.release, "-o", scratch / "release.tar"], cwd=ROOT, check=True)
        with tarfile.open(scratch / "release.tar") as archive:
            archive.extractall(scratch / "release", filter="data")

        def checkouts() -> tuple[Checkout, Checkout]:
            return Checkout(scratch / "release", scratch), Checkout(ROOT, scratch)

        print("| Command | Release | Now | Speed-up | Best returns |\n|---|---|---|---|---|")
        if "tune" in options.parts:
            (release, today), tune = checkouts(), ["tune", *REFERENCE, f"workload.path={options.trace.resolve()}"]
            before = release.run(*tune)  # it compiles nothing, so its cache makes no difference
            row("tune, empty cache", before, today.run(*tune))
            row("tune, warm cache", before, today.run(*tune))
        if "year" in options.parts:
            release, today = checkouts()
            for cache in ("empty", "warm"):
                row(f"compare on a year, {cache} cache", release.run(*YEAR), today.run(*YEAR))
        if "busy" in options.parts:
            today = Checkout(ROOT, scratch)
            quiet_s = today.run("train")[0]
            with one_core_taken():
                busy_s = today.run("train")[0]
            print(
                f"\nNow, train takes {quiet_s:.1f} s, and with one core taken {busy_s:.1f} s: {busy_s / quiet_s:.2f}x"
            )
        if "calls" in options.parts:
            compare_calls(*checkouts())


if __name__ == "__main__":
    main()
