"""Settings that take their fleet and traffic from an earlier run."""

from typing import Any

from gpusim.commands import config
from gpusim.common.errors import GpusimError
from gpusim.settings.run import RunSettings
from gpusim.storage.folders import UNSET, left_unset, plain_settings, stored_settings

INHERITED = (
    *("env", "workload", "slo", "eval", "rules", "tune"),
    *("seed", "assumed", "current", "current_signal", "current_in_part", "observed"),
)
_OF_MONITORING = ("env.metric_delay_s", "env.gauges")


def names_earlier_run(overrides: list[str]) -> bool:
    return any(override.startswith("run=") and override != "run=null" for override in overrides)


def settings_from_earlier(
    overrides: list[str], config_dir: str | None = None, has_workload: bool = False
) -> RunSettings:
    """Return the settings of the run that `run=` names, changed by the keys that `overrides` gives."""
    given = {key.lstrip("+"): value for key, value in config.parse_overrides(overrides).items()}
    plain = [each for each in overrides if not each.lstrip("+").startswith(("env.", "slo."))]
    asked = config.compose(plain, config_dir)  # The env and the SLO can only be checked once they are merged.
    stored = plain_settings(config.validate(stored_settings(given["run"], asked, lacks_workload=not has_workload)))
    new = plain_settings(asked)
    if "env" in given and new["env"]["kind"] != stored["env"]["kind"]:
        raise GpusimError(
            f"env={given['env']} is another kind of fleet than that of {given['run']}; remove one of them"
        )
    merged = new | {key: stored[key] for key in INHERITED}
    # A default gives way to a manifest that is named only now, and a delay follows a step that changes.
    refilled = (
        UNSET if stored["current"] is None else _OF_MONITORING * bool(given.keys() & {"env.step_s", *_OF_MONITORING})
    )
    for key in set(left_unset(given["run"])) & set(refilled):
        put(merged, key, UNSET[key])
    if "workload" in given:
        merged["workload"] |= {key: new["workload"][key] for key in ("kind", "path", "paths", "plugin")}
    for key, value in given.items():
        if key.partition(".")[0] in INHERITED and key not in ("env", "workload"):
            put(merged, key, value)
    return config.with_given(config.validate(merged), given)


def put(settings: dict[str, Any], key: str, value: Any) -> None:
    *groups, name = key.split(".")
    for group in groups:
        if not isinstance(settings.get(group), dict):
            settings[group] = {}
        settings = settings[group]
    settings[name] = value
