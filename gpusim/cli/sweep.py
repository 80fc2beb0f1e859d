"""A Hydra sweep of runs, which continues where it stopped when its command is run again."""

import dataclasses
import functools
import json
import sys
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from omegaconf import DictConfig

from gpusim import config
from gpusim.cli import commands
from gpusim.errors import GpusimError
from gpusim.experiments import folders
from gpusim.plugins import make_importable
from gpusim.settings.run import RunSettings

MARKER = "multirun.yaml"  # which Hydra writes into a sweep's folder


def sweep(command: str, overrides: list[str], config_dir: str | None) -> None:
    """Each job writes to a numbered folder under `out`. Every job's settings are checked before the first starts."""
    overrides = config.prepare(overrides, sweep=True)
    jobs = config.expand_sweep(overrides, config_dir)
    if any(job.resume for job in jobs) or len({job.out for job in jobs}) > 1:
        raise GpusimError("a sweep takes one out= and no resume=; each job gets a numbered folder under out")
    if jobs[0].out is None:
        earlier = sorted(Path("runs").glob("*-sweep"), reverse=True)
        if stopped := next((each for each in earlier if _has_stopped(each, command, jobs)), None):
            print(f"Continuing the sweep in {stopped}", file=sys.stderr)
            overrides = [*overrides, f"out={stopped}"]
    elif not _continues(Path(jobs[0].out).expanduser(), command, jobs):
        folders.check_is_free(jobs[0])
    from gpusim.sim.services import check_env  # torch is slow to import

    for job in jobs:
        check_env(job.env)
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
    """Whether `out` holds this same sweep, or the first jobs of it."""
    started = [path.parent for path in out.glob(f"*/{folders.CONFIG}")]
    return (out / MARKER).is_file() and all(
        folder.name.isdigit() and int(folder.name) < len(jobs) and _is_job(folder, command, jobs[int(folder.name)])
        for folder in started
    )


def _has_stopped(out: Path, command: str, jobs: list[RunSettings]) -> bool:
    is_finished = all(Path(out, str(number), "summary.json").is_file() for number in range(len(jobs)))
    return Path(out, "0", folders.CONFIG).is_file() and not is_finished and _continues(out, command, jobs)


def _is_job(folder: Path, command: str, job: RunSettings) -> bool:
    def comparable(settings: RunSettings) -> object:
        return folders.plain_settings(dataclasses.replace(settings, out=None, resume=None))

    try:
        stored = config.validate(folders.read_config(folder))
    except GpusimError:
        return False
    return comparable(stored) == comparable(job) and _command_of(folder) in (None, command)


def _command_of(folder: Path) -> str | None:
    if (folder / "checkpoint.pt").is_file():
        return "train"
    if (folder / "summary.json").is_file():
        return "tune" if "recommended" in json.loads((folder / "summary.json").read_bytes()) else "compare"
    return None


def _run_job(command: str, config_dir: str | None, job: DictConfig) -> None:
    """A launcher may requeue a job by itself, so each looks at its own folder."""
    if config_dir is not None:  # a launcher may have started a new interpreter
        make_importable(config_dir)
    out = Path(HydraConfig.get().runtime.output_dir)
    settings = dataclasses.replace(config.validate(job), out=str(out))
    if (out / folders.CONFIG).is_file() and _is_job(out, command, settings):
        if (out / "summary.json").is_file():
            print(f"{out} is already finished", file=sys.stderr)
            return
        settings = dataclasses.replace(settings, resume=str(out))  # only `train` has anything to restore
    try:
        commands.run(command, settings)
    except GpusimError as error:  # Hydra would wrap it in a traceback
        sys.exit(f"error: {error}")
    if command == "train" and not (out / "summary.json").exists():
        print("To continue the whole sweep, run its command again.", file=sys.stderr)
        sys.exit(0)  # a signal stopped this job, and was meant for the whole sweep
