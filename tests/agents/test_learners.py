import copy

import numpy as np
import pytest
import torch

from gpusim import DQN, GpusimError, ReplayBuffer, load_demonstrations, load_policy, make_env, make_policy
from gpusim.evaluation.optimum.exact import solve
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.rl.agents.demonstrations import Demonstrations
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.networks import Adam, mlp
from gpusim.rl.training import Training
from tests.helpers import IDEAL, problem, queue_rule, trained

# Waiting costs ten times what a GPU does, so the best fleet is well above the codec's anchor.
TRIVIAL = ("env=easy", "env.max_steps=5", "env.wait_step_penalty=10", "env.gpu_step_price=1", "eval.episodes=4096")
SMALL = ("env.num_envs=128", "agent.hidden=[32,32]")


def share_of_optimum(training):
    built = training.problem
    returns = rollout(built.scored, training.learner.policy, RETURNS).totals["return"]
    return returns.mean().item() / solve(built.spec, "cpu").value


@pytest.fixture(scope="module")
def optimal_file(tmp_path_factory):
    built, path = problem(*TRIVIAL, "env.num_envs=50"), tmp_path_factory.mktemp("demonstrations") / "optimal.npz"
    Demonstrations.record(built.make_env(), solve(built.spec, "cpu"), 61).save(path)
    return path


@pytest.mark.parametrize("agent", ["dqn", "td3", "sac", "ppo", "pg", "mbmpo", "bc"])
def test_every_learner_solves_a_trivial_task(agent, device, optimal_file):
    extra = [f"train.demonstrations={optimal_file}"] if agent == "bc" else []
    extra += ["compile=auto"] * (agent in ("td3", "sac"))
    steps = {"mbmpo": 1280, "bc": 150_000, "ppo": 160_000, "td3": 48_000}.get(agent, 32_000)
    overrides = (*TRIVIAL, *SMALL, f"agent={agent}", f"device={device}", f"train.total_steps={steps}", *extra)
    assert share_of_optimum(Training(problem(*overrides))) < 0.9
    assert share_of_optimum(trained(*overrides)) > 0.95


@pytest.mark.parametrize("agent", ["dqn", "td3"])
def test_demonstrations_warm_start_an_agent(agent, optimal_file):
    overrides = (f"agent={agent}", f"train.demonstrations={optimal_file}", "agent.warm_start_updates=200")
    assert share_of_optimum(Training(problem(*TRIVIAL, *SMALL, *overrides))) > 0.85


@pytest.mark.parametrize("agent", ["dqn", "td3"])
def test_an_offline_agent_beats_the_random_policy_that_it_learns_from(agent, tmp_path):
    env = make_env("easy", 64, "cpu", 0, [*TRIVIAL[1:], f"agent={agent}", "compile=false"])
    recorded = Demonstrations.record(env, make_policy("random", env), 100)
    recorded.save(tmp_path / "random.npz")
    keys = (f"agent={agent}", "agent.offline=true", f"train.demonstrations={tmp_path / 'random.npz'}")
    training = trained(*TRIVIAL, *SMALL, *keys, "agent.batch_size=128", "train.total_steps=50_000")
    assert 5 * recorded.outcomes["rewards"].mean() < 0 and share_of_optimum(training) > 0.85
    assert not training.env.episode_length_buf.any() and not training.env.episodes.state.incoming_jobs.any()


def test_an_offline_run_resumes_exactly_and_needs_a_file_with_rewards(cli, optimal_file):
    keys = ("train", *TRIVIAL[:-1], "eval.episodes=64", "policies=[]", "agent.offline=true", "train.log_lines=1")
    run = (*keys, f"train.demonstrations={optimal_file}", "agent.final_learning_rate_share=1", "agent.batch_size=16")
    whole = cli.summary(*run, "train.total_steps=256", out="whole")
    cli.summary(*run, "train.total_steps=128", out="half")
    assert cli.summary("train", "resume=half", "train.total_steps=256", out="half") == whole
    torch.testing.assert_close(*(load_policy(name).state_dict() for name in ("whole", "half")), rtol=0, atol=0)
    assert "add train.demonstrations" in cli.error(*keys)
    np.savez("bare.npz", **{name: each for name, each in np.load(optimal_file).items() if name != "rewards"})
    assert "no rewards" in cli.error(*keys, "train.demonstrations=bare.npz")


def test_recut_demonstrations_never_join_two_clusters(optimal_file):
    built = problem(*TRIVIAL, "env.num_envs=7", "agent.warm_start_updates=0", f"train.demonstrations={optimal_file}")
    buffer = Training(built).learner.buffer
    goes_on = ~buffer.dones[: buffer.size - 1, :, 0]
    after, following = (
        buffer.next_observations["policy"][: buffer.size - 1],
        buffer.observations["policy"][1 : buffer.size],
    )
    assert torch.equal(after[goes_on], following[goes_on])


