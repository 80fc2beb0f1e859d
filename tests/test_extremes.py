"""Extreme values and odd names give a result or a one-line error."""

import csv
import json
from pathlib import Path

import pytest

import gpusim
from gpusim.evaluation.events import segment

FLEET = "compare env=inference workload=poisson workload.days=0.004 eval.draws=1 compile=false policies=[hpa]"
JOBS = "compare env=batch workload=poisson workload.days=1 policies=[static] rules.static.gpus=1"


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (f"{FLEET} workload.duration_s=1e300", "workload.duration_s"),
        (f"{FLEET} workload.duration_scale=1e-300", "workload.duration_scale"),
        (f"{FLEET} workload.durations=lognormal workload.duration_sigma=1e9", "workload.duration_sigma"),
        (f"{FLEET} env.gpu_hour_price=1e308", "env.gpu_hour_price"),
        (f"{FLEET} env.wait_hour_penalty={{low:0,high:1e99}}", "env.wait_hour_penalty"),
        (f"{FLEET} env.slots_per_gpu=1000000000000 eval.replay=true", "env.slots_per_gpu"),
        (f"{JOBS} env.job_arrival_rate=1e5", "32-bit counts"),
        (f"{JOBS} env.job_arrival_rate=5e3 eval.draws=1", "env.job_arrival_rate"),
    ],
)
def test_an_extreme_value_is_named(cli, arguments, named):
    assert named in cli.error(*arguments.split())


def test_a_window_longer_than_the_span_is_the_span(cli):
    policy = cli.summary(*FLEET.split(), "slo.p95_wait_s=5", "slo.every_s=1e30")["policies"]["hpa"]
    assert policy["windows"] == policy["replay"]["windows"] == 1


def test_a_queue_that_outgrows_its_memory_ends_the_event_simulation(cli, monkeypatch):
    monkeypatch.setattr(segment, "BATCH_REQUESTS", 2000)
    monkeypatch.setattr(segment, "LONGEST_QUEUE", 0)
    keys = [*FLEET.split()[:-1], "policies=[static]", "eval.replay=true", "eval.replay_requests=60000"]
    short, ample = (cli.summary(*keys, f"rules.static.gpus={gpus}", out=str(gpus)) for gpus in (1, 20))
    assert short["policies"]["static"]["replay"] is None and "eval.replay_requests" in short["warnings"][-1]
    assert ample["policies"]["static"]["replay"]["replayed_share"] == 1


def test_a_name_that_looks_like_a_formula_stays_text_in_a_spreadsheet(cli):
    Path("=1+1.yaml").write_text("rules:\n  predictive: {}\n")
    summary = cli.summary(*FLEET.split()[:-1], "policies=['=1+1.yaml']")
    assert list(summary["policies"]) == ["=1+1.yaml"]
    assert {row["policy"] for row in csv.DictReader(Path("run/timeline.csv").read_text().splitlines())} == {
        "'=1+1.yaml"
    }


def test_a_resume_may_repeat_one_key_of_several_that_need_each_other(cli):
    small = ["agent=dqn", "env.num_envs=4", "train.total_steps=16", "policies=[]", "workload.days=0.02"]
    small += ["env.step_s=60", "eval.warm_up_s=0"]
    cli.summary("train", "env=inference", *small, "env.reserved_gpus=4", "env.reserved_hour_price=1.5")
    assert cli("train", "resume=run", "env.reserved_gpus=4", "train.total_steps=32").code == 0
    assert json.loads(Path("run/summary.json").read_text())["steps"] == 32
    assert "env.reserved_hour_price is 1.5 in" in cli.error("train", "resume=run", "env.reserved_hour_price=2")


def test_a_changed_preset_is_not_the_benchmarks_task(cli):
    keys = ["compare", "env=easy", "eval.episodes=8", "env.num_envs=3", "policies=[queue]", "rules.queue.extra_gpus=1"]
    assert cli.summary(*keys, out="plain/a")["task"] == {"name": "easy", "version": 1}
    task = cli.summary(*keys, "env.gpu_step_price=0.1", out="cheap/a")["task"]
    assert task == {"name": None, "version": 1, "preset": "easy", "changed": ["env.gpu_step_price"]}
    assert [gpusim.aggregate(folder)["groups"][0]["task"] for folder in ("plain", "cheap")] == ["easy", None]
    plain, cheap = (" ".join(gpusim.aggregate(folder)["warnings"]) for folder in ("plain", "cheap"))
    assert "env.gpu_step_price are not the benchmark's task" in cheap and "benchmark" not in plain
