"""A trained policy: a network over the features, and the codec that turns its output into GPUs."""

import dataclasses
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpusim.errors import GpusimError
from gpusim.files import load_checkpoint
from gpusim.policy.cnn import network
from gpusim.policy.codec import Codec
from gpusim.policy.history import History, with_view
from gpusim.runtime import resolve_device
from gpusim.settings.agent import Encoder
from gpusim.sim.service import Observation


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`head` says what the outputs are.

    levels: a state value, then a score for each of the evenly spaced actions. tanh: the first is the action before
    squashing. linear: the first is the action.
    """

    inputs: int
    outputs: int
    hidden: tuple[int, ...]
    head: Literal["levels", "tanh", "linear"]
    encoder: Encoder = "mlp"


class Actor(nn.Module):
    """Maps features [*B, F] to greedy actions [*B, 1] in [-1, 1]."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.network = network(architecture.encoder, architecture.inputs, architecture.outputs, architecture.hidden)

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
    """`policy(obs)` gives the GPUs that each cluster should add. With a history CNN, show it every step in order."""

    def __init__(self, actor: Actor, codec: Codec) -> None:
        super().__init__()
        self.actor, self.codec = actor, codec
        self.history = History() if actor.architecture.encoder == "cnn" else None

    @torch.no_grad()
    def forward(self, obs: Observation) -> Tensor:
        features = obs["policy"]
        if features.shape[-1] != self.actor.architecture.inputs or self.codec.anchor.required_key not in obs:
            raise GpusimError("this policy was trained on another kind of env; use the env in its run's config.yaml")
        if features.device != next(self.parameters()).device:
            self.to(features.device)
        if self.history is not None:
            features = with_view(self.history.follow(obs, self.codec.anchor), features)
        return self.codec.decode(obs, self.actor(features))

    def to_saved(self) -> dict[str, Any]:
        return {
            "architecture": dataclasses.asdict(self.actor.architecture),
            "codec": dataclasses.asdict(self.codec),
            "weights": self.actor.state_dict(),
        }


def load_policy(run: str | Path, device: str | torch.device = "cpu") -> LearnedPolicy:
    """Open the policy of a run folder. It follows the observations it is given to their device."""
    return policy_from_saved(load_checkpoint(run)["policy"], device)


def policy_from_saved(saved: dict[str, Any], device: str | torch.device = "cpu") -> LearnedPolicy:
    with torch.device("meta"):  # initial weights would only use up the caller's random stream
        actor = Actor(Architecture(**saved["architecture"]))
    actor.load_state_dict(saved["weights"], assign=True)
    return LearnedPolicy(actor, Codec.from_saved(saved["codec"])).to(resolve_device(device)).requires_grad_(False)
