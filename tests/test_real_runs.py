"""gpusim against recorded runs of real fleets. docs/explanation/real-runs.md gives every run, and the misses."""

import numpy as np
import pytest

import gpusim
from benchmarks.real_runs import keda_run, ray_run


@pytest.fixture
def fleets(traces):
    if not (folder := traces.parent / "fleets").is_dir():
        pytest.skip("there is no folder of real fleets beside the public traces")
    return folder


def test_ray_serve_on_a_quiet_host(fleets):
    measured = ray_run(fleets / "ray-serve", "steady-2", 0, "env.cold_start_sigma=0")
    np.testing.assert_allclose(measured[:2], 2265, rtol=0.05)
    np.testing.assert_allclose(measured[2:], 14.5, rtol=0.2)


def test_keda_on_h100s_and_a_check_of_its_few_scalings(fleets, tmp_path):
    folder = fleets / "llm-d-keda-h100"
    run, attained = keda_run(folder, "overload-under", 1, tmp_path)
    assert run.replica_seconds()[0] == pytest.approx(10_440, rel=0.05)
    assert attained[0] == pytest.approx(0.993, abs=0.04)  # The real router was saturated in the second phase.

    # The settings that made this history are right, although luck alone moved two of its scalings.
    sizes, history = run.by_step["requested"], tmp_path / "history.csv"
    rows = np.stack([np.arange(len(sizes)) * run.step_s, sizes], 1)[::2]
    np.savetxt(history, rows, "%d,%d", header="time_s,replicas", comments="")
    keys = ["env=llm", f"env.profile={folder}/fitted-profile.yaml", "env.cold_start_s=128", f"observed={history}"]
    keys += [f"current={folder}/scaledobject.yaml", f"workload.path={tmp_path}/keda.csv"]
    summary = gpusim.check(overrides=keys).summary
    assert summary["check"]["fitted"].get("workload.duration_scale", 1) == pytest.approx(1, abs=0.1)
    assert not any("poor" in sentence for sentence in summary["verdict"])
