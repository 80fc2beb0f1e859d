"""Benchmark files and profiles are read rightly whatever wrote them, or are refused in one line."""

import dataclasses
import gzip
import json
import random
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
import yaml

from gpusim import GpusimError
from gpusim.commands.calibrate import fit_measurements
from gpusim.fitting.calibration.coverage import CLIENTS, SHAPES, command_for
from gpusim.fitting.calibration.reading import read_benchmarks
from gpusim.settings.profile import LIMITS, SHIPPED, read_profile

NAN = float("nan")
PROFILE = (SHIPPED / "llama-8b.yaml").read_text()
# Every sample is one run of 8 clients, with 500 tokens in and 101 out, a TTFT of 80 ms and a TPOT of 20 ms.
VLLM = {"model_id": "m", "num_prompts": 200, "completed": 200, "request_rate": "inf", "max_concurrency": 8}
VLLM |= {"total_input_tokens": 100_000, "total_output_tokens": 20_200, "mean_ttft_ms": 80, "mean_tpot_ms": 20}
VLLM |= {"median_ttft_ms": 70, "p99_ttft_ms": 300, "mean_itl_ms": 19, "duration": 52.0}
OLD_SGLANG = {key: VLLM[key] for key in ("completed", "max_concurrency", "total_input_tokens", "total_output_tokens")}
OLD_SGLANG |= {"request_rate": float("inf"), "median_ttft_ms": 80, "median_itl_ms": 15, "mean_e2e_latency_ms": 2080}
INFERENCE_PERF = {
    "load_summary": {"count": 200, "requested_rate": 200, "achieved_rate": 3.8, "concurrency": 8},
    "successes": {
        "count": 200,
        "latency": {
            "normalized_time_per_output_token": {"mean": 0.0206},
            "time_per_output_token": {"mean": 0.02, "max": 0.03},
            "time_to_first_token": {"mean": 0.08, "p90": 0.2},
        },
        "throughput": {"requests_per_sec": 3.8, "output_tokens_per_sec": 388},
        "prompt_len": {"mean": 500},
        "output_len": {"mean": 101},
    },
    "failures": {"count": 0, "prompt_len": None},
}
PRINTED = """vllm bench serve --percentile-metrics e2el,ttft,tpot
Namespace(backend='vllm', model='m', seed=3)
Traffic request rate: inf
Burstiness factor: 1.0 (Poisson process)
Maximum request concurrency: 8
============ Serving Benchmark Result ============
Successful requests:                     200
Benchmark duration (s):                  52.00
Total input tokens:                      100000
Total generated tokens:                  20200
Output token throughput (tok/s):         388.46
---------------Time to First Token----------------
\x1b[1mMean TTFT (ms):\x1b[0m                          80.00
Median TTFT (ms):                        70.00
P99 TTFT (ms):                           300.00
-----Time per Output Token (excl. 1st token)------
Mean TPOT (ms):                          20.00
==================================================
"""
TABLE = "input_tokens,output_tokens,concurrency,ttft_ms,tpot_ms\n500,101,8,80,20\n"


def aiperf(ttft_ms=80, model="m", **load):
    means = {"input_sequence_length": ("tokens", 500), "output_sequence_length": ("tokens", 101)}
    means |= {"time_to_first_token": ("ms", ttft_ms), "inter_token_latency": ("ms", 20)}
    phases = [{"name": "first", "kind": "warmup", "type": "poisson", "rate": 1}, {"name": "profiling", **load}]
    config = {"models": {"items": [{"name": model}]}, "endpoint": {"type": "chat"}, "phases": phases}
    warm_up = {"time_to_first_token": {"unit": "ms", "avg": 900}}
    metrics = {name: {"unit": unit, "avg": mean} for name, (unit, mean) in means.items()}
    return {"warmup_metrics": warm_up, "input_config": config} | metrics


def flattened(node, prefix=""):
    for key, value in node.items():
        yield from flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else [(prefix + key, value)]


