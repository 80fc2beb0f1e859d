"""Turn a trained network into a rule, which is scored in one kernel as the autoscalers are."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from gpusim.policy import Policy
from gpusim.policy.codec import Codec
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.rl.policy import LearnedPolicy
from gpusim.sim.service import Observation

CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class _Frozen(Rule):
    actors: dict[str, nn.Module]  # There is a copy for each type of device, since the event simulation runs on the CPU.
    codec: Codec
    reads_features = True

    def act(self, settings: None, memory: None, obs: Observation) -> tuple[Tensor, None]:
        features = obs["policy"]
        return self.codec.decode(obs, self.actors[features.device.type](features)), None


def frozen(policy: Policy, device: torch.device) -> Policy:
    """Return a built-in network with no memory as a rule with a copy of its weights, and any other policy as it is."""
    if not isinstance(policy, LearnedPolicy) or (shape := policy.architecture) is None:
        return policy
    if shape.encoder != "mlp" or shape.inputs != policy.num_features:
        return policy
    actors = {each.type: copy.deepcopy(policy.actor).to(each).requires_grad_(False) for each in {device, CPU}}
    return RulePolicy(_Frozen(actors, policy.codec), None)
