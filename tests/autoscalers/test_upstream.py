"""gpusim reads and writes what the outside programs' own sources say."""

import dataclasses
import datetime
import random

import pytest
import torch
import yaml

from gpusim import GpusimError
from gpusim.autoscalers.catalogue import build, resolve
from gpusim.autoscalers.caveats import caveats
from gpusim.autoscalers.queries.schedule import replicas_by_step
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.autoscalers.writing import write_manifest
from gpusim.commands.config import compose
from gpusim.commands.inputs import read_inputs
from gpusim.settings import rules
from tests.autoscalers.upstream_cases import TEXTS, random_point, read, tuned
from tests.helpers import problem

SPEC = problem("env=inference", "workload.days=0.01", "env.min_gpus=0").spec
SLOW = problem("env=inference", "workload.days=0.01", "workload.duration_s=120", "env.slots_per_gpu=1").spec
RNG = random.Random(0)
POINTS = [[0] * DIMENSIONS, [1] * DIMENSIONS, *(random_point(RNG) for _ in range(4))]
DEPLOYED = TEXTS["keda_with_deployment"]


def sizes(rule, replicas, steps):
    """Return the fleet after each step of (waiting, running, arrivals). Replicas are ready at once."""
    policy, seen = build([resolve(rule, SPEC)], SPEC), []
    for step, row in enumerate(steps):
        names = ("time_step", "active_gpus", "queue_size", "busy_slots", "incoming_jobs")
        obs = {name: torch.tensor([value]).int() for name, value in zip(names, (step, replicas, *row), strict=True)}
        seen.append(replicas := replicas + policy(obs).item())
    return seen


@pytest.mark.parametrize("target", ['AverageValue, averageValue: "6"', 'Value, value: "6"'])
def test_an_hpa_with_a_minimum_of_zero_sleeps_and_wakes(tmp_path, target):
    rule = read(tmp_path, TEXTS["hpa_min_zero"].replace('AverageValue, averageValue: "6"', target)).rule
    seen = sizes(rule, 2, [(0, 0, 0)] * 22 + [(13, 0, 13)])
    assert seen[:20] == [2] * 20 and seen[-2:] == [0, 3]  # It waits for 300 s, and wakes to ceil(13 / 6).


def test_only_an_hpa_that_has_a_minimum_of_zero_is_tuned_to_it(tmp_path):
    text = TEXTS["hpa_min_zero"]
    for least in (0, 1):
        manifest = read(tmp_path, text.replace("minReplicas: 0", f"minReplicas: {least}"))
        assert tuned(manifest, SPEC, POINTS[0]).min_replicas == least
    assert resolve(rules.HpaSettings(), SPEC).min_replicas == 1
    of_pods = read(tmp_path, text.replace("requests_in_flight", "vllm_num_requests_waiting")).rule
    assert "never wake" in caveats(of_pods, SPEC)[-1] and sizes(of_pods, 0, [(99, 0, 99)]) == [0]
    with pytest.raises(GpusimError, match="needs an External or an Object metric"):
        resolve(read(tmp_path, text.replace("External", "Pods").replace("external", "pods")).rule, SPEC)


@pytest.mark.parametrize(("waiting", "running", "left"), [(9, 0, 1), (0, 9, 1), (0, 0, 0)])
def test_a_message_rate_stays_active_while_messages_wait(tmp_path, waiting, running, left):
    assert sizes(read(tmp_path, TEXTS["rabbitmq_rate"]).rule, 1, [(waiting, running, 0)] * 8)[-1] == left


@pytest.mark.parametrize(
    ("days", "expected"),
    [("? * 1-5", [1, 2, 3, 4, 5, 8]), ("3 * ?", [3]), ("*/5 * tue", [1, 2, 6]), ("* * 1/2", [1, 3, 5, 8])],
)
def test_cron_days_are_keda_s(days, expected):
    """January 2024 starts on a Monday."""
    start_s = datetime.datetime(2024, 1, 1, 12, tzinfo=datetime.UTC).timestamp()
    schedule = rules.Schedule(start=f"0 8 {days}", end=f"0 18 {days}", timezone="UTC", replicas=1)
    table = replicas_by_step(schedule, SPEC.calendar._replace(start_s=start_s, steps=8), 86_400, torch.device("cpu"))
    assert (table.nonzero()[:, 0] + 1).tolist() == expected


@pytest.mark.parametrize("least", [0, 2])
def test_keda_s_own_timers_are_written_only_where_it_scales_to_zero(least):
    text = write_manifest(resolve(rules.KedaSettings(min_replica_count=least), SPEC), SPEC)
    assert ("pollingInterval" in text) == ("cooldownPeriod" in text) == (least == 0)


def test_kserve_s_windows_and_fractions_are_read_and_tuned(tmp_path):
    manifest = read(tmp_path, TEXTS["kserve_keda"].replace('"2"', '"0.2"'))
    up, down = dataclasses.astuple(manifest.rule.behavior)
    assert (up[0], down[0]) == (0, 1800) and "behavior" not in manifest.notes[-1]
    rule = tuned(manifest, SPEC, [0.5] * DIMENSIONS)
    rule = dataclasses.replace(rule, metric=dataclasses.replace(rule.metric, target=0.35))
    scaling = yaml.safe_load(text := manifest.with_settings(rule))["spec"]["predictor"]["autoScaling"]
    assert scaling["metrics"][0]["external"]["target"]["value"] == "0.35" and read(tmp_path, text).rule == rule
    assert scaling["behavior"] == {
        "scaleUp": {"stabilizationWindowSeconds": 30},
        "scaleDown": {"stabilizationWindowSeconds": 120},
    }


