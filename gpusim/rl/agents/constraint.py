"""An SLO as a Lagrangian: the bill, plus a price on each late request that dual ascent sets."""

import math
from dataclasses import dataclass, replace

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

CHECKS, FEWEST_UPDATES = 40, 6  # A run checks the policy at most this often, with this many updates between checks.
FIRST_MULTIPLIER, MULTIPLIERS = 0.1, (1e-3, 1e3)
# The best policy's late share falls about as 1 over the multiplier, so an integral gain of 1 would settle at once.
INTEGRAL_GAIN, PROPORTIONAL_GAIN = 0.5, 0.3
OVERDUE_WEIGHT = 0.25  # A late request counts this much more for each factor of e by which it waits too long.
SHORTEST_LIMIT = 0.02  # A limit of fewer steps counts as this long in that factor.


@dataclass
class Dual:
    """A PI controller of the multiplier, in logarithms. The proportional part damps the policy's lag behind it."""

    # This is the price of the late requests that the SLO allows, as a share of the bill of a fleet that is never idle.
    multiplier: float = FIRST_MULTIPLIER
    integral: float = FIRST_MULTIPLIER
    lateness: float = 1.0  # The last check found this many late requests for each that is allowed.
    check: int = 0  # The last check had this number.
    updates: int = 0  # The policy has had this many updates since.

    def follow(self, lateness: float, speed: float) -> None:
        """Take a check's result. `speed`, up to 1, slows the integral down as the policy's learning slows."""
        error, (low, high) = min(max(lateness, 1 / math.e), math.e), MULTIPLIERS
        self.integral = min(max(self.integral * error ** (INTEGRAL_GAIN * speed), low), high)
        self.multiplier, self.lateness = self.integral * error**PROPORTIONAL_GAIN, lateness


class Constraint:
    """What `bptt` needs to train under an SLO: its fleets' worlds, its range of actions, and its cost."""

    def __init__(self, problem: Problem) -> None:
        self.problem, self.check, spec = problem, SloCheck(problem), problem.spec
        self._targets = [(target, Lateness(spec, target.latency, target.limit_s)) for target in problem.slo]
        self.has_tokens = any(counter.has_tokens for _, counter in self._targets)
        # A window grows by the whole steps of the longest limit, so that it shows which requests are late.
        self.limit_steps = min(spec.longest_episode, max(int(counter.limit) for _, counter in self._targets))
        self._request_price = cost_unit(spec.nominal) * spec.nominal.job_work / spec.model.service.slots
        self.dual = Dual()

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
        """Return the price [steps, fleets] of the late requests in `records`."""
        queue, total = records.queue, torch.zeros_like(records.queue.jobs)
        wait, dropped = (
            queue.backlog / queue.capacity.clamp_min(1e-3),
            0 if records.dropped is None else records.dropped,
        )
        for target, counter in self._targets:
            late = counter.count_waited(params, records)
            # Once all requests are late, their count has no slope, so the backlog supplies one.
            overdue = ((wait - counter.limit).relu() / max(counter.limit, SHORTEST_LIMIT)).log1p()
            total = total + (late + dropped + OVERDUE_WEIGHT * late.detach() * overdue) / (1 - target.quantile)
        return total * (self.dual.multiplier * self._request_price)

    def update(self, network: nn.Module, codec: Codec, progress: float, rate_share: float) -> None:
        """Check the policy and move the multiplier, if that is due. Call this before each update of the policy."""
        dual, check = self.dual, int(progress * CHECKS)
        dual.updates += 1
        if check != dual.check and dual.updates > FEWEST_UPDATES:
            dual.follow(self.check.lateness(network, codec), rate_share**0.5)
            dual.check, dual.updates = check, 1
