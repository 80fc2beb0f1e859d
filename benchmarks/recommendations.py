"""Test the HPA that `tune` recommends for ServeGen's services, on a fresh request log of a day that it never saw."""

import argparse
import statistics
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import gpusim
from gpusim.common.errors import log
from gpusim.evaluation.events import simulate_events
from gpusim.policy import Policy
from tests.helpers import policy_named, problem, static

BIN_S, DAY_BINS, WARM_UP_BINS = 600, 144, 12
DURATION_S, COLD_START_S = 8.0, 180.0
LONGER, SLOWER = 1.05, 1.15  # The real requests and starts take this much longer than `tune` was told.
FLEET = ["env.slots_per_gpu=8", "env.gpus_per_replica=1", "env.max_gpus=4096", "slo.p95_wait_s=2"]


class Row(NamedTuple):
    confidence: float
    metrics: dict[str, Any]  # those of the recommendation, in the event simulation of the fresh log
    fixed_cost: float  # the bill of the smallest fixed fleet that holds on that log


def service(path: Path, days: int, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Return each bin's rate and CV, with gaps filled. The days before the last have this mean `rate`."""
    table = pl.read_csv(path, has_header=path.read_text()[0].isalpha(), columns=[0, 1, 2], infer_schema_length=None)
    _, rates, cvs = table.cast(pl.Float64).to_numpy()[: days * DAY_BINS].T
    known = np.flatnonzero((rates > 0) & (cvs > 0))
    rates, cvs = (np.interp(np.arange(len(rates)), known, each[known]) for each in (rates, cvs))
    return rates * (rate / rates[:-DAY_BINS].mean()), cvs


def request_times(rates: np.ndarray, cvs: np.ndarray) -> np.ndarray:
    """Draw a gamma renewal process. It shares no code with gpusim's draws."""
    rng, now, times = np.random.default_rng(1), 0.0, []
    for number, (rate, cv) in enumerate(zip(rates, cvs, strict=True)):
        while now < (end := (number + 1) * BIN_S):
            drawn = now + rng.gamma(1 / cv**2, cv**2 / rate, int(rate * BIN_S) + 100).cumsum()
            times.append(drawn := drawn[: np.searchsorted(drawn, end) + 1])
            now = drawn[-1]
    return np.concatenate(times)[:-1]


def judge(rates: np.ndarray, cvs: np.ndarray, overrides: list[str], folder: Path) -> Row:
    pl.DataFrame({"time_s": np.arange(len(rates)) * BIN_S, "rate": rates, "arrival_cv": cvs}).write_csv(
        folder / "rates.csv"
    )
    stated = [f"workload.duration_s={DURATION_S}", f"env.cold_start_s={COLD_START_S}", "workload.test_days=1"]
    tuned = gpusim.tune(
        "inference",
        [f"workload.path={folder}/rates.csv", *FLEET, *stated, "policies=[hpa]", *overrides],
        out=folder / "tuned",
    )

    last = slice(-DAY_BINS - WARM_UP_BINS, None)
    pl.DataFrame({"time_s": request_times(rates[last], cvs[last])}).write_parquet(folder / "log.parquet")
    real = [f"workload.duration_s={LONGER * DURATION_S}", f"env.cold_start_s={SLOWER * COLD_START_S}", *FLEET]
    real += ["workload.test_days=1", "eval.draws=1", "eval.replay_requests=1_000_000_000", "compile=true"]
    real += [each for each in overrides if each.startswith("slo.")]
    built = problem("env=inference", f"workload.path={folder}/log.parquet", *real)

    def simulated(policy: Policy) -> dict[str, Any]:
        score = simulate_events(built.scored, policy, built.settings.eval)
        assert score is not None
        return score.metrics

    too_few, enough = 0, 16
    while not simulated(static(enough))["meets_objective"] and enough < 4096:
        too_few, enough = enough, 2 * enough
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if simulated(static(middle))["meets_objective"] else (middle, enough)
    recommended = simulated(policy_named(built, f"{folder}/tuned/hpa.yaml"))
    return Row(tuned.summary["recommended"]["confidence"], recommended, simulated(static(enough))["cost"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--days", type=int, default=14, help="the days to use, of which the last is the test day")
    parser.add_argument("--rate", type=float, default=8.0, help="the mean requests a second")
    parser.add_argument("--keys", nargs="*", default=[], help="more keys, such as slo.every_s=3600")
    options, rows = parser.parse_args(), []
    log.disabled = True
    print("| Service | Confidence | SLO | p95 wait | Hours missed | Bill over the fixed fleet's |\n" + "|---" * 6 + "|")
    for path in options.traces:
        with tempfile.TemporaryDirectory() as folder:
            rows.append(row := judge(*service(path, options.days, options.rate), options.keys, Path(folder)))
        metrics, name = row.metrics, f"{path.parent.name}/{path.stem}"
        verdict = "holds" if metrics["meets_objective"] else "**misses**"
        cells = f"{row.confidence:.2f} | {verdict} | {metrics['wait_p95_s']:.2f} s"
        print(
            f"| `{name}` | {cells} | {metrics['hours_missed']:.0f} | {metrics['cost'] / row.fixed_cost:.2f} |",
            flush=True,
        )
    held, stated = sum(row.metrics["meets_objective"] for row in rows), statistics.fmean(row.confidence for row in rows)
    ratio = statistics.median(row.metrics["cost"] / row.fixed_cost for row in rows)
    print(f"| Mean; count; median | {stated:.2f} | {held} of {len(rows)} | | | {ratio:.2f} |")


if __name__ == "__main__":
    main()
