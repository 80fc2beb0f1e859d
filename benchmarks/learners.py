"""Measure each agent's share of the optimum on each preset, with its defaults. Finished runs are not repeated."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import gpusim

BASELINES = ("base_stock", "constant", "queue", "static", "random")


def share_of_optimum(options: argparse.Namespace, agent: str, preset: str, seed: int) -> float:
    out = options.out / f"{agent}-{preset}-{seed}"
    if not (out / "summary.json").exists():
        shutil.rmtree(out, ignore_errors=True)
        settings = [
            f"agent={agent}",
            f"env={preset}",
            f"seed={seed}",
            f"train.max_seconds={options.seconds}",
            f"out={out}",
        ]
        threads = str(max(1, (os.cpu_count() or 1) // options.jobs))
        command = [sys.executable, "-m", "gpusim", "train", *settings, "policies=[]"]
        subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": threads}, check=True, capture_output=True)
    share = share_of(json.loads((out / "summary.json").read_text()), agent)
    print(f"{agent} {preset} seed {seed}: {share:.2%}", file=sys.stderr)
    return share


def baseline_shares(preset: str) -> dict[str, float]:
    summary = gpusim.compare(preset, [f"policies=[{','.join(BASELINES)}]"]).summary
    return {f"`{name}`": share_of(summary, name) for name in summary["policies"]}


def share_of(summary: dict[str, Any], policy: str) -> float:
    """Return the share of the optimum, with any hidden regime made visible."""
    return float(summary["policies"][policy]["return_mean"] / (summary["optimum"] or summary["visible_optimum"]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="*", default=["dqn", "td3", "sac", "ppo"])
    parser.add_argument("--presets", nargs="*", default=["easy", "medium", "hard"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; they divide the cores between them")
    parser.add_argument("--out", type=Path, default=Path("runs/learners"))
    options = parser.parse_args()

    runs = [
        (agent, preset, seed)
        for seed, agent, preset in itertools.product(range(options.seeds), options.agents, options.presets)
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        shares = dict(zip(runs, pool.map(lambda run: share_of_optimum(options, *run), runs), strict=True))
    print("| Agent | " + " | ".join(f"`{preset}`" for preset in options.presets) + " |")
    print("|---" * (1 + len(options.presets)) + "|")
    for agent in options.agents:
        by_preset = [[shares[agent, preset, seed] for seed in range(options.seeds)] for preset in options.presets]
        cells = [f"{statistics.median(each):.1%} ({min(each):.1%} to {max(each):.1%})" for each in by_preset]
        print(f"| `{agent}` | {' | '.join(cells)} |")
    baselines = [baseline_shares(preset) for preset in options.presets]
    for name in baselines[0]:
        print(f"| {name} | {' | '.join(f'{shares[name]:.1%}' for shares in baselines)} |")


if __name__ == "__main__":
    main()
