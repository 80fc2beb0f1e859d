"""Worlds: fleets that the user might really have, each on days that are resampled from the fit part."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from scipy.stats import qmc

from gpusim.evaluation.conditions import Conditions
from gpusim.evaluation.metrics import Rollout, meets_slo, pooled_lateness
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import COUNTS
from gpusim.evaluation.scenario import Scenario
from gpusim.runtime import derive_seed
from gpusim.settings.rules import RuleSettings
from gpusim.tuning.trials import rollouts
from gpusim.tuning.uncertainty import MODEL_ERROR, conditions_at, harsh, harshest, uncertain_inputs

MOST_ARRIVALS = 2**20  # One batch keeps the arrivals of at most this many steps times draws.
WIDTH = 4  # A step of the search along a ladder tries this many rungs.


class Outcomes(NamedTuple):
    """How settings fare in worlds. Each field is [settings, worlds]."""

    holds: np.ndarray
    lateness: np.ndarray  # The SLO holds up to 1.
    cost: np.ndarray


class Worlds:
    def __init__(self, periods: Scenario, chosen: np.ndarray, conditions: Conditions, longest: Conditions) -> None:
        """Build a world from each row of `chosen` [worlds, per], which lists draws of `periods`, and its conditions."""
        self.conditions, (self.count, self.per), self._batches = conditions, chosen.shape, []
        self.model_error = np.ones(self.count)  # Each world has this many times the fluid model's late requests.
        batches = -(-chosen.size * (periods.warm_up + periods.steps) // MOST_ARRIVALS)
        for rows in np.array_split(np.arange(self.count), min(batches, self.count)):
            origins = None if periods.origins is None else periods.origins[chosen[rows].flatten()]
            seed = derive_seed(periods.seed, f"worlds/{rows[0]}")
            batch = dataclasses.replace(periods, draws=len(rows) * self.per, origins=origins, seed=seed)
            own = Conditions(*(np.broadcast_to(each, self.count)[rows].repeat(self.per) for each in conditions))
            self._batches.append(batch.under(own, longest))

    @classmethod
    def draw(cls, problem: Problem, count: int, purpose: str) -> "Worlds":
        """Draw worlds that cover each input's range evenly, and take each fit day equally often."""
        inputs, seed, (periods, per) = uncertain_inputs(problem), problem.settings.eval_seed, problem.periods()
        rng = np.random.default_rng(seed := derive_seed(seed, f"worlds/{purpose}"))
        error, *quantiles = qmc.LatinHypercube(1 + len(inputs), seed=rng).random(count).T
        conditions = conditions_at(inputs, quantiles)
        chosen = rng.permutation(np.resize(rng.permutation(periods.draws), count * per)).reshape(count, per)
        worlds = cls(dataclasses.replace(periods, seed=seed), chosen, conditions, harshest(inputs))
        if problem.spec.model.service.has_adjustable_slots:  # The error was measured on requests that hold a slot.
            worlds.model_error = np.interp(error, (0, 1), MODEL_ERROR)
        return worlds

    def outcomes(self, rules: Sequence[RuleSettings], space: Sequence[RuleSettings]) -> Outcomes:
        return self.outcomes_of(lambda batch: rollouts(batch, rules, space, COUNTS), len(rules))

    def outcomes_of(self, runs: Callable[[Scenario], list[Rollout]], candidates: int) -> Outcomes:
        """Judge any policies. `runs` gives their rollouts on a scenario, with late counts and an axis of candidates."""
        columns = []
        for batch in self._batches:
            rows = []
            for run in runs(batch):  # Here a world takes the place of a candidate.
                run = dataclasses.replace(
                    run, totals={key: each.reshape(-1, self.per) for key, each in run.totals.items()}
                )
                rows.append(
                    torch.stack([meets_slo(batch, run), pooled_lateness(batch, run), run.totals["cost"].mean(1)])
                )
            columns.append(torch.cat(rows, 1).unflatten(1, (candidates, -1)))
        holds, lateness, cost = torch.cat(columns, 2).cpu().numpy()
        lateness = lateness * self.model_error
        return Outcomes((holds > 0) & (lateness <= 1 + 1e-9), lateness, cost)


class Grounds(NamedTuple):
    """What all searches of one problem choose on. Without a margin there are no worlds, and nothing is perturbed."""

    fit: Scenario  # the fit part as it was
    harsh: Scenario  # the fit part in one harsh world, which ranks the many settings of a search
    worlds: Worlds | None


_GROUNDS = WeakKeyDictionary[Problem, Grounds]()


def grounds_of(problem: Problem) -> Grounds:
    if problem not in _GROUNDS:
        fit, inputs = problem.search, uncertain_inputs(problem)
        _GROUNDS[problem] = Grounds(fit, fit, None)
        if problem.margin:
            plain, searched = (fit.under(each, harshest(inputs)) for each in (Conditions(), harsh(inputs)))
            _GROUNDS[problem] = Grounds(plain, searched, Worlds.draw(problem, problem.settings.tune.worlds, "choice"))
    return _GROUNDS[problem]


class Judge:
    """A judge finds the cheapest settings that meet the SLO on the fit part, and in enough of the worlds."""

    def __init__(self, problem: Problem, space: Sequence[RuleSettings]) -> None:
        self.grounds, self.space, self.confidence = grounds_of(problem), space, problem.settings.tune.confidence
        # Only a kernel on the CPU takes much longer for many settings than for a few.
        self._is_wide = problem.runtime.compile is False or problem.runtime.device.type != "cpu"
        self._shares: dict[RuleSettings, float] = {}

    @property
    def tried(self) -> int:
        return len(self._shares)

    def shares(self, rules: Sequence[RuleSettings]) -> list[float]:
        """Return the share of the worlds in which each holds. It is -1 for one that misses on the fit part itself."""
        fit, _, worlds = self.grounds
        if new := [rule for rule in dict.fromkeys(rules) if rule not in self._shares]:
            meets = torch.cat([meets_slo(fit, run) for run in rollouts(fit, new, self.space, COUNTS)]).tolist()
            self._shares |= {rule: 1.0 if passes else -1.0 for rule, passes in zip(new, meets, strict=True)}
            if worlds is not None and (new := [rule for rule in new if self._shares[rule] > 0]):
                self._shares |= zip(new, worlds.outcomes(new, self.space).holds.mean(1).tolist(), strict=True)
        return [self._shares[rule] for rule in rules]

    def first_holding(self, ladder: Sequence[RuleSettings]) -> int:
        """Return the first rung that holds, where later ones are safer.

        If even the last falls short of the confidence, the first rung that does as well is returned.
        """
        low, high, needed = -1, len(ladder) - 1, None
        if self._is_wide and high < WIDTH**3:
            self.shares(ladder)
        while needed is None or high - low > 1:
            rungs = sorted({*np.linspace(low, high, WIDTH + 2)[1:].round().astype(int).tolist()} - {low})
            shares = self.shares([ladder[rung] for rung in rungs])
            needed = min(self.confidence, max(shares)) if needed is None else needed
            if needed < 0:
                return high
            high = next(rung for rung, share in zip(rungs, shares, strict=True) if share >= needed - 1e-9)
            low = max([low, *(rung for rung in rungs if rung < high)])
        return high
