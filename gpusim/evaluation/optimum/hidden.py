"""A bound and a policy for a hidden regime, by backward induction over a grid of beliefs (Lovejoy, 1991).

After each step, the belief about that step's regime is rounded to the grid at random and without bias. That is the same
as telling the policy a little about the regime, so the best return with such hints bounds the best one without them.
On the coarsest grid the hint is the regime itself, one step late.
"""

import itertools
import math
import warnings
from dataclasses import dataclass

import torch
from scipy import stats
from torch import Tensor

from gpusim.evaluation.optimum.markov import chain_of, require_small
from gpusim.evaluation.optimum.pipelines import Pipeline, Pipelines, TableRule
from gpusim.evaluation.optimum.queue import TAIL, most_arrivals
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.sim.service import Observation
from gpusim.sim.spec import EnvSpec
from gpusim.workloads.regimes import Chain

FINEST, MOST_BELIEFS = 12, 35  # A grid is the finest that stays within both limits and the next.
MOST_CELLS = 100_000_000  # The table has this many values over all time steps, unless the grid is the coarsest.
LOOKAHEAD = 20  # The policy plans this many steps beyond the cold start.
TINY = 1e-300


@dataclass(frozen=True, eq=False)
class Grid:
    """The beliefs whose chances are multiples of `1 / resolution`."""

    resolution: int
    ranks: Tensor  # int64 [regimes - 1, resolution + 1] A belief's index adds these up over its running sums.

    @classmethod
    def of(cls, regimes: int, resolution: int, device: torch.device | None = None) -> "Grid":
        ranks = [[math.comb(total + place, place + 1) for total in range(resolution + 1)] for place in range(regimes)]
        return cls(resolution, torch.tensor(ranks, device=device)[:-1])

    def beliefs(self) -> Tensor:
        """Return the chances [beliefs, regimes], in the order of the indices."""
        rising = itertools.combinations_with_replacement(range(self.resolution + 1), len(self.ranks))
        totals = [(0, *each, self.resolution) for each in sorted(rising, key=lambda each: each[::-1])]
        return torch.tensor(totals, dtype=torch.float64).diff(dim=1) / self.resolution

    def corners(self, belief: Tensor) -> tuple[Tensor, Tensor]:
        """Return the indices and weights of the grid's beliefs whose mean is `belief`. All are [regimes, ...]."""
        totals = (belief.cumsum(0)[:-1] * self.resolution).clamp(0, self.resolution)
        whole, zero = totals.floor(), torch.zeros_like(belief[:1])
        edges = torch.cat([zero, totals - whole, zero + 1]).sort(0).values
        index = torch.zeros_like(belief, dtype=torch.int64)
        for ranks, floor, fraction in zip(self.ranks, whole.long(), totals - whole, strict=True):
            index = index + ranks[floor + (fraction > edges[:-1])]
        return index, edges.diff(dim=0)


@dataclass(frozen=True, eq=False)
class _Bayes(Rule):
    """This rule filters the regime exactly, and takes the mean of the best sizes at the corners around its belief."""

    table: TableRule  # It holds an episode's last steps, and its first row serves all earlier ones.
    steps: int
    grid: Grid
    rates: Tensor  # [regimes]
    transitions: Tensor  # [regimes, regimes]
    is_pure = False

    def init(self, settings: None, obs: Observation) -> tuple[Pipeline, Tensor]:
        """Return the pipeline, and the chances [regimes, *B] of the regime whose arrivals are observed next."""
        belief = self.rates.new_zeros(len(self.rates), *obs["time_step"].shape)
        belief[0].fill_(1)
        return self.table.init(None, obs), belief

    def act(
        self, settings: None, memory: tuple[Pipeline, Tensor], obs: Observation
    ) -> tuple[Tensor, tuple[Pipeline, Tensor]]:
        (pipeline, prior), is_first = memory, obs["time_step"] == 0
        belief = posterior(prior, self.rates, obs["incoming_jobs"])
        index, weights = self.grid.corners(belief)
        steps, _, beliefs, _ = self.table.gpus.shape
        index = index.masked_fill(is_first, beliefs - 1)
        sizes, pipeline = self.table.look_up(pipeline, obs, obs["time_step"] - (self.steps - steps), index)
        following = torch.where(is_first, prior, torch.tensordot(self.transitions.T, belief, 1))
        return (sizes * weights).sum(0).round().int() - obs["active_gpus"], (pipeline, following)


def posterior(prior: Tensor, rates: Tensor, jobs: Tensor) -> Tensor:
    """Return the chances [regimes, ...] of each regime, given that `jobs` [...] arrived in it."""
    rates = rates.clamp_min(TINY).view(-1, *[1] * (prior.dim() - 1))
    return (prior.clamp_min(TINY).log() + jobs * rates.log() - rates).softmax(0)


def bound(spec: EnvSpec, resolution: int | None = None) -> float:
    """Return an expected return that no policy can beat without seeing the regime."""
    steps = spec.longest_episode
    induction = _Induction(spec, steps, resolution)
    return float(induction.run(steps)[induction.pipelines.first, -1, 0])


