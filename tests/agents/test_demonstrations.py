"""A recording holds what the env showed, in every preset and from every release."""

from pathlib import Path

import numpy as np
import pytest
import torch

import gpusim
from gpusim.rl.agents.demonstrations import Demonstrations
from tests.helpers import PRESETS


def make_env(name):
    return gpusim.make_env(name, 2, "cpu", overrides=["compile=false"])


@pytest.mark.parametrize("name", PRESETS)
def test_a_recording_reads_back_as_it_was_made(tmp_path, name):
    env = make_env(name)
    recorded = Demonstrations.record(env, gpusim.make_policy("random", env), 20)
    recorded.save(tmp_path / "file.npz")
    loaded = Demonstrations.load(tmp_path / "file.npz", env)
    torch.testing.assert_close(vars(loaded), vars(recorded), check_dtype=False)


def test_the_measurement_that_version_1_lost_is_recovered():
    path, env = Path(__file__).parents[1] / "data" / "release-007ae58" / "surge.npz", make_env("surge")
    loaded, shown, obs = Demonstrations.load(path, env), [], env.reset()
    for actions in loaded.actions:  # The fleet follows from the actions alone.
        shown.append(obs["next_ready_gpus"])
        obs = env.step(actions)[0]
    with np.load(path) as stored:
        assert np.array_equal(loaded.next_obs["ready_gpus"], stored["next_ready_gpus"])
        assert not np.array_equal(torch.stack(shown), stored["next_ready_gpus"])
    assert torch.equal(loaded.obs["next_ready_gpus"], torch.stack(shown))
