import numpy as np
import pytest
import torch

from gpusim import GpusimError
from gpusim.sim.services.inference.model import RequestShape
from tests.fleet_cases import write_jobs
from tests.helpers import problem


@pytest.mark.parametrize("shape", ["poisson", "daily", "bursts", "steps", "spikes"])
def test_a_shape_keeps_its_mean_rate_at_any_step(shape):
    coarse, fine = (
        problem(
            "env=inference",
            f"workload={shape}",
            f"env.step_s={step_s}",
            "split=all",
            "eval.draws=1",
            "workload.scale=2",
        ).scored.arrivals.jobs.numpy()
        for step_s in (30, 15)
    )
    assert coarse.sum() == pytest.approx(200 * 7 * 86_400, rel=1e-3)
    hourly = [each.reshape(7 * 24, -1).sum(1) for each in (coarse, fine)]
    assert hourly[0] == pytest.approx(hourly[1], rel=0.05)
    assert (hourly[0].std() / hourly[0].mean() > 0.05) == (shape != "poisson")


def test_each_request_is_offered_across_its_own_duration(tmp_path):
    path = write_jobs(tmp_path / "jobs.csv", ([0, 5, 35], [2, 20, 1], [1, 1, 1]))
    scenario = problem("env=inference", "env.step_s=10", f"workload.path={path}", "split=all").scored
    assert scenario.arrivals.jobs.numpy()[:, 0].tolist() == [2, 0, 0, 1]
    assert scenario.offered_work.numpy()[:, 0] == pytest.approx([0.2 + 0.5, 1, 0.5, 0.1])


@pytest.mark.parametrize("scale", [0.5, 1, 2.5])
def test_scaling_repeats_or_skips_events(tmp_path, scale):
    path = write_jobs(tmp_path / "jobs.csv", (np.arange(100) ** 1.5, np.full(100, 60), np.ones(100)))
    assert (
        problem("env=batch", f"workload.path={path}", f"workload.scale={scale}", "split=all", "eval.draws=1")
        .scored.arrivals.jobs.numpy()
        .sum()
        == 100 * scale
    )


def test_binned_arrivals_are_poisson_within_each_bin_and_the_parts_do_not_overlap(tmp_path):
    (tmp_path / "load.csv").write_text("time_s,rps\n" + "".join(f"{600 * n},{2 if n < 7 else 50}\n" for n in range(10)))
    built = problem(
        "env=inference",
        f"workload.path={tmp_path / 'load.csv'}",
        "workload.arrival_cv=1",
        "eval.draws=64",
        "env.num_envs=64",
        "env.window_s=900",
    )
    scored = built.scored.arrivals.jobs.numpy()[built.scored.warm_up :]
    assert scored.shape == (120, 64)
    assert (scored.mean(), scored.var()) == pytest.approx((750, 750), rel=0.05)
    env = built.make_env()
    trained_on = torch.stack([env.step(torch.zeros(64))[3]["final_obs"]["incoming_jobs"] for _ in range(120)])
    assert (
        max(trained_on.max(), built.fit.arrivals.jobs.numpy().max(), built.validation.arrivals.jobs.numpy().max()) < 70
    )


def test_sampled_durations_load_the_fleet_as_an_infinite_server_queue():
    built = problem(
        "env=inference",
        "workload=poisson",
        "workload.durations=exponential",
        "workload.duration_s=300",
        "workload.days=2",
        "eval.draws=16",
    )
    busy = built.scored.offered_work.numpy()[200:]  # the number in service is Poisson
    assert busy.mean() == pytest.approx(30_000, rel=0.002)
    assert busy.var() == pytest.approx(30_000, rel=0.1)


def test_drain_times_have_closed_forms():
    exponential = -np.log((np.arange(50_000) + 0.5) / 50_000)
    assert RequestShape.of(exponential, 4, 1e9).drain == pytest.approx(1 + 1 / 2 + 1 / 3 + 1 / 4, rel=0.01)
    assert RequestShape.of(np.full(9, 3.0), 4, 1e9).drain == pytest.approx(3 * 4 / 5, rel=0.01)


def test_a_step_too_coarse_for_the_bursts_is_reported(tmp_path):
    times = (np.arange(3000) // 30 * 30 + np.arange(3000) % 30 / 30).round(3)
    path = write_jobs(tmp_path / "jobs.csv", (times, np.ones(3000), np.ones(3000)))
    notes = [
        " ".join(problem("env=inference", f"workload.path={path}", f"env.step_s={step_s}").spec.notes)
        for step_s in (15, 1)
    ]
    assert ["env.step_s" in note for note in notes] == [True, False]


@pytest.mark.parametrize(
    ("override", "message"), [("workload.test_days=7", "none to fit on"), ("workload.days=1e5", "over the limit")]
)
def test_impossible_spans_are_refused(override, message):
    with pytest.raises(GpusimError, match=message):
        problem("env=inference", override)
