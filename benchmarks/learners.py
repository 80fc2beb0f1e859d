"""Each agent's share of the optimum on each preset, with shipped defaults. Finished runs are kept and not repeated."""

import argparse
import itertools
import json
import os
import shutil
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from gpusim.config import compose
from gpusim.evaluation.problem import build_problem
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.optimum.exact import solve
from gpusim.policy.codec import Codec

PRESETS = ("easy", "medium", "hard")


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


def best_constant(preset: str) -> float:
    """The share of the optimum that one action earns in every state, chosen on other episodes than it is scored on."""
    problem = build_problem(compose([f"env={preset}", "device=cpu"]))
    codec, actions = Codec.of(problem.spec), torch.linspace(-1, 1, 41)

    def returns(scenario: Scenario, tried: Tensor) -> Tensor:
        policy = partial(codec.decode, actions=tried[:, None, None])
        return rollout(scenario, policy, RETURNS, len(tried)).totals["return"].mean(1)

    best = actions[returns(problem.fit, actions).argmax()]
    return float(returns(problem.scored, best[None])) / solve(problem.spec, problem.runtime.device).value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="*", default=["dqn", "td3", "sac", "ppo"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=120)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; they divide the cores between them")
    parser.add_argument("--out", type=Path, default=Path("runs/learners"))
    options = parser.parse_args()

    runs = [
        (agent, preset, seed)
        for seed, agent, preset in itertools.product(range(options.seeds), options.agents, PRESETS)
    ]
    with ThreadPoolExecutor(options.jobs) as pool:
        shares = dict(zip(runs, pool.map(lambda run: share_of_optimum(options, *run), runs), strict=True))
    print("| Agent | " + " | ".join(f"`{preset}`" for preset in PRESETS) + " |\n|---|---|---|---|")
    for agent in options.agents:
        by_preset = [[shares[agent, preset, seed] for seed in range(options.seeds)] for preset in PRESETS]
        cells = [f"{statistics.median(each):.1%} ({min(each):.1%} to {max(each):.1%})" for each in by_preset]
        print(f"| `{agent}` | {' | '.join(cells)} |")
    print(f"| The best constant action | {' | '.join(f'{best_constant(preset):.1%}' for preset in PRESETS)} |")


if __name__ == "__main__":
    main()