def bayes(spec: EnvSpec, device: torch.device) -> RulePolicy:
    steps = min(spec.longest_episode, spec.cold_start + LOOKAHEAD)
    induction = _Induction(spec, spec.longest_episode, None)
    gpus = torch.zeros(steps, *induction.shape, dtype=torch.int16)
    induction.run(steps, gpus)
    chain = chain_of(spec)
    rates, transitions = (torch.as_tensor(each, device=device).double() for each in (chain.rates, chain.transitions))
    table, grid = TableRule.of(gpus, induction.pipelines, device), Grid.of(len(rates), induction.resolution, device)
    return RulePolicy(_Bayes(table, spec.longest_episode, grid, rates, transitions), None)


class _Induction:
    """The states are a pipeline, a belief and a queue. The last belief is that of an episode's start."""

    def __init__(self, spec: EnvSpec, steps: int, resolution: int | None) -> None:
        chain, self.params = chain_of(spec), spec.nominal
        regimes, longest_queue = len(chain.rates), most_arrivals(chain.rates.max()) * 5 // 4 + 2
        require_small(spec, regimes, longest_queue)
        self.pipelines = Pipelines(spec)
        most = min(MOST_BELIEFS, MOST_CELLS // (steps * self.pipelines.count * (longest_queue + 1)))
        fitting = (each for each in range(1, FINEST + 1) if math.comb(each + regimes - 1, each) <= most)
        self.resolution = resolution or max(fitting, default=1)
        grid, transitions = Grid.of(regimes, self.resolution), torch.as_tensor(chain.transitions).double()
        priors = torch.cat([grid.beliefs() @ transitions, torch.eye(regimes)[:1]])
        self.shape = self.pipelines.count, len(priors), longest_queue + 1
        self._mean_jobs = priors @ torch.as_tensor(chain.rates).double()
        self._moves = _moves(chain, grid, priors, self.pipelines.shortfalls(longest_queue), longest_queue)

    def run(self, steps: int, gpus: Tensor | None = None) -> Tensor:
        """Return the values with this many steps left. With `gpus`, write each step's best sizes there.

        A job beyond the longest queue earns its revenue and leaves after one step's penalty. No real job does better,
        so the values stay a bound. A policy must not count on that, so for `gpus` they go on as a straight line.
        """
        (pipelines, beliefs, queues), revenue, penalty = self.shape, self.params.job_revenue, self.params.wait_penalty
        queue, values = torch.arange(queues, dtype=torch.float64), torch.zeros(self.shape, dtype=torch.float64)
        afterwards = values.new_full((beliefs, queues + 1, pipelines), -penalty)  # The last column is the slope.
        for time in reversed(range(steps)):
            afterwards[:, :-1] = values.sub_((revenue + penalty) * queue).permute(1, 2, 0)
            if gpus is not None:
                afterwards[:, -1] = afterwards[:, -2] - afterwards[:, -3]
            worth = (self._moves @ afterwards.view(-1, pipelines)).T.contiguous().view(pipelines, beliefs, -1)
            values = self.pipelines.best(worth, None if gpus is None else gpus[time])
            values += revenue * (queue + self._mean_jobs[:, None])
        return values


def _moves(chain: Chain, grid: Grid, priors: Tensor, shortfalls: Tensor, longest_queue: int) -> Tensor:
    """Return the sparse chances of moving from each (belief, shortfall) to each (belief, queue).

    After each belief's queues comes one more column, with the mean number of jobs beyond the longest queue.
    """
    jobs, rates = torch.arange(most_arrivals(chain.rates.max()) + 1), torch.as_tensor(chain.rates).double()
    of_jobs = priors @ torch.as_tensor(stats.poisson.pmf(jobs, chain.rates[:, None]))  # [beliefs, jobs]
    following, weights = grid.corners(posterior(priors.T[..., None], rates, jobs))  # [corners, beliefs, jobs]
    corner, belief, count = (weights * of_jobs > TAIL).nonzero().T
    chances = (weights * of_jobs)[corner, belief, count, None]
    queue = (shortfalls + count[:, None]).clamp_min(0)  # [moves, shortfalls]
    rows = belief[:, None] * len(shortfalls) + torch.arange(len(shortfalls))
    first_column, is_beyond = following[corner, belief, count, None] * (longest_queue + 2), queue > longest_queue
    inside = torch.stack([rows, first_column + queue.clamp_max(longest_queue)]).flatten(1)
    beyond = torch.stack([rows, (first_column + longest_queue + 1).expand_as(rows)])[:, is_beyond]
    entries = torch.cat([chances.expand_as(rows).flatten(), (chances * (queue - longest_queue))[is_beyond]])
    shape = len(priors) * len(shortfalls), len(priors) * (longest_queue + 2)
    moves = torch.sparse_coo_tensor(torch.cat([inside, beyond], 1), entries, shape, check_invariants=False)
    with warnings.catch_warnings(action="ignore", category=UserWarning):  # torch calls this layout a beta feature.
        return moves.coalesce().to_sparse_csr()
