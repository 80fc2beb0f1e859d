"""`gpusim pull` reads a real Prometheus, which holds the samples of a simulated fleet."""

import os
import shutil
import socket
import subprocess
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml

import gpusim
from gpusim import GpusimError
from gpusim.cli import main
from gpusim.traces.prometheus import queries
from gpusim.traces.prometheus.client import Client
from tests.pull import scraped_fleet as fleet

pytestmark = pytest.mark.skipif("GPUSIM_UPSTREAM" not in os.environ, reason="run `make upstream-check`")
PROGRAMS = Path(os.environ.get("GPUSIM_UPSTREAM", ""), "debian/usr/bin")
SPAN = [f"pull.end={fleet.START + fleet.SPAN_S}", f"pull.days={fleet.SPAN_S / 86_400}"]
CHAT = '{namespace="chat",model_name="org/chat"}'
HPA = """\
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: chat}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: chat}
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: Pods
      pods: {metric: {name: "vllm:num_requests_running"}, target: {type: AverageValue, averageValue: "12"}}
"""


@contextmanager
def serving(samples, *flags):
    """Serve a file of samples on the loopback interface, and yield the address."""
    backfill = [PROGRAMS / "promtool", "tsdb", "create-blocks-from", "openmetrics", samples.name, "data"]
    subprocess.run(backfill, cwd=samples.parent, check=True, capture_output=True)
    with running(samples.parent, free_address(), f"--config.file={os.devnull}", *flags) as url:
        yield url


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return f"127.0.0.1:{free.getsockname()[1]}"


@contextmanager
def running(folder, address, *flags):
    flags += (f"--web.listen-address={address}", "--storage.tsdb.path=data", "--log.level=error")
    with subprocess.Popen([PROGRAMS / "prometheus", *flags], cwd=folder) as server:
        try:
            while server.poll() is None and not is_ready(address):
                time.sleep(0.1)
            assert server.poll() is None
            yield f"http://{address}"
        finally:
            server.terminate()


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    """Start a server whose limit on samples is so low that the larger queries need several pages."""
    (samples := tmp_path_factory.mktemp("prometheus") / "samples").write_text(fleet.open_metrics())
    with serving(samples, "--storage.tsdb.retention.time=100y", "--query.max-samples=1500") as address:
        yield address


def is_ready(address):
    try:
        with urllib.request.urlopen(f"http://{address}/-/ready", timeout=5):
            return True
    except OSError:
        return False


@pytest.fixture(scope="module")
def pulled(url, tmp_path_factory):
    return gpusim.pull(url, CHAT, SPAN, out=tmp_path_factory.mktemp("pulled") / "chat")


def rows_of(path):
    """Return the seconds from the fleet's start, and the columns."""
    table = np.genfromtxt(path, delimiter=",", names=True, converters={0: lambda text: text}, dtype=None)
    return np.array([np.datetime64(each[:-1]).astype(int) for each in table["time"]]) - fleet.START, table


def test_the_measures_are_the_fleet_s_true_values(pulled):
    starts_s = [pod.start_s for pod in fleet.PODS[1:]]
    truth = {
        "tokens_in": pytest.approx(fleet.TOKENS_IN, rel=0.01),
        "tokens_out": pytest.approx(fleet.TOKENS_OUT, rel=0.01),
        "duration_s": pytest.approx(fleet.DURATION_S, rel=0.01),
        "tokens_in_sigma": pytest.approx(fleet.SIGMA, rel=0.05),
        "duration_sigma": pytest.approx(fleet.SIGMA, rel=0.1),
        "prefix_hit_rate": pytest.approx(fleet.HIT_RATE, rel=0.01),
        "starts": 5,
        "cold_start_s": np.mean(starts_s),
        "cold_start_sigma": pytest.approx(np.log(starts_s).std(ddof=1), rel=0.01),
        "gpus_per_replica": fleet.GPUS,
        "kv_cache_tokens": fleet.CACHE,
        "fewest_replicas": 0,
        "most_replicas": 3,
    }
    assert {name: pulled.summary["measured"].get(name) for name in truth} == truth
    assert (pulled.summary["env"], list(pulled.summary["missing"])) == ("llm", ["arrival_cv"])
    assert pulled.summary["warnings"] == []
    assert pulled.summary["keys"]["workload.prefix_hit_rate"] == truth["prefix_hit_rate"]


def test_the_load_is_the_true_arrivals_through_resets_churn_and_missed_scrapes(pulled):
    times, table = rows_of(pulled.folder / "load.csv")
    arrivals = fleet.requests()["arrival"]
    true, read = np.searchsorted(arrivals, times + 60) - np.searchsorted(arrivals, times), table["request_count"]
    assert read.sum() == pytest.approx(true.sum(), rel=0.005)
    assert np.abs(read - true).mean() < 0.04 * true.mean()
    for (low, high), tolerance in ((fleet.UNSCRAPED, 0.02), (fleet.BACKLOG, 0.15), ((9400, 9700), 0.05)):
        inside = (low <= times) & (times < high)
        assert read[inside].sum() == pytest.approx(true[inside].sum(), rel=tolerance)


