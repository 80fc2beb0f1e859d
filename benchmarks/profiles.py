"""Compare one run of `tune` that chooses among profiles with a separate run for each: the winner and the CPU time."""

import argparse
import logging
import time
from typing import Any

import gpusim


def _tuned(keys: list[str]) -> tuple[dict[str, Any], float]:
    """Return the summary, and the CPU time of a second run, whose kernels are already compiled."""
    gpusim.tune("llm", keys)
    start = time.process_time()
    return gpusim.tune("llm", keys).summary, time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiles", nargs="+", required=True)
    parser.add_argument("--prices", nargs="+", required=True)
    parser.add_argument("--keys", nargs="+", required=True, help="the load, the SLO and any other keys of `tune`")
    options, times = parser.parse_args(), []
    logging.disable(logging.WARNING)
    for profile, price in zip(options.profiles, options.prices, strict=True):
        try:
            summary, seconds = _tuned([*options.keys, f"env.profile={profile}", f"env.gpu_hour_price={price}"])
        except gpusim.GpusimError as error:
            print(f"{profile}: {error}")
            continue
        times.append(seconds)
        chosen = summary["recommended"]
        print(f"{profile}: {chosen['policy']}, {chosen['fit']['cost_per_30_days']:,.0f} per 30 days, {seconds:.1f} s")
    lists = f"tune.profiles=[{','.join(options.profiles)}]", f"tune.gpu_hour_prices=[{','.join(options.prices)}]"
    summary, seconds = _tuned([*options.keys, *lists])
    chosen = summary["recommended"]
    print(f"Together: {chosen['profile']}, {chosen['policy']}, {chosen['fit']['cost_per_30_days']:,.0f} per 30 days")
    print(f"That took {seconds:.1f} s, which is {seconds * len(times) / sum(times):.2f} times the mean separate run")


if __name__ == "__main__":
    main()
