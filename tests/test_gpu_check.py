import json
import subprocess
import sys

from benchmarks import gpu_check


def test_it_carries_on_past_a_failure_and_keeps_partial_results(tmp_path, monkeypatch):
    timed = {"stuck": ["-c", "print('{\"clusters\": 1}'); import time; time.sleep(60)"], "broken": ["-c", "1 / 0"]}
    monkeypatch.setattr(gpu_check, "timed_parts", lambda device: timed)
    monkeypatch.setattr(gpu_check, "untimed_parts", lambda device, out: {"sound": ["-c", "print('fine')"]})
    monkeypatch.setattr(gpu_check, "BENCHMARK_S", dict.fromkeys(timed, 2))
    monkeypatch.setattr(sys, "argv", ["gpu_check", f"--out={tmp_path / 'check.json'}"])
    assert gpu_check.main() == 1
    stuck, broken, sound = json.loads((tmp_path / "check.json").read_text())["parts"].values()
    assert [part["status"] for part in (stuck, broken, sound)] == ["timed out", "failed", "passed"]
    assert (stuck["results"], sound["log"]) == ([{"clusters": 1}], ["fine"])
    assert "ZeroDivisionError" in broken["log"][-1]


def test_it_imports_no_heavy_extra():
    modules = (
        "benchmarks.scoring, benchmarks.training, gpusim.commands.tune, gpusim.commands.train, gpusim.commands.api"
    )
    heavy = {"polars", "onnxscript", "simpy", "matplotlib", "stable_baselines3", "torchrl", "jax", "gymnasium"}
    code = f"import sys; sys.modules.update(dict.fromkeys({heavy})); import {modules}; import pytest; "
    code += f"sys.exit(pytest.main(['--collect-only', *{[f'tests/{name}' for name in gpu_check.TESTS]}]))"
    assert subprocess.run([sys.executable, "-c", code], cwd=gpu_check.ROOT).returncode == 0
