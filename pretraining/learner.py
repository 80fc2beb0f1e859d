"""Back-propagate the cost of the fleets through the fluid model, into the policy's network.

Sizes are not rounded here, so that the slope at a size stands for the step between the whole sizes beside it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpusim.autoscalers.pretrained.features import Memory, features, first_memory, remember
from gpusim.autoscalers.pretrained.rule import resized
from gpusim.runtime import Runtime
from gpusim.runtime.adjoint import Adjoint
from gpusim.runtime.scan import Scan
from gpusim.runtime.trees import map_tensors, tree_where
from gpusim.sim.model import Model
from gpusim.sim.state import State, initial_state, reported
from gpusim.sim.step import step
from gpusim.workloads.demand import Arrivals, EpisodeStart
from pretraining.fleets import Fleet, Library

WINDOW = 320  # An update simulates this many steps.
TAIL_LEADS = 3  # A window's last decisions would show only their cost, so they are not learned from.
RESTART_CHANCE = 1 / 200  # A fleet is replaced after a window with this chance, so that some have a young memory.
COST_WINDOWS = 36  # A fleet's usual cost is a moving average over this many windows, which make two days.
LEARNING_RATE, WARM_UP_UPDATES = 4e-3, 20
Measured = tuple[Memory, Tensor]  # These are the policy's memory, and the arrivals that it last measured.
Moving = tuple[State, Tensor]  # These are the fleet, and the size that the policy has offered for the next step.


class Running(NamedTuple):
    fleet: Fleet
    load: Tensor  # int64 its row in the library
    position: Tensor  # int64 its next step in that load
    usual_cost: Tensor  # a moving average of its cost in a step, in replicas
    memory: Measured
    moving: Moving


class Samples(NamedTuple):
    features: Tensor  # [samples, F]
    slopes: Tensor  # [samples, 2] the slope of the relative cost in the network's outputs
    costs: Tensor  # [fleets] the mean cost of a step, in replicas


class Group:
    """A group keeps `count` fleets of one model running. Each is drawn from a `pool`."""

    def __init__(self, model: Model, pool: Fleet, count: int, library: Library, network: nn.Module) -> None:
        self.model, self.pool, self.count, self.library, self.network = model, pool, count, library, network
        self.generator, runtime = library.generator, Runtime("cpu", compile=True)
        self._play, self._adjoint = Scan(runtime, self._act, is_pure=True), Adjoint(runtime, self._move)
        self.running = self._fresh()

    @torch.no_grad()
    def advance(self) -> Samples:
        """Run one window. The slopes leave out how a decision changes later features, which is nil at the optimum."""
        fleet, load, position, usual_cost, memory, moving = self.running
        arrivals = self.library.arrivals(fleet.params, load, position, WINDOW)
        (memory, _), (seen, levels, outputs) = self._play((memory, moving), fleet, arrivals, (self.count,))
        moving, costs, _, slopes = self._adjoint(moving, fleet, (arrivals, levels), outputs)
        is_paid_off = torch.arange(WINDOW)[:, None] < WINDOW - TAIL_LEADS * fleet.facts.lead
        # This gives the slope of the logarithm of a few days' cost, so that no fleet or disaster outweighs the rest.
        usual_cost = usual_cost.lerp(costs := costs.mean(0).float(), 1 / COST_WINDOWS)
        slopes = slopes * (is_paid_off / usual_cost)[:, None]

        has_ended = position + 2 * WINDOW > self.library.steps
        has_ended |= torch.rand(self.count, generator=self.generator) < RESTART_CHANCE
        goes_on = Running(fleet, load, position + WINDOW, usual_cost, memory, moving)
        self.running = tree_where(has_ended, self._fresh(), goes_on)

        # Most slopes are small, so steps are kept with a chance that follows their size, and weighted by its inverse.
        sizes = slopes.abs().sum(1)
        chances = (sizes / (3 * sizes.mean().clamp_max(0.6))).clamp_max(1)
        steps, fleets = (torch.rand(chances.shape, generator=self.generator) < chances).nonzero().unbind(1)
        return Samples(seen[steps, :, fleets], slopes[steps, :, fleets] / chances[steps, fleets, None], costs)

    def _act(
        self, carry: tuple[Measured, Moving], fleet: Fleet, arrivals: Arrivals
    ) -> tuple[tuple[Measured, Moving], tuple[Tensor, ...]]:
        (memory, jobs), moving = carry
        obs = reported(self.model, fleet.params, moving[0])
        obs["incoming_jobs"] = jobs = jobs.lerp(obs["incoming_jobs"].float(), fleet.freshness)
        memory = remember(fleet.facts, memory, obs, obs["time_step"])
        seen = features(fleet.facts, memory, obs, moving[1])
        outputs = self.network(seen.T).T
        moving, _, _ = self._move(moving, fleet, (arrivals, memory.level), outputs)
        return ((memory, jobs), moving), (seen, memory.level, outputs)

    def _move(
        self, moving: Moving, fleet: Fleet, given: tuple[Arrivals, Tensor], outputs: Tensor
    ) -> tuple[Moving, Tensor, None]:
        """Apply the last offer. The HPA's tolerance is left out, since it would hide the cost of needless starts."""
        (state, size), (arrivals, level) = moving, given
        state, outcome = step(self.model, fleet.params, state, size - state.supply.active_gpus, arrivals)
        return (state, resized(fleet.facts, size, level, outputs.T)), -outcome.reward / fleet.params.gpu_price, None

    def _fresh(self) -> Running:
        def below(high: int) -> Tensor:
            return torch.randint(high, (self.count,), generator=self.generator)

        chosen, library = below(len(self.pool.facts.slots)), self.library
        fleet, load, position = (
            map_tensors(lambda each: each[chosen], self.pool),
            below(len(library.peaks)),
            below(library.steps // 3),
        )
        params, start = fleet.params, EpisodeStart(library.profiles[load, position].double(), seed=below(2**30).int())
        per_slot = params._replace(job_work=params.job_work / params.capacity)
        state = initial_state(self.model, per_slot, (self.count,), start)
        state = state._replace(supply=map_tensors(Tensor.float, state.supply), load_averages=None)
        usual_cost = 1 + 1.3 * library.peaks[load] * (params.arrival_rate * per_slot.job_work).float()
        memory = first_memory(fleet.facts, reported(self.model, params, state)), state.incoming_jobs.float()
        return Running(fleet, load, position, usual_cost, memory, (state, state.supply.active_gpus))


def train(network: nn.Module, groups: Sequence[Group], updates: int) -> Iterator[float]:
    """Update the network, and yield the geometric mean of the fleets' costs after each update."""
    optimiser, usual_norm = torch.optim.Adam(network.parameters(), betas=(0.9, 0.99)), torch.inf
    for update in range(updates):
        share = min(1, (update + 1) / WARM_UP_UPDATES) * (1 - 0.99 * update / updates)
        optimiser.param_groups[0]["lr"] = LEARNING_RATE * share
        seen, slopes, costs = map(torch.cat, zip(*(group.advance() for group in groups), strict=True))
        optimiser.zero_grad()
        ((network(seen) * slopes).sum() / (len(costs) * WINDOW)).backward()
        # One rare shortage must not stall Adam. A tighter limit would teach the policy to ignore such shortages.
        norm = min(float(nn.utils.clip_grad_norm_(network.parameters(), 5 * usual_norm)), 5 * usual_norm)
        usual_norm = 0.9 * usual_norm + 0.1 * norm if update else norm
        optimiser.step()
        yield float(costs.log().mean().exp())
