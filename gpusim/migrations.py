"""From the formats of earlier releases to today's."""

from typing import Any

from torch import Tensor


def checkpoint_from_v1(saved: dict[str, Any]) -> dict[str, Any]:
    ranks = []
    for rank in saved["ranks"]:
        learner = rank["learner"]
        if "state" in learner:  # bptt runs clusters of its own
            learner = learner | {"state": _clusters_from_v1(learner["state"])}
        ranks.append({"env": env_from_v1(rank["env"]), "learner": learner})
    policy = saved["policy"]
    policy = policy | {"codec": _codec_from_v1(**policy["codec"]), "num_features": policy["architecture"]["inputs"]}
    return saved | {"version": 2, "policy": policy, "ranks": ranks, "trained_dates": None}


def env_from_v1(saved: dict[str, Any]) -> dict[str, Any]:
    """`ClusterEnv.state_dict()`, which had no version number of its own."""
    state = _clusters_from_v1(saved["state"]) | saved["drawn"]
    return {"version": 2, "state": state, "stream": saved["stream"], "source": saved["source"]}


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
