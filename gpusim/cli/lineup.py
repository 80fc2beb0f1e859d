"""Policies by name, scored side by side and written up."""

import json
from functools import cached_property
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpusim.autoscalers.simple import QueueRule, Static
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scores import score
from gpusim.files import write_text
from gpusim.optimum.bound import hindsight_bound
from gpusim.optimum.exact import NoExactSolution, Optimum, solve
from gpusim.policy import Policy
from gpusim.policy.learned import load_policy
from gpusim.report.summary import summarise
from gpusim.report.table import as_text
from gpusim.tuning.baselines import best_queue_rule, best_static

RULES = ("static", "queue")


class Lineup:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    @cached_property
    def _solution(self) -> Optimum | NoExactSolution:
        try:
            return solve(self.problem.model, self.problem.runtime.device)
        except NoExactSolution as reason:
            return reason

    @property
    def optimum(self) -> float | None:
        return self._solution.value if isinstance(self._solution, Optimum) else None

    def baselines(self) -> tuple[str, ...]:
        return RULES if self.optimum is None else (*RULES, "optimal")

    def check(self, names: tuple[str, ...]) -> None:
        """Fail on a bad name before any long work."""
        if len(set(names)) < len(names):
            raise GpusimError("a policy is listed twice; list each once")
        for name in names:
            if name not in RULES:
                self.policy(name)

    def policy(self, name: str) -> Policy:
        problem, rules = self.problem, self.problem.settings.rules
        if name == "static":
            return best_static(problem.fit) if rules.static.gpus is None else Static(rules.static.gpus)
        if name == "queue":
            extra = rules.queue.extra_gpus
            return best_queue_rule(problem.fit) if extra is None else QueueRule(extra, problem.model.params.slots)
        if name == "optimal":
            if isinstance(self._solution, NoExactSolution):
                raise self._solution
            return self._solution
        if not Path(name).expanduser().exists():
            raise GpusimError(
                f"'{name}' is neither a run folder nor one of {', '.join(RULES)}, optimal; check the name"
            )
        policy = load_policy(name, problem.runtime.device)
        try:
            policy(problem.make_env(problem.runtime).get_observations())
        except GpusimError as error:
            raise GpusimError(f"{name}: {error}") from None
        return policy

    def report(self, out: Path, names: tuple[str, ...], given: dict[str, Policy], **extra: Any) -> None:
        """Score the `given` policies and those named, write the summary and print its table."""
        settings, scenario, scores = self.problem.settings, self.problem.scored, {}
        for name in tqdm([*given, *names], desc="scoring", leave=False, disable=None):
            policy = given[name] if name in given else self.policy(name)
            scores[name] = score(scenario, policy, settings.slo.p95_wait_s)
        bound = None
        if not scenario.params.is_classic:
            bound = float(
                hindsight_bound(scenario.params, scenario.offered_work, scenario.arrivals, scenario.warm_up).mean()
            )
        summary = summarise(scenario, scores, self.optimum, bound, reference=next(iter(scores))) | extra
        write_text(out / "summary.json", json.dumps(summary, indent=2, allow_nan=False) + "\n")
        print(f"{as_text(summary)}\nWrote {out}")
