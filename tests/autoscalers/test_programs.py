"""The real programs, or their schemas, take every kind of file that gpusim writes. `make upstream-check` runs this."""

import functools
import json
import os
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from gpusim.autoscalers.catalogue import resolve, settings_at
from gpusim.autoscalers.queries.vllm import QUERIES, metric_on
from gpusim.autoscalers.writing import write_manifest
from gpusim.settings import rules
from tests.autoscalers import prometheus_cases as fleet
from tests.autoscalers.upstream_cases import TEXTS, random_point, read, tuned
from tests.helpers import problem
from tests.test_kubernetes import kubectl  # noqa: F401

pytestmark = pytest.mark.skipif("GPUSIM_UPSTREAM" not in os.environ, reason="run `make upstream-check`")
ROOT, ROUNDS = Path(os.environ.get("GPUSIM_UPSTREAM", "")), 24
FLEETS = (["env=llm"], ["env=inference"], ["env=inference", "workload.duration_s=120", "env.slots_per_gpu=1"])
HPA = TEXTS["hpa_min_zero"].replace("minReplicas: 0", "minReplicas: 2")  # Kubernetes 1.34 takes no minimum of 0.


@pytest.fixture(scope="module")
def documents(tmp_path_factory):
    """Return the documents of every edited and every new file, over random tuned settings."""
    rng, folder, texts = random.Random(0), tmp_path_factory.mktemp("written"), []
    specs = [problem(*keys, "workload.days=0.01", "env.min_gpus=0").spec for keys in FLEETS]
    manifests = [read(folder, text) for text in (TEXTS | {"hpa_min_zero": HPA}).values()]
    for index in range(ROUNDS):
        spec = specs[index % len(specs)]
        texts += [each.with_settings(tuned(each, spec, random_point(rng))) for each in manifests]
        metric = metric_on(rng.choice(list(QUERIES)), 1) if spec is specs[0] else rules.Metric()
        hpa = rules.HpaSettings(metric=rules.Metric(signal=metric.signal, type=rng.choice(["Pods", "AverageValue"])))
        kpa = rules.KpaSettings(metric=rng.choice(["rps", "concurrency"]))
        for base in (hpa, rules.KedaSettings(metric=metric), kpa, rules.RayServeSettings()):
            rule = settings_at(resolve(base, spec), random_point(rng), spec, 12)
            texts.append(write_manifest(rule, spec, rng.choice(manifests).target))
    return [document for text in texts for document in yaml.safe_load_all(text)]


def is_built_in(document):
    return document.get("kind") in ("HorizontalPodAutoscaler", "Deployment")


def test_the_api_server_takes_its_own_kinds(documents, kubectl):  # noqa: F811
    Path("all.yaml").write_text(yaml.safe_dump_all(own := list(filter(is_built_in, documents))))
    run = kubectl("create", "--dry-run=server", "--validate=strict", "--filename=all.yaml")
    assert (run.returncode, run.stderr, len(run.stdout.splitlines())) == (0, "", len(own))

    Path("deployment.yaml").write_text(TEXTS["deployment"])
    target, spec = read(Path(), TEXTS["deployment"]).target, fleet.SPEC
    Path("patch.yaml").write_text(write_manifest(rules.StaticSettings(gpus=17), spec, target))
    assert kubectl("create", "--filename=deployment.yaml").returncode == 0
    patched = kubectl("patch", "--filename=patch.yaml", "--patch-file=patch.yaml", "--output=jsonpath={.spec.replicas}")
    assert patched.stdout == "17"


