import dataclasses
import random
import textwrap

import pytest
import yaml

from gpusim import GpusimError
from gpusim.autoscalers.reading import read_manifest
from gpusim.autoscalers.writing import write_manifest
from gpusim.settings import rules
from tests.autoscalers.random_settings import SYSTEMS, random_settings
from tests.helpers import problem

SPEC = problem().spec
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
        autoscaling.knative.dev/initial-scale: "2"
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
        if system == "kpa":  # A Service cannot hold the cluster-wide settings.
            defaults = {key: getattr(rules.KpaSettings(), key) for key in ("max_scale_up_rate", "max_scale_down_rate")}
            settings = dataclasses.replace(settings, **defaults, enable_scale_to_zero=True)
        if system == "keda" and not settings.may_sleep:  # KEDA's own timers then have no effect, and are left out.
            settings = dataclasses.replace(
                settings, polling_interval=30, cooldown_period=300, initial_cooldown_period=0
            )
        if system == "ray_serve":
            settings = dataclasses.replace(settings, max_ongoing_requests=7)
        assert read(write_manifest(settings, SPEC)).rule == settings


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
            "the rest of the Deployment, spec.behavior.scaleDown.polices",
        ),
        (
            KEDA,
            rules.KedaSettings(
                min_replica_count=0,
                max_replica_count=100,
                cooldown_period=60,
                metric={"target": 5},
                other_metrics=[
                    {
                        "signal": "arrival_rate",
                        "target": 4.5,
                        "query": 'sum(rate(http_requests_total{path="/queue"}[1m]))',
                    }
                ],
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
            "spec.template.metadata.annotations.autoscaling.knative.dev/initial-scale",
        ),
        (
            RAY,
            rules.RayServeSettings(
                min_replicas=1,
                max_replicas=9,
                target_ongoing_requests=2,
                upscaling_factor=0.5,
                downscaling_factor=0.5,
                max_ongoing_requests=5,
            ),
            "spec.serveConfigV2.applications[0].deployments[0].autoscaling_config.initial_replicas",
        ),
    ],
    ids=SYSTEMS[:4],
)
def test_pasted_configs_name_what_is_ignored(read, text, rule, ignored):
    from_a_chat = textwrap.indent(f"```yaml\n{text}```\n", "    ").replace("\n", "\r\n")
    for manifest in (read(text), read(from_a_chat, encoding="utf-16"), read(text.replace("\n", "\r"))):
        assert (manifest.rule, manifest.notes[-1]) == (rule, f"not simulated: {ignored}")


def test_fragments(read):
    assert read("autoscaling.knative.dev/target: 10").rule == rules.KpaSettings(min_scale=0, max_scale=0, target=10)
    assert read("min_replicas: 0\nmax_replicas: 4").rule == rules.RayServeSettings(
        min_replicas=0, max_replicas=4, target_ongoing_requests=2
    )


@pytest.mark.parametrize(
    ("text", "system"),
    [
        ("kind: Deployment\nspec: {replicas: 2}\nmetadata: {annotations: {autoscaling.knative.dev/target: 3}}", "kpa"),
        (HPA.replace("  namespace: prod", "  annotations: {autoscaling.knative.dev/target: 3}"), "hpa"),
        (HPA.replace("llm-hpa", "keda-hpa-llm") + KEDA, "keda"),
        (HPA + "kind: InferenceService\nmetadata: {annotations: {serving.kserve.io/autoscalerClass: external}}", "hpa"),
        ("rules: {queue: {extra_gpus: 2}}", "queue"),
    ],
)
def test_a_file_that_fits_several_systems_is_read_as_the_one_that_scales(read, text, system):
    assert isinstance(read(text).rule, type(getattr(rules.Rules(), system)))


