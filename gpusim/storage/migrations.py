"""This module converts the stored formats of earlier releases to the current ones."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.settings.env import FOREVER_S
from gpusim.settings.run import limits_of

# A real fleet adds these tensors to the state. Each starts from the saved tensor that it names, or as in a new episode.
ADDED_IN_V3 = {"holders": "active_gpus", "sampled_busy": "busy_slots", "sampled_waiting": "short_queue"}
ADDED_IN_V3 |= dict.fromkeys(("seed", "credit", "uneven", "first_ready", "score"), "")


def config_from_v1(stored: dict[str, Any]) -> dict[str, Any]:
    """Name the fleet that version 1 simulated, which was an ideal one."""
    env, workload, evaluation = (stored.get(group) for group in ("env", "workload", "eval"))
    if not all(isinstance(group, dict) for group in (env, workload, evaluation)):
        return stored  # Validation names what is wrong.
    env, workload, evaluation = (dict(stored[group]) for group in ("env", "workload", "eval"))
    if not workload.get("path"):  # Its default was false, which is now an answer.
        workload.pop("zeros_are_gaps", None)
    if env.get("kind", "classic") == "classic":
        env.pop("metric_delay_s", None)
        evaluation.pop("routing", None)
    else:
        env = {"metric_delay_s": 0.0, "cold_start_sigma": 0.0} | env
        env |= {"grace_s": FOREVER_S, "gauges": "mean"} if env["kind"] != "batch" else {}
        env |= {"prefix_caching": False} if env["kind"] == "llm" else {}
        workload["arrival_cv"] = 1.0
        # Only the event simulation had routing, so agents trained without it.
        if "routing" not in evaluation or stored.get("command", "train") == "train":
            evaluation["routing"] = "least_busy" if env["kind"] == "llm" else "shared"
    if (stored.get("agent") or {}).get("plugin"):  # A user's own learner may have stored whole observations.
        env["critic"] = False
    agent, slo = stored.get("agent"), stored.get("slo")
    if isinstance(agent, dict) and agent.get("name") == "bptt" and isinstance(slo, dict) and limits_of(slo):
        stored = stored | {"agent": agent | {"constrained": False}}  # The SLO only judged the agent.
    return stored | {"env": env, "workload": workload, "eval": evaluation}


def checkpoint_from_v1(saved: dict[str, Any]) -> dict[str, Any]:
    ranks = []
    for rank in saved["ranks"]:
        learner = rank["learner"]
        if "state" in learner:  # BPTT runs clusters of its own.
            learner = learner | {"state": _clusters_from_v1(learner["state"])}
        ranks.append({"env": env_from_v1(rank["env"]), "learner": learner})
    policy = saved["policy"]
    policy = policy | {"codec": _codec_from_v1(**policy["codec"]), "num_features": policy["architecture"]["inputs"]}
    return saved | {"version": 2, "policy": policy, "ranks": ranks, "trained_dates": None}


def env_from_v1(saved: dict[str, Any]) -> dict[str, Any]:
    """Convert the first format of `ClusterEnv.state_dict()`, which had no version number of its own."""
    state = _clusters_from_v1(saved["state"]) | saved["drawn"]
    return {"version": 2, "state": state, "stream": saved["stream"], "source": saved["source"]}


def clusters_from_v2(saved: dict[str, Tensor], fresh: dict[str, Tensor]) -> dict[str, Tensor]:
    """Fit the clusters of an ideal fleet to a real one, which keeps more. `fresh` is any state of that fleet."""
    state = dict(saved)
    for name, like in fresh.items():
        if name.endswith("ready_within") and name in saved and len(saved[name]) < len(like):  # Starts may be longer.
            state[name] = torch.cat([saved[name], saved[name][-1:].expand(len(like) - len(saved[name]), -1)])
        elif name not in saved and (name in ADDED_IN_V3 or name.startswith("past_")):
            source = saved.get(ADDED_IN_V3.get(name) or name.removeprefix("past_"), like)
            state[name] = source.to(like) + torch.zeros_like(like) if source.shape[-1] == like.shape[-1] else source
    return state


def demonstrations_from_v1(arrays: dict[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    """Recover the measurement `next_ready_gpus`, over which version 1 wrote `ready_gpus` after the step.

    It is the previous step's `next_next_ready_gpus`. At an episode's start, or with no GPU starting, it is the fleet.
    """
    arrays = dict(arrays)
    if "next_next_ready_gpus" not in arrays:  # With nothing from after the step, the name means the measurement.
        if "next_ready_gpus" in arrays and "next_queue_size" not in arrays:
            arrays["soon_ready_gpus"] = arrays.pop("next_ready_gpus")
        return arrays
    after = arrays["next_soon_ready_gpus"] = arrays.pop("next_next_ready_gpus")
    needed = ("time_step", "active_gpus", "ready_gpus", "next_active_gpus")
    if any(key not in arrays or arrays[key].shape != after.shape for key in needed):
        return arrays  # The reader names what is missing.
    time_step, active, ready, next_active = (arrays[key] for key in needed)
    follows = np.roll(time_step, 1, axis=0) + 1 == time_step
    follows[0] = False
    if (~follows & (ready != active)).any():
        raise GpusimError(f"{name} starts in the middle of a cold start, and lacks soon_ready_gpus; add that array")
    arrays["soon_ready_gpus"] = np.where(follows, np.roll(after, 1, axis=0), active)
    arrays["next_ready_gpus"] = np.minimum(arrays["soon_ready_gpus"], next_active)
    return arrays


def _clusters_from_v1(saved: dict[str, Tensor | None]) -> dict[str, Tensor]:
    state = {name: value for name, value in saved.items() if value is not None}
    if "origin" in state:
        state["position"] = state.pop("origin") + state["time_step"]
    if "in_flight" in state:
        state["short_queue"] = state["in_flight"] * 0
    if "steps_left" in state:
        state["steps_left"] = state["steps_left"].T
    return state


def _codec_from_v1(classic: bool, slots: int, queue_gpus: float, **others: Any) -> dict[str, Any]:
    if classic:
        return {"kind": "classic", "anchor": {"slots": slots}, **others}
    kind = "inference" if queue_gpus else "batch"
    return {"kind": kind, "anchor": {"slots": slots, "queue_gpus": queue_gpus}, **others}
