"""`gpusim pull` meets a small server on the loopback interface, which answers as each test tells it to."""

import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import promql_parser
import pytest

import gpusim
from gpusim import GpusimError
from gpusim.traces.prometheus import client, queries
from gpusim.traces.prometheus.client import TOKEN, Client

SECRET, END = "s3cret-token", 1_767_225_600
OWN = ["pull.queries.requests=sum(rate(hits_total[$window]))", "pull.days=0.125", f"pull.end={END}"]


def matrix(arguments, value=lambda time: 2, **others):
    times = range(int(arguments["start"]), int(arguments["end"]) + 1, int(arguments["step"]))
    values = [[time, str(value(time))] for time in times if value(time) is not None]
    data = {"resultType": "matrix", "result": [{"metric": {}, "values": values}]}
    return 200, json.dumps({"status": "success", "data": data, **others}), {}


def failure(status, text):
    return status, json.dumps({"status": "error", "error": text}), {}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.seen.append((self.path, self.headers["Authorization"]))
        status, body, headers = self.server.answer(dict(parse_qsl(urlsplit(self.path).query)))
        body = body if isinstance(body, bytes) else body.encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | headers).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv(TOKEN, f"{SECRET}\n")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(client, "PAUSES_S", (0, 0))
    servers = []

    def start(answer):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.answer, server.seen, server.url = answer, [], f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *arguments: None  # A client that has timed out is gone.
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_a_copy_of_the_folder_gives_its_own_load_and_holds_no_token(serve, cli):
    outage = range(END - 3600, END - 3000)
    server = serve(lambda asked: matrix(asked, lambda time: None if time in outage else 2, warnings=[f"a\n{SECRET}"]))
    own = [*OWN, "pull.queries.duration_s=a", "pull.queries.replicas=b", "pull.queries.start_s=c"]
    ran = cli("pull", f"pull.url={server.url}/api/v1/query", *own, "out=first")
    assert ran.code == 0 and "Prometheus warned: a TOKEN" in ran.err and "gpusim check run=first" in ran.out
    assert {header for _, header in server.seen} == {f"Bearer {SECRET}"}
    assert SECRET not in "".join([ran.out, ran.err, *dict(server.seen), *map(Path.read_text, Path("first").iterdir())])
    Path("first").rename("moved")
    env = gpusim.make_env(num_envs=1, device="cpu", overrides=["run=moved"])
    assert env.spec.workload.trace.total_arrivals == pytest.approx(2 * 3 * 3600)
    assert (env.settings.workload.duration_s, env.settings.env.cold_start_s) == (2, 2)
    assert Path(env.settings.observed).samefile("moved/fleet.csv")
    assert "already exists" in cli.error("pull", f"pull.url={server.url}", *OWN, "out=moved")


def test_long_gaps_are_asked_about(serve):
    url = serve(lambda asked: matrix(asked, lambda time: "NaN" if END - 7200 < time <= END - 3600 else 3)).url
    with pytest.raises(GpusimError, match="33% of the time has no data, first at 2025-12-31T22:00:00Z"):
        gpusim.pull(url, overrides=OWN)
    for rule, rate in (("zero", 2), ("interpolate", 3)):
        assert gpusim.pull(url, overrides=[*OWN, f"pull.gaps={rule}"]).summary["measured"]["requests_per_s"] == rate


@pytest.mark.parametrize(
    "refusal",
    [
        failure(422, "query processing would load too many samples into memory in query execution"),
        failure(400, "exceeded maximum resolution of 11,000 points per timeseries"),
        failure(503, "query timed out in expression evaluation"),
        (504, "<html>Gateway Time-out</html>", {}),
    ],
)
def test_pages_shrink_until_the_server_takes_them(serve, refusal):
    server = serve(lambda asked: refusal if int(asked["end"]) - int(asked["start"]) > 100 else matrix(asked, float))
    (series,) = Client(server.url).range("a", np.arange(2000))
    np.testing.assert_array_equal([series.times, series.values], [np.arange(2000)] * 2)


