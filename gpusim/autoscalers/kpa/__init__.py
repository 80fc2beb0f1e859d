"""This package simulates, tunes, reads and writes Knative's Pod Autoscaler (KPA)."""

import dataclasses

from gpusim.autoscalers.descriptor import Autoscaler, Limits
from gpusim.autoscalers.kpa.manifest import find_kpa, write_kpa
from gpusim.autoscalers.kpa.rule import Kpa, build, signal_of
from gpusim.autoscalers.spaces import DEFAULT_UTILISATION, Point, default_target
from gpusim.settings.rules import LEAST_KPA_TARGET, KpaSettings
from gpusim.sim.spec import EnvSpec


def _with_defaults(rule: KpaSettings, spec: EnvSpec) -> KpaSettings:
    target = default_target(signal_of(rule), spec, 1 / DEFAULT_UTILISATION)  # Knative aims at 70% of its target.
    return dataclasses.replace(rule, target=rule.target or max(LEAST_KPA_TARGET, target))


def _space(base: KpaSettings, point: Point) -> KpaSettings:
    least = point.lower_limit()
    return dataclasses.replace(
        base,
        min_scale=least,
        target=max(LEAST_KPA_TARGET, point.target(signal_of(base))),
        activation_scale=max(least, base.activation_scale) if base.activation_scale > 1 else 1,
        target_utilization_percentage=100,
        window=round(point.log_uniform(15, 600)),
        panic_window_percentage=round(point.log_uniform(5, 100)),
        panic_threshold_percentage=round(point.log_uniform(110, 1000)),
        scale_down_delay=point.choice((0, 30, 60, 120, 180, 300, 600)),
    )


KPA = Autoscaler(
    KpaSettings,
    build,
    controller=Kpa,
    limits=Limits("min_scale", "max_scale", zero_is_unlimited=True),
    slot_limit=("container_concurrency", "containerConcurrency"),
    with_defaults=_with_defaults,
    space=_space,
    find=find_kpa,
    write=write_kpa,
)
