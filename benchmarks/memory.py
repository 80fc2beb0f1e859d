"""Measure the peak memory of scoring many clusters, over 14 days and over ten times that."""

import argparse
import os
import subprocess
import sys
import time

CLUSTERS = 256


def run_python(*arguments: str) -> tuple[str, float, float]:
    """Return the output, the seconds and the peak resident GB of a fresh process."""
    started = time.perf_counter()
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        assert child.stdout is not None
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(arguments)} failed")
    return output, time.perf_counter() - started, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def run_gpusim(*arguments: str) -> tuple[str, float, float]:
    return run_python("-m", "gpusim", *arguments)


def score_fixed_sizes(days: int) -> None:
    """Tally every total and the wait percentiles, for fleet sizes from hopelessly small to ample."""
    import torch

    from gpusim.autoscalers.simple import Static
    from gpusim.commands.config import compose
    from gpusim.evaluation.problem import Problem
    from gpusim.evaluation.rollout import rollout
    from gpusim.policy.rule import RulePolicy

    overrides = ["env=inference", f"workload.days={days}", "split=all", "eval.draws=1", "device=cpu", "compile=true"]
    scenario = Problem.of(compose(overrides)).scored
    rollout(
        scenario, RulePolicy(Static(), torch.arange(1, CLUSTERS + 1, dtype=torch.int32)[:, None]), candidates=CLUSTERS
    )
    print(scenario.steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, help="score once, in this process")
    if (days := parser.parse_args().days) is not None:
        score_fixed_sizes(days)
        return
    print(
        f"| Days | Steps x {CLUSTERS} clusters | Peak GB | One float64 a cluster-step would add, GB |\n"
        "|---|---|---|---|"
    )
    for days in (14, 140):
        steps, _, gigabytes = run_python("-m", "benchmarks.memory", "--days", str(days))
        print(f"| {days} | {int(steps):,} | {gigabytes:.2f} | {int(steps) * CLUSTERS * 8 / 1e9:.2f} |", flush=True)


if __name__ == "__main__":
    main()
