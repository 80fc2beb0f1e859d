"""Test the HPA that `tune` recommends on held-out days of ServeGen's services, in the event simulation."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any

import gpusim

FLEET = ["workload.time_unit=s", "workload.value_column=1", "workload.values=rate", "workload.zeros_are_gaps=true"]
FLEET += ["workload.duration_s=2", "workload.test_days=4", "env.max_gpus=1024", "slo.p95_wait_s=5", "policies=[hpa]"]
EVERY_REQUEST = ["eval.replay_requests=10_000_000_000", "eval.draws=1"]


def judge(trace: Path, overrides: list[str]) -> list[dict[str, Any]]:
    """Return the metrics of the recommendation, of the same on 15 slots of 16, and of the choice with no margin."""
    with tempfile.TemporaryDirectory() as folder:
        for name, margin in (("margin", []), ("bare", ["tune.margin=0"])):
            gpusim.tune(overrides=[f"workload.path={trace}", *FLEET, *overrides, *margin], out=Path(folder, name))

        def simulated(name: str, *changes: str) -> dict[str, Any]:
            keys = [f"run={folder}/{name}", f"policies=[{folder}/{name}/hpa.yaml]", *EVERY_REQUEST, *changes]
            (metrics,) = gpusim.compare("inference", keys).summary["policies"].values()
            return dict(metrics["replay"])

        return [simulated("margin"), simulated("margin", "env.slots_per_gpu=15"), simulated("bare")]


def cell(metrics: dict[str, Any]) -> str:
    verdict = "meets" if metrics["meets_objective"] else "**misses**"
    return f"{verdict}: {metrics['wait_p95_s']:.1f} s, {metrics['hours_missed']:.0f} h"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds the traces, in any of its subfolders")
    parser.add_argument("overrides", nargs="*", help="more keys, such as slo.every_s=3600")
    options, rows = parser.parse_args(), []
    print("| Service | Recommended | With 15 slots | No margin | Cost of the margin |\n|---|---|---|---|---|")
    for trace in sorted(options.folder.rglob("*-trace.csv")):
        rows.append(row := judge(trace, options.overrides))
        name = str(trace.relative_to(options.folder)).removesuffix("-trace.csv")
        print(f"| `{name}` | {' | '.join(map(cell, row))} | {row[0]['cost'] / row[2]['cost'] - 1:+.1%} |", flush=True)
    counts = (f"{sum(each['meets_objective'] for each in column)} of {len(rows)}" for column in zip(*rows, strict=True))
    extra = statistics.median(row[0]["cost"] / row[2]["cost"] - 1 for row in rows)
    print(f"| Meet; median | {' | '.join(counts)} | {extra:+.1%} |")


if __name__ == "__main__":
    main()
