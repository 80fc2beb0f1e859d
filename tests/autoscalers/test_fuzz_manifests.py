"""A damaged manifest gives a result or a one-line error, and no field that gpusim does not use is ever shown."""

import copy
import datetime
import json
import os
import random
import re
from pathlib import Path

import pytest
import torch
import yaml

from gpusim import GpusimError
from gpusim.autoscalers.catalogue import build, resolve
from gpusim.autoscalers.caveats import caveats
from gpusim.autoscalers.writing import write_manifest
from gpusim.settings.rules import KedaSettings
from tests.autoscalers.upstream_cases import TEXTS, places, random_point, read, tuned
from tests.helpers import problem

FLEET = problem("env=inference", "workload.days=0.01", "env.min_gpus=0")
SPEC, DATA = FLEET.spec, Path(__file__).parents[1] / "data"
SEEDS = [*TEXTS.values(), *(path.read_text() for path in sorted([*DATA.glob("manifests/*"), *DATA.glob("slurm/*")]))]
ROUNDS = int(os.environ.get("GPUSIM_FUZZ_ROUNDS", 80))
VALUES = [None, True, -1, 0, 0.5, 2**31, 10**30, 1e300, 1e-300, float("inf"), float("nan"), "", "x\ny", "1e999", "٣"]
VALUES += [[], [None], [[1]], {}, {1: 2}, {None: None}, datetime.date(2026, 1, 1), b"\xff", "9999999h", "-5s", "0"]
PIECES = ["&a ", "*a", "<<: ", "!!set ", "!!timestamp ", "!!bool ", "!x ", "? ", "- ", "---\n", "...\n", "\t", "\0"]
PIECES += [*"{}[]:,'\"#|>%\n =~", "%YAML 1.1\n", "0x", "0o", "_", "1:30", "9" * 30, "\x85", "\u2028", "\\ud800", "²"]
SERIES = ["vllm:num_requests_running", "up", "DCGM_FI_DEV_GPU_UTIL", "my_queue", "avg_time_queue_us", "0", "1e308"]
SERIES += ["rate(vllm:request_success_total[1m])", "rate(vllm:request_queue_time_seconds_bucket[1m])", '{a="b"}', '"a"']
FORMS = ["sum(X)", "avg by (pod) (X)", "max(X)", "min(X)", "count(X)", "sum by (le) (X)", "scalar(X)", "vector(X)"]
FORMS += ["histogram_quantile(0.9, X)", "avg_over_time((X)[1m:])", "last_over_time((X)[45s:] offset 1m)", "round(X)"]
FORMS += ["X + X", "X / X", "X * X", "X > X", "X == bool X", "X or X", "-X", "clamp(X, 1, 2)", "time()"]


def random_query(rng, depth=3):
    if depth == 0 or rng.random() < 0.2:
        return rng.choice(SERIES)
    return re.sub("X", lambda _: random_query(rng, depth - 1), rng.choice(FORMS))


def damaged(rng):
    text, how = rng.choice(SEEDS), rng.choice(["text", "fields", "fields", "query"])
    if how == "query":
        return re.sub("query: .*", lambda _: f"query: {json.dumps(f'sum({random_query(rng)})')}", TEXTS["queue_time"])
    if how == "text" or "NodeName=" in text:
        for _ in range(rng.randint(1, 2)):
            at = rng.choice([each.start() for each in re.finditer(r"\b", text)])
            text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 9]) :]
        return text
    documents = list(yaml.safe_load_all(text))
    for _ in range(rng.randint(1, 2)):
        (_, holder, key), (_, other, other_key) = rng.choices(list(places(documents)), k=2)
        holder[key] = copy.deepcopy(rng.choice(VALUES) if rng.random() < 0.85 else other[other_key])
    return yaml.safe_dump_all(documents, sort_keys=False, default_flow_style=rng.choice([False, None]))


def all_that_is_said(manifest, rule):
    other = write_manifest(resolve(KedaSettings(), SPEC), SPEC, manifest.target)
    notes = [*manifest.notes, *manifest.workload.differences(FLEET.settings.env), *caveats(rule, SPEC)]
    return "\n".join([manifest.diff(rule, "a", "b"), *notes, repr(manifest.rule), repr(manifest.workload.gpus), other])


