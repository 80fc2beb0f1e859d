"""Choose the reservation and the spot share on the fit part, where the settings say `auto`."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.metrics import overshoot
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.evaluation.scenario import Purchase
from gpusim.policy import Policy
from gpusim.tuning.choice import Found, Tuned, confirm
from gpusim.tuning.search import narrowed, try_one
from gpusim.tuning.worlds import grounds_of

SPOT_SHARES = (0.0, 0.25, 0.5, 0.75, 1.0)
ROUGH_SHARE = 0.25  # A search that only chooses a purchase tries this share of the candidates.
Search = Callable[[Problem, Advance], Found]


def tune_with_purchase(problem: Problem, search: Search, advance: Advance = ignore) -> Tuned:
    """Search and confirm a rule's settings. Under `auto` they take turns with the purchase, which they depend on.

    Rough searches choose the spot share, and a reservation for their winner. The whole search then runs under that
    purchase, and its own winner may change the reservation once more.
    """
    env, candidates = problem.settings.env, problem.settings.tune.candidates
    if "auto" not in (env.reserved_gpus, env.spot_share):
        return confirm(problem, search(problem, advance))
    rough = problem.variant(tune={"candidates": max(4, round(candidates * ROUGH_SHARE))}, eval={"replay": False})
    shares, winners = SPOT_SHARES if env.spot_share == "auto" else (env.spot_share,), []
    for share in shares:
        own = rough.buying(Purchase(problem.spec.nominal.reserved_gpus, share))
        winners.append(_with_own_reservation(own, search(own, part_of(advance, 0.5 / len(shares)))))
    # The rough searches have no event simulation, which may turn their choice down. Then less spot is tried.
    best, tried = min(winners, key=lambda each: each.rank), list[Tuned]()
    for winner in winners[winners.index(best) :: -1]:
        own = problem.buying(winner.purchase)
        tried.append(_with_own_reservation(own, search(own, ignore if tried else part_of(advance, 0.5))))
        if tried[-1].status <= best.status:
            break
    return min(tried, key=lambda each: each.rank)


def purchase_for(problem: Problem, policy: Policy) -> Purchase | None:
    """Return the cheapest purchase for this policy, of those under which it comes nearest to any SLO.

    If the problem has a purchase, its spot share stays. The result is None if no key is `auto`.
    """
    env, params, supply = problem.settings.env, problem.spec.nominal, problem.spec.model.supply
    if "auto" not in (env.reserved_gpus, env.spot_share):
        return None
    reserved, share = problem.purchase or Purchase(params.reserved_gpus, params.spot_share)

    def column(values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float64, device=problem.runtime.device)[:, None]

    def best_of(purchases: Purchase, count: int) -> int:
        fit, weak = (dataclasses.replace(each, purchase=purchases) for each in grounds_of(problem)[:2])
        totals = rollout(fit, policy, COUNTS, count).totals
        bills = (totals["cost"] + totals["unserved_cost"] if problem.slo else -totals["return"]).sum(1)
        misses = torch.zeros_like(bills)
        if problem.slo and env.spot_share:  # A smaller reservation means more spot.
            misses = overshoot(weak, rollout(weak, policy, COUNTS, count)).clamp_min(0).round(decimals=3)
        return int(np.lexsort([bills.cpu().numpy(), misses.cpu().numpy()])[0])

    if env.spot_share == "auto" and problem.purchase is None:
        share = SPOT_SHARES[best_of(Purchase(reserved, column(SPOT_SHARES)), len(SPOT_SHARES))]
    if env.reserved_gpus == "auto":
        node = supply.node
        most = -(-supply.max_gpus // node.replicas)
        reserved = node.gpus * narrowed(
            0, most, lambda grid: best_of(Purchase(column(grid) * node.gpus, share), len(grid))
        )
    return Purchase(reserved, share)


def _with_own_reservation(problem: Problem, found: Found) -> Tuned:
    tuned = confirm(problem, found)
    purchase = purchase_for(problem, tuned.policy(problem.spec))
    if purchase == problem.purchase:
        return tuned
    again = try_one(problem.buying(purchase), tuned.rule, tuned.space)
    kept = dataclasses.replace(
        again, tried=tuned.tried, ladder=tuned.ladder, frontier=tuned.frontier, rejected=tuned.rejected
    )
    return min(tuned, kept, key=lambda each: each.rank)
