"""This module draws Poisson arrivals at a rate that follows a Markov chain."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from gpusim.runtime.scan import scan
from gpusim.workloads.demand import Arrivals, Cursor, EpisodeStart
from gpusim.workloads.poisson import SeededPoisson


@dataclass(frozen=True, eq=False)
class Chain:
    """A chain of regimes starts each episode in its first regime, and makes a transition after each step."""

    rates: np.ndarray  # [regimes] mean arrivals a step
    transitions: np.ndarray  # [regimes, regimes] transition probabilities; each row sums to 1

    def mean_rate(self, steps: int) -> float:
        """Return the mean arrivals a step over an episode of this length."""
        chances, means = np.eye(len(self.rates))[0], []
        for _ in range(min(steps, 10_000)):
            means.append(chances @ self.rates)
            chances = chances @ self.transitions
        return float(np.mean(means))


class RegimeDemand:
    """This demand follows a chain of regimes. A hidden regime stays in the cursor, which no service sees."""

    is_random = is_plain_poisson = True

    def __init__(self, chain: Chain, is_visible: bool, device: torch.device) -> None:
        self.chain, self.is_visible = chain, is_visible
        self.rates = torch.as_tensor(chain.rates, device=device)
        cumulative = chain.transitions.cumsum(1)
        self._thresholds = torch.as_tensor(cumulative / cumulative[:, -1:], device=device).flatten()

    def init(self, clusters: int, origins: Tensor | None, generator: torch.Generator) -> tuple[Cursor, EpisodeStart]:
        return Cursor(chain_state=self.rates.new_zeros(clusters, dtype=torch.int32)), EpisodeStart()

    def draw(
        self, cursor: Cursor, rate: Tensor, steps: int, part: range, generator: torch.Generator
    ) -> tuple[Cursor, Arrivals]:
        def one_step(regime: Tensor, _: None, uniform: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            following = self.following(regime, uniform)
            return following, (regime, following)

        assert cursor.chain_state is not None
        uniforms = self.rates.new_empty(steps, len(cursor.chain_state)).uniform_(generator=generator)
        last, (regimes, following) = scan(one_step, cursor.chain_state, None, uniforms)
        jobs = SeededPoisson(self.rates[regimes], generator).sample().int()
        return Cursor(chain_state=last), self.arrivals(jobs, following)

    def following(self, regime: Tensor, uniform: Tensor) -> Tensor:
        """Return the next regime, given a uniform number in [0, 1) for each cluster."""
        count, following = len(self.chain.rates), torch.zeros_like(regime)
        for column in range(count - 1):
            following = following + (uniform >= self._thresholds[regime * count + column]).int()
        return following

    def arrivals(self, jobs: Tensor, following: Tensor) -> Arrivals:
        return Arrivals(jobs, next_regime=following if self.is_visible else None)
