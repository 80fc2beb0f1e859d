"""The replay: a simulation of every request, in closed loop with the same policy, which checks the scan."""

import numpy as np

from gpusim.common.progress import Advance, ignore, part_of
from gpusim.evaluation.events import plan as plans
from gpusim.evaluation.events.run import Stretch, run_stretch
from gpusim.evaluation.events.tallies import score_of
from gpusim.evaluation.scenario import Span
from gpusim.evaluation.scores import Score, score_all
from gpusim.evaluation.slo import window_steps
from gpusim.policy import Policy
from gpusim.policy.rule import as_rule
from gpusim.runtime.threads import in_parallel
from gpusim.settings.run import EvalSettings
from gpusim.sim.params import HOUR_S

LEAD_IN_S, LEAD_IN_COLD_STARTS = 900.0, 5  # a sampled hour is warmed up for the longer of these


def replay(
    span: Span, policy: Policy, settings: EvalSettings, scan: Score | None = None, advance: Advance = ignore
) -> Score | None:
    """Of the first draw. `scan` is the policy's score on the same span, if that is at hand.

    None: there are more requests than `settings` allow, and the queue lasts too long to replay a part by itself.
    """
    counts, params, limit = span.first_draw_counts, span.params, settings.replay_requests
    plan: plans.Plan | None = plans.whole(span.warm_up, span.steps)
    if counts.sum() > limit and not params.has_budget:  # a budget ties every hour to all before it
        scan, hour = scan or score_all(span, [(policy, 1)])[0], window_steps(HOUR_S, params.step_s, span.steps)
        lead_in = max(round(LEAD_IN_S / params.step_s), LEAD_IN_COLD_STARTS * params.supply.cold_start)
        hours = scan.hourly[f"{span.lead_latency}_s"]
        late = scan.hourly.get("late", np.zeros_like(hours))
        plan = plans.sample(counts, scan.timeline["queue"], late, int(hours.argmax()), hour, lead_in, limit)
    if plan is None:
        return None
    rule, total = as_rule(policy), sum(map(len, plan.stretches))

    def run(steps: range) -> Stretch:
        gpus = int(scan.timeline["requested"][steps.start - span.warm_up - 1]) if scan and steps.start else None
        return run_stretch(span, rule, settings.routing, steps, gpus, part_of(advance, len(steps) / total))

    # Any other policy may keep a memory of its own. The longest stretch goes first, so that the threads end together.
    in_order = sorted(plan.stretches, key=len, reverse=True)
    runs = in_parallel(run, in_order) if rule.rule.is_pure and len(in_order) > 1 else list(map(run, in_order))
    return score_of(span, plan, [runs[in_order.index(steps)] for steps in plan.stretches], scan)
