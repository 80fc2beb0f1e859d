import functools
import itertools
import json
import re
import time
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch.onnx._internal.exporter._registration import ONNXRegistry

import gpusim
from gpusim.storage.checkpoints import load_checkpoint

DOCS = Path(__file__).parents[1] / "docs" / "how-to" / "export.md"
QUICK = (
    "device=cpu",
    "env.num_envs=50",
    "agent.hidden=[16]",
    "eval.episodes=16",
    "train.total_steps=500",
    "train.log_lines=1",
    "policies=[]",
)
FLEET = ("workload.days=0.3", "env.max_steps=30")
GRU = ("agent.encoder=gru", "agent.gru_updates=1")
BRIEF_SCORING = ("eval.draws=1", "eval.warm_up_s=0", "workload.test_days=0.01")
SUPPLY = ("env.reserved_gpus=8", "env.reserved_hour_price=1", "env.spot_share=0.5", "env.spot_hour_price=1")
SUPPLY += ("env.gpus_per_node=4", "env.node_start_s=30", "env.node_idle_s=60")


@pytest.fixture(scope="module", autouse=True)
def operators_listed_once():
    """Torch reads the source of every ONNX operator anew for each export, which takes a sixth of its time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


def export(cli, env, agent, *overrides):
    extra = ["train.demonstrations=file.npz"] * (agent == "bc")
    if extra:
        cli("record", "record.steps=2", "out=file.npz")
    if FLEET[0] in overrides:
        extra += BRIEF_SCORING
    if "agent.encoder=cnn" in overrides:
        extra.append("agent.batch_size=16")
    if agent == "bptt":
        extra += ("agent.window=1", "agent.tail=1", "compile=false")
    cli.summary("train", *QUICK, f"env={env}", f"agent={agent}", *overrides, *extra)
    saved = load_checkpoint("run")  # a barely trained policy does one thing everywhere, which would prove little
    generator = torch.Generator().manual_seed(0)
    for weight in (*saved["policy"]["weights"].values(), *saved["policy"].get("gru", {}).get("weights", {}).values()):
        weight.normal_(0, 0.3, generator=generator)
    torch.save(saved, "run/checkpoint.pt")
    assert cli("export", "run=run").code == 0


@pytest.mark.parametrize(
    "case",
    [
        ("hard", "dqn"),
        ("easy", "pg", "env.cold_start_s=2", "env.job_arrival_rate={low:1,high:20}"),
        ("surge_hidden", "ppo", *GRU, "env.max_steps=8", "env.max_gpus=200"),
        ("tide", "td3", "agent.anchor=false"),
        ("inference", "td3", *FLEET, "env.initial_budget=9", "workload.duration_s={low:1,high:5}"),
        ("batch", "sac", *FLEET, *GRU),
        ("llm", "bptt", *FLEET, "env.job_arrival_rate=2000"),
        ("inference", "bptt", *FLEET, *SUPPLY),
        ("inference", "dqn", *FLEET, "agent.encoder=cnn"),
    ],
    ids=lambda case: " ".join(case[:2]),
)
def test_onnxruntime_gives_the_live_actions_on_1000_visited_states(cli, case):
    export(cli, *case)
    session, policy = onnxruntime.InferenceSession("run/policy.onnx"), gpusim.load_policy("run")
    names = json.loads(session.get_modelmeta().custom_metadata_map["inputs"])
    env = gpusim.make_env(case[0], 50, "cpu", 1, [each for each in case[2:] if not each.startswith("agent.")])
    obs, sizes = env.reset(), set()
    memory = {each.name: np.zeros((50, *each.shape[1:])) for each in session.get_inputs() if len(each.shape) > 1}
    for _ in range(20):
        inputs = {name: np.asarray(memory[name] if name in memory else obs[name], np.float32) for name in names}
        wanted, *memories = session.run(None, inputs)
        assert wanted.tolist() == (obs["active_gpus"] + policy(obs)).tolist()
        memory, sizes = dict(zip(memory, memories, strict=True)), sizes | set(wanted.tolist())
        obs = env.step(policy(obs))[0]
    assert len(sizes) > 5
    limits = env.spec.model.supply.min_gpus, env.spec.model.supply.max_gpus
    for name, bad in itertools.product(names, (np.nan, np.inf, -1e30, 3e38)):
        wanted, *memories = session.run(None, inputs | {name: np.full_like(inputs[name], bad)})
        assert limits[0] <= wanted.min() and wanted.max() <= limits[1]
        assert all(np.isfinite(each).all() for each in memories)
        if name not in memory and (name != "current_budget" or not np.isfinite(bad)):
            assert all(np.array_equal(new, inputs[kept]) for kept, new in zip(memory, memories, strict=True))
            if name != "active_gpus" and "active_gpus" in names:
                assert wanted.tolist() == inputs["active_gpus"].tolist()
    assert b"gpusim/" not in Path("run/policy.onnx").read_bytes()
    assert "already exists" in cli.error("export", "run=run")


@pytest.mark.parametrize(
    "case",
    [("medium", "bc"), ("easy", "mbmpo", "agent.repeats=1", "agent.outer_steps=1", "agent.model_hidden=[]")],
    ids=lambda case: " ".join(case[:2]),
)
def test_the_other_agents_export_their_live_actions(cli, unconverted_exports, case):
    """Their views and their kinds of network are among those that the test above converts to ONNX."""
    export(cli, *case)
    (metadata,) = (each.value for each in onnx.load("run/policy.onnx").metadata_props if each.key == "inputs")
    policy, env = gpusim.load_policy("run"), gpusim.make_env(case[0], 50, "cpu", 1)
    obs, sizes = env.reset(), set()
    for _ in range(20):
        (wanted,) = unconverted_exports[0]({name: np.asarray(obs[name], np.float32) for name in json.loads(metadata)})
        assert wanted.tolist() == (obs["active_gpus"] + policy(obs)).tolist()
        obs, sizes = env.step(policy(obs))[0], sizes | set(wanted.tolist())
    assert len(sizes) > 5


def test_the_documented_control_loop_follows_the_load(cli, monkeypatch):
    export(cli, "inference", "dqn", *FLEET)
    namespace, arrivals, sizes = {}, iter([1200] * 3 + [12_000] * 20), []
    exec(re.search(r"```python\n(.*?)```", DOCS.read_text(), re.DOTALL)[1], namespace)
    monkeypatch.setattr(time, "sleep", lambda seconds: None)

    def measure():
        return {"active_gpus": 12, "ready_gpus": 12, "waiting_slots": 0, "incoming_jobs": next(arrivals)}

    with pytest.raises(StopIteration):
        namespace["control"]("run/policy.onnx", measure, sizes.append)
    assert 10 - 6 <= sizes[0] <= 10 + 9  # the load is 10 GPUs and then 100, and the action reaches this far around it
    assert 100 - 37 <= sizes[-1] <= 100 + 58
