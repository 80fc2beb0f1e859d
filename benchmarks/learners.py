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

import torch
from torch import Tensor

import gpusim
from gpusim.sim.service import Observation

BASELINES = ("random", "constant", "static", "queue")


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
    share: float = json.loads((out / "summary.json").read_text())["policies"][agent]["share_of_optimum"]
    print(f"{agent} {preset} seed {seed}: {share:.2%}", file=sys.stderr)
    return share


def baseline_shares(preset: str) -> dict[str, float]:
    summary = gpusim.compare(preset, [f"policies=[{','.join(BASELINES)}]"]).summary
    shares = {f"`{name}`": metrics["share_of_optimum"] for name, metrics in summary["policies"].items()}
    return shares | {"The best linear rule": best_linear_return(preset) / summary["optimum"]}


def best_linear_return(preset: str) -> float:
    """Return the best return of 1,001 rules `a x queue + b x rate + c`. The rule is chosen on other episodes."""
    grid = torch.cartesian_prod(torch.linspace(0, 1, 11), torch.linspace(0.25, 1.75, 7), torch.arange(-2.0, 11))

    def returns(rules: Tensor, seed: int, episodes: int) -> Tensor:
        a, b, c = rules.T[..., None]

        def policy(obs: Observation) -> Tensor:
            return (a * obs["queue_size"] + b * obs["expected_jobs"] + c).round() - obs["active_gpus"]

        overrides = [f"eval.episodes={episodes}", "compile=false"]
        return gpusim.make_evaluator(preset, "cpu", seed, overrides).returns(policy, len(rules)).mean(1)

    return float(returns(grid[returns(grid, 1, 512).argmax(), None], 0, 16_384))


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
