"""How chosen settings fare when the world is worse than the trace."""

from dataclasses import replace
from typing import Any

from gpusim.autoscalers.catalogue import build
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scenario import Scenario
from gpusim.evaluation.scores import score
from gpusim.settings.env import MAX_COLD_START_STEPS
from gpusim.settings.fields import scaled
from gpusim.settings.rules import RuleSettings


def stress_cases(problem: Problem) -> dict[str, Problem]:
    """They share the problem's open workload. Building them checks their settings."""
    settings = problem.settings
    if 2 * settings.env.longest_cold_start_s / settings.env.step_s > MAX_COLD_START_STEPS:
        raise GpusimError(
            f"tune also tries twice env.cold_start_s, which spans over {MAX_COLD_START_STEPS} steps; raise env.step_s"
        )
    cases = {
        "1.5x load": replace(settings, workload=replace(settings.workload, scale=1.5 * settings.workload.scale)),
        "2x cold start": replace(
            settings, env=replace(settings.env, cold_start_s=scaled(settings.env.cold_start_s, 2))
        ),
    }
    return {name: Problem.of(changed, problem.spec.workload) for name, changed in cases.items()}


def stressed_figures(case: Problem, rule: RuleSettings) -> dict[str, Any]:
    def on(scenario: Scenario) -> dict[str, Any]:
        return score(scenario, build([rule], scenario.params, scenario.runtime.device)).figures

    windows = case.sample(case.settings.split)
    if not windows.parallel_windows:
        return on(case.scored)
    figures = on(windows)
    # Windows side by side would each forget a backlog that outlasts their warm-up.
    is_overloaded = figures["wait_p99_s"] > windows.warm_up * windows.params.step_s / 10
    return on(case.scored) if is_overloaded else figures
