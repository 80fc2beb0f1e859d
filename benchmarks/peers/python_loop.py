"""The `hard` preset as a plain Python loop over clusters, with the outputs of `ClusterEnv.step` bar the features."""

import math
import random

MAX_STEPS, BUDGET, RATE = 200, 500.0, 12.0
State = tuple[int, int, int, float, int, float]  # time, GPUs, queue, budget, incoming jobs, total reward
START: State = (0, 1, 0, BUDGET, 0, 0.0)


class PythonLoop:
    def __init__(self, clusters: int, seed: int = 0) -> None:
        self.states, self.random = [START] * clusters, random.Random(seed).random

    def poisson(self) -> int:
        """By inversion: one uniform draw."""
        count, chance, left = 0, math.exp(-RATE), self.random()
        while left > chance > 0:
            left, count = left - chance, count + 1
            chance *= RATE / count
        return count

    def step(self, actions: list[int]) -> list[tuple[State, float, bool, State, int]]:
        results = []
        for index, (time, gpus, queue, budget, _, total) in enumerate(self.states):
            gpus, incoming = max(0, gpus + actions[index]), self.poisson()
            served = min(gpus, queue + incoming)
            queue += incoming - served
            reward = 5.0 * served - 2.5 * gpus - queue
            final = (time + 1, gpus, queue, budget - 2.5 * gpus, incoming, total + reward)
            done = final[0] >= MAX_STEPS or final[3] <= 0
            self.states[index] = START if done else final
            results.append((self.states[index], reward, done, final, served))
        return results
