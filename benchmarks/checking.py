"""Measure how well `gpusim check` recovers hidden settings from event simulations of two days of a real load."""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

import gpusim
from tests.fleet_cases import simulated_history

HPA = """apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  maxReplicas: 200
  metrics: [{type: Pods, pods: {metric: {name: requests_in_flight}, target: {type: AverageValue, averageValue: 11}}}]
"""
BINS, BIN_S = 288, 600
GIVEN = ("workload.duration_s=2", "env.slots_per_gpu=16", "env.gpus_per_replica=1")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="one of ServeGen's traces")
    parser.add_argument("--cases", type=int, default=6)
    options, rng = parser.parse_args(), np.random.default_rng(0)
    rates = pl.read_csv(options.trace, has_header=False, n_rows=BINS).to_series(1).to_numpy()
    times = np.sort((np.arange(BINS).repeat(counts := rng.poisson(rates * BIN_S)) + rng.random(counts.sum())) * BIN_S)
    hidden = [(round(rng.uniform(1, 5), 2), 15 * int(rng.integers(2, 30))) for _ in range(options.cases)]
    print("| Traffic | History | Worst error in the duration | Errors in the cold start, in steps |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("hpa.yaml").write_text(HPA)
        pl.DataFrame({"time_s": np.arange(BINS) * BIN_S, "rps": rates}).write_parquet("rates")
        pl.DataFrame({"time_s": times}).write_parquet("requests")
        for traffic in ("rates", "requests"):
            for columns in (("replicas", "queue"), ("replicas",)):
                common, durations, cold_starts = [f"workload.path={traffic}", "current=hpa.yaml"], [], []
                for duration_s, cold_start_s in hidden:
                    truth = [f"workload.duration_s={duration_s}", f"env.cold_start_s={cold_start_s}"]
                    history = simulated_history("fleet.csv", [*common, *truth], columns=columns)
                    result = gpusim.check(overrides=[*common, *GIVEN, history])
                    found = result.summary["check"]["fitted"]
                    durations.append(abs(found.get("workload.duration_s", 2) / duration_s - 1))
                    off = found.get("env.cold_start_s", np.nan) - cold_start_s
                    cold_starts.append("unidentified" if np.isnan(off) else f"{off / 15:+.0f}")
                print(
                    f"| {traffic} | {', '.join(columns)} | {max(durations):.1%} | {', '.join(cold_starts)} |",
                    flush=True,
                )


if __name__ == "__main__":
    main()
