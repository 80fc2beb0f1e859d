"""A report's columns follow what the summary holds."""

import json
from pathlib import Path

import pytest

import gpusim
from gpusim.report.charts import frontier
from gpusim.report.table import as_text, policy_tables
from gpusim.report.verdict import with_verdict
from tests.helpers import IDEAL
from tests.released.cases import RELEASES

SUMMARIES = [path for release in RELEASES for path in sorted(release.glob("*/summary.json"))]


def test_a_new_service_gets_columns_for_its_own_latency_and_gauge():
    summary = json.loads((RELEASES[-1] / "inference" / "summary.json").read_text())
    for metrics in summary["policies"].values():
        metrics |= {f"first_frame_{each}_s": 2.5 for each in ("mean", "p50", "p95", "p99")}
        metrics |= {"worst_hour_first_frame_s": 4.0, "disk_usage": 0.37}
    cells = dict(zip(*policy_tables(summary, wide=True)[0].rows, strict=True))
    assert (cells["p95 first frame"], cells["disk usage"]) == ("2.50 s", "37%")
    assert "p95 wait" not in cells and "KV cache" not in cells
    assert "p95 first frame is 2.50 s" in " ".join(with_verdict(summary)["verdict"])
    assert frontier(summary)["layout"]["xaxis"]["title"]["text"] == "p95 first frame (ms), in the fluid model"


@pytest.mark.parametrize("path", SUMMARIES, ids=lambda path: path.parent.name)
def test_a_stored_summary_is_shown_with_the_columns_of_its_service(path):
    summary = json.loads(path.read_text())
    shown = {"p95 wait", "p95 TTFT", "p95 TPOT", "KV cache"} & set(policy_tables(summary, wide=True)[0].rows[0])
    assert shown == ({"p95 TTFT", "p95 TPOT", "KV cache"} if "llm" in path.parent.name else {"p95 wait"})
    assert all(name in as_text(summary) for name in summary["policies"])


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_the_stored_runs_of_a_release_are_aggregated(release):
    groups = gpusim.aggregate(release)["groups"]
    assert len(groups) == len(list(release.glob("*/summary.json")))
    for group in groups:
        stored = json.loads((release / group["runs"][0] / "summary.json").read_text())["policies"]
        found = {name: metrics["return"]["iqm"] for name, metrics in group["policies"].items()}
        assert found == {name: metrics["return_mean"] for name, metrics in stored.items()}


def test_a_percentage_compares_real_bills_and_unserved_work_stands_apart(cli):
    """One GPU costs 2.5 x 720 in 30 days, and serves 8 of the 44 requests a second. Six are needed."""
    Path("one.yaml").write_text("kind: Deployment\nspec: {replicas: 1}")
    keys = ["env=inference", "workload=poisson", "workload.days=0.15", "env.job_arrival_rate=44", "eval.warm_up_s=600"]
    keys += [*IDEAL, "slo.p95_wait_s=5", "eval.draws=1", "eval.replay=false", "current=one.yaml"]
    tuned = cli("tune", *keys, "tune.margin=0", "policies=[static]", "out=a").out
    compared = cli("compare", *keys, "rules.static.gpus=6", "policies=[current,static]", "out=b").out
    for text in (tuned, compared):
        assert "costs 10,800 per 30 days, 500% more than the 1,800 of your current policy" in text
        assert "Your current policy leaves work unserved" in text
    assert tuned.startswith("Apply the tuned static.yaml: it adds 9,000 per 30 days") and "+500.0%" in compared
    assert "Change      spec: - replicas: 1, + replicas: 6" in tuned and len(tuned.splitlines()) <= 10
    page = Path("a/report.html").read_text()
    parts = ["adds 9,000", "+ replicas: 6", "<dt>Bill", "<dt>Confidence", "<dt>Roll back", "<h2>Results"]
    assert sorted(parts, key=page.index) == parts
