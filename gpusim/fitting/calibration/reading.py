"""This module reads the measurements in the benchmark files that a pattern names."""

import glob
from pathlib import Path

from gpusim.common.errors import GpusimError
from gpusim.fitting.calibration.formats import MAX_RECORDS, NO_RESULT, UnknownFormat, records_in
from gpusim.fitting.calibration.measurements import Measurements, Run
from gpusim.fitting.calibration.records import Record, Unusable

MAX_RUNS = 2000
SUFFIXES = {".json", ".jsonl", ".csv", ".tsv", ".txt", ".log", ".out"}  # In a folder, only these files are read.


def read_benchmarks(pattern: str, decimal: str | None = None, hit_rate: float | None = None) -> Measurements:
    """Read a file, a folder, or a pattern with `*`. Among several files, those of unknown formats are skipped."""
    found, skipped, seen = Measurements(), [], set[str]()
    for path in _paths(pattern):
        try:
            _read(path, decimal, hit_rate, found, seen)
        except UnknownFormat as error:
            skipped.append(f"{path} {error}")
        except GpusimError as error:
            raise GpusimError(f"{path}: {error}") from None
    if not found.runs and not found.requests:
        why = [f"{places[0]} was dropped, as {reason}" for reason, places in found.dropped.items()]
        raise GpusimError(f"{[*why, *skipped, 'there is no run'][0]}; see docs/reference/profiles.md")
    if len(found.models) > 1:
        raise GpusimError(f"the files are of several models, {', '.join(sorted(found.models)[:5])}; give those of one")
    found.notes += [f"{len(skipped)} file(s) were skipped; the first, {each}" for each in skipped[:1]]
    return found


def _paths(pattern: str) -> list[Path]:
    named = Path(pattern).expanduser()
    if named.is_dir():
        paths = {path for path in named.rglob("*") if SUFFIXES & set(map(str.lower, path.suffixes))}
    else:
        paths = {named} if named.exists() else set(map(Path, glob.glob(str(named), recursive=True)))  # noqa: PTH207
    # AIPerf saves each phase under phases/NAME/, and the measured one again beside that folder.
    phases = {path for path in paths if path.parent.parent.name == "phases" and path.parents[2] / path.name in paths}
    if not (files := sorted(path for path in paths - phases if not path.is_dir())):
        raise GpusimError(f"no file matches {pattern}; check benchmarks=")
    return files


def _read(path: Path, decimal: str | None, hit_rate: float | None, found: Measurements, seen: set[str]) -> None:
    is_known, requests_before = False, len(found.requests)
    for place, record in records_in(path, decimal):
        is_known = True
        try:
            if path.parent.name == "warmup":
                raise Unusable("it is a warm-up")
            if record.is_timed:
                _add_measured(record, hit_rate, found, seen)
        except Unusable as reason:
            found.dropped.setdefault(str(reason), []).append(f"{path}, {place}")
        else:
            found.models |= record.models()
            _add_limits(found, record.limits())
        if len(found.runs) > MAX_RUNS or len(found.requests) > MAX_RECORDS:
            fix = "give fewer, or add the column arrival_s if its rows are single requests"
            raise GpusimError(f"goes past {MAX_RUNS:,} runs or {MAX_RECORDS:,} requests; {fix}")
    if 0 < requests_before < len(found.requests):
        raise GpusimError("is a second file of single requests, with a clock of its own; give one")
    if not is_known:
        raise UnknownFormat(NO_RESULT)


def _add_measured(record: Record, hit_rate: float | None, found: Measurements, seen: set[str]) -> None:
    if not isinstance(run := record.measured(hit_rate), Run):
        found.requests.append(run)
        return
    # A run that was saved twice could be both fitted and held out. Tools print it with two decimals.
    as_printed = " ".join(f"{each:.2f}" for each in (*run[:2], run.ttft_s * 1e3, run.tpot_s * 1e3, *run[4:6]))
    if as_printed in seen and record.models() <= found.models and record.limits().items() <= found.limits.items():
        raise Unusable("it repeats another run")
    seen.add(as_printed)
    found.runs.append(run)
    note = "some runs give medians in place of means, so the profile may be a little too fast under load"
    found.notes += [note] * (record.uses_medians and note not in found.notes)


def _add_limits(found: Measurements, limits: dict[str, int]) -> None:
    for key, value in limits.items():
        if found.limits.setdefault(key, value) != value:
            raise GpusimError(f"has {key}={value}, and another run {found.limits[key]}; give the runs of one server")