def test_an_outage_is_interpolated_and_a_fleet_of_no_pods_has_no_load(pulled):
    (gap,) = pulled.summary["gaps"]
    assert 1200 <= gap["length_s"] <= 1200 + 4 * 60
    env = gpusim.make_env(overrides=[f"run={pulled.folder}"], num_envs=1, device="cpu")
    bins, arrivals = env.spec.workload.trace.bins, fleet.requests()["arrival"]
    assert bins.counts_between(np.array(fleet.OUTAGE)) == pytest.approx(
        np.histogram(arrivals, fleet.OUTAGE)[0], rel=0.1
    )
    assert bins.counts_between(np.add(fleet.EMPTY, [60, -120])) == 0
    assert (env.settings.env.cold_start_s, env.settings.env.gpus_per_replica) == (180, fleet.GPUS)
    assert env.settings.env.kv_cache_tokens == fleet.CACHE and "env.cold_start_s" not in env.settings.assumed


def test_the_history_counts_the_ready_replicas(pulled):
    times, table = rows_of(pulled.folder / "fleet.csv")
    nearby = np.array([fleet.ready_at(times + shift).sum(0) for shift in (-45, 0, 45)])
    assert ((nearby.min(0) <= table["ready_replicas"]) & (table["ready_replicas"] <= nearby.max(0))).all()
    assert fleet.BACKLOG[0] < times[np.nanargmax(table["queue"])] <= fleet.BACKLOG[1] + 60


def test_check_and_tune_take_a_folder_that_has_moved(url, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hour = ["pull.end=2026-01-01T01:00:00Z", "pull.days=0.04"]
    assert main(["pull", f"pull.url={url}/", f"pull.selector={CHAT}", "env=inference", "out=first", *hour]) == 0
    assert "gpusim tune run=first" in capsys.readouterr().out
    shutil.move("first", "moved")
    Path("hpa.yaml").write_text(HPA)
    keys = ["run=moved", "current=hpa.yaml", "compile=false", "eval.draws=1", "env.step_s=60", "env.slots_per_gpu=16"]
    keys += ["workload.arrival_cv=1"]
    assert gpusim.check(overrides=keys).summary["check"]["series"] == ["replicas", "latency", "queue"]
    tuned = gpusim.tune(overrides=[*keys, "tune.candidates=4", "policies=[static]"], out="tuned")
    stored = yaml.safe_load((tuned.folder / "config.yaml").read_text())["workload"]
    assert stored["path"] == str(tmp_path / "moved/load.csv")
    assert (stored["durations"], stored["duration_s"]) == ("lognormal", pytest.approx(fleet.DURATION_S, rel=0.02))


@pytest.mark.parametrize("query", ["sum(rate(http_requests_total$selector[$window]))", "http_requests_total$selector"])
def test_own_queries_describe_another_server(url, query):
    own = [
        f"pull.queries.requests={query}",
        'pull.queries.replicas=api_replicas{app=~"a.*"}',
        "pull.queries.duration_s=2",
    ]
    summary = gpusim.pull(url, 'app="api"', [*SPAN, *own]).summary
    assert (summary["env"], len(summary["gaps"])) == ("inference", 1)
    assert summary["measured"]["requests_per_s"] == pytest.approx(10, rel=0.01)
    assert (summary["keys"]["workload.duration_s"], summary["measured"]["most_replicas"]) == (2, 3)
    assert "cold_start_s" in summary["missing"]


@pytest.mark.parametrize(
    ("selector", "keys", "message"),
    [
        ('{namespace="two"}', [], r"differ in model_name \('a', 'b'\).*namespace=\"two\",model_name=\"a\""),
        ('{namespace="twice"}', [], "scraped twice, with job 'pods', 'services'"),
        ('{namespace="none"}', [], "there is no 'vllm:request_success_total"),
        (r'{namespace="a\"} or vector(1) # $window"}', [], "there is no 'vllm:request_success_total"),
        ("", ["pull.queries.requests=sum(http_requests_total)"], "only rises, like a counter"),
        ("", ["pull.queries.requests=sum(rate("], "pull.queries.requests: .*parse error"),
        ("", ["pull.queries.requests=rate(vllm:request_success_total[2m])"], "differ in model_name"),
    ],
)
def test_what_is_not_one_fleet_s_load_is_refused(url, tmp_path, selector, keys, message):
    with pytest.raises(GpusimError, match=message):
        gpusim.pull(url, selector, [*SPAN, *keys], out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_models_add_up_on_request_and_missing_days_are_left_out(url):
    summary = gpusim.pull(url, '{namespace="two"}', [*SPAN, "pull.days=1", "pull.one_fleet=true"]).summary
    assert (summary["measured"]["requests_per_s"], summary["measured"]["most_replicas"]) == (35, 2)
    assert summary["start"].startswith("2025-12-31T23:5")
    assert summary["warnings"][0].startswith("only 0.1")


def test_a_range_of_over_11000_points_is_whole(url):
    client, times = Client(url), fleet.START + np.arange(12_000)
    (series,) = client.range("vector(time())", times)
    np.testing.assert_array_equal(series.values, times)
    (now,) = client.instant(queries.filled(queries.VLLM["queue"], ['namespace="chat"'], 60), fleet.START + 60)
    assert now.values.tolist() == [0]
