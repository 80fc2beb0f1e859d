"""Measure every speed beside its peers in the same run, and write speed.json and speed.png."""

import argparse
import json
from pathlib import Path
from typing import Any

from benchmarks import replaying, scoring, stepping, training
from benchmarks.timing import Clock, Rates, machine
from gpusim.runtime import resolve_device

PARTS = ("steps", "start-up", "fleets", "scaling", "scoring", "replay", "training")
LARGE, SMALL = 65_536, 4096
HEADLINE = f"Cluster-steps a second, {LARGE:,} clusters"


def measure(clock: Clock, parts: list[str], azure_trace: Path | None) -> dict[str, Any]:
    skipped: dict[str, str] = {}
    results: dict[str, Any] = {"machine": machine(clock.device), "rates": {}, "skipped": skipped}

    def record(title: str, rates: Rates) -> None:
        results["rates"][title], ours = rates, next(iter(rates.values()))["median"]
        print(f"\n| {title} | Median | Lowest | Highest | First row / this |\n|---|---|---|---|---|")
        for name, rate in rates.items():
            cells = " | ".join(f"{value:,.{1 if value < 100 else 0}f}" for value in rate.values())
            print(f"| {name} | {cells} | {ours / rate['median']:,.2f} |", flush=True)

    if "steps" in parts:
        for clusters in (LARGE, SMALL):
            record(f"Cluster-steps a second, {clusters:,} clusters", stepping.steps(clock, clusters, skipped))
        if "start-up" in parts:
            names = [name for name in results["rates"][HEADLINE] if name != stepping.BARE]
            results["start_up"] = {name: stepping.start_up(name, LARGE, clock.device) for name in names}
    if "fleets" in parts:
        record(f"Fleet-steps a second, {SMALL:,} clusters", stepping.fleet_steps(clock, SMALL))
    if "scaling" in parts:
        results["scaling"] = stepping.scaling(clock, [2**16, 2**20, 2**22])
        results["traffic"] = stepping.traffic(clock)
    if "scoring" in parts:
        record("Cluster-steps a second, 1,024 rules x 64 episodes", scoring.threshold_rules(clock, skipped))
        for clusters, rates in scoring.hpa_rollouts(clock, [SMALL, LARGE]):
            record(f"Cluster-steps a second, HPA in {clusters:,} clusters", rates)
        if azure_trace is None:
            skipped["HPA beside SimPy"] = "give --azure-trace"
        else:
            record("HPA settings a second, on an hour of traffic", scoring.hpa_settings(clock, azure_trace))
    if "replay" in parts:
        record("Transitions sampled a second", replaying.sampling(clock, skipped))
        for agent in ("dqn", "td3"):
            record(f"{agent.upper()} updates a second", replaying.updating(clock, agent, skipped))
    if "training" in parts:
        for clusters, batch in ((512, 512), (SMALL, 4096)):
            rates = training.transitions(clock._replace(rounds=15), clusters, batch, skipped)
            record(f"DQN transitions a second, {clusters:,} clusters, batches of {batch:,}", rates)
    return results


def plot(results: dict[str, Any], path: Path) -> None:
    from matplotlib import pyplot

    rates = {name: rate for name, rate in results["rates"][HEADLINE].items() if name != stepping.BARE}
    names = sorted(rates, key=lambda name: rates[name]["median"])
    median, lowest, highest = ([rates[name][key] / 1e6 for name in names] for key in ("median", "lowest", "highest"))
    figure, axes = pyplot.subplots(figsize=(8, 3.4), layout="constrained")
    axes.barh(names, median, color=["#2563eb" if name in stepping.OURS else "#9ca3af" for name in names])
    axes.hlines(names, lowest, highest, color="black", linewidth=1)
    for name, value, end in zip(names, median, highest, strict=True):
        axes.annotate(f"{value:.3g}", (end, name), (4, 0), textcoords="offset points", va="center")
    axes.set_xlabel(f"Millions of cluster-steps a second at {LARGE:,} clusters: median, lowest and highest")
    axes.set_title(results["machine"], fontsize=10)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="start-up needs steps too")
    parser.add_argument("--azure-trace", type=Path, help="Azure's 2023 LLM conversation trace, as published")
    parser.add_argument("--out", type=Path, default=Path("runs/speed"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    results = measure(Clock(resolve_device(options.device)), options.parts, options.azure_trace)
    (options.out / "speed.json").write_text(json.dumps(results, indent=2) + "\n")
    print("", json.dumps({key: value for key, value in results.items() if key != "rates"}, indent=2), sep="\n")
    if "steps" in options.parts:
        plot(results, options.out / "speed.png")


if __name__ == "__main__":
    main()
