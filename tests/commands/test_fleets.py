"""`tune.profiles` and `tune.routers`: the choice is that of separate runs, and every other fleet has its reason."""

import dataclasses
from pathlib import Path

import pytest
import yaml

from gpusim.settings.profile import profile_yaml
from tests.llm_cases import PROFILES, requests, write_log, write_records

FAST = PROFILES["Llama 8B"]
QUICK = ("env=llm", "workload.path=log.csv", "env.step_s=30", "env.cold_start_s=30", "tune.margin=0", "eval.draws=1")
QUICK += ("compile=false", "device=cpu", "tune.candidates=4")
SLO = ("slo.p95_ttft_s=1", "slo.p95_tpot_s=0.03")
HPA = """
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: chat}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: chat}
  minReplicas: 3
  maxReplicas: 3
  metrics:
    - type: Pods
      pods: {metric: {name: "vllm:num_requests_running"}, target: {type: AverageValue, averageValue: "20"}}
"""


@pytest.fixture
def files(cli):
    write_log(Path("log.csv"), *requests(12, 300))
    profiles = {
        "fast": dataclasses.replace(FAST, gpus_per_replica=2),
        "half": FAST.slowed(2),
        "slow": FAST.slowed(6),  # An idle iteration takes 40 ms.
        "tiny": dataclasses.replace(FAST, kv_cache_tokens=500),
    }
    for name, profile in profiles.items():
        Path(f"{name}.yaml").write_text(profile_yaml(profile, {}))
    Path("hpa.yaml").write_text(HPA)


def test_the_cheapest_profile_is_that_of_separate_runs_and_the_others_say_why_they_lost(cli, files):
    keys, prices = (*QUICK, *SLO, "policies=[static]"), {"fast.yaml": 3, "half.yaml": 2}
    lists = ("tune.profiles=[slow.yaml,fast.yaml,tiny.yaml,half.yaml]", "tune.gpu_hour_prices=[0.1,3,0.1,2]")
    summary = cli.summary("tune", *keys, *lists, out="all")
    alone = {
        name: cli.summary("tune", *keys, f"env.profile={name}", f"env.gpu_hour_price={price}", out=name[:4])
        for name, price in prices.items()
    }
    winner, loser = sorted(alone, key=lambda name: alone[name]["recommended"]["fit"]["cost"])
    assert summary["recommended"] == alone[winner]["recommended"] and summary["policies"] == alone[winner]["policies"]
    rows = {row["profile"]: row for row in summary["fleets"]}
    assert list(rows) == [winner, loser, "slow.yaml", "tiny.yaml"] and rows[winner]["is_chosen"]
    assert rows[loser]["fit"] == alone[loser]["recommended"]["fit"]
    verdict = " ".join(summary["verdict"])
    assert (
        "even on an idle replica" in verdict and "the profile's cache holds" in verdict and f"With {loser}" in verdict
    )
    assert '<div id="fleets">' in Path("all/report.html").read_text()
    stored = yaml.safe_load(Path("all/config.yaml").read_text())["env"]
    assert (Path(stored["profile"]).name, stored["gpu_hour_price"]) == (winner, prices[winner])


@pytest.mark.parametrize(("price", "profile", "policy"), [(1, "half.yaml", "hpa_tuned"), (4.9, "fast.yaml", "current")])
def test_the_current_policy_stays_on_todays_fleet(cli, files, price, profile, policy):
    today = ("env.profile=fast.yaml", "env.gpu_hour_price=2.5", "current=hpa.yaml", "policies=[hpa]")
    summary = cli.summary("tune", *QUICK, *SLO, *today, "tune.profiles=[half.yaml]", f"tune.gpu_hour_prices=[{price}]")
    assert (summary["recommended"]["profile"], summary["recommended"]["policy"]) == (profile, policy)
    assert summary["policies"]["current"]["cost_per_30_days"] == pytest.approx(3 * 2 * 2.5 * 720)
    assert summary["recommended"]["best_saving_on_fit_days"] == pytest.approx(1 - price / 5, abs=0.01)


def test_a_fleet_that_is_far_dearer_in_a_screening_gets_no_whole_search(cli, files, monkeypatch):
    monkeypatch.setattr("gpusim.commands.fleets.FEWEST_SCREENED", 4)
    lists = ("tune.profiles=[fast.yaml,half.yaml]", "tune.gpu_hour_prices=[9,1]", "tune.candidates=32")
    rows = cli.summary("tune", *QUICK[:-1], *SLO, *lists, "policies=[hpa]")["fleets"]
    assert [(row["profile"], row["tried"]) for row in rows] == [("half.yaml", 32), ("fast.yaml", 4)]


def test_a_prefix_router_wins_where_documents_are_asked_about_again(cli, files):
    times, _, outputs = requests(6, 300)
    hashes = [[row * 7 % 61] * 12 + [1000 + row] for row in range(len(times))]
    write_records(Path("log.csv"), times, [13 * 512] * len(times), outputs // 4 + 2, hash_ids=hashes)
    keys = (*QUICK, *SLO, "env.profile=half.yaml", "env.kv_cache_tokens=150000", "policies=[static]")
    summary = cli.summary("tune", *keys, "tune.routers=[prefix]")
    best, today = summary["fleets"]
    assert (summary["recommended"]["routing"], today["routing"], today["is_today"]) == ("prefix", "random", True)
    assert best["fit"]["cost"] < 0.8 * today["fit"]["cost"]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["eval"]["routing"] == "prefix"


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["tune.profiles=[fast.yaml,half.yaml]", "tune.gpu_hour_prices=[2]"], "one entry for each of the 2"),
        (["tune.profiles=[fast.yaml,missing.yaml]"], "missing.yaml is no profile"),
        (["tune.profiles=[slow.yaml,tiny.yaml]"], "with slow.yaml, no fleet size can meet"),
        (["tune.profiles=[fast.yaml]", "env.spot_share=0.5", "env.spot_hour_price=1"], "one type of GPU"),
        (["tune.routers=[prefix]"], "add env.profile="),
    ],
)
def test_bad_lists_are_refused_before_any_search(cli, files, keys, message):
    assert message in cli.error("tune", *QUICK, *SLO, *keys, "out=run") and not Path("run").exists()
