"""A preset is a benchmark's task only for as long as its fleet and its load are unchanged."""

from gpusim.commands.config import compose
from gpusim.settings.env import PRESET_VERSIONS
from gpusim.settings.platform import SERVICE, SERVING
from gpusim.settings.run import RunSettings

AGENTS_OWN = ("env.num_envs", "env.sampler")  # These keys belong to the agent, and not to the task.


def changed_keys(settings: RunSettings) -> list[str]:
    """Return the keys in which the task differs from the shipped preset that it started from."""
    if settings.env.preset not in PRESET_VERSIONS:
        return []
    shipped = _task_keys(compose([f"env={settings.env.preset}"]))
    return [key for key, value in _task_keys(settings).items() if value != shipped.get(key) and key not in AGENTS_OWN]


def _task_keys(settings: RunSettings) -> dict[str, object]:
    env, routing = settings.env, {}
    if env.kind in SERVING:
        env, routing = SERVICE.fill(env), {"routing": settings.eval.routing.replace("auto", SERVICE.routing)}
    groups = {"env": vars(env), "workload": vars(settings.workload), "eval": routing}
    return {f"{group}.{key}": value for group, keys in groups.items() for key, value in keys.items()}
