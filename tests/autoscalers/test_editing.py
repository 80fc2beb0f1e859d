"""A tuned file differs from the user's only where it was tuned, reads back as what was scored, and is valid."""

import json
import re
import textwrap
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gpusim.autoscalers.catalogue import resolve, settings_at
from gpusim.autoscalers.reading import read_manifest
from gpusim.autoscalers.spaces import DIMENSIONS
from gpusim.autoscalers.writing import write_manifest
from gpusim.settings import rules
from tests.autoscalers import test_manifests as pasted
from tests.helpers import problem

SPEC = problem("env=inference", "workload.days=0.01", "env.min_gpus=0").spec
CASES = Path(__file__).parents[1] / "data" / "manifests"
KSERVE_KEDA = """\
kind: InferenceService
metadata: {annotations: {serving.kserve.io/autoscalerClass: keda}}
spec:
  predictor:
    maxReplicas: 9
    autoScaling:
      metrics:
      - type: External
        external: {metric: {backend: prometheus, query: 'sum(vllm:num_requests_running)'}, target: {value: 2}}
"""
IDLE_KEDA = pasted.KEDA.replace("  cooldownPeriod", "  idleReplicaCount: 0\n  minReplicaCount: 2\n  cooldownPeriod")
TEXTS = [path.read_text() for path in sorted(CASES.iterdir()) if path.stem != "kv_cache"]
TEXTS += [
    pasted.HPA,
    pasted.KEDA,
    pasted.KNATIVE,
    pasted.RAY,
    KSERVE_KEDA,
    IDLE_KEDA,
    "kind: Deployment\nspec: {replicas: 3}",
]
TUNED_KEYS = re.compile(
    r"minReplica(s|Count)|averageValue|threshold|queueLength|value|scaleTarget|replicas|pollingInterval|cooldownPeriod"
    r"|stabilizationWindowSeconds|selectPolicy|type|periodSeconds|autoscaling\.keda\.sh/paused-replicas"
    r"|autoscaling\.knative\.dev/(min-?[sS]cale|activation-scale|target(-utilization-percentage)?|window|panic-.*|scale-down-delay)"
    r"|(min|initial)_replicas|target_ongoing_requests|(up|down)scal(e_delay_s|ing_factor)|look_back_period_s"
)
points = st.lists(st.floats(0, 1), min_size=DIMENSIONS, max_size=DIMENSIONS)


def leaves(node, path=()):
    if isinstance(node, str) and "autoscaling_config" in node:
        node = yaml.safe_load(node)
    if not isinstance(node, dict | list):
        return {path: node}
    children = node.items() if isinstance(node, dict) else enumerate(node)
    return {key: leaf for name, child in children for key, leaf in leaves(child, (*path, name)).items()}


@st.composite
def manifests(draw):
    """Draw a known manifest with fields that gpusim does not know, as some tool or person might have saved it."""
    text, style = draw(st.sampled_from(TEXTS)), draw(st.sampled_from(["as it is", "block", "flow", "json", "list"]))
    documents = [each for each in yaml.safe_load_all(text) if each]
    if style != "as it is":
        documents[-1]["x-unknown"] = draw(
            st.sampled_from(["yes", "0755", None, "é: #", [1, {"minReplicas": 1.5}], "a\nb\n"])
        )
        options = {"sort_keys": draw(st.booleans()), "indent": draw(st.sampled_from([2, 4]))}
        text = yaml.safe_dump_all(documents, default_flow_style=None if style == "flow" else False, **options)
    if style in ("json", "list"):
        whole = {"kind": "List", "items": documents}
        return json.dumps(whole, indent=4) + "\n" if style == "json" else yaml.safe_dump(whole)
    other = draw(st.sampled_from(["", "# another\nkind:    Service\nspec: { a: null,  b: ~ }\n---\n", "---\n"]))
    return f"{other}# first\n{text.rstrip()}\n\n# last\n".replace("\n", draw(st.sampled_from(["\n", "\r\n"])))


def tuned_from(folder, text, point):
    (folder / "in.yaml").write_bytes(text.encode())
    manifest = read_manifest(folder / "in.yaml")
    base = resolve(manifest.found.rule, SPEC)
    is_static = isinstance(base, rules.StaticSettings)
    tuned = rules.StaticSettings(gpus=7) if is_static else manifest.found.writable(settings_at(base, point, SPEC, 12))
    (folder / "out.yaml").write_bytes((after := manifest.with_settings(tuned)).encode())
    assert read_manifest(folder / "out.yaml").rule == tuned
    return tuned, after


