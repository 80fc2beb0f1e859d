"""This module saves checkpoints, and loads them without running any code from them."""

import io
import zipfile
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from gpusim.common.errors import GpusimError
from gpusim.common.files import CHECKPOINT, atomic_write, check_version
from gpusim.storage.migrations import checkpoint_from_v1

CHECKPOINT_FORMAT = "gpusim-checkpoint"
CHECKPOINT_VERSION = 2


def save_checkpoint(run: Path, contents: dict[str, Any]) -> None:
    with atomic_write(run / CHECKPOINT) as file:
        try:
            torch.save({"format": CHECKPOINT_FORMAT, "version": CHECKPOINT_VERSION, **contents}, file)
        except RuntimeError as error:  # On a full disk, torch fails again as it closes the archive.
            raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def policy_alone(saved: dict[str, Any]) -> bytes:
    """Return a checkpoint that holds only the policy. A weight is copied, since it may be a view of a larger tensor."""
    policy = tree_map_only(torch.Tensor, torch.clone, saved["policy"])
    torch.save({"format": CHECKPOINT_FORMAT, "version": CHECKPOINT_VERSION, "policy": policy}, file := io.BytesIO())
    return file.getvalue()


def load_checkpoint(run: str | Path) -> dict[str, Any]:
    """Load the checkpoint at `run`, which is a run folder or the file itself. Tensors come back on the CPU."""
    path = Path(run).expanduser()
    path = path / CHECKPOINT if path.is_dir() else path
    if not path.is_file():
        raise GpusimError(f"there is no checkpoint at {path}; give the folder that `gpusim train` wrote")
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch.load does not check the checksums.
    except Exception:  # Damage surfaces as any of half a dozen types.
        intact = False
    if not intact:
        raise GpusimError(f"{path} is truncated, damaged or not a checkpoint; copy it again from its run folder")
    try:
        contents = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # The file holds objects other than tensors and plain data.
        contents = None
    if not isinstance(contents, dict) or contents.get("format") != CHECKPOINT_FORMAT:
        raise GpusimError(f"{path} is not a gpusim checkpoint; give the folder that `gpusim train` wrote")
    check_version(path, contents.get("version"), CHECKPOINT_VERSION)
    return checkpoint_from_v1(contents) if contents["version"] == 1 else contents
