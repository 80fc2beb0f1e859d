"""The static rule and the queue rule have no memory, and their one setting is a number of GPUs."""

from dataclasses import dataclass

import torch
from torch import Tensor

from gpusim.autoscalers.batched import BatchedSettings
from gpusim.autoscalers.descriptor import Autoscaler, env_limits_in_words
from gpusim.autoscalers.manifests.fields import Fields, without_none
from gpusim.autoscalers.manifests.found import Found, Match, Priority, changed
from gpusim.autoscalers.manifests.metrics import MetricReader
from gpusim.autoscalers.manifests.target import Draft, Target
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.settings.rules import QueueSettings, StaticSettings
from gpusim.sim.service import Observation, waiting_slots
from gpusim.sim.spec import EnvSpec


@dataclass(frozen=True)
class Static(Rule):
    def act(self, settings: Tensor, memory: None, obs: Observation) -> tuple[Tensor, None]:
        return settings - obs["active_gpus"], None


@dataclass(frozen=True)
class QueueRule(Rule):
    """This rule asks for enough GPUs to run the waiting jobs, and for a fixed number more."""

    def act(self, settings: tuple[Tensor, Tensor | None], memory: None, obs: Observation) -> tuple[Tensor, None]:
        (extra_gpus, slots), waiting = settings, waiting_slots(obs)  # `slots` is None if a GPU has only one.
        gpus = waiting if slots is None else waiting / slots
        return (gpus.ceil() if gpus.is_floating_point() else gpus) + extra_gpus - obs["active_gpus"], None


def build_static(batch: BatchedSettings[StaticSettings], spec: EnvSpec) -> RulePolicy:
    return RulePolicy(Static(), batch.tensor(lambda each: each.gpus, torch.int32))


def build_queue(batch: BatchedSettings[QueueSettings], spec: EnvSpec) -> RulePolicy:
    slots = batch.divisor(spec.model.service.slots) if spec.model.service.slots > 1 else None
    return RulePolicy(QueueRule(), (batch.tensor(lambda each: each.extra_gpus, torch.int32), slots))


def _static_caveats(rule: StaticSettings, spec: EnvSpec) -> list[str]:
    least, most = spec.model.supply.min_gpus, spec.model.supply.max_gpus
    if least <= (rule.gpus or least) <= most:
        return []
    unit = "GPUs" if spec.model.supply.replica_gpus == 1 else "replicas"
    return [f"static asks for {rule.gpus} {unit}, {env_limits_in_words(spec)}"]


def _find_static(document: Fields, documents: list[Fields]) -> list[Match] | None:
    if document["kind"].node in ("Deployment", "StatefulSet") and document["spec"]["replicas"]:
        return [Match(document, _read_static, Priority.FIXED_SIZE)]
    return None


def _read_static(document: Fields, reader: MetricReader) -> Found:
    replicas = document["spec"]["replicas"]
    rule = StaticSettings(gpus=replicas.take())
    return Found(rule, lambda tuned: changed(rule, tuned, {"gpus": replicas.path}))


def _write_static(rule: StaticSettings, target: Target, spec: EnvSpec) -> Draft:
    metadata = without_none(name=target.name, namespace=target.namespace)
    return Draft(
        "A patch for your workload: kubectl patch --filename FILE --patch-file FILE",
        {"apiVersion": target.api_version, "kind": target.kind, "metadata": metadata, "spec": {"replicas": rule.gpus}},
    )


STATIC = Autoscaler(StaticSettings, build_static, caveats=_static_caveats, find=_find_static, write=_write_static)
QUEUE = Autoscaler(QueueSettings, build_queue)
