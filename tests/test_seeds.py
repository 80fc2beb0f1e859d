"""Sweeps, and results across their seeds."""

import csv
import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import gpusim
from gpusim.evaluation.seeds import estimate
from gpusim.rl.training import Training
from tests.helpers import for_scoring

QUICK = ("device=cpu", "env.num_envs=16", "agent.hidden=[8]", "agent.batch_size=16", "buffer.capacity=8")
QUICK += ("eval.episodes=32", "env.max_steps=5", "train.total_steps=128", "train.log_lines=2")


def summary_of(folder):
    return json.loads(Path(folder, "summary.json").read_text())


@given(st.lists(st.floats(-1e3, 1e3), min_size=1, max_size=30))
def test_the_interquartile_mean_is_scipys_trimmed_mean(scores):
    assert estimate([scores]).iqm == pytest.approx(stats.trim_mean(scores, 0.25), abs=1e-9)


def test_the_interval_is_scipys_stratified_bootstrap():
    tasks = np.random.default_rng(0).normal([[0], [3]], 1, (2, 20))

    def pooled(*scores, axis):
        return stats.trim_mean(np.concatenate(scores, axis), 0.25, axis)

    theirs = stats.bootstrap(tuple(tasks), pooled, method="percentile", random_state=0).confidence_interval
    assert estimate(tasks).ci95 == pytest.approx(theirs, abs=0.04)


def test_a_sweep_is_grouped_by_the_settings_that_differ(cli):
    sweep = ("env=easy,medium", "agent.anchor=true,false", "seed=0,1", "eval.seed=7", "policies=[static]", "out=sweep")
    assert cli("train", "--multirun", *QUICK, *sweep).code == 0
    result = cli("aggregate", "runs=sweep")
    results = json.loads(Path("sweep/aggregate.json").read_text())
    assert (
        result.code == 0
        and "under 5 seeds" in result.err
        and results == json.loads(json.dumps(gpusim.aggregate("sweep")))
    )
    assert [list(group["settings"].values()) for group in results["groups"]] == [
        [preset, anchor] for preset in ("easy", "medium") for anchor in (True, False)
    ]
    runs = [summary_of(f"sweep/{job}")["policies"] for job in range(8)]
    shares = np.array([run["dqn"]["share_of_optimum"] for run in runs]).reshape(2, 2, 2)
    found = [group["policies"]["dqn"]["share_of_optimum"]["iqm"] for group in results["groups"]]
    assert found == pytest.approx(shares.mean(2).flatten())
    across = [each["share_of_optimum"]["iqm"] for each in results["across_tasks"]]
    assert across == pytest.approx([stats.trim_mean(shares[:, anchor].flatten(), 0.25) for anchor in (0, 1)])
    assert runs[0]["static"]["return_mean"] == runs[1]["static"]["return_mean"]  # eval.seed fixes the episodes
    assert runs[2]["dqn"]["return_mean"] != runs[3]["dqn"]["return_mean"]
    assert [row["steps"] for row in csv.DictReader(Path("sweep/0/curve.csv").read_text().split())] == ["0", "64", "128"]
    assert [group["curve"][-1]["steps"] for group in results["groups"]] == [128] * 4

    Path("sweep/7/summary.json").unlink()
    shutil.copytree("sweep/0", "sweep/copy")
    warnings = cli("aggregate", "runs=sweep").err
    assert "7 is unfinished" in warnings and "copy repeats" in warnings
    Path("sweep/1/summary.json").write_text("{")
    assert "damaged" in cli.error("aggregate", "runs=sweep")
    assert "no finished run" in cli.error("aggregate", "runs=nowhere")


@pytest.mark.parametrize("out", [["out=sweep"], []], ids=["named", "unnamed"])
def test_a_stopped_sweep_continues_when_its_command_is_run_again(cli, monkeypatch, out):
    command, advance = ("train", "--multirun", *QUICK, "policies=[]", "seed=0,1,2", *out), Training.advance

    def stop_the_second_job(self):
        advance(self)
        if self.problem.settings.seed == 1 and self.share_done == 0.5:
            os.kill(os.getpid(), signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Training, "advance", stop_the_second_job)
        with pytest.raises(SystemExit, match=r"^0$"):
            cli(*command)
    (folder,) = (path.parent for path in Path().rglob("multirun.yaml"))
    written = (folder / "0/summary.json").stat().st_mtime_ns
    assert "unfinished, at 50%" in cli("compare", *for_scoring(QUICK), f"policies=[{folder}/1]", "out=early").err
    assert cli(*command).code == 0
    assert (folder / "0/summary.json").stat().st_mtime_ns == written
    for seed in (1, 2):
        assert summary_of(folder / str(seed)) == cli.summary(
            "train", *QUICK, "policies=[]", f"seed={seed}", out=f"s{seed}"
        )
    assert "already exists" in cli.error(*command[:-1], "seed=5,6", f"out={folder}")


def test_a_difference_inside_its_interval_is_a_tie(cli):
    summary = cli.summary("compare", "env=easy", "eval.episodes=8", "policies=[optimal,constant,static,random]")
    others = {name: each for name, each in summary["policies"].items() if name != "optimal"}
    tied = [name for name, each in others.items() if abs(each["difference"]) <= each["difference_ci95"]]
    assert summary["policies"]["optimal"]["ties"] == tied == ["constant"]
    assert summary["task"] == {"name": "easy", "version": 1}
