"""Measure what reservations and Slurm's settings save on public traces, and how the supply slows the fluid model."""

import argparse
import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import polars as pl
import torch

import gpusim
from benchmarks.timing import Clock, machine
from gpusim.autoscalers.catalogue import build, resolve, settings_at
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.evaluation import final_metrics
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.tuning.search import try_one
from tests.helpers import problem

SERVEGEN = ("workload.time_unit=s", "workload.value_column=1", "workload.values=rate", "workload.zeros_are_gaps=true")
RESERVED = ("env.reserved_gpus=8", "env.reserved_hour_price=1.5")
SPOT = ("env.spot_share=0.5", "env.spot_hour_price=0.8", "env.spot_fallback=true", "env.spot_notice_s=120")
NODES = ("env.gpus_per_node=8", "env.node_start_s=120", "env.node_idle_s=600")
# Each env has a rule, a number of candidates and a number of days.
CASES = {"inference": ("hpa", 1024, 7), "llm": ("hpa", 256, 7), "batch": ("slurm", 256, 14)}


def reservations(traces: Path, folder: Path) -> None:
    keys = [f"workload.path={traces / 'servegen/chunk-5-trace.csv'}", *SERVEGEN, "workload.duration_s=2"]
    keys += ["workload.test_days=4", "policies=[hpa,hpa_tuned]"]
    on_demand, reserved = (
        gpusim.compare("inference", [*keys, *more]).summary["policies"]
        for more in ([], ["env.reserved_gpus=auto", "env.reserved_hour_price=1.5"])
    )
    for name, own in reserved.items():
        cells = (on_demand[name]["cost"], own["reserved_gpus"], own["cost"])
        shares = (own["reserved_use"], own["reserved_safe_fall"])
        print(f"| `{name}` |", *(f"{each:,.0f} |" for each in cells), *(f"{each:.0%} |" for each in shares))


def slurm(traces: Path, folder: Path) -> None:
    jobs = pl.read_csv(traces / "microsoft-itp/cluster04.csv")
    jobs.filter(pl.col("submission_time") < 14 * 86_400).write_csv(log := folder / "jobs.csv")
    keys = ("workload.time_unit=s", "env.gpus_per_node=8", "env.max_gpus=1024", "slo.p95_wait_s=1800")
    summary = gpusim.tune("batch", [f"workload.path={log}", *keys, "policies=[slurm]"]).summary
    built = problem("env=batch", f"workload.path={log}", *keys, "compile=auto")
    usual = resolve(built.settings.rules.slurm, built.spec)
    fits = {"slurm": try_one(built, usual).fit, "slurm_tuned": summary["recommended"]["fit"]}
    for name, fit in fits.items():
        parts = (final_metrics(fit), final_metrics(summary["policies"][name]))
        print(f"| `{name}` |", *(f"{each['cost']:,.0f} | {each['wait_p95_s']:,.0f} s |" for each in parts))
    print(summary["policies"]["slurm_tuned"]["settings"])


def speed(traces: Path, folder: Path) -> None:
    """Time the fluid model on a search's first round, with its counts of late requests."""
    rng, rows = random.Random(0), np.c_[np.arange(500) * 600, np.random.default_rng(0).integers(0, 64, 500)]
    np.savetxt(folder / "spot.csv", rows, "%d", ",", header="time_s,gpus", comments="")
    spot = (*SPOT, f"env.spot_trace.path={folder / 'spot.csv'}")
    features = {"none": (), "reserved": RESERVED, "nodes": NODES, "spot": spot, "all": (*RESERVED, *NODES, *spot)}
    print(machine(torch.device("cpu")), "\n| Env | None |", *(f"{name} |" for name in list(features)[1:]))
    for env, (system, count, days) in CASES.items():
        points = [[rng.random() for _ in range(DIMENSIONS)] for _ in range(count)]
        contenders: dict[str, tuple[Callable[[], object], float]] = {}
        for name, keys in features.items():
            limit = "slo.p95_ttft_s=2" if env == "llm" else "slo.p95_wait_s=5"
            built = problem(f"env={env}", f"workload.days={days}", limit, "compile=true", *keys)
            fit, spec = built.fit, built.spec
            base = resolve(getattr(built.settings.rules, system), spec)
            policy = build([settings_at(base, point, spec, 32) for point in points], spec)
            steps = count * fit.draws * (fit.warm_up + fit.steps)
            contenders[name] = partial(rollout, fit, policy, COUNTS, count), steps
        rates = Clock(torch.device("cpu"), rounds=5, warm_up_calls=1).rates(contenders)
        plain, *others = (each["median"] for each in rates.values())
        print(f"| `{env}` | {plain / 1e6:.3g} million |", *(f"{plain / each:.2f}x |" for each in others), flush=True)


def main() -> None:
    parts = {"reservations": reservations, "slurm": slurm, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("traces", type=Path, nargs="?", default=Path(), help="the folder of public traces")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[arguments.part](arguments.traces, Path(folder))


if __name__ == "__main__":
    main()
