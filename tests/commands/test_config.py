"""Settings that are put on a config composed earlier equal those that Hydra composes anew."""

import os
import shutil

import pytest

from gpusim import GpusimError
from gpusim.commands import config


def outcome(overrides, config_dir=None):
    try:
        return config.compose(overrides, config_dir)
    except GpusimError as error:
        return str(error)


@pytest.mark.parametrize(
    "overrides",
    [
        ["agent.stddev=0.3", "env=tide", "env.regime_rates=[1,2,3,4]", "seed=1", "seed=2"],
        ["env=inference", "agent=sac", "agent=td3", "workload.path=a (1).csv", "policies=[hpa,runs/a=1]"],
        ["buffer=prioritized", "buffer.alpha=0.1", "env.max_steps={low:2,high:5}", "env.initial_budget=null"],
        ["seed=3", "eval.seed=${seed}", "out=${a}"],
        ["env=tide", "env.regime_rates={low:1,high:2}"],
        ["rules.static={gpus:3}", "~env.max_gpus"],
        ["env.num_envs.more=1"],
        ["env.num_envs=0"],
    ],
    ids=" ".join,
)
def test_the_shortcut_gives_what_hydra_does(overrides, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)  # A config folder joins the path, which is then restored.
    assert outcome(overrides) == outcome(overrides, str(tmp_path))  # With a config folder, Hydra does all the work.


def test_a_value_does_not_outlast_its_call_and_an_edited_file_is_read_again(tmp_path, monkeypatch):
    monkeypatch.setattr(config, "CONF_DIR", shutil.copytree(config.CONF_DIR, tmp_path / "conf"))
    assert [config.compose(keys).env.max_steps for keys in (["env.max_steps=7"], [])] == [7, 100]
    path = config.CONF_DIR / "env" / "medium.yaml"
    path.write_text(path.read_text().replace("max_steps: 100", "max_steps: 9"))
    os.utime(path, (0, 0))
    assert config.compose().env.max_steps == 9
