"""A trained policy as one ONNX file, from raw measurements to the wanted number of GPUs."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from gpusim.errors import GpusimError
from gpusim.files import atomic_write
from gpusim.policy.learned import LearnedPolicy
from gpusim.sim.load import HORIZONS, load_gpus, opening_averages, update_averages
from gpusim.sim.observation import features
from gpusim.sim.params import Model, Params

VERSION = 1
MEMORY = "load_averages"


def input_names(params: Params) -> list[str]:
    if params.is_classic:
        names = ["time_step", "queue_size", "incoming_jobs", "expected_jobs", "current_budget"]
        return names + ["active_gpus", "ready_gpus"] * (params.cold_start > 0)
    load = ["incoming_jobs"] if params.jobs is None else ["busy_slots"]
    return ["active_gpus", "ready_gpus", "waiting_slots", *load, *["current_budget"] * params.has_budget, MEMORY]


class _Deployed(nn.Module):
    """The same features, network and codec as in training."""

    def __init__(self, policy: LearnedPolicy, params: Params) -> None:
        super().__init__()
        self.policy, self.params = policy, params

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        params, obs = self.params, dict(zip(input_names(self.params), inputs, strict=True))
        if MEMORY in obs:
            measured = obs["incoming_jobs" if params.jobs is None else "busy_slots"]
            load, before = load_gpus(params, measured, measured, obs["waiting_slots"]), obs[MEMORY].T
            is_first_call = before.sum(0) == 0
            obs[MEMORY] = torch.where(
                is_first_call, opening_averages(load), update_averages(before, load, params.cold_start)
            ).T
        wanted = self.policy.codec.wanted_gpus(obs, self.policy.actor(features(params, obs))).round().long()
        return (wanted, obs[MEMORY]) if MEMORY in obs else (wanted,)


def export_onnx(policy: LearnedPolicy, model: Model, path: Path) -> None:
    params = model.params
    for name in ("max_steps", "gpu_price") if params.is_classic else ("initial_budget",):
        if name in model.ranges or isinstance(getattr(params, name), Tensor):
            raise GpusimError(f"the run's {name} differs by cluster, and a file holds one; train with a single value")
    names = input_names(params)
    outputs = ["wanted_gpus", *[f"next_{MEMORY}"] * (MEMORY in names)]
    example = [torch.ones(3, len(HORIZONS) + 1) if name == MEMORY else torch.ones(3) for name in names]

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
