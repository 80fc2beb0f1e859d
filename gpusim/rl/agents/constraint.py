"""An SLO as a Lagrangian: the bill, plus a price on each late request that dual ascent sets."""

import math
from dataclasses import replace
from typing import Any

import torch
from scipy.stats import qmc
from torch import Tensor, nn

from gpusim.evaluation.conditions import Conditions
from gpusim.evaluation.problem import Problem
from gpusim.policy.codec import Codec
from gpusim.rl.slo_check import SloCheck
from gpusim.runtime import derive_seed
from gpusim.sim.lateness import Lateness, StepRecord
from gpusim.sim.params import Params, cost_unit
from gpusim.sim.scoring import UNSERVED_PRICE_FACTOR
from gpusim.sim.spec import EnvSpec
from gpusim.sim.step import Outcome
from gpusim.tuning.uncertainty import conditions_at, uncertain_inputs
from gpusim.workloads.demand import DrawnDemand

CHECKS = 40  # A run updates the multiplier this many times.
FIRST_MULTIPLIER, MULTIPLIERS = 0.1, (1e-3, 1e3)
GAIN = 0.5  # The best policy's late share falls about as 1 over the multiplier, so a gain of 1 would settle at once.
OVERDUE_WEIGHT = 0.25  # A late request counts this much more for each factor of e by which it waits too long.
SHORTEST_LIMIT = 0.02  # A limit of fewer steps counts as this long in that factor.


class Constraint:
    """The multiplier is the price of the late requests that the SLO allows, as a share of a fully busy fleet's bill."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.check, spec = problem, SloCheck(problem), problem.spec
        self._targets = [(target, Lateness(spec, target.latency, target.limit_s)) for target in problem.slo]
        self.has_tokens = any(counter.has_tokens for _, counter in self._targets)
        self._request_price = cost_unit(spec.nominal) * spec.nominal.job_work / spec.model.service.slots
        self.multiplier, self.lateness, self._checks = FIRST_MULTIPLIER, 1.0, 0

    def worlds(self, fleets: int) -> tuple[EnvSpec, Conditions]:
        """Return a world for each training fleet, and a spec with room for their delays. The load is left alone."""
        problem, spec = self.problem, self.check.grounds.fit.spec
        if not problem.margin:
            return spec, Conditions()
        inputs, seed = uncertain_inputs(problem), derive_seed(problem.settings.seed, "worlds/training")
        drawn = conditions_at(inputs, qmc.LatinHypercube(len(inputs), seed=seed).random(fleets).T)._replace(load=1.0)
        conditions = Conditions(*(torch.as_tensor(each, dtype=torch.float64, device=spec.device) for each in drawn))
        if isinstance(spec.demand, DrawnDemand):
            spec = replace(spec, demand=replace(spec.demand, burstiness=conditions.burstiness))
        return spec, conditions

    def widened(self, codec: Codec) -> tuple[Codec, float]:
        """Return a codec that reaches twice as far as a constant action must, and that action."""
        if codec.sizes is not None:
            return codec, 0.0
        headroom = self.check.needed_headroom(codec)
        codec = replace(codec, reach=max(codec.reach, 2 * headroom))
        return codec, headroom / codec.reach

    def bill(self, params: Params, outcome: Outcome) -> Tensor:
        """Return a step's bill, less the charge that its work would bring if it were left undone."""
        slots, work = self.problem.spec.model.service.slots, outcome.served.work
        assert work is not None
        return outcome.bill.cost - work * (UNSERVED_PRICE_FACTOR / slots * params.gpu_price)

    def penalty(self, params: Params, records: StepRecord) -> Tensor:
        """Return the price [fleets] of the late requests in `records` [steps, fleets]."""
        queue, total = records.queue, torch.zeros_like(records.queue.jobs[0])
        wait = queue.backlog / queue.capacity.clamp_min(1e-3)
        for target, counter in self._targets:
            late = counter.count_window(params, records)
            if target.latency != "tpot":  # Once all requests are late, their count has no slope.
                overdue = ((wait - counter.limit).relu() / max(counter.limit, SHORTEST_LIMIT)).log1p()
                late = late + OVERDUE_WEIGHT * (queue.jobs * overdue).sum(0)
            total = total + late / (1 - target.quantile)
        return total * (self.multiplier * self._request_price)

    def update(self, network: nn.Module, codec: Codec, progress: float, rate_share: float) -> None:
        """Take a step of dual ascent in logarithms, if one is due. It slows down as the policy's learning does."""
        if (due := int(progress * CHECKS)) == self._checks:
            return
        self._checks, self.lateness = due, self.check.lateness(network, codec)
        factor = min(max(self.lateness, 1 / math.e), math.e) ** (GAIN * rate_share**0.5)
        self.multiplier = min(max(self.multiplier * factor, MULTIPLIERS[0]), MULTIPLIERS[1])

    def state_dict(self) -> dict[str, Any]:
        return {"multiplier": self.multiplier, "lateness": self.lateness, "checks": self._checks}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.multiplier, self.lateness, self._checks = saved["multiplier"], saved["lateness"], saved["checks"]
