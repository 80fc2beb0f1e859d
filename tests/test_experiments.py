"""Experiments from Python."""

import json
from pathlib import Path

import numpy as np
import polars
import pytest
import torch

import gpusim
from gpusim.traces import readers
from tests.autoscalers.test_manifests import HPA
from tests.test_tuning import QUICK, write_load

TRAIN = ["device=cpu", "env.num_envs=16", "agent.hidden=[8]", "eval.episodes=16", "train.total_steps=320"]
TRAIN += ["env.max_steps=10", "train.log_lines=2", "policies=[]"]


def test_tune_returns_what_the_command_writes_and_reads_the_trace_once(cli, monkeypatch):
    overrides = [*QUICK, write_load([100, 160, 60] * 4), "slo.p95_wait_s=5", "policies=[hpa,static]", "compile=true"]
    written = cli.summary("tune", *overrides, out="command")
    read, readings = readers.read_trace, []
    monkeypatch.setattr(readers, "read_trace", lambda settings: readings.append(settings) or read(settings))
    result = gpusim.tune("inference", overrides=overrides)
    assert (result.summary, len(readings), result.folder) == (written, 1, None)
    assert sorted(path.name for path in Path().iterdir()) == ["command", "load.csv"]

    result.save("python")
    for path in Path("command").iterdir():
        assert Path("python", path.name).read_text() == path.read_text().replace("out: command", "out: python")
    assert polars.read_csv("python/timeline.csv").equals(result.timeline)
    with pytest.raises(gpusim.GpusimError, match="already exists"):
        result.save("command")


def test_the_timeline_has_each_scored_step_at_its_time_in_the_trace(cli):
    overrides = [*QUICK, write_load([40] * 8 + [120] * 2), "policies=[static,hpa]", "rules.static.gpus=20"]
    overrides += ["workload.arrival_cv=1"]
    result = gpusim.compare("inference", overrides)
    assert result.timeline.columns == ["time_s", "policy", "load", "requested", "ready", "queue"]
    assert result.timeline["policy"].unique_counts().to_list() == [30, 30]
    rows = result.timeline.filter(policy="static")
    assert rows["time_s"].to_list() == list(range(2100, 3000, 30))
    assert rows["load"].to_list() == pytest.approx([5] * 10 + [15] * 20, rel=0.1)
    assert set(rows["requested"]) == set(rows["ready"]) == {20}


def test_a_python_workload_survives_the_stress_cases():
    def one_long_peak(seconds):
        return np.where(seconds < 7000, 1.0, 4.0)

    overrides = [*QUICK, "workload.days=0.1", "policies=[static]"]
    summary = gpusim.tune("inference", overrides, workload=one_long_peak).summary
    arrivals, stress = summary["policies"]["static_tuned"]["arrivals"], summary["recommended"]["stress"]
    assert [each["arrivals"] / arrivals for each in stress.values()] == pytest.approx([1.5, 1, 1, 1], rel=0.01)


def test_train_returns_its_policy_and_curve_and_writes_only_when_asked(cli):
    result = gpusim.train("easy", TRAIN)
    assert not list(Path().iterdir())
    assert result.summary == cli.summary("train", "env=easy", *TRAIN)
    assert [point["steps"] for point in result.curve] == [0, 160, 320]

    result.save("saved")
    torch.testing.assert_close(gpusim.load_policy("saved").state_dict(), result.policy.state_dict())
    resumed = gpusim.train(overrides=["resume=saved", "train.total_steps=640"])
    assert resumed.summary == cli.summary("train", "resume=run", "train.total_steps=640")
    assert json.loads(Path("saved/summary.json").read_text())["steps"] == 640


def test_a_run_on_a_python_workload_does_not_resume_without_it(cli, unconverted_exports):
    gpusim.train("easy", [*TRAIN, "workload.days=0.01"], workload=np.sqrt, out="run")
    assert cli("export", "run=run", "out=first.onnx").code == 0
    assert "Python function" in cli("train", "resume=run").err
    more = gpusim.train(overrides=["resume=run", "train.total_steps=640"], workload=np.sqrt)
    assert more.summary["steps"] == 640
    assert cli("export", "run=run").code == 0


def test_a_trace_keeps_its_requests_beside_its_bins_and_serves_as_a_workload(cli):
    Path("log.csv").write_text("t,duration_s,prompt_tokens,output_tokens,gpus\n90,3,30,7,4\n0,1,10,5,1\n40,2,20,6,2\n")
    trace = gpusim.read_trace(Path("log.csv"), time_column="t", time_unit="s")
    rows = trace.requests
    columns = (rows.times, rows.durations, rows.tokens_in, rows.tokens_out, rows.gpus)
    assert np.array(columns).tolist() == [[0, 40, 90], [1, 2, 3], [10, 20, 30], [5, 6, 7], [1, 2, 4]]
    assert (trace.total_arrivals, trace.span_s, trace.bins.counts.sum()) == (3, 90, 3)
    keys = ["workload.path=log.csv", "workload.time_column=t", "workload.time_unit=s"]
    assert trace.summary == json.loads(cli("trace", *keys).out)

    common = ["split=all", "policies=[hpa]", "workload.scale=2"]
    written = cli.summary("compare", "env=inference", *keys, *common)
    Path("log.csv").unlink()
    assert gpusim.compare("inference", common, workload=trace).summary == written
    with pytest.raises(gpusim.GpusimError, match="give it to read_trace"):
        gpusim.compare("inference", ["workload.time_unit=ms"], workload=trace)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gpusim.read_trace("load.csv", value="rate"), "did you mean workload.values"),
        (lambda: gpusim.tune("inference", workload="load.csv"), "read_trace"),
        (lambda: gpusim.compare("medium", "policies=[static]"), "list of strings"),
        (lambda: gpusim.compare("medium", ["resume=run"]), "only gpusim.train"),
        (lambda: gpusim.make_policy("hpa", "inference"), "make_env"),
        (lambda: gpusim.make_policy("hpaa", gpusim.make_env()), "neither a run folder"),
        (lambda: gpusim.make_env(overrides=["env.kind=other"]), "choose from classic"),
    ],
)
def test_bad_calls_name_the_fix(call, message):
    with pytest.raises(gpusim.GpusimError, match=message):
        call()


@pytest.mark.parametrize("name", ["static", "hpa", "now.yaml", "optimal", "run"])
def test_make_policy_gives_what_compare_scores(cli, name):
    Path("now.yaml").write_text(HPA)
    overrides = [
        "device=cpu",
        "eval.episodes=32",
        "env.max_steps=10",
        *["rules.hpa.metric.target=0.5"] * (name == "hpa"),
    ]
    if name == "run":
        cli.summary("train", "env=easy", *TRAIN)
    env = gpusim.make_env("easy", 4, overrides=overrides)
    policy = gpusim.make_policy(name, env)
    assert env.step(policy(env.reset()))[1].shape == (4,)
    scored = gpusim.compare("easy", [*overrides, f"policies=[{name}]"]).summary["policies"][name]
    assert gpusim.make_evaluator("easy", overrides=overrides).returns(policy).mean() == scored["return_mean"]
