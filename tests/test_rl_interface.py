"""The buffer, the adapters and a user's own actor behave as someone who brings their own loop expects."""

import copy
import pickle

import numpy as np
import pytest
import torch
from rsl_rl.storage import RolloutStorage
from tensordict.nn import TensorDictModule
from torch import nn

import gpusim
from gpusim import GpusimError, PrioritizedReplayBuffer, ReplayBuffer
from gpusim.adapters.gymnasium import GymVectorEnv
from gpusim.adapters.torchrl import TorchRLEnv
from gpusim.rl.own_agent import OwnLearner


def new_buffer(kind=ReplayBuffer, capacity=8, device="cpu"):
    return kind(2, capacity, {"x": torch.zeros(2, 1)}, (1,), device)


def write(buffer, first, steps=1, **keywords):
    """Write steps with a reward of 1, in which the observation counts up from `first`."""
    x = (first + torch.arange(float(steps)))[:, None, None].expand(steps, 2, 1)
    buffer.add_bulk({"x": x}, x, {"x": x + 1}, torch.ones(steps, 2), **keywords)


def write_transition(buffer, first):
    step, x = RolloutStorage.Transition(), torch.full((2, 1), float(first))
    step.observations, step.actions, step.next_observations, step.rewards = {"x": x}, x, {"x": x + 1}, torch.ones(2)
    buffer.add_transition(step)


def returns_by_start(buffer):
    batch = buffer.sample_td(500, discount=1.0, n_steps=3)
    assert torch.equal(batch.next_obs["x"] - batch.obs["x"], batch.returns)
    return dict(zip(batch.obs["x"].flatten().tolist(), batch.returns.flatten().tolist(), strict=True))


@pytest.mark.parametrize("writers", [(write, write), (write, write_transition), (write_transition, write)])
def test_a_return_runs_across_writes_that_continue_each_other_and_no_others(writers):
    buffer = new_buffer(capacity=6)
    for turn, first in enumerate([0, 1, 2, 3, 4, 5, 20, 21]):  # The ring wraps, and the last two are another episode.
        writers[turn % 2](buffer, first)
    assert returns_by_start(buffer) == {2: 3, 3: 3, 4: 2, 5: 1, 20: 2, 21: 1}


def test_an_env_that_was_reset_between_writes_does_not_cut_the_returns_of_the_others():
    buffer, x = new_buffer(), torch.tensor([[[50.0], [1.0]]])
    write(buffer, 0, dones=torch.tensor([[True, False]]))
    buffer.add_bulk({"x": x}, x, {"x": x + 1}, torch.ones(1, 2))
    batch = buffer.sample_td(200, discount=1.0, n_steps=3)
    from_first = batch.obs["x"] == 0
    assert set(zip(batch.returns[from_first].tolist(), batch.discounts[from_first].tolist(), strict=True)) == {
        (1, 0),
        (2, 1),
    }


@pytest.mark.parametrize("kind", [ReplayBuffer, PrioritizedReplayBuffer])
def test_a_sample_can_tell_a_time_out_from_a_terminal_step(kind):
    buffer = new_buffer(kind)
    write(buffer, 0, 3, dones=torch.tensor([[0, 0], [1, 1], [1, 1]]), time_outs=torch.tensor([[0, 0], [0, 0], [1, 1]]))
    obs, _, _, _, dones, time_outs = buffer.sample(100, with_time_outs=True)
    assert torch.equal(dones, obs["x"] > 0) and torch.equal(time_outs, obs["x"] == 2)
    assert len(buffer.sample(1)) == 5


@pytest.mark.parametrize(("clears", "steps", "kept"), [(False, 0, 0), (False, 1, 1), (False, 4, 4), (True, 2, 2)])
def test_a_new_row_never_takes_the_error_of_the_row_that_it_replaced(clears, steps, kept):
    buffer = new_buffer(PrioritizedReplayBuffer, 4)
    write(buffer, 0, 4)
    buffer.sample(500)
    if clears:
        buffer.clear()
    write(buffer, 10, steps)
    buffer.update_priorities(torch.zeros(500))
    assert (buffer.priorities[:kept] == 1).all() and (buffer.priorities[kept:] < 1e-3).all()
    buffer.sample(500)
    buffer.update_priorities(torch.full((500,), 32.0))
    assert buffer.priorities[:kept].flatten().tolist() == pytest.approx([32**0.6] * 2 * kept)


def test_joining_writes_and_skipping_stale_errors_never_read_the_device():
    buffer = new_buffer(PrioritizedReplayBuffer, device="meta")  # Reading a meta tensor raises.
    write(buffer, 0)
    buffer.sample(4, with_time_outs=True)
    write(buffer, 1)
    buffer.update_priorities(torch.zeros(4, device="meta"))


