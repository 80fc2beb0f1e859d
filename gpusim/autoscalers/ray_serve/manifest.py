"""This module reads and writes Ray Serve's `autoscaling_config`."""

import dataclasses
import math
from functools import partial

from gpusim.autoscalers.manifests.fields import Fields, without_none
from gpusim.autoscalers.manifests.found import Edits, Found, Match, changed
from gpusim.autoscalers.manifests.metrics import MetricReader
from gpusim.autoscalers.manifests.target import Draft, Target
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import RayServeSettings
from gpusim.sim.spec import EnvSpec

KEYS = [field.name for field in dataclasses.fields(RayServeSettings) if field.name != "max_ongoing_requests"]
OLD_TARGET = "target_num_ongoing_requests_per_replica"
DEFAULT_MAX_ONGOING = 5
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
    if config["policy"]:
        raise GpusimError("a custom autoscaling policy is not simulated; remove `policy` to simulate Ray's default one")
    values = {"min_replicas": 1, "max_replicas": 100 if is_preset else 1, "target_ongoing_requests": 2}
    for key in KEYS:
        for spelling in (*_OLDER_NAMES.get(key, ()), key):
            values |= without_none(**{key: config[spelling].take()})
    # Ray Serve LLM lifts the limit, and a pasted `autoscaling_config` alone does not show it.
    limit = deployment["max_ongoing_requests"].take() or (DEFAULT_MAX_ONGOING if deployment["name"] else None)
    limit = deployment["max_ongoing_requests"].node if deployment.path[-1] == "deployment_config" else limit
    rule = RayServeSettings(max_ongoing_requests=limit, **values)  # type: ignore[arg-type]

    notes = []
    if config[OLD_TARGET].take() is not None and not config["target_ongoing_requests"]:
        notes.append(f"Ray 2.61 ignores {OLD_TARGET} and uses 2, and so does gpusim; rename it target_ongoing_requests")
    # An entry of `llm_configs` holds both the deployment and the engine's parallel sizes.
    parent = next((each for each in document.mappings() if each.path == deployment.path[:-1]), None)
    splits = [parent["engine_kwargs"][f"{kind}_parallel_size"] for kind in ("tensor", "pipeline")] if parent else []
    sizes = [each.take(int) for each in splits if each]
    if min(sizes, default=1) < 1:
        raise GpusimError("a parallel size in engine_kwargs is below 1; correct it")

    def edits(tuned: RayServeSettings) -> Edits:
        paths = {key: config[key].path for key in KEYS}
        found = changed(rule, tuned, paths, lambda value: value if value % 1 else int(value))
        if (initial := config["initial_replicas"]) and initial.take(int) < (tuned.min_replicas or 0):
            found[initial.path] = tuned.min_replicas  # Ray refuses to start with fewer than the minimum.
        return found

    return Found(rule, edits, notes=notes, first_step=FIRST_STEP, replica_gpus=math.prod(sizes) if sizes else None)


def write_ray_serve(settings: RayServeSettings, target: Target, spec: EnvSpec) -> Draft:
    config = without_none(**{key: getattr(settings, key) for key in KEYS})
    limit = settings.max_ongoing_requests or spec.model.service.slots
    deployment = {"name": target.name, "max_ongoing_requests": limit, "autoscaling_config": config}
    return Draft("An entry of `deployments` in your Serve config.", deployment)
