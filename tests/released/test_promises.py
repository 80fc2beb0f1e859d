"""What a release offered keeps working, and what it stored keeps opening."""

import json
import re
from pathlib import Path

import onnx
import onnxruntime
import pytest
import torch
import yaml

import gpusim.cli
from gpusim.commands.config.messages import all_keys
from tests.helpers import without
from tests.released import cases

ANSWERS = json.loads((cases.RELEASES[-1] / "answers.json").read_text())
REMOVED_KEYS = {"objective_p95_wait_s"}  # The changelog gives the upgrade step for each.
# The changelog says that the LLM fluid model's latencies were corrected. Its costs and its event simulation stay exact.
CORRECTED = re.compile(r"llm\.policies\.\w+\.(\w*(ttft|tpot|wait)\w*|late_share)")
FOLLOWS_CORRECTED = re.compile(r"llm\.policies\.\w+\.(return_\w+|gap_to_bound|utilisation|kv_usage)")
# The changelog says that the search changed. Its results keep their keys, and must be about as good.
SEARCHED = re.compile(r".*\.(tuning\.\w+|policies\.\w+_tuned|recommended)\..*|.*\.ties")


@pytest.fixture
def stored(cli):
    cases.copy_stored(".")
    return cli


def assert_still_holds(new, old, where):
    """Keys may be added. Sentences may be reworded, and so may a manifest's comments."""
    if SEARCHED.fullmatch(where) and not isinstance(old, dict):
        if where.endswith("_tuned.return_mean"):
            assert new >= old - 0.15 * abs(old), where
    elif where.endswith(".yaml"):
        assert yaml.safe_load(new) == yaml.safe_load(old), where
    elif isinstance(old, dict):
        for key in old.keys() - REMOVED_KEYS:
            assert key in new, f"{where}.{key} is gone"
            if key not in ("version", "gpusim", "verdict", "warnings") or "." in where:
                assert_still_holds(new[key], old[key], f"{where}.{key}")
    elif isinstance(old, list):
        assert len(new) == len(old), where
        for index, pair in enumerate(zip(new, old, strict=True)):
            assert_still_holds(*pair, f"{where}[{index}]")
    else:
        rounding = 1e-6 if "ttft" in where or "tpot" in where else 1e-9  # Token latencies are tallied in float32.
        rounding = 0.15 if CORRECTED.fullmatch(where) else 1e-4 if FOLLOWS_CORRECTED.fullmatch(where) else rounding
        assert new == (pytest.approx(old, rel=rounding, abs=1e-9) if isinstance(old, float) else old), where


def test_every_name_parameter_command_and_key_remains():
    signatures = cases.signatures()
    for name, parameters in ANSWERS["signatures"].items():
        assert signatures[name][: len(parameters)] == parameters, name
    assert set(ANSWERS["commands"]) <= set(gpusim.cli.COMMANDS)
    assert set(ANSWERS["config_keys"]) <= set(all_keys())
    for env, types in ANSWERS["observations"].items():
        assert types.items() <= cases.observation_types(env).items()


@pytest.mark.parametrize("case", ANSWERS["episodes"])
def test_classic_episodes_are_the_same_bit_for_bit(case):
    assert cases.episode_digest(*case.split()) == ANSWERS["episodes"][case]


@pytest.mark.parametrize("name", ANSWERS["summaries"])
def test_commands_give_the_same_metrics(stored, name):
    summary = stored.summary(*cases.COMMANDS[name], *cases.as_released(cases.COMMANDS[name]), *cases.COMMON)
    del summary["task"]["version"], ANSWERS["summaries"][name]["task"]["version"]
    summary["task"]["name"] = summary["task"]["name"] or summary["task"]["preset"]  # The changelog gives this step.
    assert_still_holds(summary, ANSWERS["summaries"][name], name)