def check_damaged(folder, seed):
    """Return whether the file was accepted. Nothing may fail once a search could have started."""
    rng = random.Random(seed)
    try:
        manifest = read(folder, damaged(rng))
        manifest.require_editable()
        policy, rule = build([resolve(manifest.rule, SPEC)], SPEC), tuned(manifest, SPEC, random_point(rng))
    except GpusimError as error:
        assert len(str(error).splitlines()) == 1 and len(str(error)) < 1200, seed  # noqa: PT017
        return False
    names = ("time_step", "queue_size", "busy_slots", "incoming_jobs", "ready_gpus", "active_gpus")
    assert policy({name: torch.tensor([3]).int() for name in names}).item() >= -3, seed
    all_that_is_said(manifest, rule).encode()
    assert read(folder, manifest.with_settings(rule)).rule, seed
    return True


def test_a_damaged_manifest_gives_a_result_or_one_line(tmp_path):
    accepted = sum(check_damaged(tmp_path, seed) for seed in range(ROUNDS))
    assert 0.15 * ROUNDS < accepted < 0.85 * ROUNDS


def doubled(times, form):
    return "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {form.replace('X', f'*a{n}')}\n" for n in range(times))


@pytest.mark.parametrize(
    "text",
    [
        doubled(40, "[X, X]"),
        doubled(40, "{<<: [X, X]}"),
        doubled(60, "[X]"),
        "a: &a {<<: *a}",
        "a: " + "[" * 60 + "]" * 60,
        "a: &a " + "x" * 5000 + "\nb: [" + "*a, " * 1000 + "]",
        "---\n".join([doubled(12, "[X, X]")] * 9),
        "kind: ConfigMap\ndata: {a: " + json.dumps("num_replicas: 1\n" + doubled(40, "[X, X]")) + "}",
        "---\n" * 1002,
        "#" * (2**20 + 1),
    ],
    ids=["aliases", "merges", "chain", "circle", "depth", "text", "documents", "embedded", "many", "bytes"],
)
def test_a_file_past_a_limit_is_refused(tmp_path, text):
    with pytest.raises(GpusimError, match=r"over 1.*; keep only the autoscaler"):
        read(tmp_path, text)


def test_a_file_that_cannot_be_edited_is_refused_before_the_search(cli):
    Path("in.yaml").write_text(TEXTS["keda_sqs"] + "\n" * 10_000)
    error = cli.error("tune", "workload.days=0.01", "current=in.yaml", "out=run")
    assert "over 10,000 lines" in error and not Path("run").exists()


@pytest.mark.parametrize("value", [".inf", ".nan", "2.5", "true", "'1e3'"])
def test_paused_replicas_must_be_a_whole_number(tmp_path, value):
    annotation = f"{{name: worker, annotations: {{autoscaling.keda.sh/paused-replicas: {value}}}}}"
    with pytest.raises(GpusimError, match="paused-replicas is"):
        read(tmp_path, TEXTS["rabbitmq_rate"].replace("{name: worker}", annotation, 1))


# gpusim shows these texts, since it uses them. They name the workload or say what a metric measures.
SHOWN = r"\d+\.(kind|metadata\.name(space)?)|.*\.(scaleTargetRef\.\w+|query|metric\.name|template\.metadata\.name)"
SHOWN += r"|.*\.(deployments\.0\.name|triggers\.\d\.type)"


@pytest.mark.parametrize("name", TEXTS)
def test_a_marker_in_every_text_that_is_not_used_stays_in_the_edited_file(tmp_path, name):
    """The marker is added to every text that can take it, and to every list and mapping."""
    used = (
        r".*\.(type|metricType|backend|mode|timezone|start|end|apiVersion|Scheduler|scaleMetric|serving\.k.*|.*dev/.*)"
    )
    documents, marker = list(yaml.safe_load_all(TEXTS[name])), "fake-secret"
    for path, holder, key in list(places(documents)):
        value, dotted = holder[key], ".".join(map(str, path))
        if isinstance(value, dict):
            value["password"] = marker
        elif isinstance(value, list) and isinstance(value[0], str):
            value.append(f"--token={marker}")
        elif isinstance(value, str) and not value.isdigit() and not re.fullmatch(f"{SHOWN}|{used}", dotted):
            holder[key] += marker
    manifest = read(tmp_path, text := yaml.safe_dump_all(documents))
    rule = tuned(manifest, SPEC, random_point(random.Random(0)))
    said = all_that_is_said(manifest, rule) + repr([manifest.workload.engine_notes, manifest.workload.limits])
    assert marker not in said and manifest.with_settings(rule).count(marker) == text.count(marker)
