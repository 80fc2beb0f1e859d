"""Set gpusim beside recorded runs of real fleets. docs/explanation/real-runs.md describes the data and the method."""

import argparse
import gzip
import json
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl
import yaml
from scipy.optimize import nnls

from gpusim.autoscalers import catalogue
from gpusim.commands.config import compose
from gpusim.commands.inputs import read_inputs
from gpusim.evaluation.events.segment import simulate_segment
from gpusim.evaluation.scenario import Span
from gpusim.evaluation.scores import Score, score_all
from gpusim.policy import Policy
from gpusim.policy.rule import as_rule
from gpusim.sim.engines import DROPPED
from tests.llm_cases import Sizes, write_log

BLEND = ("8192:256", "2048:2048", "256:4096")
TTFT_S, TPOT_S = 2.0, 0.05  # The KEDA runs count a request as attained within these.
KEDA_COLD_START_S, RAY_COLD_START_S = 128, 90
TIMEOUT_S = {"knee-8192x256": 60, "knee-2048x2048": 157}  # The other runs' clients give up after 311 s.
RAY_RUNS = {"steady-2": "short", "steady-1": "short", "eager-1": "short", "eager-2": "short", "zero-1": "long"}
RAY_SETTINGS = {
    "Defaults": (),
    "Equal starts": ("env.cold_start_sigma=0",),
    "Equal starts, step of 1 s": ("env.cold_start_sigma=0", "env.step_s=1"),
}
RAY_ROW_S = 5  # A history has a row this often.
Row = Sequence[object]


class Run(NamedTuple):
    """One policy on one request log, in both simulations."""

    fluid: Score
    step_s: float
    by_step: dict[str, np.ndarray]  # This field and the next are from the event simulation.
    seconds: dict[str, np.ndarray]  # Each latency is in order of arrival, and is infinite for a dropped request.

    def replica_seconds(self, name: str = "requested") -> np.ndarray:
        """Return the total of the event simulation, and that of the fluid model."""
        return np.array([self.by_step[name].sum(), self.fluid.timeline[name].sum()]) * self.step_s


def simulate(log: Path, overrides: Iterable[str], policy: Policy | None = None) -> Run:
    """Run the policy, or else the one in `current`, on all of a log. The keys that are left unset are a user's."""
    inputs = read_inputs(compose([f"workload.path={log}", "split=all", "eval.draws=1", *overrides]), None)
    span, step_s = inputs.problem.scored, inputs.settings.env.step_s
    assert isinstance(span, Span)
    if policy is None:
        assert inputs.current is not None
        policy = catalogue.build([inputs.current.rule], span.spec)
    segment = simulate_segment(span, as_rule(policy), inputs.settings.eval, range(span.steps))
    assert segment is not None
    seconds = {name: np.where(each == DROPPED, np.inf, each * step_s) for name, (_, each) in segment.waited.items()}
    return Run(score_all(span, [(policy, 1)])[0], step_s, segment.by_step, seconds)


def keda_run(folder: Path, name: str, seed: int, scratch: Path, *overrides: str) -> tuple[Run, np.ndarray]:
    """Draw a log with each phase's count of requests. Return its run, and the attainment in each phase."""
    phases, rng = pl.read_csv(folder / "phases.csv").filter(run=name), np.random.default_rng(seed)
    times, mixes = [], []
    for start, end, sent, mix in phases.select("start_s", "end_s", "sent", "mix").iter_rows():
        times.append(np.sort(rng.uniform(start, end, sent)))
        mixes += rng.choice(BLEND if mix == "blend" else [mix], sent).tolist()
    times[0][0], tokens = 0.0, np.array([mix.split(":") for mix in mixes], int).T
    keys = ["env=llm", f"env.profile={folder}/fitted-profile.yaml", f"seed={seed}", "env.initial_gpus=1"]
    keys += [f"env.timeout_s={TIMEOUT_S.get(name, 311)}", f"env.cold_start_s={KEDA_COLD_START_S}"]
    keys += [f"current={folder}/scaledobject.yaml", *["env.max_gpus=1"] * name.startswith("knee"), *overrides]
    run = simulate(write_log(scratch / "keda.csv", np.concatenate(times), *tokens), keys)
    is_attained = (run.seconds["ttft"] <= TTFT_S) & (run.seconds["tpot"] <= TPOT_S)
    assert len(is_attained) == len(mixes)
    return run, np.array([each.mean() for each in np.split(is_attained, phases["sent"].to_numpy().cumsum()[:-1])])


