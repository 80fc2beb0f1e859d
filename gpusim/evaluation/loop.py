"""The closed loop between a rule and its fleet, which the fluid model, the event simulation and `check` share."""

from typing import Any, NamedTuple

from torch import Tensor

from gpusim.common.errors import GpusimError
from gpusim.policy.rule import Rule, RulePolicy
from gpusim.sim.model import Model
from gpusim.sim.params import Params
from gpusim.sim.state import State, observe, reported
from gpusim.sim.step import whole_gpus
from gpusim.sim.tensors import is_finite


class Decision(NamedTuple):
    delta: Tensor  # int32 [*B] GPUs to add
    memory: Any  # the rule's new memory
    is_bad: Tensor | None  # bool [*B] the action was NaN or infinite; None if it is an integer


def start(model: Model, params: Params, policy: RulePolicy, state: State) -> tuple[State, Any]:
    """Return an episode's first state without the features that the policy does not read, and its first memory."""
    if not policy.reads_features:
        state = state._replace(load_averages=None)
    return state, policy.rule.init(policy.settings, _see(policy.rule, model, params, state))


def decide(rule: Rule, model: Model, params: Params, settings: Any, state: State, memory: Any) -> Decision:
    """Observe, act and round."""
    actions, memory = rule.act(settings, memory, _see(rule, model, params, state))
    return Decision(whole_gpus(model, actions), memory, ~is_finite(actions) if actions.is_floating_point() else None)


def require_good_actions(has_bad: object) -> None:
    if has_bad:
        raise GpusimError("the policy gave a NaN or infinite action; check it, or train it again")


def _see(rule: Rule, model: Model, params: Params, state: State) -> dict[str, Tensor]:
    return (observe if rule.reads_features else reported)(model, params, state)
