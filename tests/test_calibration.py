import dataclasses
import itertools
import json
import re
import shlex
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gpusim import GpusimError
from gpusim.fitting.calibration.measurements import Run
from gpusim.fitting.calibration.reading import read_benchmarks
from gpusim.fitting.calibration.steady import columns_of, predict
from gpusim.settings.profile import SHIPPED, Profile, read_profile, shipped_profiles
from gpusim.sim.services.llm.scheduler import serve

TRUTH = Profile(
    iteration_s=0.012,
    prompt_token_s=4e-5,
    decode_request_s=6e-5,
    context_token_s=9e-8,
    prompt_quadratic_s=1e-9,
    ttft_overhead_s=0.02,
    kv_cache_tokens=2_000_000,
)
LIMITS = ("calibrate.gpus_per_replica=2", "calibrate.max_num_seqs=1024", "calibrate.max_num_batched_tokens=8192")
HEADER = "input_tokens,output_tokens,request_rate,concurrency,ttft_ms,tpot_ms\n"


def plain_engine(profile, times, prompts, outputs):
    """The same scheduler with lists and dicts -> each request's first and last token."""
    waiting = [
        {"at": at, "prompt": p, "output": o, "cached": 0, "tokens": []}
        for at, p, o in zip(times, prompts, outputs, strict=True)
    ]
    everyone, running, now = list(waiting), [], -np.inf

    def size(request):
        return request["prompt"] + len(request["tokens"])

    while waiting or running:
        now = now if running else max(now, waiting[0]["at"])
        may_admit = sum(map(size, running)) <= profile.kv_cache_tokens
        while sum(map(size, running)) > profile.kv_cache_tokens:
            running[-1]["cached"] = 0
            waiting.insert(0, running.pop())
        room, batch, took = profile.max_num_batched_tokens, [], profile.iteration_s
        while room:
            if len(batch) == len(running):
                if not (may_admit and waiting and waiting[0]["at"] <= now and len(running) < profile.max_num_seqs):
                    break
                if sum(map(size, [*running, waiting[0]])) > profile.kv_cache_tokens:
                    break
                running.append(waiting.pop(0))
            batch.append(request := running[len(batch)])
            before, after = request["cached"], min(size(request), request["cached"] + room)
            if request["tokens"] and size(request) - before == 1:
                took += profile.decode_request_s + profile.context_token_s * after
            else:
                took += profile.prompt_token_s * (after - before) + profile.prompt_quadratic_s * (after**2 - before**2)
            request["cached"], room = after, room - (after - before)
        now += took
        for request in batch:
            request["tokens"] += [now] if request["cached"] == size(request) else []
        running = [request for request in running if len(request["tokens"]) < request["output"]]
    return np.array([(request["tokens"][0], request["tokens"][-1]) for request in everyone]).T


@given(st.integers(0, 2**32), st.integers(1, 8), st.integers(1, 90), st.integers(80, 300))
def test_the_engine_agrees_with_a_plain_one_under_every_limit(seed, most_running, batch, cache):
    rng = np.random.default_rng(seed)
    profile = dataclasses.replace(TRUTH, max_num_seqs=most_running, max_num_batched_tokens=batch, kv_cache_tokens=cache)
    times, prompts, outputs = rng.exponential(0.08, 25).cumsum(), rng.integers(1, 40, 25), rng.integers(1, 40, 25)
    (first, last), got = plain_engine(profile, times, prompts, outputs), serve(profile, times, prompts, outputs)
    np.testing.assert_allclose(got.ttft_s, first - times + 0.02)
    np.testing.assert_allclose(got.tpot_s * (outputs - 1), last - first, atol=1e-12)


def test_a_lone_request_takes_what_the_formula_says():
    profile = dataclasses.replace(TRUTH, max_num_batched_tokens=400)
    got = serve(profile, np.zeros(1), np.array([1000]), np.array([101]))
    assert got.ttft_s == pytest.approx(0.02 + 3 * 0.012 + 1000 * 4e-5 + 1000**2 * 1e-9)  # in three chunks
    assert got.tpot_s == pytest.approx(0.012 + 6e-5 + 9e-8 * 1050.5)


def simulated(prompt, output, load, profile=TRUTH):
    """A run under Poisson arrivals, at this share of the rate that no batch could keep up with."""
    rate = load / (prompt * 4e-5 + prompt**2 * 1e-9 + output * (6e-5 + 9e-8 * (prompt + output / 2)))
    times = np.random.default_rng(0).exponential(1, 4000).cumsum()
    got = serve(profile, times / times[-1] * 4000 / rate, np.full(4000, prompt), np.full(4000, output))
    return Run(prompt, output, got.ttft_s[1000:3000].mean(), got.tpot_s[1000:3000].mean(), rate)


