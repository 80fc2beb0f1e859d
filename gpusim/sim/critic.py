"""What a critic may see in training, and a policy never."""

import torch
from torch import Tensor

from gpusim.settings.fields import extremes
from gpusim.sim.params import Params
from gpusim.sim.spec import EnvSpec
from gpusim.sim.state import State, measure
from gpusim.sim.view import symlog
from gpusim.workloads.demand import Cursor
from gpusim.workloads.regimes import RegimeDemand


def shows_critic(spec: EnvSpec) -> bool:
    """Return whether the env's observations have the key `critic`."""
    if spec.env.critic == "auto":
        return spec.hides_regime or (bool(spec.varying) and not spec.model.service.is_episodic)
    return spec.env.critic


def critic_features(spec: EnvSpec, params: Params, state: State, cursor: Cursor, features: Tensor) -> Tensor:
    """Return float32 [clusters, C]: the policy's `features`, and then all that is hidden from the policy."""
    model, columns = spec.model, list(features.unbind(-1))
    if isinstance(spec.demand, RegimeDemand) and spec.hides_regime:
        assert cursor.chain_state is not None
        columns += [cursor.chain_state == regime for regime in range(len(spec.demand.rates))]
    for name, given in sorted((spec.lists | spec.ranges).items()):
        low, high = extremes(given)
        columns.append((getattr(params, name) - (low + high) / 2) * (2 / (high - low) if high > low else 0.0))
    if model.metric_delay:
        now, per_slot = measure(model, params, state), 1 / model.service.slots
        columns += [symlog(now[name].float() * per_slot) for name in ("incoming_jobs", "busy_slots", "queue_size")]
    return torch.stack([column.float() for column in columns]).movedim(0, -1)
