"""A Hydra sweep of runs, which continues where it stopped when its command is run again."""

import dataclasses
import functools
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from gpusim.cli import commands
from gpusim.cli.terminal import print_error
from gpusim.commands import config
from gpusim.commands.config.effects import require_effect
from gpusim.common.errors import GpusimError
from gpusim.common.plugins import make_importable
from gpusim.settings.run import RunSettings
from gpusim.storage import folders
from gpusim.storage.folder_lock import LOCK, lock_run_folder, new_folder

MARKER = "multirun.yaml"  # Hydra writes this file into a sweep's folder.


def sweep(command: str, overrides: list[str], config_dir: str | None) -> int:
    """Check the settings of every job, run each job in a numbered folder under `out`, and return the exit status."""
    overrides = config.prepare(overrides, sweep=True)
    jobs = config.expand_sweep(overrides, config_dir)
    require_effect(command, {each.partition("=")[0]: each for each in overrides}, jobs)
    if any(job.resume for job in jobs) or len({job.out for job in jobs}) > 1:
        raise GpusimError("a sweep takes one out= and no resume=; each job gets a numbered folder under out")
    out = None if jobs[0].out is None else Path(jobs[0].out).expanduser()
    if out is None:
        earlier = sorted(Path("runs").glob("*-sweep*"), reverse=True)
        if out := next((each for each in earlier if _has_stopped(each, command, jobs)), None):
            print(f"Continuing the sweep in {out}", file=sys.stderr)
    else:
        _check_folder(out, command, jobs)
    from gpusim.sim.services import resolve_env  # This imports torch, which is slow.

    for job in jobs:
        resolve_env(job.env)
    out = out or new_folder("sweep")
    if jobs[0].out is None:
        overrides = [*overrides, *config.prepare([f"out={out}"])]
    out.mkdir(parents=True, exist_ok=True)
    with lock_run_folder(out):
        _check_folder(out, command, jobs)  # Another sweep may have written there since the first check.
        _launch(command, overrides, config_dir)
    # A miss stops no job. The folders tell of it, since a job may have run elsewhere or in an earlier attempt.
    gated = enumerate(jobs if command in ("compare", "tune") else [])
    return max((commands.status_of(job, out / str(number)) for number, job in gated), default=0)


def _check_folder(out: Path, command: str, jobs: list[RunSettings]) -> None:
    is_empty = not out.exists() or (out.is_dir() and all(path.name == LOCK for path in out.iterdir()))
    if not is_empty and not _continues(out, command, jobs):
        raise GpusimError(f"{out} already exists and is not an empty folder; choose another out=")


def _launch(command: str, overrides: list[str], config_dir: str | None) -> None:
    task = functools.update_wrapper(functools.partial(_run_job, command, config_dir), _run_job)
    callers, extra = sys.argv, [] if config_dir is None else ["--config-dir", config_dir]
    sys.argv = ["gpusim", "--multirun", *extra, *overrides]
    try:
        hydra.main(str(config.CONF_DIR), "config", version_base="1.3")(task)()
    except HydraException as error:
        raise GpusimError(config.explain(error)) from None
    finally:
        sys.argv = callers


def _continues(out: Path, command: str, jobs: list[RunSettings]) -> bool:
    """Return whether `out` holds this same sweep, or its first jobs."""
    started = [path.parent for path in out.glob(f"*/{folders.CONFIG}")]
    return (out / MARKER).is_file() and all(
        folder.name.isdigit()
        and int(folder.name) < len(jobs)
        and folders.holds_run(folder, jobs[int(folder.name)], command)
        for folder in started
    )


def _has_stopped(out: Path, command: str, jobs: list[RunSettings]) -> bool:
    is_finished = all(folders.is_finished(out / str(number)) for number in range(len(jobs)))
    return Path(out, "0", folders.CONFIG).is_file() and not is_finished and _continues(out, command, jobs)


def _run_job(command: str, config_dir: str | None, job: DictConfig) -> None:
    """Run one job unless it is finished. Each job checks its own folder, since a launcher may requeue it."""
    if config_dir is not None:  # A launcher may have started a new interpreter.
        make_importable(config_dir)
    out = Path(HydraConfig.get().runtime.output_dir)
    settings = dataclasses.replace(config.validate(job), out=str(out))
    if folders.is_finished(out) and folders.holds_run(out, settings, command):
        print(f"{out} is already finished", file=sys.stderr)
        return
    try:
        commands.run(command, settings, [] if config_dir is None else ["--config-dir", config_dir])
    except (GpusimError, OSError) as error:  # Hydra would print a traceback for it.
        sys.exit(print_error(error))
    if command == "train" and not folders.is_finished(out):
        print("To continue the whole sweep, run its command again.", file=sys.stderr)
        sys.exit(0)  # The signal that stopped this job was meant for the whole sweep.