def test_a_busy_server_is_asked_again_and_a_silent_one_is_given_up(serve):
    answers, released = iter([failure(429, "slow down"), (200, "{", {"Content-Length": 9})]), threading.Event()

    def packed(asked):
        return 200, gzip.compress(matrix(asked)[1].encode()), {"Content-Encoding": "gzip"}

    (series,) = Client(serve(lambda asked: next(answers, None) or packed(asked)).url).range("a", np.arange(3))
    assert series.values.tolist() == [2, 2, 2]
    with pytest.raises(GpusimError, match=r"did not answer within 0\.05 s.*pull\.timeout_s"):
        Client(serve(lambda asked: released.wait()).url, 0.05).range("a", np.arange(2000))
    released.set()


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        ((401, SECRET, {}), f"check the token in {TOKEN}"),
        ((404, "not found", {}), "does not answer as Prometheus does"),
        ((200, "<html>Log in</html>", {}), "does not answer as Prometheus does"),
        ((200, '{"status": "success", "data": {"resultType": "matrix", "result": [1]}}', {}), "does not answer as"),
        ((200, "[" * 100_000, {}), "does not answer as Prometheus does"),
        ((200, "no gzip", {"Content-Encoding": "gzip"}), "broke off its answer"),
        ((200, gzip.compress(b" " * 2**21), {"Content-Encoding": "gzip"}), "is over 1 MiB"),
        ((500, f"\x1b[2J{SECRET}\nsecond line", {}), "HTTP 500 ([2JTOKEN second line)"),
        ((302, "", {"Location": "/api/v1/query_range"}), "HTTP 302"),
        (failure(400, "parse error"), "pull.queries.requests: "),
        (failure(422, "too many samples"), "select fewer series"),
        ((200, '{"status": "success", "data": {"resultType": "matrix", "result": []}}', {}), "gives nothing"),
    ],
    ids=range(12),
)
def test_a_bad_answer_gives_one_line_and_no_folder(serve, cli, monkeypatch, answer, message):
    monkeypatch.setattr(client, "MAX_BYTES", 2**20)
    error = cli.error("pull", f"pull.url={serve(lambda asked: answer).url}", *OWN, "out=chat")
    assert message in error and SECRET not in error and not Path("chat").exists()


def test_a_redirect_is_followed_only_within_the_server(serve):
    other, answers = serve(matrix), iter([(307, "", {"Location": "/moved?start=0&end=0&step=1"})])
    assert Client(serve(lambda asked: next(answers, None) or matrix(asked)).url).instant("a")[0].values == [2]
    with pytest.raises(GpusimError, match="redirects to another address"):
        Client(serve(lambda asked: (302, "", {"Location": other.url})).url).instant("a")
    assert other.seen == []


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("pull.url=null", "add pull.url="),
        ("pull.url=http://me:hunter2@127.0.0.1", "takes no password"),
        ("pull.url=http://127.0.0.1/?token=hunter2", "takes no password"),
        ("pull.url=file:///load.csv", "is no web address"),
        ("pull.url=127.0.0.1:9090", "is no web address"),
        ("pull.url=http://127.0.0.1:port", "is no web address"),
        ('pull.selector={a="b"} or up{c="d"}', "takes only labels"),
        ('pull.selector={a="b"}[5m]', "takes only labels"),
        ('pull.selector={a="b" # "\n}', "takes only labels"),
        ('pull.selector={__name__=~".+"}', "takes only labels"),
        ("pull.selector={namespace=chat}", "with both quotes"),
        ("pull.end=yesterday", "is no time"),
        ("pull.days=0.001", "keep pull.days"),
        ("env=batch", "choose env=llm or env=inference"),
        ("slo.p95_wait_s=1", "would change nothing"),
    ],
)
def test_bad_settings_are_refused_before_any_request(serve, cli, key, message):
    server = serve(matrix)
    error = cli.error("pull", f"pull.url={server.url}", key)
    assert message in error and "hunter2" not in error and server.seen == []


def test_a_token_that_no_header_can_hold_is_not_printed(serve, cli, monkeypatch):
    url = serve(matrix).url
    monkeypatch.setenv(TOKEN, f"{SECRET}\nX-Other: 1")
    assert SECRET not in cli.error("pull", f"pull.url={url}")


@pytest.mark.parametrize("value", ['a"} or up{b="', "$window ${seed} \\1, '#", "é\\"])
def test_a_label_s_value_reaches_the_server_as_it_is(serve, value):
    server = serve(lambda asked: failure(400, "stop"))
    with pytest.raises(GpusimError, match="stop"):
        gpusim.pull(server.url, f"{{ {queries.equals('app', value)}, zone != 'b', }}")
    query = dict(parse_qsl(urlsplit(server.seen[0][0]).query))["query"]
    app, zone = promql_parser.parse(query).expr.matchers.matchers
    assert (app.name, app.value, zone.name) == ("app", value, "zone")
