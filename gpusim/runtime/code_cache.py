"""This module caches compiled code. Loading runs that code, so the cache is private and is checked for damage."""

import atexit
import contextlib
import hashlib
import json
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path

import platformdirs

from gpusim.common.errors import log
from gpusim.common.files import atomic_write

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"
OWNER_ONLY = 0o700


def cached(source: str, build: Callable[[], bytes]) -> bytes:
    """Return the code for `source`. It is built only if the cache holds no intact copy."""
    name = hashlib.sha256(source.encode()).hexdigest()
    path = cache_folder() / f"{name}.kernel"
    with contextlib.suppress(OSError), path.open("rb") as file:
        checksum, code = file.read(hashlib.sha256().digest_size), file.read()
        if is_private(os.fstat(file.fileno())) and checksum == hashlib.sha256(name.encode() + code).digest():
            return code
    code = build()
    with contextlib.suppress(OSError), atomic_write(path, mode=0o600) as file:  # A full disk only costs a rebuild.
        file.write(hashlib.sha256(name.encode() + code).digest() + code)
    return code


def cache_folder() -> Path:
    chosen = Path(os.environ.get(VARIABLE, ""))
    is_torchs_own = chosen.match(str(Path(tempfile.gettempdir(), "torchinductor_*")))  # Torch sets the variable too.
    return _private(chosen / "gpusim" if chosen.parts and not is_torchs_own else platformdirs.user_cache_path("gpusim"))


def library_folder(name: str) -> str:
    """Return a folder for a library that keeps compiled code itself, and would crash on a damaged file."""
    return str(_checked(cache_folder() / name))


def is_private(status: os.stat_result) -> bool:
    """Return whether only this user can write the file or folder. On Windows, a user's folders are assumed private."""
    return os.name != "posix" or (status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH))


@cache
def _private(folder: Path) -> Path:
    try:
        folder.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
        if is_private(folder.stat()) and os.access(folder, os.W_OK):
            folder.chmod(OWNER_ONLY)  # Libraries make files inside it that others could otherwise write.
            return folder.resolve()
        problem = "other users can write to it, or own it"
    except OSError as error:
        problem = str(error.strerror).lower()
    log.warning(f"compiled code is not kept in {folder}, as {problem}; set {VARIABLE} to a folder of your own")
    temporary = tempfile.mkdtemp(prefix="gpusim-")
    atexit.register(shutil.rmtree, temporary, ignore_errors=True)
    return Path(temporary)


@cache
def _checked(folder: Path) -> Path:
    """Remove the files that have changed since the last run ended, and record all files when this one ends."""
    record = folder.with_suffix(".json")
    try:
        known = json.loads(record.read_bytes())
    except (OSError, ValueError):
        known = {}
    for name, checksum in _checksums(folder).items():
        if known.get(name, checksum) != checksum:
            (folder / name).unlink(missing_ok=True)
    atexit.register(_record, folder, record)
    return folder


def _record(folder: Path, record: Path) -> None:
    with contextlib.suppress(OSError), atomic_write(record, mode=0o600) as file:
        file.write(json.dumps(_checksums(folder)).encode())


def _checksums(folder: Path) -> dict[str, str]:
    checksums = {}
    for path in folder.rglob("*"):
        with contextlib.suppress(OSError):  # It is a folder, or another run has just removed it.
            checksums[str(path.relative_to(folder))] = hashlib.sha256(path.read_bytes()).hexdigest()
    return checksums
