"""This module reads the measurements in the benchmark files that a pattern names."""

import glob
import math
from collections.abc import Iterator
from pathlib import Path

from gpusim.common.errors import GpusimError
from gpusim.fitting.calibration import tools
from gpusim.fitting.calibration.measurements import Measurements, Run
from gpusim.traces.readers.delimited import delimited_table
from gpusim.traces.readers.findings import ROW, Findings
from gpusim.traces.readers.formats import is_json, open_lines
from gpusim.traces.readers.json_values import json_values
from gpusim.traces.readers.lines import Lines
from gpusim.traces.readers.names import words
from gpusim.traces.readers.numbers import Numbers
from gpusim.traces.readers.rows import load
from gpusim.traces.readers.table import listed

MAX_RECORDS = 1_000_000
SUFFIXES = {".json", ".jsonl", ".csv", ".tsv"}  # In a folder, only files with these suffixes are read.
Records = Iterator[tuple[str, tools.Record]]  # Each record comes with its place in the file.


def read_benchmarks(pattern: str, decimal: str | None = None) -> Measurements:
    """Read a file, a folder, or a pattern with `*`. Among several files, those of unknown formats are skipped."""
    paths, found, skipped = _paths(pattern), Measurements(), []
    for path in paths:
        try:
            _read(path, decimal, found)
        except _UnknownFormat as error:
            skipped.append(f"{path} {error}")
    if not found.runs and not found.requests:
        why = [f"{places[0]} was dropped, as {reason}" for reason, places in found.dropped.items()]
        raise GpusimError(f"{[*why, *skipped, 'there is no run'][0]}; see docs/reference/profiles.md")
    if len(found.models) > 1:
        raise GpusimError(f"the files are of several models, {listed(sorted(found.models))}; give those of one")
    found.notes += [f"{each}, and was skipped" for each in skipped]
    return found


class _UnknownFormat(Exception):
    pass


def _paths(pattern: str) -> list[Path]:
    named = Path(pattern).expanduser()
    if named.is_dir():
        paths = [path for path in named.rglob("*") if SUFFIXES & set(path.suffixes)]
    else:
        paths = [named] if named.exists() else list(map(Path, glob.glob(str(named), recursive=True)))  # noqa: PTH207
    if not (paths := sorted(path for path in paths if not path.is_dir())):
        raise GpusimError(f"no file matches {pattern}; check benchmarks=")
    return paths


def _read(path: Path, decimal: str | None, found: Measurements) -> None:
    is_known, requests_before = False, len(found.requests)
    with open_lines(path) as lines:
        for place, record in _json_records(lines) if is_json(lines) else _table_records(lines, decimal):
            try:
                measured, model = list(tools.measured_in(record)), tools.model_in(record)
            except (KeyError, TypeError, AttributeError, ValueError, IndexError):
                raise GpusimError(f"{place} lacks keys of its tool's format; export it again") from None
            if measured or "engine_kwargs" in record:
                is_known = True
                found.models |= {model} if model else set()
                _add_limits(found, tools.limits_in(record))
            for index, each in enumerate(measured, 1):
                if fault := each.fault():
                    where = f"run {index}" if len(measured) > 1 else place
                    found.dropped.setdefault(fault, []).append(f"{path}, {where}")
                elif isinstance(each, Run):
                    found.runs.append(each)
                else:
                    found.requests.append(each)
            if len(found.runs) + len(found.requests) > MAX_RECORDS:
                raise GpusimError(f"has over {MAX_RECORDS:,} runs or requests; give fewer")
        if 0 < requests_before < len(found.requests):
            raise GpusimError("is a second file of single requests, with a clock of its own; give one")
    if not is_known:
        raise _UnknownFormat("holds no result of vllm bench serve, GuideLLM or AIPerf")


def _add_limits(found: Measurements, limits: dict[str, int]) -> None:
    for key, value in limits.items():
        if found.limits.setdefault(key, value) != value:
            raise GpusimError(f"has {key}={value}, and another run {found.limits[key]}; give the runs of one server")


def _json_records(lines: Lines) -> Records:
    records = (value for value in json_values(lines) if isinstance(value, dict))
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _table_records(lines: Lines, decimal: str | None) -> Records:
    findings = Findings()
    try:
        table = delimited_table(lines, findings)
    except GpusimError:
        raise _UnknownFormat("is neither JSON nor a table of numbers") from None
    names = {key: name for name in table.names if (key := "_".join(words(name))) in tools.TABLE_COLUMNS}
    missing = [key for key in ("input_tokens", "output_tokens", "ttft_ms", "tpot_ms") if key not in names]
    missing += ["request_rate or concurrency"] * names.keys().isdisjoint({"request_rate", "concurrency", "arrival_s"})
    if missing:
        raise _UnknownFormat(f"has no column {', '.join(missing)}")
    rows = load(table, {key: Numbers(table, name, decimal) for key, name in names.items()}, findings)
    for index, row in enumerate(rows.pop(ROW)):
        cells = {key: float(values[index]) for key, values in rows.items()}
        yield f"row {row}", {key: value for key, value in cells.items() if not math.isnan(value) or key == "ttft_ms"}
