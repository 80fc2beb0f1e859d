import importlib
import pickle
import sys

import gymnasium
import numpy as np
import pytest
import stable_baselines3
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from stable_baselines3.common import env_checker
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from torchrl.collectors import Collector
from torchrl.envs import SerialEnv, StepCounter, TransformedEnv, check_env_specs

import gpusim
import gpusim.adapters.gymnasium
from gpusim.adapters.sb3 import SB3VecEnv
from gpusim.adapters.torchrl import TorchRLEnv


def short(name):
    return ["env.max_steps=7", *["workload.days=0.2"] * name.lower().startswith(("inference", "batch", "llm"))]


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["easy", "medium", "hard", "surge", "tide", "inference", "batch"])
def test_each_librarys_checker_passes(name, device):
    version = {"inference": 2, "batch": 1}.get(name, 0)
    env = gymnasium.make(f"gpusim/{name.title()}-v{version}", overrides=short(name), device=device).unwrapped
    check_env(env)
    env_checker.check_env(env)
    check_env_specs(TorchRLEnv(gpusim.make_env(name, 3, device, overrides=short(name))))


@pytest.mark.parametrize(("name", "is_terminal"), [("Hard-v0", True), ("Inference-v2", False)])
def test_the_vector_env_acts_as_gymnasiums_own_vectoriser_does(name, is_terminal):
    make = {"id": f"gpusim/{name}", "num_envs": 1, "overrides": short(name)}
    native = gymnasium.make_vec(**make)
    wrapped = gymnasium.make_vec(
        **make, vectorization_mode="sync", vector_kwargs={"autoreset_mode": native.metadata["autoreset_mode"]}
    )
    assert native.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP
    np.testing.assert_array_equal(native.reset(seed=3)[0], wrapped.reset(seed=3)[0])
    for action in np.linspace(-1, 1, 7, dtype=np.float32).reshape(-1, 1, 1):
        (obs, *ours, info), (_, *theirs, their_info) = native.step(action), wrapped.step(action)
        np.testing.assert_array_equal(ours, theirs)
    assert (ours[1], ours[2]) == (is_terminal, not is_terminal)
    assert obs in native.observation_space and info.keys() == their_info.keys() and info["time_step"] == 0
    np.testing.assert_array_equal(info["final_obs"][0], their_info["final_obs"][0])


def test_each_preset_is_registered_at_its_own_version_alone():
    ids = {name.removeprefix("gpusim/") for name in gymnasium.registry if name.startswith("gpusim/")}
    classic = {"Easy-v0", "Medium-v0", "Hard-v0", "Surge-v0", "Tide-v0", "SurgeHidden-v0", "TideHidden-v0"}
    assert ids == classic | {"Batch-v1", "Llm-v1", "Inference-v2", "Servegen-v0"}
    assert gymnasium.make("gpusim/Inference", overrides=short("inference")).spec.id == "gpusim/Inference-v2"
    with pytest.raises(gymnasium.error.DeprecatedEnv, match="Inference-v2"):
        gymnasium.make("gpusim/Inference-v0")


def test_rewards_follow_from_the_measurements():
    envs = gymnasium.make_vec("gpusim/Medium-v0", 64)
    _, before = envs.reset(seed=0)
    _, reward, *_, after = envs.step(np.linspace(-1, 1, 64))
    served = before["queue_size"] + after["incoming_jobs"] - after["queue_size"]
    np.testing.assert_array_equal(reward, 5 * served - 2.5 * after["active_gpus"] - after["queue_size"])
    assert (np.diff(after["active_gpus"]) >= 0).all() and after["active_gpus"][[0, -1]].tolist() == [0, 14]
    with pytest.raises(gpusim.GpusimError, match="finite"):
        envs.step(np.full(64, np.nan))


