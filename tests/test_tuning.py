import json
import math
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

from gpusim.autoscalers.catalogue import build, resolve
from gpusim.evaluation.rollout import RETURNS, rollout
from gpusim.evaluation.scores import score
from gpusim.settings.rules import PredictiveSettings, StaticSettings
from gpusim.tuning import trials
from gpusim.tuning.worlds import grounds_of
from tests.autoscalers.test_manifests import HPA
from tests.helpers import FACTS, IDEAL, problem, static, tune

QUICK = (
    "device=cpu",
    "tune.candidates=32",
    "eval.draws=2",
    "env.step_s=30",
    "eval.warm_up_s=300",
    "env.cold_start_s=60",
    *FACTS,
)


def write_load(rates, name="load.csv"):
    Path(name).write_text("time_s,rps\n" + "".join(f"{300 * index},{rate}\n" for index, rate in enumerate(rates)))
    return f"workload.path={name}"


def test_tune_writes_manifests_that_give_the_same_result(cli):
    load = write_load([100 + 60 * math.sin(index / 2) for index in range(20)])
    Path("now.yaml").write_text(HPA)
    own = ("current=now.yaml", "current_in_part=true")  # It has a metric of CPU too.
    tuned = cli.summary("tune", *QUICK, load, "slo.p95_wait_s=5", *own, "eval.replay=false", "compile=true")
    assert tuned["reference"] == "current"
    assert any("your current policy" in sentence for sentence in tuned["verdict"])
    assert "name: llm-hpa\n" in Path("run/hpa.yaml").read_text()
    assert all(each["fit"]["wait_p95_s"] <= 5 for each in tuned["tuning"].values())
    others = {name: each["fit"]["cost"] for name, each in tuned["tuning"].items() if name not in ("predictive", "hpa")}
    assert (tuned["recommended"]["system"], tuned["recommended"]["switch"]["system"]) == (
        "hpa",
        min(others, key=others.get),
    )
    is_offered = any(sentence.startswith("Switching to") for sentence in tuned["verdict"])
    assert is_offered == tuned["recommended"]["switch"]["is_better_on_fit_days"]
    assert list(tuned["recommended"]["stress"]) == [
        "1.5x load",
        "2x cold start",
        "10% longer durations",
        "5% fewer slots",
    ]

    files = [f"run/{system}.yaml" for system in tuned["tuning"]]
    policies = f"policies=[{','.join(files)}]"
    again = cli.summary("compare", "env=inference", *QUICK, load, policies, "compile=true", out="again")
    for system, file in zip(tuned["tuning"], files, strict=True):
        for metric in ("return_mean", "wait_p95_s", "scaling_actions"):
            assert again["policies"][file][metric] == pytest.approx(
                tuned["policies"][f"{system}_tuned"][metric], rel=1e-12
            )


def test_tuning_chooses_on_the_fit_days_and_admits_a_miss_on_the_test_days(cli):
    summary = cli.summary(
        "tune", *QUICK, *IDEAL, write_load([100] * 7 + [300] * 3), "slo.p95_wait_s=5", "policies=[static]"
    )
    assert summary["policies"]["static_tuned"]["settings"] == {
        "gpus": 15
    }  # 200 slots are busy, and up to 240 in the worlds
    assert summary["verdict"][0].startswith("Deploy nothing yet")
    assert "200% more arrivals" in summary["warnings"][-1]
    assert "on the fit days, but misses it on the test days" in summary["verdict"][0]


@pytest.mark.parametrize(
    ("fit_rate", "test_rate", "policy", "verdict"),
    [
        (100, 100, "current", "Keep your current policy"),
        (100, 200, "current", "Deploy nothing yet: your current policy met"),
        (150, 100, "static_tuned", "Apply the tuned"),  # only hindsight would keep the current policy
    ],
)
def test_the_fit_days_alone_decide_whether_the_current_policy_is_kept(cli, fit_rate, test_rate, policy, verdict):
    Path("now.yaml").write_text("kind: Deployment\nspec: {replicas: 15}")  # the least for 100 a second in the worlds
    load = write_load([fit_rate] * 28 + [test_rate] * 12)
    summary = cli.summary("tune", *QUICK, *IDEAL, load, "slo.p95_wait_s=5", "policies=[static]", "current=now.yaml")
    recommended = summary["recommended"]
    assert (recommended["policy"], summary["verdict"][0][: len(verdict)]) == (policy, verdict)
    assert "replicas: " in Path("run", recommended["file"]).read_text() and recommended["yaml"] is None


