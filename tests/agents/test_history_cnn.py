import math

import numpy as np
import pytest
import torch

from gpusim.rl.agents.forecasting import HORIZON, hindsight
from gpusim.rl.history import STEPS, History, view
from gpusim.rl.training import Training
from gpusim.sim.services.classic.view import QueueAnchor
from tests.helpers import problem, trained

CNN = ("env=inference", "agent.encoder=cnn", "env.num_envs=32", "agent.batch_size=32", "agent.updates_per_step=1")


def test_the_view_matches_a_scalar_reference_across_a_reset():
    loads, history = np.random.default_rng(0).integers(50, size=500).tolist(), History()
    for index, load in enumerate(loads):
        time_step = index if index < 400 else index - 400
        obs = {name: torch.tensor([value]) for name, value in (("time_step", time_step), ("incoming_jobs", load))}
        for _ in range(2):  # a step shown twice counts once
            seen = view(history.follow(obs | {"queue_size": torch.zeros(1)}, QueueAnchor(slots=1)))
    past = [loads[400]] * (STEPS - 100) + loads[400:]
    level = np.mean(past[-4:])
    for frame, stride in enumerate((1, 4, 16)):
        for point in range(20):
            end = STEPS - (19 - point) * stride
            change = (np.mean(past[end - stride : end]) - level) / (0.2 * level + 1)
            assert seen[0, frame, point, 0] == pytest.approx(math.copysign(math.log1p(abs(change)), change), abs=1e-5)


def test_hindsight_tells_peaks_from_troughs_and_ramps():
    bump = torch.linspace(0, math.pi, HORIZON).sin().square() * 5
    history = torch.full((3, STEPS + HORIZON, 2), 20.0)
    history[:, -HORIZON:, 0] += torch.stack([bump, -bump, torch.linspace(0, 5, HORIZON)])
    load, turns = hindsight(history)
    assert turns.tolist() == [[1, 0], [0, 1], [0, 0]]
    assert (load[2].diff() > 0).all()


def test_the_auxiliary_heads_learn_to_forecast_a_square_wave():
    wave = (
        "workload=steps",
        "workload.every_s=480",
        "workload.days=0.5",
        "agent.learning_rate=0.02",
        "train.total_steps=8000",
    )
    learner = trained(*CNN, "agent=dqn", *wave).learner
    history = learner.agent.forecaster.get_extra_state()["values"]
    forecast = learner.agent.actor.network.read(view(history[:, :-HORIZON]), torch.zeros(32, 9)).load
    actual = hindsight(history)[0]
    assert (forecast - actual).square().mean() < 0.2 * actual.var()


@pytest.mark.parametrize("agent", ["dqn", "td3", "sac"])
def test_a_policy_sees_what_its_agent_was_trained_on(agent, device):
    training = Training(problem(*CNN, f"agent={agent}", f"device={device}", "workload.days=0.3", "env.max_steps=5"))
    learner, inputs = training.learner, []
    learner.policy.actor.register_forward_pre_hook(lambda _, given: inputs.append(given[0]))
    for step in range(12):
        learner.policy(training.env.get_observations())
        shown = inputs[-1]
        learner.advance(0.5)
        torch.testing.assert_close(learner.buffer.observations["policy"][step], shown)
    goes_on = ~learner.buffer.dones[:11, :, 0]
    stored = learner.buffer.next_observations["policy"][:11], learner.buffer.observations["policy"][1:12]
    torch.testing.assert_close(*(each[goes_on] for each in stored))
