"""Measure how chosen settings fare when the world is worse than the trace and the settings say."""

from gpusim.common.errors import GpusimError
from gpusim.evaluation import Metrics
from gpusim.evaluation.problem import Problem, SpanProblem
from gpusim.evaluation.scores import score
from gpusim.settings.env import MAX_COLD_START_STEPS
from gpusim.settings.fields import scaled
from gpusim.tuning.choice import Tuned

SLOWER_START = 2


def with_room_for_stress(problem: Problem) -> Problem:
    """Return the problem in a model that fits its stress cases too, so that they need no code of their own."""
    env = problem.settings.env
    if (steps := env.steps_of(SLOWER_START * env.longest_cold_start_s)) > MAX_COLD_START_STEPS:
        raise GpusimError(
            f"tune also tries twice env.cold_start_s, which spans over {MAX_COLD_START_STEPS} steps; raise env.step_s"
        )
    return problem.replace(spec=problem.spec.with_room_for(cold_start=steps))


def stress_cases(problem: Problem) -> dict[str, Problem]:
    """Return the worse worlds by name. Building them checks their settings."""
    env, workload = problem.settings.env, problem.settings.workload
    cases = {
        "1.5x load": problem.variant(workload={"scale": 1.5 * workload.scale}),
        "2x cold start": problem.variant(env={"cold_start_s": scaled(env.cold_start_s, SLOWER_START)}),
    }
    if isinstance(problem, SpanProblem):
        cases["10% longer durations"] = problem.variant(workload={"duration_scale": 1.1 * workload.duration_scale})
    if problem.spec.model.service.has_adjustable_slots:
        cases["5% fewer slots"] = problem.with_capacity_loss(0.05)
    return cases


def stressed_metrics(case: Problem, choice: Tuned) -> Metrics:
    case = case.buying(choice.purchase)
    policy, windows = choice.policy(case.spec), case.sample(case.settings.split)
    metrics = score(windows, policy).metrics if windows.parallel_windows and not case.slo else None
    # Windows side by side would each forget a backlog that outlasts their warm-up, and leave out some hours.
    if metrics is None or metrics["wait_p99_s"] > windows.warm_up * windows.model.step_s / 10:
        metrics = score(case.scored, policy).metrics
    return metrics
