"""A kind of service that the package knows nothing of, written against the protocols alone."""

from typing import NamedTuple

import pytest
import torch

import gpusim
from gpusim.sim import services
from gpusim.sim.scoring import SpanScoring, work_bounds
from gpusim.sim.service import Served, Service
from gpusim.sim.services.fleet import LoadAnchor, fleet_parts, resolve_fleet
from gpusim.sim.spec import Kind
from gpusim.sim.tensors import zero_counts
from gpusim.sim.waits import JobWaits
from gpusim.workloads.demand import build_demand
from gpusim.workloads.timeline import build_timeline


class PairsState(NamedTuple):
    backlog: torch.Tensor
    busy_slots: torch.Tensor


class Pairs(Service):
    """A GPU runs jobs two at a time, for a step, and never one alone."""

    def init(self, params, load, gpus, start):
        return PairsState(zero_counts(gpus), zero_counts(gpus))

    def serve(self, params, state, fleet, was_ready, arrivals):
        waiting = state.backlog + arrivals.jobs
        done = 2 * torch.minimum(waiting // 2, fleet.ready)
        backlog = waiting - done
        return PairsState(backlog, done), Served(done, backlog.double(), done, backlog, 2 * fleet.ready)

    def measure(self, params, state, fleet):
        queue = dict.fromkeys(("queue_size", "waiting_slots"), state.backlog)
        return queue | {"busy_slots": state.busy_slots, "ready_gpus": fleet.ready}


def build(env, workload, routing, device):
    timeline = build_timeline(workload, env)
    scoring = SpanScoring(
        description="Jobs run in pairs.",
        latencies={"wait": JobWaits},
        validation_episodes=4,
        warm_up_s=0,
        parallel_windows=True,
        offered_work=lambda runtime, params, arrivals, start: arrivals.jobs.double(),
        bounds=work_bounds,
    )
    return fleet_parts(
        env, Pairs(slots=2), timeline, device, notes=[], scoring=scoring, demand=build_demand(timeline, device)
    )


@pytest.fixture
def pairs(monkeypatch, tmp_path):
    """3, 0, 2, 5, 0 and 1 jobs arrive in six steps. A GPU-step costs 1, and so does a step of waiting."""
    monkeypatch.setitem(services.KINDS, "pairs", Kind(Pairs, build, LoadAnchor, resolve_fleet))
    times = [step for step, jobs in enumerate([3, 0, 2, 5, 0, 1]) for _ in range(jobs)]
    (tmp_path / "jobs.csv").write_text("\n".join(["time_s", *map(str, times)]))
    prices = ["env.gpu_hour_price=3600", "env.wait_hour_penalty=3600"]
    load = [f"workload.path={tmp_path / 'jobs.csv'}", "split=all"]
    return ["device=cpu", "env.kind=pairs", "env.step_s=1", "env.cold_start_s=0", *prices, *load]


def test_rules_are_scored_on_it(pairs):
    summary = gpusim.compare("inference", [*pairs, "policies=[static,hpa,predictive]", "rules.static.gpus=2"]).summary
    # Two GPUs leave queues of 1, 1, 1, 2, 0 and 1. The last job is half a GPU-step of work, charged twice.
    metrics = summary["policies"]["static"]
    assert (metrics["cost"], metrics["unfinished"], metrics["wait_mean_s"]) == pytest.approx((12, 1, 6 / 11))
    assert (metrics["return_mean"], summary["bound"]) == pytest.approx((-12 - 6 - 1, -6))
    assert all(each["return_mean"] < summary["bound"] for each in summary["policies"].values())


def test_an_agent_trains_on_it_and_exports(pairs, cli, unconverted_exports):
    cli.summary("train", "env=inference", "agent=dqn", *pairs, "env.num_envs=8", "train.total_steps=64", "policies=[]")
    env = gpusim.make_env("inference", 3, overrides=pairs)
    assert gpusim.load_policy("run")(env.reset()).shape == (3,)
    assert cli("export", "run=run").code == 0 and len(unconverted_exports) == 1
