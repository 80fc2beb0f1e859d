"""`gpusim serve` listens on the loopback interface. Its clock is the test's, and so no test waits."""

import os
import re
import signal
import socket
import urllib.request
from types import SimpleNamespace

import pytest

from gpusim.deploy import endpoint, loop
from gpusim.traces.prometheus.client import Client, QueryError, Unavailable
from tests.serve import fleets
from tests.serve.fleets import CHAT, FACTS, START
from tests.serve.test_decisions import steady

SERVE = ("serve", "serve.prometheus=http://127.0.0.1:1", CHAT, "serve.port=0", "serve.history_s=60")
PRETRAINED = ("serve.policy=pretrained", *FACTS)


def test_the_gauge_is_offered_only_while_the_last_decision_is_fresh(cli, monkeypatch):
    clock, offered, said = SimpleNamespace(now=START + 2.0), [], []

    def scrape():
        said.append(cli.capsys.readouterr())
        address = re.search(r"http://127.0.0.1:\d+/metrics", said[0].out)[0]
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address) as answer:
            offered.append(len(re.findall(r"^gpusim_desired_replicas \d+\.0$", answer.read().decode(), re.MULTILINE)))

    def ask(_, query, times):
        if clock.now // 15 * 15 in (START, START + 30):
            raise Unavailable("cannot reach it")
        if times[-1] == START + 60 and len(offered) == 4:  # The server stalls.
            scrape()
            clock.now += 20
            scrape()
        return fleets.answer(steady("a", last_s=90), query, times)

    def sleep(seconds):
        scrape()
        clock.now += seconds
        if clock.now > START + 130:
            os.kill(os.getpid(), signal.SIGTERM)

    clock.time, clock.sleep = lambda: clock.now, sleep
    monkeypatch.setattr(Client, "range", ask)
    for module in (loop, endpoint):
        monkeypatch.setattr(module, "time", clock)
    assert cli(*SERVE, *PRETRAINED).code == 0
    # The ticks at 0 s and 30 s fail, that at 60 s stalls, and from 105 s on the last sample is stale.
    assert offered == [0, 1, 0, 1, 1, 0, 1, 1, 1, 0, 0]
    warnings = "".join(each.err for each in said)
    assert [warnings.count(each) for each in ("cannot reach", "stale", "kube-state-metrics has no")] == [2, 1, 1]
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_a_taken_port_and_a_query_that_fails_at_the_start_are_errors(cli, monkeypatch):
    def refuse(*arguments):
        raise QueryError("parse error")

    monkeypatch.setattr(Client, "range", refuse)
    result = cli(*SERVE, *PRETRAINED, "serve.queries.requests=sum(", "serve.deployment=chat")
    assert (result.code, result.err.count("\n")) == (2, 1) and "parse error" in result.err
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "change serve.host or serve.port" in cli.error(
            *SERVE, *PRETRAINED, f"serve.port={taken.getsockname()[1]}"
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (SERVE, "add serve.policy=pretrained, or run=FOLDER"),
        ((*SERVE, "serve.policy=pretraind"), "neither a run folder nor pretrained"),
        ((*SERVE, "serve.policy=pretrained"), r"3 questions.*duration_s.*slots_per_gpu.*cold_start_s"),
        (("serve", *PRETRAINED), "add serve.prometheus="),
        ((*SERVE, *PRETRAINED, "env.step_s=7.5"), "whole env.step_s"),
        ((*SERVE, *PRETRAINED, "serve.selector=a or b"), "serve.selector takes only labels"),
        ((*SERVE, *PRETRAINED, "serve.queries.requests=a_total"), "add serve.deployment"),
        ((*SERVE, *PRETRAINED, "serve.image=a"), "it is for export"),
        (("export", *PRETRAINED, "serve.prometheus=http://a:s3cret@127.0.0.1"), "takes no password"),
        (("export", *PRETRAINED, "serve.deployment=A b"), "serve.deployment=A b is not valid"),
        (("export", *PRETRAINED, "serve.fallback_replicas=300"), "above the fleet's limit"),
        (("export", "run=a", "env.max_gpus=3"), "an ONNX file holds the fleet of its run"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    assert re.search(message, cli.error(*arguments))


@pytest.mark.parametrize(
    ("keys", "message"),
    [(["env=batch"], "a fleet that serves requests"), (["env.gpus_per_node=4"], "budget, nodes or spot GPUs")],
)
def test_a_run_that_reads_what_no_query_gives_is_refused(cli, keys, message):
    fleets.write_run("run", "workload.days=1", *keys)
    assert message in cli.error(*SERVE, "run=run")
