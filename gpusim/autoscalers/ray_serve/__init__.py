"""This package simulates, tunes, reads and writes Ray Serve's autoscaler."""

import dataclasses

from gpusim.autoscalers.descriptor import Autoscaler, Limits
from gpusim.autoscalers.ray_serve.manifest import find_ray_serve, write_ray_serve
from gpusim.autoscalers.ray_serve.rule import RayServe, build
from gpusim.autoscalers.spaces import Point, default_target
from gpusim.settings.rules import RayServeSettings
from gpusim.sim.spec import EnvSpec


def _with_defaults(rule: RayServeSettings, spec: EnvSpec) -> RayServeSettings:
    target = rule.target_ongoing_requests or default_target("concurrency", spec)
    return dataclasses.replace(rule, target_ongoing_requests=target)


def _space(base: RayServeSettings, point: Point) -> RayServeSettings:
    return dataclasses.replace(
        base,
        min_replicas=point.lower_limit(),
        target_ongoing_requests=point.target("concurrency"),
        upscale_delay_s=point.choice((0, 15, 30, 60)),
        downscale_delay_s=point.choice((0, 30, 60, 120, 300, 600, 1200)),
        look_back_period_s=point.choice((15, 30, 60, 120, 300)),
        upscaling_factor=point.log_uniform(0.02, 1.5),
        downscaling_factor=point.log_uniform(0.05, 1.0),
    )


RAY_SERVE = Autoscaler(
    RayServeSettings,
    build,
    controller=RayServe,
    limits=Limits("min_replicas", "max_replicas"),
    slot_limit=("max_ongoing_requests", "max_ongoing_requests"),
    with_defaults=_with_defaults,
    space=_space,
    find=find_ray_serve,
    write=write_ray_serve,
)
