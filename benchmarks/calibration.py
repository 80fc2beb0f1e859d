"""Measure the error of `gpusim calibrate` on public data. With --write, also refit the shipped profiles."""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import polars as pl

from gpusim.commands.calibrate import describe, fit_measurements
from gpusim.common.errors import GpusimError
from gpusim.fitting.calibration.fit import Points, fit_profile
from gpusim.fitting.calibration.reading import read_benchmarks
from gpusim.fitting.calibration.steady import columns_of, predict
from gpusim.settings.profile import SHIPPED, profile_yaml

FITTED_SHAPES = ((256, 256), (1024, 1024), (4096, 256))
SERVER = ("model_path", "system", "precision", "tp_size", "pp_size", "backend_version")
INFERNO = "llm-inferno/model-trainer 047f0ae, Apache-2.0; Llama-3.1-8B on vLLM, GPU not stated"
AICONFIGURATOR = "ai-dynamo/aiconfigurator 095f58a, Apache-2.0; Llama-3.1-70B in FP8 on vLLM, on {} {}"
RTX_4090 = "casys-kaist/LLMServingSim 5daddb2, MIT; vLLM 0.19 on one RTX 4090"
SHIPPED_MODEL, COUNTS = ("meta-llama/Llama-3.1-70B", "fp8"), {1: "one", 2: "two", 4: "four"}
SHIPPED_SERVERS = {("h100", 2), ("h100", 4), ("h200", 1), ("h200", 2), ("b200", 1), ("b200", 2)}
LARGE_GPU_LIMITS = {"b200": {"max_num_batched_tokens": 16_384}}  # This is vLLM's default from 160 GiB.


def on_other_shapes(folder: Path) -> dict[str, np.ndarray]:
    """Fit on three shapes, and return the errors on the nine others with up to 1,024 output tokens.

    A sweep's rates are eighths of its measured saturation, so all but its last and its flood are up to 7/8.
    """
    sweeps = {
        (prompt, output): folder / "inferno-llama-8b" / f"sweep-i{prompt}-o{output}.json.gz"
        for prompt in (64, 256, 1024, 4096)
        for output in (64, 256, 1024)
    }
    runs = {shape: read_benchmarks(str(path)).runs for shape, path in sweeps.items()}
    profile, burst = fit_profile(columns_of([run for shape in FITTED_SHAPES for run in runs.pop(shape)]), {})
    points = pl.read_csv(folder / "inferno-llama-8b" / "points.csv")
    last_rate = {(i, o): rate for i, o, rate in points.filter(k=9).select("i", "o", "offered").iter_rows()}
    scored = columns_of(
        [
            run
            for shape, own in runs.items()
            for run in own
            if run.concurrency == 1 or run.request_rate < 0.97 * last_rate[shape]
        ]
    )
    predicted = predict(profile, scored, burst)
    constant = np.median(scored["tpot_s"])  # This is the best case for a model with fixed slots.
    errors = {name: Points(scored[name], getattr(predicted, name)).errors for name in ("tpot_s", "ttft_s")}
    return errors | {"constant tpot_s": np.abs(constant / scored["tpot_s"] - 1)}


def servers(folder: Path) -> dict[tuple[object, ...], pl.DataFrame]:
    """Return aiconfigurator's vLLM points with no data parallelism, as a plain table for each server."""
    points = pl.read_csv(folder / "aiconfigurator-silicon" / "silicon_sample.csv.gz", infer_schema_length=None)
    points = points.filter(backend="vllm", mode="agg", attention_dp_size=1).with_columns(
        input_tokens="isl",
        output_tokens="osl",
        concurrency="batch_size",
        ttft_ms="silicon_ttft_ms",
        tpot_ms="silicon_tpot_ms",
    )
    return dict(points.partition_by(SERVER, as_dict=True))


def calibrated(benchmarks: Path | pl.DataFrame, **limits: int) -> tuple[str, dict[str, dict[str, float]]]:
    """Return the text of the fitted profile, and its held-out errors."""
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(benchmarks, pl.DataFrame):
            table = benchmarks.select("input_tokens", "output_tokens", "concurrency", "ttft_ms", "tpot_ms")
            table.write_csv(benchmarks := Path(folder, "runs.csv"))
        found = read_benchmarks(str(benchmarks))
    fit, _ = fit_measurements(found, found.limits | limits)
    about = {key: each for key, each in describe(fit, found).items() if each is not None}
    about |= {} if fit.fills_cache else {"cache_is_a_minimum": True}  # It is the most that a run held.
    return profile_yaml(fit.profile, about), about["held_out_error"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="the folder with inferno-llama-8b, aiconfigurator-silicon and llmservingsim-rtx4090"
    )
    parser.add_argument("--write", action="store_true")
    options = parser.parse_args()
    for name, errors in on_other_shapes(options.folder).items():
        print(
            f"inferno, {len(errors)} runs of other shapes, {name}: {np.median(errors):.1%}, at worst {errors.max():.0%}"
        )

    profiles = {
        "llama-8b": (INFERNO, *calibrated(options.folder / "inferno-llama-8b" / "*.json.gz")),
        "llama-8b-rtx4090": (RTX_4090, *calibrated(options.folder / "llmservingsim-rtx4090")),
    }
    medians, tables = [], servers(options.folder)
    for server, table in tables.items():
        gpu, gpus = str(server[1]).removesuffix("_sxm"), table["tp_size"][0]
        is_shipped = (server[0], server[2]) == SHIPPED_MODEL and (gpu, gpus) in SHIPPED_SERVERS
        try:
            text, error = calibrated(
                table, gpus_per_replica=gpus, **LARGE_GPU_LIMITS.get(gpu, {}) if is_shipped else {}
            )
        except GpusimError:  # This server has too few shapes or loads.
            continue
        medians.append([error[name]["median"] for name in ("tpot_s", "ttft_s")])
        if is_shipped:
            profiles[f"llama-70b-fp8-{gpus}x{gpu}"] = (AICONFIGURATOR.format(COUNTS[gpus], gpu.upper()), text, error)
    print(f"aiconfigurator: {len(medians)} of {len(tables)} servers have enough runs")
    for name, own in zip(("TPOT", "TTFT"), np.array(medians).T, strict=True):
        print(f"  their median {name} errors: median {np.median(own):.1%}, 90th percentile {np.quantile(own, 0.9):.1%}")
    for name, (source, text, error) in profiles.items():
        print(name, error)
        if options.write:
            (SHIPPED / f"{name}.yaml").write_text(f"{text}measurements: {source}\n")


if __name__ == "__main__":
    main()
