import pytest
import torch
from scipy import stats

from gpusim import GaussianNoise


def new_noise(**keywords):
    return GaussianNoise(generator=torch.Generator().manual_seed(0), **keywords)


@pytest.mark.parametrize(("timestep", "scale"), [(1000, 1.0), (6000, 0.51), (11_000, 0.02), (50_000, 0.02)])
def test_noise_anneals(timestep, scale):
    noise = new_noise()
    actions, log_probs = noise(torch.full((20_000, 1), 0.25), timestep=timestep)
    assert stats.kstest(actions[:, 0], stats.norm(0.25, 0.1 * scale).cdf).pvalue > 1e-3
    assert torch.equal(log_probs, torch.zeros(20_000))
    assert noise.get_state() == {"cur_scale": pytest.approx(scale), "last_timestep": timestep}


def test_warm_up_is_uniform_and_noise_is_clipped():
    noise = new_noise(low=torch.tensor([0.0, -3.0]), high=torch.tensor([1.0, 5.0]), stddev=50.0)
    assert stats.kstest(noise(torch.zeros(5000, 2))[0][:, 1], stats.uniform(-3, 8).cdf).pvalue > 1e-3
    actions = noise(torch.zeros(5000, 2))[0]
    assert (actions.amin(0).tolist(), actions.amax(0).tolist()) == ([0, -3], [1, 5])


def test_the_counter_counts_explored_transitions_and_is_restored():
    noise, actions = new_noise(), torch.rand(3000, 1)
    noise(actions)
    assert noise(actions, explore=False)[0] is actions
    noise(actions)
    fresh = new_noise()
    fresh.set_state(noise.get_state())
    assert fresh.get_state() == {"cur_scale": pytest.approx(0.51), "last_timestep": 6000}


def test_a_custom_schedule_replaces_the_default():
    noise = new_noise(scale_schedule=[(0, 2.0), (100, 1.0), (300, 0.0)])
    assert [noise.scale(time) for time in (50, 200, 999)] == [1.5, 0.5, 0.0]
