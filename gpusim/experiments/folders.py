"""Run folders: a new one never replaces an earlier one, and each holds the settings that made it."""

import dataclasses
import itertools
import json
import time
from pathlib import Path
from typing import Any

import yaml

from gpusim.errors import GpusimError
from gpusim.settings.run import RunSettings

CONFIG = "config.yaml"
CONFIG_VERSION = 1
FLEET_KEYS = {
    "env": ("step_s", "cold_start_s", "metric_delay_s", "slots_per_gpu", "min_gpus", "max_gpus", "gpu_hour_price"),
    "workload": ("duration_s", "duration_scale", "durations"),
}


def check_is_free(settings: RunSettings) -> None:
    if settings.out is None or _resumes_in_place(settings):
        return
    out = Path(settings.out).expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        fix = f", or continue it with resume={out}" if (out / "checkpoint.pt").exists() else ""
        raise GpusimError(f"{out} already exists and is not an empty folder; choose another out={fix}")


def new_file(name: str | Path) -> Path:
    if (path := Path(name).expanduser()).exists():
        raise GpusimError(f"{path} already exists; choose another out=")
    return path


def create(settings: RunSettings, label: str, python_workload: bool = False) -> Path:
    """Make the folder and write the settings in it. `python_workload`: the load is a function that they cannot name."""
    if settings.out is not None:
        out = Path(settings.out).expanduser()
        out.mkdir(parents=True, exist_ok=True)
    else:
        stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{label}"
        for out in map(Path, itertools.chain([stem], (f"{stem}-{n}" for n in itertools.count(2)))):
            try:
                out.mkdir(parents=True)
                break
            except FileExistsError:
                continue
    text = f"format_version: {CONFIG_VERSION}\n" + "python_workload: true\n" * python_workload
    text += settings_yaml(settings)
    if _resumes_in_place(settings):
        from gpusim.files import write_text

        write_text(out / CONFIG, text)
    else:
        with (out / CONFIG).open("x", encoding="utf-8") as file:  # of two runs racing for one folder, one stops here
            file.write(text)
    return out


def settings_yaml(settings: RunSettings) -> str:
    return yaml.safe_dump(plain_settings(settings), sort_keys=False, allow_unicode=True)


def plain_settings(settings: RunSettings) -> dict[str, Any]:
    plain: dict[str, Any] = json.loads(json.dumps(dataclasses.asdict(settings)))  # tuples become lists
    for group, key in (
        (plain["workload"], "path"),
        (plain["train"], "demonstrations"),
        (plain, "current"),
        (plain, "observed"),
    ):
        if group[key] is not None:  # so that the run resumes from any folder
            group[key] = str(Path(group[key]).expanduser().resolve())
    return plain


def read_config(run: str | Path) -> dict[str, Any]:
    path = Path(run).expanduser() / CONFIG
    if not path.is_file():
        raise GpusimError(f"there is no {path}; give a folder that a gpusim command wrote")
    try:
        stored = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        stored = None
    if not isinstance(stored, dict) or "format_version" not in stored:
        raise GpusimError(f"{path} is damaged or is not a gpusim run's config; copy it again from its run folder")
    if (version := stored.pop("format_version")) != CONFIG_VERSION:
        raise GpusimError(
            f"{path} has format version {version}, and this gpusim reads {CONFIG_VERSION}; upgrade gpusim"
        )
    return stored


def changed_fleet_keys(folder: Path, settings: RunSettings) -> list[str]:
    """As `key=value`: how the run in `folder`, if there is one, described its fleet where `settings` now differ."""
    try:
        stored, now = read_config(folder), plain_settings(settings)
    except GpusimError:
        return []
    then = {(group, key): stored[group].get(key, now[group][key]) for group, keys in FLEET_KEYS.items() for key in keys}
    return [f"{group}.{key}={value}" for (group, key), value in then.items() if value != now[group][key]]


def share_trained(run: str | Path, progress: dict[str, Any]) -> float:
    """From a checkpoint's progress, and the length that the settings beside it ask for. 1 if there are none."""
    path = Path(run).expanduser()
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).is_file():
        return 1.0
    train = read_config(folder)["train"]
    return (
        progress["seconds"] / train["max_seconds"] if train["max_seconds"] else progress["steps"] / train["total_steps"]
    )


def stored_settings(run: str, given: RunSettings, lacks_workload: bool = False) -> dict[str, Any]:
    """A run folder may come from anyone, so it cannot name code to run: plug-ins come from `given`, the command's.

    `lacks_workload`: the caller needs the run's load, and has no Python function for it.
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


def _resumes_in_place(settings: RunSettings) -> bool:
    if settings.resume is None or settings.out is None:
        return False
    return Path(settings.resume).expanduser().resolve() == Path(settings.out).expanduser().resolve()
