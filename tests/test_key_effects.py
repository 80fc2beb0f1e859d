"""Every key that describes a fleet or its load either changes the env, or is refused."""

import dataclasses
import functools

import numpy as np
import pytest
import torch

import gpusim
from gpusim.commands.config import compose, validate
from gpusim.commands.config.earlier import put
from gpusim.commands.config.effects import EFFORT, NEEDS, READERS, _matches, require_effect
from gpusim.commands.config.messages import all_keys
from gpusim.evaluation.problem import Problem
from gpusim.settings.workload import READING_KEYS
from gpusim.storage.folders import plain_settings
from tests.helpers import PRESETS

OTHER_VALUES = {
    "env.regime_rates": [1, 2, 3, 4, 5],
    "env.regime_transitions": [[1]],
    "env.regime_visible": False,
    "env.window_s": 3000,
    "env.spot_fallback": True,
    "env.spot_share": 0.5,
    "env.profile": "llama-70b",
    "env.prefix_caching": False,
    "workload.prefix_hit_rate": 0.5,
    "workload.durations": "exponential",
    "workload.job_gpus": [3],
    "workload.daily_swing": 0.1,
    "workload.weekend_dip": 0.1,
    "workload.test_days": 0.02,
}
NAMES = {"env.preset", "env.kind", "workload.kind", "workload.plugin", "workload.path", "env.spot_trace.path"}
NAMES |= {"workload.paths"}
KEYS = [key for key in dict.fromkeys(all_keys()) if _matches(key, "env.* workload.*") and not _matches(key, EFFORT)]
CASES = [(preset, None) for preset in PRESETS if not preset.endswith("_hidden")]
CASES += [("inference", shape) for shape in ("poisson", "bursts", "steps", "spikes", "trace")] + [("easy", "bursts")]


def contents(value):
    """Return every number that an object holds, apart from the settings that it was built from."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return hash(np.asarray(value).tobytes())
    if isinstance(value, dict):
        return [contents(each) for name, each in value.items() if name not in ("workload", "notes", "drop_wait")]
    if isinstance(value, tuple | list):
        return list(map(contents, value))
    if dataclasses.is_dataclass(value):
        return contents(vars(value))
    return value if isinstance(value, int | float | str | None) else None


@pytest.mark.parametrize(("preset", "shape"), CASES)
def test_a_key_changes_the_env_or_is_refused(preset, shape, tmp_path, monkeypatch):
    for module in ("sizes", "tokens"):
        monkeypatch.setattr(f"gpusim.workloads.{module}.POOL", 64)
    (tmp_path / "load.csv").write_text("time_s,rps\n" + "".join(f"{600 * row},{5 + row % 3}\n" for row in range(60)))
    load = {None: [], "trace": [f"workload.path={tmp_path / 'load.csv'}"]}.get(shape, [f"workload={shape}"])
    base = compose([f"env={preset}", "device=cpu", *load])
    problem, silent, accepted = Problem.of(base), [], 0
    before = contents(problem.spec)
    for key in set(KEYS) - NAMES - {f"workload.{each}" for each in READING_KEYS if shape == "trace"}:
        old = functools.reduce(getattr, key.split("."), base)
        put(plain := plain_settings(base), key, value := OTHER_VALUES[key] if key in OTHER_VALUES else (old or 2) + 3)
        try:
            require_effect("make_env", {key: value}, [changed := validate(plain)])
            after = contents(Problem.of(changed, problem.spec.workload).spec)
        except gpusim.GpusimError:
            continue
        accepted += 1
        silent += [key] * (after == before)
    assert not silent and accepted > 8


def test_every_key_has_its_readers_and_every_pattern_a_key():
    keys = [*all_keys(), "env", "workload", "agent", "buffer", "plugins", "plugins.own"]
    assert [key for key in keys if not _matches(key, " ".join([EFFORT, *READERS]))] == []
    patterns = " ".join([*READERS, *(need.keys + " " + need.switch for need in NEEDS)]).split()
    assert [pattern for pattern in patterns if not any(_matches(key, pattern) for key in keys)] == []


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("compare env=easy train.total_steps=5", "it is for train, and not for compare"),
        ("train env=easy agent=ppo buffer.capacity=9", "off-policy"),
        ("tune tune.margin=0.2", "with an SLO"),
        ("compare env=inference policies=[hpa] rules.kpa.window=30", "kpa is not among the policies"),
        ("compare --multirun env=easy,hard workload.tokens_in=5,6", "on env=llm"),
        ("compare env=inference env.spot_hour_price=1", "with env.spot_share"),
    ],
)
def test_commands_refuse_a_key_that_changes_nothing(cli, arguments, cause):
    assert cause in cli.error(*arguments.split())


def test_a_key_may_serve_only_some_jobs_of_a_sweep_or_be_switched_off_on_purpose():
    jobs = [compose([f"env={name}", "workload.tokens_in=5"]) for name in ("inference", "llm")]
    require_effect("compare", {"workload.tokens_in": 5}, jobs)
    env = gpusim.make_env("inference", 1, overrides=["env.spot_hour_price=1", "env.spot_share=0"])
    assert "spot_gpus" not in env.reset()


def test_a_trace_refuses_another_arrival_rate(tmp_path):
    (tmp_path / "load.csv").write_text("time_s,rps\n0,20\n60,20\n120,20\n")
    with pytest.raises(gpusim.GpusimError, match=r"workload\.scale"):
        gpusim.make_env("inference", overrides=[f"workload.path={tmp_path}/load.csv", "env.job_arrival_rate=[1,9]"])


@pytest.mark.parametrize("override", ["eval.seed=3", "rules.static.gpus=3", "agent.discount=0.5", "split=all"])
def test_adapters_refuse_the_keys_of_scoring_and_training(override):
    adapters = [pytest.importorskip(f"gpusim.adapters.{name}") for name in ("gymnasium", "torchrl")]
    with pytest.raises(gpusim.GpusimError, match="not for adapters"):
        adapters[0].GymEnv("easy", overrides=[override])
    with pytest.raises(gpusim.GpusimError, match="not for adapters"):
        adapters[1].TorchRLEnv(gpusim.make_env("easy", 1, overrides=[override]))


def test_an_agent_env_follows_the_overrides_unless_a_keyword_is_given():
    env = gpusim.make_env("inference", 1, overrides=["agent.anchor=false", "agent.discount=0.5"])
    assert gpusim.AgentEnv(env).codec.sizes and gpusim.AgentEnv(env).discount == 0.5
    assert gpusim.AgentEnv(env, anchor=True).codec.sizes is None