def as_table(record):
    names, values = zip(*flattened(record), strict=True)
    return f"{','.join(names)}\n{','.join(map(str, values))}\n"


SAMPLES = {
    "vllm": VLLM,
    "vllm as a table": as_table(VLLM),
    "vllm printed": PRINTED,
    "sglang with medians": OLD_SGLANG,
    "inference-perf": INFERENCE_PERF,
    "inference-perf as a table": as_table(INFERENCE_PERF),
    "aiperf": aiperf(type="concurrency", concurrency=8),
    "nested": {"isl": 500, "osl": 101, "runs": [{"concurrency": 8, "result": {"meanTTFTMs": 80, "tpot_s": 0.02}}]},
    "fenced": f"```json\n{json.dumps(VLLM)}\n```",
    "table": TABLE,
    "markdown": "|ISL|OSL|Concurrency|TTFT (s)|ITL avg (µs)|\n|-|-|-|-|-|\n| 500 | 101 | 8 | 0.08 | 20000 |",
    "aligned": "isl  osl  concurrency  ttft_ms  tpot_ms\n500  101  8            80       20\n",
    "titled": "Sweep, March\n\nisl;osl;output tokens/s;concurrency;ttft_ms;tpot_us\n500;101;388;8;80,0;20.000\n",
}


def save(path, contents):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(contents if isinstance(contents, str) else json.dumps(contents), "utf-8")
    return str(path)


@pytest.mark.parametrize("name", SAMPLES)
def test_every_layout_gives_the_same_run(tmp_path, name):
    (run,) = read_benchmarks(save(tmp_path / "result", SAMPLES[name])).runs
    np.testing.assert_allclose(run[:6], [500, 101, 0.08, 0.02, NAN, 8])


def test_a_measured_concurrency_is_no_limit_on_clients(tmp_path):
    sglang = VLLM | {"request_rate": 4, "max_concurrency": None, "concurrency": 7.9}
    (run,) = read_benchmarks(save(tmp_path / "result", sglang)).runs
    np.testing.assert_allclose(run[4:6], [4, NAN])


def test_what_is_printed_before_a_result_belongs_to_that_result_alone(tmp_path):
    unlimited = PRINTED.replace("Maximum request concurrency: 8\n", "")
    ramp = unlimited.replace("Traffic request rate: inf", "Traffic ramp-up strategy: linear.")
    found = read_benchmarks(save(tmp_path / "log", PRINTED + ramp + unlimited.replace("rate: inf", "rate: 4.0")))
    np.testing.assert_allclose([run[4:6] for run in found.runs], [[NAN, 8], [4, NAN]])
    assert found.models == {"m"} and "ramped" in min(found.dropped)


def test_a_folder_gives_each_run_once_and_no_warm_up(tmp_path):
    for folder, ttft_ms in (("", 80), ("phases/profiling", 80), ("phases/first", 900), ("other/warmup", 700)):
        save(tmp_path / "a" / folder / "profile_export_aiperf.json", aiperf(ttft_ms, type="constant", rate=4))
    save(tmp_path / "b.json", VLLM | {"mean_ttft_ms": 80.001})
    save(tmp_path / "b.log", PRINTED)
    constant, closed = read_benchmarks(str(tmp_path)).runs
    assert (constant.ttft_s, constant.request_rate, constant.is_poisson, closed.concurrency) == (0.08, 4, False, 8)