def test_stable_baselines3_trains_on_it():
    model = stable_baselines3.PPO("MlpPolicy", gymnasium.make("gpusim/Easy-v0"), n_steps=128, seed=0, device="cpu")
    before = model.policy.parameters_to_vector()
    model.learn(256)
    assert [episode["l"] for episode in model.ep_info_buffer] == [50] * 5
    assert not np.array_equal(before, model.policy.parameters_to_vector())


@pytest.mark.parametrize(("limit", "length", "flag"), [(9, 7, "terminated"), (4, 4, "truncated")])
def test_a_torchrl_collector_sees_whole_episodes(device, limit, length, flag):
    env = TransformedEnv(TorchRLEnv(gpusim.make_env("hard", 5, device, overrides=short("hard"))), StepCounter(limit))
    (batch,) = Collector(env, None, frames_per_batch=100, total_frames=100)
    clock = (torch.arange(20, device=device) % length).expand(5, -1)
    assert batch["observation"].device.type == device
    assert torch.equal(batch["time_step"], clock) and torch.equal(batch["next", "time_step"], clock + 1)
    assert torch.equal(batch["next", flag][..., 0], clock == length - 1)


def test_a_reset_can_leave_some_clusters_running():
    env = gpusim.make_env("easy", 2, "cpu", overrides=["env.job_arrival_rate={low:1,high:9}"])
    before = env.step(torch.ones(2))[0]
    after = env.reset(where=torch.tensor([True, False]))
    assert after["time_step"].tolist() == [0, 1]
    assert (after["expected_jobs"] == before["expected_jobs"]).tolist() == [False, True]


@pytest.mark.parametrize("library", ["gymnasium", "torchrl", "sb3"])
def test_a_missing_library_names_its_extra(library, monkeypatch):
    package = {"sb3": "stable_baselines3"}.get(library, library)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, f"gpusim.adapters.{library}")
    with pytest.raises(ModuleNotFoundError, match=rf"pip install 'gpusim\[{library}\]'"):
        importlib.import_module(f"gpusim.adapters.{library}")


def test_next_step_resets_as_gymnasiums_own_vectoriser_does():
    make = {"id": "gpusim/Surge-v0", "num_envs": 3, "overrides": ["env.max_steps=3", "env.regime_rates=[0,0]"]}
    envs = gymnasium.make_vec(**make, autoreset_mode="NextStep"), gymnasium.make_vec(**make, vectorization_mode="sync")
    ours, theirs = map(gymnasium.wrappers.vector.NormalizeObservation, envs)
    np.testing.assert_array_equal(*(each.reset(seed=0)[0][:, :-2] for each in (ours, theirs)))
    for step, actions in enumerate(np.random.default_rng(0).uniform(-1, 1, (12, 3, 1)).astype(np.float32)):
        if step in (1, 3):
            for each in envs:
                each.reset(options={"reset_mask": np.array([True, False, step == 3])})
        (obs, *outcome, info), (their_obs, *their_outcome, their_info) = ours.step(actions), theirs.step(actions)
        np.testing.assert_array_equal(obs[:, :-2], their_obs[:, :-2])  # the last two show the regime, which is random
        np.testing.assert_array_equal([*outcome, info["time_step"]], [*their_outcome, their_info["time_step"]])
    assert len(set(info["time_step"])) > 1


def test_each_cluster_renders_its_own_picture():
    envs = gymnasium.make_vec("gpusim/Tide-v0", 2, render_mode="rgb_array")
    envs.reset(seed=0)
    for _ in range(5):
        envs.step(np.array([-1, 1]))
    first, second = envs.render()
    assert (first.dtype, first.ndim, first.shape[2]) == (np.uint8, 3, 3) and (first != second).any()


@pytest.mark.parametrize(("seed", "are_equal"), [({}, False), ({"seed": 0}, True)])
def test_torchrl_workers_differ_unless_they_are_given_one_seed(seed, are_equal):
    envs = SerialEnv(2, lambda: TorchRLEnv(gpusim.make_env("medium", 3, "cpu", **seed)))
    assert torch.equal(*envs.rollout(20)["next", "incoming_jobs"]) == are_equal


