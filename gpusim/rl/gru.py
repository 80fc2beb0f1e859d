"""A policy's recurrent memory, which is a GRU that forecasts the load from all features of the episode so far."""

import torch
from torch import Tensor, nn

LEADS = (1, 2, 4, 8)  # The forecasts are of the load this many steps ahead.


class LoadGRU(nn.Module):
    def __init__(self, num_features: int, width: int) -> None:
        super().__init__()
        self.width = width
        self.cell = nn.GRUCell(num_features, width)
        self.forecast = nn.Linear(width, len(LEADS))

    def forward(self, features: Tensor, state: Tensor) -> Tensor:
        """Return the state [*B, width] after `features` [*B, F]. An episode starts from a state of zeros."""
        return self.cell(features.reshape(-1, features.shape[-1]), state.reshape(-1, self.width)).view(state.shape)

    def with_forecasts(self, features: Tensor, state: Tensor) -> Tensor:
        """Return the input of an agent's networks, which is the features followed by the forecasts."""
        return torch.cat([features, self.forecast(state)], -1)


class GRUState:
    """The state of a GRU in a batch of clusters. Showing it the same step twice changes nothing."""

    def __init__(self) -> None:
        self.values: Tensor | None = None  # [*B, width]
        self.time_step: Tensor | None = None

    def follow(self, gru: LoadGRU, features: Tensor, now: Tensor) -> Tensor:
        """Return the state after the step `now` [*B], and keep it. A step out of order starts afresh."""
        if self.values is None or self.time_step is None or self.time_step.shape != now.shape:
            values = gru(features, features.new_zeros(*now.shape, gru.width))
        else:
            values, before = self.values.to(now.device), self.time_step.to(now.device)
            is_next, is_repeat = now == before + 1, (now == before) & (now > 0)
            values = torch.where(is_repeat[..., None], values, gru(features, values.where(is_next[..., None], 0.0)))
        self.values, self.time_step = values, now
        return values
