"""Measure the seconds to 95% of the optimum on `medium`, beside Stable-Baselines3 and rsl_rl. All run eagerly."""

import argparse
import math
import time
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch

from benchmarks.peer_agents import SETTINGS, run_peer
from benchmarks.timing import machine
from gpusim.commands.config import compose
from gpusim.evaluation.optimum.exact import solve
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.policy import Policy
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.training import Training

OURS = ("dqn", "td3", "sac", "ppo")
CHOSEN = {"sb3 dqn": 0, "sb3 ppo": 1, "rsl_rl sac": 2}  # These of SETTINGS are the fastest under --tune.
GOAL = 0.95
FIRST_CHECK_S, CHECK_GROWTH = 0.02, 1.2
Curve = list[tuple[float, float]]  # Each point is the seconds and the share of the optimum.


class Referee:
    """A referee scores the policy at growing intervals, with the clock stopped. The clock starts at the first step."""

    def __init__(self, problem: Problem, goal: float, limit_s: float) -> None:
        self.scenario, self.goal, self.limit_s = problem.validation.first(1024), goal, limit_s
        self.optimum = self._mean_return(solve(problem.spec, problem.runtime.device))
        self.curve: Curve = []
        self._started: float | None = None

    def __call__(self, policy: Policy) -> bool:
        now = time.perf_counter()
        self._started = self._started or now
        seconds = now - self._started
        if not self.curve or seconds >= max(FIRST_CHECK_S, self.curve[-1][0] * CHECK_GROWTH):
            self.curve.append((seconds, self._mean_return(policy) / self.optimum))
            self._started += time.perf_counter() - now
        return self.curve[-1][0] < self.limit_s and math.isinf(seconds_to(self.goal, self.curve))

    def _mean_return(self, policy: Policy) -> float:
        return float(rollout(self.scenario, policy, RETURNS).totals["return"].mean())


def seconds_to(share: float, curve: Curve) -> float:
    """Return the time of the first of three checks in a row at `share` or more, so that luck does not count."""
    held = (
        curve[index][0] for index in range(len(curve) - 2) if all(each >= share for _, each in curve[index : index + 3])
    )
    return next(held, math.inf)


def race(name: str, seed: int, goal: float, limit_s: float, choice: int | None = None) -> Curve:
    agent = name if name in OURS else "sac" if "sac" in name else "dqn"
    problem = Problem.of(compose(["env=medium", f"agent={agent}", f"seed={seed}", "device=cpu", "compile=false"]))
    referee = Referee(problem, goal, limit_s)
    if name in OURS:
        training = Training(problem)
        while referee(training.learner.policy):
            training.advance()
    else:
        task = AgentEnv.of(problem.make_env(), problem.settings.agent)
        run_peer(name, task, SETTINGS[name][CHOSEN[name] if choice is None else choice], referee)
    return referee.curve


def summary(times: list[float]) -> str:
    median, least, most = (
        f"{each:.2f}" if math.isfinite(each) else "not reached" for each in (np.median(times), min(times), max(times))
    )
    return f"{median} ({least} to {most})"


def plot(curves: dict[str, list[Curve]], limit_s: float, path: Path) -> None:
    _, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    seconds = np.geomspace(FIRST_CHECK_S, limit_s, 40)
    for name, runs in curves.items():
        shares = 100 * np.array([np.interp(seconds, *np.transpose(curve)) for curve in runs])
        (line,) = axes.plot(seconds, np.median(shares, 0), "-" if name in OURS else "--", label=name)
        axes.fill_between(
            seconds, *np.quantile(shares, [0.25, 0.75], 0), color=line.get_color(), alpha=0.12, linewidth=0
        )
    axes.set(xscale="log", xlabel="seconds of training", ylabel="% of the optimum on medium", ylim=(80, 100.5))
    axes.grid(alpha=0.3)
    axes.legend(ncols=2, loc="lower right")
    plt.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", nargs="+", default=[*OURS, *SETTINGS])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--plot", type=Path)
    parser.add_argument("--tune", action="store_true", help="time each peer's settings on other seeds")
    options = parser.parse_args()
    print(machine(torch.device("cpu")))
    if options.tune:
        for name, settings in SETTINGS.items():
            for choice, values in enumerate(settings):
                times = [seconds_to(GOAL, race(name, seed, GOAL, options.seconds, choice)) for seed in (100, 101, 102)]
                print(name, values, summary(times), flush=True)
        return
    curves, goal = {}, math.inf if options.plot else GOAL  # Only a plot needs runs to go on past the goal.
    print("| Agent | Seconds to 95% |\n|---|---|")
    for name in options.agents:
        curves[name] = [race(name, seed, goal, options.seconds) for seed in range(options.seeds)]
        print(f"| {name} | {summary([seconds_to(GOAL, curve) for curve in curves[name]])} |", flush=True)
    if options.plot:
        plot(curves, options.seconds, options.plot)


if __name__ == "__main__":
    main()
