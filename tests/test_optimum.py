import functools
import math

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from gpusim.evaluation.optimum.exact import NoExactSolution, solve
from gpusim.evaluation.scores import score
from tests.helpers import problem


@pytest.mark.parametrize(
    ("preset", "value"),
    [
        *(("easy", 174.542), ("medium", 628.676), ("hard", 464.630), ("surge", 757.752), ("tide", 804.800)),
        ("surge env.regime_rates=[5] env.regime_transitions=[[1]] env.max_gpus=16", 814.037),
    ],
)
def test_presets_and_their_simulated_means(preset, value, device):
    built = problem(*f"env={preset}".split(), f"device={device}", "eval.episodes=8192")
    optimum = solve(built.spec, built.runtime.device)
    assert optimum.value == pytest.approx(value, abs=5e-4)
    metrics = score(built.scored, optimum).metrics
    assert abs(metrics["return_mean"] - value) < 1.7 * metrics["return_ci95"]


def test_a_limit_on_gpus_binds_only_when_it_is_low():
    values = [solve(problem("env=hard", f"env.max_gpus={limit}").spec, "cpu").value for limit in (32, 64)]
    assert values[0] < 464.629 < values[1] < 464.631


def brute_force(steps, budget, rate, revenue, price, penalty, sizes):
    chances = stats.poisson.pmf(range(14), rate).tolist()

    @functools.cache
    def value(time, queue, money):
        if time == steps or money <= 0:
            return 0.0

        def worth(gpus, jobs):
            left = max(0, jobs - gpus)
            return revenue * (jobs - left) - price * gpus - penalty * left + value(time + 1, left, money - price * gpus)

        return max(math.fsum(p * worth(gpus, queue + n) for n, p in enumerate(chances)) for gpus in sizes)

    return value(0, 0, budget)


@given(
    st.integers(1, 3),
    st.sampled_from([1, 4, 5, 9.5, 1e9]),
    st.sampled_from([0, 0.3, 1]),
    st.sampled_from([0, 1, 5]),
    st.sampled_from([0, 1, 2.5]),
    st.sampled_from([0, 1, 8]),
    st.sampled_from([(0, None), (0, 2), (1, 3), (2, None)]),
)
def test_matches_brute_force(steps, budget, rate, revenue, price, penalty, limits):
    keys = (
        "max_steps",
        "initial_budget",
        "job_arrival_rate",
        "job_revenue",
        "gpu_step_price",
        "wait_step_penalty",
        "min_gpus",
        "max_gpus",
    )
    values = (steps, budget, rate, revenue, price, penalty, limits[0], limits[1] or "null")
    built = problem(*(f"env.{key}={value}" for key, value in zip(keys, values, strict=True)))
    expected = brute_force(steps, budget, rate, revenue, price, penalty, range(limits[0], (limits[1] or 15) + 1))
    assert solve(built.spec, "cpu").value == pytest.approx(expected, abs=1e-6)


def brute_force_with_regimes(steps, rates, transitions, cold_start, penalty, sizes):
    chances = [stats.poisson.pmf(range(13), rate).tolist() for rate in rates]

    @functools.cache
    def value(time, regime, queue, requests):
        def worth(gpus, jobs):
            left, latest = max(0, jobs - min((*requests, gpus))), (*requests, gpus)[1:]
            later = sum(p * value(time + 1, after, left, latest) for after, p in enumerate(transitions[regime]))
            return 5 * (jobs - left) - 2.5 * gpus - penalty * left + later

        if time == steps:
            return 0.0
        return max(math.fsum(p * worth(gpus, queue + n) for n, p in enumerate(chances[regime])) for gpus in sizes)

    return value(0, 0, 0, (1,) * cold_start)


@example(5, [0, 1], [[0.5, 0.5], [0.1, 0.9]], 3, 8, (0, 2))
@given(
    st.integers(1, 3),
    st.sampled_from([[0, 1], [1, 0.2]]),
    st.sampled_from([[[0.5, 0.5], [0.1, 0.9]], [[0, 1], [1, 0]]]),
    st.integers(0, 2),
    st.sampled_from([0, 1, 8]),
    st.sampled_from([(0, 2), (1, 3)]),
)
def test_regimes_and_a_cold_start_match_brute_force(steps, rates, transitions, cold_start, penalty, limits):
    keys = ("max_steps", "regime_rates", "regime_transitions", "cold_start_s", "wait_step_penalty", "min_gpus")
    values = (steps, rates, transitions, cold_start, penalty, limits[0])
    given_keys = (f"env.{key}={value}" for key, value in zip(keys, values, strict=True))
    built = problem("env=surge", f"env.max_gpus={limits[1]}", *given_keys)
    expected = brute_force_with_regimes(*values[:-1], range(limits[0], limits[1] + 1))
    assert solve(built.spec, "cpu").value == pytest.approx(expected, abs=1e-6)


def test_a_queue_that_is_never_worth_serving_has_a_closed_form():
    built = problem("env.job_revenue=0", "env.wait_step_penalty=0.001", "env.max_steps=300", "env.initial_budget=1e9")
    assert solve(built.spec, "cpu").value == pytest.approx(-0.001 * 5 * 300 * 301 / 2)


@pytest.mark.parametrize(
    ("override", "reason"),
    [
        ("env=inference", "fleets"),
        ("env.cold_start_s=2", "cold start"),
        ("workload=bursts", "changing load"),
        ("env.job_arrival_rate={low:1,high:2}", "differ by cluster"),
        ("env.max_steps=1000000", "over the limit"),
        ("env.job_arrival_rate=1e6", "over the limit"),
    ],
)
def test_says_when_there_is_no_exact_solution(override, reason):
    with pytest.raises(NoExactSolution, match=reason):
        solve(problem(override).spec, "cpu")
