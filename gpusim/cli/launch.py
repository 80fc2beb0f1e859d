"""Turn a command line into one run, or into a Hydra sweep of runs."""

import argparse
from typing import NoReturn

from gpusim.cli import commands
from gpusim.cli.sweep import sweep
from gpusim.commands import config
from gpusim.commands.config.earlier import names_earlier_run, settings_from_earlier
from gpusim.commands.config.effects import require_effect
from gpusim.commands.config.resume import is_resume, resumed_settings
from gpusim.common.errors import GpusimError
from gpusim.settings.run import RunSettings
from gpusim.storage.folders import settings_yaml


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GpusimError(f"{message}; settings are written key=value, and --help lists the options")


def launch(command: str, arguments: list[str]) -> int:
    """Parse the command's arguments, run it, and return the exit status."""
    parser = _Parser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--multirun", "-m", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    serves = command == "serve" or (
        command == "export" and any(each.startswith("serve.") for each in options.overrides)
    )
    is_on_fleet = serves or command in ("tune", "check")
    inherits = (is_on_fleet or command == "compare") and names_earlier_run(options.overrides)
    if is_on_fleet and not inherits and not any(each.startswith("env=") for each in options.overrides):
        options.overrides.insert(0, "env=inference")
    if options.multirun:
        if serves:
            raise GpusimError("one process serves one fleet; remove --multirun")
        if inherits:
            raise GpusimError("a sweep cannot take its settings from an earlier run; give the keys in place of run=")
        return sweep(command, options.overrides, options.config_dir)
    resumes = is_resume(options.overrides)
    if resumes and command != "train":
        raise GpusimError("only `gpusim train` can resume; remove resume=")
    if inherits:  # A live fleet brings its own load.
        settings = settings_from_earlier(options.overrides, options.config_dir, has_workload=serves)
    else:
        settings = (resumed_settings if resumes else config.compose)(options.overrides, options.config_dir)
    if options.cfg:
        print(settings_yaml(settings), end="")
        return 0
    require_effect(command, config.parse_overrides(options.overrides), [settings])
    return commands.run(command, settings, _plugin_arguments(options.overrides, options.config_dir, settings))


def _plugin_arguments(overrides: list[str], config_dir: str | None, settings: RunSettings) -> list[str]:
    """Return the arguments that bring in the user's own classes and functions."""
    groups = ("plugins", "agent._target_", "buffer._target_", *(["workload"] if settings.workload.plugin else []))
    named = [each for each in overrides if each.lstrip("+").startswith(groups)]
    return named if config_dir is None else [*named, "--config-dir", config_dir]
