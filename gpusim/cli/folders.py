"""Run folders: a new one never replaces an earlier one, and each holds the settings that made it."""

import dataclasses
import itertools
import json
import time
from pathlib import Path
from typing import Any

import yaml

from gpusim import config
from gpusim.errors import GpusimError
from gpusim.settings.run import RunSettings

CONFIG = "config.yaml"
CONFIG_VERSION = 1
_FREE_ON_RESUME = (
    "resume",
    "out",
    "device",
    "compile",
    "split",
    "policies",
    "train.",
    "eval.",
    "slo.",
    "rules.",
    "tune.",
    "current",
)


def check_is_free(settings: RunSettings) -> None:
    if settings.out is None or _resumes_in_place(settings):
        return
    out = Path(settings.out).expanduser()
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        fix = f", or continue it with resume={out}" if (out / "checkpoint.pt").exists() else ""
        raise GpusimError(f"{out} already exists and is not an empty folder; choose another out={fix}")


def create(settings: RunSettings, label: str) -> Path:
    """Make the folder and write the settings in it."""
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
    text = f"format_version: {CONFIG_VERSION}\n{settings_yaml(settings)}"
    if _resumes_in_place(settings):
        from gpusim.files import write_text

        write_text(out / CONFIG, text)
    else:
        with (out / CONFIG).open("x", encoding="utf-8") as file:  # of two runs racing for one folder, one stops here
            file.write(text)
    return out


def settings_yaml(settings: RunSettings) -> str:
    plain = json.loads(json.dumps(dataclasses.asdict(settings)))  # tuples become lists
    for group, key in (("workload", "path"), ("train", "demonstrations")):
        if plain[group][key] is not None:
            plain[group][key] = str(Path(plain[group][key]).expanduser().resolve())
    return yaml.safe_dump(plain, sort_keys=False, allow_unicode=True)


def stored_settings(run: str) -> dict[str, Any]:
    path = Path(run).expanduser() / CONFIG
    if not path.is_file():
        raise GpusimError(f"there is no {path}; give the folder that `gpusim train` wrote")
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


def resumed_settings(overrides: list[str]) -> RunSettings:
    """A resumed run keeps its settings. Those that shape its state may be repeated, but not changed."""
    given = config.parse_overrides(overrides)
    run = str(Path(given["resume"]).parent if Path(given["resume"]).is_file() else given["resume"])
    stored = stored_settings(run)
    if any(not key.startswith(_FREE_ON_RESUME) for key in given):
        asked = yaml.safe_load(settings_yaml(config.compose(_with_groups(overrides, stored))))
        for key in given:
            if not key.startswith(_FREE_ON_RESUME) and _at(asked, key) != _at(stored, key):
                raise GpusimError(f"{key} differs from the run in {run}, and cannot change on resume; leave it out")
    for key, value in (given | {"resume": run, "out": given.get("out", run)}).items():
        if key.startswith(_FREE_ON_RESUME):
            *groups, name = key.split(".")
            node = _at(stored, ".".join(groups)) if groups else stored
            if not isinstance(node, dict):
                raise GpusimError(f"unknown setting {key}; list the settings with --cfg job")
            node[name] = value
    if "train.total_steps" in given and "train.max_seconds" not in given:
        stored["train"]["max_seconds"] = None
    return config.validate(stored)


def _with_groups(overrides: list[str], stored: dict[str, Any]) -> list[str]:
    """So that a repeated `agent.x=` is looked up in the run's own agent."""
    return (
        overrides
        if any(each.startswith("agent=") for each in overrides)
        else [f"agent={stored['agent']['name']}", *overrides]
    )


def _at(node: Any, key: str) -> Any:
    for part in key.split("."):
        node = node.get(part) if isinstance(node, dict) else None
    return node


def _resumes_in_place(settings: RunSettings) -> bool:
    if settings.resume is None or settings.out is None:
        return False
    return Path(settings.resume).expanduser().resolve() == Path(settings.out).expanduser().resolve()