def test_a_named_revision_gets_a_new_name_and_a_target_that_knative_takes(tmp_path):
    manifest, names = read(tmp_path, TEXTS["knative_named_revision"]), {"chat-v7"}
    for point in POINTS:
        spec = yaml.safe_load(text := manifest.with_settings(tuned(manifest, SLOW, point)))["spec"]
        metadata, manifest = spec["template"]["metadata"], read(tmp_path, text)
        assert float(metadata["annotations"]["autoscaling.knative.dev/target"]) >= 0.01
        assert metadata["name"] == spec["traffic"][0]["revisionName"] and metadata["name"] not in names
        assert metadata["name"].startswith("chat-v7-") and len(metadata["name"]) == 20
        names.add(metadata["name"])
    assert manifest.with_settings(manifest.rule) == text


def test_ray_serve_llm_never_scales_without_a_target(tmp_path):
    text = TEXTS["ray_llm_no_target"]
    manifest = read(tmp_path, text)
    assert "1e9" in manifest.notes[0] and set(sizes(manifest.rule, 2, [(5000, 32, 900)] * 9)) == {2}
    preset = text.replace("deployment_config:", "deployment_config:\n            num_replicas: auto")
    assert read(tmp_path, preset).rule.target_ongoing_requests == 2


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("parallelcluster", "Name: gpu", "Name: gpu\n      CapacityType: CAPACITY_BLOCK", "capacity block"),
        ("kserve_keda", '"2"', "350m", "not a valid plain number"),
        ("queue_time", '"200"', "350m", "not a valid plain number"),
        ("keda_with_deployment", "8 ? * 1-5", "8 L * *", "no L or #"),
        ("keda_with_deployment", "8 ? * 1-5", "8 * * 1-7", "Sunday is 0"),
        ("keda_with_deployment", 'model_name="chat"', 'llm_d_ai_role="prefill"', "disaggregation"),
        ("keda_with_deployment", 'model_name="chat"', 'pod=~"chat-prefill-.*"', "disaggregation"),
        ("keda_with_deployment", "role: server", "llm-d.ai/role: prefill", "disaggregation"),
        ("hpa_min_zero", "in_flight}", "in_flight, selector: {matchLabels: {role: prefill}}}", "disaggregation"),
    ],
)
def test_what_would_be_scored_wrongly_is_refused(tmp_path, name, old, new, cause):
    with pytest.raises(GpusimError, match=cause):
        read(tmp_path, TEXTS[name].replace(old, new))


def test_a_capacity_block_beside_other_nodes_keeps_its_counts(tmp_path):
    config = yaml.safe_load(TEXTS["parallelcluster"])
    queues = config["Scheduling"]["SlurmQueues"]
    block = {"Name": "b", "InstanceType": "p5.48xlarge", "MinCount": 4, "MaxCount": 4}
    queues.append({"Name": "block", "CapacityType": "CAPACITY_BLOCK", "ComputeResources": [block]})
    manifest = read(tmp_path, yaml.safe_dump(config))
    rule = tuned(manifest, SPEC, POINTS[0])
    assert (rule.min_nodes, rule.max_nodes, rule.resume_timeout) == (6, 36, 2100)
    assert yaml.safe_load(manifest.with_settings(rule))["Scheduling"]["SlurmQueues"] == queues


GROUP = """
kind: LeaderWorkerSet
metadata: {name: chat}
spec:
  leaderWorkerTemplate:
    size: 3
    workerTemplate: {spec: {containers: [{resources: {limits: {nvidia.com/gpu: 8}}}]}}
---
"""


@pytest.mark.parametrize(
    ("text", "gpus"),
    [
        (DEPLOYED, 4),
        (DEPLOYED.replace("scaleTargetRef: {name: chat}", "scaleTargetRef: {name: other}"), None),
        (GROUP + DEPLOYED.replace("scaleTargetRef: {", "scaleTargetRef: {kind: LeaderWorkerSet, "), 24),
        (TEXTS["deployment"], 2),
        (TEXTS["knative_named_revision"], 2),
        (TEXTS["kserve_knative"], 8),
        (TEXTS["ray_serve"], 2),
    ],
    ids=range(7),
)
def test_a_replica_has_the_gpus_of_the_pods_that_are_scaled(tmp_path, text, gpus):
    assert read(tmp_path, text).workload.gpus == gpus


@pytest.mark.parametrize(
    ("env", "named"),
    [
        ("inference", ["--max-num-seqs is 32, and 16 is simulated", "env.grace_s=30"]),
        ("llm", ["env.max_num_seqs=32", "the profile is for 1", "the model"]),
    ],
)
def test_the_pods_gpus_are_billed_and_their_other_settings_are_named(tmp_path, env, named):
    (path := tmp_path / "in.yaml").write_text(DEPLOYED)
    inputs = read_inputs(compose((f"env={env}", "workload.days=0.01", "device=cpu", f"current={path}")), None)
    assert inputs.problem.spec.model.supply.replica_gpus == 4
    assert all(any(words in each for each in inputs.warnings) for words in named), inputs.warnings


def test_an_engine_with_its_prefix_cache_off_is_simulated_without_one(tmp_path):
    (path := tmp_path / "in.yaml").write_text(DEPLOYED.replace("--enable-prefix", "--no-enable-prefix"))
    keys = ("env=llm", "workload.days=0.01", "device=cpu", f"current={path}", "workload.prefix_hit_rate=0.5")
    inputs = read_inputs(compose(keys), None)
    assert inputs.problem.spec.nominal.service.cache is None and "env.prefix_caching=false" in inputs.warnings[0]
    inputs = read_inputs(compose((*keys, "env.prefix_caching=true")), None)
    assert inputs.problem.spec.nominal.service.cache and any("has no prefix cache" in each for each in inputs.warnings)
