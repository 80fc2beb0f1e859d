"""Recommendations that hold: the margin, the check by replay, and what the verdict says of them."""

from pathlib import Path

import pytest

from gpusim.settings.rules import StaticSettings
from gpusim.tuning.choice import SloStatus, _first_passing, _first_with_passing_neighbours
from gpusim.tuning.trials import Trials
from tests.helpers import problem, tune
from tests.test_tuning import QUICK, write_load

STEADY = ("env=inference", "workload=poisson", "workload.days=0.15", "eval.warm_up_s=300", "slo.p95_wait_s=5")


@pytest.mark.parametrize(("margin", "gpus"), [(0, 13), (0.1, 14), (0.25, 17)])
def test_the_margin_is_a_share_of_the_slots(margin, gpus):
    """200 slots are busy, and a GPU has 16."""
    tuned = tune(problem(*STEADY, f"tune.margin={margin}", "eval.replay=false"), StaticSettings())
    assert (tuned.rule.gpus, tuned.status) == (gpus, SloStatus.FULLY)


def test_calm_days_do_not_make_up_for_a_bad_one(cli):
    """One GPU too few makes 4% of all requests late, which is 8% of those on the worse two of four days."""
    rates = [104] * (5 * 288)
    rates[400:430] = [114] * 30
    load = ("env=inference", write_load(rates), "workload.test_days=1", "env.step_s=300", "slo.p95_wait_s=5")
    built = problem(*load, "workload.duration_s=2")
    misses = []
    for by_day in (False, True):
        trials = Trials(built.fit, by_day=by_day)
        trials.run([StaticSettings(gpus=gpus) for gpus in (13, 14, 15)])
        misses.append([min(trials.results[index].miss, 1) for index in range(3)])
    assert misses == [[1, 0, 0], [1, 0.5, 0]]


def test_a_setting_among_failing_neighbours_is_passed_over():
    trials = Trials(problem(*STEADY).fit)
    trials.run([StaticSettings(gpus=gpus) for gpus in (15, 13, 14, 12)])

    def neighbours(index):
        return [StaticSettings(gpus=trials.rules[index].gpus + change) for change in (-1, 1)]

    assert trials.rules[trials.order()[0]].gpus == 13
    assert trials.rules[_first_with_passing_neighbours(trials, neighbours)].gpus == 14


def test_the_first_setting_that_passes_is_found_in_few_replays():
    for first in range(41):
        tried = set()
        found = _first_passing(list(range(40)), lambda place: tried.add(place) or place >= first)  # noqa: B023
        assert found == (first if first < 40 else None) and len(tried) <= 12


def test_the_replay_turns_down_what_only_a_shared_queue_could_do():
    """At random, 10 erlangs on n replicas of one slot are n M/M/1 queues: P(wait > 0.45 s) = r exp(-4.5 (1 - r))."""
    load = (*STEADY[:-1], "workload.durations=exponential", "workload.duration_s=0.1", "env.slots_per_gpu=1")
    tuned = [
        tune(problem(*load, "slo.p95_wait_s=0.45", "tune.margin=0", f"eval.routing={routing}"), StaticSettings())
        for routing in ("shared", "random")
    ]
    assert [each.rule.gpus for each in tuned] == [11, 21] and tuned[1].rejected > 0
    assert tuned[1].fit["replay"]["meets_objective"]


def test_the_verdict_prices_the_margin_and_the_table_leads_with_cost(cli):
    result = cli(
        "tune", *QUICK, write_load([100] * 44), "slo.p99_wait_s=5", "slo.every_s=3600", "policies=[static]", "out=a"
    )
    header, *lines = result.out.splitlines()
    assert header.split()[:5] == ["policy", "per", "30", "days", "SLO"] and "return" not in header
    verdict = " ".join(lines)
    assert "Run static with the settings in static.yaml" in verdict and "a p99 wait within 5 s in every hour" in verdict
    assert "0 of 2 hours are over the limit" in verdict and "in an event simulation of every request" in verdict
    assert f"it costs {14 / 13 - 1:.1%} more than the cheapest setting with no margin" in verdict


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
