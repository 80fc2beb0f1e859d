"""One function for each command, which runs it and prints the result. Imports are late, so bad settings fail fast."""

import dataclasses
import json
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from gpusim.commands import config
from gpusim.common.errors import GpusimError, as_argument
from gpusim.common.files import new_file
from gpusim.report.decision import decide
from gpusim.report.verdict import misses
from gpusim.settings.agent import OwnAgentSettings
from gpusim.settings.run import RunSettings
from gpusim.settings.serve import ServeSettings
from gpusim.storage.folder_lock import RunFolderLock, continued, lock_run_folder
from gpusim.storage.folders import stored_settings

if TYPE_CHECKING:
    from gpusim.commands.result import Result

LARGE_BATCH = 2**15
MISSED = 3  # the exit status under `fail_on_miss`


def run(command: str, settings: RunSettings, plugin_arguments: Sequence[str] = ()) -> int:
    """Run a command and return its exit status. A resume must repeat `plugin_arguments`, as no run names its code."""
    if settings.device == "meta":
        raise GpusimError("device=meta holds no values, and serves tests only; use device=auto, cpu or cuda")
    if command in ("train", "compare", "tune", "check"):
        with RunFolderLock(continued(settings) if command == "train" else settings, command):
            pass  # This refuses a folder that is taken, before torch is imported.
    if settings.env.num_envs > LARGE_BATCH:
        from gpusim.runtime.memory import keep_freed_memory

        keep_freed_memory()  # The process is gpusim's own here, which it is not for a library's caller.
    if command == "train":
        train(settings, plugin_arguments)
        return 0
    return globals()[command](settings) or 0


def train(settings: RunSettings, plugin_arguments: Sequence[str]) -> None:
    from gpusim.commands.train import Stopped, train

    try:
        _show(train(settings, always_save=True))
    except Stopped as stopped:
        again = [_program(), "train", as_argument("resume", stopped.folder), *map(shlex.quote, plugin_arguments)]
        print("Stopped and saved. Continue with:", *again, file=sys.stderr)


def compare(settings: RunSettings) -> int:
    from gpusim.commands.compare import compare

    _show(result := compare(settings, always_save=True))
    return status_of(settings, result.folder or Path())


def tune(settings: RunSettings) -> int:
    from gpusim.commands.tune import tune

    _show(result := tune(settings, always_save=True))
    return status_of(settings, result.folder or Path())


def status_of(settings: RunSettings, folder: Path) -> int:
    """Return the exit status of the finished run in `folder`, and say what makes it fail."""
    if not settings.fail_on_miss or not (names := misses(json.loads((folder / "summary.json").read_bytes()))):
        return 0
    print(f"{folder}: the SLO is missed by {', '.join(names)}", file=sys.stderr)
    return MISSED


def check(settings: RunSettings) -> None:
    from gpusim.commands.check import check

    result = check(settings, always_save=True)
    print(f"Report: {Path(result.folder or '', 'report.html')}", result, sep="\n")  # The keys for tune come last.


def pull(settings: RunSettings) -> None:
    from gpusim.commands.pull import pull

    print(pull(settings, always_save=True))


def calibrate(settings: RunSettings) -> None:
    from gpusim.commands.calibrate import calibrate

    print(*calibrate(settings), sep="\n")


def aggregate(settings: RunSettings) -> None:
    if settings.runs is None:
        raise GpusimError("there is nothing to aggregate; add runs=FOLDER, the out= of a sweep")
    from gpusim.commands.aggregate import aggregate, write_aggregate
    from gpusim.report.seeds import seeds_text

    results, out = aggregate(settings.runs), Path(settings.out or settings.runs).expanduser()
    write_aggregate(results, out)
    print(seeds_text(results), f"Plot: {out / 'aggregate.html'}", sep="\n")


def trace(settings: RunSettings) -> None:
    from gpusim.commands.trace import as_json, trace

    print(as_json(trace(settings)))


def serve(settings: RunSettings) -> None:
    usual = signal.signal(signal.SIGTERM, signal.default_int_handler)  # As process 1 of a pod, it would ignore it.
    try:
        with suppress(KeyboardInterrupt):
            from gpusim.commands.serve import serve

            serve(settings, print)
    finally:
        signal.signal(signal.SIGTERM, usual)


def export(settings: RunSettings) -> None:
    if settings.serve != ServeSettings():
        path = new_file(settings.out or "serve.yaml")
        from gpusim.commands.serve import export_manifests

        print(*export_manifests(settings, path), sep="\n")
        return
    if settings.run is None:
        raise GpusimError("there is nothing to export; add run=FOLDER, which `gpusim train` wrote")
    run = Path(settings.run).expanduser()
    path = new_file(settings.out or run / "policy.onnx")
    trained_with = config.validate(stored_settings(settings.run, settings) | {"device": "cpu"})
    if isinstance(trained_with.agent, OwnAgentSettings):  # The class comes from the command, never from the run.
        trained_with = dataclasses.replace(trained_with, agent=settings.agent)
    is_in_run = path.parent.resolve() == run.resolve()
    with lock_run_folder(run, "export to another folder with out=") if is_in_run else nullcontext():
        from gpusim.commands.export import export

        print(f"Wrote {path}, with the inputs {', '.join(export(settings.run, trained_with, path))}")


def record(settings: RunSettings) -> None:
    from gpusim.commands.record import record

    path, transitions = record(settings)
    print(f"Wrote {transitions:,} transitions of {settings.record.policy} to {path}")


def doctor(settings: RunSettings) -> int:
    from gpusim.commands.doctor import describe_machine, run_checks

    print(*describe_machine(), sep="\n")
    failed = False
    for verdict, name, text in run_checks(settings):
        print(f"{verdict}  {name}: {text}", flush=True)
        failed |= verdict == "FAIL"
    return int(failed)


def _program() -> str:
    """Return the command line that starts gpusim the way that it was started this time."""
    python = shlex.quote(sys.executable)
    if (processes := os.environ.get("LOCAL_WORLD_SIZE", "1")) != "1":
        return f"{python} -m torch.distributed.run --nproc-per-node={processes} -m gpusim"
    script = shutil.which("gpusim")
    return "gpusim" if script and Path(script).parent == Path(sys.executable).parent else f"{python} -m gpusim"


def _show(result: "Result | None") -> None:
    if result is not None and result.folder is not None:
        print(result)
        if "recommended" in result.summary and decide(result.summary).action == "change":
            print(f"File: {result.folder / result.summary['recommended']['file']}")
        print(f"Report: {result.folder / 'report.html'}")
