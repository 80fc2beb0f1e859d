"""The user's policy on their traffic, in many fleets that differ from the settings in ways that it cannot see.

Each fleet runs twice. A *free* run shows what the policy would do. In a *guided* run the replicas are held between the
history's last sample and its next, so that a queue follows from the real fleet's size, and not from luck.
"""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scenario import Span
from gpusim.evaluation.scored_step import see
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.runtime import derive_seed
from gpusim.runtime.scan import Scan
from gpusim.sim.params import Params
from gpusim.sim.state import State, initial_state, measure, with_averages
from gpusim.sim.step import step, whole_gpus
from gpusim.workloads.demand import Arrivals

PIECE_STEPS, FEWEST_DRAWS = 256, 4


class Fleets(NamedTuple):
    """Each [candidates]. The names are those of `Params`."""

    slowdown: np.ndarray
    capacity: np.ndarray
    cold_start: np.ndarray  # steps


class Course(NamedTuple):
    """Each [steps, candidates, 2]: the free run and the guided one, each a mean over the draws."""

    requested: Any  # by the policy, before any guidance
    ready: Any
    queue: Any  # the square root of the waiting jobs, so that the longest queue does not outweigh all others
    wait: Any  # log(1 + seconds)


class Simulation:
    """No cold start can be longer than the problem's own."""

    def __init__(
        self, problem: Problem, policy: RulePolicy, steps: range, rows: np.ndarray, replicas: np.ndarray
    ) -> None:
        """Of `steps` of the timeline, of which these `rows` had these `replicas`."""
        gpus = round(replicas[0])
        spec, runtime, self.policy = problem.spec, problem.runtime, policy
        spec = dataclasses.replace(spec, params=spec.params._replace(supply=spec.params.supply.opening_with(gpus)))
        draws = 2 * (max(FEWEST_DRAWS, problem.settings.eval.draws) if spec.demand.is_random else 1)
        origins, seed = (
            torch.full((draws,), steps.start, device=runtime.device),
            derive_seed(problem.settings.eval_seed, "check"),
        )
        self.span = Span(spec, runtime, (), seed, draws, len(steps), origins, range(steps.stop))
        each_step = np.arange(len(steps))
        around = np.searchsorted(rows, each_step, "right") - 1, np.searchsorted(rows, each_step)
        samples = torch.as_tensor(
            np.stack([replicas[each.clip(0, len(rows) - 1)] for each in around]), device=runtime.device
        )
        is_guided = torch.arange(draws, device=runtime.device) >= draws // 2
        self._limits = (  # int32 [steps, draws]
            torch.where(is_guided, samples.amin(0).floor()[:, None], 0).int(),
            torch.where(is_guided, samples.amax(0).ceil()[:, None], spec.params.supply.max_gpus).int(),
        )
        self._scan = Scan(runtime, partial(_step, policy.rule, spec.params, spec.scoring.drop_wait), is_pure=True)

    @torch.inference_mode()
    def run(self, fleets: Fleets, rows: np.ndarray) -> Course:
        """Only these `rows` of the steps are kept, in rising order."""
        span, (rule, settings) = self.span, (self.policy.rule, self.policy.starting_at(self.span.origins).settings)
        device, batch = span.runtime.device, (len(fleets.slowdown), span.draws)
        values = {
            name: torch.as_tensor(each, device=device).double()[:, None] for name, each in fleets._asdict().items()
        }
        params = self.policy.limited(span.params.with_values(values))
        state = with_averages(initial_state(params, batch, device, span.start), None)
        carry, pieces = (state, rule.init(settings, see(rule, params, state))), []
        self._scan.expect(span.steps, eager_s=2e-3)
        for first in range(0, span.steps, PIECE_STEPS):
            piece = slice(first, first + PIECE_STEPS)
            inputs = span.arrivals.at(piece), *(each[piece] for each in self._limits)
            carry, course = self._scan(carry, (settings, params.per_cluster()), inputs, batch)
            kept = rows[(first <= rows) & (rows < first + PIECE_STEPS)] - first
            requested, ready, queue, wait = (each[torch.as_tensor(kept, device=device)].float() for each in course)
            series = torch.stack([requested, ready, queue.sqrt(), (wait * params.step_s).log1p()])
            pieces.append(series.unflatten(-1, (2, -1)).mean(-1).cpu().numpy())
        return Course(*np.concatenate(pieces, 1))


def _step(
    rule: Rule,
    params: Params,
    drop_wait: float,
    carry: tuple[State, Any],
    constants: tuple[Any, dict[str, Tensor]],
    inputs: tuple[Arrivals, Tensor, Tensor],
) -> tuple[tuple[State, Any], Course]:
    (state, memory), params = carry, params.with_values(constants[1])
    actions, memory = rule.act(constants[0], memory, see(rule, params, state))
    (arrivals, least, most), supply = inputs, params.supply
    before = supply.measure(state.supply).requested
    wanted = (before + whole_gpus(actions, params)).clamp(supply.min_gpus, supply.max_gpus)
    state, (_, served, _) = step(params, state, wanted.clamp(least, most) - before, arrivals)
    queue = served.waiting if served.dropped is None else (served.waiting - served.dropped * drop_wait).clamp_min(0)
    after = measure(params, state)
    if "ttft_s" in after:  # an LLM's penalty is also on the requests that run
        queue = after["waiting_slots"]
    return (state, memory), Course(wanted, after["ready_gpus"], queue, queue / served.jobs.double().clamp_min(1))
