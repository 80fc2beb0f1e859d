"""Read a live fleet from a Prometheus, and write a folder that `check` and `tune` take as `run=`."""

import dataclasses
import json
import shlex
from pathlib import Path
from typing import Any

import numpy as np

from gpusim.commands import config
from gpusim.common.errors import GpusimError, as_argument, log
from gpusim.common.files import write_text
from gpusim.common.progress import progress
from gpusim.settings.run import RunSettings
from gpusim.storage.folder_lock import RunFolderLock
from gpusim.traces.prometheus.measures import measure
from gpusim.traces.prometheus.source import Days, iso
from gpusim.traces.prometheus.steps import Steps, read_steps

SUMMARY, VERSION = "pull.json", 1
LOAD, HISTORY = "load.csv", "fleet.csv"
LOAD_COLUMNS = {"requests": "request_count", "tokens_in": "input_tokens", "tokens_out": "output_tokens"}
# Each of these measures becomes a key of the folder's settings, on these kinds of env, up to the key's largest value.
KEYS = {
    "cold_start_s": ("env.cold_start_s", "llm inference", 86_400),
    "cold_start_sigma": ("env.cold_start_sigma", "llm inference", 1),
    "gpus_per_replica": ("env.gpus_per_replica", "llm inference", 1024),
    "tokens_in_sigma": ("workload.tokens_in_sigma", "llm", 3),
    "tokens_out_sigma": ("workload.tokens_out_sigma", "llm", 3),
    "prefix_hit_rate": ("workload.prefix_hit_rate", "llm", 0.999),
    "kv_cache_tokens": ("env.kv_cache_tokens", "llm", 2**31),
    "duration_s": ("workload.duration_s", "inference", 1e9),
    "duration_sigma": ("workload.duration_sigma", "inference", 10),
}
# Each measure that may be missing maps to the kinds of env that need it, to its query, and to another way to give it.
NEEDED = {
    "tokens_in": ("llm", "tokens_in", "add pull.queries.tokens_in, or give tune workload.tokens_in"),
    "tokens_out": ("llm", "tokens_out", "add pull.queries.tokens_out, or give tune workload.tokens_out"),
    "duration_s": ("inference", "duration_s", "add pull.queries.duration_s, or give tune workload.duration_s"),
    "most_replicas": ("llm inference", "replicas", "add pull.queries.replicas, which `gpusim check` needs"),
    "cold_start_s": (
        "llm inference",
        "start_s",
        "it needs a pod that started in this time, and kube-state-metrics; give tune env.cold_start_s",
    ),
    "gpus_per_replica": ("llm inference", "gpus", "it needs kube-state-metrics; give tune env.gpus_per_replica"),
    "kv_cache_tokens": ("llm", "cache_config", "give calibrate the 'GPU KV cache size' in vLLM's log"),
    "arrival_cv": (
        "llm inference",
        "",
        "counters do not show it; run `gpusim trace` on a request log, and give tune workload.arrival_cv",
    ),
}


@dataclasses.dataclass(frozen=True)
class PullResult:
    """The result of `gpusim pull`. `summary` is what `pull.json` holds, and `folder` is where it was written."""

    summary: dict[str, Any]
    folder: Path | None

    def __repr__(self) -> str:
        summary, gaps = self.summary, self.summary["gaps"]
        lines = [f"Read {summary['start']} to {summary['end']}, for env={summary['env']}."]
        if gaps:
            total_min = sum(gap["length_s"] for gap in gaps) / 60
            lines.append(f"{len(gaps):,} gap(s) in the monitoring, of {total_min:,.0f} min in all, are interpolated.")
        lines += ["", "Found:", *(f"  {name:21}{value:,}" for name, value in summary["measured"].items())]
        lines += ["", "Not found:", *(f"  {name:21}{fix}" for name, fix in summary["missing"].items())]
        return "\n".join(lines + (["", f"Wrote {self.folder}. Next:", *self._next()] if self.folder else []))

    def _next(self) -> list[str]:
        """Return the next commands, with capitals for what only the user knows."""
        found, is_llm = self.summary["measured"], self.summary["env"] == "llm"
        limits = [f"calibrate.{key}={found[key]}" for key in ("kv_cache_tokens", "gpus_per_replica") if key in found]
        fleet = f"{as_argument('run', self.folder)} current=AUTOSCALER.yaml "
        fleet += "env.profile=profile.yaml" if is_llm else "env.slots_per_gpu=SLOTS"
        asked = {"duration_s": "workload.duration_s=SECONDS", "gpus_per_replica": "env.gpus_per_replica=GPUS"}
        asked |= {name: f"workload.{name}=MEAN" for name in ("tokens_in", "tokens_out")}
        fleet += "".join(f" {key}" for name, key in asked.items() if name in self.summary["missing"])
        return [
            *[f"  gpusim calibrate benchmarks=FOLDER {shlex.join([*limits, 'out=profile.yaml'])}"] * is_llm,
            *[f"  gpusim check {fleet}"] * ("most_replicas" in found),
            f"  gpusim tune {fleet} slo.p95_{'ttft' if is_llm else 'wait'}_s=SECONDS",
        ]


