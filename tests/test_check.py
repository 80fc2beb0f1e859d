import datetime
import json
from pathlib import Path

import numpy as np
import pytest

import gpusim
from gpusim.commands.config import compose
from gpusim.traces.readers.history import read_history
from tests.fleet_cases import simulated_history

HPA = """apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  minReplicas: 1
  maxReplicas: 60
  metrics: [{type: Pods, pods: {metric: {name: requests_in_flight}, target: {type: AverageValue, averageValue: 11}}}]
"""
REPLICA = ("env.slots_per_gpu=16", "env.gpus_per_replica=1")


def test_hidden_settings_are_recovered_from_a_simulated_history(cli):
    rates = np.random.default_rng(0).choice([15, 25, 60], 36)
    Path("load.csv").write_text("time_s,rps\n" + "".join(f"{900 * row},{rate}\n" for row, rate in enumerate(rates)))
    Path("hpa.yaml").write_text(HPA)
    common = ("workload.path=load.csv", "current=hpa.yaml", "env.metric_delay_s=30", *REPLICA)
    common += ("workload.arrival_cv=1.9",)
    history = simulated_history("fleet.csv", [*common, "workload.duration_s=3.2", "env.cold_start_s=90"], every=2)
    result = cli("check", *common, history, "workload.duration_s=2", "out=checked")
    check = json.loads(Path("checked/summary.json").read_text())["check"]
    assert check["fitted"] == {
        "workload.duration_s": pytest.approx(3.2, rel=0.1),
        "env.cold_start_s": pytest.approx(90, abs=30),
    }
    assert check["gpu_hours_error"] < -0.1 and abs(check["after_fit"]["gpu_hours_error"]) < 0.03
    keys = result.out.splitlines()[-1].removeprefix("Pass to tune: ").split()
    assert compose(["env=inference", *keys]).workload.duration_s == check["fitted"]["workload.duration_s"]
    assert "simulated, fitted" in Path("checked/report.html").read_text()


def test_a_metric_delay_is_recovered_though_the_step_is_too_coarse(cli):
    rates = np.random.default_rng(0).choice([15, 25, 60], 12)
    Path("load.csv").write_text("time_s,rps\n" + "".join(f"{600 * row},{rate}\n" for row, rate in enumerate(rates)))
    Path("hpa.yaml").write_text(HPA)
    common = ["workload.path=load.csv", "current=hpa.yaml", "workload.duration_s=3", "workload.arrival_cv=1"]
    common += ["env.cold_start_s=60", "eval.routing=shared", *REPLICA]
    history = simulated_history("fleet.csv", [*common, "env.metric_delay_s=90"], every=1)
    fitted = gpusim.check(overrides=[*common, history, "env.step_s=120"]).summary["check"]["fitted"]
    assert fitted["env.metric_delay_s"] == pytest.approx(90, abs=15)
    assert fitted["workload.duration_s"] == pytest.approx(3, rel=0.1)


def test_an_engine_that_is_slower_than_its_profile_is_found_out(cli):
    rates = np.random.default_rng(0).choice([15, 25, 60], 12)
    Path("load.csv").write_text("time_s,rps\n" + "".join(f"{600 * row},{rate}\n" for row, rate in enumerate(rates)))
    Path("hpa.yaml").write_text(HPA)
    common = ("workload.path=load.csv", "current=hpa.yaml", "env.step_s=30", "env.cold_start_s=60")
    common += ("env.profile=llama-8b", "workload.tokens_in=1000", "workload.tokens_out=200", "workload.arrival_cv=1.9")
    history = simulated_history("fleet.csv", [*common, "env=llm", "workload.duration_scale=1.3"], every=2)
    check = cli.summary("check", "env=llm", *common, history)["check"]
    assert check["fitted"]["workload.duration_scale"] == pytest.approx(1.3, rel=0.07)
    assert "env.slots_per_gpu" not in check["ranges"]


def test_a_fixed_fleet_with_no_queue_identifies_nothing(cli):
    Path("load.csv").write_text("time_s,rps\n0,10\n600,20\n")
    Path("fixed.yaml").write_text("kind: Deployment\nspec: {replicas: 6}")
    Path("fleet.csv").write_text("time_s,replicas\n0,8\n600,8\n")
    files = ["workload.path=load.csv", "workload.duration_s=2", "current=fixed.yaml", "observed=fleet.csv"]
    summary = gpusim.check(overrides=[*files, *REPLICA]).summary
    assert summary["check"]["gpu_hours_error"] == pytest.approx(6 / 8 - 1)
    assert (summary["check"]["fitted"], len(summary["check"]["unidentified"])) == ({}, 4)
    assert "poor fit" in summary["verdict"][-2]


def history_of(text, traffic="time_s,rps\n1000,5\n1600,5\n", encoding="utf-8"):
    Path("load.csv").write_text(traffic)
    Path("fleet.csv").write_bytes(text.encode(encoding))
    trace = gpusim.read_trace("load.csv")
    return read_history("fleet.csv", trace.settings, trace)


def test_a_latency_may_have_its_unit_in_each_cell(cli):
    history = history_of("time_s,replicas,p95 latency\n0,2,250 ms\n60,2,1.5 s\n120,2,2 min\n180,2,slow\n")
    np.testing.assert_allclose(history.series["latency"], [0.25, 1.5, 120, np.nan])
    assert "row 5" in history.warnings[0]


def test_a_history_is_put_on_the_clock_of_the_traffic(cli):
    assert history_of("time_s,replicas\n1060,2\n1120,3\n").times_s.tolist() == [60, 120]
    assert history_of("time_s,replicas\n0,2\n60,3\n").times_s.tolist() == [0, 60]  # as in timeline.csv
    noon = datetime.datetime(2026, 1, 5, 12, tzinfo=datetime.UTC).timestamp()
    text = "Zeit;Ready pods;Queue time (ms);waiting\r\n"
    text += "2026-01-05T13:02:00+01:00;3;1,5;\r\n2026-01-05T13:01:00+01:00;2;250;7\r\n"
    history = history_of(text, f"time,rps\n{noon},5\n{noon + 600},5\n", "utf-16")
    assert (history.times_s.tolist(), history.counts_ready) == ([60, 120], True)
    np.testing.assert_allclose(list(history.series.values()), [[2, 3], [0.25, 0.0015], [7, np.nan]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time_s,a,b\n0,1,2\n60,1,2\n", "name that column replicas"),
        ("time_s,replicas\n0,1\n0,2\n60,1\n", "repeats a time"),
        ("time_s,replicas\n0,1\n60,-1\n", "row 3"),
        ("time_s,replicas\n9000,1\n9600,1\n", "export both for the same time"),
        ("time_s,replicas\n0,0\n600,0\n", "no replica"),
        (None, "check observed="),
    ],
)
def test_a_history_that_cannot_be_used_is_refused_before_any_work(cli, text, message):
    Path("load.csv").write_text("time_s,rps\n0,10\n600,20\n")
    Path("hpa.yaml").write_text(HPA)
    if text:
        Path("fleet.csv").write_text(text)
    fleet = ("workload.path=load.csv", "workload.duration_s=2", *REPLICA, "current=hpa.yaml")
    assert message in cli.error("check", *fleet, "observed=fleet.csv", "out=a")
    assert not Path("a").exists()
