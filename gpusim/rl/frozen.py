"""Turn a trained network into a rule, which is scored in one kernel as the autoscalers are."""

import copy
from dataclasses import dataclass

from torch import Tensor, nn

from gpusim.policy import Policy
from gpusim.policy.codec import Codec
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.rl.policy import LearnedPolicy
from gpusim.sim.service import Observation


@dataclass(frozen=True)
class _Frozen(Rule):
    actor: nn.Module
    codec: Codec
    reads_features = True

    def act(self, settings: None, memory: None, obs: Observation) -> tuple[Tensor, None]:
        return self.codec.decode(obs, self.actor(obs["policy"])), None


def frozen(policy: Policy) -> Policy:
    """Return a built-in network with no memory as a rule with a copy of its weights, and any other policy as it is."""
    if not isinstance(policy, LearnedPolicy) or (shape := policy.architecture) is None:
        return policy
    if shape.encoder != "mlp" or shape.inputs != policy.num_features:
        return policy
    return RulePolicy(_Frozen(copy.deepcopy(policy.actor).requires_grad_(False), policy.codec), None)
