import pytest
import torch

from gpusim import AgentEnv, GpusimError, make_env
from gpusim.rl.agents.gaussian import collect_episodes
from gpusim.rl.agents.mbmpo.meta import Samples, outer_loss
from gpusim.rl.agents.mbmpo.world import World
from gpusim.rl.exploration import WarmUpSampling
from gpusim.rl.training import Training
from gpusim.settings.agent import MBMPOSettings
from tests.helpers import IDEAL, problem

INNER_RATE = 0.3  # large, so that the second-order term is far above the tolerance


@pytest.fixture(scope="module")
def learner():
    small = ("env.num_envs=64", "env.max_steps=12", "env.initial_budget=60", "agent.hidden=[4]", "agent.tasks=5")
    learner = Training(problem("env=easy", "agent=mbmpo", *small)).learner
    generator = torch.Generator().manual_seed(0)
    learner.world.learn(
        collect_episodes(learner.task, lambda rows: torch.rand(len(rows), 1, generator=generator) * 2 - 1)
    )
    return learner


def test_the_outer_gradient_matches_finite_differences_and_follows_the_second_batch(learner):
    (first, second), (_, other) = (
        [Samples(*(field.double() for field in batch)) for batch in learner.imagine_both()] for _ in range(2)
    )
    policy = learner.gaussian.double()
    weights = list(policy.parameters())

    def gradient(batch):
        loss = outer_loss(policy, first, batch, INNER_RATE, 0.5)
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, weights)])

    start, differences = torch.nn.utils.parameters_to_vector(weights).detach(), []
    exact, on_other = gradient(second), gradient(other)
    for nudge in torch.eye(len(start), dtype=torch.float64) * 1e-7:
        losses = []
        for sign in (1, -1):
            torch.nn.utils.vector_to_parameters(start + sign * nudge, weights)
            losses.append(outer_loss(policy, first, second, INNER_RATE, 0.5).detach())
        differences.append((losses[0] - losses[1]) / 2e-7)
    policy.float()
    torch.testing.assert_close(exact, torch.stack(differences), rtol=1e-4, atol=1e-7)
    assert (exact - on_other).norm() > 0.1 * exact.norm()


def test_imagined_episodes_earn_what_real_ones_do(learner):
    def act(features):
        return torch.full_like(features[..., :1], -0.2)

    _, _, rewards, dones = learner.world.imagine(act, tasks=5, episodes=400)
    imagined = (rewards * (dones.cumsum(1) - dones.int() == 0)).sum(1).mean(1)
    real = [collect_episodes(learner.task, act) for _ in range(16)]
    earned = torch.cat([(each.rewards * (each.dones.cumsum(0) - each.dones.int() == 0)).sum(0) for each in real])
    assert (imagined - earned.mean()).abs().max() < 0.3 * earned.std()  # 64 recorded episodes: 0.125 is one error


def test_only_rank_0_acts_uniformly_and_only_for_8000_transitions():
    mean, stddev = torch.full((4000, 1), 0.5), torch.tensor(0.01)
    for rank, spreads in ((0, [3**-0.5, 3**-0.5, 0.01]), (1, [0.01] * 3)):
        sample = WarmUpSampling(rank=rank, generator=torch.Generator().manual_seed(0))
        assert sample(mean, stddev, explore=False) is mean
        assert [sample(mean, stddev).std().item() for _ in spreads] == pytest.approx(spreads, rel=0.05)


def test_a_reward_that_differs_by_cluster_is_refused():
    with pytest.raises(GpusimError, match="job_revenue differs"):
        Training(problem("agent=mbmpo", "env.job_revenue={low:1,high:5}"))


@pytest.mark.parametrize(
    ("name", "overrides", "error"),
    [
        ("hard", [], 0),
        ("batch", [], 1e-6),
        ("inference", [*IDEAL, "env.reserved_gpus=20", "env.reserved_hour_price=1.5"], 1e-3),
        ("inference", [*IDEAL, "env.spot_share=0.5", "env.spot_hour_price=1"], 1e-3),
        ("llm", IDEAL, 5e-3),
    ],
)
def test_the_models_reward_is_the_envs_under_random_actions(name, overrides, error):
    env, generator = make_env(name, 16, "cpu", 0, overrides), torch.Generator().manual_seed(0)
    task, obs, real, modelled = AgentEnv(env), env.reset(), 0, 0
    world = World(task, MBMPOSettings(), generator)
    for _ in range(40):
        after, reward, _, extras = env.step(task.codec.decode(obs, torch.rand(16, 1, generator=generator) * 2 - 1))
        real, modelled, obs = (
            real + reward.sum(),
            modelled + world.observed_reward(obs, extras["final_obs"]).sum(),
            after,
        )
    assert float(modelled) == pytest.approx(float(real), rel=error)


def test_the_models_learn_the_price_of_drops():
    """Random actions release busy replicas, which are killed at once."""
    keys = ["workload=poisson", "env.grace_s=0", "env.cold_start_s=0", "env.metric_delay_s=0", "env.max_steps=40"]
    task, generator = AgentEnv(make_env("inference", 32, "cpu", 0, keys)), torch.Generator().manual_seed(0)
    world = World(task, MBMPOSettings(models=1, tasks=1, model_hidden=(16,)), generator)

    def act(features):
        return torch.rand(*features.shape[:-1], 1, generator=generator) * 2 - 1

    world.learn(real := collect_episodes(task, act))
    seen = task.shape_reward(real.obs, world.observed_reward(real.obs, real.next_obs), real.next_obs).mean()
    assert abs(world.imagine(act, 1, 64)[2].mean() - real.rewards.mean()) < 0.3 * (seen - real.rewards.mean())
