import random
import textwrap

import pytest
import yaml

from gpusim import GpusimError
from gpusim.autoscalers.manifests import read_manifest, write_manifest
from gpusim.settings import rules
from tests.autoscalers.random_settings import SYSTEMS, random_settings
from tests.helpers import problem

PARAMS = problem().spec.params
HPA = """\
apiVersion: apps/v1
kind: Deployment
metadata: {name: llm}
spec: {replicas: 3}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: llm-hpa
  namespace: prod
spec:
  scaleTargetRef: {kind: Deployment, name: llm}
  maxReplicas: 40
  metrics:
  - type: Resource
    resource: {name: cpu, target: {type: Utilization, averageUtilization: 80}}
  - type: Pods
    pods:
      metric: {name: "vllm:num_requests_waiting"}
      target: {type: AverageValue, averageValue: 2500m}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600, polices: []}
---
"""
KEDA = """\
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
spec:
  cooldownPeriod: 60
  fallback: {replicas: 6}
  triggers:
  - {type: aws-sqs-queue, metadata: {awsRegion: eu-west-1}}
  - {type: prometheus, metadata: {query: 'sum(rate(http_requests_total{path="/queue"}[1m]))', threshold: "4.5"}}
"""
KNATIVE = """\
apiVersion: serving.knative.dev/v1
kind: Service
spec:
  template:
    metadata:
      annotations:
        autoscaling.knative.dev/minScale: "1"
        autoscaling.knative.dev/scale-down-delay: 1m30s
        autoscaling.knative.dev/target-burst-capacity: "-1"
    spec: {containerConcurrency: 8}
---
kind: ConfigMap
metadata: {name: config-autoscaler}
data: {stable-window: 2m, max-scale-down-rate: "1.5", scale-down-delay: 0s}
"""
RAY = """\
kind: RayService
spec:
  serveConfigV2: |
    applications:
    - deployments:
      - name: Model
        autoscaling_config: {max_replicas: 9, target_num_ongoing_requests_per_replica: 3, smoothing_factor: 0.5, initial_replicas: 2}
"""


@pytest.fixture
def read(tmp_path):
    def read_text(text, *signals, encoding="utf-8"):
        (tmp_path / "pasted.yaml").write_bytes(text.encode(encoding))
        return read_manifest(str(tmp_path / "pasted.yaml"), signals)

    return read_text


@pytest.mark.parametrize("system", SYSTEMS)
def test_exported_yaml_reads_back_the_same(read, system):
    rng = random.Random(0)
    for _ in range(25):
        settings = random_settings(system, rng)
        assert read(write_manifest(settings, PARAMS)).rule == settings


@pytest.mark.parametrize(
    ("text", "rule", "ignored"),
    [
        (
            HPA,
            rules.HpaSettings(
                min_replicas=1,
                max_replicas=40,
                metric={"signal": "waiting", "type": "Pods", "target": 2.5},
                behavior={"scale_down": {"stabilization_window_seconds": 600}},
            ),
            "the Deployment llm, metadata.namespace, spec.metrics[0], spec.behavior.scaleDown.polices",
        ),
        (
            KEDA,
            rules.KedaSettings(
                min_replica_count=0,
                max_replica_count=100,
                cooldown_period=60,
                metric={"target": 5},
                other_metrics=[{"signal": "arrival_rate", "target": 4.5}],
            ),
            "spec.fallback, spec.triggers[0].metadata.awsRegion",
        ),
        (
            KNATIVE,
            rules.KpaSettings(
                min_scale=1,
                max_scale=0,
                target=8,
                container_concurrency=8,
                scale_down_delay=90,
                window=120,
                max_scale_down_rate=1.5,
            ),
            "spec.template.metadata.annotations.autoscaling.knative.dev/target-burst-capacity",
        ),
        (
            RAY,
            rules.RayServeSettings(
                min_replicas=1, max_replicas=9, target_ongoing_requests=3, upscaling_factor=0.5, downscaling_factor=0.5
            ),
            "spec.serveConfigV2.applications[0].deployments[0].autoscaling_config.initial_replicas",
        ),
    ],
    ids=SYSTEMS[:4],
)
def test_pasted_configs_name_what_is_ignored(read, text, rule, ignored):
    from_a_chat = textwrap.indent(f"```yaml\n{text}```\n", "    ").replace("\n", "\r\n")
    for manifest in (read(text), read(from_a_chat, encoding="utf-16")):
        assert (manifest.rule, manifest.notes[-1]) == (rule, f"ignored: {ignored}")


def test_fragments(read):
    assert read("autoscaling.knative.dev/target: 10").rule == rules.KpaSettings(min_scale=0, max_scale=0, target=10)
    assert read("min_replicas: 0\nmax_replicas: 4").rule == rules.RayServeSettings(
        min_replicas=0, max_replicas=4, target_ongoing_requests=2
    )


def test_the_user_names_the_signal_of_an_unclear_metric(read):
    unclear = HPA.replace("vllm:num_requests_waiting", "queue_latency_seconds")
    with pytest.raises(GpusimError, match="current_signal="):
        read(unclear)
    assert read(unclear, "running").rule.metric.signal == "running"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HPA.replace("type: Pods", "type: ContainerResource"), "Resource and ContainerResource metrics"),
        (KEDA.replace("ScaledObject", "ScaledJob"), "ScaledJob is not simulated"),
        (HPA + KEDA, "2 autoscalers"),
        (HPA.replace("  maxReplicas: 40\n", ""), "spec.maxReplicas is missing"),
        (HPA.replace("2500m", "lots"), "not a valid quantity"),
        (HPA.replace("600", "-1"), "stabilization_window_seconds=-1"),
        (HPA.replace("  maxReplicas", "\tmaxReplicas"), "line 13"),
        (HPA.replace("40", "{{ .Values.max }}"), "Helm"),
        ("kind: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: &a [*a]", "too large or too deep"),
        ("hello", "holds no HPA"),
    ],
    ids=lambda value: value[-25:],
)
def test_what_is_not_simulated_is_refused_by_name(read, text, message):
    with pytest.raises(GpusimError, match=message):
        read(text)


def test_a_name_stays_text_in_a_manifest():
    name = "x\nkind: Secret # <b>"
    assert yaml.safe_load(write_manifest(rules.StaticSettings(gpus=2), PARAMS, name))["metadata"] == {"name": name}
