"""How chosen settings fare when the world is worse than the trace."""

from dataclasses import replace
from typing import Any

from gpusim.autoscalers.catalogue import build
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scores import score
from gpusim.settings.rules import Rule


def stress(problem: Problem, rule: Rule) -> dict[str, dict[str, Any]]:
    settings, results = problem.settings, {}
    cases = {
        "1.5x load": replace(settings, workload=replace(settings.workload, scale=1.5 * settings.workload.scale)),
        "2x cold start": replace(settings, env=replace(settings.env, cold_start_s=2 * settings.env.cold_start_s)),
    }
    for name, changed in cases.items():
        scenario = Problem.of(changed, quiet=True).quick(settings.split)
        results[name] = score(
            scenario, build([rule], scenario.params, scenario.runtime.device), settings.slo.p95_wait_s
        ).figures
    return results
