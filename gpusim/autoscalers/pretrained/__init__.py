"""The policy that ships with gpusim. It was trained once, on many services and fleets, and needs no tuning."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.descriptor import Autoscaler, Limits
from gpusim.autoscalers.gauge import through_gauge
from gpusim.autoscalers.pretrained.features import Facts
from gpusim.autoscalers.pretrained.rule import Pretrained, PretrainedBatch
from gpusim.autoscalers.spaces import Point
from gpusim.common.errors import GpusimError
from gpusim.policy.rule import RulePolicy
from gpusim.settings.rules import PretrainedSettings
from gpusim.sim.spec import EnvSpec

WEIGHTS = Path(__file__).with_name("weights.npz")


@cache
@torch.inference_mode(False)
def _layers(device: torch.device) -> list[Tensor]:
    with np.load(WEIGHTS, allow_pickle=False) as saved:
        return [torch.tensor(saved[name], device=device) for name in saved.files]


def shipped_network(features: Tensor) -> Tensor:
    *hidden, weight, bias = _layers(features.device)
    for layer in zip(hidden[::2], hidden[1::2], strict=True):
        features = functional.leaky_relu(functional.linear(features, *layer), 0.1)
    return functional.linear(features, weight, bias)


def build(batch: BatchedSettings[PretrainedSettings], spec: EnvSpec) -> RulePolicy:
    for device in (torch.device("cpu"), spec.device):  # A kernel's trace must find the weights loaded.
        _layers(device)
    settings = PretrainedBatch(
        Facts(*(batch.tensor(lambda _: fact, torch.float32) for fact in Facts.of(spec))),  # noqa: B023
        batch.tensor(lambda each: 1 + each.headroom, torch.float32),
        batch.tensor(lambda each: each.min_replicas, torch.float32),
        batch.tensor(lambda each: each.max_replicas, torch.float32),
    )
    return through_gauge(RulePolicy(Pretrained(shipped_network), settings), spec.model.step_s)


def _checked(rule: PretrainedSettings, spec: EnvSpec) -> PretrainedSettings:
    if spec.kind != "inference":
        raise GpusimError("pretrained was trained for env=inference alone; here compare with predictive_tuned")
    return rule


def _space(base: PretrainedSettings, point: Point) -> PretrainedSettings:
    return replace(base, headroom=round(point.log_uniform(0.6, 6.0, 3) - 1, 3))


PRETRAINED = Autoscaler(
    PretrainedSettings, build, limits=Limits("min_replicas", "max_replicas"), with_defaults=_checked, space=_space
)
