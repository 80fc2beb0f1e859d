"""A fleet's settings say which of their values are guesses, and `tune` and `check` ask for what has no range."""

import re
from pathlib import Path

import pytest

import gpusim
from gpusim.commands.config import compose
from gpusim.commands.config.earlier import settings_from_earlier
from gpusim.commands.inputs import read_inputs
from gpusim.settings.profile import SHIPPED
from gpusim.tuning.evidence import assumed

QUICK = ["device=cpu", "compile=false", "eval.draws=1"]
START, DELAY, SLOTS = "env.cold_start_s", "env.metric_delay_s", "env.slots_per_gpu"


@pytest.fixture
def rates(tmp_path):
    (tmp_path / "load.csv").write_text("time_s,rps\n" + "".join(f"{60 * row},{5 + row % 3}\n" for row in range(20)))
    return f"workload.path={tmp_path / 'load.csv'}"


def ranges(settings, workload=None):
    return set(assumed(read_inputs(settings, workload).problem)) - {"workload.arrival_cv"}


def test_only_the_times_that_nobody_gave_get_a_wide_range_and_only_on_own_traffic(rates):
    fleet = ["env=inference", *QUICK]
    assert ranges(compose([*fleet, rates])) == {START, DELAY}
    assert ranges(compose([*fleet, "workload.days=0.1"]), lambda seconds: seconds * 0 + 1) == {START, DELAY}
    assert ranges(compose([*fleet, rates, f"{START}=180"])) == {DELAY}  # This is the preset's own value.
    assert ranges(compose([*fleet, rates, f"{START}=60", f"{DELAY}=30", f"assumed=[{START}]"])) == {START}
    assert ranges(compose([*fleet, "workload.days=0.1"])) == set()


def test_an_earlier_run_passes_on_what_it_assumed(rates, tmp_path):
    (tmp_path / "fixed.yaml").write_text("apiVersion: apps/v1\nkind: Deployment\nspec: {replicas: 2}\n")
    gpusim.compare(
        "inference", [*QUICK, rates, f"current={tmp_path}/fixed.yaml", "policies=[current]"], out=tmp_path / "a"
    )
    run = f"run={tmp_path / 'a'}"
    assert ranges(settings_from_earlier([run, *QUICK])) == {START, DELAY}
    assert ranges(settings_from_earlier([run, *QUICK, f"{DELAY}=30"])) == {START}


def test_a_config_file_of_your_own_gives_what_it_changes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "mine.yaml").write_text("# @package _global_\ndefaults: [inference]\nenv: {slots_per_gpu: 4}\n")
    assert compose(["env=mine"], str(tmp_path)).assumed == tuple(
        key for key in compose(["env=inference"]).assumed if key != SLOTS
    )


FACTS = ["workload.duration_s=2", f"{SLOTS}=4", "env.gpus_per_replica=1"]
KNATIVE = """\
apiVersion: serving.knative.dev/v1
kind: Service
metadata: {name: api}
spec:
  template:
    metadata: {annotations: {autoscaling.knative.dev/max-scale: "400"}}
    spec:
      containerConcurrency: 6
      containers: [{image: api, resources: {limits: {nvidia.com/gpu: 1}}}]
"""
HPA = """\
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  maxReplicas: 9
  metrics:
    - {type: Pods, pods: {metric: {name: requests_in_flight}, target: {type: AverageValue, averageValue: "3"}}}
    - {type: Resource, resource: {name: cpu, target: {type: Utilization, averageUtilization: 60}}}
"""


def advised(*overrides, workload=None):
    """Return the fleet that `tune` and `check` would simulate."""
    return read_inputs(compose([*QUICK, *overrides]), workload, advises=True).problem.spec


def asked(*overrides, workload=None):
    """Return the keys that the one error asks for."""
    with pytest.raises(gpusim.GpusimError) as caught:
        advised(*overrides, workload=workload)
    return re.findall(r"add '?([\w.]+)=", str(caught.value))


@pytest.mark.parametrize(
    ("env", "keys"),
    [
        ("inference", ["workload.duration_s", SLOTS, "env.gpus_per_replica"]),
        ("llm", ["workload.tokens_in", "workload.tokens_out", "env.profile"]),
        ("batch", ["workload.duration_s", "workload.job_gpus"]),
    ],
)
def test_one_error_lists_every_missing_fact_of_a_file_or_a_function(rates, env, keys):
    assert asked(f"env={env}", rates) == keys
    assert asked(f"env={env}", workload=lambda seconds: seconds * 0 + 1) == keys
    assert advised(f"env={env}", "workload.days=0.1").kind == env  # A built-in load needs no input.


@pytest.mark.parametrize("command", [["tune"], ["check", "observed=load.csv", "current=hpa.yaml"]])
def test_the_commands_ask_before_they_write_anything(cli, rates, command):
    Path("hpa.yaml").write_text(HPA.partition("    - {type: Resource")[0])
    assert "has 3 questions" in cli.error(*command, rates, "out=run")
    assert not Path("run").exists()


