"""Writing files so that a crash loses nothing, and reading checkpoints so that they run no code."""

import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch

from gpusim.errors import GpusimError
from gpusim.migrations import checkpoint_from_v1

CHECKPOINT = "checkpoint.pt"
CHECKPOINT_FORMAT = "gpusim-checkpoint"
CHECKPOINT_VERSION = 2


@contextmanager
def atomic_write(path: Path) -> Iterator[IO[bytes]]:
    """At every moment `path` holds either the whole old file or the whole new one."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())


def check_version(path: Path | str, found: Any, supported: int) -> None:
    if not isinstance(found, int) or not 1 <= found <= supported:
        raise GpusimError(f"{path} has format version {found}, and this gpusim reads up to {supported}; upgrade gpusim")


def save_checkpoint(run: Path, contents: dict[str, Any]) -> None:
    with atomic_write(run / CHECKPOINT) as file:
        torch.save({"format": CHECKPOINT_FORMAT, "version": CHECKPOINT_VERSION, **contents}, file)


def load_checkpoint(run: str | Path) -> dict[str, Any]:
    """`run` is a run folder or the checkpoint in it. Tensors come back on the CPU."""
    path = Path(run).expanduser()
    path = path / CHECKPOINT if path.is_dir() else path
    if not path.is_file():
        raise GpusimError(f"there is no checkpoint at {path}; give the folder that `gpusim train` wrote")
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch.load does not check the checksums
    except Exception:  # damage surfaces as any of half a dozen types
        intact = False
    if not intact:
        raise GpusimError(f"{path} is truncated, damaged or not a checkpoint; copy it again from its run folder")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # it holds objects other than tensors and plain data
        contents = None
    if not isinstance(contents, dict) or contents.get("format") != CHECKPOINT_FORMAT:
        raise GpusimError(f"{path} is not a gpusim checkpoint; give the folder that `gpusim train` wrote")
    check_version(path, contents.get("version"), CHECKPOINT_VERSION)
    return checkpoint_from_v1(contents) if contents["version"] == 1 else contents
