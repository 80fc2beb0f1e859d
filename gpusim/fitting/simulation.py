"""Run the user's policy on their traffic, in many fleets that differ from the settings in ways that it cannot see.

Each fleet runs twice. A *free* run shows what the policy would do. In a *guided* run the replicas are held between the
history's last sample and its next, so that a queue follows from the real fleet's size, and not from luck.
"""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
import torch

from gpusim.evaluation import loop
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scenario import Span
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.runtime import derive_seed
from gpusim.runtime.scan import Scan
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.state import State, initial_state
from gpusim.sim.step import step
from gpusim.workloads.demand import Arrivals

PIECE_STEPS, FEWEST_DRAWS = 256, 4


class Fleets(NamedTuple):
    """These fields of `Params` differ by candidate. Each is [candidates]."""

    slowdown: np.ndarray
    capacity: np.ndarray
    cold_start: np.ndarray  # steps
    metric_delay: np.ndarray  # steps


class Trajectory(NamedTuple):
    """The fleets over time, as means over the draws. Each field is [steps, candidates, 2], free and then guided."""

    requested: Any  # the replicas that the policy asks for, before any guidance
    ready: Any
    queue: Any  # the square root of the waiting jobs, so that the longest queue does not outweigh all others
    wait: Any  # log(1 + seconds)


class Simulation:
    """A simulation of many fleets, none of whose cold starts and metric delays is longer than the problem's own."""

    def __init__(
        self, problem: Problem, policy: RulePolicy, steps: range, rows: np.ndarray, replicas: np.ndarray
    ) -> None:
        """Prepare to run `steps` of the timeline, of which these `rows` had these `replicas`."""
        spec, runtime, self.policy = problem.spec, problem.runtime, policy
        supply = dataclasses.replace(spec.model.supply, initial_gpus=round(replicas[0]))
        spec = dataclasses.replace(spec, model=dataclasses.replace(spec.model, supply=supply))
        draws = 2 * (max(FEWEST_DRAWS, problem.settings.eval.draws) if spec.is_random else 1)
        origins = torch.full((draws,), steps.start, device=runtime.device)
        seed = derive_seed(problem.settings.eval_seed, "check")
        self.span = Span(spec, runtime, (), seed, draws, len(steps), origins, range(steps.stop))
        each_step = np.arange(len(steps))
        around = np.searchsorted(rows, each_step, "right") - 1, np.searchsorted(rows, each_step)
        samples = torch.as_tensor(
            np.stack([replicas[each.clip(0, len(rows) - 1)] for each in around]), device=runtime.device
        )
        is_guided = torch.arange(draws, device=runtime.device) >= draws // 2
        self._limits = (  # int32 [steps, draws]
            torch.where(is_guided, samples.amin(0).floor()[:, None], 0).int(),
            torch.where(is_guided, samples.amax(0).ceil()[:, None], supply.max_gpus).int(),
        )
        self._scan = Scan.shared(runtime, _step, policy.rule, spec.model, is_pure=True)

    @torch.inference_mode()
    def run(self, fleets: Fleets, rows: np.ndarray) -> Trajectory:
        """Run the fleets, and keep only these `rows` of the steps, which are in rising order."""
        span, policy = self.span, self.policy.starting_at(self.span.origins, self.span.runtime)
        device, batch = span.runtime.device, (len(fleets.slowdown), span.draws)
        values = {
            name: torch.as_tensor(each, device=device).double()[:, None] for name, each in fleets._asdict().items()
        }
        params = policy.limited(span.params._replace(**values))
        carry, pieces = loop.start(span.model, params, policy, initial_state(span.model, params, batch, span.start)), []
        self._scan.budget.expect(span.steps * 2e-3)
        for first in range(0, span.steps, PIECE_STEPS):
            piece = slice(first, first + PIECE_STEPS)
            inputs = span.arrivals.at(piece), *(each[piece] for each in self._limits)
            carry, trajectory = self._scan(carry, (policy.settings, params), inputs, batch)
            kept = rows[(first <= rows) & (rows < first + PIECE_STEPS)] - first
            requested, ready, queue, wait = (each[torch.as_tensor(kept, device=device)].float() for each in trajectory)
            series = torch.stack([requested, ready, queue.sqrt(), (wait * span.model.step_s).log1p()])
            pieces.append(series.unflatten(-1, (2, -1)).mean(-1).cpu().numpy())
        return Trajectory(*np.concatenate(pieces, 1))


def _step(
    rule: Rule, model: Model, carry: tuple[State, Any], constants: tuple[Any, Params], inputs: tuple[Arrivals, Any, Any]
) -> tuple[tuple[State, Any], Trajectory]:
    (state, memory), (settings, params), (arrivals, least, most), supply = carry, constants, inputs, model.supply
    delta, memory, _ = loop.decide(rule, model, params, settings, state, memory)
    before = supply.measure(state.supply).requested
    wanted = (before + delta).clamp(supply.min_gpus, supply.max_gpus)
    state, (_, served, _) = step(model, params, state, wanted.clamp(least, most) - before, arrivals)
    queue, ready = served.waiting if served.queued is None else served.queued, supply.measure(state.supply).ready
    return (state, memory), Trajectory(wanted, ready, queue, queue / served.jobs.double().clamp_min(1))
