"""A run folder records the command and the settings that made it, and shows whether the run has finished."""

import copy
import dataclasses
import functools
import json
import os
from operator import attrgetter
from pathlib import Path
from typing import Any

import pydantic
import yaml

from gpusim.common.errors import GpusimError
from gpusim.common.files import CHECKPOINT, write_text
from gpusim.settings.profile import ENGINE_LIMITS, shipped_profiles
from gpusim.settings.run import RunSettings

CONFIG = "config.yaml"
CONFIG_VERSION = 2
# The user's manifest, or else a default platform, fills in these keys where they have these values.
UNSET = {"eval.routing": "auto"} | {
    f"env.{key}": None
    for key in (
        *("metric_delay_s", "gauges", "grace_s", "gpus_per_replica", "gpus_per_node", "prefix_caching"),
        *ENGINE_LIMITS,
    )
}
_FILLED = (*UNSET, "env.slots_per_gpu", "env.min_gpus", "env.max_gpus")  # It replaces these where they are assumed.
FLEET_KEYS = {
    "env": (
        "step_s",
        "cold_start_s",
        "cold_start_sigma",
        "metric_delay_s",
        "grace_s",
        "timeout_s",
        "retries",
        "replica_mtbf_s",
        "slots_per_gpu",
        "min_gpus",
        "max_gpus",
        "gpu_hour_price",
        "gpus_per_replica",
        "profile",
        "prefix_caching",
        *ENGINE_LIMITS,
        "gpus_per_node",
        "node_start_s",
        "node_idle_s",
        "reserved_gpus",
        "spot_share",
    ),
    "workload": (
        "duration_s",
        "duration_scale",
        "durations",
        "tokens_in",
        "tokens_out",
        "prefix_hit_rate",
        "arrival_cv",
    ),
    "eval": ("routing",),
}


def write_config(
    folder: Path, settings: RunSettings, command: str, python_workload: bool, filled: RunSettings | None = None
) -> None:
    """Write the run's config, with the values of `filled` for the keys that `settings` leaves unset.

    `python_workload` says that the load is a function, which settings cannot name.
    """
    head = f"format_version: {CONFIG_VERSION}\ncommand: {command}\n" + "python_workload: true\n" * python_workload
    keys = {*filled_keys(settings, filled or settings), *(left_unset(settings.resume) if settings.resume else ())}
    head += f"left_unset: [{', '.join(sorted(keys))}]\n" * bool(keys)
    plain = plain_settings(filled or settings)
    if command == "pull":  # Its files lie beside the config, so that the folder can move.
        plain["workload"]["path"], plain["observed"] = settings.workload.path, settings.observed
    write_text(folder / CONFIG, head + _as_yaml(plain))


def filled_keys(typed: RunSettings, filled: RunSettings) -> dict[str, Any]:
    """Return the values of the keys that are unset or assumed in `typed`, and not in `filled`."""
    keys = [key for key in _FILLED if _is_open(typed, key) and attrgetter(key)(filled) != UNSET.get(key)]
    return {key: attrgetter(key)(filled) for key in keys if key in UNSET or key not in filled.assumed}


def _is_open(settings: RunSettings, key: str) -> bool:
    return bool(attrgetter(key)(settings) == UNSET[key]) if key in UNSET else key in settings.assumed


def left_unset(run: str | Path) -> list[str]:
    """Return the keys whose stored values the run's command did not give."""
    stored = _read_config_file(run).get("left_unset")
    return [key for key in _FILLED if isinstance(stored, list) and key in stored]


def with_stored_fleet(settings: RunSettings, run: str | Path) -> RunSettings:
    """Return the settings with the values that the run filled in."""
    stored = read_config(run)
    values = {key: stored[group].get(name) for key in left_unset(run) for group, name in [key.split(".")]}
    return _with_values(settings, {key: value for key, value in values.items() if _is_open(settings, key)})


def _with_values(settings: RunSettings, values: dict[str, Any]) -> RunSettings:
    groups: dict[str, Any] = {}
    for group in ("env", "eval"):
        own = {key.partition(".")[2]: value for key, value in values.items() if key.startswith(f"{group}.")}
        groups[group] = dataclasses.replace(getattr(settings, group), **own)
    return dataclasses.replace(settings, **groups)


def is_finished(folder: Path) -> bool:
    """Return whether the folder has one of the files that a command writes last."""
    return any((folder / name).is_file() for name in ("summary.json", "trace.json", "pull.json"))


def is_run(folder: Path) -> bool:
    try:
        return bool(read_config(folder))
    except GpusimError:
        return False


def command_of(folder: Path) -> str | None:
    """Return the command that wrote the folder, if known. A config of 0.1.0 names none, so the other files decide."""
    if command := _read_config_file(folder).get("command"):
        return str(command)
    if (folder / CHECKPOINT).is_file() or any(folder.glob("*.tfevents.*")):
        return "train"
    if (folder / "summary.json").is_file():
        return "tune" if b'"recommended"' in (folder / "summary.json").read_bytes() else "compare"
    return None


