"""rsl_rl's runners, unmodified, on the env itself."""

import pytest
import torch
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gpusim
from gpusim.rl.training import Training
from tests.helpers import PRESETS, problem

SAC = {"batch_size": 16, "num_updates": 1, "num_warmup_transitions": 8, "replay_buffer_capacity": 256}
RUNNERS = {
    "PPO": (OnPolicyRunner, "GaussianDistribution", "MLPModel", {}),
    "SAC": (OffPolicyRunner, "SquashedGaussianDistribution", "QMLPModel", SAC),
}


@pytest.mark.parametrize("algorithm", RUNNERS)
@pytest.mark.parametrize("preset", PRESETS)
def test_the_runners_train_on_every_preset(preset, algorithm, tmp_path, device):
    runner_class, distribution, critic, sizes = RUNNERS[algorithm]
    config = {
        "num_steps_per_env": 8,
        "save_interval": 100,
        "obs_groups": {"actor": ["policy"], "critic": ["policy"]},
        "algorithm": {"class_name": algorithm, **sizes},
        "actor": {"class_name": "MLPModel", "hidden_dims": [8], "distribution_cfg": {"class_name": distribution}},
        "critic": {"class_name": critic, "hidden_dims": [8]},
    }
    torch.manual_seed(0)
    env = gpusim.make_env(preset, 8, device, 0, ["compile=false", "env.max_steps=12"])
    runner = runner_class(env, config, str(tmp_path), device)
    before = [weight.clone() for weight in runner.alg.get_policy().parameters()]
    runner.learn(3, init_at_random_ep_len=True)
    after = list(runner.alg.get_policy().parameters())
    assert all(weight.isfinite().all() for weight in after) and not all(map(torch.equal, before, after))
    env.raise_if_bad_input()
    runner.logger.writer.flush()
    assert "Cluster/queue_size" in EventAccumulator(str(tmp_path)).Reload().Tags()["scalars"]


def test_random_episode_lengths_leave_each_cluster_consistent():
    env = gpusim.make_env("hard", 3, "cpu", 0, ["env.max_steps=[10,40,40]"])
    env.episode_length_buf = torch.tensor([33, 0, 25])
    obs, state = env.get_observations(), env.episodes.state
    assert obs["time_step"].tolist() == [3, 0, 25]
    assert (obs["current_budget"] < 500).tolist() == [True, False, True] and (obs["current_budget"] > 0).all()
    assert (state.total_reward != 0).tolist() == [True, False, True]


def test_ppo_bootstraps_a_time_out_from_the_final_observation():
    keys = ("env=inference", "agent=ppo", "env.num_envs=2", "env.max_steps=1", "agent.discount=0.9")
    runner = Training(problem(*keys, "agent.minibatches=1")).learner.runner
    algorithm, first = runner.alg, runner.env.get_observations()
    algorithm.critic.forward = lambda obs, **_: torch.full((2, 1), 10.0 if obs is first else 50.0)
    with torch.no_grad():
        obs, reward, done, extras = runner.env.step(algorithm.act(first))
        algorithm.process_env_step(obs, reward, done, extras)
    assert (algorithm.storage.rewards[0, :, 0] - reward).tolist() == pytest.approx([45, 45])
