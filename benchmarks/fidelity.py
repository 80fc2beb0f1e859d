"""gpusim's error against the event simulation of the tests, under the same changing fleet size."""

import tempfile
from pathlib import Path

import numpy as np

from tests.fleet_cases import both_simulations

STEPS_S = {"inference": (15, 5, 1), "batch": (300, 60)}


def main() -> None:
    print("| Env | Step | GPU-hours | Mean wait: gpusim, events | p95 wait: gpusim, events |\n|---|---|---|---|---|")
    for kind, steps_s in STEPS_S.items():
        for step_s in steps_s:
            with tempfile.TemporaryDirectory() as folder:
                figures, gpu_hours, waits = both_simulations(kind, step_s, Path(folder))
            mean = f"{figures['wait_mean_s']:,.1f} s, {waits.mean():,.1f} s"
            p95 = f"{figures['wait_p95_s']:,.1f} s, {np.quantile(waits, 0.95):,.1f} s"
            print(f"| `{kind}` | {step_s} s | {figures['gpu_hours'] / gpu_hours - 1:+.2%} | {mean} | {p95} |")


if __name__ == "__main__":
    main()
