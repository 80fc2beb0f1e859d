"""This module writes files so that a crash, a full disk or a second writer loses nothing."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from gpusim.common.errors import GpusimError

CHECKPOINT = "checkpoint.pt"
PARTIAL = ".*.partial"  # This pattern names the files that are still being written.
ANYONE = 0o666  # The umask narrows these permissions.


@contextmanager
def atomic_write(path: Path, is_new: bool = False, mode: int = ANYONE) -> Iterator[IO[bytes]]:
    """Write so that `path` always holds the whole old file or the whole new one. `is_new` forbids replacing a file."""
    partial = path.with_name(PARTIAL.replace("*", secrets.token_hex(8)))
    try:
        with open(partial, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if is_new:
            _link_new(partial, path)
        else:
            partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str, mode: int = ANYONE) -> None:
    with atomic_write(path, mode=mode) as file:
        file.write(text.encode())


def mode_for_copy(path: Path) -> int:
    """Return permissions under which a copy is no more readable than the file, wherever the copy lies.

    The copy may belong to another group. So unless everyone can reach and read the file, only the owner can read it.
    """
    mode, readers, searchers = path.stat().st_mode, stat.S_IRGRP | stat.S_IROTH, stat.S_IXGRP | stat.S_IXOTH
    is_reachable = all(folder.stat().st_mode & searchers == searchers for folder in path.resolve().parents)
    return mode & ANYONE if is_reachable and mode & readers == readers else stat.S_IRUSR | mode & stat.S_IWUSR


def new_file(name: str | Path) -> Path:
    if (path := Path(name).expanduser()).exists():
        raise GpusimError(f"{path} already exists; choose another out=")
    return path


def check_version(path: Path | str, found: Any, supported: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= supported:
        raise GpusimError(f"{path} has format version {found}, and this gpusim reads up to {supported}; upgrade gpusim")


def _link_new(partial: Path, path: Path) -> None:
    try:
        path.hardlink_to(partial)  # Unlike a rename, this fails if the name is taken.
    except OSError:  # The name is taken, or the file system has no links.
        partial.replace(new_file(path))