def test_the_schemas_take_the_other_kinds_and_refuse_mistakes(documents):
    mistakes = [
        TEXTS["keda_sqs"].replace("minReplicaCount", "minReplicas"),
        TEXTS["keda_sqs"].replace('"2"', "2"),
        TEXTS["knative_named_revision"].replace("containers", "container"),
        TEXTS["kserve_knative"].replace("scaleTarget: 4", "scaleTarget: 4.5"),
        TEXTS["kserve_keda"].replace("stabilizationWindowSeconds", "window"),
        TEXTS["ray_serve"].replace("min_replicas: 1", "min_replicas: 3"),
        TEXTS["ray_serve"].replace("initial_replicas: 2", "look_back_period_s: 15"),
        TEXTS["parallelcluster"].replace("Name: gpu", "Name: gpu\n      CapacityType: CAPACITY_BLOCK"),
    ]
    others = [each for each in documents if not is_built_in(each)]
    command = ["unshare", "--net", ROOT / "conda/bin/python", "-I", Path(__file__).parents[1] / "schemas.py"]
    given = json.dumps([*others, *map(yaml.safe_load, mistakes)])
    run = subprocess.run(command, input=given, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stderr
    errors = json.loads(run.stdout)
    assert set(errors[: len(others)]) == {None}
    assert [text for text, error in zip(mistakes, errors[len(others) :], strict=True) if error is None] == []


def exported_series():
    """Return what the pods of the made-up fleet export. Their load is shared evenly."""
    series = []

    def add(name, value, labels="", is_counter=False, pods=fleet.READY):
        for pod in range(max(pods)):
            is_there = pod < np.array(pods)
            values = value(pod, np.array(fleet.READY)) * is_there
            cells = np.where(is_there, ((15 * values).cumsum() if is_counter else values).astype(str), "stale")
            series.append({"series": f'{name}{{pod="{pod}"{labels}}}', "values": " ".join(cells)})

    def shared(total):
        return lambda pod, ready: total / ready

    count = functools.partial(add, is_counter=True)
    add("vllm:num_requests_running", shared(fleet.RUNNING))
    add("vllm:num_requests_waiting", shared(fleet.WAITING))
    add("vllm:kv_cache_usage_perc", shared(fleet.KV_USAGE))
    for gpu in range(2):
        add("DCGM_FI_DEV_GPU_UTIL", lambda pod, ready: 100, f',gpu="{gpu}"')
    for name in ("up", "kube_pod_status_ready"):
        add(name, lambda pod, ready: 1 * (pod < ready), ',condition="true"', pods=fleet.REQUESTED)
    for reason, share in (("stop", 1), ("abort", 0)):
        count("vllm:request_success_total", shared(fleet.COMPLETIONS * share), f',finished_reason="{reason}"')
    count("nv_inference_request_success", shared(fleet.COMPLETIONS))
    count("nv_inference_queue_duration_us", shared(fleet.WAITING * 1e6))
    for name, latency, edges in (
        ("time_to_first_token", fleet.TTFT, "0.25 0.5 0.75 1 +Inf"),
        ("request_time_per_output_token", fleet.TPOT, "0.01 0.025 0.05 +Inf"),
    ):
        for edge in edges.split():
            count(f"vllm:{name}_seconds_bucket", shared(fleet.COMPLETIONS * latency.cdf(float(edge))), f',le="{edge}"')
    return series


def promtool(folder, queries, series):
    """Return each query's values at the fleet's STEPS. promtool prints a value where it expected another."""
    wrong = [{"labels": '{no="such"}', "value": -1}]
    cases = [
        {"expr": each, "eval_time": f"{15 * step}s", "exp_samples": wrong} for each in queries for step in fleet.STEPS
    ]
    test = {"interval": "15s", "input_series": series, "promql_expr_test": cases}
    (path := folder / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    run = subprocess.run([ROOT / "debian/usr/bin/promtool", "test", "rules", path], capture_output=True, text=True)
    values = re.findall(r"got: .* (\S+)\n", run.stdout + run.stderr)
    assert len(values) == len(cases), run.stderr[:2000]
    return np.array(values).reshape(len(queries), -1)


def test_promtool_gives_the_recorded_values(tmp_path):
    values = promtool(tmp_path, fleet.VALUES, exported_series()).astype(float)
    assert dict(zip(fleet.VALUES, map(tuple, values), strict=True)) == {
        query: pytest.approx(each, rel=1e-3) for query, each in fleet.VALUES.items()
    }


def test_promtool_parses_every_written_query(tmp_path, documents):
    triggers = [each for document in documents for each in document.get("spec", {}).get("triggers", ())]
    queries = {each["metadata"]["query"] for each in triggers if each["type"] == "prometheus"}
    records = [{"record": f"query{index}", "expr": query} for index, query in enumerate(sorted(queries))]
    (path := tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "all", "rules": records}]}))
    run = subprocess.run([ROOT / "debian/usr/bin/promtool", "check", "rules", path], capture_output=True, text=True)
    assert run.returncode == 0 and len(queries) > 5, run.stderr