def test_the_limits_of_a_server_are_read_from_any_section(tmp_path):
    server = {"tp_size": 4, "pp_size": 2, "max_total_num_tokens": 9000, "chunked_prefill_size": -1}
    found = read_benchmarks(save(tmp_path / "result", VLLM | {"server_info": server, "max_num_seqs": "256"}))
    assert found.limits == {"gpus_per_replica": 8, "kv_cache_tokens": 9000, "max_num_seqs": 256}


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (VLLM | {"max_concurrency": None, "ramp_up_strategy": "linear"}, "ramped up"),
        ([aiperf(model=name, concurrency=8) for name in "ab"], "several models, a, b"),
        (PRINTED + PRINTED.replace("model='m'", "model='n'"), "several models, m, n"),
        (aiperf(concurrency=[8, 16]), "several values of concurrency"),
        (INFERENCE_PERF | {"failures": {"count": 50}}, "requests failed"),
        (TABLE.replace("ttft_ms", "ttft"), "name it ttft_ms or ttft_s"),
        (TABLE.replace("80,20", "0.08,0.02"), "possible size in its unit"),
        (TABLE.replace("500", '"1,024"'), "workload.decimal"),
        (TABLE.replace("500", "1,024"), "other cells than its header"),
        (TABLE.replace(",8,", ",many,"), "concurrency is not a number"),
        (TABLE + "".join(f"500,101,8,{81 + n},20\n" for n in range(2000)), "past 2,000 runs"),
        (TABLE.replace("\n", ",x" * 1000 + "\n"), "over 1,000 columns"),
        ("[" * 100_000, "too deep"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_a_file_that_would_mislead_is_refused(tmp_path, contents, message):
    with pytest.raises(GpusimError, match=message):
        read_benchmarks(save(tmp_path / "result", contents))


def test_every_suggested_run_has_a_seed_of_its_own():
    page = (Path(__file__).parents[1] / "docs/how-to/calibrate.md").read_text()
    for loop in (command_for(SHAPES, CLIENTS, None), page.split("```sh")[1].split("```")[0]):
        echoed = subprocess.run(["sh", "-c", f'vllm() {{ echo "$@"; }}; {loop}'], capture_output=True, text=True)
        assert len(set(re.findall(r"--seed (\d+) ", echoed.stdout))) == len(SHAPES) * len(CLIENTS)


def sweep():
    rows = [f"{prompt},256,{n},{prompt / 20 + n},{8 + n * prompt / 9000}" for prompt in (256, 4096) for n in (1, 8, 32)]
    return "\n".join([TABLE.splitlines()[0], *rows])


def test_a_profile_holds_no_guess_and_asks_for_what_it_lacks(cli):
    save(Path("runs.csv"), sweep())
    assert "calibrate.max_num_seqs is over" in cli.error(
        "calibrate", "benchmarks=runs.csv", "calibrate.max_num_seqs=99999"
    )
    assert "cannot be used yet" in cli("calibrate", "benchmarks=runs.csv", "calibrate.max_num_seqs=64").err
    stored = yaml.safe_load(Path("profile.yaml").read_text())
    lacking = {"gpus_per_replica": 4, "kv_cache_tokens": 500_000, "max_num_batched_tokens": 2048}
    assert {key for key in LIMITS if stored[key] is None} == set(lacking)
    assert set(re.findall(r"calibrate\.(\w+)=", cli.error("compare", "env=llm", "env.profile=profile.yaml"))) == set(
        lacking
    )
    profile = read_profile(save(Path("profile.yaml"), yaml.safe_dump(stored | lacking)))
    assert (profile.gpus_per_replica, profile.max_num_seqs) == (4, 64)


@pytest.mark.parametrize(
    ("tokens", "message"), [("100,10", "raise calibrate.kv_cache_tokens"), ("1,9e5", "iterations")]
)
def test_timed_requests_that_cannot_be_simulated_are_refused_before_the_search(tmp_path, tokens, message):
    rows = "".join(f"{second},{tokens},20,5\n" for second in range(30))
    found = read_benchmarks(save(tmp_path / "log.csv", "arrival_s,input_tokens,output_tokens,ttft_ms,tpot_ms\n" + rows))
    with pytest.raises(GpusimError, match=message):
        fit_measurements(found, {"kv_cache_tokens": 50})


ALIASES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(30))


