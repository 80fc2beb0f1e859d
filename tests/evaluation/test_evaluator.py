import pytest
import torch

import gpusim
from tests.helpers import queue_rule


def test_candidates_share_their_arrivals_and_match_compare(cli):
    overrides = ["eval.episodes=64"]
    evaluator = gpusim.make_evaluator("hard", "cpu", overrides=overrides)
    rules = queue_rule(torch.tensor([[3], [12]]))
    assert torch.equal(evaluator.returns(rules, 2)[1], evaluator.returns(queue_rule(12)))
    listed = cli.summary(
        "compare", "env=hard", "device=cpu", "rules.queue.extra_gpus=12", "policies=[queue]", *overrides
    )
    metrics = evaluator.figures(rules, 2)[1]
    assert metrics == pytest.approx({name: listed["policies"]["queue"][name] for name in metrics})


def test_fused_steps_give_the_eager_returns_and_compile_once(device, monkeypatch):
    graphs, compile_ = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    if device == "cpu":  # trace whole graphs, and spare the suite the C++ compiler
        monkeypatch.setattr(
            torch, "compile", lambda unit, options, **modes: compile_(unit, **modes | {"backend": backend})
        )
    evaluator = gpusim.make_evaluator("hard", device, overrides=["eval.episodes=8", "env.max_steps=33", "compile=true"])
    extra = torch.tensor([[1], [5], [12]], device=device)

    def rules(obs):
        return obs["queue_size"] + extra - obs["active_gpus"]

    rules.reads_features = False
    eager, fused = (evaluator.returns(rules, 3) for _ in range(2))
    assert torch.equal(eager, fused)
    extra.copy_(extra.flip(0))
    assert torch.equal(evaluator.returns(rules, 3), eager.flip(0))
    assert len(graphs) == (device == "cpu")


def test_a_policy_that_does_not_compile_is_scored_eagerly(caplog):
    def branching(obs):
        return 12 - obs["active_gpus"] if obs["queue_size"].sum() > 3 else torch.ones_like(obs["active_gpus"])

    evaluator = gpusim.make_evaluator("hard", "cpu", overrides=["eval.episodes=4", "compile=true"])
    eager, *later = (evaluator.returns(branching) for _ in range(3))
    assert all(torch.equal(eager, each) for each in later)
    assert caplog.text.count("running eagerly") == 1


@pytest.mark.parametrize("change", ["env.max_gpus=64", "env.slots_per_gpu=3"])
def test_a_loaded_policy_acts_in_another_fleet_as_under_compare(tmp_path, change):
    small = ["device=cpu", "compile=false", "eval.episodes=16", "env.max_steps=20"]
    brief = ["env.num_envs=16", "train.total_steps=64", "train.log_lines=1", "policies=[]", "env.max_gpus=4"]
    gpusim.train("hard", [*small, *brief], out=tmp_path)
    policy, other = gpusim.load_policy(tmp_path), [*small, change]
    (compared,) = gpusim.compare("hard", [*other, f"policies=[{tmp_path}]"]).summary["policies"].values()
    assert gpusim.make_evaluator("hard", overrides=other).returns(policy).mean() == pytest.approx(
        compared["return_mean"]
    )
    env = gpusim.make_env("hard", 4, overrides=small)
    assert env.step(policy(env.reset()))[0]["active_gpus"].min() > 4
