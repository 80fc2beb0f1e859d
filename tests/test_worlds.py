"""Recommendations that hold: the worlds, the smallest change, and what the verdict says of them."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import gpusim
from gpusim.evaluation.conditions import Conditions
from gpusim.evaluation.scores import score
from gpusim.settings.rules import StaticSettings
from gpusim.tuning import evidence
from gpusim.tuning.choice import SloStatus, first_passing
from gpusim.tuning.uncertainty import uncertain_inputs
from tests.helpers import FACTS, IDEAL, problem, static, tune
from tests.test_tuning import QUICK, write_load

STEADY = ("env=inference", "workload=poisson", "workload.days=0.15", "eval.warm_up_s=300", "slo.p95_wait_s=5")


def needed_gpus(built):
    """With one queue, a large fleet holds if it has the 200 slots that are busy -> its size in many random worlds."""
    rng = np.random.default_rng(0)
    drawn = {name: each.at(rng.random(100_000)) for name, each in uncertain_inputs(built).items()}
    return 200 * drawn["load"] * drawn["duration"] / drawn["capacity"] / 4


@pytest.mark.parametrize(("margin", "confidence"), [(0.1, 0.9), (0.1, 0.5), (0.3, 0.9)])
def test_the_choice_and_its_confidence_are_those_of_a_closed_form(margin, confidence):
    keys = (f"tune.margin={margin}", f"tune.confidence={confidence}", "tune.worlds=200", "env.slots_per_gpu=4")
    built = problem(*STEADY, *IDEAL, *keys, "eval.replay=false", "compile=true")
    tuned, needed = tune(built, StaticSettings()), needed_gpus(built)
    assert tuned.status == SloStatus.FULLY
    assert tuned.rule.gpus == pytest.approx(np.quantile(needed, confidence) + 0.5, rel=0.03)
    holds = evidence.fresh_worlds(built, tuned)["holds"]
    assert np.mean(holds) == pytest.approx(np.mean(needed < tuned.rule.gpus), abs=0.06)


def test_no_margin_means_no_worlds():
    assert tune(problem(*STEADY, *IDEAL, "tune.margin=0", "eval.replay=false"), StaticSettings()).rule.gpus == 13


def test_calm_days_do_not_make_up_for_a_bad_one(cli):
    """One of eight fit days has a surge to 19 GPUs. It makes 2% of all requests late, and 15% of that day's."""
    rates = [100] * (9 * 288)
    rates[400:412] = [150] * 12
    load = ("env=inference", write_load(rates), "workload.test_days=1", "env.step_s=300", "slo.p95_wait_s=5", *FACTS)
    load += (*IDEAL, "eval.replay=false", "compile=true")
    lax, strict = (tune(problem(*load, f"tune.confidence={each}"), StaticSettings()).rule.gpus for each in (0.75, 0.98))
    assert lax <= 15 and strict >= 18


def test_growth_on_the_fit_days_is_expected_to_go_on(cli):
    """The load grows by 4% a day, so on the last test day it is 28% above the fit days' mean."""
    rates = [100 * (1 + 0.04 * (index / 288 - 4)) for index in range(12 * 288)]
    built = problem("env=inference", write_load(rates), "workload.test_days=4", "slo.p95_wait_s=5", *FACTS)
    assert max(uncertain_inputs(built)["load"].factors) > 1.3


def test_an_unknown_burstiness_costs_replicas_and_is_worth_measuring(cli):
    keys = [*QUICK, *FACTS, write_load([40] * 44), "slo.p95_wait_s=0.1", "policies=[static]", "eval.replay=false"]
    keys += ["eval.routing=shared", "env.slots_per_gpu=4"]
    unknown, known = (gpusim.tune("inference", keys + more).summary for more in ([], ["workload.arrival_cv=1.15"]))
    sizes = [each["policies"]["static_tuned"]["settings"]["gpus"] for each in (unknown, known)]
    choice = unknown["recommended"]
    assert "workload.arrival_cv" in choice["assumed"].keys() - known["recommended"]["assumed"].keys()
    assert choice["sensitivity"]["matters_most"] == "workload.arrival_cv"
    (saving,) = (each["saving"] for each in choice["offers"] if each["key"] == "workload.arrival_cv")
    assert sizes[1] < sizes[0] and saving == pytest.approx(1 - sizes[1] / sizes[0], abs=0.12)


def test_long_jobs_take_longer_in_a_harsher_world():
    keys = ("env=batch", "workload.days=3", "workload.durations=fixed", "eval.draws=1", "eval.warm_up_s=0")
    harsh = score(problem(*keys).scored.under(Conditions(load=1.25, duration=1.2)), static(40)).metrics
    longer = score(problem(*keys, "workload.duration_scale=1.5").scored, static(40)).metrics
    assert harsh["wait_mean_s"] == longer["wait_mean_s"] > 0


