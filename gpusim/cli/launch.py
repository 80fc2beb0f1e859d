"""From a command line to one run, or to a Hydra sweep of runs."""

import argparse
import dataclasses
import functools
import sys
from pathlib import Path
from typing import NoReturn

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from gpusim import config
from gpusim.cli import commands
from gpusim.config.resume import is_resume, resumed_settings
from gpusim.errors import GpusimError
from gpusim.experiments.folders import check_is_free, settings_yaml
from gpusim.plugins import make_importable
from gpusim.settings.run import RunSettings


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise GpusimError(f"{message}; settings are written key=value, and --help lists the options")


def launch(command: str, arguments: list[str]) -> int:
    """Returns the exit status."""
    parser = _Parser(add_help=False)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--cfg", "-c", choices=["job"])
    parser.add_argument("--config-dir", "-cd")
    parser.add_argument("--multirun", "-m", action="store_true")
    options = parser.parse_intermixed_args(arguments)
    if command == "tune" and not any(override.startswith("env=") for override in options.overrides):
        options.overrides.insert(0, "env=inference")
    if options.multirun:
        _sweep(command, options.overrides, options.config_dir)
        return 0
    resumes = is_resume(options.overrides)
    if resumes and command != "train":
        raise GpusimError("only `gpusim train` can resume; remove resume=")
    settings = (resumed_settings if resumes else config.compose)(options.overrides, options.config_dir)
    if options.cfg:
        print(settings_yaml(settings), end="")
        return 0
    return _run(command, settings)


def _run(command: str, settings: RunSettings) -> int:
    if settings.device == "meta":
        raise GpusimError("device=meta holds no values, and serves tests only; use device=auto, cpu or cuda")
    return getattr(commands, command)(settings) or 0


def _sweep(command: str, overrides: list[str], config_dir: str | None) -> None:
    """Each job writes to a numbered folder under `out`. Every job's settings are checked before the first starts."""
    overrides = config.prepare(overrides, sweep=True)
    jobs = config.expand_sweep(overrides, config_dir)
    if any(job.resume for job in jobs) or len({job.out for job in jobs}) > 1:
        raise GpusimError("a sweep takes one out= and no resume=; each job gets a numbered folder under out")
    check_is_free(jobs[0])
    from gpusim.sim.services import check_env  # torch is slow to import

    for job in jobs:
        check_env(job.env)
    task = functools.update_wrapper(functools.partial(_sweep_job, command, config_dir), _sweep_job)
    callers, extra = sys.argv, [] if config_dir is None else ["--config-dir", config_dir]
    sys.argv = ["gpusim", "--multirun", *extra, *overrides]
    try:
        hydra.main(str(config.CONF_DIR), "config", version_base="1.3")(task)()
    except HydraException as error:
        raise GpusimError(config.explain(error)) from None
    finally:
        sys.argv = callers


def _sweep_job(command: str, config_dir: str | None, job: DictConfig) -> None:
    if config_dir is not None:  # a launcher may have started a new interpreter
        make_importable(config_dir)
    settings = dataclasses.replace(config.validate(job), out=HydraConfig.get().runtime.output_dir)
    try:
        _run(command, settings)
    except GpusimError as error:  # Hydra would wrap it in a traceback
        sys.exit(f"error: {error}")
    if command == "train" and not Path(str(settings.out), "summary.json").exists():
        sys.exit(0)  # a signal stopped this job, and was meant for the whole sweep