def test_the_user_names_the_signal_of_an_unclear_metric(read):
    unclear = HPA.replace("vllm:num_requests_waiting", "queue_latency_seconds")
    with pytest.raises(GpusimError, match="current_signal="):
        read(unclear)
    assert read(unclear, "running").rule.metric.signal == "running"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HPA.replace("type: Pods", "type: ContainerResource"), "Resource metrics, such as CPU"),
        (
            HPA.replace("autoscaling/v2", "autoscaling/v2beta1")
            .replace("metric:", "metricName:")
            .replace("target:", "targetAverageValue:"),
            "v2beta1 is obsolete",
        ),
        (
            "apiVersion: autoscaling/v1\nkind: HorizontalPodAutoscaler\nspec: {maxReplicas: 3}",
            "autoscaling/v1 is obsolete",
        ),
        (
            "kind: InferenceService\nmetadata: {annotations: {serving.kserve.io/deploymentMode: Standard}}",
            "scaled on CPU",
        ),
        (
            "kind: ScaledObject\nspec: {triggers: [{type: cron, metadata: {timezone: Mars, start: a, end: b, desiredReplicas: 1}}]}",
            "time zone",
        ),
        (
            "kind: ScaledObject\nspec: {triggers: [{type: cron, metadata: {timezone: UTC, start: 0 25 * * *, end: b, desiredReplicas: 1}}]}",
            "not a cron time",
        ),
        (KEDA.replace("ScaledObject", "ScaledJob"), "ScaledJob is not simulated"),
        (HPA + KEDA, "2 autoscalers"),
        (HPA.replace("  maxReplicas: 40\n", ""), "spec.maxReplicas is missing"),
        (HPA.replace("maxReplicas: 40", "maxReplicas: 1e999"), "not a valid quantity"),
        (HPA.replace("2500m", "lots"), "not a valid quantity"),
        (HPA.replace("600", "-1"), "stabilization_window_seconds is -1"),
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


def test_what_cannot_be_modelled_is_left_out_with_a_warning_where_other_triggers_remain(read):
    manifest = read(KEDA.replace("http_requests_total", "generation_tokens_total") + "  - {type: kafka}")
    assert manifest.rule.other_metrics == ()
    left_out = [note for note in manifest.notes if note.startswith("LEFT OUT")]
    assert len(left_out) == 2 and "generation_tokens_total" in left_out[0] and "kafka" in left_out[1]


@pytest.mark.parametrize(
    ("text", "metric", "percent"),
    [("1.0", "concurrency", 100), ("0.8", "concurrency", 80), ("80", "concurrency", 80), ("80", "rps", 70)],
)
def test_the_config_map_s_utilisation_is_a_fraction_or_a_percent(read, text, metric, percent):
    pasted = f"autoscaling.knative.dev/metric: {metric}\n---\nkind: ConfigMap\nmetadata: {{name: config-autoscaler}}\n"
    assert (
        read(f'{pasted}data: {{container-concurrency-target-percentage: "{text}"}}').rule.target_utilization_percentage
        == percent
    )


def test_a_file_for_another_system_takes_the_target_and_marks_what_to_replace(read):
    hostile = HPA.replace("name: llm-hpa", 'name: "Old\\nkind: Secret # <b>"').replace(
        "kind: Deployment, name: llm}", "kind: StatefulSet, name: llm.v2}"
    )
    rule = random_settings("keda", random.Random(0))
    text = write_manifest(rule, SPEC, read(hostile).target)
    document = yaml.safe_load(text)
    assert (document["kind"], document["metadata"]) == ("ScaledObject", {"name": "llm-v2", "namespace": "prod"})
    assert document["spec"]["scaleTargetRef"] == {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "llm.v2"}
    assert text.splitlines()[1].endswith("kubectl delete hpa old-kind-secret-b -n prod")
    assert {line.split(":")[0].strip() for line in text.splitlines() if "# PLACEHOLDER" in line} == {
        "serverAddress",
        "query",
    }


def test_no_partial_config_map_is_written():
    text = write_manifest(rules.KpaSettings(min_scale=1, max_scale=0, target=3, max_scale_down_rate=1.5), SPEC)
    assert [each["kind"] for each in yaml.safe_load_all(text)] == ["Service"]
    assert "# It was scored with max-scale-down-rate: 1.5" in text
