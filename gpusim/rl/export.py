"""Export a trained policy as one ONNX file, which maps raw measurements to the wanted number of GPUs."""

import json
import logging
import warnings
from pathlib import Path

import torch
from torch import Tensor, nn

from gpusim.common.errors import GpusimError
from gpusim.common.files import atomic_write
from gpusim.rl import history
from gpusim.rl.policy import LearnedPolicy
from gpusim.sim.env import ClusterEnv
from gpusim.sim.model import Model
from gpusim.sim.params import Params, as_tensors
from gpusim.sim.state import features

VERSION = 1
LARGEST = 2.0**40  # A measurement this large is an error, since no real count comes near it.
HISTORY, GRU_STATE = "history", "gru_state"
MEMORIES = ("load_averages", HISTORY, GRU_STATE)  # These inputs are the previous call's outputs.


def input_names(policy: LearnedPolicy, model: Model) -> list[str]:
    """Return the names of the file's inputs: first the measurements, and then the memories."""
    return model.view.onnx_inputs + [HISTORY] * (policy.history is not None) + [GRU_STATE] * (policy.gru is not None)


class _Deployed(nn.Module):
    """The module that is exported. It has the same features, network and codec as in training."""

    def __init__(self, policy: LearnedPolicy, model: Model, params: Params) -> None:
        super().__init__()
        self.policy, self.model, self.params = policy, model, params

    def forward(self, inputs: list[Tensor]) -> tuple[Tensor, ...]:
        policy, model, params = self.policy, self.model, self.params
        given = dict(zip(input_names(policy, model), inputs, strict=True))
        usable = {name: _is_usable(name, values) for name, values in given.items()}
        clean = {name: _where(usable[name], values, torch.zeros_like(values)) for name, values in given.items()}
        obs, is_first = model.view.from_onnx(params, dict(clean))
        seen = features(model, params, obs)
        if HISTORY in obs:
            is_first = is_first | ~usable[HISTORY]
            obs[HISTORY] = history.remember(obs[HISTORY], policy.codec.anchor.load_and_queue(obs), is_first)
            seen = history.with_view(obs[HISTORY], seen)
        if policy.gru is not None:
            state = obs[GRU_STATE] = policy.gru(seen, torch.where(is_first[:, None], 0.0, obs[GRU_STATE]))
            seen = policy.gru.with_forecasts(seen, state)
        wanted = policy.codec.wanted_gpus(obs, policy.actions(seen))

        # On a bad measurement the fleet holds its size, as far as that is known, and the memory stays as it was.
        is_good = wanted.abs() < LARGEST
        size = torch.where(is_good, wanted, 0.0)
        for name in (name for name in given if name not in MEMORIES):
            is_good = is_good & usable[name]
        for name in (name for name in ("ready_gpus", "active_gpus") if name in given):
            size = torch.where(usable[name], clean[name], size)
        wanted = torch.where(is_good, wanted, size).clamp(policy.codec.min_gpus, policy.codec.max_gpus)
        return wanted.round().long(), *(_where(is_good, obs[name], clean[name]) for name in MEMORIES if name in obs)


def _is_usable(name: str, values: Tensor) -> Tensor:
    """Return whether each cluster's values are valid. NaN never is, and only a budget may be huge."""
    if name == GRU_STATE:
        return (values.abs() < 1.001).all(1)  # A GRU's state lies in [-1, 1], but for rounding.
    fits = values.abs() < torch.inf if name == "current_budget" else (values >= 0) & (values < LARGEST)
    return fits if fits.dim() == 1 else fits.flatten(1).all(1)


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(mask.view(-1, *[1] * (chosen.dim() - 1)), chosen, other)


def export_onnx(policy: LearnedPolicy, env: ClusterEnv, path: Path, trained_steps: int) -> None:
    model, params = env.spec.model, as_tensors(env.spec.nominal, torch.device("cpu"))
    for name in model.view.feature_params:
        if name in env.spec.varying:
            raise GpusimError(f"the run's {name} differs by cluster, and a file holds one; train with a single value")
    names = input_names(policy, model)
    outputs = ["wanted_gpus", *(f"next_{name}" for name in MEMORIES if name in names)]
    shapes = {name: values.shape[1:] for name, values in env.get_observations().items()}
    shapes[HISTORY] = torch.Size([history.STEPS, history.CHANNELS])
    if policy.gru is not None:
        shapes[GRU_STATE] = torch.Size([policy.gru.width])
    example = [torch.ones(5, *shapes[name]) for name in names]

    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # The exporter would list missing optional packages.
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            _Deployed(policy, model, params).eval(),
            (example,),
            input_names=names,
            output_names=outputs,
            dynamic_shapes=([{0: "clusters"} for _ in names],),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props.update(
        format_version=str(VERSION), inputs=json.dumps(names), outputs=json.dumps(outputs), step_s=f"{model.step_s:g}"
    )
    program.model.metadata_props["trained_steps"] = str(trained_steps)
    for node in program.model.graph:
        node.metadata_props.clear()  # These hold stack traces, with the paths of the exporting machine.
    with atomic_write(path, is_new=True) as file:
        file.write(program.model_proto.SerializeToString())
