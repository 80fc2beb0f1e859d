"""Choose the reservation and the spot share on the fit part, where the settings say `auto`."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusim.autoscalers.catalogue import build
from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.problem import Problem, problem_of
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.evaluation.scenario import Purchase
from gpusim.evaluation.scores import overshoot
from gpusim.policy import Policy
from gpusim.tuning.choice import Tuned
from gpusim.tuning.search import narrowed, try_one

SPOT_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
ROUGH_SHARE = 0.25  # of the candidates, for a search that only chooses a purchase
Search = Callable[[Problem, Advance], Tuned]


def tune_with_purchase(problem: Problem, search: Search, advance: Advance = ignore) -> Tuned:
    """Settings and purchase depend on each other, so they take turns.

    Rough searches choose the spot share, and a reservation for their winner. The whole search then runs under that
    purchase, and its own winner may change the reservation once more.
    """
    env, settings = problem.settings.env, problem.settings
    if "auto" not in (env.reserved_gpus, env.spot_share):
        return search(problem, advance)
    fewer = dataclasses.replace(settings.tune, candidates=max(4, round(settings.tune.candidates * ROUGH_SHARE)))
    rough = dataclasses.replace(settings, tune=fewer, eval=dataclasses.replace(settings.eval, replay=False))
    shares, winners = SPOT_SHARES if env.spot_share == "auto" else (env.spot_share,), []
    for share in shares:
        purchase = Purchase(float(problem.spec.params.reserved_gpus), share)
        own = problem_of(rough, problem.runtime, problem.spec, purchase)
        winners.append(_with_own_reservation(own, search(own, part_of(advance, 0.5 / len(shares)))))

    # The rough searches have no replay, which may turn their choice down. Then less spot is tried.
    best, tried = min(winners, key=lambda each: each.rank), list[Tuned]()
    for winner in winners[winners.index(best) :: -1]:
        own = problem.buying(winner.purchase)
        tried.append(_with_own_reservation(own, search(own, ignore if tried else part_of(advance, 0.5))))
        if tried[-1].holds <= best.holds:
            break
    return min(tried, key=lambda each: each.rank)


def best_purchase(problem: Problem, policy: Policy) -> Purchase:
    """The cheapest for this policy, of those under which it comes nearest to any objective.

    If the problem has a purchase, its spot share stays.
    """
    env, params = problem.settings.env, problem.spec.params
    reserved, share = problem.purchase or Purchase(params.reserved_gpus, params.spot_share)

    def column(values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=problem.runtime.device)[:, None]

    def best_of(purchases: Purchase, count: int) -> int:
        fit, weak = (dataclasses.replace(each.fit, purchase=purchases) for each in (problem, problem.with_margin))
        totals = rollout(fit, policy, COUNTS, count).totals
        bills = (totals["cost"] + totals["unserved_cost"] if problem.objective else -totals["return"]).sum(1)
        misses = torch.zeros_like(bills)
        if problem.objective and env.spot_share:  # a smaller reservation means more spot
            misses = overshoot(weak, rollout(weak, policy, COUNTS, count)).clamp_min(0).round(decimals=3)
        return int(np.lexsort([bills.cpu().numpy(), misses.cpu().numpy()])[0])

    if env.spot_share == "auto" and problem.purchase is None:
        share = SPOT_SHARES[best_of(Purchase(reserved, column(SPOT_SHARES)), len(SPOT_SHARES))]
    if env.reserved_gpus == "auto":
        node = params.supply.node
        most = -(-params.supply.max_gpus // node.replicas)
        reserved = node.gpus * narrowed(
            0, most, lambda grid: best_of(Purchase(column(grid) * node.gpus, share), len(grid))
        )
    return Purchase(reserved, share)


def _with_own_reservation(problem: Problem, tuned: Tuned) -> Tuned:
    purchase = best_purchase(problem, build([tuned.rule], problem.spec.params, problem.runtime.device))
    if purchase == problem.purchase:
        return tuned
    again = try_one(problem.buying(purchase), tuned.rule)
    kept = dataclasses.replace(again, tried=tuned.tried, frontier=tuned.frontier, rejected=tuned.rejected)
    return min(tuned, kept, key=lambda each: each.rank)
