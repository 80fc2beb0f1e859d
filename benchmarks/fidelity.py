"""gpusim's error against the event simulation of the tests, under the same fleet sizes."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tests.fleet_cases import both_simulations, both_simulations_of_short_waits

STEPS_S = {"inference": (15, 5, 1), "batch": (300, 60)}


def main() -> None:
    cases: dict[str, Callable[[Path], Any]] = {
        f"`{kind}`, a fleet that lags its load | {step_s} s": partial(both_simulations, kind, step_s)
        for kind, steps_s in STEPS_S.items()
        for step_s in steps_s
    }
    cases["`inference`, a stable queue at 92% load | 15 s"] = both_simulations_of_short_waits
    print("| Case | Step | GPU-hours | Mean wait: gpusim, events | p95 wait: gpusim, events |\n|---|---|---|---|---|")
    for title, simulate_both in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            figures, gpu_hours, waits = simulate_both(Path(folder))
        mean = f"{figures['wait_mean_s']:,.2f} s, {waits.mean():,.2f} s"
        p95 = f"{figures['wait_p95_s']:,.2f} s, {np.quantile(waits, 0.95):,.2f} s"
        print(f"| {title} | {figures['gpu_hours'] / gpu_hours - 1:+.2%} | {mean} | {p95} |")


if __name__ == "__main__":
    main()
