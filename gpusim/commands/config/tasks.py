"""A preset is a benchmark's task only for as long as its fleet and its load are unchanged."""

from typing import Any

from gpusim.commands.config import compose
from gpusim.settings.env import PRESET_VERSIONS
from gpusim.settings.platform import SERVICE, SERVING
from gpusim.settings.run import RunSettings

AGENTS_OWN = ("env.num_envs", "env.sampler", "env.critic")  # These keys belong to the agent, and not to the task.
HIDDEN = "_hidden"


def task_of(settings: RunSettings, has_python_workload: bool = False) -> dict[str, Any]:
    """Return the `task` of a summary. A shipped preset that was changed has no name, unless it became another."""
    preset = settings.env.preset
    if preset not in PRESET_VERSIONS:
        return {"name": preset, "version": None}
    twin = preset.removesuffix(HIDDEN) + HIDDEN * (not settings.env.regime_visible)
    name = twin if twin in PRESET_VERSIONS else preset
    shipped, ignored = _task_keys(compose([f"env={name}"])), {*AGENTS_OWN, "env.preset"}
    if shipped["workload.services"]:  # The task names its services, wherever their files lie.
        ignored.add("workload.paths")
    changed = [key for key, value in _task_keys(settings).items() if value != shipped.get(key) and key not in ignored]
    if changed := changed + ["workload"] * has_python_workload:
        return {"name": None, "version": PRESET_VERSIONS[name], "preset": name, "changed": changed}
    return {"name": name, "version": PRESET_VERSIONS[name]}


def _task_keys(settings: RunSettings) -> dict[str, object]:
    env, routing = settings.env, {}
    if env.kind in SERVING:
        env, routing = SERVICE.fill(env), {"routing": settings.eval.routing.replace("auto", SERVICE.routing)}
    groups = {"env": vars(env), "workload": vars(settings.workload), "eval": routing}
    return {f"{group}.{key}": value for group, keys in groups.items() for key, value in keys.items()}
