"""Where a rule cannot do what it seems to, or the simulation departs from what it would really do."""

import numpy as np

from gpusim.autoscalers.catalogue import CONTROLLERS, limits, name_of, slot_limit
from gpusim.autoscalers.queries.metrics import OVERLOAD, can_wake, steady_level
from gpusim.autoscalers.slurm.rule import boot_s, boots_in_time, node_limits
from gpusim.autoscalers.token_signals import has_tokens
from gpusim.settings import rules
from gpusim.settings.rules import RuleSettings
from gpusim.sim.params import Params

NEARLY_ALWAYS = 0.95


def caveats(rule: RuleSettings, params: Params) -> list[str]:
    name, notes, slots = name_of(rule), [], params.service.slots
    least, most = params.supply.min_gpus, params.supply.max_gpus
    held = f"but env.min_gpus and env.max_gpus hold it to {least} to {most}{' replicas' * (params.replica_gpus > 1)}"
    if isinstance(rule, rules.StaticSettings) and not least <= (rule.gpus or least) <= most:
        notes.append(f"static asks for {rule.gpus} {'GPUs' if params.replica_gpus == 1 else 'replicas'}, {held}")
    if (limit := slot_limit(rule)) is not None and limit < slots:
        key = "containerConcurrency" if name == "kpa" else "max_ongoing_requests"
        effect = (
            "so a replica runs only that many" if params.service.scales_capacity else "which this env does not simulate"
        )
        notes.append(f"{key} is {limit}, below {_slots(params)}, {effect}")
    if name in CONTROLLERS:
        controller = CONTROLLERS[name]
        finest = controller.loop_s * controller.max_sub_steps
        if isinstance(rule, rules.KedaSettings) and rule.polling_interval < controller.loop_s:
            finest = rule.polling_interval
        if params.step_s > finest:
            notes.append(
                f"{name} reacts faster than a {params.step_s:g} s step shows; "
                f"for its full detail use env.step_s={finest:g}"
            )
        low, high = limits(rule, params)
        if low < least or high > most:
            notes.append(f"{name} allows {low} to {high} replicas, {held}")
    if isinstance(rule, rules.SlurmSettings):
        notes += filter(None, [why_no_node_wakes(rule, params)])
        if (rule.max_nodes or 0) > node_limits(params)[1]:
            notes.append(f"slurm allows {rule.max_nodes} nodes of {params.supply.node.gpus} GPU(s), {held}")
    if isinstance(rule, rules.HpaSettings | rules.KedaSettings):
        notes += _of_metrics(name, rule, params)
    return notes


def why_no_node_wakes(rule: rules.SlurmSettings, params: Params) -> str | None:
    if boots_in_time(rule, params):
        return None
    return (
        f"a node boots in {boot_s(params):.0f} s, and Slurm marks it down after its ResumeTimeout of "
        f"{rule.resume_timeout} s, so no node ever wakes; raise ResumeTimeout, or correct env.cold_start_s"
    )


def _slots(params: Params) -> str:
    slots = params.service.slots
    return f"a full batch of {slots}" if has_tokens(params.service) else f"env.slots_per_gpu={slots}"


def _of_metrics(name: str, rule: rules.HpaSettings | rules.KedaSettings, params: Params) -> list[str]:
    metrics, notes, (low, high) = (rule.metric, *rule.other_metrics), [], limits(rule, params)
    tolerance = (rule.behavior or rules.Behavior()).scale_up.tolerance
    highest = [steady_level(each, OVERLOAD, max(1, low), params) for each in metrics]
    if low < high and all(
        level <= (each.target or 0) * (1 + tolerance) for level, each in zip(highest, metrics, strict=True)
    ):
        notes.append(
            f"{name} can never scale up: its metric stops at {highest[0]:g} with "
            f"{_slots(params)}, and the target of {metrics[0].target:g} "
            f"cannot be reached and passed by {tolerance:.0%}"
        )
    if any(each.signal in ("ttft_p95", "tpot_p95") for each in metrics):
        notes.append(
            "a latency that an autoscaler reads is simulated smoothly, and Prometheus interpolates quantiles in coarse "
            "buckets; check such a threshold against your own graphs"
        )
    may_sleep = isinstance(rule, rules.KedaSettings) and (low == 0 or rule.idle_replica_count is not None)
    if may_sleep and not any(can_wake(each, params) for each in metrics):
        notes.append(
            f"{name} may scale to zero, and can then never wake: its metrics come from the pods; "
            "keep a replica, or add a trigger on a router's metric"
        )
    if params.calendar.start_s is None and any(each.schedule for each in metrics):
        notes.append("the load has no dates, so for the cron trigger it starts on a Monday at midnight")
    return notes


def stuck_at_limit(rule: RuleSettings, requested: np.ndarray, params: Params) -> str | None:
    """`requested` is the fleet's size in each step."""
    low, high = limits(rule, params)
    low, high = max(low, params.supply.min_gpus), min(high, params.supply.max_gpus)
    if name_of(rule) not in CONTROLLERS or low >= high:
        return None
    for word, size in (("lower", low), ("upper", high)):
        key = "env.profile" if has_tokens(params.service) else "workload.duration_s"
        if (share := float((requested == size).mean())) >= NEARLY_ALWAYS:
            return (
                f"sits at its {word} limit of {size} replicas {share:.0%} of the time. If the real fleet does not, "
                f"a metric is misread or the fleet is misdescribed; check current_signal= and {key}"
            )
    return None
