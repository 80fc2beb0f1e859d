"""The file in `current` says how requests reach replicas, how late metrics come, and how replicas stop."""

import shutil
from pathlib import Path

import pytest
import yaml

import gpusim
from gpusim.autoscalers.catalogue import resolve
from gpusim.autoscalers.queries.expressions import steady_value
from gpusim.autoscalers.queries.metrics import expression_of
from gpusim.autoscalers.writing import write_manifest
from gpusim.commands import config
from gpusim.commands.config.earlier import settings_from_earlier
from gpusim.commands.platform import fill_settings
from gpusim.settings.rules import KpaSettings
from gpusim.storage import folders
from tests.autoscalers.upstream_cases import TEXTS, read
from tests.helpers import problem

LIVE = {path.stem: path.read_text() for path in (Path(__file__).parents[1] / "data" / "live").iterdir()}
KNATIVE = """apiVersion: serving.knative.dev/v1
kind: Service
spec: {template: {metadata: {annotations: {%s}}, spec: {%s}}}
"""
RAY = "name: Model\nmax_ongoing_requests: 8\nautoscaling_config: {max_replicas: 5, %s}\n"
KEDA = "kind: ScaledObject\nspec: {scaleTargetRef: {name: a}, triggers: [%s]}\n"
PODS = "---\nkind: Deployment\nmetadata: {name: %s}\nspec: {template: {spec: {%s}}}\n"
SQS = "{type: aws-sqs-queue, metadata: {queueLength: '5'}}"
DEFAULT_POLICY = "policy: {policy_function: 'ray.serve.autoscaling_policy:default_autoscaling_policy'}"


def on(query):
    return f"{{type: prometheus, metadata: {{query: 'sum({query})', threshold: '5'}}}}"


PLAIN = KEDA % on("vllm:num_requests_running")


def fleet_of(settings):
    return settings.eval.routing, settings.env.metric_delay_s, settings.env.gauges, settings.env.grace_s


def filled(folder, text, *overrides):
    (path := folder / "in.yaml").write_text(text)
    return fill_settings(config.compose(["env=inference", f"current={path}", *overrides]))


@pytest.mark.parametrize(
    ("text", "fleet"),
    [
        (PLAIN, ("random", 30, "sample", 30)),
        (KEDA % on('vllm:num_requests_running{job="kafka"}'), ("random", 30, "sample", 30)),
        (KEDA % SQS, ("shared", 0, "sample", 30)),
        (KEDA % on("rabbitmq_queue_messages_ready"), ("shared", 30, "sample", 30)),
        (KEDA % on("llm_d_epp_request_running"), ("least_busy", 30, "sample", 30)),
        (KEDA % on("llm_d_epp_flow_control_queue_size"), ("shared", 30, "sample", 30)),
        (PLAIN + "---\nkind: InferencePool\n", ("least_busy", 30, "sample", 30)),
        (
            PLAIN + PODS % ("b", "containers: [{args: [--routing-logic, roundrobin]}]"),
            ("round_robin", 30, "sample", 30),
        ),
        (PLAIN + PODS % ("b", "containers: [{args: [--routing-logic=session]}]"), ("random", 30, "sample", 30)),
        (KNATIVE % ("", ""), ("two_choices", 0, "mean", 300)),
        (KNATIVE % ("", "containerConcurrency: 16, timeoutSeconds: 45"), ("shared", 0, "mean", 45)),
        (KNATIVE % ("", "containerConcurrency: 17"), ("round_robin", 0, "mean", 300)),
        (KNATIVE % ("autoscaling.knative.dev/target-burst-capacity: '0'", ""), ("random", 0, "mean", 300)),
        (LIVE["kserve"], ("shared", 0, "mean", 90)),
        (TEXTS["kserve_keda"], ("random", 30, "sample", 30)),
        (RAY % DEFAULT_POLICY, ("two_choices", 0, "mean", 20)),
        (RAY % "min_replicas: 0" + "graceful_shutdown_timeout_s: 7.5", ("shared", 0, "mean", 7.5)),
    ],
    ids=range(17),
)
def test_each_platform_gives_the_unset_keys_their_values(tmp_path, text, fleet):
    assert fleet_of(filled(tmp_path, text).settings) == fleet


