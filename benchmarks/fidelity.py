"""Measure gpusim's error against the event simulations of the tests."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np

from tests.fleet_cases import both_simulations, stable_queue

STEPS_S = {"inference": (15, 5, 1), "batch": (300, 60)}
SLOTS, LOADS, SIGMAS = (4, 8, 16, 32, 64), (0.7, 0.8, 0.9, 0.95), (0, 0.7, None)
MEANS_S, DAYS, MOST_REQUESTS = (0.5, 2, 6.57, 20), 8, 1_500_000


def lagging_fleets(folder: Path) -> None:
    print("| Env | Step | From | GPU-hours | Mean wait: gpusim, SimPy | p95 wait: gpusim, SimPy |")
    print("|---" * 6 + "|")
    for kind, steps_s in STEPS_S.items():
        for step_s, by_events in (*((each, False) for each in steps_s), (steps_s[0], True)):
            metrics, gpu_hours, waits = both_simulations(kind, step_s, folder, by_events=by_events)
            mean = f"{metrics['wait_mean_s']:,.1f} s, {waits.mean():,.1f} s"
            p95 = f"{metrics['wait_p95_s']:,.1f} s, {np.quantile(waits, 0.95):,.1f} s"
            error = metrics["gpu_hours"] / gpu_hours - 1
            print(f"| `{kind}` | {step_s} s | {'events' if by_events else 'fluid'} | {error:+.2%} | {mean} | {p95} |")


def stable_queues(folder: Path) -> None:
    """List the cases outside 15% and 0.2 s. The seed is not the one that the model's constants were fitted with."""
    for mean_s in MEANS_S:
        cases, errors = list(itertools.product(SLOTS, LOADS, SIGMAS)), []
        for slots, load, sigma in cases:
            requests = min(MOST_REQUESTS, int(DAYS * 86_400 * slots * load / mean_s))
            *modelled, real = stable_queue(folder, slots, load, mean_s, sigma, requests, seed=1)
            errors.append([(each - real) / max(real, 0.2 / 0.15) for each in modelled])
            if np.abs(errors[-1]).max() > 0.15:
                print(f"  {slots=} {load=} {sigma=}: log and draw {np.round(modelled, 2)}, events {real:.2f}")
        within, worst = (np.abs(errors) <= 0.15).sum(0), np.abs(errors).max(0)
        cells = (f"{count} of {len(cases)} | {error:.0%}" for count, error in zip(within, worst, strict=True))
        print(f"| {mean_s:g} s | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {"lagging": lagging_fleets, "stable": stable_queues}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().part](Path(folder))


if __name__ == "__main__":
    main()
