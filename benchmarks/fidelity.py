"""Measure gpusim's error against the event simulations of the tests."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np

from tests.fleet_cases import both_models, both_simulations, plain_p95, routed_queue, stable_queue
from tests.helpers import policy_named, problem

STEPS_S = {"inference": (15, 5, 1), "batch": (300, 60)}
SLOTS, LOADS, SIGMAS = (4, 8, 16, 32, 64), (0.7, 0.8, 0.9, 0.95), (0, 0.7, None)
MEANS_S, DAYS, MOST_REQUESTS = (0.5, 2, 6.57, 20), 8, 1_500_000
ROUTINGS, CASES_EACH, REQUESTS, MOST_STEPS = (
    ("shared", "random", "round_robin", "two_choices", "least_busy"),
    20,
    2e6,
    3e5,
)
BASE = ("env=inference", "workload=bursts", "workload.days=1.5", "env.slots_per_gpu=8", "split=all", "eval.draws=1")
SHORT = "env.job_arrival_rate=8 workload.duration_s=8"
LONG = "env.job_arrival_rate=2 workload.duration_s=120"
AUTOSCALED = {
    "HPA": ("hpa", SHORT),
    "HPA, `shared`": ("hpa", f"{SHORT} eval.routing=shared"),
    "HPA, `round_robin`": ("hpa", f"{SHORT} eval.routing=round_robin"),
    "HPA, `two_choices`": ("hpa", f"{SHORT} eval.routing=two_choices"),
    "HPA, `least_busy`": ("hpa", f"{SHORT} eval.routing=least_busy"),
    "HPA, a CV of 3": ("hpa", f"{SHORT} workload.arrival_cv=3"),
    "HPA, the daily load": ("hpa", f"{SHORT} workload=daily"),
    "HPA, a failure an hour": ("hpa", f"{SHORT} env.replica_mtbf_s=3600"),
    "HPA, a timeout of 60 s and a retry": ("hpa", f"{SHORT} env.timeout_s=60 env.retries=1"),
    "HPA, requests of 120 s": ("hpa", LONG),
    "KPA": ("kpa", SHORT),
    "KPA, requests of 120 s": ("kpa", LONG),
    "Ray Serve, `two_choices`": ("ray_serve", f"{SHORT} eval.routing=two_choices"),
    "`predictive`": ("predictive", SHORT),
}
COMPARED = {"cost": ",.0f", "wait_p95_s": ",.1f", "wait_mean_s": ",.2f", "dropped": ",.0f", "scaling_actions": ",.0f"}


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


def routed_queues(_: Path) -> None:
    """Draw fixed fleets at random. A second plain simulation, with another seed, shows the noise of the first."""
    rng = np.random.default_rng(2)
    for routing in ROUTINGS:
        rows = []
        for seed in range(CASES_EACH):
            replicas, slots = round(2 * 20 ** rng.random()), int(rng.choice(SLOTS))
            load, cv, mean_s = round(rng.uniform(0.6, 0.9), 2), round(rng.uniform(1, 4), 1), float(rng.choice(MEANS_S))
            family = str(rng.choice(["fixed", "exponential", "lognormal"]))
            requests = int(min(REQUESTS, MOST_STEPS * 15 * replicas * slots * load / mean_s))
            case = routing, replicas, slots, load, cv, mean_s, family, requests
            fluid, events, plain = routed_queue(*case, seed)
            again = plain_p95(*case, seed + CASES_EACH)
            close = [abs(each - plain) <= 0.1 * plain for each in (again, events)]
            rows.append([plain > 0, *close, abs(fluid - plain) <= max(0.25 * plain, 0.3)])
            if not all(rows[-1][1:]):
                print(f"  {case}: {fluid=:.3g} {events=:.3g} {plain=:.3g} {again=:.3g}")
        print(f"| `{routing}` | {len(rows)} | {' | '.join(map(str, np.sum(rows, 0)))} |", flush=True)


def autoscaled_fleets(_: Path) -> None:
    for title, (rule, keys) in AUTOSCALED.items():
        built = problem(*BASE, *keys.split(), "compile=true")
        policy = policy_named(built, rule)
        runs = both_models(built, policy)
        cells = (" / ".join(format(run[key], form) for run in runs) for key, form in COMPARED.items())
        print(f"| {title} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parts = {
        "lagging": lagging_fleets,
        "stable": stable_queues,
        "routed": routed_queues,
        "autoscaled": autoscaled_fleets,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with tempfile.TemporaryDirectory() as folder:
        parts[parser.parse_args().part](Path(folder))


if __name__ == "__main__":
    main()