def changed(key, value):
    return re.sub(rf"(?m)^{key}: .*", f"{key}: {value}", PROFILE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ALIASES + changed("version", "*a30"), "with a version"),
        (ALIASES + changed("iteration_s", "*a30"), "iteration_s is not valid"),
        (ALIASES + PROFILE + "<<: *a0", "no plain name"),
        (PROFILE + "max_num_seqs: 8", "repeated"),
        (PROFILE + "x: " + "[" * 600, "not valid YAML"),
        (PROFILE + "#" * 2**16, "is no profile"),
        (PROFILE.replace("max_num_seqs", "MAX-NUM-SEQS"), "write max_num_seqs"),
        (changed("max_num_seqs", "true"), "max_num_seqs is not valid"),
        (changed("iteration_s", "1e-300"), "iteration_s is not from"),
        *((changed(key, limit.most + 1), f"{key} is over") for key, limit in LIMITS.items()),
    ],
    ids=lambda value: value[-20:],
)
def test_a_profile_past_a_limit_is_refused(tmp_path, text, message):
    with pytest.raises(GpusimError, match=message):
        read_profile(save(tmp_path / "profile.yaml", text))


ODD = ["", "0", "-1", "1e308", "1e-320", "NaN", "Infinity", "null", "true", "[]", "{}", '[[1], {"a": 2}]', '"x"', '"']
ODD += ["9" * 400, '"\\ud800\\n"', "1,5", "\n", "*a", "!!python/none x", "2e6", "0.001", "\0", "٣"]


def damaged(text, rng):
    """Put odd values in the place of some words or numbers, and sometimes damage the bytes too."""
    parts = re.split(r'("[^"]*"|[\w.]+)', text)
    for _ in range(rng.randint(1, 3)):
        parts[rng.randrange(1, len(parts), 2)] = rng.choice(ODD + parts[1::2][:5])
    data = "".join(parts).encode(rng.choice(["utf-8"] * 5 + ["utf-16"]))
    cut = rng.randrange(len(data) + 1)
    return rng.choice([data] * 6 + [data[:cut], data[:cut] + rng.randbytes(4) + data[cut:], gzip.compress(data)[:cut]])


def outcome(function, *arguments):
    """Return the function's result, or None if it gave an error of one line."""
    try:
        return function(*arguments)
    except GpusimError as error:
        message = str(error)
    assert len(message.encode().splitlines()) == 1 and len(message) < 1500
    return None


@pytest.mark.parametrize(("seed", "trials"), [(0, 150)])
def test_damaged_files_give_only_results_or_errors_of_one_line(tmp_path, seed, trials):
    rng, path, results = random.Random(seed), tmp_path / "file", 0
    texts = [each if isinstance(each, str) else json.dumps(each) for each in SAMPLES.values()]
    for _ in range(trials):
        path.write_bytes(damaged(rng.choice(texts), rng))
        if found := outcome(read_benchmarks, str(path)):
            results += 1
            assert np.isfinite([run[:4] for run in found.runs]).all()
        path.write_bytes(damaged(PROFILE.partition("model")[0], rng))
        if profile := outcome(read_profile, str(path)):
            assert all(0 <= value <= 2**31 for value in dataclasses.astuple(profile))
    assert 0.1 < results / trials < 0.9


@pytest.mark.parametrize(("seed", "trials"), [(1, 1), (2, 1)])
def test_runs_with_extreme_values_give_only_profiles_or_errors_of_one_line(tmp_path, seed, trials):
    rng = random.Random(seed)
    for _ in range(trials):
        header, *rows = (line.split(",") for line in sweep().splitlines())
        header[2] = rng.choice(["concurrency", "request_rate"])
        for _ in range(3):
            rows.append(list(rng.choice(rows)))
            rows[-1][rng.randrange(5)] = rng.choice(["1", "2", "0.11", "59000", "999999", "1e7"])
        found = read_benchmarks(save(tmp_path / "runs.csv", "\n".join(map(",".join, [header, *rows]))))
        if fitted := outcome(
            fit_measurements,
            found,
            {key: rng.choice([1, 512, LIMITS[key].most]) for key in LIMITS},
        ):
            assert np.isfinite(dataclasses.astuple(fitted[0].profile)).all()