def test_a_stored_tune_run_gives_its_fleet_and_its_manifest_to_compare(stored):
    summary = stored.summary("compare", "run=tune", "policies=[tune/hpa.yaml]", "eval.replay=false")
    then = json.loads(Path("tune", "summary.json").read_text())["policies"]["hpa_tuned"]
    assert summary["policies"]["tune/hpa.yaml"]["cost"] == pytest.approx(then["cost"])


@pytest.mark.parametrize("name", ANSWERS["runs"])
def test_a_stored_run_acts_the_same_and_resumes(stored, name):
    assert cases.fleet_sizes(name) == ANSWERS["runs"][name]["fleet_sizes"]
    before = json.loads(Path(name, "summary.json").read_text())
    brief = ["eval.warm_up_s=0"] * (before["scored"]["per"] == "span")
    after = stored.summary("train", f"resume={name}", f"train.total_steps={2 * before['steps']}", *brief)
    assert before.keys() - REMOVED_KEYS <= after.keys()
    rel = 2e-3 if "llm" in name else 1e-4  # The corrected latencies move the rewards a little.
    assert cases.weight_sums("run") == pytest.approx(ANSWERS["runs"][name]["resumed_weights"], rel=rel)


def exported_again(stored, name):
    """Export a stored run, and return random inputs and what the stored file answers to them."""
    assert stored("export", f"run={name}", "out=new.onnx").code == 0
    old = onnxruntime.InferenceSession(f"{name}/policy.onnx")
    metadata = {each.key: each.value for each in onnx.load("new.onnx").metadata_props}
    assert old.get_modelmeta().custom_metadata_map.items() <= metadata.items()
    generator = torch.Generator().manual_seed(0)
    inputs = {
        each.name: torch.randint(1, 20, (64, *each.shape[1:]), generator=generator).float().numpy()
        for each in old.get_inputs()
    }
    return inputs, old.run(None, inputs)


@pytest.mark.parametrize("name", cases.EXPORTED)
def test_a_stored_run_exports_the_same_function(stored, unconverted_exports, name):
    inputs, answers = exported_again(stored, name)
    torch.testing.assert_close([each.detach().numpy() for each in unconverted_exports[0](inputs)], answers)


def test_a_new_file_can_take_the_place_of_a_stored_one(stored):
    inputs, answers = exported_again(stored, "td3-cnn")  # It has the most kinds of input and output.
    torch.testing.assert_close(onnxruntime.InferenceSession("new.onnx").run(None, inputs), answers)


@pytest.mark.parametrize("name", ANSWERS["rewards_after_env_state"])
def test_a_stored_env_state_continues(stored, name):
    new, old = cases.rewards_after_env_state(name), ANSWERS["rewards_after_env_state"][name]
    if name == "llm":  # The fleet shrinks until it is overloaded, and released replicas now take their queues along.
        torch.testing.assert_close(new[0], old[0], rtol=1e-3, atol=0)
    torch.testing.assert_close(new, old, **{"rtol": 0.25, "atol": 0} if name == "llm" else {})


@pytest.mark.parametrize("name", ["sac", "bptt", "inference", "llm"])
def test_a_stored_env_state_continues_on_the_real_fleet(stored, name):
    kind, overrides, _ = cases.RUNS[name]
    ideal, real = cases.make_env(name), gpusim.make_env(kind, 4, "cpu", 1, ["compile=false", *overrides])
    for env in (ideal, real):
        env.load_state_dict(torch.load(f"{name}/env.pt"))
    for key in ("time_step", "active_gpus", "ready_gpus", "incoming_jobs", "busy_slots", "load_averages"):
        assert torch.equal(real.get_observations()[key], ideal.get_observations()[key]), key
    assert real.step(torch.ones(4))[1].isfinite().all()


def test_a_stored_demonstration_file_trains_the_same_policy(stored):
    stored.summary(*without(cases.train_arguments("bc"), "buffer."))
    assert cases.weight_sums("run") == pytest.approx(cases.weight_sums("bc"), rel=1e-4)
