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
from gpusim.autoscalers.gauge_manifest import write_served
from gpusim.autoscalers.pretrained.features import Facts
from gpusim.autoscalers.pretrained.history import PastLoad
from gpusim.autoscalers.pretrained.ranges import outside_ranges
from gpusim.autoscalers.pretrained.rule import Pretrained, PretrainedBatch
from gpusim.common.errors import GpusimError
from gpusim.policy.rule import RulePolicy
from gpusim.settings.rules import PretrainedSettings
from gpusim.sim.spec import EnvSpec

WEIGHTS = Path(__file__).with_name("weights.npz")
FACTORS = 1.02 ** np.arange(-35, 117)  # Tuning tries from half the network's size to ten times that.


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
        batch.tensor(lambda each: 0, torch.int32),
    )
    return through_gauge(RulePolicy(Pretrained(shipped_network, PastLoad.of(spec)), settings), spec.model.step_s)


def _with_defaults(rule: PretrainedSettings, spec: EnvSpec) -> PretrainedSettings:
    if spec.kind != "inference":
        raise GpusimError("pretrained was trained for env=inference alone; here compare with predictive_tuned")
    least = spec.model.supply.min_gpus if rule.min_replicas is None else rule.min_replicas
    return replace(rule, min_replicas=max(1, least))


def _caveats(rule: PretrainedSettings, spec: EnvSpec) -> list[str]:
    if not (found := outside_ranges(spec)):
        return []
    return [f"pretrained never learned on such a fleet ({'; '.join(found)}); first compare it with hpa_tuned"]


def _ladder(base: PretrainedSettings) -> list[PretrainedSettings]:
    return [replace(base, headroom=round(float(factor) - 1, 3)) for factor in FACTORS]


PRETRAINED = Autoscaler(
    PretrainedSettings,
    build,
    limits=Limits("min_replicas", "max_replicas"),
    with_defaults=_with_defaults,
    caveats=_caveats,
    ladder=_ladder,
    write=write_served,
)