def test_what_the_files_hold_is_not_asked_for(cli, rates):
    Path("ksvc.yaml").write_text(KNATIVE)
    Path("log.csv").write_text("time_s,duration_s\n" + "".join(f"{1.37 * row**1.1:.2f},3\n" for row in range(400)))
    spec = advised("env=inference", "workload.path=log.csv", "current=ksvc.yaml")
    assert (spec.model.service.slots, spec.nominal.job_work * 15) == (6, pytest.approx(3))
    assert (spec.model.supply.min_gpus, spec.model.supply.max_gpus) == (0, 400)
    given = advised("env=inference", rates, "current=ksvc.yaml", *FACTS, "env.min_gpus=1")
    assert (given.model.service.slots, given.model.supply.min_gpus) == (4, 1)

    rows = "".join(f"{60 * row},{50 + row % 3},{4000 * (50 + row % 3)},{600 * (50 + row % 3)}\n" for row in range(20))
    Path("tokens.csv").write_text(f"time_s,request_count,input_tokens,output_tokens\n{rows}")
    spec = advised("env=llm", "env.profile=llama-8b", "workload.path=tokens.csv", "current=ksvc.yaml")
    assert spec.scoring.requests.tokens.mean(0) == pytest.approx([4000, 600], rel=0.001)
    assert spec.model.service.slots == 6


def test_a_profile_s_open_limits_are_asked_for_beside_the_rest(cli, rates):
    text = re.sub("kv_cache_tokens: .*", "kv_cache_tokens: null", (SHIPPED / "llama-8b.yaml").read_text())
    Path("open.yaml").write_text(re.sub("gpus_per_replica: .*", "", text))
    fleet = ["env=llm", rates, "env.profile=open.yaml", "workload.tokens_in=900"]
    assert asked(*fleet) == ["workload.tokens_out", "env.gpus_per_replica", "env.kv_cache_tokens"]
    spec = advised(*fleet, "workload.tokens_out=200", "env.gpus_per_replica=2", "env.kv_cache_tokens=50000")
    assert "kv_cache_tokens=50000," in spec.files and spec.model.supply.replica_gpus == 2


def test_a_manifest_that_would_be_simulated_wrongly_is_a_question(cli, rates):
    Path("hpa.yaml").write_text(HPA)
    assert asked("env=inference", rates, *FACTS, "current=hpa.yaml") == ["current_in_part"]
    assert advised("env=inference", rates, *FACTS, "current=hpa.yaml", "current_in_part=true")
    Path("ksvc.yaml").write_text(KNATIVE.replace("gpu: 1", "gpu: 4"))
    tokens = ["workload.tokens_in=900", "workload.tokens_out=200"]
    assert asked("env=llm", rates, *tokens, "env.profile=llama-8b", "current=ksvc.yaml") == ["env.gpus_per_replica"]
    assert asked("env=inference", rates, *FACTS, "workload.scale=100") == ["env.max_gpus"]


@pytest.mark.parametrize(
    ("cell", "key", "outage", "quiet"),
    [(None, "workload.gaps", "interpolate", "zero"), (0, "workload.zeros_are_gaps", "true", "false")],
)
def test_an_outage_is_not_read_as_no_load_without_asking(cli, cell, key, outage, quiet):
    cells = {60 * row: cell if 5 <= row < 9 else 5 for row in range(20)}
    Path("load.csv").write_text(
        "time_s,rps\n" + "".join(f"{at},{rps}\n" for at, rps in cells.items() if rps is not None)
    )
    fleet = ["env=inference", "workload.path=load.csv", *FACTS]
    assert asked(*fleet) == [key]
    totals = [advised(*fleet, f"{key}={answer}").workload.trace.total_arrivals for answer in (outage, quiet)]
    assert totals == [5 * 60 * 20, 5 * 60 * 16]
    assert cli("trace", "workload.path=load.csv").code == 0
    if cell is None:
        assert key in cli.error("compare", *fleet) and key in cli.error("train", *fleet)


def test_traffic_that_dies_down_is_no_outage(cli):
    rates = [9, 6, 3, 0.1, 0, 0, 0, 0.1, 3, 6, 9, 9]
    Path("load.csv").write_text("time_s,rps\n" + "".join(f"{60 * row},{rps}\n" for row, rps in enumerate(rates)))
    assert advised("env=inference", "workload.path=load.csv", *FACTS).workload.trace.total_arrivals == 60 * sum(rates)


@pytest.mark.parametrize(
    ("header", "row", "one", "both"),
    [
        ("time_s,model,request_count", "{minute},{model},30", "workload.series=model=a", "workload.series=*"),
        ("time_s,model,duration_s", "{moment},{model},2", "workload.where=model=a", "workload.where=model=*"),
    ],
)
def test_several_models_are_not_added_up_without_asking(cli, header, row, one, both):
    cells = [{"minute": at // 2 * 60, "moment": round(at**1.1, 2), "model": "ab"[at % 2]} for at in range(200)]
    Path("load.csv").write_text("\n".join([header, *(row.format(**each) for each in cells)]))
    fleet = ["env=inference", "workload.path=load.csv", *FACTS]
    assert asked(*fleet)[0] == one.partition("=")[0]
    part, whole = (advised(*fleet, answer).workload.trace.total_arrivals for answer in (one, both))
    assert whole == 2 * part