def test_a_log_of_ones_own_needs_only_measurements(tmp_path):
    built = problem("env=inference", "env.num_envs=1", "env.job_arrival_rate=5", "workload=poisson")
    env = built.make_env()
    recorded = Demonstrations.record(env, queue_rule(2, 16), 40)
    logged = {key: recorded.obs[key][:, 0] for key in ("active_gpus", "ready_gpus", "queue_size", "incoming_jobs")}
    np.savez(tmp_path / "log.npz", actions=recorded.actions[:, 0], **logged)
    loaded = Demonstrations.load(tmp_path / "log.npz", env)
    assert not loaded.has_outcomes
    torch.testing.assert_close(loaded.obs["load_averages"], recorded.obs["load_averages"])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"actions": np.array([{}], dtype=object)}, "plain arrays"),
        ({"actions": np.zeros(3), "version": 3}, "upgrade"),
        ({"actions": np.zeros(3)}, "lacks time_step"),
        ({"actions": np.zeros(3), "queue_size": np.zeros(4)}, "shaped"),
        ({"actions": np.zeros(3), "queue_size": np.full(3, np.nan)}, "NaN"),
        ({"queue_size": np.zeros(3)}, "needs an array 'actions'"),
    ],
)
def test_bad_demonstration_files(tmp_path, arrays, message):
    np.savez(tmp_path / "log.npz", **arrays)
    with pytest.raises(GpusimError, match=message):
        Training(problem("agent=bc", f"train.demonstrations={tmp_path / 'log.npz'}"))


def test_remember_and_replay_learn_a_bandit_from_numpy():
    agent, rng = DQN(2, 3, batch_size=64, epsilon=1.0), np.random.default_rng(0)
    for _ in range(200):
        state = np.eye(2)[side := rng.integers(2)]
        action = agent.act(state)
        agent.remember(state, action, float(action == 2 * side), state, True)
    losses = [agent.replay() for _ in range(150)]
    assert losses[-1] < losses[0] / 100
    assert agent.act(np.eye(2), explore=False).tolist() == [0, 2]


def test_adam_matches_torch():
    torch.manual_seed(0)
    ours, x = mlp(3, 2, [8], copies=2), torch.randn(16, 3)
    theirs = copy.deepcopy(ours)
    our_adam, their_adam = Adam(ours.parameters(), 0.01), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(10):
        our_adam.minimise((ours(x) - 1).square().mean())
        their_adam.zero_grad()
        (theirs(x) - 1).square().mean().backward()
        their_adam.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize("buffer", ["replay", "prioritized"])
