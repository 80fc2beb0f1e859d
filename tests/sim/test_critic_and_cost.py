"""`obs["critic"]` and `extras["cost"]`."""

import pickle
from collections import deque

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import check_env_specs

import gpusim
from gpusim.adapters.gymnasium import GymEnv, GymVectorEnv
from gpusim.adapters.sb3 import SB3VecEnv
from gpusim.adapters.torchrl import TorchRLEnv
from gpusim.evaluation.slo import LateCounter, slo_of
from gpusim.rl.agents.demonstrations import Demonstrations
from gpusim.runtime.trees import map_tensors
from gpusim.sim import env as env_module
from gpusim.sim.waits import QueueHistory

EAGER = "compile=false"


@pytest.mark.parametrize("keys", [[EAGER], ["compile=true", "env.sampler=table"]], ids=["eager", "compiled"])
def test_the_critic_sees_the_features_and_the_regime_that_the_visible_task_shows(keys, device):
    hidden, visible = (
        gpusim.make_env(name, 16, device, 0, [*keys, "env.max_steps=9"]) for name in ("tide_hidden", "tide")
    )
    hidden, seen = gpusim.AgentEnv(hidden), set()
    for _ in range(12):
        (obs, *_, extras), (shown, *_, shown_extras) = hidden.step(torch.zeros(16)), visible.step(torch.zeros(16))
        for ours, theirs in ((obs, shown), (extras["final_obs"], shown_extras["final_obs"])):
            one_hot = torch.nn.functional.one_hot(theirs["regime"].long(), 4)
            assert torch.equal(ours["critic"], torch.cat([ours["policy"], one_hot], 1))
        seen |= set(shown["regime"].tolist())
    assert len(seen) > 2 and "critic" not in shown


def test_the_critic_sees_a_fleets_own_numbers_and_its_measurements_without_delay():
    keys = [EAGER, "workload.days=0.1", "env.cold_start_s=[60,90,180]", "env.gauges=mean"]
    late, prompt = (gpusim.make_env("inference", 3, "cpu", 0, [*keys, f"env.metric_delay_s={s}"]) for s in (30, 0))
    for jobs in (100, 5000, 900):
        obs, now = (env.step(torch.zeros(3), torch.full((3,), jobs))[0] for env in (late, prompt))
    true = torch.stack([now[name].float() for name in ("incoming_jobs", "busy_slots", "queue_size")], 1)
    expected = torch.cat([obs["policy"], torch.tensor([[-1], [-0.5], [1]]), (true / 16).log1p()], 1)
    torch.testing.assert_close(obs["critic"], expected)
    assert (obs["incoming_jobs"] != now["incoming_jobs"]).all()


def test_scoring_shows_no_policy_the_critics_features():
    with pytest.raises(KeyError, match="critic"):
        gpusim.make_evaluator("surge_hidden", "cpu", 0, ["eval.episodes=2"]).returns(lambda obs: obs["critic"][:, -1])


@pytest.mark.parametrize("was_recorded", [True, False])
def test_demonstrations_fill_a_buffer_that_holds_the_critics_features(was_recorded, tmp_path):
    source = gpusim.make_env("surge_hidden", 2, "cpu", 0, [EAGER, f"env.critic={was_recorded}"])
    Demonstrations.record(source, lambda obs: 5 - obs["active_gpus"], 3).save(tmp_path / "a.npz")
    env = gpusim.make_env("surge_hidden", 2, "cpu", 0, [EAGER])
    for each in (env, gpusim.AgentEnv(env)):
        buffer = gpusim.ReplayBuffer(2, 3, each.get_observations(), (1,))
        buffer.add_bulk(**gpusim.load_demonstrations(tmp_path / "a.npz", each))
        assert torch.equal(buffer.observations["critic"][..., :-2], buffer.observations["policy"])
        assert (buffer.next_observations["critic"][..., -2:].sum(-1) == was_recorded).all()


