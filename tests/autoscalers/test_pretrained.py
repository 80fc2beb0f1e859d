from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gpusim
from gpusim.autoscalers import catalogue, pretrained
from gpusim.autoscalers.caveats import caveats
from gpusim.autoscalers.pretrained.features import Facts, first_memory, remember
from gpusim.autoscalers.pretrained.history import PastLoad
from gpusim.commands import tune
from gpusim.commands.config import compose
from gpusim.common.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.evaluation.rollout import EVERYTHING, rollout
from gpusim.runtime import Runtime
from gpusim.runtime.trees import map_tensors
from gpusim.settings.rules import PretrainedSettings
from gpusim.traces.trace import Bins
from gpusim.tuning.choice import SloStatus
from pretraining import __main__ as recipe
from tests.helpers import FACTS, problem

HOUR, DAY = 3600, 86_400
RUNTIME = Runtime("cpu", True)  # The tests share its kernels.


def shaped(shape, *overrides):
    settings = compose(["env=inference", "device=cpu", "workload.test_days=1", "eval.draws=1", *overrides])
    return Problem.of(settings, shape).replace(runtime=RUNTIME)


def sizes(built, params=None, **settings):
    """Return the ready replicas in each scored step."""
    policy = catalogue.build([catalogue.resolve(PretrainedSettings(**settings), built.spec)], built.spec)
    span = built.scored
    if params:
        vars(span)["params"] = span.params._replace(
            **{key: torch.tensor(each).double() for key, each in params.items()}
        )
    return rollout(span, policy, EVERYTHING).timeline["ready"].flatten().numpy()


def daily_job(seconds):
    return np.where((seconds % DAY >= 9 * HOUR) & (seconds % DAY < 12 * HOUR), 8.0, 1.0)


def test_it_is_ready_for_a_daily_job_and_small_for_the_rest_of_the_day():
    built = shaped(daily_job, "workload.days=6")
    base = 100 * 2 / 16 / (1 + 7 * 3 / 24)
    ready = sizes(built)
    assert ready[9 * 240] >= 8 * base and np.median(ready[15 * 240 :]) < 4 * base


def test_it_learns_the_real_duration_when_the_stated_one_is_wrong():
    slower = sizes(shaped(np.ones_like, "workload.days=2"), {"slowdown": 1.5})
    truthful = sizes(shaped(np.ones_like, "workload.days=2", "workload.duration_s=3"))
    assert 100 * 3 / 16 < np.median(slower) == pytest.approx(np.median(truthful), rel=0.15)


def test_headroom_and_limits_set_the_size():
    built = shaped(np.ones_like, "workload.days=2")
    usual = np.median(sizes(built))
    assert np.median(sizes(built, headroom=1)) == pytest.approx(2 * usual, rel=0.15)
    assert set(sizes(built, min_replicas=40)) == {40} and set(sizes(built, headroom=1, max_replicas=20)) == {20}


def test_a_run_starts_with_the_memory_of_the_steps_before_it_alone(tmp_path):
    times = np.sort(np.random.default_rng(0).uniform(0, 1500, 3000))
    (tmp_path / "log.csv").write_text("time_s\n" + "\n".join(map(str, times)))
    spec = problem("env=inference", f"workload.path={tmp_path}/log.csv", "workload.duration_s=2").spec
    found = PastLoad.of(spec).memory_at(torch.tensor([80, 0, 35]), RUNTIME)

    facts, arrivals = Facts(*torch.tensor(Facts.of(spec))), spec.demand.arrivals
    memories = [first_memory(facts, {"incoming_jobs": torch.zeros(1)})]
    for step in range(80):
        now = slice(step, step + 1)
        obs = {
            "incoming_jobs": arrivals.jobs[now],
            "busy_slots": arrivals.offered[now],
            "waiting_slots": torch.zeros(1),
        }
        memories.append(remember(facts, memories[-1], obs, torch.tensor([step])))
    expected = map_tensors(lambda *each: torch.cat(each, -1), memories[80], memories[0], memories[35])
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-7)
    assert found.records[1].levels[0][0] == pytest.approx(2 * 2 / 16, rel=0.1)


