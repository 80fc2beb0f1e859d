"""This module measures the coefficient of variation (CV) of the gaps between arrivals, as a gamma renewal process's.

Only arrivals that lie close together are compared, so a rate that changes slowly does not count as bursts.
"""

import math

import numpy as np

from gpusim.traces.trace import Bins

FEWEST_GAPS, BLOCK = 20, 50  # The rate is taken as constant over a block of this many gaps.
STRETCH, MOST_STRETCHES = 50_000, 20  # Evenly spaced stretches of this many gaps stand for a long log.
COARSE = 0.3  # Times are too coarse to show the gaps if their clock's tick is this share of the gaps' deviation.
MOST_TICKS = 2**22


def typical_cv(bins: Bins) -> float | None:
    """Return the median of the CVs that a file gives for its intervals."""
    return None if bins.cvs is None or np.isnan(bins.cvs).all() else round(float(np.nanmedian(bins.cvs)), 3)


def measured_cv(times: np.ndarray, is_outage: np.ndarray) -> float | None:
    """Return the CV of a log's gaps, other than those that `is_outage` marks, or None if there are too few."""
    starts = range(0, len(times) - 1, max(STRETCH, math.ceil(len(times) / MOST_STRETCHES)))
    parts = [np.diff(times[at : at + STRETCH + 1])[~is_outage[at : at + STRETCH]] for at in starts]
    gaps = np.concatenate([np.empty(0), *parts])
    if len(gaps) < FEWEST_GAPS or not gaps.any():
        return None
    squared, tick = _from_gaps(gaps), _tick(gaps)
    if tick >= COARSE * np.median(_blocks(gaps).mean(1)) * math.sqrt(max(1e-6, squared or 0.0)) and tick:
        ticks = np.rint(gaps / tick).clip(max=max(1000, MOST_TICKS // len(gaps))).astype(np.int64)
        squared = _from_counts(np.bincount(ticks.cumsum())[1:-1].astype(float))
    return None if squared is None else round(math.sqrt(max(0.0, squared)), 3)


def _tick(gaps: np.ndarray) -> float:
    """Return the step of the grid that the times lie on, or 0 if there is none."""
    steps = gaps[gaps > 0]
    if len(steps) < 0.7 * len(gaps) and (np.abs(steps / np.median(steps) - 1) < 0.5).mean() > 0.9:
        return float(np.median(steps))  # The rows were stamped in batches, at roughly even times.
    shortest = np.quantile(steps, 0.01, method="lower")
    tick = float(np.median(steps[(steps >= shortest) & (steps < 1.5 * shortest)]))
    return tick if (np.abs(steps / tick - np.rint(steps / tick).clip(1)) < 0.1).mean() > 0.9 else 0.0


def _blocks(gaps: np.ndarray) -> np.ndarray:
    size = min(BLOCK, len(gaps))
    return gaps[: len(gaps) // size * size].reshape(-1, size)


def _from_gaps(gaps: np.ndarray) -> float | None:
    """Return the squared CV. The squared shares of n gamma gaps in their sum add up to (1 + CV²) / (n + CV²)."""
    blocks = _blocks(gaps)
    blocks = blocks[blocks.any(1)]
    shares = float(((blocks / blocks.sum(1, keepdims=True)) ** 2).sum(1).mean()) if len(blocks) else 1.0
    return (blocks.shape[1] * shares - 1) / (1 - shares) if shares < 1 else None


def _from_counts(counts: np.ndarray) -> float | None:
    """Return the squared CV from the arrivals in each tick.

    The second difference of three windows' counts has no trend. With a mean count of m, its variance is
    6 m CV² + 10 (1 - CV⁴) / 6 if m is well above CV². Each round thus sizes the windows by the last round's result.
    """
    if len(counts) < FEWEST_GAPS or not counts.any():
        return None
    total, usual, squared = np.append(0, counts.cumsum()), counts @ counts / counts.sum(), 1.0
    for _ in range(6):
        rate = max(counts.mean(), usual - max(1.0, squared))  # This is the rate that the typical arrival sees.
        width = min(math.ceil(5 * max(1.0, squared) / rate), len(counts) // 6)
        sums = total[width:] - total[:-width]
        before, middle, after = sums[: -2 * width], sums[width:-width], sums[2 * width :]
        bends, means = (before - 2 * middle + after) ** 2, (before + middle + after) / 3
        is_usual = bends <= 25 * 6 * max(1.0, squared) * (means + squared)  # A larger bend is a jump of the rate.
        is_usual |= is_usual.mean() < 0.5
        mean, variance = means[is_usual].mean(), bends[is_usual].mean()
        edge = 10 / 6 * (1 - min(squared, mean / 2) ** 2)
        squared = max(0.0, float((variance - edge) / (6 * mean))) if mean else 0.0
    return squared
