"""The event simulation follows every request, in closed loop with the same policy, and checks the fluid model."""

import numpy as np

from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.events.plan import Plan, sample_hours
from gpusim.evaluation.events.segment import Segment, simulate_segment
from gpusim.evaluation.events.tallies import tally
from gpusim.evaluation.scenario import Span
from gpusim.evaluation.scores import Score, score_all, scores_of
from gpusim.evaluation.slo import window_steps
from gpusim.policy import Policy
from gpusim.policy.rule import as_rule
from gpusim.runtime.threads import in_parallel
from gpusim.settings.run import EvalSettings
from gpusim.sim.params import HOUR_S

LEAD_IN_S, LEAD_IN_COLD_STARTS = 900.0, 5  # A sampled hour is warmed up for the longer of these.


def simulate_events(
    span: Span, policy: Policy, settings: EvalSettings, fluid: Score | None = None, advance: Advance = ignore
) -> Score | None:
    """Simulate each request of the first draw. Pass the policy's `fluid` score to avoid running that model again.

    The result is None if queues grow too long for the memory that `settings` allow, or last too long to sample hours.
    """
    counts, model, limit = span.first_draw_counts, span.model, settings.replay_requests
    plan: Plan | None = Plan([range(span.warm_up + span.steps)], np.ones(span.steps))
    if counts.sum() > limit and not model.has_budget:  # A budget ties every hour to all before it.
        fluid, hour = fluid or score_all(span, [(policy, 1)])[0], window_steps(HOUR_S, model.step_s, span.steps)
        lead_in = max(round(LEAD_IN_S / model.step_s), LEAD_IN_COLD_STARTS * span.spec.cold_start)
        hours = fluid.hourly[f"{span.lead_latency}_s"]
        late = fluid.hourly.get("late", np.zeros_like(hours))
        plan = sample_hours(counts, fluid.timeline["queue"], late, int(hours.argmax()), hour, lead_in, limit)
    if plan is None:
        return None
    rule, total = as_rule(policy), sum(map(len, plan.segments))

    def run(steps: range) -> Segment | None:
        gpus = int(fluid.timeline["requested"][steps.start - span.warm_up - 1]) if fluid and steps.start else None
        return simulate_segment(span, rule, settings, steps, gpus, part_of(advance, len(steps) / total))

    # An impure policy may keep a memory of its own. The longest segment goes first, so that the threads end together.
    in_order = sorted(plan.segments, key=len, reverse=True)
    runs = in_parallel(run, in_order) if rule.rule.is_pure and len(in_order) > 1 else list(map(run, in_order))
    segments = [each for steps in plan.segments if (each := runs[in_order.index(steps)]) is not None]
    if len(segments) < len(runs):
        return None
    (score,) = scores_of(span, tally(span, plan, segments, fluid))
    del score.metrics["return_ci95"]  # One run gives no interval.
    scored, is_whole = counts[span.warm_up :], (plan.weights == 1).all()
    score.metrics["replayed_share"] = 1.0 if is_whole else float(scored[plan.weights > 0].sum() / scored.sum())
    return score