def table_of(shapes, loads=(0.05, 0.3, 0.6)):
    runs = [simulated(*shape, load) for shape in shapes for load in loads]
    return HEADER + "".join(
        f"{run[0]},{run[1]},{run.request_rate},,{run.ttft_s * 1e3},{run.tpot_s * 1e3}\n" for run in runs
    )


def test_a_profile_fitted_to_the_engine_predicts_other_shapes(cli):
    Path("runs.csv").write_text(table_of([(256, 256), (1024, 1024), (4096, 256)]) + "256,256,9,,-3e9,14\n")
    result = cli("calibrate", "benchmarks=runs.csv", *LIMITS, "calibrate.kv_cache_tokens=2000000", "out=a/profile.yaml")
    assert "1 dropped, as its TTFT" in result.err and "row 11" in result.err

    profile = read_profile("a/profile.yaml")
    assert (profile.iteration_s, profile.gpus_per_replica) == (pytest.approx(TRUTH.iteration_s, rel=0.03), 2)
    others = columns_of([simulated(2048, 64, 0.5), simulated(128, 512, 0.4), simulated(3000, 700, 0.2)])
    predicted = predict(dataclasses.replace(profile, kv_cache_tokens=TRUTH.kv_cache_tokens), others)
    np.testing.assert_allclose(predicted.tpot_s, others["tpot_s"], rtol=0.06)
    np.testing.assert_allclose(predicted.ttft_s, others["ttft_s"], rtol=0.1)

    stored = yaml.safe_load(Path("a/profile.yaml").read_text())
    assert stored["version"] == 1 and 0 < stored["held_out_error"]["tpot_s"]["median"] < 0.05
    assert '<div id="ttft_s">' in Path("a/profile.fit.html").read_text()
    assert "already exists" in cli.error("calibrate", "benchmarks=runs.csv", "out=a/profile.yaml")


@pytest.mark.parametrize("told_by", ["column", "key"])
def test_tokens_that_hit_the_cache_in_a_benchmark_do_not_make_the_profile_faster(cli, told_by):
    rows, names = (
        [],
        "input_tokens,output_tokens,request_rate,ttft_ms,tpot_ms" + ",cached_tokens" * (told_by == "column"),
    )
    for (prompt, output), rate in itertools.product([(512, 256), (2048, 512), (8192, 128)], (0.2, 1, 2)):
        times, cached = np.random.default_rng(0).exponential(1 / rate, 600).cumsum(), prompt * 3 // 4
        got = serve(TRUTH, times, *(np.full(600, each) for each in (prompt, output, cached)))
        row = prompt, output, rate, 1e3 * got.ttft_s.mean(), 1e3 * got.tpot_s.mean(), cached
        rows.append(",".join(map(str, row[: names.count(",") + 1])))
    Path("runs.csv").write_text("\n".join([names, *rows]))
    keys = ["calibrate.prefix_hit_rate=0.75"] * (told_by == "key")
    assert cli("calibrate", "benchmarks=runs.csv", *LIMITS, "calibrate.kv_cache_tokens=2000000", *keys).code == 0
    cold = (serve(each, np.zeros(1), np.array([4000]), np.array([2])) for each in (read_profile("profile.yaml"), TRUTH))
    assert next(cold).ttft_s == pytest.approx(next(cold).ttft_s, rel=0.1)


def test_timed_requests_give_back_their_engine(cli):
    rng = np.random.default_rng(0)
    truth = dataclasses.replace(TRUTH, decode_request_s=4e-5, prompt_quadratic_s=0, kv_cache_tokens=6000)
    times, prompts, outputs = rng.exponential(0.15, 90).cumsum(), rng.integers(50, 1500, 90), rng.integers(20, 150, 90)
    rows = zip(times, prompts, outputs, *(1e3 * each for each in serve(truth, times, prompts, outputs)), strict=True)
    Path("log.csv").write_text(
        "arrival_s,input_tokens,output_tokens,ttft_ms,tpot_ms\n" + "\n".join(",".join(map(str, row)) for row in rows)
    )
    assert cli("calibrate", "benchmarks=log.csv", *LIMITS, "calibrate.kv_cache_tokens=6000").code == 0
    assert read_profile("profile.yaml").iteration_s == pytest.approx(truth.iteration_s, rel=0.05)
    assert yaml.safe_load(Path("profile.yaml").read_text())["held_out_error"]["tpot_s"]["median"] < 0.05


def test_too_few_shapes_get_the_commands_for_the_others(cli):
    Path("runs.csv").write_text(table_of([(1024, 1024)], loads=np.linspace(0.05, 0.6, 6)))
    command = cli.error("calibrate", "benchmarks=runs.csv").partition("add: ")[2]
    assert [path.name for path in Path().iterdir()] == ["runs.csv"]
    echoed = subprocess.run(
        ["sh", "-c", f'MODEL=m; vllm() {{ echo "$@"; }}; {command}'], capture_output=True, text=True
    )
    asked = re.findall(r"input-len (\d+) --random-output-len (\d+) --ignore-eos --max-concurrency (\d+)", echoed.stdout)
    assert {each[:2] for each in asked} == {("256", "256"), ("4096", "256")} and len(asked) == 10
    assert shlex.split(echoed.stdout)[:4] == ["bench", "serve", "--model", "m"]


