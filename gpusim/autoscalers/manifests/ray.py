"""Ray Serve's `autoscaling_config`, both ways."""

import dataclasses
from typing import Any

from gpusim.autoscalers.manifests.fields import Fields, present
from gpusim.errors import GpusimError
from gpusim.settings.rules import RayServeSettings

KEYS = [field.name for field in dataclasses.fields(RayServeSettings)]
_OLDER_NAMES = {
    "target_ongoing_requests": ("target_num_ongoing_requests_per_replica",),
    "upscaling_factor": ("smoothing_factor", "upscale_smoothing_factor"),
    "downscaling_factor": ("smoothing_factor", "downscale_smoothing_factor"),
}


def read_ray_serve(deployment: Fields) -> RayServeSettings:
    config = deployment["autoscaling_config"] or deployment
    if config["policy"]:
        raise GpusimError("a custom autoscaling policy is not simulated; remove `policy` to simulate Ray's default one")
    is_preset = deployment["num_replicas"].take() == "auto"
    values = {"min_replicas": 1, "max_replicas": 100 if is_preset else 1, "target_ongoing_requests": 2}
    for key in KEYS:
        for spelling in (*_OLDER_NAMES.get(key, ()), key):
            values |= present(**{key: config[spelling].take()})
    return RayServeSettings(**values)  # type: ignore[arg-type]


def write_ray_serve(settings: RayServeSettings, workload: str, slots: int) -> dict[str, Any]:
    return {
        "name": workload,
        "max_ongoing_requests": slots,
        "autoscaling_config": present(**dataclasses.asdict(settings)),
    }
