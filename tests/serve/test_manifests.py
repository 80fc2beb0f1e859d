"""The written manifests run the policy that was simulated, and their ScaledObject does what the simulation says."""

import base64
import dataclasses
import re
from pathlib import Path

import pytest
import torch
import yaml

import gpusim
from gpusim.autoscalers import catalogue
from gpusim.autoscalers.gauge import through_gauge
from gpusim.autoscalers.reading import read_manifest
from gpusim.policy.rule import as_rule
from gpusim.traces.prometheus.client import TOKEN, Client
from tests.helpers import problem
from tests.serve import fleets
from tests.serve.fleets import CHAT, FACTS, START, controller

LIVE = ("serve.prometheus=http://127.0.0.1:1", CHAT, "serve.deployment=chat")
PRETRAINED = ("serve.policy=pretrained", *FACTS)


def exported(cli, *keys):
    assert (result := cli("export", *keys)).code == 0, result.err
    return {each["kind"]: each for each in yaml.safe_load_all(Path("serve.yaml").read_text())}


def arguments_of(objects):
    """Return the arguments as the kubelet passes them."""
    (container,) = objects["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["command"] == ["gpusim", "serve"]
    return [re.sub(r"\$\$|\$\(.*?\)", lambda found: "$" * (found[0] == "$$"), each) for each in container["args"]]


@pytest.mark.parametrize("kind", ["pretrained", "run"])
def test_the_pod_decides_as_in_the_simulation_without_the_run_s_files(cli, monkeypatch, kind):
    Path("load.csv").write_text("time_s,rps\n" + "".join(f"{60 * row},{40 + row % 8 * 8}\n" for row in range(60)))
    fleet = ["workload.path=load.csv", *FACTS, "workload.duration_s=3", "env.gpus_per_replica=2", "env.max_gpus=90"]
    fleet += ["eval.routing=two_choices", "env.gpu_hour_price=4"]
    keys = ["rules.pretrained.headroom=0.2", "rules.pretrained.min_replicas=9"] * (kind == "pretrained")
    fleets.write_run("run", *fleet)
    env = gpusim.make_env("inference", 1, "cpu", 0, ["compile=false", *fleet, *keys])
    wanted, samples = fleets.simulated(env, gpusim.make_policy("pretrained" if keys else "serve:run", env), 20, START)
    if kind == "run":
        Path("load.csv").unlink()
    objects = exported(cli, "run=run", *["serve.policy=pretrained"] * bool(keys), *keys, *LIVE)
    Path("load.csv").unlink(missing_ok=True)
    Path("run").rename("gone")
    for name, text in objects.get("ConfigMap", {"binaryData": {}})["binaryData"].items():
        Path(name).write_bytes(base64.b64decode(text))

    monkeypatch.setattr(Client, "range", lambda _, query, times: fleets.answer(samples, query, times))
    served = controller(*(each.replace("=/policy/", "=") for each in arguments_of(objects)), "serve.history_s=60")
    assert [served.decide(START + 15 * step).desired for step in range(20)] == wanted and len(set(wanted)) > 2
    spec = objects["ScaledObject"]["spec"]
    assert (spec["minReplicaCount"], spec["maxReplicaCount"]) == (9 if keys else 1, 45)


@pytest.mark.parametrize(("step_s", "delay"), [(15, 1), (60, 0)])
def test_the_scaled_object_applies_a_gauge_as_the_simulation_does(cli, step_s, delay):
    """gpusim's rule for KEDA, which is held to the real controller, reads the gauge as the requests that wait."""
    fleet = ("env.min_gpus=0", "env.max_gpus=120", f"env.step_s={step_s}")
    fleets.write_run("run", "workload.days=0.1", *fleet)
    document = exported(cli, "run=run", "serve.deployment=chat")["ScaledObject"]
    document["spec"]["triggers"][0]["metadata"]["query"] = "sum(vllm:num_requests_waiting)"
    Path("keda.yaml").write_text(yaml.safe_dump(document))
    spec, rule = problem("env=inference", "workload.days=0.1", *fleet).spec, read_manifest("keda.yaml", [], False).rule
    rule = dataclasses.replace(rule, metric=dataclasses.replace(rule.metric, signal="waiting", query=None))
    keda = catalogue.build([catalogue.resolve(rule, spec)], spec)
    modelled = through_gauge(as_rule(lambda obs: obs["gauge"] - obs["active_gpus"]), step_s)

    gauges = torch.randint(-40, 121, (12, 2000), generator=torch.Generator().manual_seed(0)).clamp_min(0).int()
    sizes = gauges[0]
    for step, (gauge, late) in enumerate(zip(gauges[1:], gauges[1 - delay :], strict=False)):
        obs = {"time_step": torch.full_like(sizes, step), "active_gpus": sizes, "gauge": gauge, "queue_size": late}
        change = keda(obs)
        assert torch.equal(change, modelled(obs).int())
        sizes = sizes + change


@pytest.mark.parametrize(("keys", "replicas"), [(["env.min_gpus=0"], 1), (["serve.fallback_replicas=30"], 30)])
def test_no_number_is_an_error_to_keda_and_its_fallback_removes_no_replica(cli, keys, replicas):
    fleets.write_run("run", "workload.days=0.1")
    spec = exported(cli, "run=run", "serve.deployment=chat", *keys)["ScaledObject"]["spec"]
    assert spec["triggers"][0]["metadata"]["ignoreNullValues"] == "false"
    assert (spec["fallback"]["behavior"], spec["fallback"]["replicas"]) == ("currentReplicasIfHigher", replicas)


def test_the_user_s_text_reaches_the_pod_as_it_is_and_the_token_does_not(cli, monkeypatch):
    monkeypatch.setenv(TOKEN, "s3cret")
    query = 'sum(a{b="$(HOME) $$ ${x}: #\\n"} or c$selector)\n  + 1'
    objects = exported(cli, *PRETRAINED, *LIVE, f"serve.queries.queue={query}", "serve.deployment=1e3")
    served = controller(*arguments_of(objects))
    assert (served.fleet.source.own["queue"], served.fleet.deployment) == (query, "1e3")
    assert objects["ScaledObject"]["spec"]["scaleTargetRef"]["name"] == "1e3"
    assert "s3cret" not in Path("serve.yaml").read_text()
    assert objects["Deployment"]["spec"]["template"]["spec"]["automountServiceAccountToken"] is False
    assert "already exists" in cli.error("export", *PRETRAINED)


def test_compare_scores_a_run_beside_the_same_run_through_the_gauge(cli):
    fleet = ("env=inference", "workload=bursts", "workload.days=0.02", "compile=false")
    fleets.write_run("a", *fleet)
    scored = cli.summary("compare", *fleet, "eval.draws=1", "eval.warm_up_s=0", "policies=[a,serve:a]")["policies"]
    assert scored["a"]["cost"] != scored["serve:a"]["cost"] == pytest.approx(scored["a"]["cost"], rel=0.3)
