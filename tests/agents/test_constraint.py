"""`bptt` under an SLO."""

import pytest
import torch
import yaml

from gpusim import GpusimError
from gpusim.commands.config.resume import resumed_settings
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.metrics import pooled_lateness
from gpusim.evaluation.rollout import COUNTS, rollout
from gpusim.policy.codec import Codec
from gpusim.rl.agents.constraint import Dual
from gpusim.rl.slo_check import SloCheck
from gpusim.rl.training import Training
from gpusim.runtime.trees import map_tensors
from gpusim.sim import env as env_module
from gpusim.sim.lateness import Lateness, record_of
from gpusim.storage.folders import write_config
from tests.helpers import problem

SMALL = ("workload=poisson", "workload.days=0.05", "eval.warm_up_s=300", "env.cold_start_s=30", "env.max_steps=40")


@pytest.mark.parametrize(
    ("kind", "latency", "limit_s"), [("inference", "wait", 20), ("llm", "ttft", 1), ("llm", "tpot", 0.02)]
)
def test_the_count_that_is_differentiated_is_the_envs_cost(kind, latency, limit_s, monkeypatch):
    env = problem(f"env={kind}", *SMALL, "env.num_envs=2", f"slo.p95_{latency}_s={limit_s}").make_env(for_user=True)
    records, step = [], env_module.step

    def watched(model, params, state, delta, arrivals):
        state, outcome = step(model, params, state, delta, arrivals)
        records.append(record_of(outcome.served, state.incoming_jobs, arrivals, latency != "wait"))
        return state, outcome

    monkeypatch.setattr(env_module, "step", watched)
    costs = sum(env.step(-env.get_observations()["active_gpus"] * 0.2)[3]["cost"] for _ in range(10))
    window = map_tensors(lambda *each: torch.stack(each), *records)
    window = map_tensors(lambda each: each.requires_grad_(each.is_floating_point()), window)
    late = Lateness(env.spec, latency, limit_s).count_waited(env.params, window)
    assert late.sum() > 100 and (late + window.dropped).sum(0).tolist() == pytest.approx(costs.tolist(), rel=1e-4)

    # A longer delay within the step makes more requests late.
    delay = window.for_histories[0][0] if latency != "wait" else None
    cause = {"wait": window.queue.delay.mean, "ttft": delay and delay.before_prompt_s, "tpot": delay and delay.tpot_s}
    (slope,) = torch.autograd.grad(late.sum(), cause[latency])
    assert slope.isfinite().all() and slope.sum() > 0


def test_a_snapshot_keeps_the_requests_that_may_yet_be_late():
    env = problem("env=inference", *SMALL, "env.num_envs=1", "slo.p95_wait_s=40").make_env(for_user=True)
    hold, burst = torch.zeros(1), torch.tensor([20_000])
    env.step(hold, burst)
    snapshot, costs = env.snapshot, []
    for _ in range(2):
        env.snapshot = snapshot
        costs.append([env.step(hold, burst * 0)[3]["cost"].item() for _ in range(4)])
    assert costs[0] == costs[1] and sum(costs[0]) == pytest.approx(20_000)


def test_the_multiplier_settles_where_a_lagging_policy_meets_the_slo():
    dual, lateness = Dual(), 1.0
    for _ in range(30):  # The policy moves half-way to its best response, which meets the SLO at a multiplier of 3.
        dual.follow(lateness := (lateness * 3 / dual.multiplier) ** 0.5, 1.0)
    assert (dual.multiplier, lateness) == pytest.approx((3, 1), rel=0.01)


def test_it_ends_just_inside_a_tight_slo_and_resumes_exactly():
    keys = ("env=inference", *SMALL, "slo.p99_wait_s=0.01", "tune.margin=0", "compile=auto", "env.num_envs=32")
    built = problem(*keys, "agent.window=2", "agent.tail=1", "train.total_steps=12_000", "agent.reach=0.2")
    whole = Training(built)
    while whole.share_done < 0.5:
        whole.advance()
    whole.save(None)
    resumed = Training(built, saved=map_tensors(torch.clone, whole.last_checkpoint))
    for each in (whole, resumed):
        while each.share_done < 1:
            each.advance()
    torch.testing.assert_close(resumed.learner.actor.state_dict(), whole.learner.actor.state_dict(), rtol=0, atol=0)
    assert resumed.learner.metrics()["multiplier"] == whole.learner.metrics()["multiplier"] != Dual().multiplier

    eager, policy = problem(*keys[:-2]), whole.learner.policy
    assert policy.codec.reach > 1  # The given range of actions could not meet the SLO.
    assert 0.5 < pooled_lateness(eager.fit, rollout(eager.fit, policy, COUNTS)) <= 1
    assert simulate_events(eager.fit_in_one_run, policy, eager.settings.eval).metrics["meets_objective"]


def test_a_margin_asks_for_more_headroom():
    keys = ("env=inference", *SMALL, "workload.days=0.02", "slo.p95_wait_s=0.5")
    needed = []
    for margin in (0, 0.6):
        built = problem(*keys, f"tune.margin={margin}", "tune.worlds=10")
        needed.append(SloCheck(built).needed_headroom(Codec.of(built.spec)))
    assert needed[0] <= 1 and needed[1] >= 4  # With 40% of their slots, the worst fleets must be 2.5 times as large.


def test_a_resumed_run_keeps_the_objective_that_it_began_with(tmp_path):
    def resumed(began, *keys, version=2):
        write_config(tmp_path, problem("env=inference", *SMALL, *began).settings, "train", False)
        if version == 1:
            stored = yaml.safe_load((tmp_path / "config.yaml").read_text())
            del stored["agent"]["constrained"]
            (tmp_path / "config.yaml").write_text(yaml.safe_dump(stored | {"format_version": 1}))
        return resumed_settings([f"resume={tmp_path}", *keys])

    slo = ["slo.p95_wait_s=2"]
    assert resumed(slo, *slo).learns_slo
    assert not resumed([], *slo).learns_slo
    assert not resumed(slo, "agent=bptt", "slo.p95_wait_s=3", version=1).learns_slo
    for key in ("slo.p95_wait_s=3", "tune.margin=0"):
        with pytest.raises(GpusimError, match="cannot change on resume"):
            resumed(slo, key)


def test_an_agent_that_ignores_the_slo_says_so(cli):
    keys = ("env=easy", "slo.p95_wait_s=2", "train.total_steps=8", "env.num_envs=8", "eval.episodes=8", "policies=[]")
    warnings = cli.summary("train", *keys, "train.log_lines=1")["warnings"]
    assert any("dqn trains for the return, and the SLO only judges it" in each for each in warnings)
