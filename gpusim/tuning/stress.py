"""How chosen settings fare when the world is worse than the trace."""

from dataclasses import replace
from typing import Any

from gpusim.autoscalers.catalogue import build
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.scores import score
from gpusim.settings.rules import Rule


def stress(problem: Problem, rule: Rule) -> dict[str, dict[str, Any]]:
    settings = problem.settings
    cases = {
        "1.5x load": replace(settings, workload=replace(settings.workload, scale=1.5 * settings.workload.scale)),
        "2x cold start": replace(settings, env=replace(settings.env, cold_start_s=2 * settings.env.cold_start_s)),
    }
    return {name: _figures(Problem.of(changed, quiet=True), rule) for name, changed in cases.items()}


def _figures(problem: Problem, rule: Rule) -> dict[str, Any]:
    def on(scenario: Scenario) -> dict[str, Any]:
        policy = build([rule], scenario.params, scenario.runtime.device)
        return score(scenario, policy, problem.settings.slo.p95_wait_s).figures

    quick = problem.quick(problem.settings.split)
    if not quick.side_by_side:
        return on(problem.scored)
    figures = on(quick)
    # Windows side by side would each forget a backlog that outlasts their warm-up.
    is_overloaded = figures["wait_p99_s"] > quick.warm_up * quick.params.step_s / 10
    return on(problem.scored) if is_overloaded else figures
