"""These tests run a real API server on loopback. GPUSIM_KUBERNETES must hold kube-apiserver, kubectl and etcd."""

import json
import os
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.autoscalers.test_manifest_cases import CASES, LOAD
from tests.pull.test_real_prometheus import serving
from tests.serve import fleets
from tests.serve.test_manifests import LIVE, PRETRAINED
from tests.test_docs import commands, follow, short_walk_through, walk_through_from_the_pulled_folder


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def kubectl(cli):
    if "GPUSIM_KUBERNETES" not in os.environ:
        pytest.skip("GPUSIM_KUBERNETES is not set to the folder of kube-apiserver, kubectl and etcd")
    tools, (client, peer, port) = Path(os.environ["GPUSIM_KUBERNETES"]), (free_port() for _ in range(3))
    certificate = "req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test "
    certificate += "-addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *certificate.split()], check=True, capture_output=True)
    Path("tokens.csv").write_text("token,admin,1,system:masters\n")
    etcd = [f"--{key}-client-urls=http://127.0.0.1:{client}" for key in ("listen", "advertise")]
    etcd += [f"--{key}-peer-urls=http://127.0.0.1:{peer}" for key in ("listen", "initial-advertise")]
    etcd += [f"--initial-cluster=default=http://127.0.0.1:{peer}", "--data-dir=etcd"]
    server = f"""--etcd-servers=http://127.0.0.1:{client} --secure-port={port} --bind-address=127.0.0.1
        --advertise-address=127.0.0.1 --endpoint-reconciler-type=none --disable-admission-plugins=ServiceAccount
        --tls-cert-file=cert.pem --tls-private-key-file=key.pem --token-auth-file=tokens.csv
        --service-account-key-file=cert.pem --service-account-signing-key-file=key.pem
        --service-account-issuer=https://127.0.0.1 --service-cluster-ip-range=10.0.0.0/24""".split()

    def run(*arguments):
        access = [f"--server=https://127.0.0.1:{port}", "--certificate-authority=cert.pem", "--token=token"]
        command = [tools / "kubectl", *access, f"--kubeconfig={os.devnull}", "--cache-dir=cache", *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    with ExitStack() as stack:
        for command in ([tools / "etcd", *etcd], [tools / "kube-apiserver", *server]):
            process = stack.enter_context(
                subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
            )
            stack.callback(process.kill)
        deadline = time.monotonic() + 90
        while run("get", "--raw=/readyz").returncode:
            assert time.monotonic() < deadline, "the API server did not start"
            time.sleep(1)
        yield run


@pytest.mark.parametrize("source", ["the applied file", "kubectl get"])
def test_the_tuned_hpa_replaces_the_user_s_own(cli, kubectl, source):
    def apply(path):
        return kubectl("apply", "--validate=strict", f"--filename={path}")

    current = CASES / "running_requests.yaml"
    assert kubectl("create", "namespace", "serving").returncode == 0 == apply(current).returncode
    if source == "kubectl get":
        current = Path("live.yaml")
        current.write_text(kubectl("get", "hpa", "--all-namespaces", "--show-managed-fields", "--output=yaml").stdout)
        # The server now holds a newer version than the saved file.
        assert kubectl("label", "hpa", "vllm-chat", "--namespace=serving", "later=yes").returncode == 0
    summary = cli.summary(
        "tune", *LOAD, "tune.candidates=32", "slo.p95_wait_s=5", f"current={current}", "policies=[hpa]"
    )
    assert (applied := apply("run/hpa.yaml")).returncode == 0, applied.stderr

    (stored,) = json.loads(kubectl("get", "hpa", "--all-namespaces", "--output=json").stdout)["items"]
    assert (stored["metadata"]["name"], stored["metadata"]["labels"]["team"]) == ("vllm-chat", "mlp")
    Path("stored.json").write_text(json.dumps(stored))
    again = cli.summary("compare", "run=run", "policies=[stored.json]", out="again")["policies"]["stored.json"]
    assert again["cost"] == summary["policies"]["hpa_tuned"]["cost"] < summary["policies"]["current"]["cost"]

    Path("typo.yaml").write_text(Path("run/hpa.yaml").read_text().replace("minReplicas", "fewestReplicas"))
    assert apply("typo.yaml").returncode != 0


@pytest.mark.skipif("GPUSIM_UPSTREAM" not in os.environ, reason="run `make upstream-check`")
def test_the_first_tutorial_goes_from_a_pull_to_an_applied_diff_and_back(cli, kubectl):
    def applied(path):
        assert kubectl("apply", "--validate=strict", f"--filename={path}").returncode == 0
        return json.loads(kubectl("get", "hpa", "ocr", "--output=json").stdout)["spec"]

    follow(page := short_walk_through())
    with serving(Path("samples.txt").resolve()) as url:
        assert cli(*commands(page)[0], f"pull.url={url}").code == 0
    walk_through_from_the_pulled_folder(cli, page)
    before, tuned, restored = map(applied, ("hpa.yaml", "runs/tuned/hpa.yaml", "runs/tuned/rollback.yaml"))
    assert tuned["metrics"] != before["metrics"] and restored == before


@pytest.mark.skipif("GPUSIM_UPSTREAM" not in os.environ, reason="run `make upstream-check`")
def test_the_manifests_of_serve_pass_a_strict_dry_run(cli, kubectl):
    def applied(path, *options):
        return kubectl(
            "apply", "--server-side", "--dry-run=server", "--validate=strict", f"--filename={path}", *options
        )

    fleets.write_run("run", encoder="cnn")
    assert cli("export", "run=run", *LIVE, "serve.image=gpusim:mine", "out=run.yaml").code == 0
    assert cli("export", *PRETRAINED, "env.min_gpus=0", "out=placeholders.yaml").code == 0
    assert kubectl("create", "namespace", "chat").returncode == 0
    assert kubectl("label", "namespace", "chat", "pod-security.kubernetes.io/warn=restricted").returncode == 0

    shadow = applied("run.yaml", "--selector=app.kubernetes.io/component=policy").stdout  # It needs no KEDA.
    assert [line.partition("/")[0] for line in shadow.splitlines()] == ["configmap", "deployment.apps", "service"]

    definition = [
        Path(os.environ["GPUSIM_UPSTREAM"], "conda/bin/python"),
        "-I",
        Path(__file__).with_name("keda_crd.py"),
    ]
    Path("crd.json").write_bytes(subprocess.run(definition, check=True, capture_output=True).stdout)
    assert (created := kubectl("create", "--filename=crd.json")).returncode == 0, created.stderr
    assert kubectl("wait", "--for=condition=Established", "crd/scaledobjects.keda.sh").returncode == 0
    for path, objects in (("run.yaml", 4), ("placeholders.yaml", 3)):
        result = applied(path)
        assert (result.returncode, result.stderr, len(result.stdout.splitlines())) == (0, "", objects)
    for right, wrong in (("failureThreshold", "failures"), ("currentReplicasIfHigher", "up"), ("tcpSocket", "tcp")):
        Path("typo.yaml").write_text(Path("run.yaml").read_text().replace(right, wrong))
        assert applied("typo.yaml").returncode != 0
