import pytest
import torch

from gpusim import GpusimError
from gpusim.config import compose
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.training.loop import Training
from gpusim.workloads.demand import Arrivals
from tests.helpers import problem, trained

STEADY = ("env=inference", "workload=poisson", "workload.days=0.1", "env.cold_start_s=30", "env.max_steps=100")


def test_it_is_the_default_for_inference_and_refuses_other_envs():
    assert [compose([f"env={env}"]).agent.name for env in ("inference", "batch")] == ["bptt", "dqn"]
    with pytest.raises(GpusimError, match="choose agent=dqn"):
        Training(problem("env=batch", "agent=bptt"))


def test_it_differentiates_the_cost_that_the_env_charges():
    training = Training(problem(*STEADY, "env.num_envs=8", "agent.load_spread=1"))
    learner, env = training.learner, training.env
    arrivals = torch.randint(3000, (30, 8), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    obs = env.reset()
    for counts in arrivals:
        obs, _, _, extras = env.step(learner.policy(obs), arrivals=counts)
    _, _, state = learner.window_cost(Arrivals(arrivals), torch.zeros(30, 8, 1))
    assert state.service.backlog.any()
    torch.testing.assert_close(state.total_reward, extras["total_reward"], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("load", "needed"), [(100, 12.5), (2000, 250)])
def test_under_a_steady_load_it_learns_to_drop_its_headroom(device, load, needed):
    overrides = (*STEADY, f"env.job_arrival_rate={load}", "workload.duration_s=2", "env.max_gpus=2000")
    overrides += (f"device={device}", "env.num_envs=32", "train.total_steps=45_000")

    def cost_over_need(training):
        returns = rollout(training.problem.validation, training.learner.policy, RETURNS).totals["return"]
        return -returns.mean().item() / (needed * 2.5 * 100 * 15 / 3600)

    assert cost_over_need(trained(*overrides)) - 1 < 0.7 * (cost_over_need(Training(problem(*overrides))) - 1)
