"""Fit a serving profile to benchmarks, and write it beside a plot of its error."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from gpusim.common.errors import GpusimError, log
from gpusim.common.files import atomic_write, new_file, write_text
from gpusim.fitting.calibration.coverage import CLIENTS, SHAPES, command_for, require_coverage
from gpusim.fitting.calibration.fit import Fit, fit_runs
from gpusim.fitting.calibration.measurements import Measurements
from gpusim.fitting.calibration.reading import read_benchmarks
from gpusim.report.calibration import calibration_verdict
from gpusim.report.page import calibration_page
from gpusim.settings.profile import LIMITS, Profile, how_to_complete, profile_yaml, require_possible
from gpusim.settings.run import RunSettings

POOR_ERROR = 0.2


def calibrate(settings: RunSettings) -> list[str]:
    """Fit and write the profile and its plot, and return the lines to print."""
    if settings.benchmarks is None:
        raise GpusimError(
            "there is nothing to fit; add benchmarks=FILE, or a pattern such as 'benchmarks=sweeps/*.json'"
        )
    path = new_file(settings.out or "profile.yaml")
    found = read_benchmarks(settings.benchmarks, settings.workload.decimal, settings.calibrate.prefix_hit_rate)
    for reason, places in found.dropped.items():
        found.notes.append(f"{len(places)} dropped, as {reason}: {'; '.join(places[:3])}{'; ...' * (len(places) > 3)}")
    for note in found.notes:
        log.warning(note)
    given = {key: value for key in LIMITS if (value := getattr(settings.calibrate, key)) is not None}
    require_possible(given, "calibrate.")
    require_possible(limits := found.limits | given, "the benchmarks' ")
    fit, notes = fit_measurements(found, limits)
    if unknown := _unknown_limits(fit, limits):
        notes.append(f"{path} cannot be used yet, since it {how_to_complete(unknown)}")
    for note in notes:
        log.warning(note)

    about = describe(fit, found)
    verdict, page = calibration_verdict(about), Path(f"{path.with_suffix('')}.fit.html")
    text = profile_yaml(fit.profile, about | dict.fromkeys(unknown))
    path.parent.mkdir(parents=True, exist_ok=True)
    write_text(page, calibration_page(verdict, text, dict(fit.held_out), [*found.notes, *notes]))
    with atomic_write(path, is_new=True) as file:
        file.write(text.encode())
    return [text, *verdict, f"Profile: {path}", f"Plot: {page}"]


def fit_measurements(found: Measurements, limits: dict[str, int]) -> tuple[Fit, list[str]]:
    """Return the fit, and notes on what its user should know."""
    model = min(found.models, default=None)
    if found.runs:
        notes = require_coverage(found.runs, model)
        notes += ["the single requests were not used, as there are whole runs"] * bool(found.requests)
        fit = fit_runs(found.runs, limits)
    else:
        from gpusim.fitting.calibration.timed import MOST_REQUESTS, fit_requests  # numba is slow to import.

        notes = [f"only the first {MOST_REQUESTS:,} requests were used"] * (len(found.requests) > MOST_REQUESTS)
        more = command_for(SHAPES, CLIENTS, model)
        notes.append(f"one run shows little of other loads and request shapes; for those, fit these runs: {more}")
        fit = fit_requests(found.requests, limits)
    if "kv_cache_tokens" not in (*limits, *_unknown_limits(fit, limits)):
        notes.append("kv_cache_tokens was fitted; calibrate.kv_cache_tokens= sets it to that in the server's log")
    if len(errors := fit.held_out["tpot_s"].errors) and np.median(errors) > POOR_ERROR:
        notes.append(
            "the model fits these runs poorly; check that all are of one replica, with no speculative decoding"
        )
    return fit._replace(profile=_rounded(fit.profile)), notes


def describe(fit: Fit, found: Measurements) -> dict[str, Any]:
    """Return the keys of a profile's file that say where the profile comes from."""
    errors = {
        name: {
            "points": len(errors),
            "median": round(float(np.median(errors)), 4),
            "worst": round(float(errors.max()), 4),
        }
        for name, points in fit.held_out.items()
        if len(errors := points.errors)
    }
    counted = {"runs": len(found.runs)} if found.runs else {"requests": len(found.requests)}
    return {"model": min(found.models, default=None), **counted, "held_out": fit.method, "held_out_error": errors}


def _unknown_limits(fit: Fit, limits: dict[str, int]) -> list[str]:
    """Return the limits that the profile must leave open, since a guess would size or bill the fleet wrongly.

    Runs that fill the cache show its size, but only if a full batch can be ruled out as the cause.
    """
    is_cache_shown = fit.fills_cache and "max_num_seqs" in limits
    return [key for key in LIMITS if key not in limits and not (key == "kv_cache_tokens" and is_cache_shown)]


def _rounded(profile: Profile) -> Profile:
    fields = dataclasses.asdict(profile)
    times: dict[str, Any] = {key: float(f"{value:.4g}") for key, value in fields.items() if key.endswith("_s")}
    return dataclasses.replace(profile, **times)
