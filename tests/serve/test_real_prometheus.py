"""A real Prometheus scrapes a simulated fleet and `gpusim serve`, in real time and at a step of one second."""

import os
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

import gpusim
from gpusim.traces.prometheus.client import Client
from tests.pull.test_real_prometheus import free_address, running
from tests.serve import fleets
from tests.serve.fleets import CHAT
from tests.serve.test_manifests import arguments_of, exported
from tests.test_docs import ROOT, commands, follow

pytestmark = pytest.mark.skipif("GPUSIM_UPSTREAM" not in os.environ, reason="run `make upstream-check`")
STEPS = 400
FLEET = ("env.step_s=1", "env.metric_delay_s=2", "env.cold_start_s=5", "env.slots_per_gpu=4")
# At so short a step, the noise of a sampled gauge is more than a counter can follow.
FLEET += ("workload.duration_s=0.25", "env.gauges=mean")
LOAD = ("workload.path=load.csv", "env.max_steps=500")


@contextmanager
def exporting(samples):
    """Offer the fleet's samples at their own times. Recent ones are repeated, so that a busy machine loses none."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/plain; version=0.0.4")
            self.end_headers()
            # The two series of replicas come last. They run ahead, since a tick reads them without the delay.
            for part, ahead_s in ((samples[:-2], 1), (samples[-2:], 5)):
                self.wfile.write(fleets.lines_of(part, 1000, time.time() - 120, time.time() + ahead_s).encode())

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


@contextmanager
def served(arguments):
    with subprocess.Popen([sys.executable, "-m", "gpusim", "serve", *arguments]) as process:
        try:
            yield
        finally:
            process.send_signal(signal.SIGTERM)
    assert process.returncode == 0


def scrape(address):
    """Return the offered gauges by name, or None if nothing listens."""
    with suppress(OSError), urllib.request.urlopen(f"http://{address}/metrics", timeout=30) as answer:
        return {each.name: each.samples[0].value for each in text_string_to_metric_families(answer.read().decode())}


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.mark.parametrize("policy", ["pretrained", "serve:run"])
def test_serve_decides_as_the_simulation_through_an_outage_and_a_restart(cli, policy):
    Path("load.csv").write_text("time_s,rps\n" + "".join(f"{4 * row},{20 + row % 7 * 30}\n" for row in range(400)))
    fleets.write_run("run", *FLEET, *LOAD, encoder="cnn")
    env = gpusim.make_env("inference", 1, "cpu", 0, ["compile=false", *FLEET, *LOAD])
    start = int(time.time())
    wanted, samples = fleets.simulated(env, gpusim.make_policy(policy, env), STEPS, start)
    prometheus, address, decided = free_address(), free_address(), {}
    keys = ["run=run", *["serve.policy=pretrained"] * (policy == "pretrained"), f"serve.prometheus=http://{prometheus}"]
    objects = exported(cli, *keys, CHAT, "serve.deployment=chat", f"serve.port={address.partition(':')[2]}")
    arguments = [each for each in arguments_of(objects) if "=/policy/" not in each and "serve.host" not in each]
    arguments += ["serve.history_s=600", *["serve.policy=run"] * (policy != "pretrained")]
    query = objects["ScaledObject"]["spec"]["triggers"][0]["metadata"]["query"]

    def watch(ticks):
        goal = len(decided) + ticks

        def has_all():
            if gauges := scrape(address):
                decided[int(gauges["gpusim_decision_timestamp_seconds"]) - start] = gauges["gpusim_desired_replicas"]
            return len(decided) >= goal

        until(has_all)

    def keda_reads():
        return [each.values[0] for each in Client(f"http://{prometheus}").instant(query)]

    with exporting(samples) as fleet:
        job = {"scrape_interval": "1s", "honor_labels": True}
        jobs = [job | {"job_name": each, "static_configs": [{"targets": [each]}]} for each in (fleet, address)]
        Path("prometheus.yaml").write_text(yaml.safe_dump({"scrape_configs": jobs}))
        with ExitStack() as first:
            first.enter_context(served(arguments))
            until(lambda: scrape(address) == {})  # It starts although Prometheus is down.
            with running(".", prometheus, "--config.file=prometheus.yaml"):
                watch(10)
            until(lambda: scrape(address) == {})
            with running(".", prometheus, "--config.file=prometheus.yaml"):
                watch(5)
                until(lambda: keda_reads() == [wanted[int(time.time()) - start - 1]])
                first.close()
                until(lambda: not keda_reads())
                with served(arguments):
                    watch(10)
    assert decided == {step: wanted[step] for step in decided} and len(set(decided.values())) > 2


def test_the_tutorial_goes_from_compare_to_a_gauge_and_its_manifests(cli):
    text, (prometheus, fleet, address) = (
        (ROOT / "docs/tutorials/shadow-mode.md").read_text(),
        [free_address() for _ in "abc"],
    )
    for port, free in (("9090", prometheus), ("8000", fleet), ("9100", address)):
        text = text.replace(port, free.partition(":")[2])
    (page := Path("page.md")).write_text(text.replace("scrape_interval: 15s", "scrape_interval: 2s"))
    follow(page)
    compare, serve, export = commands(page)
    assert cli(*compare, "workload.days=0.5", "tune.candidates=8").code == 0
    with subprocess.Popen([sys.executable, "fleet.py"]) as exporter:
        try:
            with running(".", prometheus, "--config.file=prometheus.yaml"), served(serve[1:]):
                until(lambda: scrape(address))
                assert 12 < scrape(address)["gpusim_desired_replicas"] < 50  # The load keeps 12.5 replicas busy.
        finally:
            exporter.kill()
    assert exported(cli, *export[1:]).keys() == {"Deployment", "Service", "ScaledObject"}
