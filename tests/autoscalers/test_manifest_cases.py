"""Manifests that people really run must give the right fleet."""

import dataclasses
from pathlib import Path

import pytest
import torch
import yaml

import gpusim
from gpusim.autoscalers.catalogue import build
from gpusim.autoscalers.reading import read_manifest
from gpusim.evaluation.rollout import EVERYTHING, rollout
from gpusim.runtime import scan
from gpusim.settings.rules import Metric
from tests.helpers import IDEAL, problem

CASES = Path(__file__).parents[1] / "data" / "manifests"
LOAD = ("workload=poisson", "workload.days=0.05", "workload.test_days=0.025", "eval.warm_up_s=600", "eval.draws=1")


def rule_of(name, *signals):
    return read_manifest(CASES / f"{name}.yaml", signals).rule


def compared(name, *overrides):
    return gpusim.compare("inference", [*LOAD, f"current={CASES / name}.yaml", "policies=[current]", *overrides])


def tuned(cli, name, *overrides):
    search = ("tune.candidates=16", "slo.p95_wait_s=5", "eval.replay=false", "tune.margin=0")
    search += ("workload.days=0.02", "workload.test_days=0.01", "eval.warm_up_s=300", "env.step_s=30")
    result = cli("tune", *LOAD, *search, f"current={CASES / name}.yaml", *overrides, "out=run")
    assert result.code == 0, result.err
    return result


def wanted(name, *steps, signals=()):
    """Return the replicas asked for at the last step. Each step is (replicas, waiting, running, arrivals a second)."""
    spec = problem("env=inference", *LOAD).spec
    policy = build([rule_of(name, *signals)], spec)
    for step, (replicas, waiting, running, rate) in enumerate([*[steps[0]] * 25, *steps]):
        values = {"time_step": step, "active_gpus": replicas, "queue_size": waiting, "busy_slots": running}
        delta = policy(
            {key: torch.tensor([value]).int() for key, value in (values | {"incoming_jobs": rate * 15}).items()}
        )
    return replicas + delta.item()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("spec_annotations", (10, 1, 10)), ("kserve_limits", (4, 2, 6)), ("kserve_native", (4, 2, 6))],
)
def test_knative_settings_in_other_objects(name, expected):
    rule = rule_of(name)
    assert (rule.target, rule.min_scale, rule.max_scale) == expected


def test_ray_configs_in_other_objects():
    rule = rule_of("ray_configmap")
    assert (rule.target_ongoing_requests, rule.min_replicas, rule.max_replicas) == (12, 1, 8)


def test_a_replica_is_billed_for_all_of_its_gpus(cli):
    load = (
        "compare",
        "env=inference",
        "workload=poisson",
        "workload.days=0.25",
        "workload.test_days=0.125",
        "eval.draws=1",
        "env.step_s=60",
        "device=cpu",
    )
    current = (*load, f"current={CASES / 'ray_llm.yaml'}", "policies=[current]", "eval.replay=true")
    four, one = (
        cli.summary(*current, *keys, out=f"{len(keys)}")["policies"]["current"]
        for keys in ([], ["env.gpus_per_replica=1"])
    )
    for metrics in (four, four["replay"]):  # The fleet runs 15 replicas for 3 hours.
        assert (metrics["gpu_hours"], metrics["cost"]) == pytest.approx((180, 180 * 2.5))
    assert (one["gpu_hours"], one["wait_p99_s"]) == pytest.approx((45, four["wait_p99_s"]))

    # The limits count GPUs, and a rule counts replicas.
    for limits, wanted, replicas in ((["env.max_gpus=59"], 99, 14), (["env.min_gpus=61"], 1, 16)):
        fixed = (*load, "env.gpus_per_replica=4", *limits, f"rules.static.gpus={wanted}", "policies=[static]")
        summary = cli.summary(*fixed, out=f"fixed{wanted}")
        assert summary["policies"]["static"]["gpu_hours"] == pytest.approx(replicas * 4 * 3)
        assert summary["policies"]["static"]["return_mean"] <= summary["bound"]
    assert "raise env.max_gpus" in cli.error(*current, "env.max_gpus=3")
    assert "raise env.max_gpus" in cli.error(*load, "env.max_gpus=3", "env.gpus_per_replica=4")
    assert "set env.gpus_per_node" in cli.error("compare", "env=batch", "env.gpus_per_replica=4")


def test_what_each_trigger_measures():
    assert wanted("keda_max", (4, 98, 0, 0)) == 5  # The fullest pod has 25.
    assert wanted("keep_alive", (4, 0, 0, 100)) == 1
    assert wanted("rate_window", (10, 0, 0, 60), (10, 0, 0, 156), (10, 0, 0, 156)) == 14  # (6 x 60 + 2 x 156) / 8 / 6
    assert wanted("rabbitmq_http", (5, 30, 40, 0)) == 7
    assert wanted("kv_cache", (10, 0, 56, 0), signals=["utilisation"]) == 5  # It is 35% full, against 0.7.


@pytest.mark.parametrize(
    ("name", "gpus"), [("wrapped_avg", 20), ("per_pod_ratio", 20), ("per_minute", 20), ("paused", 3)]
)
def test_the_fleet_that_a_steady_load_gets(name, gpus):
    assert compared(name, *IDEAL).timeline["requested"].mean() == pytest.approx(gpus, rel=0.12)


