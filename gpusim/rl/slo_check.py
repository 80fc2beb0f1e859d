"""Hold an actor to the tests that `tune` holds a rule to, looking only at the fit part."""

import bisect
import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from torch import Tensor, nn

from gpusim.common.errors import log
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.metrics import Rollout, pooled_lateness
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.scores import score_all
from gpusim.policy.codec import Codec
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.policy.trivial import ConstantPolicy
from gpusim.sim.service import Observation
from gpusim.tuning.choice import first_passing
from gpusim.tuning.worlds import grounds_of

HEADROOMS = (0.0, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0)  # These are tried, in the anchor's own unit.
RUNG = 0.01  # The rungs of a ladder of shifts are at most this far apart, in the anchor's own unit.
LOWEST_SHIFT, HIGHEST_SHIFT = -1.0, 3.0


@dataclass(frozen=True)
class _Shifted(Rule):
    """A rule whose setting is added to a network's output, before the tanh."""

    network: nn.Module
    codec: Codec
    reads_features = True

    def act(self, settings: Tensor, memory: None, obs: Observation) -> tuple[Tensor, None]:
        return self.codec.decode(obs, (self.network(obs["policy"]) + settings[..., None]).tanh()), None


class SloCheck:
    """A policy must meet the SLO on the fit part, in `tune.confidence` of the worlds, and in the event simulation."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.grounds = problem, grounds_of(problem)

    def lateness(self, network: nn.Module, codec: Codec, shift: float = 0.0) -> float:
        """Return the late requests over those allowed, in the harder of the fluid model's tests. The SLO holds to 1."""
        return float(self._lateness(self._shifted(network, codec, shift), 1)[0])

    def needed_headroom(self, codec: Codec) -> float:
        """Return the least constant offset from the anchor that passes, or that does about as well as any."""
        offsets = torch.tensor(HEADROOMS, device=self.problem.runtime.device)[:, None]
        policy = ConstantPolicy(replace(codec, reach=HEADROOMS[-1]), offsets / HEADROOMS[-1])
        lateness = self._lateness(policy, len(offsets))
        return HEADROOMS[np.argmax(lateness <= max(1, 1.1 * lateness.min()))]

    def least_shift(self, network: nn.Module, codec: Codec) -> float:
        """Return the lowest shift of the network's output that passes every test. Warn if there is none."""
        shifts = np.arange(LOWEST_SHIFT, HIGHEST_SHIFT, RUNG / codec.reach).tolist()
        place = bisect.bisect_left(shifts, True, key=lambda shift: self.lateness(network, codec, shift) <= 1)
        if place == len(shifts):
            where = "in enough of the worlds" if self.problem.margin else "on the fit days"
            log.warning(f"agent=bptt found no policy that meets the SLO {where}; relax the SLO, or raise env.max_gpus")
        safer = shifts[place:] or [0.0]
        if safer[0] < 0 and self._bill(network, codec, safer[0]) > self._bill(network, codec, 0.0):
            safer = [0.0, *(shift for shift in safer if shift > 0)]  # Dropping all that the SLO allows saves nothing.
        return self._first_confirmed(network, codec, safer) if self.problem.simulates_events else safer[0]

    def _shifted(self, network: nn.Module, codec: Codec, shift: float) -> RulePolicy:
        return RulePolicy(_Shifted(network, codec), torch.full((1,), shift, device=self.problem.runtime.device))

    def _bill(self, network: nn.Module, codec: Codec, shift: float) -> float:
        totals = rollout(self.grounds.fit, self._shifted(network, codec, shift), COUNTS, 1).totals
        return float((totals["cost"] + totals["unserved_cost"]).sum())

    def _first_confirmed(self, network: nn.Module, codec: Codec, shifts: Sequence[float]) -> float:
        problem, on_cpu = self.problem, copy.deepcopy(network).cpu()  # The event simulation runs a rule on the CPU.
        assert isinstance(problem, SpanProblem)

        @cache
        def meets(place: int) -> bool:
            span, shift = problem.fit_in_one_run, shifts[place]
            (fluid,) = score_all(span, [(self._shifted(network, codec, shift), 1)])
            score = simulate_events(span, self._shifted(on_cpu, codec, shift), problem.settings.eval, fluid)
            return score is not None and score.metrics["meets_objective"]

        if (place := first_passing(list(range(len(shifts))), meets)) is None:
            log.warning("the agent misses the SLO on the fit days in the event simulation; relax the SLO")
        return shifts[place or 0]

    def _lateness(self, policy: RulePolicy, candidates: int) -> np.ndarray:
        def runs(scenario: Scenario) -> list[Rollout]:
            return [rollout(scenario, policy, COUNTS, candidates)]

        fit, _, worlds = self.grounds
        lateness = pooled_lateness(fit, *runs(fit)).cpu().numpy()
        if worlds is None:
            return lateness
        in_worlds, confidence = worlds.outcomes_of(runs, candidates).lateness, self.problem.settings.tune.confidence
        return np.maximum(lateness, np.quantile(in_worlds, confidence - 1e-9, axis=1, method="inverted_cdf"))
