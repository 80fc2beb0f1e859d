"""A trained policy as one ONNX file, from raw measurements to the wanted number of GPUs."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from gpusim.errors import GpusimError
from gpusim.files import atomic_write
from gpusim.policy import history
from gpusim.policy.learned import LearnedPolicy
from gpusim.sim.load import HORIZONS, load_gpus, opening_averages, update_averages
from gpusim.sim.observation import features
from gpusim.sim.params import Model, Params

VERSION = 1
AVERAGES, HISTORY = "load_averages", "history"
MEMORY_SHAPES = {AVERAGES: (len(HORIZONS) + 1,), HISTORY: (history.STEPS, history.CHANNELS)}


def input_names(policy: LearnedPolicy, params: Params) -> list[str]:
    """Measurements, and then memories."""
    if params.is_classic:
        names = ["time_step", "queue_size", "incoming_jobs", "expected_jobs", "current_budget"]
        names += ["active_gpus", "ready_gpus"] * (params.cold_start > 0)
    else:
        load = "incoming_jobs" if params.jobs is None else "busy_slots"
        names = ["active_gpus", "ready_gpus", "waiting_slots", load, *["current_budget"] * params.has_budget, AVERAGES]
    return names + [HISTORY] * (policy.history is not None)


class _Deployed(nn.Module):
    """The same features, network and codec as in training."""

    def __init__(self, policy: LearnedPolicy, params: Params) -> None:
        super().__init__()
        self.policy, self.params = policy, params

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        policy, params = self.policy, self.params
        obs = dict(zip(input_names(policy, params), inputs, strict=True))
        is_first = obs["time_step"] == 0 if params.is_classic else obs[AVERAGES].sum(1) == 0
        if AVERAGES in obs:
            measured = obs["incoming_jobs" if params.jobs is None else "busy_slots"]
            load = load_gpus(params, measured, measured, obs["waiting_slots"])
            updated = update_averages(obs[AVERAGES].T, load, params.cold_start)
            obs[AVERAGES] = torch.where(is_first, opening_averages(load), updated).T
        seen = features(params, obs)
        if HISTORY in obs:
            obs[HISTORY] = history.remember(obs[HISTORY], history.measure(obs, params.slots), is_first)
            seen = history.with_view(obs[HISTORY], seen)
        wanted = policy.codec.wanted_gpus(obs, policy.actor(seen)).round().long()
        return wanted, *(obs[name] for name in MEMORY_SHAPES if name in obs)


def export_onnx(policy: LearnedPolicy, model: Model, path: Path) -> None:
    params = model.params
    for name in ("max_steps", "gpu_price") if params.is_classic else ("initial_budget",):
        if name in model.varying:
            raise GpusimError(f"the run's {name} differs by cluster, and a file holds one; train with a single value")
    names = input_names(policy, params)
    outputs = ["wanted_gpus", *(f"next_{name}" for name in MEMORY_SHAPES if name in names)]
    example = [torch.ones(5, *MEMORY_SHAPES.get(name, ())) for name in names]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it reports optional packages that are missing
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Deployed(policy, params).eval(),
            (example,),
            input_names=names,
            output_names=outputs,
            dynamic_shapes=([{0: "clusters"} for _ in names],),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(
        format_version=str(VERSION), inputs=json.dumps(names), outputs=json.dumps(outputs), step_s=f"{params.step_s:g}"
    )
    for node in program.model.graph:
        node.metadata_props.clear()  # stack traces, with this machine's paths
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())
