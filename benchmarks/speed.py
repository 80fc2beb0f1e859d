"""Cluster-steps, buffer operations and training steps a second, eager and compiled."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from torch.distributions import Poisson

from benchmarks.python_loop import RATE, PythonLoop
from benchmarks.timing import machine, rates
from gpusim import ReplayBuffer, make_env
from gpusim.agents.off_policy import transition
from gpusim.config import compose
from gpusim.evaluation.problem import Problem
from gpusim.runtime import resolve_device
from gpusim.training.loop import Training

MODES = {"eager": "compile=false", "compiled": "compile=true"}
LOOP_CLUSTERS = 4096  # the loop's rate does not depend on the count, so it stops growing here


def steps(device: torch.device, sizes: list[int]) -> None:
    print("\nMillions of cluster-steps a second on `hard`\n")
    print(
        "| Clusters | Python loop | Eager | Compiled | Bare `Poisson.sample` | Compiled / bare |\n"
        "|---|---|---|---|---|---|"
    )
    for size in sizes:
        actions, looped = torch.zeros(size, device=device), min(size, LOOP_CLUSTERS)
        calls = {
            name: partial(make_env("hard", size, device, overrides=[mode]).step, actions)
            for name, mode in MODES.items()
        }
        bare = Poisson(torch.full((size,), RATE, device=device), validate_args=False)
        rate = rates(
            {**calls, "bare": bare.sample, "loop": partial(PythonLoop(looped).step, [0] * looped)}, device, 0.4
        )
        cells = [f"{rate[name] * (looped if name == 'loop' else size) / 1e6:.3g}" for name in ("loop", *MODES, "bare")]
        print(f"| {size:,} | {' | '.join(cells)} | {rate['compiled'] / rate['bare']:.0%} |", flush=True)


def buffer(device: torch.device) -> None:
    envs, features, flags = (
        1024,
        torch.randn(1024, 7, device=device),
        torch.zeros(1024, dtype=torch.bool, device=device),
    )
    ring = ReplayBuffer(envs, 1024, {"policy": features}, (1,), device)
    step = transition(features, features[:, :1], features[:, 0], features, flags, flags)
    for _ in range(ring.capacity):
        ring.add_transition(step)
    calls: dict[str, Callable[[], object]] = {
        "`add_transition`, 1,024 envs": partial(ring.add_transition, step),
        "`sample`, batch 4,096": partial(ring.sample, 4096),
        "`sample_td`, batch 4,096, 3 steps": partial(ring.sample_td, 4096, 0.99, 3),
    }
    print("\n| Buffer of a million transitions | Millions of transitions a second |\n|---|---|")
    for name, rate in rates(calls, device).items():
        print(f"| {name} | {rate * (envs if 'add' in name else 4096) / 1e6:.3g} |", flush=True)


def training(device: torch.device) -> None:
    print("\n| Training on `medium`: steps (updates) a second | Eager | Compiled |\n|---|---|---|")
    for agent in ("dqn", "td3", "sac"):
        runs = {
            name: Training(Problem.of(compose([f"agent={agent}", f"device={device}", mode])))
            for name, mode in MODES.items()
        }
        settings = runs["eager"].problem.settings
        envs, updates = settings.env.num_envs, getattr(settings.agent, "updates_per_step", 1)
        measured = rates({name: partial(run.learner.advance, 0.5) for name, run in runs.items()}, device, 0.4)
        print(
            f"| `{agent}` | {' | '.join(f'{rate * envs:,.0f} ({rate * updates:,.0f})' for rate in measured.values())} "
            "|",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--clusters", nargs="+", type=int, default=[1, 64, 4096, 65_536, 1_048_576])
    options = parser.parse_args()
    device = resolve_device(options.device)
    print(machine(device))
    steps(device, options.clusters)
    buffer(device)
    training(device)


if __name__ == "__main__":
    main()
