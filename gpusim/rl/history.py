"""A policy's memory of recent load, and the view of it at three resolutions that the history CNN reads."""

import torch
from torch import Tensor

from gpusim.sim.service import Observation
from gpusim.sim.view import Anchor, headroom_unit, symlog

STRIDES = (1, 4, 16)  # the number of steps that one point averages, for each timeframe
WINDOW = 20  # the number of points in a timeframe
CHANNELS = 2  # The channels are the load and the queue.
STEPS = STRIDES[-1] * WINDOW
VIEW_SHAPE = (len(STRIDES), WINDOW, CHANNELS)


def remember(history: Tensor, latest: Tensor, is_first: Tensor) -> Tensor:
    """Append `latest` to the history [*B, steps, CHANNELS]. A first step has no past, and so fills all of it."""
    latest = latest[..., None, :]
    return torch.where(is_first[..., None, None], latest, torch.cat([history[..., 1:, :], latest], -2))


def recent_load(history: Tensor) -> Tensor:
    """Return the mean load [*B] of the last few steps, which is the level that a view is relative to."""
    return history[..., -STRIDES[1] :, 0].mean(-1)


def view(history: Tensor) -> Tensor:
    """Return the history at three resolutions, [*B, *VIEW_SHAPE], scaled to be of order 1 at any fleet size.

    Every point ends at a fixed lag, so the view does not reveal the time.
    """
    frames = [history[..., -stride * WINDOW :, :].unflatten(-2, (WINDOW, stride)).mean(-2) for stride in STRIDES]
    load, waiting = torch.stack(frames, -3).unbind(-1)
    level = recent_load(history)[..., None, None]
    return symlog(torch.stack([load - level, waiting], -1) / headroom_unit(level)[..., None])


def with_view(history: Tensor, features: Tensor) -> Tensor:
    """Return the network's input, which is the flattened view followed by the features."""
    return torch.cat([view(history).flatten(-3), features], -1)


class History:
    """The recent load of a batch of clusters. Showing it the same step twice changes nothing."""

    def __init__(self, steps: int = STEPS) -> None:
        self.steps = steps
        self.values: Tensor | None = None  # [*B, steps, CHANNELS] history, oldest first
        self.time_step: Tensor | None = None

    def after(self, obs: Observation, anchor: Anchor) -> Tensor:
        """Return the history that ends with `obs`, without keeping it."""
        latest, now = anchor.load_and_queue(obs), obs["time_step"]
        if self.values is None or self.time_step is None or self.time_step.shape != now.shape:
            return latest[..., None, :].expand(*now.shape, self.steps, CHANNELS).contiguous()
        values, before = self.values.to(now.device), self.time_step.to(now.device)
        is_repeat = (now == before) & (now > 0)
        return torch.where(is_repeat[..., None, None], values, remember(values, latest, now != before + 1))

    def follow(self, obs: Observation, anchor: Anchor) -> Tensor:
        """Return the history that ends with `obs`, and keep it."""
        self.values, self.time_step = self.after(obs, anchor), obs["time_step"]
        return self.values
