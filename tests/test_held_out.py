"""Nothing in the test part may move a choice."""

from pathlib import Path

import numpy as np
import pytest
import torch

import gpusim
from tests.helpers import FACTS, for_scoring, problem, without

SMALL = ["device=cpu", "tune.candidates=8", "eval.draws=1", "env.num_envs=8", "agent.hidden=[8]", "train.log_lines=1"]
SMALL += ["eval.episodes=64", "eval.warm_up_s=300"]
SPAN_S, FIT_S = 6000, 4200


def request_log(test_seed, with_durations=True):
    """The same fit part, with some durations missing, and a test part of another size and shape."""
    lines = ["time_s" + ",duration_s,gpus" * with_durations]
    for seed, begin, end, rows, scale in (
        (0, 0, FIT_S, 900, 1),
        (test_seed, FIT_S, SPAN_S, 700 * test_seed, test_seed),
    ):
        rng = np.random.default_rng(seed)
        for time in [begin, *np.sort(rng.uniform(begin, end - 1, rows)), end - 1]:
            duration = "" if rng.random() < 0.1 else f"{rng.exponential(40 * scale):.1f}"
            lines.append(f"{time:.3f}" + f",{duration},{rng.integers(1, 2 * scale + 1)}" * with_durations)
    return "\n".join(lines)


def rates_with_a_gap_at_the_split(test_seed):
    rates = [40 + 5 * (index % 4) if index < 14 else 60 * test_seed for index in range(20)]
    return "time_s,rps\n" + "".join(f"{300 * n},{rate}\n" for n, rate in enumerate(rates) if n not in (12, 13, 14))


CASES = {
    "requests": ("inference", request_log, ["agent=bptt", "agent.window=1", "agent.tail=1", "env.slots_per_gpu=2"]),
    "jobs": ("batch", request_log, ["env.step_s=30", "env.cold_start_s=60", "env.window_s=900", "env.max_gpus=128"]),
    "sampled durations": (
        "inference",
        lambda seed: request_log(seed, with_durations=False),
        ["agent=td3", "workload.duration_s=30", "workload.durations=lognormal", "env.slots_per_gpu=2"],
    ),
    "rates": ("inference", rates_with_a_gap_at_the_split, ["agent=dqn", "workload.gaps=interpolate", *FACTS]),
    "classic": ("easy", request_log, ["env.step_s=10", "env.max_steps=20"]),
}


@pytest.mark.parametrize("case", CASES)
def test_another_test_part_changes_no_setting_weight_or_recommendation(cli, case):
    env, contents, own = CASES[case]
    Path("now.yaml").write_text("kind: Deployment\nspec: {replicas: 14}")
    overrides, choices, weights, scores = [*SMALL, *own, "workload.path=load.csv"], [], [], []
    overrides += ["env.gpus_per_replica=1"] * (env == "inference")
    overrides = without(overrides, "eval.warm_up_s") if env == "easy" else overrides
    overrides += ["env.step_s=100", "env.cold_start_s=100"] * (env == "inference")
    for test_seed in (1, 3):
        Path("load.csv").write_text(contents(test_seed))
        asked = ["policies=[hpa,predictive,static]", "rules.hpa.metric.signal=arrival_rate", "slo.p95_wait_s=30"]
        asked += ["eval.replay=false"] * (case not in ("requests", "jobs"))  # once for each engine
        asked += ["compile=true"] * (env != "easy")  # The second run finds the kernels of the first.
        summary = gpusim.tune(env, [*for_scoring(overrides), *asked, "current=now.yaml"]).summary
        settings = {name: metrics["settings"] for name, metrics in summary["policies"].items()}
        choices.append((settings, summary["tuning"], summary["recommended"]["policy"], summary["recommended"]["yaml"]))
        scores.append(summary["policies"]["current"]["arrivals"])
        weights.append(gpusim.train(env, [*overrides, "train.total_steps=400", "policies=[]"]).policy.state_dict())
    assert choices[0] == choices[1]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert scores[1] > 2 * scores[0]


def two_pods(later):
    """Pod b goes blank on row 4. In the test part it may come back, and pod c may appear."""
    return "time_s,a,b,c\n" + "".join(
        f"{100 * n},{10 + n},{5 if n < 4 or (later and n > 8) else ''},{9 if later and n > 7 else ''}\n"
        for n in range(10)
    )


def counter_with_an_outage(later):
    return "time_s,total\n" + "".join(f"{100 * n},{300 * n + 5000 * later * (n > 7)}\n" for n in (*range(6), 8, 9, 10))


def finer_rows(later):
    return "time_s,load\n" + "".join(f"{50 * n},{100 + 900 * later * (n >= 14)}\n" for n in range(20))


@pytest.mark.parametrize(
    ("write", "settings", "fit_rates"),
    [
        (two_pods, ["values=rate", "gaps=interpolate", "series='*'"], [15, 16, 17, 18, 14, 15, 16]),
        (counter_with_an_outage, ["values=counter"], [3] * 7),
        (finer_rows, ["values=count", "bin_s=200"], [2] * 7),
        (finer_rows, ["values=rate", "bin_s=200"], [100] * 7),
    ],
)
@pytest.mark.parametrize("later", [False, True])
def test_the_fit_load_comes_from_fit_rows_alone(cli, write, settings, fit_rates, later):
    Path("load.csv").write_text(write(later))
    settings = [f"workload.{each}" for each in ("path=load.csv", "duration_s=1", *settings)]
    line = problem("env=inference", "env.step_s=100", *settings).spec.timeline
    assert line.profile[: line.fit_steps] * line.mean_rate / 100 == pytest.approx(fit_rates)


def test_on_a_classic_trace_all_rules_share_one_sample_from_across_the_fit_part():
    built = problem("env=easy", "workload=daily", "workload.days=1")
    assert built.search is built.fit
    assert built.fit.origins.max() > 0.99 * built.spec.timeline.fit_steps - 50


def dated(first_day, days):
    hours = np.arange(24 * first_day, 24 * (first_day + days))
    return "time,rps\n" + "".join(
        f"{np.datetime64('2025-03-01T00:00') + 60 * hour},{20 + hour % 7}\n" for hour in hours
    )


def undated(first_day, days):
    return "time_s,rps\n" + "".join(f"{3600 * n},{20 + (n + 24 * first_day) % 7}\n" for n in range(24 * days))


@pytest.mark.parametrize(
    ("write", "cases"),
    [
        (dated, [(0, 4, 1, None), (0, 4, 2, "24 hours"), (1, 3, 2.5, "36 hours"), (4, 4, 3, None)]),
        (undated, [(0, 4, 1, None), (0, 4, 2, "24 hours"), (0, 6, 5, "2 days"), (1, 4, 3, None)]),
    ],
)
def test_a_run_scored_on_days_that_it_trained_on_gets_a_warning(cli, write, cases):
    fleet = [*SMALL, "env.step_s=1800", "workload.duration_s=2", "agent=dqn"]
    Path("trained.csv").write_text(write(0, 4))
    trained = [*fleet, "workload.path=trained.csv", "workload.test_days=1", "train.total_steps=16", "policies=[]"]
    gpusim.train("inference", trained, out="run")
    for first_day, days, test_days, overlap in cases:
        Path("scored.csv").write_text(write(first_day, days))
        scored = [*for_scoring(fleet), "workload.path=scored.csv", f"workload.test_days={test_days}", "policies=[run]"]
        warnings = [each for each in gpusim.compare("inference", scored).summary["warnings"] if "trained on" in each]
        assert [each.partition(" of the days")[0] for each in warnings] == [f"run trained on {overlap}"] * bool(overlap)
