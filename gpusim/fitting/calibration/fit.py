"""This module fits a profile to the means of benchmark runs, and measures its error on held-out runs."""

import dataclasses
from typing import NamedTuple

import numpy as np
from scipy.optimize import least_squares

from gpusim.fitting.calibration.coverage import shapes_of
from gpusim.fitting.calibration.measurements import Run
from gpusim.fitting.calibration.steady import Predicted, columns_of, mean_context, predict
from gpusim.settings.profile import Profile

# Each coefficient starts here, and a weak prior keeps it here if the runs say nothing about it.
TYPICAL = {
    "iteration_s": 1e-2,
    "prompt_token_s": 5e-5,
    "decode_request_s": 5e-5,
    "context_token_s": 5e-8,
    "prompt_quadratic_s": 2e-10,
    "ttft_overhead_s": 1e-2,
}
TYPICAL_BURST, PRIOR_WEIGHT = 0.15, 0.01
USUAL_ERROR = 0.1  # This is an error in the logarithm. A run that is off by much more counts for little.
TTFT_WEIGHT = 0.5  # TTFT is the noisier measurement.
CACHE_EVIDENCE = 0.01  # A full cache must lower the loss by this much, which is that of three runs 10% off.
HEALTHY_LOAD = 7 / 8
FOLDS = 4


class Points(NamedTuple):
    measured: np.ndarray
    predicted: np.ndarray

    @property
    def errors(self) -> np.ndarray:
        return np.abs(self.predicted / self.measured - 1)


class Fit(NamedTuple):
    profile: Profile
    held_out: dict[str, Points]  # the held-out measurements and predictions, by metric
    method: str  # a description of what was held out
    fills_cache: bool = True


def fit_runs(runs: list[Run], limits: dict[str, int]) -> Fit:
    """Fit a profile to all runs, and predict each run from a fit that left it out."""
    shapes, columns = shapes_of(runs), columns_of(runs)
    if shapes.max() + 1 >= FOLDS:
        folds, method = shapes % FOLDS, "whole request shapes"
    else:
        by_load = np.lexsort((np.array([run.running for run in runs]), shapes))
        folds, method = by_load.argsort() % FOLDS, f"every {FOLDS}th load of each shape"
    parts = []
    for fold in np.unique(folds):
        seen, unseen = ({key: each[is_in] for key, each in columns.items()} for is_in in (folds != fold, folds == fold))
        parts.append(compare(*fit_profile(seen, limits), unseen))
    held_out = {
        name: Points(*map(np.concatenate, zip(*(part[name] for part in parts), strict=True))) for name in parts[0]
    }

    profile, burst = fit_profile(columns, limits)
    cached = predict(profile, columns, burst).cached_tokens.max()
    fills_cache = "kv_cache_tokens" in limits or cached > 0.98 * profile.kv_cache_tokens
    if not fills_cache:
        longest = (columns["input_tokens"] + columns["output_tokens"]).max()
        profile = dataclasses.replace(profile, kv_cache_tokens=int(max(cached, longest)))
    return Fit(profile, held_out, method, fills_cache)


def compare(profile: Profile, burst: float, runs: dict[str, np.ndarray]) -> dict[str, Points]:
    """Return measured and predicted latencies up to 7/8 of saturation, and throughputs beyond saturation."""
    predicted = predict(profile, runs, burst)
    is_healthy = predicted.load <= HEALTHY_LOAD
    scored = {"tpot_s": is_healthy, "ttft_s": is_healthy, "completed_per_s": _is_saturated(predicted, runs)}
    return {name: Points(runs[name][rows], getattr(predicted, name)[rows]) for name, rows in scored.items()}


def fit_profile(runs: dict[str, np.ndarray], limits: dict[str, int]) -> tuple[Profile, float]:
    """Fit the coefficients in log space. Return the profile, and the share of clients that start together."""
    typical = np.log([*TYPICAL.values(), TYPICAL_BURST])

    def unpacked(point: np.ndarray) -> tuple[Profile, float]:
        *coefficients, burst, cache = np.exp(point).tolist()
        # The optimiser needs a cache of any real size, which validation would refuse.
        profile = Profile(**dict(zip(TYPICAL, coefficients, strict=True)), **{"kv_cache_tokens": 1} | limits)
        object.__setattr__(profile, "kv_cache_tokens", limits.get("kv_cache_tokens", cache))
        return profile, burst

    def residuals(point: np.ndarray, weights: np.ndarray) -> np.ndarray:
        profile, burst = unpacked(point)
        predicted = predict(profile, runs, burst)
        errors = [np.log(getattr(predicted, name) / runs[name]) for name in ("tpot_s", "ttft_s", "completed_per_s")]
        return np.append(np.nan_to_num(errors) * weights, PRIOR_WEIGHT * (point[:-1] - typical))

    def solved(start: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
        bounds = (np.append(typical - 9, 4), np.append(typical + 7, 21))
        found = least_squares(residuals, start, bounds=bounds, loss="cauchy", f_scale=USUAL_ERROR, args=(weights,))
        return found.cost, found.x

    # The cache matters only to the runs that fill it, so its size has no slope to follow. Several are tried.
    in_use = np.array([Run(*row).running for row in zip(*runs.values(), strict=True)]) * mean_context(runs)
    sizes = [1e9] if "kv_cache_tokens" in limits else [1e9, *np.quantile(in_use, [1, 0.9, 0.7]) * 0.95]
    ones = np.ones(len(in_use))
    weights = np.stack([ones, TTFT_WEIGHT * ones, runs["is_cut_off"]])
    starts = (np.append(typical, np.clip(np.log(size), 5, 20.9)) for size in sizes)
    (unlimited_cost, point), *others = (solved(start, weights) for start in starts)
    point = min([(unlimited_cost - CACHE_EVIDENCE, point), *others], key=lambda found: found[0])[1]

    # Near saturation an open run's queue grows with its length, which says nothing of the engine.
    profile, burst = unpacked(point)
    predicted = predict(profile, runs, burst)
    weights[1] *= ~np.isnan(runs["concurrency"]) | (predicted.load <= HEALTHY_LOAD)
    weights[2] = _is_saturated(predicted, runs)
    profile, burst = unpacked(solved(point, weights)[1])
    return dataclasses.replace(profile, kv_cache_tokens=round(profile.kv_cache_tokens)), burst


def _is_saturated(predicted: Predicted, runs: dict[str, np.ndarray]) -> np.ndarray:
    return (predicted.load > 1) & (runs["completed_per_s"] > 0)
