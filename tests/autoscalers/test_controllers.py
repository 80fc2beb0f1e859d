import random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from gpusim.autoscalers.catalogue import build
from gpusim.settings.rules import QueueSettings
from tests.autoscalers import scalar
from tests.autoscalers.random_settings import SYSTEMS, random_settings
from tests.helpers import problem

SCALARS = {
    "hpa": scalar.ScalarHpa,
    "keda": scalar.ScalarKeda,
    "kpa": scalar.ScalarKpa,
    "ray_serve": scalar.ScalarRayServe,
    "predictive": scalar.ScalarPredictive,
}
CLUSTERS, STEPS = 48, 140


def fleet_and_policy(system, step_s, device):
    built = problem(
        *("env=inference", "workload=poisson", "workload.days=0.2", "env.job_arrival_rate=20", "env.cold_start_s=30"),
        *(
            f"env.step_s={step_s}",
            f"env.num_envs={CLUSTERS}",
            f"env.max_steps={STEPS}",
            f"device={device}",
            "env.min_gpus=0",
            "env.max_gpus=64",
        ),
    )
    rng = random.Random(step_s)
    settings = [random_settings(system, rng) for _ in range(CLUSTERS)]
    return (
        built.make_env(),
        settings,
        build(settings, built.spec, shape=(CLUSTERS,)),
    )


@pytest.mark.parametrize("step_s", [5, 15, 30])
@pytest.mark.parametrize("system", SYSTEMS)
@torch.inference_mode()
def test_a_batch_of_different_settings_equals_the_scalar_version(system, step_s, device):
    env, settings, policy = fleet_and_policy(system, step_s, device)
    obs, rng, sizes = env.reset(), np.random.default_rng(0), set()
    for time in range(STEPS + 20):  # This reaches a second episode, which must start with a clean memory.
        if time % STEPS == 0:
            scalars = [SCALARS[system](each, step_s) for each in settings]
        if time % 35 == 0:
            rates = rng.choice([0, 0, 3, 40, 150], CLUSTERS)
        wanted = (obs["active_gpus"] + policy(obs)).tolist()
        columns = (
            obs[key].tolist() for key in ("active_gpus", "ready_gpus", "waiting_slots", "busy_slots", "incoming_jobs")
        )
        for index, (current, ready, waiting, running, arrived) in enumerate(zip(*columns, strict=True)):
            signals = {"waiting": waiting, "running": running, "concurrency": waiting + running}
            signals |= {"arrival_rate": arrived / step_s, "utilisation": running * (100 / 16)}
            assert wanted[index] == scalars[index](time % STEPS * step_s, current, ready, signals), (
                time,
                settings[index],
            )
        sizes |= set(wanted)
        obs, *_ = env.step(
            torch.tensor(wanted, device=device) - obs["active_gpus"], arrivals=torch.tensor(rng.poisson(rates * step_s))
        )
    assert len(sizes) > 15
    assert (0 in sizes) == (system != "hpa")


class NoDivisionByNumbers(TorchDispatchMode):
    """This mode refuses division by a plain number. CUDA would use the reciprocal, and ceil(21 / 7) would be 4."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket is not torch.ops.aten.div or torch.is_tensor(args[1]), "division by a number"
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("system", [*SYSTEMS, "queue"])
def test_no_rule_divides_by_a_plain_number(system):
    env, _, policy = fleet_and_policy("hpa" if system == "queue" else system, 15, "cpu")
    if system == "queue":
        policy = build([QueueSettings(extra_gpus=1)], env.spec)
    obs = env.reset()
    with NoDivisionByNumbers():
        assert policy(obs).shape == (CLUSTERS,)
        with pytest.raises(AssertionError, match="division"):
            obs["queue_size"] / 7
