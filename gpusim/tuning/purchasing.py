"""Choose the reservation and the spot share on the fit part, where the settings say `auto`."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch

from gpusim.autoscalers.catalogue import build
from gpusim.evaluation.problem import Problem, problem_of
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.evaluation.scenario import Purchase, Scenario
from gpusim.evaluation.scores import overshoot
from gpusim.policy import Policy
from gpusim.progress import Advance, ignore, part_of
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


def best_purchase(problem: Problem, policy: Policy) -> Purchase | None:
    """With the reservation that makes this policy cheapest, of those under which it meets any objective."""
    if problem.settings.env.reserved_gpus != "auto":
        return problem.purchase
    params = problem.spec.params
    share, each = problem.purchase.spot_share if problem.purchase else params.spot_share, params.supply.node.gpus

    def best_of(nodes: list[int]) -> int:
        counts = torch.tensor(nodes, dtype=torch.float64, device=problem.runtime.device)[:, None] * each

        def under_each(scenario: Scenario) -> Scenario:
            return dataclasses.replace(scenario, purchase=Purchase(counts, share))

        totals = rollout(under_each(problem.fit), policy, COUNTS, len(nodes)).totals
        bills = (totals["cost"] + totals["unserved_cost"] if problem.objective else -totals["return"]).sum(1)
        misses = torch.zeros_like(bills, dtype=torch.bool)
        if problem.objective and share:  # a smaller reservation means more spot
            weak = under_each(problem.with_margin.fit)
            misses = overshoot(weak, rollout(weak, policy, COUNTS, len(nodes))) > 0
        return int(np.lexsort([bills.cpu().numpy(), misses.cpu().numpy()])[0])

    return Purchase(narrowed(0, -(-params.supply.max_gpus // params.supply.node.replicas), best_of) * each, share)


def _with_own_reservation(problem: Problem, tuned: Tuned) -> Tuned:
    purchase = best_purchase(problem, build([tuned.rule], problem.spec.params, problem.runtime.device))
    if purchase == problem.purchase:
        return tuned
    again = try_one(problem.buying(purchase), tuned.rule)
    kept = dataclasses.replace(again, tried=tuned.tried, frontier=tuned.frontier, rejected=tuned.rejected)
    return min(tuned, kept, key=lambda each: each.rank)