def holds_run(folder: Path, settings: RunSettings, command: str) -> bool:
    """Return whether this command wrote `folder` with these settings, whatever it filled in for the unset keys."""

    def comparable(settings: RunSettings) -> object:
        return plain_settings(dataclasses.replace(settings, out=None, resume=None, fail_on_miss=False, assumed=()))

    try:
        stored = pydantic.TypeAdapter(RunSettings).validate_python(read_config(folder))
        settings = with_stored_fleet(settings, folder)
    except (GpusimError, ValueError):
        return False
    return comparable(stored) == comparable(settings) and command_of(folder) in (None, command)


def settings_yaml(settings: RunSettings) -> str:
    return _as_yaml(plain_settings(settings))


def _as_yaml(plain: dict[str, Any]) -> str:
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)


def plain_settings(settings: RunSettings) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(settings)))  # Tuples become lists.
    for group, key in (
        (plain["workload"], "path"),
        (plain["train"], "demonstrations"),
        (plain, "current"),
        (plain, "observed"),
        (plain["env"]["spot_trace"], "path"),
        *[(plain["env"], "profile")] * (settings.env.profile not in shipped_profiles()),
    ):
        if group[key] is not None:  # An absolute path lets the run resume from any folder.
            group[key] = str(Path(group[key]).expanduser().resolve())
    if settings.workload.paths:
        plain["workload"]["paths"] = [
            os.path.normpath(Path(each).expanduser().absolute()) for each in settings.workload.path_list
        ]
    plain["tune"]["profiles"] = [
        name if name in shipped_profiles() else str(Path(name).expanduser().resolve())
        for name in settings.tune.profiles
    ]
    return plain


def read_config(run: str | Path) -> dict[str, Any]:
    return {key: value for key, value in _read_config_file(run).items() if key not in ("command", "left_unset")}


def _read_config_file(run: str | Path) -> dict[str, Any]:
    path = Path(run).expanduser() / CONFIG
    if not path.is_file():
        raise GpusimError(f"there is no {path}; give a folder that a gpusim command wrote")
    try:
        stored = copy.deepcopy(_parsed(path.read_bytes()))
    except yaml.YAMLError:
        stored = None
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise GpusimError(f"{path} is damaged or is not a gpusim run's config; copy it again from its run folder")
    if (version := stored.pop("format_version")) not in (1, CONFIG_VERSION):
        raise GpusimError(
            f"{path} has format version {version}, and this gpusim reads up to {CONFIG_VERSION}; upgrade gpusim"
        )
    if version == 1:
        from gpusim.storage.migrations import config_from_v1  # That module loads torch.

        return config_from_v1(stored)
    if stored.get("command") == "pull":
        for group, key in ((stored.get("workload"), "path"), (stored, "observed")):
            if isinstance(group, dict) and isinstance(group.get(key), str):
                group[key] = str(path.parent / group[key])
    return stored


@functools.lru_cache(8)
def _parsed(text: bytes) -> Any:
    """A command looks at a run's config several times, and YAML is slow to parse."""
    return yaml.safe_load(text)


def changed_fleet_keys(folder: Path, settings: RunSettings) -> list[str]:
    """Return the fleet settings of the run in `folder` that differ from `settings`, each as `key=value`."""
    try:
        stored, now = read_config(folder), plain_settings(settings)
    except GpusimError:
        return []
    then = {(group, key): stored[group].get(key, now[group][key]) for group, keys in FLEET_KEYS.items() for key in keys}
    return [
        f"{group}.{key}={value}"
        for (group, key), value in then.items()
        if value != now[group][key] and (key, value) != ("gpus_per_replica", None)
    ]


def share_trained(run: str | Path, progress: dict[str, Any]) -> float:
    """Return the share of its configured length that a run has trained, or 1 if its checkpoint has no config."""
    path = Path(run).expanduser()
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).is_file():
        return 1.0
    train = read_config(folder)["train"]
    return (
        progress["seconds"] / train["max_seconds"] if train["max_seconds"] else progress["steps"] / train["total_steps"]
    )


def stored_settings(run: str, given: RunSettings, lacks_workload: bool = False) -> dict[str, Any]:
    """Return a run's settings with the plug-ins of `given`. A folder may come from anyone, so it cannot name code.

    `lacks_workload` says that the caller needs the run's load, and has no Python function for it.
    """
    stored = read_config(run)
    if stored.pop("python_workload", False) and lacks_workload:
        raise GpusimError(f"{run} was trained on a Python function; resume it with gpusim.train and the same workload=")
    workload = stored.get("workload")
    if isinstance(workload, dict) and workload.get("plugin") not in (None, given.workload.plugin):
        raise GpusimError(
            f"{run} used a workload plug-in, and a run folder never names code to run; "
            "repeat the --config-dir and the workload settings that it was trained with"
        )
    return stored | {"plugins": given.plugins}
