import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rsl_rl.env import VecEnv
from scipy import stats

from gpusim import GpusimError, make_env

REFERENCE = json.loads((Path(__file__).parents[1] / "data" / "classic_episodes.json").read_text())
MEASURED = ("time_step", "active_gpus", "queue_size", "current_budget", "incoming_jobs")


class ScalarCluster:
    def __init__(self, max_steps, budget, revenue, price, penalty):
        self.settings = max_steps, budget, revenue, price, penalty
        self.time, self.gpus, self.queue, self.budget, self.total = 0, 1, 0, budget, 0.0

    def step(self, action, arrivals):
        max_steps, _, revenue, price, penalty = self.settings
        self.gpus = max(0, self.gpus + round(action))
        served = min(self.gpus, self.queue + arrivals)
        self.queue += arrivals - served
        self.budget -= price * self.gpus
        reward = revenue * served - price * self.gpus - penalty * self.queue
        self.time, self.total = self.time + 1, self.total + reward
        done = self.time >= max_steps or self.budget <= 0
        row = [self.time, self.gpus, self.queue, self.budget, arrivals, served, reward, self.total, done]
        if done:
            self.__init__(*self.settings)
        return row


def listed(key, values):
    return f"env.{key}=[{','.join(map(str, values))}]"


@pytest.mark.parametrize("compiled", [False, True])
def test_reference_episodes_match_exactly(compiled, device):
    episodes = REFERENCE["episodes"]
    overrides = [
        listed(key, [each[key] for each in episodes]) for key in ("max_steps", "initial_budget", "job_arrival_rate")
    ]
    env = make_env("easy", len(episodes), device, overrides=[*overrides, f"compile={compiled}"])
    seen = []
    for time in range(max(len(each["steps"]) for each in episodes)):
        rows = [each["steps"][min(time, len(each["steps"]) - 1)] for each in episodes]
        actions, arrivals = (torch.tensor([row[column] for row in rows], device=device) for column in (0, 1))
        _, reward, done, extras = env.step(actions, arrivals=arrivals)
        seen.append({**extras["final_obs"], **extras, "action": actions, "reward": reward, "done": done})
    for cluster, episode in enumerate(episodes):  # read only now, so that a later step overwriting them would show
        for expected, got in zip(episode["steps"], seen, strict=False):
            assert [got[name][cluster].item() for name in REFERENCE["columns"]] == expected


quarters = st.integers(0, 40).map(lambda n: n / 4)
cluster_settings = st.tuples(st.integers(1, 12), st.integers(1, 200), quarters, quarters, quarters)


@given(st.lists(cluster_settings, min_size=1, max_size=4), st.integers(0, 2**32))
def test_matches_a_scalar_reference(clusters, seed):
    keys = ("max_steps", "initial_budget", "job_revenue", "gpu_step_price", "wait_step_penalty")
    env = make_env("easy", len(clusters), "cpu", overrides=list(map(listed, keys, zip(*clusters, strict=True))))
    scalars, rng = [ScalarCluster(*each) for each in clusters], np.random.default_rng(seed)
    for _ in range(30):
        actions = rng.integers(-10, 12, len(clusters)) / 2
        obs, reward, done, extras = env.step(torch.tensor(actions)[:, None])
        final = extras["final_obs"]
        columns = [*(final[key] for key in MEASURED), extras["jobs_processed"], reward, extras["total_reward"], done]
        for index, scalar in enumerate(scalars):
            assert [each[index].item() for each in columns] == scalar.step(
                actions[index], final["incoming_jobs"][index].item()
            )
            assert [obs[key][index].item() for key in MEASURED[:4]] == [
                scalar.time,
                scalar.gpus,
                scalar.queue,
                scalar.budget,
            ]
        assert not extras["time_outs"].any()
        assert obs["policy"].isfinite().all()


def drawn_arrivals(rate, steps, clusters, device="cpu", seed=0, overrides=()):
    env = make_env("easy", clusters, device, seed, [f"env.job_arrival_rate={rate}", *overrides])
    idle = torch.zeros(clusters, device=device)
    return torch.stack([env.step(idle)[3]["final_obs"]["incoming_jobs"] for _ in range(steps)]).cpu().numpy()


SAMPLERS = pytest.mark.parametrize("sampler", [["env.sampler=torch"], ["env.sampler=table"]], ids=" ".join)


@SAMPLERS
@pytest.mark.parametrize("rate", [0.3, 5, 12, 30, 50, 2000])
def test_arrivals_are_poisson_and_uncorrelated(rate, sampler, device):
    arrivals = drawn_arrivals(rate, 300, 1024, device, overrides=sampler)
    cuts = np.unique(stats.poisson.ppf([1e-4, 1e-3, *np.linspace(0.02, 0.98, 25), 1 - 1e-3, 1 - 1e-4], rate))
    expected = np.diff(stats.poisson.cdf(cuts, rate), prepend=0, append=1) * arrivals.size
    observed = np.bincount(np.searchsorted(cuts, arrivals.ravel()), minlength=len(expected))
    assert stats.chisquare(observed, expected).pvalue > 1e-3
    for first, second in [
        (arrivals[1:], arrivals[:-1]),
        (arrivals[256:], arrivals[:-256]),
        (arrivals[:, 1:], arrivals[:, :-1]),
    ]:
        assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / math.sqrt(first.size)


