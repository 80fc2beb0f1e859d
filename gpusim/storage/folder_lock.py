"""This module locks run folders. A folder has one writer at a time, and a new run never replaces an earlier one."""

import dataclasses
import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import filelock

from gpusim.common.errors import GpusimError, as_argument, log
from gpusim.common.files import CHECKPOINT, PARTIAL
from gpusim.settings.run import RunSettings
from gpusim.storage import folders

LOCK = ".lock"
SUPERSEDED = "superseded"


@contextmanager
def lock_run_folder(folder: Path, fix: str = "choose another out=") -> Iterator[None]:
    """Hold the folder's lock. It ends with the process, and the empty file that stays behind means nothing."""
    try:
        held = filelock.FileLock(folder / LOCK, blocking=False).acquire()
    except filelock.Timeout:
        raise GpusimError(f"another gpusim command is writing in {folder}; wait for it, or {fix}") from None
    with held:
        yield


class RunFolderLock(ExitStack):
    """This lock refuses a used folder on entry, and writes nothing until `open`, so bad input leaves no files.

    With no `out` in the settings there is no folder, unless `always_save` asks for a new one under runs/.
    """

    def __init__(self, settings: RunSettings, command: str, always_save: bool = False) -> None:
        super().__init__()
        self.settings, self.command, self.always_save = settings, command, always_save
        self.folder = None if settings.out is None else Path(settings.out).expanduser()
        self.filled, self._is_held = settings, False
        if command == "train" and os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0":
            self.folder, self.always_save = None, False  # Under torchrun, only rank 0 writes.

    def __enter__(self) -> "RunFolderLock":
        try:
            # A run that resumes here must not read its checkpoint while another writes a newer one.
            if self.folder is not None and ((self.folder / LOCK).exists() or self._resumes_in_place):
                self._acquire(self.folder)
            self._check_is_free()
        except BaseException:
            self.close()
            raise
        return self

    def open(
        self, label: str | None = None, python_workload: bool = False, filled: RunSettings | None = None
    ) -> Path | None:
        """Make the folder, and write the settings in it, or `filled`, in which their unset keys have values.

        `python_workload` says that the load is a Python function.
        """
        self.filled = filled or self.settings
        if self.folder is None and self.always_save:
            self.folder = new_folder(label or self.command)
        if self.folder is None:
            return None
        self.folder.mkdir(parents=True, exist_ok=True)
        self._acquire(self.folder)
        self._check_is_free()  # Another command may have come and gone since this one entered.
        for abandoned in self.folder.glob(PARTIAL):
            abandoned.unlink()
        folders.write_config(self.folder, self.settings, self.command, python_workload, self.filled)
        return self.folder

    def settle_on(self, settings: RunSettings, python_workload: bool, filled: RunSettings) -> None:
        """Write the settings of the fleet that the run has chosen, so that `run=` goes on with that fleet."""
        self.settings, self.filled = settings, filled
        if self.folder is not None:
            folders.write_config(self.folder, settings, self.command, python_workload, filled)

    def set_aside(self, names: tuple[str, ...]) -> None:
        """Move these files, in this order, out of the way of a run that continues in their folder."""
        if self.folder is None or not self._resumes_in_place:
            return
        if stale := [self.folder / name for name in names if (self.folder / name).exists()]:
            aside = _make_first_free(self.folder / SUPERSEDED / str(number) for number in itertools.count(1))
            for path in stale:
                path.rename(aside / path.name)
            log.warning(f"the run's earlier {', '.join(path.name for path in stale)} moved to {aside}")

    @property
    def _resumes_in_place(self) -> bool:
        resume = self.settings.resume
        return bool(resume and self.folder and Path(resume).expanduser().resolve() == self.folder.resolve())

    def _acquire(self, folder: Path) -> None:
        if not self._is_held:
            self.enter_context(lock_run_folder(folder))
            self._is_held = True

    def _check_is_free(self) -> None:
        folder = self.folder
        if folder is None or not folder.exists() or self._resumes_in_place:
            return
        if folder.is_dir() and self._is_reusable(folder):
            return
        fix = f", or continue it with {as_argument('resume', folder)}" if (folder / CHECKPOINT).exists() else ""
        raise GpusimError(f"{folder} already exists and is not an empty folder; choose another out={fix}")

    def _is_reusable(self, folder: Path) -> bool:
        """Return whether the folder is empty, or holds an unfinished run that has no result or is this same run."""
        names = {path.name for path in folder.iterdir() if path.name != LOCK and not path.match(PARTIAL)}
        if not names:
            return True
        if folders.is_finished(folder) or CHECKPOINT in names or not folders.is_run(folder):
            return False
        has_no_result = all(name == folders.CONFIG or ".tfevents." in name for name in names)
        return has_no_result or folders.holds_run(folder, self.settings, self.command)


def continued(settings: RunSettings) -> RunSettings:
    """Return the settings with `resume` set, if `out` holds this same training run and it stopped before its end."""
    if settings.out is None or settings.resume is not None:
        return settings
    folder = Path(settings.out).expanduser()
    is_stopped = (folder / CHECKPOINT).is_file() and not folders.is_finished(folder)
    if is_stopped and folders.holds_run(folder, settings, "train"):
        return dataclasses.replace(settings, resume=settings.out)
    return settings


def new_folder(label: str) -> Path:
    stem = f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    return _make_first_free(map(Path, itertools.chain([stem], (f"{stem}-{number}" for number in itertools.count(2)))))


def _make_first_free(candidates: Iterator[Path]) -> Path:
    while True:
        try:
            (folder := next(candidates)).mkdir(parents=True)
            return folder
        except FileExistsError:
            continue
