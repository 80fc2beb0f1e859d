"""This module reads and writes Ray Serve's `autoscaling_config`."""

import dataclasses
import math
import re
from functools import partial

from gpusim.autoscalers.manifests import platforms
from gpusim.autoscalers.manifests.fields import Fields, quantity, whole_number, without_none
from gpusim.autoscalers.manifests.found import Edits, Found, Match, changed
from gpusim.autoscalers.manifests.metrics import MetricReader
from gpusim.autoscalers.manifests.target import Draft, Target
from gpusim.autoscalers.manifests.workload import Workload, number_of_seconds, positive_count
from gpusim.common.errors import GpusimError
from gpusim.settings.profile import ENGINE_LIMITS
from gpusim.settings.rules import RayServeSettings
from gpusim.sim.spec import EnvSpec

KEYS = [field.name for field in dataclasses.fields(RayServeSettings) if field.name != "max_ongoing_requests"]
OLD_TARGET = "target_num_ongoing_requests_per_replica"
DEFAULT_MAX_ONGOING, DEFAULT_TARGET, DEFAULT_LLM_TARGET = 5, 2, 1e9
DEFAULT_POLICY = r"ray\.serve\.autoscaling_policy[:.](default|replica_queue_length)_autoscaling_policy"
FIRST_STEP = "First move the workload out of Ray Serve, which would go on scaling it."
_OLDER_NAMES = {
    "upscaling_factor": ("smoothing_factor", "upscale_smoothing_factor"),
    "downscaling_factor": ("smoothing_factor", "downscale_smoothing_factor"),
}


def find_ray_serve(document: Fields, documents: list[Fields]) -> list[Match] | None:
    """Find a pasted `autoscaling_config` that stands alone, or else each deployment that scales."""
    if {*KEYS, OLD_TARGET} & set(document.node):
        parts = [document]
    else:
        parts = [
            each for each in document.mappings() if each["autoscaling_config"] or each["num_replicas"].node == "auto"
        ]
    return [Match(each, partial(read_ray_serve, document)) for each in parts] or None


def read_ray_serve(document: Fields, deployment: Fields, reader: MetricReader) -> Found:
    is_preset = deployment["num_replicas"].take() == "auto"
    config = deployment["autoscaling_config"] if deployment["autoscaling_config"] or is_preset else deployment
    policy = config["policy"].take()  # `serve build` and `serve config` print the default one.
    if policy and not re.fullmatch(
        DEFAULT_POLICY, str(policy.get("policy_function") if isinstance(policy, dict) else "")
    ):
        raise GpusimError("a custom autoscaling policy is not simulated; remove `policy` to simulate Ray's default one")
    is_llm = deployment.path[-1] == "deployment_config"
    target = DEFAULT_LLM_TARGET if is_llm and "num_replicas" not in deployment.node else DEFAULT_TARGET
    values = {"min_replicas": 1, "max_replicas": 100 if is_preset else 1, "target_ongoing_requests": target}
    for key in KEYS:
        for spelling in (*_OLDER_NAMES.get(key, ()), key):
            values |= without_none(**{key: config[spelling].take()})
    # Ray Serve LLM lifts the limit, and a pasted `autoscaling_config` alone does not show it.
    limit = deployment["max_ongoing_requests"].take() or (DEFAULT_MAX_ONGOING if deployment["name"] else None)
    limit = deployment["max_ongoing_requests"].node if is_llm else limit
    rule = RayServeSettings(max_ongoing_requests=limit, **values)  # type: ignore[arg-type]

    notes = []
    if config[OLD_TARGET].take() is not None and not config["target_ongoing_requests"]:
        notes.append(f"Ray 2.61 ignores {OLD_TARGET}, and so does gpusim; rename it target_ongoing_requests")
    if target == DEFAULT_LLM_TARGET and not config["target_ongoing_requests"]:
        notes.append("Ray Serve LLM's default target is 1e9, so it never scales up; set target_ongoing_requests")

    # These two bound the tuned settings. They are not simulated, so they are not marked as read.
    initial, interval = (
        dataclasses.replace(config[key], used=set()) for key in ("initial_replicas", "metrics_interval_s")
    )
    initial_count, interval_s = initial.take(whole_number), interval.take(quantity) or 0

    def writable(tuned: RayServeSettings) -> RayServeSettings:
        """Keep the look-back period where the tuned one would not exceed the interval of metrics, as Ray requires."""
        is_valid = tuned.look_back_period_s > interval_s
        return tuned if is_valid else dataclasses.replace(tuned, look_back_period_s=rule.look_back_period_s)

    def edits(tuned: RayServeSettings) -> Edits:
        paths = {key: config[key].path for key in KEYS}
        found = changed(rule, tuned, paths, lambda value: value if value % 1 else int(value))
        if initial and initial_count < (tuned.min_replicas or 0):
            found[initial.path] = tuned.min_replicas  # Ray refuses to start with fewer than the minimum.
        return found

    workload, platform = (
        _workload(document, deployment),
        platforms.ray_serve(rule.max_ongoing_requests, can_sleep=rule.min_replicas == 0),
    )
    return Found(rule, edits, writable, notes=notes, first_step=FIRST_STEP, workload=workload, platform=platform)


def _workload(document: Fields, deployment: Fields) -> Workload:
    """Read a replica's GPUs. An entry of `llm_configs` holds both the deployment and the engine's settings."""
    parent = next((each for each in document.mappings() if each.path == deployment.path[:-1]), Fields(None))
    engine, actor_gpus = parent["engine_kwargs"], deployment["ray_actor_options"]["num_gpus"]
    splits = [engine[f"{kind}_parallel_size"] for kind in ("tensor", "pipeline")]
    sizes = [each.take(positive_count) for each in splits if each]
    if not sizes and actor_gpus and actor_gpus.take(quantity) >= 1:
        sizes = [math.ceil(actor_gpus.take(quantity))]
    limits = {key: engine[key].take(positive_count) for key in ENGINE_LIMITS if engine[key]}
    grace_s = deployment["graceful_shutdown_timeout_s"].take(number_of_seconds)
    return Workload(math.prod(sizes) if sizes else None, limits, grace_s=grace_s)


def write_ray_serve(settings: RayServeSettings, target: Target, spec: EnvSpec) -> Draft:
    config = without_none(**{key: getattr(settings, key) for key in KEYS})
    limit = settings.max_ongoing_requests or spec.model.service.slots
    deployment = {"name": target.name, "max_ongoing_requests": limit, "autoscaling_config": config}
    return Draft("An entry of `deployments` in your Serve config.", deployment, grace_key="graceful_shutdown_timeout_s")
