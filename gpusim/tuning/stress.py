"""How chosen settings fare when the world is worse than the trace and the settings say."""

from dataclasses import replace
from typing import Any

from gpusim.autoscalers.catalogue import build
from gpusim.common.errors import GpusimError
from gpusim.evaluation.events import replay
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.evaluation.scores import score
from gpusim.settings.env import MAX_COLD_START_STEPS
from gpusim.settings.fields import scaled
from gpusim.settings.rules import RuleSettings


def stress_cases(problem: Problem) -> dict[str, Problem]:
    """They share the problem's open workload. Building them checks their settings."""
    settings, workload = problem.settings, problem.settings.workload
    if 2 * settings.env.longest_cold_start_s / settings.env.step_s > MAX_COLD_START_STEPS:
        raise GpusimError(
            f"tune also tries twice env.cold_start_s, which spans over {MAX_COLD_START_STEPS} steps; raise env.step_s"
        )
    changed = {
        "1.5x load": replace(settings, workload=replace(workload, scale=1.5 * workload.scale)),
        "2x cold start": replace(
            settings, env=replace(settings.env, cold_start_s=scaled(settings.env.cold_start_s, 2))
        ),
    }
    if isinstance(problem, SpanProblem):
        longer = replace(workload, duration_scale=1.1 * workload.duration_scale)
        changed["10% longer durations"] = replace(settings, workload=longer)
    cases = {name: Problem.of(each, problem.spec.workload) for name, each in changed.items()}
    if problem.spec.params.service.scales_capacity and not problem.spec.scoring.tokens:  # there it is only slower
        cases["5% fewer slots"] = problem.with_less_capacity(0.05)
    return cases


def stressed_figures(case: Problem, rule: RuleSettings) -> dict[str, Any]:
    policy, windows = build([rule], case.spec.params, case.runtime.device), case.sample(case.settings.split)
    figures = score(windows, policy).figures if windows.parallel_windows and not case.objective else None
    # Windows side by side would each forget a backlog that outlasts their warm-up, and leave out some hours.
    if figures is None or figures["wait_p99_s"] > windows.warm_up * windows.params.step_s / 10:
        figures = score(case.scored, policy).figures
    if isinstance(case, SpanProblem) and case.replays and not case.routes_as_scanned:
        replayed = replay(case.scored, policy, case.settings.eval)
        figures["replay"] = replayed and replayed.figures
    return figures
