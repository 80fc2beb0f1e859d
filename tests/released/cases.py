"""What a release is asked to do. `record.py` stores its answers, and the tests ask today's code the same."""

import hashlib
import importlib
import inspect
import shutil
from pathlib import Path

import torch

import gpusim
from tests.helpers import IDEAL, without

RELEASES = [Path(__file__).parents[1] / "data" / f"release-{name}" for name in ("0.1.0", "007ae58")]
SMALL = ("device=cpu", "env.num_envs=4", "agent.hidden=[8]", "buffer.capacity=8", "train.log_lines=1")
SMALL += ("eval.episodes=16", "eval.draws=1", "policies=[]")
FLEET = ("workload.days=0.1", "env.max_steps=30")
RESERVED = ("env.reserved_hour_price=1.5",)
REPLAY = ("agent.batch_size=16", "train.total_steps=80")

# A run for each family of agent and kind of env: the env, the env's overrides, and the agent's.
RUNS = {
    "dqn": ("hard", ["env.sampler=table"], ["agent=dqn", *REPLAY]),
    "dqn-trace": ("easy", ["workload.path=requests.csv", "env.max_steps=20"], ["agent=dqn", *REPLAY]),
    "td3-cnn": ("inference", [*FLEET, "env.initial_budget=9"], ["agent=td3", "agent.encoder=cnn", *REPLAY]),
    "sac": ("batch", ["workload.days=0.5", "env.max_gpus=32"], ["agent=sac", *REPLAY]),
    "ppo": (
        "medium",
        ["env.cold_start_s=2", "env.job_arrival_rate={low:2,high:9}"],
        ["agent=ppo", "train.total_steps=128"],
    ),
    "pg": ("batch", ["workload.days=0.5", "env.max_steps=12"], ["agent=pg", "train.total_steps=96"]),
    "mbmpo": (
        "easy",
        ["env.max_steps=8"],
        ["agent=mbmpo", "agent.repeats=1", "agent.outer_steps=1", "agent.model_hidden=[]", "train.total_steps=32"],
    ),
    "bptt": (
        "inference",
        ["workload.path=rates.csv", "workload.duration_s=2", "workload.durations=lognormal", "env.cold_start_s=30"],
        ["agent=bptt", "agent.window=1", "agent.tail=1", "train.total_steps=96"],
    ),
    "bc": ("medium", [], ["agent=bc", "train.demonstrations=optimal.npz", "train.total_steps=1024"]),
}
# Release 007ae58 wrote these, and ae467c8 wrote those above.
NEWEST_RUNS = {
    "surge": ("surge", [], ["agent=dqn", *REPLAY]),
    "inference": (
        "inference",
        [*FLEET, "env.metric_delay_s=30", "env.gpu_hour_price={low:2,high:3}", "env.reserved_gpus=8", *RESERVED],
        ["agent=td3", *REPLAY],
    ),
    "llm": ("llm", [*FLEET, "env.profile=profile.yaml"], ["agent=sac", *REPLAY]),
    "llm-bptt": ("llm", FLEET, ["agent=bptt", "agent.window=1", "agent.tail=1", "train.total_steps=96"]),
}
RUNS |= NEWEST_RUNS
EXPORTED = ("dqn", "td3-cnn", "sac", "bptt", "surge", "inference", "llm")
WITH_ENV_STATE = ("dqn", "sac", "bptt", "surge", "inference", "llm")

RULES = "static,queue,hpa,keda,kpa,ray_serve,predictive"
COMMON = ("device=cpu", "eval.episodes=128", "eval.draws=2")
COMMANDS = {
    **{name: ("compare", f"env={name}", f"policies=[{RULES},optimal]") for name in ("easy", "medium", "hard")},
    "easy, tuned": ("compare", "env=easy", "policies=[hpa_tuned,static_tuned]", "tune.candidates=16"),
    "inference": ("compare", "env=inference", "workload=bursts", "workload.days=0.15", f"policies=[{RULES}]"),
    "inference, with limits": (
        *("compare", "env=inference", "workload=steps", "workload.days=0.15", "workload.durations=exponential"),
        *("env.queue_limit=500", "env.initial_budget=40", "slo.p95_wait_s=20", "policies=[hpa,predictive]"),
    ),
    "surge": ("compare", "env=surge", "policies=[static,queue,optimal]"),
    "llm": (
        *("compare", "env=llm", "workload.days=0.1", "env.job_arrival_rate=8", "env.metric_delay_s=30"),
        *("slo.p95_ttft_s=1", "slo.p95_tpot_s=0.05", "policies=[hpa,predictive]"),
    ),
    "purchases, with sampled hours": (
        *("compare", "workload.path=rates.csv", "workload.duration_s=2", "workload.scale=0.5", "split=all"),
        *("env=inference", "env.reserved_gpus=4", *RESERVED, "env.spot_share=0.5", "env.spot_hour_price=1"),
        *("env.gpus_per_node=2", "slo.p95_wait_s=1", "slo.every_s=600", "eval.replay_requests=1000", "policies=[kpa]"),
    ),
    "batch": ("compare", "env=batch", "workload.days=2", "slo.p95_wait_s=900", f"policies=[{RULES}]"),
    "tune": (
        *("tune", "workload.path=rates.csv", "workload.duration_s=2", "slo.p95_wait_s=5", "tune.candidates=16"),
        "policies=[hpa,static]",
    ),
}
STORED_COMMANDS = ("tune",)  # Their run folders are stored too.