@pytest.mark.parametrize(
    ("container", "grace_s"),
    [
        ("image: 'vllm/vllm-openai:v0.11.0'", 100),
        ("image: 'vllm/vllm-openai:v0.18.0'", 0),
        ("image: 'vllm/vllm-openai:v0.18.0', lifecycle: {preStop: {sleep: {seconds: 20}}}", 20),
        ("image: 'vllm/vllm-openai:v0.18.0', lifecycle: {preStop: {httpGet: {path: /drain}}}", 100),
        ("image: 'vllm/vllm-openai:v0.18.0', args: [--shutdown-timeout, $(UNKNOWN)]", 100),
        ("args: [--shutdown-timeout=40], lifecycle: {preStop: {exec: {command: [sh, -c, sleep 5]}}}", 45),
        ("args: [--shutdown-timeout=400]", 100),
    ],
)
def test_the_grace_ends_when_the_pod_is_killed_or_vllm_aborts(tmp_path, container, grace_s):
    pods = PODS % ("a", f"terminationGracePeriodSeconds: 100, containers: [{{{container}}}]")
    assert read(tmp_path, PLAIN + pods).platform.grace_s == grace_s


def test_a_typed_key_wins_and_the_note_lists_the_others(tmp_path):
    settings, *_, note = filled(tmp_path, RAY % "", "eval.routing=random", "env.grace_s=99")
    assert fleet_of(settings) == ("random", 0, "mean", 99)
    assert "behind Ray Serve, with env.metric_delay_s=0 env.gauges=mean;" in note


def test_a_live_scaled_object_is_read_with_its_pods_and_an_env_gets_that_fleet(tmp_path):
    manifest = read(tmp_path, LIVE["keda"], has_tokens=True)
    assert manifest.notes[-1] == "not simulated: the HorizontalPodAutoscaler, the rest of the Deployment"
    rates = {"arrival_rate": 5, "completion_rate": 4, "prompt_token_rate": 4000, "output_token_rate": 800, "ready": 2}
    assert steady_value(expression_of(manifest.rule.metric), rates) == pytest.approx(5 * (1000 + 3 * 200))
    spec = gpusim.make_env("llm", 1, "cpu", overrides=[f"current={tmp_path / 'in.yaml'}", "workload.days=0.1"]).spec
    assert (spec.routing, spec.env.grace_s, spec.model.supply.replica_gpus) == ("least_busy", 60, 2)
    assert (spec.model.service.slots, spec.env.max_num_batched_tokens) == (32, 4096)


def test_an_object_that_an_operator_made_counts_only_without_its_owner(tmp_path):
    items = yaml.safe_load(LIVE["kserve"])["items"]
    for first, least in ((0, 1), (1, 0)):  # KServe's minimum is 1, and Knative's is 0.
        rule = read(tmp_path, yaml.safe_dump_all(items[first:])).rule
        assert (rule.min_scale, rule.max_scale, rule.container_concurrency) == (least, 9, 8)


def test_a_new_manifest_names_the_grace_that_was_simulated():
    spec = problem("env=inference", "workload.days=0.1", "env.grace_s=75").spec
    assert "a grace period of 75 s (timeoutSeconds)" in write_manifest(resolve(KpaSettings(), spec), spec)


SHORT = (
    "env=inference",
    "workload.days=0.01",
    "env.window_s=60",
    "env.num_envs=4",
    "eval.warm_up_s=0",
    "compile=false",
)
TRAINING = ("agent=dqn", "train.total_steps=16", "policies=[]", "eval.episodes=2")


@pytest.mark.parametrize("current", [["current=a.yaml"], []], ids=["edited", "added"])
def test_a_run_keeps_its_fleet_whatever_happens_to_the_manifest(cli, current):
    Path("a.yaml").write_text(RAY % "")
    command, fleet = (*SHORT, *TRAINING, *current), ("two_choices", 0, "mean", 20)
    fleet = fleet if current else ("random", 30, "sample", 30)
    gpusim.train(overrides=command, out="run")
    Path("a.yaml").write_text(KNATIVE % ("", "containerConcurrency: 4"))
    assert fleet_of(config.validate(folders.read_config("run"))) == fleet
    assert fleet_of(fill_settings(settings_from_earlier(["run=run"])).settings) == fleet

    # The same command continues a run that stopped, and one that differs in a filled key does not.
    shutil.copytree("run", "stopped", ignore=shutil.ignore_patterns("summary.json"))
    assert not folders.holds_run(Path("stopped"), config.compose([*command, "env.grace_s=1"]), "train")
    gpusim.train(overrides=command, out="stopped")
    gpusim.train(overrides=[*SHORT, "resume=run", "current=a.yaml"])
    for folder in ("stopped", "run"):
        assert fleet_of(config.validate(folders.read_config(folder))) == fleet
    assert folders.holds_run(Path("run"), config.compose([*command, "current=a.yaml"]), "train")


def test_an_earlier_run_with_no_manifest_takes_the_platform_of_a_new_one(cli):
    Path("a.yaml").write_text(RAY % "")
    gpusim.compare("inference", [*SHORT, "policies=[predictive]", "env.grace_s=50"], out="run")
    settings = fill_settings(settings_from_earlier(["run=run", "current=a.yaml"])).settings
    assert fleet_of(settings) == ("two_choices", 0, "mean", 50)
