"""This package simulates, tunes, reads and writes KEDA's ScaledObject."""

import dataclasses

from gpusim.autoscalers.descriptor import Autoscaler, Limits
from gpusim.autoscalers.hpa import metric_caveats, tuned_behavior, with_default_targets
from gpusim.autoscalers.keda.manifest import find_keda, write_keda
from gpusim.autoscalers.keda.rule import Keda, build
from gpusim.autoscalers.spaces import Point
from gpusim.settings.rules import KedaSettings
from gpusim.sim.spec import EnvSpec


def _caveats(rule: KedaSettings, spec: EnvSpec) -> list[str]:
    notes = metric_caveats("keda", rule.hpa, spec, rule.min_replica_count, rule.may_sleep)
    if spec.calendar.start_s is None and any(each.schedule for each in rule.hpa.metrics):
        notes.append("the load has no dates, so for the cron trigger it starts on a Monday at midnight")
    return notes


def _space(base: KedaSettings, point: Point) -> KedaSettings:
    has_idle_mode = base.idle_replica_count is not None
    least = point.lower_limit(fewest=int(has_idle_mode))  # KEDA's idle count must lie below its minimum.
    (metric,), behavior = point.with_targets([base.metric]), tuned_behavior(base.behavior, point)
    polling_s, cooldown_s = point.choice((15, 30)), point.choice((30, 60, 300, 900, 1800))
    if least == 0 or has_idle_mode:  # KEDA's own loop matters only to a fleet that can scale to zero.
        base = dataclasses.replace(base, polling_interval=polling_s, cooldown_period=cooldown_s)
    others = point.with_targets(base.other_metrics)
    return dataclasses.replace(base, min_replica_count=least, metric=metric, other_metrics=others, behavior=behavior)


KEDA = Autoscaler(
    KedaSettings,
    build,
    controller=Keda,
    limits=Limits("min_replica_count", "max_replica_count"),
    with_defaults=lambda rule, spec: with_default_targets("keda", rule, spec),
    caveats=_caveats,
    space=_space,
    find=find_keda,
    write=write_keda,
)
