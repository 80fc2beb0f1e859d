import numpy as np
import pytest
import torch
from scipy import stats

import gpusim
from gpusim.rl.gru import LEADS
from gpusim.rl.training import Training
from tests.helpers import problem, trained

SMALL = ("agent.encoder=gru", "env.num_envs=16", "agent.hidden=[8]", "env.max_steps=5")


def inputs_of(policy):
    """-> a list that gains the actor's input at each call."""
    inputs = []
    policy.actor.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    return inputs


def test_the_forecasts_come_closer_to_the_exact_filter_than_any_without_memory():
    task = ("env=surge_hidden", "env.max_steps=30", "env.regime_rates=[3,6]")  # One step says little of the regime.
    only_the_gru = ("env.num_envs=64", "agent.random_share=1", "agent.gru_updates=150", "train.total_steps=9600")
    policy = trained(*task, *only_the_gru).learner.policy
    env, inputs = gpusim.make_env("surge_hidden", 256, "cpu", 1, ["compile=false", *task[1:]]), inputs_of(policy)
    rates, transitions = np.array([3, 6]), np.array([[0.95, 0.05], [0.1, 0.9]])
    obs, belief, exact, arrivals = env.reset(), np.array([[1.0, 0.0]]), [], []
    level, counts = float(obs["expected_jobs"][0]), np.arange(60)
    change = (counts - level) / (0.2 * level + 1)
    by_regime = stats.poisson.pmf(counts, rates[:, None]) @ (np.sign(change) * np.log1p(abs(change)))
    by_lead = np.stack([np.linalg.matrix_power(transitions, lead - 1) @ by_regime for lead in LEADS], 1)
    for _ in range(20):
        obs = env.step(policy(obs))[0]
        arrivals.append(obs["incoming_jobs"].numpy())
        belief = belief * stats.poisson.pmf(arrivals[-1][:, None], rates)
        belief = belief / belief.sum(1, keepdims=True) @ transitions
        exact.append(belief @ by_lead)
    policy(obs)
    exact, arrivals, learned = np.stack(exact), np.stack(arrivals), torch.stack(inputs[1:])[..., -len(LEADS) :].numpy()
    without_memory = sum(exact[arrivals == n].var(0) * (arrivals == n).mean() for n in np.unique(arrivals))
    assert np.square(learned - exact).mean() < 0.5 * without_memory.mean()


@pytest.mark.parametrize(
    "keys", [("env=tide_hidden",), ("env=inference", "agent=dqn", "workload.days=0.3")], ids=" ".join
)
def test_a_policy_sees_what_its_agent_was_trained_on_across_episodes(keys, device):
    training = Training(problem(*SMALL, f"device={device}", "agent.gru_updates=1", *keys))  # The GRU stays as it is.
    learner, inputs = training.learner, inputs_of(training.learner.policy)
    buffer = learner.learner.buffer
    for step in range(12):
        for _ in range(2):  # A step that is shown twice counts once.
            learner.policy(training.env.get_observations())
        shown = inputs[-1]
        learner.advance(0.5)
        torch.testing.assert_close(buffer.observations["policy"][step, :, : shown.shape[1]], shown)
    goes_on = ~buffer.dones[:11, :, 0]
    stored = buffer.next_observations["policy"][:11], buffer.observations["policy"][1:12]
    torch.testing.assert_close(*(each[goes_on] for each in stored))
    assert not goes_on.all()


def test_no_memory_leaks_from_one_episode_or_scoring_into_the_next():
    policy = Training(problem(*SMALL, "env=tide_hidden")).learner.policy
    keys, inputs = ["compile=false", "env.max_steps=5"], inputs_of(policy)
    evaluator = gpusim.make_evaluator("tide_hidden", "cpu", 0, [*keys, "eval.episodes=16"])
    evaluator.returns(policy)
    env = gpusim.make_env("tide_hidden", 16, "cpu", 1, keys)
    obs = env.reset()
    for _ in range(7):  # This stops in the middle of the second episode.
        obs = env.step(policy(obs))[0]
    evaluator.returns(policy)
    torch.testing.assert_close(inputs[10], inputs[5], rtol=0, atol=0)
    torch.testing.assert_close(inputs[12:], inputs[:5], rtol=0, atol=0)


@pytest.mark.parametrize("agent", ["td3", "sac"])
def test_only_the_critics_see_the_hidden_regime(agent):
    training = Training(problem(*SMALL, "env=tide_hidden", f"agent={agent}", "agent.privileged_critic=true"))
    learner = training.learner.learner
    for _ in range(4):
        regime = training.env.get_observations()["critic"][:, -4:]
        training.learner.advance(0.5)
    features, agent = learner.buffer.observations["policy"][3], learner.agent
    assert torch.equal(features[:, -4:], regime)
    other, zeros = torch.cat([features[:, :-4], regime.roll(1, 1)], 1), torch.zeros(16, 1)
    assert torch.equal(agent.act(features, zeros), agent.act(other, zeros))
    assert not torch.equal(agent.critics(features, zeros), agent.critics(other, zeros))


def test_only_the_critic_of_ppo_sees_the_hidden_regime():
    training = Training(problem(*SMALL, "env=tide_hidden", "agent=ppo", "agent.privileged_critic=true"))
    obs, algorithm = training.learner.task.get_observations(), training.learner.learner.runner.alg
    other = obs.clone().set("critic", obs["critic"].roll(1, 1))
    assert torch.equal(algorithm.actor(obs), algorithm.actor(other))
    assert not torch.equal(algorithm.critic(obs), algorithm.critic(other))


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        ("agent.encoder=gru train.demonstrations=file.npz", "set agent.encoder=mlp"),
        ("env=surge_hidden agent.encoder=mlp train.demonstrations=file.npz", "agent.privileged_critic=false"),
        ("env=surge agent.privileged_critic=true", "agent.privileged_critic=false"),
        ("agent=ppo agent.encoder=cnn", "gru"),
        ("agent=pg agent.encoder=gru", "agent.encoder"),
        ("agent.gru_width=4", "with agent.encoder=gru"),
    ],
)
def test_what_cannot_work_is_refused(cli, arguments, fix):
    assert fix in cli.error("train", "device=cpu", "env.max_steps=3", "policies=[]", *arguments.split())
