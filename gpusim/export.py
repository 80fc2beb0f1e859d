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
from gpusim.sim.env import ClusterEnv
from gpusim.sim.params import Params
from gpusim.sim.state import features

VERSION = 1
HISTORY = "history"
MEMORIES = ("load_averages", HISTORY)  # inputs that are the last call's outputs


def input_names(policy: LearnedPolicy, params: Params) -> list[str]:
    """Measurements, and then memories."""
    return params.view.onnx_inputs(params) + [HISTORY] * (policy.history is not None)


class _Deployed(nn.Module):
    """The same features, network and codec as in training."""

    def __init__(self, policy: LearnedPolicy, params: Params) -> None:
        super().__init__()
        self.policy, self.params = policy, params

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        policy, params = self.policy, self.params
        obs, is_first = params.view.from_onnx(dict(zip(input_names(policy, params), inputs, strict=True)))
        seen = features(params, obs)
        if HISTORY in obs:
            obs[HISTORY] = history.remember(obs[HISTORY], policy.codec.anchor.load_and_queue(obs), is_first)
            seen = history.with_view(obs[HISTORY], seen)
        wanted = policy.codec.wanted_gpus(obs, policy.actions(seen)).round().long()
        return wanted, *(obs[name] for name in MEMORIES if name in obs)


def export_onnx(policy: LearnedPolicy, env: ClusterEnv, path: Path) -> None:
    params = env.model.params
    for name in params.view.feature_params:
        if name in env.model.varying:
            raise GpusimError(f"the run's {name} differs by cluster, and a file holds one; train with a single value")
    names = input_names(policy, params)
    outputs = ["wanted_gpus", *(f"next_{name}" for name in MEMORIES if name in names)]
    shapes = {name: values.shape[1:] for name, values in env.get_observations().items()}
    shapes[HISTORY] = torch.Size([history.STEPS, history.CHANNELS])
    example = [torch.ones(5, *shapes[name]) for name in names]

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
