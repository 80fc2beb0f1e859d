"""Measure the LLM fluid model's error against the event simulation, on fixed and on autoscaled fleets."""

import argparse
import itertools
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpusim.autoscalers.catalogue import build, resolve
from gpusim.evaluation.problem import Problem
from gpusim.settings.profile import profile_yaml
from gpusim.settings.rules import HpaSettings, Metric
from gpusim.sim.services.fleet import ROUTINGS
from tests.fleet_cases import both_models
from tests.helpers import problem
from tests.llm_cases import PROFILES, event_metrics, fluid_metrics

# Each mix is a profile, and the mean tokens of prompts and outputs.
MIXES = (("Llama 8B, RTX 4090", 1200, 180), ("Qwen3 32B, 2 H100", 400, 400), ("Llama 70B FP8, 2 H100", 6000, 150))
CVS, LOADS, UTILISATIONS = (1, 2, 4), (0.8, 3.5, 12.0), (1.1, 0.85, 0.7, 0.5, 0.25)  # A load is in full replicas.
MOST_REPLICAS = 24
REGIMES = {"Healthy": (0, 2), "Near saturation": (2, 20), "Overloaded": (20, math.inf)}  # by the events' p95 TTFT
COMPARED = ("ttft_p95_s", "ttft_p99_s", "tpot_mean_s", "tpot_p95_s", "kv_usage")
WHOLE = ("env=llm", "split=all", "workload.test_days=0", "eval.draws=1", "compile=true")
# Each of these makes a fleet drop requests.
LOSSES = {
    "Grace of 30 s": (),
    "Grace of 5 s": ("env.grace_s=5",),
    "A failure every 20 minutes": ("env.replica_mtbf_s=1200",),
    "Timeout of 30 s": ("env.timeout_s=30",),
    "Timeout of 30 s, 2 retries": ("env.timeout_s=30", "env.retries=2"),
}


def _profile(name: str, folder: Path) -> str:
    (path := folder / f"{list(PROFILES).index(name)}.yaml").write_text(profile_yaml(PROFILES[name], {}))
    return f"env.profile={path}"


def _load(built: Problem) -> float:
    return built.spec.nominal.arrival_rate * built.spec.nominal.job_work / built.spec.model.service.slots


def _drawn(mix: tuple[str, int, int], load: float, folder: Path, *keys: str) -> Problem:
    keys = (*WHOLE, _profile(mix[0], folder), f"workload.tokens_in={mix[1]}", f"workload.tokens_out={mix[2]}", *keys)
    return problem(*keys, f"env.job_arrival_rate={load / _load(problem(*keys, 'env.job_arrival_rate=1'))}")


def _steady(logs: list[Path], folder: Path) -> Iterator[tuple[str, Problem]]:
    for (row, mix), (column, load) in itertools.product(enumerate(MIXES), enumerate(LOADS)):
        cv = CVS[(row + column) % len(CVS)]
        keys = ("workload=poisson", "workload.days=0.04", f"workload.arrival_cv={cv}", "env.cold_start_s=0")
        yield f"CV {cv}", _drawn(mix, load, folder, *keys)
    for log, name in itertools.product(logs, ("Llama 8B", "Llama 70B FP8, 2 H100")):
        unit = ("workload.time_unit=ms",) * (log.suffix == ".jsonl")
        yield log.name, problem(*WHOLE, _profile(name, folder), f"workload.path={log}", *unit, "env.cold_start_s=0")


def _row(name: str, errors: np.ndarray) -> None:
    cells = (f"{np.median(each):.1%} / {np.quantile(each, 0.9):.0%}" for each in np.abs(errors).T if len(each))
    print(f"| {name} | {len(errors)} | {' | '.join(cells)} |")


def fixed(logs: list[Path], folder: Path) -> None:
    """Print the median and the 90th percentile of the error, by regime. The other rows leave out overloaded fleets."""
    labels, ttfts, rows = [], [], []
    for label, built in _steady(logs, folder):
        sizes = sorted({min(max(1, round(_load(built) / each)), MOST_REPLICAS) for each in UTILISATIONS})
        for routing in ROUTINGS:
            routed = built.variant(eval={"routing": routing})
            for size, fluid in zip(sizes, fluid_metrics(routed, sizes), strict=True):
                events = event_metrics(routed, size)
                labels.append((routing, label))
                ttfts.append(events["ttft_p95_s"])
                rows.append([fluid[key] / events[key] - 1 for key in COMPARED])
    errors, ttft = np.array(rows), np.array(ttfts)
    for name, (low, high) in REGIMES.items():
        _row(name, errors[(low < ttft) & (ttft <= high)])
    for name in dict.fromkeys(itertools.chain(*zip(*labels, strict=True))):
        _row(name, errors[np.array([name in each for each in labels]) & (ttft <= REGIMES["Overloaded"][0])])


def _scaled(built: Problem, utilisation: float) -> tuple[dict[str, float], dict[str, float]]:
    """Return both models' metrics under an HPA whose target is the batch at this share of the peak throughput."""
    service = built.spec.model.service
    target = service.slots * service.share_of_slots(built.spec.nominal, utilisation)
    policy = build([resolve(HpaSettings(metric=Metric(target=target)), built.spec)], built.spec)
    fluid, events = both_models(built, policy)
    return fluid, events


def autoscaled(logs: list[Path], folder: Path) -> None:
    """Print the errors as `fixed` does, by routing, on a load that triples in bursts."""
    rows: dict[str, list[list[float]]] = {routing: [] for routing in ROUTINGS}
    for mix, cv in zip(MIXES, CVS, strict=True):
        built = _drawn(mix, 6, folder, "workload=bursts", "workload.days=0.15", f"workload.arrival_cv={cv}")
        for routing, utilisation in itertools.product(ROUTINGS, (0.4, 0.7)):
            fluid, events = _scaled(built.variant(eval={"routing": routing}), utilisation)
            keys = ("gpu_hours", "ttft_p95_s", "ttft_p99_s", "tpot_p95_s")
            rows[routing].append([fluid[key] / events[key] - 1 for key in keys])
    for name, errors in rows.items():
        _row(name, np.array(errors))


def losses(logs: list[Path], folder: Path) -> None:
    """Print the share of requests that each model drops, for each mix, under an HPA and random routing."""
    for name, keys in LOSSES.items():
        cells = []
        for mix in MIXES:
            both = _scaled(_drawn(mix, 6, folder, "workload=bursts", "workload.days=0.15", *keys), 0.7)
            cells.append(" / ".join(f"{each['dropped'] / each['arrivals']:.3%}" for each in both))
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parts = {"fixed": fixed, "autoscaled": autoscaled, "losses": losses}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("logs", type=Path, nargs="*", help="request logs for `fixed`; a .jsonl has times in ms")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.logs, Path(folder))


if __name__ == "__main__":
    main()
