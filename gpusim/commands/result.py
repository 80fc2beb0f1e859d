"""The result that a command returns, and the run folder that is written from it."""

import dataclasses
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from gpusim.common.files import ANYONE, write_text
from gpusim.report.decision import decide
from gpusim.report.page import check_page, results_page, services_page
from gpusim.report.services import services_text
from gpusim.report.table import as_text
from gpusim.report.timeline import timeline_columns, timeline_csv
from gpusim.report.verdict import misses
from gpusim.rl.policy import LearnedPolicy
from gpusim.settings.run import RunSettings
from gpusim.storage.checkpoints import save_checkpoint
from gpusim.storage.curve import CURVE, Curve, curve_csv
from gpusim.storage.folder_lock import RunFolderLock

if TYPE_CHECKING:
    import polars

R = TypeVar("R", bound="Result | None")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contents:
    """The data that a run folder is written from, besides the summary."""

    settings: RunSettings
    python_workload: bool
    assumptions: dict[str, str]
    timelines: dict[str, dict[str, np.ndarray]]  # each policy's steps in the first draw
    hourly: dict[str, dict[str, np.ndarray]]  # each policy's latencies, hour by hour
    curves: dict[str, Curve]  # each learned policy's learning curve
    manifests: dict[str, str] = dataclasses.field(default_factory=dict)  # each manifest's text, by file name
    modes: dict[str, int] = dataclasses.field(default_factory=dict)  # the permissions of copies of the user's file
    trajectories: dict[str, dict[str, np.ndarray]] | None = None  # the real fleet and its simulations, for `check`
    checkpoint: dict[str, Any] | None = None


class Result:
    """The result of a command. `summary` is what `summary.json` holds, and `folder` is where it was last written."""

    def __init__(self, summary: dict[str, Any], contents: Contents) -> None:
        self.summary: dict[str, Any] = json.loads(json.dumps(summary, allow_nan=False))
        self.folder: Path | None = None
        self._contents = contents
        self._config = contents.settings, contents.settings  # the settings as they were given, and as filled in

    @property
    def timeline(self) -> "polars.DataFrame":
        """Return time_s, policy, load, requested, ready and queue for each policy and scored step of the first draw."""
        import polars  # Polars is slow to import, and nothing else here needs it.

        return polars.DataFrame(timeline_columns(self._contents.timelines))

    @property
    def misses(self) -> list[str]:
        """Return the policies that miss the SLO, as `fail_on_miss` counts them."""
        return misses(self.summary)

    def save(self, out: str | os.PathLike[str]) -> Path:
        """Write what the command writes, into a new or empty folder."""
        contents = self._contents
        settings, filled = (dataclasses.replace(each, out=os.fspath(out), resume=None) for each in self._config)
        with RunFolderLock(settings, self._command) as lock:
            folder = lock.open(python_workload=contents.python_workload, filled=filled)
            assert folder is not None
            if contents.checkpoint is not None:
                save_checkpoint(folder, contents.checkpoint)
            write_result(self, folder)
        return folder

    @property
    def _command(self) -> str:
        marks = {"agent": "train", "recommended": "tune", "check": "check"}
        return next((command for key, command in marks.items() if key in self.summary), "compare")

    def __repr__(self) -> str:
        if choice := self.summary.get("recommended"):
            return decide(self.summary).as_text(choice["diff"])
        tables = services_text if "services" in self.summary else as_text
        return "\n".join([*self.summary["verdict"], *([] if "check" in self.summary else ["", tables(self.summary)])])


class TrainResult(Result):
    """The result of training. `policy` is what `load_policy` would give, and `curve` is what `curve.csv` holds."""

    def __init__(self, summary: dict[str, Any], contents: Contents, policy: LearnedPolicy, curve: Curve) -> None:
        super().__init__(summary, contents)
        self.policy, self.curve = policy, curve


def in_run_folder(settings: RunSettings, command: str, always_save: bool, work: Callable[[RunFolderLock], R]) -> R:
    """Hold the run's folder during `work`, which opens it once its input is checked. Then write the result there."""
    with RunFolderLock(settings, command, always_save) as lock:
        result = work(lock)
        if result is not None:
            result._config = lock.settings, lock.filled
            if lock.folder is not None:
                write_result(result, lock.folder)
    return result


def write_result(result: Result, folder: Path) -> None:
    """Write the result's files. The summary goes last, so that a folder with a summary is complete."""
    contents, summary = result._contents, result.summary
    common = contents.assumptions, contents.settings.env.step_s
    if contents.trajectories is not None:
        page = check_page(summary, contents.trajectories, *common)
    elif "services" in summary:
        page = services_page(summary, contents.curves, contents.assumptions)
    else:
        page = results_page(summary, contents.timelines, contents.hourly, contents.curves, *common)
    files = contents.manifests | {"report.html": page}
    if "services" not in summary:
        files["timeline.csv"] = timeline_csv(contents.timelines)
    if isinstance(result, TrainResult):
        files[CURVE] = curve_csv(result.curve)
    for name, text in (files | {"summary.json": json.dumps(summary, indent=2) + "\n"}).items():
        write_text(folder / name, text, contents.modes.get(name, ANYONE))
    result.folder = folder
