"""Fleets as the samples that a Prometheus holds of them, and policies whose decisions depend on all that they see."""

import re
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import gpusim
from gpusim.commands import config
from gpusim.commands.config.earlier import names_earlier_run, settings_from_earlier
from gpusim.commands.serve import controller_of, load_served
from gpusim.policy.codec import Codec
from gpusim.rl.gru import LEADS, LoadGRU
from gpusim.rl.policy import Actor, Architecture, LearnedPolicy
from gpusim.storage.checkpoints import save_checkpoint
from gpusim.storage.folders import write_config
from gpusim.traces.prometheus.client import Series

START = 1_767_225_600
CHAT = 'serve.selector={namespace="chat"}'
FACTS = ("workload.duration_s=2", "env.slots_per_gpu=16", "env.cold_start_s=60")
WORKLOAD = {"namespace": "chat", "deployment": "chat"}


class Samples(NamedTuple):
    name: str
    labels: dict
    times: np.ndarray
    values: np.ndarray


def pod(name, times, finished, running=0, waiting=0, **labels):
    labels = {"namespace": "chat", "pod": f"chat-7d9f-{name:a>5}", "job": "vllm", "instance": name} | labels
    series = {"request_success_total": finished, "num_requests_running": running, "num_requests_waiting": waiting}
    return [Samples(f"vllm:{key}", labels, times, np.ones(len(times)) * values) for key, values in series.items()]


def deployment(times, replicas, ready):
    series = {"kube_deployment_spec_replicas": replicas, "kube_deployment_status_replicas_ready": ready}
    return [Samples(name, WORKLOAD, times, np.ones(len(times)) * values) for name, values in series.items()]


def lines_of(samples, unit=1, first_s=0, last_s=np.inf):
    """Return the samples between two times as text, oldest first, with `unit` for a second."""
    lines = [
        (time, f"{name}{{{written}}} {value} {time * unit:.{3 * (unit == 1)}f}\n")
        for name, labels, times, values in samples
        for written in [",".join(f'{key}="{text}"' for key, text in labels.items())]
        for time, value in zip(times, values, strict=True)
        if first_s <= time <= last_s
    ]
    return "".join(line for _, line in sorted(lines, key=lambda each: each[0]))


def answer(samples, query, times):
    """Imitate Prometheus for the queries that `serve` sends. `make upstream-check` also runs a real one."""
    name, selector, window_s = re.search(r"([\w:]+)\{(.*?)\}(?:\[(\d+)s)?", query).groups()
    matchers, found = re.findall(r'(\w+)=~?"(.*?)"', selector.replace("\\\\", "\\")), []
    for each in samples:
        if each.name == name and all(re.fullmatch(text, each.labels.get(key, "")) for key, text in matchers):
            last = np.searchsorted(each.times, times, side="right") - 1
            values = (each.times if "timestamp(" in query else each.values)[last]
            keep = (last >= 0) & (each.times[last] > times - int(window_s or 300)) & np.isfinite(values)
            keep &= (values == 0) | ("== 0" not in query)
            found += [Series(each.labels, times[keep].astype(float), values[keep])] * int(keep.any())
    return found


def write_run(folder, *keys, encoder="mlp", action=None):
    """Write a run with one fixed `action`, or with random weights, since a short training does one thing everywhere."""
    settings = config.compose(["env=inference", "device=cpu", "compile=false", *keys])
    env = gpusim.make_env("inference", 1, "cpu", overrides=["compile=false", *keys])
    features = env.get_observations()["policy"].shape[-1]
    gru, inputs = (LoadGRU(features, 4), features + len(LEADS)) if encoder == "gru" else (None, features)
    actor, generator = Actor(Architecture(inputs, 1, (8,), "tanh", encoder)), torch.Generator().manual_seed(1)
    policy = LearnedPolicy(actor, Codec.of(env.spec), features, gru).requires_grad_(False)
    for weight in policy.parameters():
        weight.normal_(0, 0.3 * (action is None), generator=generator)
    list(actor.parameters())[-1].add_(action or 0)  # The last is the output's bias.
    Path(folder).mkdir()
    write_config(Path(folder), settings, "train", False, env.settings)
    progress = {"steps": settings.train.total_steps, "curve": []}
    save_checkpoint(Path(folder), {"policy": policy.to_saved(), "progress": progress, "load": ""})


def controller(*keys):
    """Return the controller of `gpusim serve` with these keys."""
    settings = (
        settings_from_earlier(list(keys)) if names_earlier_run(keys) else config.compose(["env=inference", *keys])
    )
    return controller_of(load_served(settings), settings)


def simulated(env, policy, steps, start_s):
    """Let the policy scale the env through the gauge. Return the gauge in each step, and the samples of that fleet."""
    step_s, delay = int(env.spec.model.step_s), env.spec.model.metric_delay
    rule, obs, seen, wanted = policy.rule, env.reset(), [], []
    memory = rule.init(policy.settings, obs)
    for step in range(steps + delay):
        keys = ("incoming_jobs", "waiting_slots", "busy_slots", "active_gpus", "ready_gpus")
        seen.append([float(obs[key]) for key in keys])
        action, memory = rule.act(policy.settings, memory, {**obs, "clock": torch.tensor([start_s // step_s + step])})
        obs = env.step(action)[0]
        wanted.append(min(max(int(memory.offered[-1]), env.spec.model.supply.min_gpus), env.spec.model.supply.max_gpus))
    arrivals, waiting, busy, replicas, ready = np.array(seen).T

    # A measurement is of the step that ended `delay` steps before the policy saw it.
    ends = start_s + (np.arange(-1, steps + delay) - delay) * step_s
    pods, samples = np.append([ready[0]] * delay, ready[:steps]), []
    # The first pod holds all requests in progress, and gets enough of the arrivals that its counter never falls.
    shares = np.maximum(arrivals / pods, np.diff(busy + waiting, prepend=busy[0] + waiting[0]) + 1e-3)
    shares = shares, (arrivals - shares) / (pods - 1).clip(1)
    assert (shares[1][:steps] >= 0).all(), "the noise of the gauges is more than any counter can give"
    for slot in range(int(pods.max())):
        for first, stop in np.flatnonzero(np.diff(pods > slot, prepend=False, append=False)).reshape(-1, 2):
            arrived = np.append(0, shares[slot > 0][first:stop].cumsum()) + 1e6 * (first == 0)
            running, queue = (np.append(each[0], each[first:stop]) * (slot == 0) for each in (busy, waiting))
            rows = np.array([arrived - running - queue, running, queue])
            rows = np.c_[rows, rows[:, -1]] if stop < len(pods) else rows  # A released pod is scraped as it drains.
            samples += pod(str(len(samples)), ends[first : first + rows.shape[1]], *rows)
    return wanted[:steps], samples + deployment(ends[delay + 1 :], replicas[:steps], ready[:steps])