@pytest.mark.parametrize("name", ["easy", "tide", "inference", "batch"])
def test_a_pickled_env_continues(name):
    env = gpusim.make_env(name, 2, "cpu", overrides=short(name))
    env.step(torch.ones(2))
    copy = pickle.loads(pickle.dumps(env))
    for _ in range(10):
        assert (env.step(torch.ones(2))[0] == copy.step(torch.ones(2))[0]).all()


@pytest.mark.parametrize(("name", "discrete"), [("hard", False), ("inference", True)])
def test_the_sb3_env_acts_as_sb3s_own_vectoriser_does(name, discrete):
    ours = SB3VecEnv(name, 1, discrete, short(name))
    single = gpusim.adapters.gymnasium.GymEnv(name, overrides=short(name), discrete=discrete)
    theirs = DummyVecEnv([lambda: Monitor(single)])
    assert (ours.seed(3), ours.action_space) == (theirs.seed(3), theirs.action_space)
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    for step in range(7):
        actions = np.array([step] if discrete else [[step / 7 - 1]])
        (*outcome, (info,)), (*their_outcome, (their_info,)) = ours.step(actions), theirs.step(actions)
        assert ("episode" in info) == (step == 6)
        if episode := their_info.pop("episode", None):
            assert info.pop("episode") == pytest.approx({"r": episode["r"], "l": 7}, abs=1e-4)
            del outcome[0], their_outcome[0]  # Their reset starts another random stream.
        np.testing.assert_equal([*outcome, info], [*their_outcome, their_info])
    _, rewards, _, infos = zip(*(ours.step(actions) for _ in range(7)), strict=True)
    assert infos[-1][0]["episode"] == pytest.approx({"r": np.sum(rewards), "l": 7}, abs=1e-3)


def test_discrete_actions_are_evenly_spaced_fleet_sizes_in_every_adapter():
    keys, sizes = ["agent.anchor=false", "compile=false"], np.arange(25)
    envs = gymnasium.make_vec("gpusim/Surge-v0", 25, overrides=keys, discrete=True)
    envs.reset(seed=0)
    assert envs.single_action_space.n == 25 and envs.step(sizes)[4]["active_gpus"].tolist() == sizes.tolist()
    for bad in (sizes + 1, sizes / 2, sizes[1:]):
        with pytest.raises(gpusim.GpusimError, match="from 0 to 24"):
            envs.step(bad)
    env = TorchRLEnv(gpusim.make_env("surge", 25, "cpu", overrides=keys), discrete=True)
    check_env_specs(env)
    stepped = env.step(env.reset().set("action", torch.as_tensor(sizes)))
    assert stepped["next", "active_gpus"].tolist() == sizes.tolist()
    obs = gpusim.make_env("surge", 25, "cpu").reset()
    for adapter in (envs, env):
        assert (adapter.policy(lambda features: sizes)(obs) + obs["active_gpus"]).tolist() == sizes.tolist()


def test_an_sb3_model_is_scored_through_its_normaliser():
    envs = SB3VecEnv("surge", 8, overrides=["compile=false"])
    normalised = VecNormalize(envs)
    model = stable_baselines3.PPO("MlpPolicy", normalised, n_steps=8, n_epochs=1, seed=0, device="cpu").learn(64)
    model.policy.action_net.weight.data *= 100  # A new network's actions are too small to move the fleet.
    obs = gpusim.make_env("surge", 64, "cpu", 0).step(torch.ones(64))[0]
    by_hand = envs.policy(lambda features: model.predict(normalised.normalize_obs(features), deterministic=True)[0])
    assert torch.equal(envs.policy(model)(obs), by_hand(obs))
    assert not torch.equal(envs.policy(model.policy)(obs), by_hand(obs))
