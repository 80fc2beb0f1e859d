import hashlib

import numpy as np
import pytest
import torch
from scipy import stats

from gpusim import AgentEnv, make_env
from gpusim.settings.env import PRESET_VERSIONS
from tests.helpers import IDEAL, PRESETS

TIDE = np.array([[0.9, 0.1, 0, 0], [0, 0.6, 0.4, 0], [0, 0, 0.85, 0.15], [0.3, 0, 0, 0.7]])
RATES = np.array([2, 6, 14, 6])
# When one of these changes, raise the preset's version and add a line.
DIGESTS = {
    ("easy", 1): "da7e271b92a7",
    ("medium", 1): "3a0d0b8c0f25",
    ("hard", 1): "b66c85006613",
    ("surge", 1): "a279d88429c2",
    ("tide", 1): "91b97525c1e6",
    ("surge_hidden", 1): "a279d88429c2",
    ("tide_hidden", 1): "91b97525c1e6",
    ("inference", 2): "bd8e9fa99167",
    ("llm", 1): "20cd5042d2b1",
    ("batch", 1): "78ebf3e9b402",
    ("inference", 3): "eb1a49466e4d",
    ("llm", 2): "e79fa99edf11",
    ("batch", 2): "2e02b031eed0",
}


def episode(device, *overrides, clusters=2000):
    """Each observation key as [101, clusters], from the reset to the end."""
    env = make_env("tide", clusters, device, 0, ["compile=false", *overrides])
    seen = [env.reset(), *(env.step(torch.ones(clusters))[3]["final_obs"] for _ in range(100))]
    return {key: values.cpu().numpy() for key, values in torch.stack(seen).items()}, env


@pytest.mark.parametrize("sampler", ["torch", "table"])
def test_the_regime_follows_its_chain_and_sets_the_coming_arrivals(sampler, device):
    seen, env = episode(device, f"env.sampler={sampler}")
    regime, following, jobs = seen["regime"][:-1], seen["regime"][1:], seen["incoming_jobs"][1:]
    assert not regime[0].any() and not env.get_observations()["regime"].any()
    np.testing.assert_array_equal(seen["expected_jobs"], RATES[seen["regime"]])
    for now, (chances, rate) in enumerate(zip(TIDE, RATES, strict=True)):
        moves, arrived = np.bincount(following[regime == now], minlength=4), jobs[regime == now]
        assert not moves[chances == 0].any()
        assert stats.chisquare(moves[chances > 0], chances[chances > 0] * moves.sum()).pvalue > 1e-3
        expected = np.append(stats.poisson.pmf(range(2 * rate), rate), stats.poisson.sf(2 * rate - 1, rate))
        counts = np.bincount(arrived.clip(rate // 3, 2 * rate))[rate // 3 :]
        expected = np.append(expected[: rate // 3 + 1].sum(), expected[rate // 3 + 1 :])
        assert stats.chisquare(counts, expected * counts.sum()).pvalue > 1e-3
        assert abs(np.corrcoef(arrived, following[regime == now] == now)[0, 1]) < 0.03


@pytest.mark.parametrize("sampler", ["torch", "table"])
def test_a_hidden_regime_gives_the_same_arrivals(sampler):
    visible, hidden = (
        episode("cpu", f"env.sampler={sampler}", f"env.regime_visible={each}", clusters=8)[0] for each in (True, False)
    )
    np.testing.assert_array_equal(visible["incoming_jobs"], hidden["incoming_jobs"])


@pytest.mark.parametrize(("is_visible", "clusters_differ"), [(False, False), (True, True)])
def test_a_hidden_regime_shows_only_through_arrivals(is_visible, clusters_differ):
    env = make_env("tide", 64, "cpu", 0, ["compile=false", f"env.regime_visible={is_visible}", "env.critic=false"])
    task, obs, shown = AgentEnv(env), env.reset(), []
    for jobs in range(30):
        deltas = task.codec.decode(obs, torch.full((64, 1), 0.3))
        next_obs, reward, _, extras = env.step(deltas, arrivals=torch.full((64,), jobs % 9))
        shown += [deltas, task.shape_reward(obs, reward, next_obs), *next_obs.values(), *extras["final_obs"].values()]
        obs = next_obs
    assert len(env.episodes.cursor.chain_state.unique()) == 4
    assert any((values != values[0]).any() for values in shown) == clusters_differ


def test_a_range_of_cold_starts_is_drawn_for_each_episode():
    env = make_env("surge", 3000, "cpu", 0, ["compile=false", "env.cold_start_s={low:0,high:3}", "env.max_steps=5"])

    def delays():
        ready = [env.step(torch.full((3000,), 9.0 * (step == 0)))[3]["final_obs"]["ready_gpus"] for step in range(5)]
        return (torch.stack(ready) == 1).sum(0)

    first, second = delays(), delays()
    assert stats.chisquare(first.bincount()[1:]).pvalue > 1e-3  # seconds are rounded up to 1, 2 or 3 steps
    assert first.max() == 3 and (first == second).float().mean() == pytest.approx(1 / 3, abs=0.04)


def digest_of(preset, *overrides):
    env, digest = make_env(preset, 8, "cpu", 3, ["compile=false", *overrides]), hashlib.sha256()
    for actions in torch.randint(-3, 5, (120, 8), generator=torch.Generator().manual_seed(0)):
        obs, reward, done, _ = env.step(actions)
        for values in (obs["incoming_jobs"], obs["active_gpus"], obs["queue_size"].round(), reward.round(), done):
            digest.update(values.long().numpy().tobytes())
    return digest.hexdigest()[:12]


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_behaves_as_its_version_says(preset):
    assert digest_of(preset) == DIGESTS[preset, PRESET_VERSIONS[preset]]


@pytest.mark.parametrize(("preset", "version"), [("inference", 2), ("batch", 1)])
def test_the_ideal_fleet_behaves_as_the_earlier_version_did(preset, version):
    assert digest_of(preset, *IDEAL) == DIGESTS[preset, version]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["env=surge", "env.regime_rates=[1,2,3]"], "3 row(s) of 3"),
        (["env=surge", "env.regime_transitions=[[0.5,0.4],[0,1]]"], "sum to 1"),
        (["env=surge", "workload=bursts"], "sets the load"),
        (["env=surge", "env.regime_visible=false", "policies=[optimal]"], "hidden regime"),
        (["env=easy", "policies=[bayes]"], "this env has none"),
        (["env=tide_hidden", "env.initial_budget=100", "policies=[bayes]"], "leave `bayes` out"),
        (["env=inference", "workload.days=0.1", "policies=[base_stock]"], "classic model"),
        (["env=easy", "env.regime_visible=false"], "no regime to hide"),
        (["env=batch", "env.regime_rates=[1]", "env.regime_transitions=[[1]]"], "classic model"),
    ],
    ids=str,
)
def test_bad_regimes_get_one_line(cli, arguments, message):
    assert message in cli.error("compare", *arguments)
