"""The training loop, which advances a learner and takes care of progress, logs, checkpoints and signals."""

import dataclasses
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from gpusim.common.errors import GpusimError
from gpusim.common.files import write_text
from gpusim.common.progress import progress as show_progress
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.scores import score
from gpusim.rl.agents.bptt import BPTTLearner
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.learners import build_learner
from gpusim.runtime import Runtime
from gpusim.runtime.ranks import ALONE, Ranks
from gpusim.runtime.threads import threads_for
from gpusim.settings.agent import OwnAgentSettings, has_privileged_critic
from gpusim.storage.checkpoints import save_checkpoint
from gpusim.storage.curve import CURVE, Curve, curve_csv

EAGER_S_PER_ITERATION = 5e-3  # This estimate for an off-policy learner only decides compile=auto.
LOGGED_METRICS = ("return_mean", "out_of_budget_share", "unfinished")


@dataclasses.dataclass
class Progress:
    steps: int = 0
    seconds: float = 0.0  # time spent training, without compilation, evaluation or saving
    curve: Curve = dataclasses.field(default_factory=list)  # a point for step 0 and for each log line


class Training:
    """One training run. Building it checks the settings and allocates everything, but writes nothing."""

    def __init__(
        self, problem: Problem, optimum: float | None = None, saved: dict[str, Any] | None = None, ranks: Ranks = ALONE
    ) -> None:
        self.problem, self.optimum, settings = problem, optimum, problem.settings
        self.settings, self.ranks = settings.train, ranks
        iterations = self.settings.total_steps / (settings.env.num_envs * ranks.size)
        if self.settings.max_seconds is not None:
            iterations = self.settings.max_seconds / EAGER_S_PER_ITERATION
        self.runtime = Runtime(problem.runtime.device, settings.compile, ranks).expecting_calls(iterations)
        reads_critic = isinstance(settings.agent, OwnAgentSettings) or has_privileged_critic(settings.agent)
        self.env = problem.make_env(self.runtime, for_user=reads_critic)
        self.learner = build_learner(AgentEnv.of(self.env, settings.agent), settings, resuming=saved is not None)
        self.progress = Progress()
        self.last_checkpoint: dict[str, Any] = {}
        if saved is not None:
            self._resume(saved)

    def _resume(self, saved: dict[str, Any]) -> None:
        if (device := saved["device"]) != self.runtime.device.type:
            raise GpusimError(f"the run's random streams exist only on {device}; resume it with device={device}")
        self.problem.spec.require_same_load(saved["load"], saved.get("trace_digest"))
        if (count := len(saved["ranks"])) != self.ranks.size:
            raise GpusimError(f"the run has the clusters and buffers of {count} process(es); resume it with as many")
        self.env.load_state_dict(saved["ranks"][self.ranks.rank]["env"])
        self.learner.load_state_dict(saved["ranks"][self.ranks.rank]["learner"])
        self.progress = Progress(**saved["progress"])

    @property
    def share_done(self) -> float:
        if self.settings.max_seconds is not None:
            return self.progress.seconds / self.settings.max_seconds
        return self.progress.steps / self.settings.total_steps

    @property
    def layer_elements(self) -> int:
        """Return the size of the largest activation, which stands for the size of the run's operations."""
        settings = self.problem.settings
        rows = max(settings.env.num_envs, getattr(settings.agent, "batch_size", 0))
        return rows * max(settings.agent.hidden, default=1)

    def run(self, out: Path | None) -> bool:
        """Train to the end, and return False if a signal stopped the run. Either way the checkpoint is up to date.

        With no `out`, nothing is written. Only rank 0 may have an `out`, and only rank 0 logs.
        """
        settings, progress, name = self.settings, self.progress, self.problem.settings.agent.name
        is_leader = self.ranks.rank == 0
        purge_step = progress.steps and progress.steps + 1  # TensorBoard drops what was logged after the checkpoint.
        with (
            _stop_requests() as stop,
            threads_for(self.layer_elements),
            nullcontext() if out is None else SummaryWriter(str(out), purge_step=purge_step) as writer,
            show_progress(name, min(self.share_done, 1.0)) if is_leader else nullcontext() as shown,
        ):
            if is_leader and not progress.curve:
                self._log(writer)
            self.save(out)
            saved_at, stopping = time.monotonic(), 0.0
            while self.share_done < 1 and not stopping:
                lines_before = int(self.share_done * settings.log_lines)
                self.advance()
                progress.seconds, unsaved_s, stopping = self.ranks.largest(
                    progress.seconds, time.monotonic() - saved_at, stop.is_set()
                )
                if shown is not None:
                    if int(self.share_done * settings.log_lines) > lines_before:
                        shown.note = self._log(writer)
                    shown.advance(self.share_done - shown.done)
                if unsaved_s >= settings.checkpoint_s:
                    self.save(out)
                    saved_at = time.monotonic()
            self.save(out)
        return self.share_done >= 1

    def advance(self) -> None:
        started = time.perf_counter() - self.runtime.compile_seconds
        self.progress.steps += self.learner.advance(self.share_done) * self.ranks.size
        self.progress.seconds += time.perf_counter() - self.runtime.compile_seconds - started
        if self.share_done >= 1 and isinstance(self.learner, BPTTLearner):
            self.learner.finish()

    def save(self, out: Path | None) -> None:
        """Make a checkpoint. Every rank must call this, and rank 0 gathers the states of all."""
        self._checked_metrics()
        self.last_checkpoint = {
            "device": self.runtime.device.type,
            "load": self.problem.spec.load_signature,
            "trace_digest": self.problem.spec.trace_digest,
            "trained_dates": self.problem.spec.fit_dates,
            "policy": self.learner.policy.to_saved(),
            "ranks": self.ranks.gather({"learner": self.learner.state_dict(), "env": self.env.state_dict()}),
            "progress": dataclasses.asdict(self.progress),
        }
        if out is not None:
            save_checkpoint(out, self.last_checkpoint)
            write_text(out / CURVE, curve_csv(self.progress.curve))

    def _log(self, writer: SummaryWriter | None) -> str:
        """Score the policy on the validation episodes, record the result, and return a note for the progress bar."""
        progress, metrics = self.progress, self._checked_metrics()
        with _evaluating(self.learner.policy):
            scored = score(self.problem.validation, self.learner.policy).metrics
        point = {name: scored[name] for name in LOGGED_METRICS}
        line = f"return {point['return_mean']:,.1f}"
        if self.optimum is not None and self.optimum > 0:
            point["share_of_optimum"] = point["return_mean"] / self.optimum
            line += f" ({point['share_of_optimum']:.1%} of optimum)"
        if self.problem.spec.model.has_budget:
            line += f", {point['out_of_budget_share']:.0%} out of budget"
        if "multiplier" in metrics:
            line += f", {metrics['lateness']:.2f}x the late requests allowed"
        metrics = metrics | {"steps_per_s": progress.steps / progress.seconds} if progress.steps else {}
        if writer is not None:
            for group, values in (("validation", point), ("train", metrics)):
                for name, value in values.items():
                    writer.add_scalar(f"{group}/{name}", value, progress.steps)
        progress.curve.append({"steps": progress.steps, "seconds": progress.seconds, **point})
        return f"{line}, {point['unfinished']:.1f} unserved"

    def _checked_metrics(self) -> dict[str, float]:
        """Return the learner's metrics, or raise if they or its weights are not finite.

        This is the one place where training waits on the device. The wait counts as training time.
        """
        if self.runtime.device.type == "cuda":
            started = time.perf_counter()
            torch.cuda.synchronize(self.runtime.device)
            self.progress.seconds += time.perf_counter() - started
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
def _evaluating(policy: nn.Module) -> Iterator[None]:
    """Put the policy in evaluation mode for a while, since a user's own network may have dropout or batch norm."""
    modes = {module: module.training for module in policy.modules()}
    policy.eval()
    yield
    for module, is_training in modes.items():
        module.training = is_training


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Yield an event that Ctrl-C and SIGTERM set, so that the loop can stop cleanly. A second signal acts as usual."""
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