def pull(settings: RunSettings, always_save: bool = False) -> PullResult:
    if settings.env.preset not in ("medium", "llm", "inference"):  # The first is the default of every command.
        raise GpusimError("pull reads a fleet that serves requests; choose env=llm or env=inference, or neither")
    source = Days(settings.pull)
    with RunFolderLock(settings, "pull", always_save) as lock:
        with progress("reading") as shown:
            steps = read_steps(source, shown.advance)
            found = measure(source, steps)
        has_tokens = "tokens_in" in found and "tokens_out" in found
        kind = settings.env.kind if settings.env.preset != "medium" else "llm" if has_tokens else "inference"
        keys = _keys(found, kind)
        fleet = config.compose([f"env={kind}", *(f"{key}={value}" for key, value in keys.items())])
        lock.settings = dataclasses.replace(fleet, pull=settings.pull, out=settings.out)
        summary = _summary(source, steps, found, kind) | {"keys": keys}
        for warning in summary["warnings"]:
            log.warning(warning)
        if (folder := lock.open()) is not None:
            write_text(folder / LOAD, _csv(steps, LOAD_COLUMNS))
            if "replicas" in steps.columns:
                replicas = "replicas" if "replicas" in source.own else "ready_replicas"
                write_text(
                    folder / HISTORY, _csv(steps, {"replicas": replicas, "queue": "queue", "latency_s": "latency_s"})
                )
            write_text(folder / SUMMARY, json.dumps(summary, indent=2, allow_nan=False) + "\n")
    return PullResult(summary, folder)


def _keys(found: dict[str, float], kind: str) -> dict[str, Any]:
    """Return the keys in which the fleet differs from the preset. The files' paths are relative to the folder."""
    keys: dict[str, Any] = {"workload.path": LOAD, "workload.values": "count", "workload.gaps": "interpolate"}
    keys["workload.zeros_are_gaps"] = False  # A step in a gap has no row, so a zero was measured.
    keys |= {"observed": HISTORY} if "most_replicas" in found else {}
    keys |= {
        key: min(found[name], most) for name, (key, kinds, most) in KEYS.items() if name in found and kind in kinds
    }
    if keys.pop("workload.duration_sigma", 0) and "workload.duration_s" in keys:
        keys |= {"workload.durations": "lognormal", "workload.duration_sigma": min(found["duration_sigma"], 10)}
    gpus = round(found.get("most_replicas", 1)) * keys.get("env.gpus_per_replica", 1)
    if 2 * gpus > config.compose([f"env={kind}"]).env.gpu_limit:
        keys["env.max_gpus"] = 2 * gpus
    return keys


def _summary(source: Days, steps: Steps, found: dict[str, float], kind: str) -> dict[str, Any]:
    step_s, times = source.step_s, steps.times
    bounds = np.flatnonzero(np.diff(np.isnan(steps.columns["requests"]), prepend=False, append=False)).reshape(-1, 2)
    warnings = [f"Prometheus warned: {note}" for note in source.client.warnings]
    warnings += [f"the query for {name} failed: {error}" for name, error in source.failures.items()]
    if len(times) < 0.95 * (len(source.edges) - 1):
        days = len(times) * step_s / 86_400
        warnings.append(f"only {days:.3g} of the {source.settings.days:g} days have data, up to {iso(times[-1])}")
    return {
        "version": VERSION,
        "env": kind,
        "start": iso(times[0]),
        "end": iso(times[-1] + step_s),
        "step_s": step_s,
        "gaps": [{"start": iso(times[first]), "length_s": int(end - first) * step_s} for first, end in bounds],
        "measured": found,
        "missing": {
            name.removeprefix("most_"): f"pull.queries.{query} gave nothing" if query in source.own else fix
            for name, (kinds, query, fix) in NEEDED.items()
            if name not in found and kind in kinds
        },
        "warnings": warnings,
    }


def _csv(steps: Steps, headings: dict[str, str]) -> str:
    """Return the columns that were found. A step has a row only if the first column is known."""
    columns = {heading: steps.columns[name] for name, heading in headings.items() if name in steps.columns}
    rows = [
        [iso(time), *("" if np.isnan(value) else f"{round(value, 4):.10g}" for value in values)]
        for time, *values in zip(steps.times, *columns.values(), strict=True)
        if not np.isnan(values[0])
    ]
    return "".join(",".join(row) + "\n" for row in [["time", *columns], *rows])
