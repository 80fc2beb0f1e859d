"""A fleet can be scored and then trained on or pickled, and what the commands leave behind fits together."""

import pickle
import re
from pathlib import Path

import torch

from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.rl.training import Training
from tests.helpers import FACTS, problem, static

FLEET = ("env=inference", "workload.days=0.05", "env.step_s=60", "env.num_envs=2", "eval.draws=1")
HPA = """apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
spec:
  maxReplicas: 20
  metrics: [{type: Pods, pods: {metric: {name: requests_running}, target: {type: AverageValue, averageValue: 10}}}]
"""
LOAD = "time_s,rps\n0,10\n600,40\n1200,20\n"


def test_gradients_pass_through_a_fleet_that_was_scored_first():
    built = problem(*FLEET, "agent=bptt", "env.gpu_hour_price=[1,3]")
    rollout(built.scored, static(4), RETURNS)
    training = Training(built)
    before = torch.nn.utils.parameters_to_vector(training.learner.policy.parameters()).detach()
    training.advance()
    assert not torch.equal(before, torch.nn.utils.parameters_to_vector(training.learner.policy.parameters()))


def test_an_env_pickles_after_its_runtime_has_scored_a_policy():
    built = problem(*FLEET, "env.cold_start_s=[0,120]")
    env = built.make_env()
    rollout(built.scored, lambda obs: 4 - obs["active_gpus"], RETURNS)
    copy, actions = pickle.loads(pickle.dumps(env)), torch.ones(2)
    for _ in range(3):
        assert torch.equal(env.step(actions)[1], copy.step(actions)[1])


def test_the_page_of_check_has_a_place_for_its_chart(cli):
    Path("hpa.yaml").write_text(HPA)
    Path("load.csv").write_text(LOAD)
    Path("fleet.csv").write_text("time_s,replicas\n0,2\n600,6\n1200,4\n1700,4\n")
    files = ("workload.path=load.csv", "current=hpa.yaml", "observed=fleet.csv", "workload.arrival_cv=1", *FACTS)
    cli.summary("check", "device=cpu", "compile=true", "env.step_s=60", "eval.draws=1", *files)
    page = Path("run/report.html").read_text()
    drawn = re.search(r'\[id, figure\] of Object.entries\(\{"(\w+)"', page)[1]
    assert re.findall(r'<div id="(\w+)"></div>', page.partition("<script>")[0]) == [drawn]


def test_aggregate_passes_over_a_finished_trace_and_warns_of_an_unfinished_run(cli):
    Path("load.csv").write_text(LOAD)
    assert cli("trace", "workload.path=load.csv", "out=runs/load").code == 0
    quick = ("device=cpu", "compile=false", "env.max_steps=5", "eval.episodes=4", "policies=[random]")
    for name in ("finished", "stopped"):
        cli.summary("compare", "env=easy", *quick, out=f"runs/{name}")
    Path("runs/stopped/summary.json").unlink()
    assert re.findall(r"(\S+) is unfinished", cli("aggregate", "runs=runs").err) == ["runs/stopped"]
