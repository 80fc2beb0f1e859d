"""A trained policy: a network over the features, and the codec that turns its output into GPUs."""

import copy
import dataclasses
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpusim.common.errors import GpusimError
from gpusim.policy import Policy
from gpusim.policy.codec import Codec
from gpusim.rl.actor_memory import has_memory, takes_resets
from gpusim.rl.cnn import network
from gpusim.rl.gru import GRUState, LoadGRU
from gpusim.rl.history import History, with_view
from gpusim.rl.networks import Magnifier
from gpusim.runtime import resolve_device
from gpusim.settings.agent import Encoder
from gpusim.sim.service import Observation, require_observation
from gpusim.sim.spec import EnvSpec
from gpusim.storage.checkpoints import load_checkpoint


@dataclasses.dataclass(frozen=True)
class Architecture:
    """The shape of an actor's network. `head` says what its outputs are.

    With `levels`, they are a state value and then a score for each of the evenly spaced actions. With `tanh`, the first
    is the action before squashing. With `linear`, the first is the action.
    """

    inputs: int
    outputs: int
    hidden: tuple[int, ...]
    head: Literal["levels", "tanh", "linear"]
    encoder: Encoder = "mlp"
    magnified: int | None = None  # The network also sees this input through a `Magnifier`.


class Actor(nn.Module):
    """A network that maps features [*B, F] to greedy actions [*B, 1] in [-1, 1]."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        inputs = architecture.inputs + (architecture.magnified is not None)
        self.network = network(architecture.encoder, inputs, architecture.outputs, architecture.hidden)
        if architecture.magnified is not None:
            self.network = nn.Sequential(Magnifier(architecture.magnified), self.network)

    def forward(self, features: Tensor) -> Tensor:
        outputs = self.network(features)
        if self.architecture.head == "levels":
            return self.action_of(outputs[..., 1:].argmax(-1, keepdim=True))
        return outputs[..., :1].tanh() if self.architecture.head == "tanh" else outputs[..., :1].clamp(-1, 1)

    def action_of(self, level: Tensor) -> Tensor:
        return level * (2 / (self.architecture.outputs - 2)) - 1

    def level_of(self, action: Tensor) -> Tensor:
        return ((action + 1) * ((self.architecture.outputs - 2) / 2)).round().long()

    def cloning_loss(self, features: Tensor, actions: Tensor) -> Tensor:
        if self.architecture.head == "levels":
            return functional.cross_entropy(self.network(features)[:, 1:], self.level_of(actions)[:, 0])
        return functional.mse_loss(self(features), actions)


class LearnedPolicy(nn.Module):
    """`policy(obs)` gives the GPUs that each cluster should add. With a CNN or a GRU, show it every step in order."""

    def __init__(self, actor: nn.Module, codec: Codec, num_features: int, gru: LoadGRU | None = None) -> None:
        """Wrap `actor`, which is an `Actor` or any module of the user's own from features to actions.

        A module with a memory needs `reset(starts)`, which gets a bool [rows] before every call. It is true for the
        clusters whose episode starts. With a `gru`, the actor gets its forecasts after the features.
        """
        super().__init__()
        self.actor, self.codec, self.num_features = actor, codec, num_features
        self.architecture = actor.architecture if isinstance(actor, Actor) else None
        self.history = History() if self.architecture and self.architecture.encoder == "cnn" else None
        self.gru, self._gru_state = gru, GRUState()
        self.has_memory = self.architecture is None and has_memory(actor, num_features)
        self._resets_actor = takes_resets(actor)
        if self.has_memory and not self._resets_actor:
            raise GpusimError(
                f"{type(actor).__name__} keeps state between calls, which would leak into later episodes; give it a "
                "method reset(starts) that clears the rows where the mask is true"
            )

    @torch.no_grad()
    def forward(self, obs: Observation) -> Tensor:
        require_observation(obs)
        features = obs["policy"]
        if features.shape[-1] != self.num_features or self.codec.anchor.required_key not in obs:
            raise GpusimError("this policy was trained on another kind of env; use the env in its run's config.yaml")
        if features.device != next(self.parameters(), features).device:
            self.to(features.device)
        if self.history is not None:
            features = with_view(self.history.follow(obs, self.codec.anchor), features)
        if self.gru is not None:
            features = self.gru.with_forecasts(features, self._gru_state.follow(self.gru, features, obs["time_step"]))
        if self._resets_actor:
            self.actor.reset(obs["time_step"].reshape(-1) == 0)  # type: ignore[operator]
        return self.codec.decode(obs, self.actions(features))

    def actions(self, inputs: Tensor) -> Tensor:
        """Return the actor's actions [*B, 1] for the network's inputs [*B, inputs]."""
        if self.architecture is not None:
            return self.actor(inputs)
        rows = inputs.reshape(-1, inputs.shape[-1])
        # In training mode, a layer such as BatchNorm would learn from the episodes that it is scored on.
        learning = [module for module in self.actor.modules() if module.training]
        try:
            for module in learning:
                module.training = False
            actions = self.actor(rows)
        finally:
            for module in learning:
                module.training = True
        if actions.shape[1:] not in ((), (1,)):
            raise GpusimError(
                f"the actor gives {list(actions.shape[1:])} outputs a cluster; give one action in [-1, 1]"
            )
        return actions.reshape(*inputs.shape[:-1], 1)

    def to_saved(self) -> dict[str, Any]:
        return {
            "architecture": self.architecture and dataclasses.asdict(self.architecture),
            "num_features": self.num_features,
            "codec": dataclasses.asdict(self.codec),
            "weights": self.actor.state_dict(),
            **({} if self.gru is None else {"gru": {"width": self.gru.width, "weights": self.gru.state_dict()}}),
        }


def fitted_to(policy: Policy, spec: EnvSpec) -> Policy:
    """Return a learned policy as `compare` would load it for this env, and any other as it is. Weights are shared."""
    if not isinstance(policy, LearnedPolicy) or policy.codec.kind != spec.kind:
        return policy
    fitted = copy.copy(policy)
    fitted.codec = policy.codec.fitted_to(spec)
    return fitted


def load_policy(
    run: str | Path, device: str | torch.device = "cpu", *, actor: nn.Module | None = None
) -> LearnedPolicy:
    """Open the policy of a run folder. The policy moves to the device of the observations that it is given.

    The env that it acts in sets the limits of the fleet. A run holds no code, so if its agent had a network of its own,
    pass a module with the same layers as `actor`, which receives the weights.
    """
    return policy_from_saved(load_checkpoint(run)["policy"], device, actor)


def policy_from_saved(
    saved: dict[str, Any], device: str | torch.device = "cpu", actor: nn.Module | None = None
) -> LearnedPolicy:
    gru = None
    if saved["architecture"] is not None:
        with torch.device("meta"):  # Drawing initial weights would advance the caller's random stream.
            actor = Actor(Architecture(**saved["architecture"]))
            gru = LoadGRU(saved["num_features"], saved["gru"]["width"]) if "gru" in saved else None
    elif actor is None:
        raise GpusimError(
            "the run's agent has a network of its own, and a run holds no code; repeat the --config-dir and agent= "
            "that it was trained with, or pass actor= to load_policy"
        )
    try:
        actor.load_state_dict(saved["weights"], assign=True)
        if gru is not None:
            gru.load_state_dict(saved["gru"]["weights"], assign=True)
    except RuntimeError:
        raise GpusimError("the actor has other layers than the run's; build it with the run's settings") from None
    policy = LearnedPolicy(actor, Codec.from_saved(saved["codec"]).without_limits(), saved["num_features"], gru)
    return policy.to(resolve_device(device)).requires_grad_(False).eval()
