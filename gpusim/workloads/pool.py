"""Many services in one batch. The fit parts of those that are not held out lie end to end on one timeline."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

import numpy as np

from gpusim.common.errors import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.settings.fields import scaled
from gpusim.traces.trace import Bins
from gpusim.workloads.bursts import with_bursts
from gpusim.workloads.timeline import MAX_STEPS, Timeline, build_timeline
from gpusim.workloads.tokens import BUILT_IN, given_tokens
from gpusim.workloads.workload import Workload

LOG_BIN_S = 60.0  # In a pool, a request log stands for its rates over intervals of this length.


def serving_timeline(workload: Workload, env: EnvSettings) -> tuple[Timeline, list[str]]:
    """Return the timeline with the bursts of its arrivals, and what a reader of the results should know of it."""
    if not workload.members:
        return with_bursts(build_timeline(workload, env), workload, env.step_s)
    if env.spot_trace.path:
        raise GpusimError("a spot trace follows the clock of one load; remove it, or use workload.path")
    rates, dispersions, notes = list[np.ndarray](), [], {}
    for name, (trace, is_held_out) in workload.members.items():
        if not is_held_out:
            own = _as_rates(alone(workload, name, env), env)
            line, own_notes = serving_timeline(own, env)
            assert line.mean_rate is not None
            rates.append(line.profile[: line.fit_steps] * line.mean_rate)
            dispersions.append(
                (np.ones(line.fit_steps) if line.dispersion is None else line.dispersion)[: len(rates[-1])]
            )
            notes[name] = [*trace.warnings, *own_notes]
            if sum(map(len, rates)) > MAX_STEPS:
                raise GpusimError(f"the traces have over {MAX_STEPS:,} steps in all; raise env.step_s, or use fewer")
    joined, dispersion = np.concatenate(rates), np.concatenate(dispersions)
    mean, bounds = float(joined.mean()), np.cumsum([0, *map(len, rates)])
    line = Timeline(joined / mean, len(joined), mean, bounds=bounds)
    line = line if (dispersion == 1).all() else dataclasses.replace(line, dispersion=dispersion)
    return line, [*split_notes(workload), *merged_notes(notes)]


def alone(workload: Workload, name: str, env: EnvSettings) -> Workload:
    """Return one service as an ordinary workload, with the scale that brings it to `workload.mean_rate`."""
    settings, trace = workload.settings, workload.members[name].trace
    own = settings.for_file(trace.summary["path"])
    if settings.mean_rate is not None:
        rate = build_timeline(Workload(dataclasses.replace(own, scale=1.0), trace), env).mean_rate
        assert rate is not None
        factor = float(f"{settings.mean_rate * env.step_s / rate:.4g}")  # Four digits are easy to type again.
        own = dataclasses.replace(own, scale=scaled(settings.scale, factor))  # type: ignore[arg-type]
    return Workload(own, trace)


def split_notes(workload: Workload) -> list[str]:
    """Return the notes on files that are left out, and on those that are held out in name only."""
    members = workload.members.items()
    trained = {trace.digest: name for name, (trace, is_held_out) in members if not is_held_out}
    notes = {name: ["it has no arrivals in its fit part, and is left out"] for name in workload.left_out}
    for name, (trace, is_held_out) in members:
        if is_held_out and trace.digest in trained:
            notes[name] = [f"it is held out, but has the same traffic as {trained[trace.digest]}; remove one of them"]
    return merged_notes(notes)


def merged_notes(by_service: Mapping[str, Iterable[str]]) -> list[str]:
    """Return one note for all that differ only in their numbers, with the first service that has it."""
    alike: dict[str, dict[str, str]] = {}
    for name, notes in by_service.items():
        for note in notes:
            alike.setdefault(re.sub(r"\d[\d,.]*", "", note), {}).setdefault(name, note)
    firsts = ((*next(iter(group.items())), len(group) - 1) for group in alike.values())
    return [f"{name}{f', and likewise {more} more' * bool(more)}: {note}" for name, note, more in firsts]


def _as_rates(workload: Workload, env: EnvSettings) -> Workload:
    """Return a workload that says nothing but when requests arrive. A pool's requests have the settings' sizes."""
    from gpusim.traces.readers.burstiness import measured_cv

    settings, trace = workload.settings, workload.trace
    assert trace is not None
    if trace.requests is None and not trace.tokens:
        return workload
    line = build_timeline(Workload(dataclasses.replace(settings, scale=1.0), trace), env)
    if env.kind == "llm":
        sizes = [key for key in BUILT_IN if given_tokens(workload, line, env.step_s, key) is not None]
    else:
        sizes = ["duration_s"] * (line.log is not None and line.log.requests.durations is not None)
    if unset := [key for key in sizes if getattr(settings, key) is None]:
        raise GpusimError(f"{settings.path} has its own sizes, and a batch shares one; add workload.{unset[0]}=MEAN")
    if line.log is None or trace.requests is None:
        return workload
    times, end_s = trace.requests.times[: line.log.fit_rows], line.fit_steps * env.step_s
    edges = np.linspace(0, end_s, max(1, round(end_s / LOG_BIN_S)) + 1)
    cvs = np.full(len(edges) - 1, measured_cv(times, np.zeros_like(times[1:], bool)), float)
    rates = dataclasses.replace(trace, bins=Bins(edges, np.histogram(times, edges)[0], cvs=cvs), requests=None)
    return Workload(dataclasses.replace(settings, test_days=0.0), rates)
