"""The history CNN, a network that reads the recent load as well as the current features."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpusim.rl.history import CHANNELS, STRIDES, VIEW_SHAPE, WINDOW
from gpusim.rl.networks import mlp
from gpusim.settings.agent import Encoder

VIEW_SIZE = math.prod(VIEW_SHAPE)
FILTERS, EMBEDDING = 8, 16
FORECASTS = 3  # The network forecasts the mean load over each third of the horizon.


class Reading(NamedTuple):
    outputs: Tensor  # logits or values
    features: Tensor  # [*B, EMBEDDING] embedding of the history
    load: Tensor  # [*B, FORECASTS] change in load, in units of headroom
    turns: Tensor  # [*B, 2] logits that a peak, and a trough, is near


class HistoryCNN(nn.Module):
    """A network that convolves each timeframe of [timeframes, window, channels] along time, with shared filters.

    It can replace `mlp(inputs, ...)`. Its input is the flattened view of the history, followed by those inputs.
    """

    def __init__(self, inputs: int, outputs: int, hidden: Sequence[int], copies: int | None = None) -> None:
        super().__init__()
        self.convolutions = nn.Sequential(
            nn.Conv1d(CHANNELS, FILTERS, kernel_size=4, stride=2),
            nn.LeakyReLU(0.1),
            nn.Conv1d(FILTERS, FILTERS, kernel_size=3, stride=2),
            nn.LeakyReLU(0.1),
        )
        points = ((WINDOW - 4) // 2 + 1 - 3) // 2 + 1
        self.embed = nn.Sequential(nn.Linear(len(STRIDES) * FILTERS * points, EMBEDDING), nn.Tanh())
        self.head = mlp(EMBEDDING + inputs, outputs, hidden, copies)
        self.auxiliary = nn.Linear(EMBEDDING, FORECASTS + 2)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.read(inputs[..., :VIEW_SIZE].unflatten(-1, VIEW_SHAPE), inputs[..., VIEW_SIZE:]).outputs

    def read(self, view: Tensor, others: Tensor) -> Reading:
        """Return the outputs and the forecasts, given the view [*B, *VIEW_SHAPE] and the other inputs [*B, inputs]."""
        convolved = self.convolutions(view.reshape(-1, WINDOW, CHANNELS).mT)
        features = self.embed(convolved.reshape(*view.shape[:-3], self.embed[0].in_features))
        load, turns = self.auxiliary(features).split([FORECASTS, 2], -1)
        return Reading(self.head(torch.cat([features, others], -1)), features, load, turns)


def network(encoder: Encoder, inputs: int, outputs: int, hidden: Sequence[int], copies: int | None = None) -> nn.Module:
    return (HistoryCNN if encoder == "cnn" else mlp)(inputs, outputs, hidden, copies)