@settings(max_examples=60)
@given(manifests(), points)
def test_only_tuned_values_change_and_they_read_back(tmp_path, text, point):
    after = tuned_from(tmp_path, text, point)[1]
    old, new = (leaves(list(yaml.safe_load_all(each))) for each in (text, after))
    changed = {path for path in old.keys() | new.keys() if old.get(path, KeyError) != new.get(path, KeyError)}
    assert all(TUNED_KEYS.fullmatch(str(path[-1])) and "x-unknown" not in path for path in changed), changed
    assert all("policies" in path for path in changed if path[-1] == "type")
    # The other fields keep their order.
    assert [path for path in old if path not in changed] == [path for path in new if path not in changed]
    assert re.findall(r"(?m)(?:^| )# .*", after) == re.findall(r"(?m)(?:^| )# .*", text)
    assert after.count("\r\n") == after.count("\n") * ("\r\n" in text)
    if text.startswith("{"):
        assert json.loads(after)


@settings(max_examples=10)
@given(points)
def test_a_target_for_sqs_is_a_whole_number(tmp_path, point):
    after = tuned_from(tmp_path, (CASES / "sqs.yaml").read_text(), point)[1]
    assert re.fullmatch(r"[1-9]\d*", yaml.safe_load(after)["spec"]["triggers"][0]["metadata"]["queueLength"])


def assert_within_documented_bounds(document):
    """Check the bounds in KEDA's ScaledObject specification and in Knative's pages on its annotations."""
    if document.get("kind") == "ScaledObject":
        spec = document["spec"]
        least = spec.get("minReplicaCount", 0)
        assert spec.get("idleReplicaCount", -1) < least <= spec.get("maxReplicaCount", 100)
        assert all(isinstance(value, str) for each in spec["triggers"] for value in each["metadata"].values())
        for rule in spec["advanced"]["horizontalPodAutoscalerConfig"]["behavior"].values():
            assert 0 <= rule["stabilizationWindowSeconds"] <= 3600
            assert all(each["value"] > 0 and 0 < each["periodSeconds"] <= 1800 for each in rule["policies"])
    texts = {
        path[-1].split("/")[1]: value
        for path, value in leaves(document).items()
        if "autoscaling.knative" in str(path[-1])
    }
    assert all(isinstance(value, str) for value in texts.values())
    values = {key: float(value.removesuffix("s")) for key, value in texts.items() if re.fullmatch(r"[\d.]+s?", value)}
    bounds = {"window": (6, 3600), "panic-window-percentage": (1, 100), "panic-threshold-percentage": (110, 1000)}
    bounds |= {"target-utilization-percentage": (1, 100), "target": (0.01, 1e9), "scale-down-delay": (0, 3600)}
    bounds["activation-scale"] = (max(2, values.get("min-scale", 0)), values.get("max-scale") or 1e9)
    assert all(low <= values.get(key, low) <= high for key, (low, high) in bounds.items() if key in values)
    assert values.get("window", 0) % 1 == 0 and values.get("min-scale", 0) <= (values.get("max-scale") or 1e9)


@settings(max_examples=25)
@given(st.sampled_from([text for text in TEXTS if re.search("ScaledObject|knative", text)]), points)
def test_keda_and_knative_files_stay_within_their_bounds(tmp_path, text, point):
    tuned, after = tuned_from(tmp_path, text, point)
    for document in (*yaml.safe_load_all(after), yaml.safe_load(write_manifest(tuned, SPEC))):
        assert_within_documented_bounds(document)


def test_the_server_s_own_fields_go_and_other_lines_stay_to_the_letter(tmp_path):
    kept = [
        "  name:   llm   # ours",
        "  labels: { a: null,  b: ~ }",
        "  scaleTargetRef: { kind: Deployment, name: llm }",
    ]
    text = pasted.HPA.split("---\n")[1].replace(
        "  name: llm-hpa", f"{kept[0]}\n{kept[1]}\n  resourceVersion: '7'\n  managedFields: [{{}}]"
    )
    text = text.replace("  scaleTargetRef: {kind: Deployment, name: llm}", kept[2]) + "status:\n  currentReplicas: 3\n"
    after = tuned_from(tmp_path, text, [0.5] * DIMENSIONS)[1]
    assert set(kept) <= set(after.splitlines()) and not re.search("status|resourceVersion|managedFields", after)


@pytest.mark.parametrize("use", ["*shared", "{<<: *shared}"])
def test_what_an_alias_shares_changes_only_in_the_autoscaler(tmp_path, use):
    text = textwrap.dedent(f"""\
        x-defaults: &shared {{scaleDown: {{stabilizationWindowSeconds: 77}}}}
        kind: HorizontalPodAutoscaler
        spec:
          maxReplicas: 9
          metrics: [{{type: Pods, pods: {{metric: {{name: queue}}, target: {{averageValue: 2}}}}}}]
          behavior: {use}
        """)
    after = tuned_from(tmp_path, text, [0.5] * DIMENSIONS)[1]
    assert yaml.safe_load(after)["x-defaults"] == {"scaleDown": {"stabilizationWindowSeconds": 77}}