@pytest.mark.parametrize(("first_row", "hours_on"), [("0", (8, 20)), ("2026-03-02T05:00:00+02:00", (5, 17))])
def test_a_cron_trigger_follows_the_clock_of_the_traffic(cli, first_row, hours_on):
    last_row = "43200" if first_row == "0" else first_row.replace("T05", "T17")
    Path("load.csv").write_text(f"time,rps\n{first_row},10\n{last_row},10\n")
    overrides = [
        "workload.path=load.csv",
        "workload.time_unit=s" if first_row == "0" else "seed=0",
        "workload.duration_s=2",
    ]
    overrides += ["env.step_s=60", "workload.test_days=0.9", "eval.replay=true", "eval.draws=1", "compile=true"]
    result = gpusim.compare("inference", [*overrides, f"current={CASES / 'cron.yaml'}", "policies=[current]"])
    hours = result.timeline.filter(result.timeline["requested"] >= 20)["time_s"] / 3600
    assert (hours.min(), hours.max()) == pytest.approx(hours_on, abs=0.1) and len(hours) >= 12 * 60 - 1
    metrics = result.summary["policies"]["current"]
    assert metrics["replay"]["gpu_hours"] == pytest.approx(metrics["gpu_hours"], rel=0.01)


def test_windows_side_by_side_each_have_their_own_time_of_day():
    built = problem(
        "env=inference",
        "workload=poisson",
        "workload.days=1",
        "workload.test_days=0",
        "env.step_s=60",
        "env.job_arrival_rate=1",
        "compile=true",
    )
    run = rollout(built.fit, build([rule_of("cron")], built.spec), EVERYTHING)
    assert built.fit.draws == 3 and run.totals["billed_gpus"].sum() / 60 == pytest.approx(12 * 20 + 11, rel=0.03)


def test_ray_takes_only_max_ongoing_requests(cli):
    """The cap leaves 80 slots for a load of 200 requests."""
    summary = compared("ray_cap", "eval.replay=true", "policies=[current,hpa]").summary
    metrics = summary["policies"]["current"]
    assert (
        metrics["utilisation"] == pytest.approx(0.25) == metrics["replay"]["utilisation"]
        and metrics["wait_p50_s"] > 600
    )
    assert summary["policies"]["hpa"]["wait_p95_s"] < 1
    Path("ray.yaml").write_text((CASES / "ray_cap.yaml").read_text().replace("max_ongoing_requests: 4\n", ""))
    assert read_manifest("ray.yaml").rule.max_ongoing_requests == 5


@pytest.fixture(scope="module")
def warnings_of_a_sound_file():
    return compared("per_minute").summary["warnings"]


@pytest.mark.parametrize(
    ("name", "overrides", "warning"),
    [
        ("unreachable", ["env.slots_per_gpu=1"], "cannot be reached"),
        ("wake_on_pod_metric", ["env.min_gpus=0"], "never wake"),
        ("slow_start", ["env.cold_start_s=1900"], "progress-deadline of 1800 s"),
        ("activation_scale", ["env.cold_start_s=700"], "progress-deadline of 600 s"),
        ("kserve_limits", [], "upper limit of 6 replicas 100% of the time"),
    ],
)
def test_warnings(warnings_of_a_sound_file, name, overrides, warning):
    assert any(warning in each for each in compared(name, *overrides).summary["warnings"])
    assert not any(warning in each for each in warnings_of_a_sound_file)


def test_a_metric_of_the_pods_does_not_wake_the_fleet():
    assert compared("wake_on_pod_metric", "env.min_gpus=0", "env.initial_gpus=0").timeline["requested"].max() == 0


@pytest.mark.parametrize(
    ("name", "system"), [("vllm_production", "keda"), ("running_requests", "hpa"), ("slow_start", "kpa")]
)
def test_the_tuned_file_is_the_user_s_own_and_gives_the_scored_result(cli, name, system):
    result = tuned(cli, name, f"policies=[{system}]")
    before, after, diff = (
        (folder / file).read_text()
        for folder, file in ((CASES, f"{name}.yaml"), (Path("run"), f"{system}.yaml"), (Path("run"), f"{system}.diff"))
    )
    tunable = ("threshold", "averageValue", "minReplica", "stabilizationWindow", "type: Pods", "/target", "min-scale")
    assert all(line in after for line in before.splitlines(True) if not any(word in line for word in tunable))
    assert after != before and diff and result.code == 0
    again = cli.summary("compare", "run=run", f"policies=[run/{system}.yaml]", out="again")["policies"]
    scored = yaml.safe_load(Path("run/summary.json").read_text())["policies"][f"{system}_tuned"]
    assert again[f"run/{system}.yaml"]["cost"] == scored["cost"]


def test_a_share_is_tuned_as_a_share(cli):
    tuned(cli, "kv_cache", "current_signal=utilisation", "policies=[keda]")
    assert (
        0.15
        <= float(yaml.safe_load(Path("run/keda.yaml").read_text())["spec"]["triggers"][0]["metadata"]["threshold"])
        <= 1
    )


def test_queries_schedules_and_scale_events_compile(device, monkeypatch, caplog):
    monkeypatch.delattr(scan, "compiled")  # so that only a kernel can pass
    schedule = {"start": "*/20 * * * *", "end": "5-59/20 * * * *", "timezone": "Asia/Kolkata", "replicas": 40}
    others = (rule_of("rate_window").metric, Metric(schedule=schedule, target=1))
    rule, runs = dataclasses.replace(rule_of("vllm_production"), other_metrics=others), []
    for mode in (False, True):
        span = problem("env=inference", *LOAD, f"device={device}", f"compile={mode}", "env.metric_delay_s=15").scored
        runs.append(rollout(span, build([rule], span.spec), EVERYTHING).timeline)
    assert "running eagerly" not in caplog.text and runs[0]["requested"].max() == 40
    torch.testing.assert_close(*runs)