def copy_stored(folder):
    """Put the files of every release in one folder."""
    for release in RELEASES:
        shutil.copytree(release, folder, dirs_exist_ok=True)


def train_arguments(name):
    env, env_overrides, agent_overrides = RUNS[name]
    return ["train", f"env={env}", *agent_overrides, *SMALL, *env_overrides]


def as_released(arguments):
    """The keys that the changelog gives for the ideal fleet, which the releases simulated."""
    if not {"env=inference", "env=llm", "env=batch", "tune"} & set(arguments):
        return []
    keys = [*IDEAL, *["eval.routing=least_busy"] * ("env=llm" in arguments), "env.gauges=mean"]
    keys += ["env.slots_per_gpu=16", "env.gpus_per_replica=1"] * ("tune" in arguments)
    return without(
        keys, *["env.gauges"] * ("env=batch" in arguments), *(each.split("=")[0] + "=" for each in arguments)
    )


def make_env(name):
    env, overrides, _ = RUNS[name]
    return gpusim.make_env(env, 4, "cpu", 1, ["compile=false", *as_released([f"env={env}", *overrides]), *overrides])


def fleet_sizes(name, steps=25):
    """[steps, clusters] that the stored policy asks for."""
    env, policy = make_env(name), gpusim.load_policy(name)
    obs, sizes = env.reset(), []
    for _ in range(steps):
        obs, _, _, extras = env.step(policy(obs))
        sizes.append(extras["final_obs"]["active_gpus"].tolist())
    return sizes


def rewards_after_env_state(name):
    env = make_env(name)
    env.load_state_dict(torch.load(f"{name}/env.pt"))
    return [env.step(-torch.ones(4))[1].tolist() for _ in range(30)]


def weight_sums(run):
    return [weight.double().abs().sum().item() for weight in gpusim.load_policy(run).parameters()]


def episode_digest(preset, sampler):
    """Of every measurement and reward over 300 steps. Features are left out: `rsqrt` differs between processors."""
    env = gpusim.make_env(preset, 16, "cpu", 3, ["compile=false", f"env.sampler={sampler}"])
    digest = hashlib.sha256()
    for actions in torch.randint(-3, 5, (300, 16), generator=torch.Generator().manual_seed(0)):
        obs, reward, done, extras = env.step(actions)
        keys = ("time_step", "active_gpus", "queue_size", "current_budget", "incoming_jobs", "busy_slots")
        seen = [each[key] for each in (obs, extras["final_obs"]) for key in keys]
        for values in (*seen, reward, done, extras["jobs_processed"], extras["total_reward"]):
            digest.update(values.contiguous().numpy().tobytes())
    return digest.hexdigest()


def observation_types(env_name):
    obs, _, _, extras = gpusim.make_env(env_name, 2, "cpu").step(torch.zeros(2))
    tensors = {key: value for key, value in {**obs, **extras}.items() if isinstance(value, torch.Tensor)}
    return {key: f"{value.dtype} {list(value.shape)}" for key, value in tensors.items()}


def signatures():
    """The parameters of every public function, class and method."""
    public = {name: getattr(gpusim, name) for name in gpusim.__all__}
    for module in map(importlib.import_module, ("gpusim.adapters.gymnasium", "gpusim.adapters.torchrl")):
        public |= {name: getattr(module, name) for name in module.__all__}
    for owner, cls in list(public.items()):
        for name, member in vars(cls).items() if inspect.isclass(cls) else ():
            if inspect.isfunction(member) and (name in ("__init__", "__call__") or not name.startswith("_")):
                public[f"{owner}.{name}"] = member
    del public["ClusterEnv.__init__"], public["Evaluator.__init__"]  # Users call make_env and make_evaluator.
    return {
        name: list(inspect.signature(each).parameters) if inspect.isfunction(each) else []
        for name, each in public.items()
    }
