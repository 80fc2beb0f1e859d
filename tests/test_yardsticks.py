"""`base_stock`, `bayes` and the bound of a hidden regime."""

import dataclasses
import functools
import math

import numpy as np
import pytest
import torch
from scipy import stats

import gpusim
from gpusim.commands.config import compose
from gpusim.commands.config.tasks import task_of
from gpusim.evaluation.base_stock import BaseStockPolicy
from gpusim.evaluation.optimum import hidden
from gpusim.evaluation.rollout import RETURNS, rollout
from tests.helpers import policy_named, problem

VISIBLE = {"surge": 757.752, "tide": 804.800}


def mean_return(built, name):
    return float(rollout(built.scored, policy_named(built, name), RETURNS).totals["return"].mean())


@pytest.mark.parametrize(("preset", "share"), [("surge", 0.94), ("tide", 0.95)])
def test_base_stock_is_close_to_the_optimum(preset, share):
    assert mean_return(problem(f"env={preset}", "eval.seed=1000"), "base_stock") > share * VISIBLE[preset]


def test_base_stock_orders_up_to_its_level_until_a_gpu_would_be_too_late():
    policy = BaseStockPolicy(torch.tensor([[3.0, 0.5], [14.0, 0.1]])[..., None], problem("env=surge").spec)
    rows = {"regime": [0, 1, 1, 1, 0], "queue_size": [4, 20, 0, 0, 0], "time_step": [0, 0, 97, 98, 98]}
    obs = {name: torch.tensor(values) for name, values in rows.items()} | {"active_gpus": torch.full((5,), 6)}
    assert policy(obs).tolist() == [-1, 10, 8, 0, -3]


@pytest.mark.parametrize(("preset", "share", "one_step_late"), [("surge", 0.76, 619.278), ("tide", 0.56, 631.914)])
def test_bayes_and_the_coarsest_bound_on_the_presets(preset, share, one_step_late):
    built = problem(f"env={preset}_hidden", "eval.seed=1000")
    assert hidden.bound(built.spec, resolution=1) == pytest.approx(one_step_late, abs=5e-4)
    assert share * VISIBLE[preset] < mean_return(built, "bayes") < one_step_late


def optimum_over_histories(steps, rates, transitions, cold_start, sizes):
    """The exact optimum under a hidden regime, which tries every action after every history of arrivals."""
    chances = stats.poisson.pmf(np.arange(13)[:, None], rates)

    @functools.cache
    def after(history):
        """The chance of each count of arrivals next, and the regime's chances together with each count."""
        prior = np.eye(len(rates))[0]
        if history:
            joint = after(history[:-1])[1][history[-1]]
            prior = joint / joint.sum() @ transitions
        return (chances @ prior).tolist(), chances * prior

    @functools.cache
    def value(history, queue, requests):
        def worth(gpus, count):
            left, latest = max(0, queue + count - min((*requests, gpus))), (*requests, gpus)[1:]
            later = value((*history, count), left, latest) if len(history) + 1 < steps else 0
            return 5 * (queue + count - left) - 2.5 * gpus - left + later

        counts = [(count, p) for count, p in enumerate(after(history)[0]) if p > 1e-9]
        return max(math.fsum(p * worth(gpus, count) for count, p in counts) for gpus in sizes)

    return value((), 0, (1,) * cold_start)


@pytest.mark.parametrize(
    ("rates", "transitions", "cold_start"),
    [([0.2, 1.5], [[0.5, 0.5], [0.1, 0.9]], 0), ([0.4, 0, 1.5], [[0.3, 0.3, 0.4], [0, 1, 0], [0.1, 0, 0.9]], 1)],
)
def test_the_bound_falls_towards_the_exact_optimum_and_bayes_nearly_earns_it(rates, transitions, cold_start, device):
    keys = (f"env.regime_rates={rates}", f"env.regime_transitions={transitions}", f"env.cold_start_s={cold_start}")
    built = problem("env=surge_hidden", "env.max_steps=4", "env.max_gpus=2", f"device={device}", *keys)
    exact = optimum_over_histories(4, rates, np.array(transitions), cold_start, range(3))
    bounds = [hidden.bound(built.spec, resolution) for resolution in (1, 2, 4, 24)]
    assert bounds == sorted(bounds, reverse=True) and bounds[0] > exact + 0.05
    assert exact - 1e-6 < bounds[-1] < exact + 0.01
    returns = rollout(built.scored, policy_named(built, "bayes"), RETURNS).totals["return"]
    assert abs(returns.mean() - exact) < 3 * returns.std() / len(returns) ** 0.5


def test_a_belief_is_the_mean_of_its_corners():
    grid, beliefs = hidden.Grid.of(4, 3), torch.as_tensor(np.random.default_rng(0).dirichlet([0.3] * 4, 200))
    beliefs = torch.cat([beliefs, grid.beliefs()])
    index, weights = grid.corners(beliefs.T)
    assert (weights >= 0).all()
    torch.testing.assert_close((grid.beliefs()[index] * weights[..., None]).sum(0), beliefs)


def test_bayes_forgets_its_belief_between_episodes():
    env = gpusim.make_env("tide_hidden", 4, "cpu", 0, ["compile=false", "env.max_steps=6"])
    policy, obs, sizes = gpusim.make_policy("bayes", env), env.reset(), []
    for jobs in [2, 6, 15, 14, 13, 16] * 2:
        obs, *_, extras = env.step(policy(obs), arrivals=torch.full((4,), jobs))
        sizes.append(int(extras["final_obs"]["active_gpus"][0]))
    assert sizes[:6] == sizes[6:] and sizes[3] > sizes[0] + 5


def test_a_hidden_task_shows_its_yardsticks_beside_the_agent(cli):
    small = ("env.max_steps=12", "eval.episodes=512", "env.num_envs=8", "train.total_steps=16", "train.log_lines=1")
    summary = cli.summary("train", "env=surge_hidden", *small, out="sweep/a")
    visible = cli.summary("compare", "env=surge", *small[:2], "policies=[optimal]", out="visible")
    assert list(summary["policies"])[-2:] == ["base_stock", "bayes"]
    assert summary["optimum"] is None and summary["bound"] < summary["visible_optimum"] == visible["optimum"]
    share = summary["policies"]["bayes"]["return_mean"] / visible["optimum"]
    header, row, *_ = cli("aggregate", "runs=sweep").out.splitlines()
    assert header.split()[-2:] == ["base_stock", "bayes"] and row.endswith(f"{share:.1%}")


@pytest.mark.parametrize("agent", ["td3", "sac", "dqn"])
@pytest.mark.parametrize("preset", VISIBLE)
def test_a_hidden_preset_is_the_visible_one_with_one_key_changed(preset, agent):
    by_key = compose([f"env={preset}", f"agent={agent}", "env.regime_visible=false"])
    hidden = compose([f"env={preset}_hidden", f"agent={agent}", f"env.preset={preset}"])
    assert dataclasses.replace(hidden, agent=by_key.agent, train=by_key.train) == by_key
    assert task_of(by_key) == {"name": f"{preset}_hidden", "version": 1}


def test_a_load_from_python_is_not_the_presets_task():
    result = gpusim.compare("easy", ["policies=[random]", "workload.days=0.01"], workload=np.ones_like)
    assert result.summary["task"]["name"] is None and "workload" in result.summary["task"]["changed"]