@pytest.mark.parametrize("lower_minimum", [False, True])
def test_a_working_scaled_object_keeps_its_floor_and_its_idle_trigger(cli, lower_minimum):
    """Two replicas would do, and the queue never nears its threshold."""
    own = Path(__file__).parent / "data" / "manifests" / "vllm_floor.yaml"
    keys = ("env=llm", "workload=poisson", "workload.days=0.15", "env.job_arrival_rate=4", "slo.p95_ttft_s=2")
    keys += ("eval.warm_up_s=600", "eval.draws=1", "eval.replay=false", "tune.candidates=48", "tune.worlds=8")
    keys += ("compile=true",)
    summary = cli.summary("tune", *keys, f"current={own}", "policies=[keda]", f"tune.lower_minimum={lower_minimum}")
    choice = summary["recommended"]
    before, after = (yaml.safe_load(each.read_text())["spec"] for each in (own, Path("run", choice["file"])))
    if lower_minimum:
        assert after.pop("minReplicaCount") < before.pop("minReplicaCount")
    else:
        assert choice["policy"] == "current" and "minimum" in [each["change"] for each in choice["offers"]]
    assert after == before


def test_the_first_setting_that_passes_is_found_in_few_replays():
    for first in range(41):
        tried = set()
        found = first_passing(list(range(40)), lambda place: tried.add(place) or place >= first)  # noqa: B023
        assert found == (first if first < 40 else None) and len(tried) <= 12


def test_a_random_router_needs_more_replicas_than_one_queue():
    """At random, 10 erlangs on n replicas of one slot are n M/M/1 queues: P(wait > 0.45 s) = r exp(-4.5 (1 - r))."""
    load = (*STEADY[:-1], "workload.durations=exponential", "workload.duration_s=0.1", "env.slots_per_gpu=1")
    load += ("workload.days=0.05", "compile=true")
    tuned = [
        tune(problem(*load, "slo.p95_wait_s=0.45", "tune.margin=0", f"eval.routing={routing}"), StaticSettings())
        for routing in ("shared", "random")
    ]
    assert [each.rule.gpus for each in tuned] == [11, 21]
    assert tuned[1].fit["replay"]["meets_objective"]


def test_the_verdict_leads_with_the_decision_and_prices_the_margin(cli):
    result = cli(
        "tune",
        *QUICK,
        *IDEAL,
        write_load([100] * 44),
        "slo.p99_wait_s=5",
        "slo.every_s=3600",
        "policies=[static]",
        "out=a",
    )
    assert result.out.startswith("Run static") and len(result.out.splitlines()) <= 14
    summary = json.loads(Path("a/summary.json").read_text())
    verdict, gpus = " ".join(summary["verdict"]), summary["policies"]["static_tuned"]["settings"]["gpus"]
    assert "Run static with the settings in static.yaml" in verdict and "a p99 wait within 5 s in every hour" in verdict
    assert "0 of 2 hours are over the limit" in verdict and "in an event simulation of every request" in verdict
    assert f"it costs {gpus / 13 - 1:.1%} more than the cheapest setting with no margin" in verdict


def test_a_few_seconds_of_test_data_give_no_confident_answer(cli):
    summary = cli.summary("tune", *QUICK, write_load([100] * 2), "slo.p95_wait_s=5", "policies=[static]")
    assert summary["verdict"][0].startswith("Only 3 minutes was scored, too little to act on")
    assert any("too little to show" in warning for warning in summary["warnings"])


def test_compare_takes_its_fleet_and_traffic_from_an_earlier_run(cli):
    fleet = (*QUICK, write_load([100] * 10), "workload.duration_s=3", "env.slots_per_gpu=40", "slo.p95_wait_s=5")
    tuned = cli.summary("tune", *fleet, "policies=[static]", out="a")["policies"]["static_tuned"]
    again = cli.summary("compare", "run=a", "policies=[a/static.yaml]", out="b")
    assert again["policies"]["a/static.yaml"]["replay"] == tuned["replay"]
    later = cli.summary("compare", "run=a", write_load([200] * 10, "next.csv"), "policies=[a/static.yaml]", out="c")
    assert later["policies"]["a/static.yaml"]["meets_objective"] is False
    assert "slots_per_gpu: 40" in Path("c/config.yaml").read_text()
    forgetful = cli.summary("compare", "env=inference", *fleet[:-2], "policies=[a/static.yaml]", out="d")
    assert any("tuned with env.slots_per_gpu=40" in each and "run=a" in each for each in forgetful["warnings"])
    assert "another kind of fleet" in cli.error("compare", "run=a", "env=batch")
    assert "did you mean env.slots_per_gpu" in cli.error("compare", "run=a", "env.slot_per_gpu=3")


@pytest.mark.parametrize(("gpus", "status"), [(12, 3), (14, 0)])
def test_a_pipeline_can_refuse_a_manifest_that_would_miss(cli, gpus, status):
    Path("new.yaml").write_text(f"kind: Deployment\nspec: {{replicas: {gpus}}}")
    keys = (*STEADY, *IDEAL, "eval.draws=1", "eval.replay=false", "policies=[new.yaml]", "out=run")
    assert cli("compare", *keys, "fail_on_miss=true").code == status
    assert Path("run/summary.json").is_file()


def test_free_gpus_leave_nothing_to_offer():
    built = problem(*STEADY, *IDEAL, "env.gpu_hour_price=0", "eval.replay=false", "tune.worlds=4", "compile=true")
    assert evidence.offers(built, tune(built, StaticSettings()), floor=4) == []