def keda(folder: Path, seeds: int, scratch: Path, overrides: list[str]) -> None:
    runs: list[Row] = []
    by_phase: list[Row] = []
    for (name,), real in pl.read_csv(folder / "phases.csv").group_by("run", maintain_order=True):
        results = [keda_run(folder, str(name), seed, scratch, *overrides) for seed in range(seeds)]
        shares, weights = np.array([each for _, each in results]), (real["sent"] / real["sent"].sum()).to_numpy()
        seconds = real["requested_replica_s"].sum()
        errors = 100 * (np.array([run.replica_seconds() for run, _ in results]) / seconds - 1)
        fleet = ["Fixed", "", ""] if str(name).startswith("knee") else [f"{seconds:,}", *spreads(errors, "+.1f")]
        overall = f"{real['attainment'].to_numpy() @ weights:.3f}", *spreads(shares @ weights, ".3f")
        runs.append([f"`{name}`" + "\\*" * (1 in real["router_saturated"]), *fleet, *overall])
        for phase, own, text in zip(real.iter_rows(named=True), shares.mean(0), spreads(shares, ".3f"), strict=True):
            if abs(own - phase["attainment"]) > 0.04:
                when = f"{phase['start_s']:,} to {phase['end_s']:,}" + "\\*" * phase["router_saturated"]
                by_phase.append([f"`{name}`", when, f"{phase['attainment']:.3f}", text])
    errors_of = "Event simulation's error, %", "Fluid model's error, %"
    show(["Run", "Real GPU-seconds", *errors_of, "Real attainment", "Event simulation's attainment"], runs)
    show(["Run", "Phase, s", "Real attainment", "Event simulation's attainment"], by_phase)


def ray_run(folder: Path, name: str, seed: int, *overrides: str) -> np.ndarray:
    """Return the replica-seconds and then the p95 wait, each of the event simulation and of the fluid model."""
    config, log = folder / f"{name.partition('-')[0]}.yaml", folder / f"{RAY_RUNS[name]}.csv"
    (deployment,) = yaml.safe_load(config.read_text())["applications"][0]["deployments"]
    keys = ["env=inference", f"current={config}", f"env.slots_per_gpu={deployment['max_ongoing_requests']}"]
    keys += [f"env.cold_start_s={RAY_COLD_START_S}", "env.min_gpus=0", f"seed={seed}"]
    run = simulate(log, [*keys, f"env.initial_gpus={deployment['autoscaling_config']['min_replicas']}", *overrides])
    waits = np.pad(run.seconds["wait"], (0, len(pl.read_csv(log)) - len(run.seconds["wait"])))
    return np.array([*run.replica_seconds(), np.quantile(waits, 0.95), run.fluid.metrics["wait_p95_s"]])


def ray_serve(folder: Path, seeds: int, scratch: Path, overrides: list[str]) -> None:
    rows: list[Row] = []
    for config in dict.fromkeys(name.partition("-")[0] for name in RAY_RUNS):
        for name in (name for name in RAY_RUNS if name.startswith(config)):
            seconds = pl.read_csv(folder / f"{name}-observed.csv")["replicas"].sum() * RAY_ROW_S
            wait = np.quantile(pl.read_csv(folder / f"{name}-requests.csv")["wait_s"], 0.95)
            rows.append([f"`{config}`", f"Real, run {name[-1]}", f"{seconds:,}", "", f"{wait:.1f}", ""])
        for source, keys in RAY_SETTINGS.items():
            own = np.array([ray_run(folder, name, seed, *keys, *overrides) for seed in range(seeds)])
            rows.append(["", source, *spreads(own[:, :2], ",.0f"), *spreads(own[:, 2:], ".1f")])
    show(["Config", "Source", "Replica-seconds", "Fluid model", "p95 wait, s", "Fluid model"], rows)


