"""Training as a graph gives what the same steps give one by one. On the CPU, the graph is a recording."""

import pytest
import torch

from gpusim.rl.agents.replay_learner import ReplayLearner
from gpusim.rl.training import Training
from gpusim.runtime import Runtime, graphs
from gpusim.runtime.budget import CompileBudget
from tests import recorded_graphs
from tests.helpers import problem

SMALL = ("env.num_envs=16", "buffer.capacity=9", "agent.batch_size=32", "agent.n_steps=3", "env.max_steps=6")
CASES = [
    ("agent=dqn", "env=hard"),
    ("agent=td3", "env=surge", "agent.updates_per_step=3"),
    ("agent=sac", "env=tide", "env.sampler=table"),
    ("agent=dqn", "env=inference", "workload.durations=lognormal", "env.cold_start_s={low:15,high:60}"),
    ("agent=dqn", "env=medium", "buffer=prioritized"),
    ("env=tide_hidden", "agent.gru_updates=8", "agent.updates_per_step=2"),
]


@pytest.fixture
def training(device, monkeypatch):
    monkeypatch.setattr(Runtime, "has_graphs", property(lambda self: self.compile == "auto"))
    monkeypatch.setattr(CompileBudget, "pays", lambda self, is_kernel: is_kernel and device == "cuda")
    if device == "cpu":
        monkeypatch.setattr(graphs, "capture", recorded_graphs.capture)

    def build(mode, overrides, saved=None):
        built = Training(problem(*SMALL, f"device={device}", f"compile={mode}", *overrides), saved=saved)
        buffer = getattr(built.learner, "learner", built.learner).buffer
        buffer._size_is_on_device = True
        buffer._copy_cursor()
        return built

    return build


def advanced(training, iterations):
    for iteration in iterations:
        training.learner.advance(iteration / 40)
    training.save(None)
    return training.last_checkpoint


@pytest.mark.parametrize("overrides", CASES, ids=" ".join)
def test_a_captured_run_equals_an_eager_one_and_resumes(training, overrides, caplog):
    eager = advanced(training(False, overrides), range(30))["ranks"]
    first = training("auto", overrides)
    halfway = advanced(first, range(15))
    resumed = advanced(training("auto", overrides, halfway), range(15, 30))["ranks"]
    torch.testing.assert_close([resumed, advanced(first, range(15, 30))["ranks"]], [eager, eager], rtol=1e-4, atol=1e-5)
    assert not caplog.records


def test_a_capture_that_fails_is_said_once_and_changes_nothing(training, monkeypatch, caplog):
    def broken(*_):
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(graphs, "capture", broken)
    torch.testing.assert_close(*(advanced(training(mode, CASES[1]), range(12))["ranks"] for mode in ("auto", False)))
    assert caplog.messages == ["running eagerly, as compiling failed: the driver is too old"]


@pytest.mark.cuda
def test_training_goes_on_after_the_driver_refuses_a_capture(monkeypatch, caplog):
    learn = ReplayLearner._learn

    def waiting(self):
        if torch.cuda.is_current_stream_capturing():
            self._td_errors.sum().item()
        return learn(self)

    monkeypatch.setattr(ReplayLearner, "_learn", waiting)
    runs = (Training(problem(*SMALL, "device=cuda", f"compile={mode}", *CASES[0])) for mode in ("auto", False))
    torch.testing.assert_close(*(advanced(each, range(12))["ranks"] for each in runs), rtol=1e-4, atol=1e-5)
    assert len(caplog.records) == 1 and torch.cuda.current_stream() == torch.cuda.default_stream()