@pytest.mark.parametrize("agent", ["dqn", "td3", "sac"])
def test_the_compiled_update_equals_the_eager_one(agent, buffer, device, monkeypatch):
    if device == "cpu":
        monkeypatch.delattr(torch, "compile")  # so that only kernels can pass
    elif buffer == "prioritized":
        pytest.skip("each case takes half a minute to compile")
    overrides = (f"agent={agent}", f"buffer={buffer}", f"device={device}", "env.num_envs=24", "agent.batch_size=37")
    overrides += ("agent.hidden=[8,20]", "train.total_steps=1600")
    eager, compiled = (Training(problem(*overrides, f"compile={mode}")).learner for mode in (False, True))
    for _ in range(4):
        eager.advance(0.0)
    for learner in (eager, compiled):
        learner.buffer.load_state_dict(eager.buffer.state_dict())
    compiled.agent.load_state_dict(eager.agent.state_dict())
    losses = [learner.agent.learn_from(learner.buffer, 0.9, 6, 2) for learner in (eager, compiled)]
    torch.testing.assert_close(*losses, rtol=1e-3, atol=1e-5)
    torch.testing.assert_close(*(list(each.agent.parameters()) for each in (eager, compiled)), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(
        *(each.agent.explore(each.task.measurements["policy"] * 0 + 0.3, 0.5) for each in (eager, compiled))
    )


@pytest.mark.parametrize("change", ["agent.batch_size=64", "agent.encoder=cnn"])
def test_an_update_that_no_kernel_can_hold_goes_to_torch_compile(change, monkeypatch, caplog):
    """With a batch as long as a layer, the two axes cannot be told apart."""
    compiled = []
    monkeypatch.setattr(torch, "compile", lambda function, **_: compiled.append(function) or function)
    learner = Training(problem("env.num_envs=16", "compile=true", change)).learner
    learner.advance(0.5)
    assert compiled and learner.metrics()["loss"].isfinite() and not caplog.records


@pytest.mark.parametrize("env_name", ["hard", "inference"])
def test_an_agent_s_step_is_one_kernel_that_equals_the_eager_step(env_name, monkeypatch):
    monkeypatch.setattr(torch, "compile", None)
    tasks = [AgentEnv(make_env(env_name, 24, "cpu", 0, [f"compile={m}", "env.max_steps=3"])) for m in (False, True)]
    for actions in torch.rand(5, 24, 1, generator=torch.Generator().manual_seed(0)) * 2 - 1:
        steps = (task.step(actions) for task in tasks)
        results = ((dict(obs), *rest, dict(extras["final_obs"]), extras["env_reward"]) for obs, *rest, extras in steps)
        torch.testing.assert_close(*results)


@pytest.mark.parametrize("anchor", [True, False])
@pytest.mark.parametrize("env_name", ["hard", "surge", "inference"])
def test_the_codec_round_trips(env_name, anchor):
    env = make_env(env_name, 64, "cpu", 0, ["compile=false"])
    codec, obs = AgentEnv(env, anchor=anchor).codec, env.reset()
    for actions in torch.rand(6, 64, 1, generator=torch.Generator().manual_seed(0)) * 2 - 1:
        deltas = codec.decode(obs, actions)
        assert torch.equal(codec.decode(obs, codec.encode(obs, deltas)), deltas)
        obs = env.step(deltas)[0]
    sizes = obs["active_gpus"] + codec.decode(obs, torch.zeros(64, 1))
    assert (len(sizes.unique()) > 1) == anchor  # without it, an action is one size whatever the state


@pytest.mark.parametrize("env_name", ["hard", "surge"])
def test_classic_shaping_keeps_the_ranking_of_returns(env_name):
    env = make_env(env_name, 64, "cpu", 0, ["compile=false", "env.max_steps=6"])
    task, obs, shaped = AgentEnv(env), env.reset(), 0
    for actions in torch.rand(6, 64, 1, generator=torch.Generator().manual_seed(0)) * 2 - 1:
        next_obs, reward, _, extras = env.step(task.codec.decode(obs, actions), arrivals=torch.full((64,), 12))
        shaped, obs = shaped + task.shape_reward(obs, reward, extras["final_obs"]), next_obs
    assert np.corrcoef(shaped, extras["total_reward"])[0, 1] > 1 - 1e-6


@pytest.mark.parametrize("load", [10, 1000])
def test_fleet_shaping_charges_for_waste_alone_at_any_size(load):
    """The load is in GPUs. Each cluster holds a fixed fleet, from short of it to twice as large."""
    sizes = (load * torch.tensor([0.5, 0.8, 1.1, 1.3, 2.0])).round()
    keys = ["workload=poisson", "workload.duration_s=2", f"env.job_arrival_rate={8 * load}", "env.max_gpus=2000"]
    env = make_env("inference", 5, "cpu", 0, ["compile=false", f"env.initial_gpus={2 * load}", *keys, *IDEAL])
    shape, obs = AgentEnv(env).shape_reward, env.reset()
    for _ in range(8):
        before = obs
        obs, reward, *_ = env.step(sizes - obs["active_gpus"], arrivals=torch.full((5,), 120 * load))
    shaped = shape(before, reward, obs)
    assert shaped.argsort().tolist() == reward.argsort().tolist() and shaped.argmax() == 2
    wasted = (sizes[2:] - load) / (0.2 * load + 1)  # in units of headroom
    torch.testing.assert_close(shaped[2:], -wasted.log1p() / 10, atol=0.005, rtol=0)


def test_without_shaping_an_agent_gets_the_envs_reward():
    tasks = [AgentEnv(make_env("surge", 8, "cpu", 0), shaping=shaping) for shaping in (False, True)]
    steps = [task.step(torch.linspace(-1, 1, 8)) for task in tasks]
    assert [torch.equal(reward, extras["env_reward"]) for _, reward, _, extras in steps] == [True, False]


def test_demonstrations_load_into_a_buffer_of_any_number_of_envs(optimal_file):
    env = problem(*TRIVIAL, "env.num_envs=10").make_env()
    buffer = ReplayBuffer(10, 400, env.get_observations(), (1,))
    buffer.add_bulk(**load_demonstrations(optimal_file, env))
    obs, actions, rewards, next_obs, _ = buffer.sample(500)
    served = obs["queue_size"] + next_obs["incoming_jobs"] - next_obs["queue_size"]
    assert buffer.size == 305 and torch.equal(obs["active_gpus"] + actions[:, 0], next_obs["active_gpus"].float())
    assert torch.equal(rewards[:, 0], 5.0 * served - next_obs["active_gpus"] - 10 * next_obs["queue_size"])
