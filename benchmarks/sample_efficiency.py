"""Plot the return against real transitions. Every agent gets 16 clusters and the same number of transitions."""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from gpusim.commands.config import compose
from gpusim.evaluation.optimum.exact import solve
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.policy import Policy
from gpusim.rl.training import Training

AGENTS = ("mbmpo", "pg", "dqn")
CLUSTERS, POINTS = 16, 15


def curve(env: str, agent: str, seed: int, transitions: np.ndarray) -> list[float]:
    """Return the share of the optimal policy's return on the same arrivals, after each count of transitions."""
    run = [f"env={env}", f"agent={agent}", f"seed={seed}", f"train.total_steps={transitions[-1]}"]
    problem = Problem.of(compose([*run, f"env.num_envs={CLUSTERS}", "eval.episodes=4096", "compile=false"]))

    def earned(policy: Policy) -> float:
        return float(rollout(problem.scored, policy, RETURNS).totals["return"].mean())

    training, best, shares = Training(problem), earned(solve(problem.spec, problem.runtime.device)), []
    for count in transitions:
        while training.progress.steps < count:
            training.advance()
        shares.append(earned(training.learner.policy) / best)
    return shares


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="easy")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", type=Path, default=Path("sample_efficiency.png"))
    options = parser.parse_args()
    batch = CLUSTERS * Problem.of(compose([f"env={options.env}"])).spec.longest_episode
    transitions, shown = np.arange(POINTS + 1) * batch, [0, 1, 5, POINTS]

    _, axes = plt.subplots(figsize=(8, 3.6), layout="constrained")
    print("| Real transitions | " + " | ".join(f"{count:,}" for count in transitions[shown]) + " |")
    print("|---" * (1 + len(shown)) + "|")
    for agent in AGENTS:
        shares = 100 * np.array([curve(options.env, agent, seed, transitions) for seed in range(options.seeds)])
        median = np.median(shares, 0)
        (line,) = axes.plot(transitions, median, ".-", label=agent)
        axes.fill_between(transitions, shares.min(0), shares.max(0), color=line.get_color(), alpha=0.15, linewidth=0)
        print(f"| `{agent}` | " + " | ".join(f"{share:.1f}%" for share in median[shown]) + " |", flush=True)
    axes.set(xlabel="real transitions", ylabel=f"% of the optimum on {options.env}", ylim=(80, 100.5))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    plt.savefig(options.plot, dpi=110)


if __name__ == "__main__":
    main()
