"""This module computes the quantile that Prometheus gives for a histogram of latencies, from their moments."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from gpusim.settings.env import Routing
from gpusim.sim.routing import Picks


class Histogram(NamedTuple):
    latency: str  # TTFT, TPOT or the wait
    edges: tuple[float, ...]  # the upper ends of the buckets, in seconds


def _histogram(latency: str, edges: str) -> Histogram:
    return Histogram(latency, tuple(map(float, edges.split())))


WAIT = "the wait"
# These are the default buckets of vLLM 0.36, of SGLang and of TGI.
VLLM_TTFT = _histogram("TTFT", ".001 .005 .01 .02 .04 .06 .08 .1 .25 .5 .75 1 2.5 5 7.5 10 20 40 80 160 640 2560")
VLLM_TPOT = _histogram("TPOT", ".01 .025 .05 .075 .1 .15 .2 .3 .4 .5 .75 1 2.5 5 7.5 10 20 40 80")
VLLM_WAIT = _histogram(WAIT, ".3 .5 .8 1 1.5 2 2.5 5 10 15 20 30 40 50 60 120 240 480 960 1920 7680")
SGLANG_TTFT = _histogram("TTFT", ".1 .2 .4 .6 .8 1 2 4 6 8 10 20 40 60 80 100 200 400")
SGLANG_TPOT = _histogram("TPOT", ".002 .004 .006 .008 .01 .015 .02 .025 .03 .035 .04 .06 .08 .1 .2 .4 .6 .8 1 2 4 6 8")
TGI_WAIT = Histogram(WAIT, tuple(1e-4 * 1.5**power for power in range(1, 36)))
TINY = 1e-30


def quantile(histogram: Histogram, share: float, count: Tensor, total: Tensor, squares: Tensor) -> Tensor:
    """Return the quantile of latencies with this count, sum and sum of squares, or 0 if there are none.

    Prometheus knows only how many fell in each bucket, and interpolates linearly in the one that holds the quantile.
    """
    mean = (total.double() / count.clamp_min(TINY)).clamp_min(TINY)
    ratio = (squares / (count.clamp_min(TINY) * mean * mean)).clamp(1 + 1e-12, 1e6)
    variance = (ratio - 1).log1p()
    deviation, median = variance.sqrt(), mean * (-0.5 * variance).exp()
    exact = median * (NormalDist().inv_cdf(share) * deviation).exp()
    # Where waits spread more than exponential ones, only this share of the requests waits, for an exponential time.
    chance = 2 / ratio if histogram.latency == WAIT else None
    if chance is not None:
        exact = torch.where(chance < 1, mean / chance * (chance * (1 / (1 - share)) - 1).log1p(), exact)

    def share_below(edge: Tensor) -> Tensor:
        lognormal = _normal_cdf((edge / median - 1).log1p() / deviation)
        if chance is None:
            return lognormal
        return torch.where((chance < 1) & (edge > 0), 1 - chance * (-edge * chance / mean).exp(), lognormal)

    lower, upper = torch.zeros_like(exact), torch.full_like(exact, histogram.edges[0])
    for edge, following in zip(histogram.edges, (*histogram.edges[1:], histogram.edges[-1]), strict=True):
        is_above = exact > edge
        lower, upper = torch.where(is_above, edge, lower), torch.where(is_above, following, upper)
    below, within = share_below(lower), share_below(upper)
    place = ((share - below) / (within - below).clamp_min(TINY)).clamp(0, 1)
    return torch.where(count > 0, lower + (upper - lower) * place, 0.0)


def wait_squares(waiting: Tensor, ready: Tensor, routing: Routing) -> Tensor:
    """Return the mean square of the wait, times the square of the completions a second.

    A request waits for those in its own queue to leave, at random moments. A router that ignores the load makes the
    queues' lengths as uneven as exponential ones.
    """
    if routing == "shared":
        return waiting * (waiting + 2)
    queues = ready.clamp_min(1)
    return waiting * (waiting * (2 - 1 / queues if Picks.of(routing).one else 1) + 2 * queues)


def _normal_cdf(score: Tensor) -> Tensor:
    """Return the normal distribution function within 1e-7, by Abramowitz and Stegun 26.2.17. A kernel has no erf."""
    distance = score.abs().clamp_max(40)
    t, series = 1 / (1 + 0.2316419 * distance), torch.zeros_like(score)
    for factor in (1.330274429, -1.821255978, 1.781477937, -0.356563782, 0.319381530):
        series = (series + factor) * t
    tail = series * (-0.5 * distance * distance).exp() * (1 / math.sqrt(2 * math.pi))
    return torch.where(score > 0, 1 - tail, tail)