@pytest.mark.parametrize(
    ("name", "keys", "keywords"),
    [
        ("easy", [], {"shaping": False}),  # The preset's own agent has another reach, and a shaped reward.
        ("surge", ["agent.anchor=false"], {"shaping": False, "anchor": False}),
        ("surge", ["agent.reach=3", "agent.shaping=true"], {"reach": 3}),
    ],
)
def test_the_adapters_follow_the_agent_keys_as_agent_env_does(name, keys, keywords):
    overrides, actions = ["compile=false", "env.max_steps=5", *keys], torch.full((2, 1), 0.7)
    in_gymnasium = pickle.loads(pickle.dumps(GymVectorEnv(2, name, overrides=overrides)))
    task, in_torchrl = (
        gpusim.AgentEnv(copy.deepcopy(in_gymnasium._env), **keywords),
        TorchRLEnv(copy.deepcopy(in_gymnasium._env)),
    )

    def reference(seed):
        task.reset(seed)
        return torch.stack([task.step(actions)[1] for _ in range(5)])

    in_gymnasium.reset(seed=0)
    rewards = np.stack([in_gymnasium.step(actions.numpy())[1] for _ in range(5)])
    np.testing.assert_allclose(rewards, reference(int(np.random.default_rng(0).integers(2**62))), atol=1e-6)

    in_torchrl.set_seed(3)
    first = in_torchrl._packed(in_torchrl._obs).update(in_torchrl.full_done_spec.zero())
    steps = in_torchrl.rollout(5, TensorDictModule(actions.clone, [], ["action"]), auto_reset=False, tensordict=first)
    torch.testing.assert_close(steps["next", "reward"][..., 0].T, reference(3))


class Counter(nn.Module):
    """Its actions show its memory only after 50 steps."""

    steps = 0

    def forward(self, features):
        self.steps += 1
        return torch.full((len(features), 1), float(self.steps > 50))


class Recurrent(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.cell, self.hidden = nn.GRUCell(width, 4), torch.zeros(3, 4)

    def forward(self, features):
        self.hidden = self.cell(features, self.hidden)
        return self.hidden[:, :1]


class Change(nn.Module):
    last = 0.0

    def forward(self, features):
        change, self.last = features - self.last, features
        return change[:, :1].tanh()


class Resetting(nn.Module):
    steps = torch.zeros(0)

    def reset(self, starts):
        self.steps = torch.where(starts, 0, self.steps if self.steps.shape == starts.shape else 0.0)

    def forward(self, features):
        self.steps = (self.steps if len(self.steps) == len(features) else torch.zeros(len(features))) + 1
        return self.steps / 10 - 1


class Memoryless(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, 1), nn.Tanh())

    def reset(self):
        raise AssertionError("this method is not for episodes")

    def forward(self, features):
        self.last_actions = self.layers(features)
        return self.last_actions + 0 * torch.randn(len(features), 1)


@pytest.fixture(scope="module")
def task():
    return gpusim.AgentEnv(gpusim.make_env("surge", 3, "cpu", 0, ["compile=false", "env.max_steps=8"]))


@pytest.fixture(scope="module")
def evaluator():
    return gpusim.make_evaluator("surge", "cpu", overrides=["compile=false", "env.max_steps=8", "eval.episodes=64"])


def test_an_actor_with_a_memory_and_no_reset_is_refused(task):
    torch.manual_seed(0)
    for actor in (Counter(), Recurrent(task.num_features), nn.Sequential(Change())):
        with pytest.raises(GpusimError, match=r"reset\(starts\)"):
            task.policy(actor)


def test_an_actor_is_told_which_clusters_start_an_episode(task, evaluator):
    policy, env = task.policy(Resetting()), task.env
    assert torch.equal(evaluator.returns(policy), evaluator.returns(policy))
    obs = env.reset()
    for step in range(20):
        deltas = policy(obs)
        assert policy.actor.steps.tolist() == (obs["time_step"] + 1).tolist()
        env.step(deltas)
        obs = env.reset(where=torch.tensor([False, step == 2, False]))


def test_training_refuses_an_actor_with_a_memory(task):
    class Learner:
        policy = task.policy(Resetting())
        advance = metrics = state_dict = load_state_dict = print

    with pytest.raises(GpusimError, match="training does not support"):
        OwnLearner(task, "lab.Learner", Learner)


def test_scoring_leaves_an_actor_in_training_as_it_was(task, evaluator):
    torch.manual_seed(0)
    actor = Memoryless(task.num_features)
    actor(torch.ones(2, task.num_features))  # It now holds a tensor with a gradient, which a plain copy refuses.
    before, stream = pickle.dumps([each.tolist() for each in actor.buffers()]), torch.get_rng_state()
    policy = task.policy(actor)
    assert torch.equal(stream, torch.get_rng_state())
    assert torch.equal(evaluator.returns(policy), evaluator.returns(policy))
    assert pickle.dumps([each.tolist() for each in actor.buffers()]) == before
    assert all(module.training for module in actor.modules())