@pytest.mark.parametrize(("limit", "compiles"), [(0, False), (2, False), (2, True), (50, False)])
def test_the_cost_counts_each_job_as_it_passes_the_limit(limit, compiles, device):
    keys = [f"compile={compiles}", f"slo.p95_wait_s={limit or 0.5}", "env.max_steps=[7,12]", "env.initial_budget=1e6"]
    env, rng = gpusim.make_env("medium", 2, device, 0, keys), np.random.default_rng(0)
    queues, total = [deque(), deque()], 0
    for step in range(40):
        if step == 17:
            env = pickle.loads(pickle.dumps(env)) if not compiles else env
        if step == 22:
            env.reset(where=torch.tensor([False, True]))
            queues[1].clear()
        sizes = torch.as_tensor(rng.integers(0, 6, 2), device=device)
        _, _, done, extras = env.step(sizes - env.get_observations()["active_gpus"])
        for cluster, queue in enumerate(queues):
            queue.extend([step] * int(extras["final_obs"]["incoming_jobs"][cluster]))
            for _ in range(min(len(queue), int(sizes[cluster]))):
                queue.popleft()
            assert extras["cost"][cluster] == queue.count(step - limit)
            total += queue.count(step - limit)
            if done[cluster]:
                queue.clear()
    assert (total > 0) == (limit < 50)


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("inference", ["slo.p95_wait_s=20", "env.queue_limit=3000"]),
        ("llm", ["slo.p95_ttft_s=1"]),
        ("llm", ["slo.p95_tpot_s=0.02"]),
        ("batch", ["slo.p95_wait_s=300"]),
    ],
)
def test_a_fleets_costs_add_up_to_the_late_requests_of_scoring(name, keys, monkeypatch):
    env = gpusim.make_env(name, 2, "cpu", 0, [EAGER, "workload.days=0.5", *keys])
    steps, step = [], env_module.step

    def watched(model, params, state, delta, arrivals):
        state, outcome = step(model, params, state, delta, arrivals)
        steps.append((outcome.served, arrivals, state.incoming_jobs))
        return state, outcome

    monkeypatch.setattr(env_module, "step", watched)
    costs = sum(env.step(-env.get_observations()["active_gpus"] * 0.3)[3]["cost"] for _ in range(16))
    served, arrivals, jobs = map_tensors(lambda *each: torch.stack(each), *steps)
    dropped = None if served.dropped is None else served.dropped.double()
    admitted = jobs if dropped is None else (jobs - dropped).clamp_min(0)
    amounts = (each.double() for each in (admitted, served.done, served.backlog, served.capacity))
    history, scoring, (target,) = QueueHistory(*amounts, served.delay), env.spec.scoring, slo_of(env.settings.slo)
    if target.latency != "wait":
        history = scoring.histories(env.params, history, served.latency, arrivals)[target.latency]
    counter = LateCounter(target, scoring.latencies[target.latency], env.spec.model.step_s, 16, torch.zeros(2).double())
    counter.add(history, dropped)
    assert costs.sum() > 0 and costs.tolist() == pytest.approx(counter.counts.own.late[0].tolist(), rel=1e-4)


def test_every_adapter_passes_on_the_critics_features_and_the_cost():
    keys = [EAGER, "slo.p95_wait_s=0.5", "env.max_steps=3"]  # Every job that is left in the queue is late at once.
    lowest, infos = np.full((1, 1), -1.0), []
    vector, single = GymVectorEnv(1, "surge_hidden", overrides=keys), GymEnv("surge_hidden", overrides=keys)
    sb3, torchrl = (
        SB3VecEnv("surge_hidden", 1, overrides=keys),
        TorchRLEnv(gpusim.make_env("surge_hidden", 1, "cpu", 0, keys)),
    )
    check_env_specs(torchrl)
    vector.reset(seed=0), single.reset(seed=0), sb3.seed(0), sb3.reset()
    for _ in range(3):
        info = vector.step(lowest)[4]
        infos += [info.get("final_info", info), single.step(lowest)[4], sb3.step(lowest)[3][0]]
    infos += list(torchrl.rollout(3, TensorDictModule(lambda: torch.full((1, 1), -1.0), [], ["action"]))["next"][0])
    for info in infos:
        assert info["cost"].item() == min(info["incoming_jobs"].item(), info["queue_size"].item())
        assert info["critic"][..., -2:].sum() == 1
    assert sum(info["cost"].item() for info in infos) > 10