def guidellm(strategy):
    means = {
        "prompt_token_count": 500,
        "output_token_count": 100,
        "time_to_first_token_ms": 80,
        "requests_per_second": 3.9,
    }
    means |= {"inter_token_latency_ms": 20, "time_per_output_token_ms": 20.6}
    metrics = {name: {"successful": {"mean": mean}} for name, mean in means.items()}
    return {"benchmarks": [{"config": {"strategy": strategy}, "duration": 60, "metrics": metrics}]}


def aiperf(config):
    means = {"input_sequence_length": ("tokens", 500), "output_sequence_length": ("tokens", 100)}
    means |= {
        "time_to_first_token": ("ms", 80),
        "inter_token_latency": ("us", 20_000),
        "request_throughput": ("requests/sec", 3.9),
    }
    return {name: {"unit": unit, "avg": mean} for name, (unit, mean) in means.items()} | {"input_config": config}


def vllm(rate, clients):
    totals = {"completed": 200, "num_prompts": 200, "total_input_tokens": 100_000, "total_output_tokens": 20_000}
    return totals | {
        "request_rate": rate,
        "max_concurrency": clients,
        "mean_ttft_ms": 80,
        "mean_tpot_ms": 20,
        "mean_itl_ms": 19,
    }


@pytest.mark.parametrize(
    ("contents", "rate", "clients"),
    [
        (vllm(4, None), 4, np.nan),
        (vllm(4, 64), 4, np.nan),
        (vllm("inf", 8), np.nan, 8),
        (vllm("inf", None), np.nan, 200),
        (guidellm({"type_": "constant", "rate": 4, "max_concurrency": 512}), 4, np.nan),
        (guidellm({"type_": "concurrent", "streams": 8}), np.nan, 8),
        (guidellm({"type_": "synchronous"}), np.nan, 1),
        (aiperf({"loadgen": {"concurrency": 8, "request_rate": None}}), np.nan, 8),
        (aiperf({"phases": [{"name": "warmup", "rate": 1}, {"name": "profiling", "rate": 4}]}), 4, np.nan),
        (aiperf({"perf_analyzer": {"stimulus": {"concurrency": 8}}}), np.nan, 8),
        (HEADER + "500,100,4,,80,20\n", 4, np.nan),
        ("Input Tokens;Output Tokens;Concurrency;TTFT (ms);TPOT (ms)\r\n500;100;8;80,0;20,0\r\n", np.nan, 8),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_each_tool_gives_the_same_run(tmp_path, contents, rate, clients):
    (tmp_path / "result").write_text(contents if isinstance(contents, str) else json.dumps(contents))
    (run,) = read_benchmarks(str(tmp_path / "res*")).runs
    np.testing.assert_allclose(run[:6], [500, 100, 0.08, 0.02, rate, clients])


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ([], "no file matches"),
        ([{"other": 1}], "holds no result"),
        (["input_tokens,ttft_ms\n1,2\n"], "no column output_tokens, tpot_ms, request_rate or concurrency"),
        ([vllm(4, None) | {"completed": 0}], "was dropped"),
        ([aiperf({"concurrency": 8}) | {"was_cancelled": True}], "was dropped"),
        ([{"benchmarks": [{}]}], "holds no result"),
        ([vllm(4, None) | {"model_id": name} for name in "ab"], "several models"),
        ([vllm(4, None) | {"max_num_seqs": limit} for limit in (8, 16)], "one server"),
        ([vllm(4, None) | {"random_prefix_len": 500}], "add calibrate.prefix_hit_rate"),
    ],
)
def test_benchmarks_that_cannot_be_used_get_one_line(cli, files, message):
    for index, contents in enumerate(files):
        Path(f"{index}.json").write_text(contents if isinstance(contents, str) else json.dumps(contents))
    assert message in cli.error("calibrate", "benchmarks=*.json")


def test_profiles_are_versioned_and_checked(tmp_path):
    for name in shipped_profiles():  # A name such as 4xh100 counts the GPUs.
        assert read_profile(name).gpus_per_replica == int((re.findall(r"-(\d)x", name) or [1])[0])
        assert {"measurements", "held_out_error"} <= yaml.safe_load((SHIPPED / f"{name}.yaml").read_text()).keys()
    for change, message in (({"version": 2}, "upgrade gpusim"), ({"iteration_s": -1}, "iteration_s is not valid")):
        (tmp_path / "profile.yaml").write_text(yaml.safe_dump({"version": 1, **dataclasses.asdict(TRUTH), **change}))
        with pytest.raises(GpusimError, match=message):
            read_profile(str(tmp_path / "profile.yaml"))
