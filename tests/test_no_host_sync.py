"""On the meta device, reading a value raises. The modes below also reject CPU tensors and what would sync on CUDA."""

import random

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpusim.autoscalers.catalogue import build
from gpusim.evaluation.rollout import EVERYTHING, _first_carry, _scan_for, _Tally
from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.learners import build_learner
from tests.autoscalers.random_settings import SYSTEMS, random_settings
from tests.helpers import problem

POINTWISE_RESULTS = {}


def on_meta(function, args, kwargs):
    """Run a pointwise operation once for each layout of its arguments. Torch's meta kernels are slow Python."""
    if torch.Tag.pointwise not in function.tags or function._schema.is_mutable or len(function._schema.returns) != 1:
        return function(*args, **kwargs)
    key = function, *kwargs, *map(layout, (*args, *kwargs.values()))
    if key not in POINTWISE_RESULTS:
        POINTWISE_RESULTS[key] = layout(function(*args, **kwargs))
    shape, strides, dtype, device = POINTWISE_RESULTS[key]
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def layout(value):
    return (value.shape, value.stride(), value.dtype, value.device) if torch.is_tensor(value) else repr(value)


class OnlyOnDevice(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "index_put" in str(function) or function is torch.ops.aten.index.Tensor:
            assert not any(index is not None and index.dtype == torch.bool for index in args[1]), "boolean mask"
        # Fused Adam has no meta kernel. It works in place, so checking its arguments is enough.
        result = None if "_fused_adam_" in str(function) else on_meta(function, args, kwargs or {})
        for value in tree_leaves((args, kwargs, result)):
            assert not (isinstance(value, torch.Tensor) and value.is_cpu), f"CPU tensor in {function}"
        return result


class NoTensorsFromTheHost(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        assert function not in (torch.tensor, torch.as_tensor, torch.Tensor.new_tensor), "copy from the host"
        return function(*args, **(kwargs or {}))


def learner_on(device, *overrides):
    built = problem(f"device={device}", "env.num_envs=8", "buffer.capacity=4", "agent.n_steps=3", *overrides)
    env = built.make_env()
    return env, build_learner(AgentEnv.of(env, built.settings.agent), built.settings)


SUPPLY = ["env.reserved_gpus=8", "env.reserved_hour_price=1", "env.spot_share=0.5", "env.spot_hour_price=1"]
SUPPLY += ["env.spot_fallback=true", "env.gpus_per_node=4", "env.node_start_s=30", "env.node_idle_s=60"]
MISHAPS = ["env.timeout_s=20", "env.retries=1", "env.replica_mtbf_s=600", "workload.arrival_cv=2"]
CASES = [
    ["agent=dqn"],
    ["agent=td3", "env.sampler=table"],
    ["agent=sac"],
    ["agent=dqn", "env.job_arrival_rate={low:1,high:9}", "env.max_steps={low:2,high:5}"],
    ["agent=dqn", "env=inference", "workload.durations=lognormal", "env.queue_limit=50", "env.initial_budget=10"],
    ["agent=dqn", "env=inference", *MISHAPS, "env.cold_start_s={low:0,high:60}"],
    ["agent=dqn", "env=batch"],
    ["agent=dqn", "env=batch", *SUPPLY],
    ["agent=dqn", "env=llm", *SUPPLY],
    ["agent=dqn", "env=llm", "env.metric_delay_s=15", "workload.prefix_hit_rate=0.5"],
    ["agent=sac", "agent.encoder=cnn"],
    ["agent=dqn", "buffer=prioritized", "env=surge", "env.cold_start_s={low:1,high:3}"],
    ["agent=td3", "buffer=prioritized", "env=tide", "env.sampler=table", "agent.anchor=false"],
    ["agent=sac", "buffer=prioritized", "env=tide", "env.regime_visible=false"],
]


@pytest.mark.parametrize("overrides", CASES, ids=" ".join)
def test_step_add_sample_and_update_stay_on_the_device(overrides):
    _, learner = learner_on("meta", *overrides)
    with NoTensorsFromTheHost(), OnlyOnDevice():
        for progress in (0.0, 0.1, 0.2, 0.3, 0.4, 0.5):
            learner.advance(progress)
        learner.buffer.sample(4)
        learner.buffer.sample_sequences(4, 3)
    assert learner.agent.updates > 0


def test_a_recurrent_agent_stays_on_the_device():
    built = problem("device=meta", "env=tide_hidden", "env.num_envs=8", "buffer.capacity=4")
    learner = build_learner(AgentEnv.of(built.make_env(for_user=True), built.settings.agent), built.settings)
    with NoTensorsFromTheHost(), OnlyOnDevice():
        for progress in (0.0, 0.5):
            learner.advance(progress)
    assert learner.updates > 0 and learner.learner.agent.updates > 0


@pytest.mark.parametrize("env", ["inference", "llm"])
def test_back_propagation_through_the_fluid_stays_on_the_device(env):
    built = problem(
        f"env={env}", "device=meta", "env.num_envs=8", "env.cold_start_s=15", "agent.window=1", "agent.tail=1"
    )
    learner = build_learner(AgentEnv.of(built.make_env(), built.settings.agent), built.settings)
    with NoTensorsFromTheHost(), OnlyOnDevice():
        assert learner.advance(0.5) == 8 * 8


@pytest.mark.parametrize(
    "overrides",
    [["env=tide_hidden", "slo.p95_wait_s=2"], ["env=llm", "slo.p95_ttft_s=1", "env.cold_start_s={low:0,high:60}"]],
    ids=" ".join,
)
def test_the_critics_features_and_the_cost_stay_on_the_device(overrides):
    env = problem("device=meta", "env.num_envs=8", *overrides).make_env(for_user=True)
    with NoTensorsFromTheHost(), OnlyOnDevice():
        for _ in range(2):
            obs, *_, extras = env.step(env.episode_length_buf)
    assert obs["critic"].is_meta and extras["cost"].is_meta


def test_many_traces_and_fleets_stay_on_the_device(tmp_path):
    for rate in (1, 2, 3):
        (tmp_path / f"{rate}.csv").write_text("time_s,rps\n" + "".join(f"{60 * row},{rate}\n" for row in range(9)))
    ranges = "workload.scale={low:1,high:2}", "workload.duration_s={low:1,high:2}"
    env = problem("env=inference", "device=meta", "env.num_envs=8", f"workload.paths={tmp_path}", *ranges).make_env()
    with NoTensorsFromTheHost(), OnlyOnDevice():
        obs, *_ = env.step(env.episode_length_buf)
    assert obs["duration_steps"].is_meta


@pytest.mark.parametrize("system", SYSTEMS)
def test_autoscalers_stay_on_the_device(system):
    built = problem("env=inference", "device=meta", "env.num_envs=8", "env.step_s=5")
    env, rng = built.make_env(), random.Random(0)
    policy = build([random_settings(system, rng) for _ in range(8)], built.spec, shape=(8,))
    obs = env.reset()
    with NoTensorsFromTheHost(), OnlyOnDevice():
        for _ in range(2):
            obs, *_ = env.step(policy(obs))
    assert obs["active_gpus"].is_meta


def scan_piece(device, system, *overrides):
    """-> a function that scans a piece of the load for a batch of candidates, and tallies what it recorded."""
    small = ("env=inference", "workload.days=0.1", "slo.p95_wait_s=20", "eval.draws=2")
    scenario, rng = problem(f"device={device}", *small, *overrides).scored, random.Random(0)
    policy = build([random_settings(system, rng) for _ in range(8)], scenario.spec)
    scan, carry = (each(scenario, policy, EVERYTHING, (8, 2)) for each in (_scan_for, _first_carry))
    scan.budget.expect(1e6)
    arrivals = scenario.arrivals.at(slice(4 if device == "meta" else 65))
    return lambda: _Tally(scenario, EVERYTHING, carry.running).add(
        scan(carry, (policy.settings, scenario.params), arrivals, (8, 2))[1], arrivals
    )


@pytest.mark.parametrize(
    ("system", "env"), [*((each, "inference") for each in SYSTEMS), ("hpa", "batch"), ("keda", "llm")]
)
def test_the_scan_and_its_tallies_stay_on_the_device(system, env):
    run = scan_piece("meta", system, f"env={env}", *["slo.p95_ttft_s=1", "slo.p95_tpot_s=1"] * (env == "llm"))
    with NoTensorsFromTheHost(), OnlyOnDevice():
        run()


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, True])
def test_the_scan_never_synchronises_on_cuda(compiled):
    run = scan_piece("cuda", "hpa", f"compile={compiled}")
    for _ in range(3):  # compiling and capturing may synchronise
        run()
    torch.cuda.set_sync_debug_mode("error")
    try:
        run()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x.sum().item(),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x + torch.ones(()),
        lambda x: torch.tensor(1.0, device="meta"),
    ],
)
def test_the_check_catches_faults(fault):
    values = torch.zeros(3, device="meta")
    with pytest.raises((AssertionError, RuntimeError, NotImplementedError)), NoTensorsFromTheHost(), OnlyOnDevice():
        fault(values)


@pytest.mark.cuda
@pytest.mark.parametrize("compiled", [False, "auto"])
@pytest.mark.parametrize("overrides", CASES, ids=" ".join)
def test_cuda_never_synchronises(overrides, compiled, caplog):
    env, learner = learner_on("cuda", f"compile={compiled}", *overrides)
    assert {each.generator.device.type for each in (env._source, learner.buffer, learner.agent)} == {"cuda"}
    for _ in range(12):  # compiling and capturing may synchronise
        learner.advance(0.5)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(12):
            learner.advance(0.5)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert learner.metrics()["loss"].isfinite() and "eagerly" not in caplog.text
