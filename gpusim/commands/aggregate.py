"""Group the runs of a sweep by the settings that differ, and sum each group up over its seeds."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from gpusim.commands.config import validate
from gpusim.commands.config.tasks import AGENTS_OWN, task_of
from gpusim.commands.score import NAME as SCORED
from gpusim.common.errors import GpusimError, log
from gpusim.common.files import check_version, write_text
from gpusim.evaluation.seeds import estimate
from gpusim.report import summary as summary_format
from gpusim.report.page import aggregate_page
from gpusim.report.services import RATIOS
from gpusim.storage import folders
from gpusim.storage.curve import CURVE, read_curve

VERSION = 1
CURVE_POINTS = 21
FEW_SEEDS = 5
# These keys change nothing that is being compared.
IGNORED = ("seed", "out", "resume", "device", "compile", "policies", "train.log_lines", "train.checkpoint_s")
TASK_KEYS = ("env.", "workload.")
FIRST = ("env.preset", "agent.name")  # Labels use these keys rather than keys that follow from them.


class Run(NamedTuple):
    folder: Path
    seed: int
    settings: dict[str, Any]  # the run's settings, by dotted key
    summary: dict[str, Any]
    task: str | None  # It is None if the run changed its preset.

    @property
    def agent(self) -> str | None:
        """Return the policy that the run is about: a trained agent, or one that `gpusim.score` was given."""
        return SCORED if "label" in self.summary else self.summary.get("agent")

    @property
    def best_possible(self) -> float | None:
        """Return the exact optimum, with any hidden regime made visible, if that is positive."""
        summary = self.summary  # Release 0.1.0 stored the visible optimum as the bound.
        visible = summary.get("visible_optimum", summary["bound"] if summary["scored"]["per"] == "episode" else None)
        best = summary["optimum"] or visible
        return best if best and best > 0 else None


def aggregate(folder: str | Path) -> dict[str, Any]:
    """Return what `aggregate.json` holds for the runs under `folder`."""
    root, warnings = Path(folder).expanduser(), list[str]()
    runs = list(_finished_runs(root, warnings))
    if not runs:
        raise GpusimError(f"there is no finished run in {root}; give runs= the out= folder of a sweep")
    keys, by_settings = _distinguishing_keys(runs), defaultdict(list)
    for run in runs:
        by_settings[tuple(json.dumps(run.settings.get(key)) for key in keys)].append(run)
    groups = [
        _group({key: members[0].settings.get(key) for key in keys}, _one_per_seed(members, warnings), root)
        for members in by_settings.values()
    ]
    if min(len(group["seeds"]) for group in groups) < FEW_SEEDS:
        warnings.append(f"with under {FEW_SEEDS} seeds, a bootstrap interval is too narrow; run more")
    for warning in warnings:
        log.warning(warning)
    return {"version": VERSION, "groups": groups, "across_tasks": _across_tasks(groups), "warnings": warnings}


def write_aggregate(results: dict[str, Any], out: Path) -> None:
    """Write the page and the JSON file. Both follow from the runs, so earlier ones may be replaced."""
    out.mkdir(parents=True, exist_ok=True)
    write_text(out / "aggregate.html", aggregate_page(results))
    write_text(out / "aggregate.json", json.dumps(results, indent=2, allow_nan=False) + "\n")


def _finished_runs(root: Path, warnings: list[str]) -> Iterator[Run]:
    for path in sorted(root.rglob(folders.CONFIG), key=lambda path: (len(str(path)), path)):
        if ".hydra" in path.parts:
            continue
        if not (file := path.with_name("summary.json")).is_file():
            if not folders.is_finished(path.parent):  # `gpusim trace` finishes with no summary.
                warnings.append(f"{path.parent} is unfinished, and is left out; run its sweep's command again")
            continue
        try:
            summary = json.loads(file.read_bytes())
            check_version(file, summary["version"], summary_format.VERSION)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError):
            raise GpusimError(f"{file} is damaged; copy it again, or move its run out of {root}") from None
        stored = folders.read_config(path.parent)
        has_python_workload = bool(stored.pop("python_workload", None))
        settings = dict(_flattened(folders.plain_settings(valid := validate(stored))))  # Validation adds new keys.
        compared = {key: value for key, value in settings.items() if key not in IGNORED}
        task, version = task_of(valid, has_python_workload), (summary.get("task") or {}).get("version", 1)
        if changed := ", ".join(task.get("changed", ())):
            warning = f"runs that change {changed} are not the benchmark's task {task['preset']}"
            warnings += [warning] * (warning not in warnings)
        compared |= {"env.preset": task.get("preset", task["name"]), "env.version": version}
        if task["name"]:  # A task's files may lie anywhere.
            compared["workload.paths"] = None
        if "label" in summary:  # The second key keeps a label apart from an agent of gpusim's with the same name.
            compared |= {"agent.name": summary["label"], "agent.is_external": True}
        yield Run(path.parent, settings["seed"], compared, summary, task["name"])


def _flattened(node: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in node.items():
        if isinstance(value, dict) and set(value) != {"low", "high"}:
            yield from _flattened(value, prefix if key == "plugin" else f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _distinguishing_keys(runs: list[Run]) -> list[str]:
    """Return enough keys to tell all settings apart, without keys that follow from others, as a preset's rate does."""
    chosen: list[str] = []

    def count_groups(keys: list[str]) -> int:
        return len({json.dumps([run.settings.get(key) for key in keys]) for run in runs})

    for key in dict.fromkeys([*FIRST, *(key for run in runs for key in run.settings)]):
        if count_groups([*chosen, key]) > count_groups(chosen):
            chosen.append(key)
    return chosen


