"""The readers take a CV for each interval from a file of rates, and measure that of a request log."""

import numpy as np
import pytest

import gpusim
from gpusim import GpusimError
from gpusim.settings.env import EnvSettings
from gpusim.workloads.bursts import with_bursts
from gpusim.workloads.timeline import build_timeline
from gpusim.workloads.workload import Workload

NAN, DAY_S = np.nan, 86_400
RATES = "time_s,rps,arrival_cv\n0,1,2\n60,3,1\n120,0,0\n240,2,\n300,2,0.5\n"


@pytest.mark.parametrize(
    ("contents", "keys", "total", "cvs"),
    [
        (RATES, {}, 480, [2, 1, NAN, NAN, NAN, 0.5]),
        (RATES, {"series": "*"}, 480, [2, 1, NAN, NAN, NAN, 0.5]),
        (RATES, {"zeros_are_gaps": True}, 780, [2, 1, NAN, NAN, NAN, 0.5]),
        (RATES, {"bin_s": 120}, 480, [(7 / 4) ** 0.5, NAN, 0.5]),
        ("0,1,2\n60,3,1\n", {"time_unit": "s", "values": "rate", "arrival_cv_column": 2}, 240, [2, 1]),
        ("time_s;Arrival CV;n\n0;1,5;4\n60;2,25;6\n", {"values": "count"}, 10, [1.5, 2.25]),
        ("time_s,pod,rps,arrival_cv\n0,a,1,2\n0,b,3,1\n60,a,1,3\n60,b,1,\n", {}, 360, [(7 / 4) ** 0.5, 3]),
        ("time,a,b,arrival_cv\n0,1,2,3\n60,1,2,4\n", {"time_unit": "s", "values": "count"}, 6, [3, 4]),
        ("time_s,counter,arrival_cv\n0,5,9\n60,8,2\n120,9,3\n", {}, 4, [2, 3]),
        ("time_s,rps,arrival_cv\n0,1,-1\n60,1,inf\n120,1,high\n180,1,2\n", {}, 240, [NAN, NAN, NAN, 2]),
    ],
)
def test_the_column_gives_each_bin_a_cv_and_is_not_load(read, contents, keys, total, cvs):
    trace = read(contents, **keys)
    assert trace.total_arrivals == pytest.approx(total)
    np.testing.assert_allclose(trace.arrival_cvs, cvs)
    assert trace.summary["arrival_cv"] == pytest.approx(np.nanmedian(cvs), abs=1e-3)


@pytest.mark.parametrize(
    ("contents", "keys", "message"),
    [
        (RATES, {"arrival_cv_column": "cv"}, "set workload.arrival_cv_column"),
        (RATES, {"arrival_cv_column": 0}, "cannot hold both"),
        (RATES, {"value_column": "arrival_cv"}, "cannot hold both"),
        ("time_s,arrival_cv\n0,1\n60,2\n", {}, "no column holds their load"),
    ],
)
def test_a_wrong_column_is_refused(read, contents, keys, message):
    with pytest.raises(GpusimError, match=message):
        read(contents, **keys)


def test_a_pooled_test_row_does_not_move_the_fit_part(read):
    def dispersion(late_cv):
        rows = "".join(f"{60 * row},1,{2 if row < 7 else late_cv}\n" for row in range(10))
        trace = read("time_s,rps,arrival_cv\n" + rows, bin_s=300)
        workload, env = Workload(trace.settings, trace), EnvSettings(step_s=60)
        return with_bursts(build_timeline(workload, env), workload, 60)[0].dispersion

    np.testing.assert_allclose([dispersion(2)[:7], dispersion(9)[:7]], 4)
    assert dispersion(9)[-1] > 4


def test_the_digest_covers_the_column_only_where_it_is_used(read):
    def digest(contents, *overrides):
        trace = read(contents, gaps="zero")
        return gpusim.make_env("inference", 1, "cpu", overrides=overrides, workload=trace).spec.trace_digest

    plain, changed = "time_s,rps\n0,1\n60,3\n120,0\n240,2\n300,2\n", RATES.replace("0,1,2", "0,1,3")
    assert digest(RATES) != digest(changed)
    assert digest(RATES, "workload.arrival_cv=1") == digest(plain) == read(plain).digest


@pytest.mark.parametrize("cv", [0.5, 1, 2, 4])
@pytest.mark.parametrize(("rate", "tick_s"), [(0.5, 1e-6), (0.5, 1), (8, 1), (1, 30)])
def test_a_log_s_cv_is_measured_under_a_swing_and_with_coarse_times(read, cv, rate, tick_s):
    grid = np.linspace(0, 60_000 / rate, 2000)
    expected = rate * (grid - 0.6 * DAY_S / (2 * np.pi) * (np.cos(2 * np.pi * grid / DAY_S) - 1))
    arrivals = np.random.default_rng(0).gamma(cv**-2, cv**2, 100_000).cumsum()
    times = np.interp(arrivals[arrivals < expected[-1]], expected, grid) // tick_s * tick_s
    assert read("time_s\n" + "\n".join(map(str, times.tolist()))).summary["arrival_cv"] == pytest.approx(cv, rel=0.1)


def test_an_outage_is_no_burst_and_a_short_log_has_no_cv(read):
    times = np.random.default_rng(0).exponential(1, 4000).cumsum()
    times[2010:] += 5000
    assert read("time_s\n" + "\n".join(map(str, times))).summary["arrival_cv"] == pytest.approx(1, rel=0.05)
    assert read("time_s\n0\n3\n4\n").summary["arrival_cv"] is None
