"""Measure the time and peak memory of `gpusim trace` on a large request log."""

import argparse
import json
import multiprocessing
import tempfile
from pathlib import Path

from benchmarks.memory import run_gpusim


def write_log(path: Path, rows: int, is_shuffled: bool = False) -> None:
    import numpy as np  # Only the child imports these, since a process's peak memory includes its parent's.
    import polars as pl

    rng = np.random.default_rng(0)
    microseconds = 1_700_000_000 * 10**6 + rng.exponential(86_400 * 10**6 / rows, rows).cumsum().astype(np.int64)
    if is_shuffled:
        rng.shuffle(microseconds)
    columns = {"ContextTokens": rng.integers(1, 8000, rows), "GeneratedTokens": rng.integers(1, 1000, rows)}
    frame = pl.DataFrame({"TIMESTAMP": pl.Series(microseconds).cast(pl.Datetime("us")), **columns})
    frame.write_csv(path, datetime_format="%Y-%m-%d %H:%M:%S%.6f")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    rows = parser.parse_args().rows
    token_rates = ["workload.tokens_in_per_s=5000", "workload.tokens_out_per_s=33"]
    cases = {"Timestamps": (False, []), "With token counts": (False, token_rates), "And shuffled": (True, token_rates)}
    with tempfile.TemporaryDirectory() as folder:
        print(f"| {rows:,} rows | MB | Seconds | Peak GB |\n|---|---|---|---|")
        for label, (is_shuffled, extra) in cases.items():
            if not (path := Path(folder, f"{is_shuffled}.csv")).exists():
                writer = multiprocessing.Process(target=write_log, args=(path, rows, is_shuffled))
                writer.start()
                writer.join()
            output, seconds, gigabytes = run_gpusim("trace", f"workload.path={path}", *extra)
            assert json.loads(output)["total_arrivals"] == rows
            print(f"| {label} | {path.stat().st_size / 1e6:,.0f} | {seconds:.1f} | {gigabytes:.2f} |")


if __name__ == "__main__":
    main()