def _one_per_seed(runs: list[Run], warnings: list[str]) -> list[Run]:
    kept: dict[int, Run] = {}
    for run in runs:
        if kept.setdefault(run.seed, run) is not run:
            warnings.append(f"{run.folder} repeats the settings and seed of {kept[run.seed].folder}, and is left out")
    return [kept[seed] for seed in sorted(kept)]


def _group(settings: dict[str, Any], runs: list[Run], root: Path) -> dict[str, Any]:
    best, agent, policies = runs[0].best_possible, runs[0].agent, {}
    for name in runs[0].summary["policies"]:
        if all(name in run.summary["policies"] for run in runs):
            returns = [run.summary["policies"][name]["return_mean"] for run in runs]
            shares = None if best is None else _statistics([each / best for each in returns])
            policies[name] = {"return": _statistics(returns), "share_of_optimum": shares}
            policies[name] |= _over_services([run.summary["policies"][name] for run in runs])
    return {
        "settings": settings,
        "task": runs[0].task,
        "seeds": [run.seed for run in runs],
        "runs": [str(run.folder.relative_to(root)) for run in runs],
        "agent": agent,
        "policies": policies,
        "curve": _curve(runs, best),
    }


def _over_services(by_seed: list[dict[str, Any]]) -> dict[str, Any]:
    """Return the statistics of each median and worst ratio that every seed has."""
    return {
        key: {each: _statistics([metrics[key][each] for metrics in by_seed]) for each in ("median", "worst")}
        for key in RATIOS
        if all(metrics.get(key) for metrics in by_seed)
    }


def _statistics(scores: list[float]) -> dict[str, Any]:
    return estimate([scores])._asdict() | {"median": float(np.median(scores)), "scores": scores}


def _curve(runs: list[Run], best: float | None) -> list[dict[str, Any]]:
    """Return the validation curve up to the end of the shortest run, in shares of the optimum or else in returns."""
    curves = [read_curve(run.folder / CURVE) for run in runs if (run.folder / CURVE).is_file()]
    if len(curves) < len(runs) or not all(curves):
        return []
    steps = np.linspace(0, min(curve[-1]["steps"] for curve in curves), CURVE_POINTS)
    columns = [[[point[name] for point in curve] for name in ("steps", "return_mean")] for curve in curves]
    scores = np.array([np.interp(steps, at, returns) for at, returns in columns]) / (best or 1.0)
    return [{"steps": round(step), **estimate([at])._asdict()} for step, at in zip(steps, scores.T, strict=True)]


def _across_tasks(groups: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Pool the shares of the optimum over all tasks, for each agent that ran on every task."""

    def part(group: dict[str, Any], of_task: bool) -> str:
        settings = group["settings"].items()
        return json.dumps({k: v for k, v in settings if (k.startswith(TASK_KEYS) and k not in AGENTS_OWN) == of_task})

    # Runs over many services have ratios in place of an optimum, and are reported apart.
    groups = [each for each in groups if not any(RATIOS.keys() & metrics for metrics in each["policies"].values())]
    tasks, by_agent = {part(group, True) for group in groups}, defaultdict(list)
    for group in groups:
        if group["agent"] and (shares := group["policies"][group["agent"]]["share_of_optimum"]):
            by_agent[part(group, False), group["agent"]].append(shares["scores"])
    return [
        {
            "settings": json.loads(own),
            "agent": agent,
            "tasks": len(tasks),
            "share_of_optimum": estimate(scores)._asdict(),
        }
        for (own, agent), scores in by_agent.items()
        if len(scores) == len(tasks) > 1
    ]
