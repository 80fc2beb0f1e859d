import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import gpusim
from gpusim.rl.agents.replay_learner import ReplayLearner
from gpusim.rl.training import Training
from gpusim.storage.checkpoints import load_checkpoint
from tests.helpers import for_scoring

QUICK = (
    "device=cpu",
    "env.num_envs=32",
    "agent.hidden=[16]",
    "eval.episodes=256",
    "train.total_steps=2048",
    "train.log_lines=2",
)
BRIEF = (*QUICK, "env.max_steps=10", "agent.batch_size=24", "policies=[]")
TRAIN = Path(__file__).parents[1] / "train.py"


def test_a_run_leaves_its_files_and_the_seed_sets_its_metrics(cli):
    first, again, other = (
        cli.summary("train", *QUICK, f"seed={seed}", out=out) for seed, out in ((0, "a"), (0, "b"), (1, "c"))
    )
    assert first == again
    assert first["policies"]["dqn"] != other["policies"]["dqn"]
    assert list(first["policies"]) == ["dqn", "random", "constant", "static", "queue", "base_stock", "optimal"]
    assert (first["optimum"], first["bound"]) == (pytest.approx(628.676, abs=1e-3), None)
    assert yaml.safe_load(Path("a/config.yaml").read_text())["env"]["job_arrival_rate"] == 5
    assert len(EventAccumulator("a").Reload().Scalars("validation/share_of_optimum")) == 3
    assert "already exists" in cli.error("train", *QUICK, "out=a")
    page = Path("a/report.html").read_text()
    assert page.index('<div id="curves">') == page.index('<div id="')  # the report leads with the learning curve

    compared = cli.summary("compare", *for_scoring(QUICK), "policies=[static,a]")
    assert compared["policies"]["a"]["return_mean"] == first["policies"]["dqn"]["return_mean"]
    assert "only training resumes" in cli.error("train", "resume=run")  # which would overwrite the comparison
    env = gpusim.make_env("medium", 5, "cpu")
    assert env.step(gpusim.load_policy("a")(env.reset()))[1].shape == (5,)
    assert "another kind of env" in cli.error("compare", "env=inference", "policies=[a]")


def test_the_best_rules_and_paired_intervals(cli):
    policies = cli.summary("compare", "env=hard", "eval.episodes=4096", "policies=[optimal,static,queue]")["policies"]
    assert [each["return_mean"] for each in policies.values()] == pytest.approx([464.6, 376, 431.3], rel=0.01)
    assert 0 < policies["queue"]["difference_ci95"] < policies["static"]["difference_ci95"]
    assert policies["optimal"]["difference_ci95"] == 0


@pytest.mark.parametrize("kind", ["inference", "batch"])
def test_fleets_train(cli, kind):
    fleet = (f"env={kind}", "workload.days=0.1", "env.window_s=900", "eval.warm_up_s=600")
    summary = cli.summary("train", *QUICK, *fleet, "policies=[static]")
    assert summary["optimum"] is None
    assert all(metrics["return_mean"] <= summary["bound"] for metrics in summary["policies"].values())


@pytest.mark.parametrize(
    "overrides",
    [
        ["agent=dqn"],
        ["agent=td3", "agent.n_steps=3"],
        ["agent=sac", "env.job_arrival_rate={low:2,high:6}"],
        ["env=tide", "buffer=prioritized", "env.max_gpus=4", "env.max_steps=12"],
        ["agent=ppo"],
        ["env=surge_hidden", "env.max_gpus=4", "agent.gru_updates=8", "agent.batch_size=16"],
        ["agent=ppo", "agent.encoder=gru", "agent.gru_updates=8"],
        ["agent=pg", "env.max_steps=8"],
        ["agent=bc"],
        ["agent=dqn", "agent.encoder=cnn", "agent.batch_size=16", "env.sampler=table"],
        ["agent=mbmpo", "env.max_steps=32", "agent.repeats=1", "agent.outer_steps=1", "agent.model_hidden=[]"],
        ["env=inference", "workload.days=0.1", "env.cold_start_s=30", "agent.window=1", "agent.tail=1"],
        ["env=batch", "workload.days=0.1"],
    ],
    ids=" ".join,
)
def test_a_stopped_and_resumed_run_equals_an_unbroken_one(cli, monkeypatch, overrides):
    length = ["env.max_steps=24"]
    if not {"agent=ppo", "agent=pg", "agent=bc", "agent=mbmpo", "env=inference"} & set(overrides):
        # Episodes end and the buffer wraps around, both before the stop and after it.
        length = ["env.max_steps=10", "buffer.capacity=8", "train.total_steps=1024"]
    arguments = ["train", *QUICK, *length, "eval.episodes=32", *overrides, "policies=[]"]
    if "workload.days=0.1" in overrides:
        arguments.append("eval.warm_up_s=0")
    if overrides == ["agent=bc"]:
        assert cli("record", "record.steps=4", "out=file.npz").code == 0
        arguments.append("train.demonstrations=file.npz")
    unbroken, advance = cli.summary(*arguments, out="unbroken"), Training.advance

    def advance_until_told_to_stop(self):
        advance(self)
        if 0.4 < self.share_done < 0.6:
            os.kill(os.getpid(), signal.SIGINT if "agent=dqn" in overrides else signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "advance", advance_until_told_to_stop)
        assert "resume=broken" in cli(*arguments, "out=broken").err
    assert not Path("broken/summary.json").exists()
    assert cli("train", "resume=broken").code == 0
    assert json.loads(Path("broken/summary.json").read_text()) == unbroken
    policies = [load_checkpoint(run)["policy"] for run in ("broken", "unbroken")]
    torch.testing.assert_close(*((each["weights"], each.get("gru")) for each in policies), rtol=0, atol=0)