def test_an_objective_out_of_reach_shows_the_nearest(cli):
    summary = cli.summary(
        "tune", *QUICK, write_load([100] * 10), "slo.p95_wait_s=5", "env.max_gpus=9", "policies=[static]"
    )
    assert summary["verdict"][0].startswith("No setting met")
    assert summary["policies"]["static_tuned"]["settings"] == {"gpus": 9}
    assert "needs more than env.max_gpus=9" in summary["warnings"][-1]


def test_the_grid_search_finds_what_trying_every_size_finds():
    built = problem(
        "env=inference", "workload=steps", "workload.days=0.04", "workload.every_s=600", "env.job_arrival_rate=300"
    )
    fit, sizes = built.fit, torch.arange(1, 257)
    best = sizes[rollout(fit, static(sizes[:, None]), RETURNS, len(sizes)).totals["return"].mean(1).argmax()]
    assert tune(built, StaticSettings()).rule.gpus == best > fit.peak_slots() / 16


def test_windows_side_by_side_total_what_the_whole_span_does():
    built = problem("env=inference", "workload.days=1", "workload.test_days=0.5", "env.step_s=60", "eval.draws=1")
    whole, windows = built.scored, built.sample("test")
    costs = [score(each, build([PredictiveSettings(min_gpus=1)], each.spec)).metrics for each in (whole, windows)]
    assert windows.draws == 2
    for metric in ("cost", "cost_per_30_days", "arrivals"):
        assert costs[1][metric] == pytest.approx(costs[0][metric], rel=0.01)


def test_a_step_coarser_than_the_loop_is_reported(cli):
    result = cli("compare", "env=inference", "workload.days=0.02", "policies=[hpa,kpa]")
    assert [line.split()[1] for line in result.err.splitlines()] == ["kpa"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.links = [], [], []
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text.append(data)


def test_reports_are_self_contained_and_keep_names_as_text(cli):
    name = "<img src=x onerror=alert(1)><!--<script>"
    load = write_load([100] * 10, f"{name}.csv")
    Path(f"{name}.yaml").write_text(HPA.replace("namespace", '"</script><img>"'))
    summary = cli.summary("compare", "env=inference", *QUICK, load, f"policies=[static,'{name}.yaml']")
    assert json.loads(cli("trace", load, "out=drawn").out)["total_arrivals"] == 300_000
    for page in map(Page, ("run/report.html", "drawn/report.html")):
        assert ("img" in page.tags, page.tags.count("script"), page.links) == (False, 2, ["data:,"])
        assert any(f"{name}.csv" in text for text in page.text)
    page = Page("run/report.html")
    assert summary["verdict"][0] in page.text
    assert any("\\u0026lt;img" in text for text in page.text)  # chart labels are escaped for Plotly as well


@pytest.mark.parametrize("objective", ["null", 5])
def test_dropping_hopeless_candidates_costs_next_to_nothing(objective, monkeypatch):
    count = 512
    load = ("env=inference", "workload=bursts", "workload.days=3.5", "env.step_s=60", f"tune.candidates={count}")
    built = problem(*load, f"slo.p95_wait_s={objective}", "compile=true", "eval.replay=false")
    base, run, sizes = resolve(PredictiveSettings(), built.spec), trials.rollout, []

    def counted(scenario, policy, wanted, candidates, advance):
        sizes.append(candidates * (scenario is grounds_of(built).harsh))
        return run(scenario, policy, wanted, candidates, advance)

    monkeypatch.setattr(trials, "rollout", counted)
    screened, work = tune(built, base), sum(sizes)
    monkeypatch.setattr(trials, "LEADERS", 1000)
    whole = tune(built, base)
    assert screened.tried == count and screened.loss == pytest.approx(whole.loss, rel=0.02)
    assert work < 0.9 * (sum(sizes) - work)  # of the candidates that ran on every window
    costs, waits = np.array(screened.frontier).T
    assert (np.diff(costs) > 0).all() and (np.diff(waits) < 0).all()
