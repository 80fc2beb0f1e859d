"""Find the files that `workload.paths` names, each of which is the traffic of one service."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from gpusim.common.errors import GpusimError
from gpusim.settings.workload import WorkloadSettings

SUFFIXES = {".csv", ".tsv", ".json", ".jsonl", ".log", ".parquet"}  # A folder stands for its files of these types.
HELD_OUT = slice(2, None, 4)


def find_traces(settings: WorkloadSettings) -> dict[str, Path]:
    """Return the files by name. A name is a path below the folder that holds them all, and names are sorted."""
    files = {file for entry in settings.path_list for file in _files_of(entry)}
    if settings.services is not None:
        found = dict(_named(entry, files) for entry in settings.services)
        if len(set(found.values())) < len(settings.services):
            raise GpusimError("workload.services names a file twice; list each once")
        return found
    root = os.path.commonpath([file.parent for file in files])
    return dict(sorted((file.relative_to(root).as_posix(), file) for file in files))


def held_out(names: Sequence[str], patterns: Sequence[str] | None) -> set[str]:
    """Return the services that are scored, and never trained on."""
    if len(names) < 2:
        raise GpusimError("workload.paths has under two traces with arrivals; add more, or name one as workload.path")
    if patterns is None:
        return set(names[HELD_OUT] or names[-1:])
    chosen = set[str]()
    for pattern in patterns:
        if not (matches := {name for name in names if name == pattern or fnmatchcase(name, pattern)}):
            raise GpusimError(f"workload.held_out: no service is named {pattern}; use names such as {names[0]}")
        chosen |= matches
    if len(chosen) == len(names):
        raise GpusimError("workload.held_out leaves nothing to train on; to score every service, add split=all instead")
    return chosen


def _files_of(entry: str) -> list[Path]:
    path = Path(os.path.normpath(Path(entry).expanduser().absolute()))  # A link keeps its own name.
    if path.is_file():
        return [path]
    root = next(each for each in (path, *path.parents) if each.is_dir())  # The name of a real folder is no pattern.
    try:
        found = list(root.glob("**/*" if root == path else str(path.relative_to(root))))
    except ValueError:
        raise GpusimError(f"workload.paths: {entry} is no valid pattern; write ** as a whole folder name") from None
    files = [each for each in found if each.is_file() and (root != path or SUFFIXES & set(each.suffixes))]
    files = [each for each in files if not any(part.startswith(".") for part in each.relative_to(root).parts)]
    if not files:
        raise GpusimError(f"there is no trace at {entry}; give workload.paths a folder, a pattern or a list of files")
    return files


def _named(entry: str, files: set[Path]) -> tuple[str, Path]:
    """Return the name of an entry of `workload.services`, and its file."""
    name, *_ = endings = entry.split("|")
    for ending in endings:
        matches = sorted(file for file in files if file.as_posix().endswith(f"/{ending}"))
        if len(matches) > 1:
            raise GpusimError(f"both {matches[0]} and {matches[1]} are the service {name}; narrow workload.paths")
        if matches:
            return name, matches[0]
    raise GpusimError(f"workload.paths has no file for the service {name}; check it, or change workload.services")