def test_a_killed_run_resumes(cli):
    arguments = [*BRIEF, "train.total_steps=6400"]
    with subprocess.Popen(
        [sys.executable, TRAIN, *arguments, "train.checkpoint_s=0", "out=killed"], stderr=subprocess.DEVNULL
    ) as child:
        while child.poll() is None and not (
            Path("killed/checkpoint.pt").exists() and load_checkpoint("killed")["progress"]["steps"]
        ):
            time.sleep(0.01)
        child.kill()  # it saves at every iteration, so most likely in the middle of a save
    assert 0 < load_checkpoint("killed")["progress"]["steps"] < 6400
    assert "cannot change" in cli.error("train", "resume=killed", "env.num_envs=64")
    assert cli.summary("train", "resume=killed", *arguments, "train.checkpoint_s=60", out="killed") == cli.summary(
        "train", *arguments, out="whole"
    )


def test_a_run_does_not_resume_on_a_changed_trace(cli):
    Path("load.csv").write_text("time_s,count\n0,900\n200,700\n")
    cli.summary("train", *BRIEF, "workload.path=load.csv", "train.total_steps=256")
    Path("load.csv").write_text("time_s,count\n0,800\n200,700\n")
    assert "trace has changed" in cli.error("train", "resume=run", "train.total_steps=4096")


class RunsCode:
    def __reduce__(self):
        return Path.touch, (Path("code-ran"),)


def test_bad_checkpoints(cli):
    cli.summary("train", *BRIEF, "train.total_steps=256")
    path = Path("run/checkpoint.pt")
    whole, contents = path.read_bytes(), load_checkpoint(path)
    weights_at = whole.index(contents["policy"]["weights"]["network.0.weight"].numpy().tobytes())
    for damaged in (whole[: len(whole) // 2], b"", whole[:weights_at] + b"????" + whole[weights_at + 4 :]):
        path.write_bytes(damaged)
        assert "truncated, damaged" in cli.error("train", "resume=run")
    for saved, message in (
        ({"model": torch.ones(1)}, "not a gpusim"),
        (RunsCode(), "not a gpusim"),
        (contents | {"version": 99}, "upgrade"),
    ):
        torch.save(saved, path)
        assert message in cli.error("train", "resume=run")
    assert not Path("code-ran").exists()


def test_a_nan_loss_stops_the_run_and_spares_the_checkpoint(cli, monkeypatch):
    advance = ReplayLearner.advance

    def advance_on_bad_rewards(self, progress):
        if progress > 0.5:
            self.buffer.rewards.fill_(torch.nan)
        return advance(self, progress)

    monkeypatch.setattr(ReplayLearner, "advance", advance_on_bad_rewards)
    result = cli("train", *BRIEF, "train.checkpoint_s=0", "out=run")
    assert (result.code, "NaN" in result.err.splitlines()[-1]) == (2, True)
    assert load_checkpoint("run")["progress"]["steps"] == 1056
    assert all(weight.isfinite().all() for weight in gpusim.load_policy("run").parameters())


def test_max_seconds_replaces_total_steps(cli):
    assert cli.summary("train", *BRIEF, "train.total_steps=1", "train.max_seconds=0.3")["steps"] > 32
    assert load_checkpoint("run")["progress"]["seconds"] >= 0.3


@pytest.mark.parametrize(
    "launcher", [[], ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]], ids=["basic", "joblib"]
)
def test_multirun_gives_each_job_its_folder_and_seed(cli, launcher):
    keys = (*BRIEF, "train.total_steps=512")
    assert cli("train", "--multirun", *keys, *launcher, "seed=0,1", "out=sweep").code == 0
    alone = cli.summary("train", *keys, "seed=1")
    assert [json.loads(Path(f"sweep/{job}/summary.json").read_text()) == alone for job in (0, 1)] == [False, True]
    assert "env.num_envs=0" in cli.error("train", "--multirun", "env.num_envs=4,0")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["env.num_env=4"], "did you mean env.num_envs"),
        (["+env.colour=red"], "unknown setting env.colour"),
        (["agent.stddev=1"], "chosen agent has no setting"),
        (["env=hardest"], "choose from"),
        (["env.num_envs=0"], "env.num_envs=0"),
        (["env.num_envs=1e12"], "GiB"),
        (["env.job_arrival_rate=-1"], "env.job_arrival_rate=-1"),
        (["env.job_arrival_rate=inf"], "finite"),
        (["env.job_arrival_rate=[1,2]"], "2 entries"),
        (["env.max_steps=2.5"], "whole number"),
        (["agent.learning_rate=nan"], "agent.learning_rate=nan"),
        (["buffer.capacity=1e10"], "GiB"),
        (["workload=trace"], "workload.path"),
        (["workload.path=no such (file).csv"], "no such (file).csv: there is no such file"),
        (["resume=nowhere"], "no nowhere/config.yaml"),
        (["agent=bc"], "train.demonstrations"),
        (["policies=[statik]"], "neither a run folder"),
        (["env=inference", "policies=[optimal]"], "no exact optimum"),
        (["device=cuda:99"], "use device=cpu"),
        (["device=cuda:x"], "not supported"),
        (["policies=static"], "write a list"),
        (["seed"], "key=value"),
        (["seed=1,2"], "--multirun"),
        (["--multirun", "env=inference,medium", "env.queue_limit=10"], "choose env=inference"),
        (["--seed=1"], "key=value"),
    ],
    ids=str,
)
def test_bad_input_gets_one_line_and_leaves_nothing(cli, arguments, message):
    assert message in cli.error("train", *arguments)
    assert not list(Path().iterdir())
