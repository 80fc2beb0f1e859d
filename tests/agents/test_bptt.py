import pytest
import torch

from gpusim import GpusimError
from gpusim.commands.config import compose
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.rl.agents import bptt
from gpusim.rl.training import Training
from gpusim.sim.step import step
from gpusim.workloads.demand import Arrivals
from tests.helpers import problem, trained

STEADY = ("env=inference", "workload=poisson", "workload.days=0.1", "env.cold_start_s=30", "env.max_steps=100")


def test_it_is_the_default_for_inference_and_refuses_other_envs():
    assert [compose([f"env={env}"]).agent.name for env in ("inference", "batch")] == ["bptt", "dqn"]
    with pytest.raises(GpusimError, match="choose agent=dqn"):
        Training(problem("env=batch", "agent=bptt"))


def test_it_differentiates_the_cost_that_the_env_charges():
    no_luck = ("env.cold_start_sigma=0", "env.gauges=mean")  # The learner's fleets and the env's draw their own.
    training = Training(problem(*STEADY, *no_luck, "env.num_envs=8", "agent.load_spread=1"))
    learner, env = training.learner, training.env
    arrivals = torch.randint(3000, (30, 8), generator=torch.Generator().manual_seed(0), dtype=torch.int32)
    obs = env.reset()
    for counts in arrivals:
        obs, _, _, extras = env.step(learner.policy(obs), arrivals=counts)
    state = learner.differentiate(Arrivals(arrivals), torch.zeros(30, 8)).carry
    assert state.service.backlog.any()
    torch.testing.assert_close(state.total_reward, extras["total_reward"], rtol=1e-6, atol=0)


@pytest.mark.parametrize(("load", "needed"), [(500, 62.5)])
def test_under_a_steady_load_it_learns_to_drop_its_headroom(device, load, needed):
    overrides = (*STEADY, f"env.job_arrival_rate={load}", "workload.duration_s=2", "env.max_gpus=2000")
    overrides += (f"device={device}", "env.num_envs=32", "train.total_steps=45_000", "compile=auto")

    def cost_over_need(training):
        returns = rollout(training.problem.validation, training.learner.policy, RETURNS).totals["return"]
        return -returns.mean().item() / (needed * 2.5 * 100 * 15 / 3600)

    assert cost_over_need(trained(*overrides)) - 1 < 0.7 * (cost_over_need(Training(problem(*overrides))) - 1)


def test_its_gradient_matches_finite_differences(monkeypatch):
    """Rounding has no slope to compare with, so sizes are fractions here, and starts do not vary."""
    monkeypatch.setattr(bptt, "straight_through_round", lambda gpus: gpus)
    learner = Training(problem(*STEADY, "env.num_envs=32", "agent.load_spread=1", "env.cold_start_sigma=0")).learner
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():  # so that the policy reacts, and the gradient also runs through its later decisions
        for weight in learner.actor.parameters():
            weight.normal_(0, 0.15, generator=generator)
    arrivals = Arrivals(torch.randint(1000, 2600, (12, 32), generator=generator, dtype=torch.int32))
    offsets = 0.1 * torch.randn(12, 32, generator=generator)
    _, costs, _, gradient = learner.differentiate(arrivals, offsets)

    def slopes(nudge):  # much smaller ones drown in the rounding of float32
        nudged = [learner.differentiate(arrivals, offsets + nudge * row[:, None]).costs for row in torch.eye(12)]
        return (torch.stack(nudged) - costs).sum(1) / nudge

    # The cost has kinks, such as a queue that just empties. Beside one, only the slope on the other side holds.
    agrees = [torch.isclose(gradient.double(), slopes(nudge), rtol=0.01, atol=0.03) for nudge in (5e-3, -5e-3)]
    assert (agrees[0] | agrees[1]).float().mean() > 0.96
    assert (gradient > 1).sum() > 20 and (gradient < -1).sum() > 20


@pytest.mark.parametrize(("size", "slope"), [(1, 0.0), (2, 1.0), (8, 1.0), (9, 0.0)])
def test_a_fleet_on_a_limit_of_its_size_still_has_a_gradient(size, slope):
    learner = Training(problem(*STEADY, "env.num_envs=1", "env.min_gpus=2", "env.max_gpus=8")).learner
    asked = torch.tensor([float(size)], requires_grad=True)
    delta = asked - learner.state.supply.active_gpus
    state, _ = step(learner.model, learner.params, learner.state, delta, Arrivals(torch.zeros(1, dtype=torch.int32)))
    assert torch.autograd.grad(state.supply.active_gpus, asked)[0].item() == slope
