"""A plain Python loop over clusters, with the outputs of `ClusterEnv.step` bar the features."""

import math
import random
from typing import Any

import numpy as np

from benchmarks.peers import BUDGET, FIELDS, MAX_STEPS, RATE

State = tuple[int, int, int, float, int, float]  # time, GPUs, queue, budget, incoming jobs, total reward
START: State = (0, 1, 0, BUDGET, 0, 0.0)


class PythonLoop:
    def __init__(self, clusters: int, device: object) -> None:
        self.states, self.random = [START] * clusters, random.Random(0).random

    def hold(self, actions: np.ndarray) -> None:
        self.actions = actions.astype(int).tolist()

    def poisson(self) -> int:
        """Draw a count by inversion, from one uniform draw."""
        count, chance, left = 0, math.exp(-RATE), self.random()
        while left > chance > 0:
            left, count = left - chance, count + 1
            chance *= RATE / count
        return count

    def step(self) -> None:
        actions, results = self.actions, []
        for index, (time, gpus, queue, budget, _, total) in enumerate(self.states):
            gpus, incoming = max(0, gpus + actions[index]), self.poisson()
            served = min(gpus, queue + incoming)
            queue += incoming - served
            reward = 5.0 * served - 2.5 * gpus - queue
            final = (time + 1, gpus, queue, budget - 2.5 * gpus, incoming, total + reward)
            done = final[0] >= MAX_STEPS or final[3] <= 0
            self.states[index] = START if done else final
            results.append((self.states[index], reward, done, final, served))
        self.results = results

    def last(self) -> dict[str, Any]:
        _, reward, done, final, served = zip(*self.results, strict=True)
        fields = dict(zip((*FIELDS, "total_reward"), zip(*final, strict=True), strict=True))
        return fields | {"reward": reward, "done": done, "jobs_processed": served}