def staircase(folder: Path, seeds: int, scratch: Path, overrides: list[str]) -> None:
    rows: list[Row] = []
    for number, path in enumerate(sorted(folder.glob("*.json.gz")), 1):
        bundle = json.loads(gzip.decompress(path.read_bytes()))
        real, replicas = pl.DataFrame(bundle["requests"]).sort("t_arr"), pl.DataFrame(bundle["replicas"])
        first, step_s = real["t_arr"][0], 5
        log = write_log(scratch / "staircase.csv", real["t_arr"] - first, real["in_tok"], real["out_tok"])
        middles = first + (np.arange((real["t_arr"][-1] - first) // step_s + 2) + 0.5) * step_s
        sizes = replicas["ready"].to_numpy()[np.abs(replicas["t"].to_numpy() - middles[:, None]).argmin(1)]
        keys = ["env=llm", "env.cold_start_s=0", "env.initial_gpus=1", "eval.routing=least_busy"]
        run = simulate(log, [*keys, f"env.step_s={step_s}", *overrides], Sizes(sizes))
        fluid = [run.fluid.metrics[f"{name}_p{rank}_s"] for name in ("ttft", "tpot") for rank in (50, 95)]
        for source, (ttft_p50, ttft_p95, tpot_p50, tpot_p95) in (
            ("Real", np.quantile([real["ttft"], real["itl_true"] / 1000], [0.5, 0.95], axis=1).T.flat),
            ("Event simulation", np.quantile([run.seconds["ttft"], run.seconds["tpot"]], [0.5, 0.95], axis=1).T.flat),
            ("Fluid model", fluid),
        ):
            times = f"{ttft_p50:.3f}", f"{ttft_p95:.2f}", f"{tpot_p50 * 1000:.1f}", f"{tpot_p95 * 1000:.1f}"
            rows.append([number if source == "Real" else "", source, *times])
    show(["Run", "Source", "p50 TTFT, s", "p95 TTFT, s", "p50 TPOT, ms", "p95 TPOT, ms"], rows)


def splitwise(folder: Path, seeds: int, scratch: Path, overrides: list[str]) -> None:
    """Fit a profile's five times to all batches but one, and predict that one."""
    table, rows = pl.read_csv(folder / "perf_model.csv.gz"), list[Row]()
    # These batches are recorded as many times quicker than ones of half their size, so they cannot have run whole.
    table = table.filter((pl.col("tensor_parallel") > 2) | (pl.col("batch_size") < 64))
    for (model, gpu), own in table.group_by("model", "hardware", maintain_order=True):
        errors = []
        for server in own.partition_by("tensor_parallel"):
            times = server.group_by("prompt_size", "batch_size", "token_size").agg(
                pl.median("prompt_time", "token_time")
            )
            prompt, batch, output, *measured = times.to_numpy().T
            one, zero = np.ones_like(batch), np.zeros_like(batch)
            prefill = np.stack([one, zero, zero, batch * prompt, batch * prompt**2], 1)
            decode = np.stack([one, batch, batch * (prompt + output / 2), zero, zero], 1)
            shares = np.stack([prefill, decode]) / np.array(measured)[..., None]  # So the errors are relative.
            for held_out in range(len(batch)):
                rest = np.delete(shares, held_out, 1).reshape(-1, 5)
                errors.append(np.abs(shares[:, held_out] @ nnls(rest, np.ones(len(rest)))[0] - 1))
        cells = (f"{np.median(each):.0%}; {each.max():.0%}" for each in np.array(errors).T)
        rows.append([model, gpu, len(errors), *cells])
    show(["Model", "GPU", "Batches", "Prefill: median and worst error", "A token: median and worst error"], rows)


def spreads(samples: np.ndarray, style: str) -> Iterator[str]:
    """Yield the mean of each column of [seeds, columns], with its lowest and its highest value."""
    for column in samples.reshape(len(samples), -1).T:
        mean, low, high = (format(each, style) for each in (column.mean(), column.min(), column.max()))
        yield mean if low == high else f"{mean} ({low} to {high})"


def show(header: Row, rows: list[Row]) -> None:
    first, *rest = ("| " + " | ".join(map(str, row)) + " |" for row in (header, *rows))
    print(first, "|---" * len(header) + "|", *rest, "", sep="\n", flush=True)


PARTS = {"llm-d-keda-h100": keda, "ray-serve": ray_serve, "wva-staircase": staircase, "splitwise": splitwise}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder that holds a folder for each part")
    parser.add_argument("overrides", nargs="*", help="further keys for every simulation")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seeds", type=int, default=8)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        for part in options.parts:
            PARTS[part](options.folder.resolve() / part, options.seeds, Path(scratch), options.overrides)


if __name__ == "__main__":
    main()
