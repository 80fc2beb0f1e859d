import pytest
import torch

from gpusim.commands import doctor
from gpusim.rl.agents.dqn import DQNAgent
from gpusim.rl.cnn import HistoryCNN
from gpusim.rl.networks import Adam

POISSON, READ = torch.poisson, HistoryCNN.read
FAULTS = [
    ("matrix product", torch, "matmul", lambda left, right: left @ right.T),
    ("learning", Adam, "minimise", lambda self, loss: None),
    ("DQN", Adam, "minimise", lambda self, loss: None),
    ("DQN", DQNAgent, "update", lambda self, batch: self._update(batch) * torch.nan),
    ("history CNN", HistoryCNN, "read", lambda self, view, others: READ(self, view * torch.nan, others)),
    ("arrivals", torch, "poisson", lambda rate, generator: POISSON(rate * 1.01, generator)),
    ("arrivals", torch, "poisson", lambda rate, generator: POISSON(rate / 2, generator) * 2),
    ("arrivals", torch, "poisson", lambda rate, generator: POISSON(rate, torch.Generator().manual_seed(0))),
    ("torch.compile", torch, "compile", lambda function, **options: lambda values: function(values) + 1),
    ("torch.compile", torch, "compile", lambda function, **options: 1 / 0),
]


def verdicts(result):
    return {line[6:].partition(":")[0]: line[:4] for line in result.out.splitlines() if line[4:6] == "  "}


def test_a_sound_machine_passes(cli, device):
    result = cli("doctor", f"device={device}")
    assert verdicts(result) == dict.fromkeys(doctor.CHECKS, "PASS") | {"GPU": "SKIP" if device == "cpu" else "PASS"}
    assert result.code == 0 and torch.__version__ in result.out


@pytest.mark.parametrize(("name", "owner", "attribute", "fault"), FAULTS, ids=[fault[0] for fault in FAULTS])
def test_each_check_can_fail(cli, monkeypatch, name, owner, attribute, fault):
    monkeypatch.setattr(doctor, "CHECKS", {name: doctor.CHECKS[name]})
    monkeypatch.setattr(owner, attribute, fault)
    result = cli("doctor", "device=cpu")
    assert (result.code, verdicts(result)[name]) == (1, "FAIL")
    assert doctor.CHECKS[name][1] in result.out


def test_a_missing_gpu_fails_only_when_it_is_asked_for(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("CXX", "no-such-compiler")
    asked, left_open = cli("doctor", "device=cuda"), cli("doctor")
    assert "not supported" in cli("doctor", "device=gpu").err
    assert (asked.code, verdicts(asked)["GPU"]) == (1, "FAIL")
    assert (left_open.code, verdicts(left_open)["GPU"], verdicts(left_open)["torch.compile"]) == (0, "SKIP", "SKIP")
