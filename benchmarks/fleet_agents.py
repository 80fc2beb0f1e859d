"""Score every agent, with its defaults, beside the tuned rules on one fleet. Finished runs are not repeated."""

import argparse
import json
import multiprocessing
import os
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.memory import run_gpusim
from gpusim.commands.config import compose
from gpusim.evaluation.problem import Problem
from gpusim.rl.training import Training
from gpusim.storage.checkpoints import load_checkpoint

AGENTS = ("bptt", "dqn", "dqn+cnn", "td3", "td3+cnn", "sac", "sac+cnn", "ppo", "pg", "mbmpo", "bc")
RULES = ("hpa", "hpa_tuned", "predictive_tuned")


def train(options: argparse.Namespace, agent: str, seed: int) -> Path:
    out = options.out / f"{agent.replace('+', '-')}-{seed}"
    if not (out / "finished").exists():
        torch.set_num_threads(max(1, (os.cpu_count() or 1) // options.jobs))
        name, _, encoder = agent.partition("+")
        extra = [f"agent.encoder={encoder}"] if encoder else []
        extra += [f"train.demonstrations={options.out / 'predictive.npz'}"] * (name == "bc")
        settings = compose([*options.overrides, f"agent={name}", f"seed={seed}", "train.log_lines=1", *extra])
        if Training(Problem.of(settings)).run(out):
            (out / "finished").touch()
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="+", help="the env and its workload")
    parser.add_argument("--agents", nargs="+", default=AGENTS, choices=AGENTS)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time; they divide the cores between them")
    parser.add_argument("--out", type=Path, default=Path("runs/fleet_agents"))
    options = parser.parse_args()

    if "bc" in options.agents and not (file := options.out / "predictive.npz").exists():
        run_gpusim("record", *options.overrides, "record.policy=predictive_tuned", f"out={file}")
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        started = {agent: pool.map(partial(train, options, agent), range(options.seeds)) for agent in options.agents}
        runs = {agent: [str(out) for out in outs] for agent, outs in started.items()}
    if not (summary_path := options.out / "compare" / "summary.json").exists():
        names = json.dumps([*RULES, *(run for each in runs.values() for run in each)])
        run_gpusim("compare", *options.overrides, f"policies={names}", f"out={summary_path.parent}")

    summary = json.loads(summary_path.read_text())
    totals = {name: -metrics["return_mean"] for name, metrics in summary["policies"].items()}
    rows = {f"`{rule}`": [rule] for rule in RULES} | {f"`{agent}`": each for agent, each in runs.items()}
    print("| Policy | Total | Against tuned HPA | Lowest and highest seed | 95% interval | Training, s |")
    print("|---|---|---|---|---|---|")
    for label, names_in_row in sorted(rows.items(), key=lambda row: statistics.median(map(totals.__getitem__, row[1]))):
        ranked = sorted(names_in_row, key=totals.__getitem__)
        middle, seeds, seconds = ranked[len(ranked) // 2], "", ""
        if middle not in RULES:
            seeds = f"{totals[ranked[0]]:,.0f} to {totals[ranked[-1]]:,.0f}"
            seconds = f"{load_checkpoint(middle)['progress']['seconds']:.0f}"
        against, interval = totals[middle] / totals["hpa_tuned"] - 1, summary["policies"][middle]["return_ci95"] or 0
        print(f"| {label} | {totals[middle]:,.0f} | {against:+.1%} | {seeds} | ±{interval:,.0f} | {seconds} |")
    print(f"| Hindsight bound | {-summary['bound']:,.0f} | {-summary['bound'] / totals['hpa_tuned'] - 1:+.1%} | | | |")


if __name__ == "__main__":
    main()
