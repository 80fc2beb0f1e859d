"""Advance a learner to the end of its run: progress, logs, checkpoints and signals."""

import dataclasses
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from gpusim.agents.learner import Task
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scores import score
from gpusim.files import save_checkpoint
from gpusim.training.learners import build_learner

EAGER_S_PER_ITERATION = 5e-3  # of an off-policy learner; only decides compile=auto
COMPILED_SAVING = 0.4  # the share of that time which compiling saves on a CPU; a GPU's eager time is all overhead
LOGGED_FIGURES = ("return_mean", "out_of_budget_share", "unfinished")


@dataclasses.dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0  # of training alone: no compilation, evaluation or saving
    curve: list[dict[str, float]] = dataclasses.field(default_factory=list)  # one point a log line


class Training:
    """Building one checks the settings and allocates everything, and writes nothing."""

    def __init__(self, problem: Problem, optimum: float | None = None, saved: dict[str, Any] | None = None) -> None:
        self.problem, self.optimum, settings = problem, optimum, problem.settings
        self.settings = settings.train
        seconds = self.settings.max_seconds or self.settings.total_steps / settings.env.num_envs * EAGER_S_PER_ITERATION
        self.runtime = problem.runtime.expecting(
            seconds * (COMPILED_SAVING if problem.runtime.device.type == "cpu" else 3)
        )
        self.env = problem.make_env(self.runtime)
        task = Task.of(self.env, settings.agent, self.runtime, settings.seed)
        self.learner = build_learner(task, settings, resuming=saved is not None)
        self.progress = Progress()
        if saved is not None:
            if saved["device"] != self.runtime.device.type:
                raise GpusimError(
                    f"the run's random streams exist only on {saved['device']}; resume it with device={saved['device']}"
                )
            problem.model.workload.require_unchanged(saved["load"])
            self.env.load_state_dict(saved["env"])
            self.learner.load_state_dict(saved["learner"])
            self.progress = Progress(**saved["progress"])

    @property
    def share_done(self) -> float:
        if self.settings.max_seconds is not None:
            return self.progress.seconds / self.settings.max_seconds
        return self.progress.steps / self.settings.total_steps

    def run(self, out: Path) -> bool:
        """Returns False if a signal stopped the run early. Either way the checkpoint is up to date."""
        bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with (
            _stop_requests() as stop,
            SummaryWriter(str(out), purge_step=self.progress.steps + 1) as writer,
            tqdm(desc=self.problem.settings.agent.name, total=1.0, bar_format=bar_format, mininterval=0.5) as bar,
        ):
            self.save(out)
            saved_at = time.monotonic()
            while self.share_done < 1 and not stop.is_set():
                lines_before = int(self.share_done * self.settings.log_lines)
                self.advance()
                if int(self.share_done * self.settings.log_lines) > lines_before:
                    bar.set_postfix_str(self._log(writer), refresh=False)
                if time.monotonic() - saved_at >= self.settings.checkpoint_s:
                    self.save(out)
                    saved_at = time.monotonic()
                bar.update(min(self.share_done, 1.0) - bar.n)
            self.save(out)
        return self.share_done >= 1

    def advance(self) -> None:
        started = time.perf_counter() - self.runtime.compile_seconds
        self.progress.steps += self.learner.advance(self.share_done)
        self.progress.seconds += time.perf_counter() - self.runtime.compile_seconds - started

    def save(self, out: Path) -> None:
        self._checked_metrics()
        contents = {
            "device": self.runtime.device.type,
            "load": self.problem.model.workload.signature,
            "policy": self.learner.policy.to_saved(),
            "learner": self.learner.state_dict(),
            "env": self.env.state_dict(),
            "progress": dataclasses.asdict(self.progress),
        }
        save_checkpoint(out, contents)

    def _log(self, writer: SummaryWriter) -> str:
        progress, metrics = self.progress, self._checked_metrics()
        figures = score(self.problem.validation, self.learner.policy).figures
        point = {name: figures[name] for name in LOGGED_FIGURES}
        line = f"return {point['return_mean']:,.1f}"
        if self.optimum is not None and self.optimum > 0:
            point["share_of_optimum"] = point["return_mean"] / self.optimum
            line += f" ({point['share_of_optimum']:.1%} of optimum)"
        if self.problem.model.params.has_budget:
            line += f", {point['out_of_budget_share']:.0%} out of budget"
        metrics["steps_per_s"] = progress.steps / progress.seconds
        for group, values in (("validation", point), ("train", metrics)):
            for name, value in values.items():
                writer.add_scalar(f"{group}/{name}", value, progress.steps)
        progress.curve.append({"steps": progress.steps, "seconds": progress.seconds, **point})
        return f"{line}, {point['unfinished']:.1f} unserved"

    def _checked_metrics(self) -> dict[str, float]:
        """The one place where training waits on the device."""
        metrics = {name: float(value) for name, value in self.learner.metrics().items()}
        weights_are_finite = all(weight.isfinite().all() for weight in self.learner.policy.parameters())
        if not (weights_are_finite and all(map(math.isfinite, metrics.values()))):
            raise GpusimError(
                f"training reached a NaN or infinite loss by step {self.progress.steps:,}, and the last good "
                "checkpoint is kept; lower agent.learning_rate"
            )
        self.env.raise_if_bad_input()
        return metrics


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Ctrl-C and SIGTERM set the event, so that the loop can stop between iterations. A second one acts as usual."""
    stop = threading.Event()
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    usual = {number: signal.getsignal(number) for number in signals}

    def request_stop(number: int, frame: object) -> None:
        stop.set()
        signal.signal(number, usual[signal.Signals(number)])

    for number in signals:
        signal.signal(number, request_stop)
    try:
        yield stop
    finally:
        for number, handler in usual.items():
            signal.signal(number, handler)
