"""The settings of a resumed run."""

import copy
import json
import re
from dataclasses import replace
from operator import attrgetter
from pathlib import Path
from typing import Any

from gpusim.commands import config
from gpusim.commands.config.earlier import put
from gpusim.commands.config.messages import all_keys
from gpusim.common.errors import GpusimError
from gpusim.settings.agent import BPTTSettings
from gpusim.settings.run import EvalSettings, RunSettings, SloSettings
from gpusim.settings.workload import EVERY_ROW, READING_KEYS
from gpusim.storage.folders import command_of, plain_settings, stored_settings, with_stored_fleet

_OF_EVAL = tuple(f"eval.{key}" for key in vars(EvalSettings()) if key != "routing")  # Agents train with the routing.
_SCORING = ("split", "policies", "current", *_OF_EVAL, "slo.", "rules.", "tune.")
# These keys may change, because the checkpoint tells if the trace is the same.
_FINDING_THE_TRACE = tuple(
    f"workload.{key}" for key in READING_KEYS - {"tokens_in_per_s", "tokens_out_per_s", "arrival_cv_column"}
)
_OBJECTIVE = (*(f"slo.{key}" for key in vars(SloSettings())), "tune.margin", "tune.confidence")
_FREE_ON_RESUME = ("resume", "out", "device", "compile", "train.", *_SCORING, *_FINDING_THE_TRACE)


def is_resume(overrides: list[str]) -> bool:
    return any(override.startswith("resume=") and override != "resume=null" for override in overrides)


def resumed_settings(overrides: list[str], config_dir: str | None = None, has_workload: bool = False) -> RunSettings:
    """Return the stored settings of a resumed run. Those that shape its state may be repeated, but not changed."""
    given = config.parse_overrides(overrides)
    named = Path(given["resume"]).expanduser()
    run = str(named.parent if named.is_file() else named)
    of_plugins = [each for each in overrides if each.lstrip("+").startswith(("workload", "plugins"))]
    stored = stored_settings(run, config.compose(of_plugins, config_dir), lacks_workload=not has_workload)
    if (command := command_of(Path(run))) != "train":
        wrote = f"is from `gpusim {command}`" if command else "holds no training"
        raise GpusimError(f"{run} {wrote}, and only training resumes; run the command that wrote it again")
    if isinstance(load := stored.get("workload"), dict) and load.get("path") and "where" not in load:
        load |= {"where": EVERY_ROW, "id_column": "none"}  # The releases without these keys counted every row.
    stored = plain_settings(trained := config.validate(stored))  # Validation adds the keys of later releases.
    _require_named(run, stored, _named_targets(given, config_dir))
    given = {key: value for key, value in given.items() if not key.startswith("plugins")}
    if given.get("workload") == stored["workload"]["kind"] == "trace":  # workload.path implies this choice.
        del given["workload"]
    if fixed := [key for key in given if not key.startswith(_FREE_ON_RESUME)]:
        own_agent = [] if "agent" in given or "plugin" in stored["agent"] else [f"agent={stored['agent']['name']}"]
        # Without env=, a key of the env is read beside the run's others, which it may need.
        of_env = {key: given[key] for key in fixed if key.startswith("env.") and "env" not in given}
        others = [each for each in overrides if each.partition("=")[0] not in of_env]
        asked = plain_settings(with_stored_fleet(config.compose([*own_agent, *others], config_dir), run))
        asked["env"]["preset"] = stored["env"]["preset"]  # The name changes nothing, and 0.1.0 did not store it.
        if "agent.constrained" not in given and "constrained" in asked["agent"].keys() & stored["agent"]:
            asked["agent"]["constrained"] = stored["agent"]["constrained"]  # The run may predate the default.
        for key in fixed:
            if _at(_with_key(stored, key, of_env[key]) if key in of_env else asked, key) != (then := _at(stored, key)):
                has = "differs from" if isinstance(then, dict) else f"is {json.dumps(then)} in"
                raise GpusimError(f"{key} {has} the run in {run}, and cannot change on resume; leave it out")
    for key, value in (given | {"resume": run, "out": given.get("out", run)}).items():
        if key.startswith(_FREE_ON_RESUME):
            *groups, name = key.split(".")
            node = _at(stored, ".".join(groups)) if groups else stored
            if not isinstance(node, dict):
                raise GpusimError(f"unknown setting {key}; list the settings with --cfg job")
            node[name] = value
    if "train.total_steps" in given and "train.max_seconds" not in given:
        stored["train"]["max_seconds"] = None
    trace = stored["workload"]["path"]
    if trace and not has_workload and not Path(trace).expanduser().exists():
        raise GpusimError(f"the run's trace is not at {trace}; add workload.path=FILE, with the place it has moved to")
    return _with_same_objective(config.validate(stored), trained, run)


def _with_same_objective(settings: RunSettings, trained: RunSettings, run: str) -> RunSettings:
    """Keep the SLO that an agent learns to meet. Any other run may be judged by a new one, and does not learn it."""
    if not trained.learns_slo:
        if settings.learns_slo and isinstance(agent := settings.agent, BPTTSettings):
            return replace(settings, agent=replace(agent, constrained=False))
        return settings
    for key in _OBJECTIVE:
        if attrgetter(key)(settings) != (then := attrgetter(key)(trained)):
            raise GpusimError(
                f"the agent in {run} learns to meet its SLO with {key}={json.dumps(then)}, which cannot change on "
                "resume; leave it out, or score the run with `gpusim compare`"
            )
    return settings


def _with_key(stored: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return the stored settings with this key as a run would store it, or as it was typed if it does not fit."""
    put(changed := copy.deepcopy(stored), key, value)
    try:
        return plain_settings(config.validate(changed))
    except GpusimError:
        if key not in all_keys():
            raise
        return changed


def _at(node: Any, key: str) -> Any:
    """Return the value of a dotted key, which may be an argument of a plug-in, or None if there is none."""
    for part in key.split("."):
        node = node.get(part, (node.get("plugin") or {}).get(part)) if isinstance(node, dict) else None
    return node


def _named_targets(given: dict[str, Any], config_dir: str | None) -> set[str]:
    """Return the classes that the command names, either in its own keys or in a file of its config folders."""
    targets = {str(value) for key, value in given.items() if key.endswith("._target_")}
    for folder in (config.CONF_DIR, Path(config_dir or config.CONF_DIR)):
        for path in (path for group in ("agent", "buffer") for path in Path(folder, group).glob("*.yaml")):
            targets |= set(re.findall(r"_target_['\"]?:\s*['\"]?([\w.:]+)", path.read_text(errors="replace")))
    return targets


def _require_named(run: str, stored: dict[str, Any], named: set[str]) -> None:
    for group in ("agent", "buffer"):
        if (plugin := stored[group].get("plugin")) and plugin["_target_"] not in named:
            raise GpusimError(
                f"{run} used the {group} {plugin['_target_']}, and a run folder never names code to run; "
                f"repeat the --config-dir or the {group}._target_ that it was trained with"
            )