@SAMPLERS
def test_the_seed_alone_sets_the_arrivals(sampler):
    first, before = drawn_arrivals(5, 5, 16, overrides=sampler), torch.manual_seed(123).get_state()
    assert (first == drawn_arrivals(5, 5, 16, overrides=sampler)).all()
    assert (first != drawn_arrivals(5, 5, 16, seed=1, overrides=sampler)).any()
    assert torch.equal(before, torch.get_rng_state())


@SAMPLERS
def test_each_cluster_has_its_own_rate(sampler):
    assert drawn_arrivals("[400,0,3]", 1000, 3, overrides=sampler).mean(0) == pytest.approx([400, 0, 3], rel=0.05)


def test_ranges_are_drawn_at_each_reset():
    ranges = [
        "env.max_steps={low:2,high:4}",
        "env.initial_budget={low:100,high:200}",
        "env.job_arrival_rate={low:0,high:1000}",
    ]
    env = make_env("easy", 2000, "cpu", overrides=ranges)
    obs, lengths = env.reset(), set()
    assert stats.kstest(obs["current_budget"], stats.uniform(100, 100).cdf).pvalue > 1e-3
    for _ in range(8):
        rate = obs["expected_jobs"]
        obs, _, done, extras = env.step(torch.zeros(2000))
        assert ((extras["final_obs"]["incoming_jobs"] - rate).abs() <= 6 * rate.sqrt() + 3).all()
        assert torch.equal(obs["expected_jobs"] != rate, done)
        lengths |= set(extras["final_obs"]["time_step"][done].tolist())
    assert lengths == {2, 3, 4}


def test_money_is_exact_at_a_billion():
    env = make_env("easy", 1, "cpu", overrides=["env.initial_budget=1e9"])
    for _ in range(7):
        obs, *_ = env.step(torch.zeros(1))
    assert obs["current_budget"].item() == 1e9 - 17.5


def test_rounding_dust_buys_no_step():
    env = make_env("easy", 1, "cpu", overrides=["env.initial_budget=1", "env.gpu_step_price=0.1"])
    assert [env.step(torch.zeros(1))[2].item() for _ in range(10)] == [False] * 9 + [True]


def test_is_a_vec_env_ready_after_construction():
    env = make_env("medium", 4, "cpu")
    assert isinstance(env, VecEnv)
    assert env.get_observations().batch_size == (4,)
    env.episode_length_buf = torch.tensor([0, 5, 98, 99])
    with torch.inference_mode():
        assert env.step(torch.zeros(4, 1))[2].tolist() == [False, False, False, True]
    assert env.step(torch.zeros(4))[2].tolist() == [False, False, True, False]


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_non_finite_action_counts_as_zero_and_is_reported(bad):
    env = make_env("easy", 2, "cpu")
    env.raise_if_bad_input()
    assert env.step(torch.tensor([bad, 2.0]))[0]["active_gpus"].tolist() == [1, 3]
    with pytest.raises(GpusimError, match="NaN"):
        env.state_dict()


@pytest.mark.parametrize("bad", [-1, 0.5, math.nan])
def test_arrivals_that_are_no_count_are_reported(bad):
    env = make_env("easy", 1, "cpu")
    assert env.step(torch.zeros(1), arrivals=torch.tensor([bad]))[0]["queue_size"].item() == 0
    with pytest.raises(GpusimError, match="arrivals"):
        env.raise_if_bad_input()


@pytest.mark.parametrize("shape", [(), (1,), (3,), (4, 2), (1, 4)])
def test_a_wrong_action_shape_is_refused(shape):
    with pytest.raises(GpusimError, match=r"\[4\] or \[4, 1\]"):
        make_env("easy", 4, "cpu").step(torch.zeros(shape))


def test_a_trace_is_replayed_in_place_of_the_draw(tmp_path):
    counts = [2, 0, 3, 1, 0, 0, 4, 1, 9, 9]
    rows = [f"2024-03-01 12:00:{second:02}.{tick}" for second, count in enumerate(counts) for tick in range(count)]
    (tmp_path / "load.csv").write_text("\n".join(["timestamp", *rows]))
    env = make_env("easy", 64, "cpu", overrides=[f"workload.path={tmp_path / 'load.csv'}", "env.max_steps=4"])
    seen = torch.stack([env.step(torch.zeros(64))[3]["final_obs"]["incoming_jobs"] for _ in range(8)])
    windows = {tuple(episode) for episode in seen.T.reshape(-1, 4).tolist()}
    assert windows == {tuple(counts[start : start + 4]) for start in range(4)}  # the last 30% is never seen