@pytest.mark.parametrize(
    ("key", "said"),
    [
        ("env.cold_start_s=1200", "env.cold_start_s is 1200, and not 30 to 600"),
        ("env.step_s=5", "env.step_s is 5, and not 15)"),
        ("env.wait_hour_penalty=0", "env.wait_hour_penalty is 0, and not 0.00156 to 15.6"),
        ("env.timeout_s=60", "env.timeout_s is set"),
        ("env.slots_per_gpu=8", None),
    ],
)
def test_it_says_when_a_fleet_is_outside_its_ranges(key, said):
    spec = problem("env=inference", "workload.days=0.1", key).spec
    found = caveats(catalogue.resolve(PretrainedSettings(), spec), spec)
    assert [said in each for each in found] == [True] * bool(said)


def test_free_waiting_and_an_idle_fleet_give_whole_sizes():
    built = shaped(lambda seconds: 1.0 * (seconds < HOUR), "workload.days=2", "env.wait_hour_penalty=0")
    assert sizes(built).min() >= 1


def test_other_envs_refuse_it():
    with pytest.raises(GpusimError, match="env=inference alone"):
        gpusim.compare("batch", ["policies=[pretrained]", "workload.days=1"])


def test_the_weights_are_small_and_hold_only_numbers():
    with np.load(pretrained.WEIGHTS, allow_pickle=False) as saved:
        assert all(np.isfinite(saved[name]).all() for name in saved.files)
    assert pretrained.WEIGHTS.stat().st_size < 1e6


@pytest.mark.parametrize(
    ("bill", "status", "system", "key", "wins"),
    [
        (89, SloStatus.FULLY, None, "seed=0", True),
        (91, SloStatus.FULLY, None, "seed=0", False),
        (50, SloStatus.ON_FIT_DAYS, None, "seed=0", False),
        (50, SloStatus.FULLY, "kpa", "seed=0", False),
        (50, SloStatus.FULLY, "hpa", "env.cold_start_s=900", False),
    ],
)
def test_it_wins_only_by_a_clear_saving_where_it_can_run(bill, status, system, key, wins):
    inputs = SimpleNamespace(problem=problem("env=inference", "workload.days=0.1", key), current_system=system)
    bills = {"hpa": (120, SloStatus.FULLY), "keda": (100, SloStatus.FULLY), "pretrained": (bill, status)}
    tuned = {name: SimpleNamespace(loss=(cost,), status=status) for name, (cost, status) in bills.items()}
    assert tune._pretrained_wins(inputs, tuned) == wins


def test_tune_recommends_it_for_a_daily_job_with_the_manifests_that_run_it(tmp_path):
    keys = ["workload.days=6", "workload.test_days=1", "env.job_arrival_rate=40", "slo.p95_wait_s=2", *FACTS]
    keys += ["policies=[static,pretrained]", "tune.worlds=8", "eval.replay=false", "eval.draws=1"]
    summary = gpusim.tune("inference", keys, workload=daily_job, out=tmp_path / "run").summary
    own, fixed = (summary["policies"][name] for name in ("pretrained_tuned", "static_tuned"))
    assert summary["recommended"]["policy"] == "pretrained_tuned"
    assert own["meets_objective"] and own["cost"] < 0.9 * fixed["cost"]
    text = (tmp_path / "run/pretrained.yaml").read_text()
    assert f"rules.pretrained.headroom={own['settings']['headroom']:g}" in text and "kind: ScaledObject" in text


def test_the_recipe_lowers_the_cost_of_a_steady_service(monkeypatch, tmp_path):
    for name, value in {"LOADS": 2, "POOL_FACTOR": 1, "GROUPS": ((("random",), 16),)}.items():
        monkeypatch.setattr(recipe, name, value)
    steady = Bins(np.arange(1441) * 600.0, np.ones(1440), cvs=np.ones(1440))
    built, medians = shaped(np.ones_like, "workload.days=2"), []
    for updates in (0, 40):
        np.savez(tmp_path / "weights.npz", **recipe.pretrain([steady], updates, seed=0))
        with np.load(tmp_path / "weights.npz") as saved, monkeypatch.context() as patched:
            layers = [torch.tensor(saved[name]) for name in saved.files]
            patched.setattr(pretrained, "_layers", lambda device: layers)  # noqa: B023
            medians.append(np.median(sizes(built.replace(runtime=Runtime("cpu", True)))))
    assert 12.5 < medians[1] < medians[0]
