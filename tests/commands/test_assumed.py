"""A fleet's settings say which of their values are guesses, and `tune` and `check` ask for what has no range."""

import pytest

import gpusim
from gpusim.commands.config import compose
from gpusim.commands.config.earlier import settings_from_earlier
from gpusim.commands.inputs import read_inputs
from gpusim.tuning.evidence import assumed

QUICK = ["device=cpu", "compile=false", "eval.draws=1"]
START, DELAY, SLOTS = "env.cold_start_s", "env.metric_delay_s", "env.slots_per_gpu"


@pytest.fixture
def rates(tmp_path):
    (tmp_path / "load.csv").write_text("time_s,rps\n" + "".join(f"{60 * row},{5 + row % 3}\n" for row in range(20)))
    return f"workload.path={tmp_path / 'load.csv'}"


def ranges(settings, workload=None):
    return set(assumed(read_inputs(settings, workload).problem)) - {"workload.arrival_cv"}


def test_only_the_times_that_nobody_gave_get_a_wide_range_and_only_on_own_traffic(rates):
    fleet = ["env=inference", *QUICK]
    assert ranges(compose([*fleet, rates])) == {START, DELAY}
    assert ranges(compose([*fleet, "workload.days=0.1"]), lambda seconds: seconds * 0 + 1) == {START, DELAY}
    assert ranges(compose([*fleet, rates, f"{START}=180"])) == {DELAY}  # This is the preset's own value.
    assert ranges(compose([*fleet, rates, f"{START}=60", f"{DELAY}=30", f"assumed=[{START}]"])) == {START}
    assert ranges(compose([*fleet, "workload.days=0.1"])) == set()


def test_an_earlier_run_passes_on_what_it_assumed(rates, tmp_path):
    (tmp_path / "fixed.yaml").write_text("apiVersion: apps/v1\nkind: Deployment\nspec: {replicas: 2}\n")
    gpusim.compare(
        "inference", [*QUICK, rates, f"current={tmp_path}/fixed.yaml", "policies=[current]"], out=tmp_path / "a"
    )
    run = f"run={tmp_path / 'a'}"
    assert ranges(settings_from_earlier([run, *QUICK])) == {START, DELAY}
    assert ranges(settings_from_earlier([run, *QUICK, f"{DELAY}=30"])) == {START}


def test_a_config_file_of_your_own_gives_what_it_changes(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "env").mkdir()
    (tmp_path / "env" / "mine.yaml").write_text("# @package _global_\ndefaults: [inference]\nenv: {slots_per_gpu: 4}\n")
    assert compose(["env=mine"], str(tmp_path)).assumed == (START,)
