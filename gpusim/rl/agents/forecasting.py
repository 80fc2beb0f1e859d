"""Keep the history that a history CNN reads during training, and train its forecasts in hindsight."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gpusim.rl.agents.env import AgentEnv
from gpusim.rl.cnn import FORECASTS, HistoryCNN
from gpusim.rl.history import STEPS, History, recent_load, view, with_view
from gpusim.rl.networks import Adam
from gpusim.sim.service import Observation
from gpusim.sim.view import headroom_unit, symlog

HORIZON = 24  # the number of steps that the forecasts cover
TURN = 0.1  # A peak stands this many units of headroom above both ends of the horizon.
RATE_SHARE = 0.25  # Forecasts learn at this share of the agent's rate, so that they do not dominate the encoder.


class Forecaster(nn.Module):
    """The trainer of a CNN's forecasts. It keeps `HORIZON` extra steps, which label the view from that long ago."""

    def __init__(self, task: AgentEnv, cnn: HistoryCNN, learning_rate: float) -> None:
        super().__init__()
        self._history, self._anchor, self._num_features = History(STEPS + HORIZON), task.codec.anchor, task.num_features
        self._read = cnn.read  # The CNN is not a submodule, because the agent saves its weights.
        weights = [weight for part in (cnn.convolutions, cnn.embed, cnn.auxiliary) for weight in part.parameters()]
        self.optimiser = Adam(weights, learning_rate * RATE_SHARE)

    def follow(self, obs: Observation, features: Tensor) -> Tensor:
        """Add `obs` to the history, and return the network's input."""
        return with_view(self._history.follow(obs, self._anchor), features)

    def peek(self, final_obs: Observation, features: Tensor) -> Tensor:
        """Return the network's input for an observation that a reset may replace, and leave the history as it is."""
        return with_view(self._history.after(final_obs, self._anchor), features)

    def fit(self) -> Tensor:
        """Take one gradient step on every cluster whose episode is older than the horizon, and return the loss."""
        history, time_step = self._history.values, self._history.time_step
        assert history is not None and time_step is not None
        load, turns = hindsight(history)
        reading = self._read(view(history[:, :-HORIZON]), history.new_zeros(len(history), self._num_features))
        errors = (reading.load - load).square().mean(1)
        errors = errors + functional.binary_cross_entropy_with_logits(reading.turns, turns, reduction="none").mean(1)
        is_known = time_step >= HORIZON
        loss = (errors * is_known).sum() / is_known.sum().clamp_min(1)
        self.optimiser.minimise(loss)
        return loss.detach()

    def get_extra_state(self) -> dict[str, Any]:
        return {"values": self._history.values, "time_step": self._history.time_step}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._history.values, self._history.time_step = state["values"], state["time_step"]


def hindsight(history: Tensor) -> tuple[Tensor, Tensor]:
    """Return the labels of the last `HORIZON` steps: the change in load [N, FORECASTS], and (peak, trough) [N, 2]."""
    level = recent_load(history[:, :-HORIZON])[:, None]
    change = (history[:, -HORIZON:, 0].unflatten(1, (FORECASTS, -1)).mean(2) - level) / headroom_unit(level)
    inner, last = change[:, :-1], change[:, -1]
    turns = [inner.amax(1) > last.clamp_min(0) + TURN, inner.amin(1) < last.clamp_max(0) - TURN]
    return symlog(change), torch.stack(turns, 1).float()
