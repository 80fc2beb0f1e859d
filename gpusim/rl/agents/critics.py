"""Twin critics with their target network, as TD3 and SAC use them."""

import copy

import torch
from torch import Tensor, nn

from gpusim.rl.agents.off_policy import Batch
from gpusim.rl.cnn import network
from gpusim.rl.networks import Adam, polyak_update
from gpusim.settings.agent import OffPolicySettings

ACTION_GAIN = 4.0  # Values change sharply with the action, which is slow to learn from one input among many.


class TwinCritics(nn.Module):
    def __init__(self, num_features: int, settings: OffPolicySettings, device: torch.device) -> None:
        super().__init__()
        self.target_rate = settings.target_rate
        self.network = network(settings.encoder, num_features + 1, 1, settings.hidden, copies=2).to(device)
        self.target = copy.deepcopy(self.network).requires_grad_(False)
        self.optimiser = Adam(self.network.parameters(), settings.learning_rate)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return the values of both critics, [2, B, 1]."""
        return self.network(_joined(features, actions))

    def fit(self, batch: Batch, next_actions: Tensor, next_bonus: Tensor | float = 0.0) -> Tensor:
        """Take one step towards the lower of the two targets. Return the critics' root-mean-square TD errors [B, 1]."""
        with torch.no_grad():
            next_value = self.target(_joined(batch.next_features, next_actions)).amin(0) + next_bonus
            target = batch.returns + batch.discounts * next_value
        losses = (self(batch.features, batch.actions) - target).square()
        self.optimiser.minimise(batch.mean(losses))
        polyak_update(self.target, self.network, self.target_rate)
        return losses.detach().mean(0).sqrt()


def _joined(features: Tensor, actions: Tensor) -> Tensor:
    return torch.cat([features, actions * ACTION_GAIN], 1)
