"""Many traces and fleets in one batch, and scores on the services that are held out."""

import json
import statistics
from pathlib import Path

import pytest
import torch

import gpusim
from gpusim.commands.config import compose
from gpusim.commands.config.tasks import task_of
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.scores import score
from gpusim.rl.frozen import frozen
from gpusim.rl.policy import Actor, Architecture
from gpusim.sim.source import Source
from gpusim.storage.checkpoints import load_checkpoint
from gpusim.traces.collection import find_traces, held_out
from tests.helpers import policy_named, problem, static

HELD_OUT = "mid 14, small 14, large 100, large 20, large 48, large 82, mid 18, mid 5, mid 58, mid 99, small 39"
HELD_OUT = [tuple(each.split()) for each in HELD_OUT.split(", ")]
SMALL = ("device=cpu", "compile=false", "env.step_s=60", "env.cold_start_s=60", "workload.arrival_cv=1")
SMALL += ("eval.draws=2", "eval.warm_up_s=0", "tune.candidates=4")


def write_services(folder, count=3, rows=lambda service: 20):
    """Each row lasts a minute, and its rate tells the service and the row."""
    folder.mkdir(exist_ok=True)
    for service in range(count):
        lines = (f"{60 * row},{100 * (service + 1) + row}\n" for row in range(rows(service)))
        (folder / f"s{service}.csv").write_text("time_s,rps\n" + "".join(lines))
    return f"workload.paths={folder}"


def test_a_folder_a_pattern_and_a_list_name_the_same_services(tmp_path):
    folder = tmp_path / "logs [a], b"
    write_services(folder, 8)
    (folder / "LICENSE").touch()
    (folder / ".hidden.csv").touch()
    for paths in (folder, f"{folder}/**/*.csv", f"['{folder}/s7.csv','{folder}/s[0-6].csv']"):
        names = list(find_traces(compose([f"workload.paths={paths}"]).workload))
        assert names == [f"s{number}.csv" for number in range(8)]
    assert held_out(names, None) == {"s2.csv", "s6.csv"} and held_out(names, ["s[01]*"]) == {"s0.csv", "s1.csv"}


def test_the_task_holds_out_the_same_services_in_a_clone_and_in_a_flat_copy(tmp_path, traces):
    for model in ("large", "mid", "small"):
        (folder := tmp_path / "data" / "language" / f"m-{model}").mkdir(parents=True)
        for number in range(150):
            (folder / f"chunk-{number}-trace.csv").touch()
    for env, folder in (("servegen", tmp_path), ("servegen", traces / "servegen"), ("inference", traces / "servegen")):
        settings = compose([f"env={env}", f"workload.paths={folder}"])
        files = find_traces(settings.workload)
        scored = [str(file) for name, file in files.items() if name in held_out(list(files), None)]
        assert len(files) == 43 and task_of(settings)["name"] == (env if env == "servegen" else None)
        for file, (model, number) in zip(scored, HELD_OUT, strict=True):
            assert file.endswith((f"m-{model}/chunk-{number}-trace.csv", f"m-{model}-{number}.csv"))
    assert task_of(compose(["env=servegen", "workload.services=null"]))["name"] is None


def test_each_episode_stays_in_the_fit_part_of_one_training_service(tmp_path):
    paths = write_services(tmp_path, 4, lambda service: 10 * (service + 1))
    (tmp_path / "empty.csv").write_text("time_s,rps\n0,0\n60,0\n120,0\n180,0\n")
    spec = problem("env=inference", paths, "env.step_s=60", "env.max_steps=4", "workload.arrival_cv=0").spec
    source = Source(spec, 900, torch.Generator().manual_seed(0))
    cursor, rates = source.restart().cursor, []
    for _ in range(30):  # BPTT runs on past an episode's end.
        cursor, arrivals = source.next(cursor, {})
        rates.append((arrivals.jobs / 60).round().long())
    service, row = torch.stack(rates) // 100 - 1, torch.stack(rates) % 100
    assert (row == (row[0] + torch.arange(30)[:, None]) % (7 * (service[0] + 1))).all() and (
        service == service[0]
    ).all()
    assert (row[3] == row[0] + 3).all() and "empty.csv: it has no arrivals" in spec.notes[0]
    assert service[0].bincount().tolist() == pytest.approx([300, 300, 0, 300], rel=0.15)


def test_logs_and_rates_are_brought_to_one_size_and_then_scaled(tmp_path):
    paths = write_services(tmp_path)
    (tmp_path / "s0.csv").write_text("time_s\n" + "".join(f"{row / 2}\n" for row in range(2400)))
    keys = "workload.mean_rate=50", "workload.scale={low:1,high:3}", "workload.arrival_cv=0", "env.num_envs=400"
    env = problem("env=inference", paths, *keys).make_env()
    rates = env.step(torch.zeros(400))[3]["final_obs"]["incoming_jobs"] / 15
    assert [rates.min(), rates.mean(), rates.max()] == pytest.approx([50, 100, 150], rel=0.07)


def test_a_cluster_with_a_drawn_duration_is_the_fleet_with_that_duration():
    keys = ["compile=false", "workload.days=0.1", "env.cold_start_sigma=0", "env.gauges=mean", "env.timeout_s=40"]

    def run(duration):
        env = gpusim.make_env(
            "inference", 2, "cpu", overrides=[*keys, "workload=poisson", f"workload.duration_s={duration}"]
        )
        task, rule, seen = gpusim.AgentEnv(env), gpusim.make_policy("predictive", env), []
        obs = env.get_observations()
        for jobs, delta in ((1500, 0), (9000, -3), (4000, 2), (300, -5)):
            after, reward, *_ = env.step(torch.full((2,), delta), torch.full((2,), jobs))
            wanted = task.codec.wanted_gpus(after, torch.zeros(2, 1))
            seen += [reward, task.shape_reward(obs, reward, after), wanted, rule(after), *after["policy"].T]
            obs = after
        return torch.stack([each.double() for each in seen]), env

    drawn, env = run("{low:0.5,high:16.5}")
    durations = (env.get_observations()["duration_steps"] * 15).tolist()
    assert len({8.5, *durations}) == 3
    for cluster, seconds in enumerate(durations):
        torch.testing.assert_close(drawn[:, cluster], run(seconds)[0][:, cluster], rtol=1e-4, atol=1e-5)


def test_both_simulations_do_the_work_of_a_drawn_duration():
    keys = "workload=poisson", "workload.days=0.05", "workload.durations=exponential", "eval.warm_up_s=120"
    built = problem("env=inference", *keys, "workload.duration_s={low:0.1,high:3}", "eval.draws=1")
    seconds, fleet = built.scored.numbers_of_draw(0).job_work * 15, static(30)
    assert abs(seconds / 1.55 - 1) > 0.2
    for result in (score(built.scored, fleet), simulate_events(built.scored, fleet, built.settings.eval)):
        assert result.metrics["utilisation"] == pytest.approx(100 * seconds / (30 * 16), rel=0.03)


def test_a_service_scores_as_it_does_alone(cli, tmp_path):
    keys = (*SMALL, "policies=[hpa,hpa_tuned]", "eval.replay=true", "env=inference")
    pool = write_services(tmp_path / "<b>", 4), "workload.held_out=[s0.csv,s2.csv,s3.csv]", "workload.mean_rate=40"
    summary = cli.summary("compare", *keys, *pool)
    service = summary["services"]["s2.csv"]
    alone = cli.summary("compare", *keys, f"workload.path={tmp_path}/<b>/s2.csv", "workload.scale=0.1305", out="alone")
    assert service["keys"]["workload.scale"] == pytest.approx(40 / 306.5, rel=1e-3)
    own, hpa, tuned = service["policies"]["hpa"], alone["policies"]["hpa"], alone["policies"]["hpa_tuned"]
    assert own["cost_over_bound"] == pytest.approx(hpa["return_mean"] / alone["bound"])
    assert own["cost_over_hpa_tuned"] == pytest.approx(hpa["return_mean"] / tuned["return_mean"])
    assert own["replay"]["cost_over_hpa_tuned"] == pytest.approx(
        hpa["replay"]["return_mean"] / tuned["replay"]["return_mean"]
    )
    ratios = [each["policies"]["hpa"]["cost_over_bound"] for each in summary["services"].values()]
    assert summary["policies"]["hpa"]["cost_over_bound"] == {"median": statistics.median(ratios), "worst": max(ratios)}
    page = Path("run/report.html").read_text()
    assert summary["training_services"] == ["s1.csv"] and f"<td>{max(ratios):.2f}</td>" in page and "&lt;b&gt;" in page


def test_a_service_that_misses_the_slo_fails_the_command(cli, tmp_path):
    keys = "env=inference", write_services(tmp_path / "logs"), "slo.p95_wait_s=1", "eval.replay=false"
    result = cli("compare", *SMALL, *keys, "policies=[static]", "rules.static.gpus=2", "fail_on_miss=true", "out=run")
    assert result.code == 3 and "in 0 of 1 held-out" in result.out and "*" in result.out


def test_scores_over_services_are_aggregated(tmp_path):
    keys = [*SMALL, write_services(tmp_path / "logs"), "policies=[]"]
    results = [
        gpusim.score(static(gpus), "inference", [*keys, f"seed={gpus}"], out=tmp_path / "runs" / str(gpus))
        for gpus in (60, 120)
    ]
    small, large = (each.summary["policies"]["policy"]["cost_over_bound"]["median"] for each in results)
    (group,) = gpusim.aggregate(tmp_path / "runs")["groups"]
    assert group["policies"]["policy"]["cost_over_bound"]["worst"]["scores"] == [small, large]
    assert small == pytest.approx(60 / (316.5 * 2 / 16), rel=0.2) and large > 1.5 * small


def test_a_scored_service_keeps_one_fleet_and_the_features_of_training(tmp_path):
    ranges = "env.cold_start_s={low:60,high:600}", "workload.duration_s={low:1,high:4}", "workload.scale={low:1,high:3}"
    pool = problem("env=inference", write_services(tmp_path), *ranges, "env.num_envs=2", "eval.warm_up_s=0")
    (service,) = pool.services.values()
    numbers = service.scored.numbers_of_draw(3)  # They lie 1/2, 1/3 and 1/5 of the way through their ranges.
    assert [numbers.arrival_rate, numbers.job_work, numbers.cold_start] == pytest.approx([2 * 306.5 * 15, 2 / 15, 11.2])
    assert service.spec.model == pool.spec.model
    task = gpusim.AgentEnv(service.make_env())
    learned = task.policy(Actor(Architecture(task.num_features, 1, (4,), "tanh")))
    assert score(service.scored, frozen(learned, service.runtime.device)).returns == pytest.approx(
        score(service.scored, learned).returns
    )
    with pytest.raises(gpusim.GpusimError, match="fitted to one service"):
        policy_named(pool, "hpa_tuned")


@pytest.mark.parametrize("agent", ["bptt", "dqn"])
def test_a_run_resumes_on_the_same_files_only(cli, tmp_path, agent):
    keys = (*SMALL, "env=inference", write_services(tmp_path / "logs"), f"agent={agent}", "env.num_envs=4")
    keys += ("workload.duration_s={low:1,high:3}", "env.max_steps=3", "policies=[]", "train.log_lines=1")
    summary = cli.summary("train", *keys, "train.total_steps=8")
    assert list(summary["services"]) == ["s2.csv"] and summary["policies"][agent]["cost_over_bound"]["worst"] > 1
    before = load_checkpoint("run")["ranks"][0]["env"]["state"]
    Path("logs").rename("moved")
    assert cli("train", "resume=run", "workload.paths=moved").code == 0
    torch.testing.assert_close(load_checkpoint("run")["ranks"][0]["env"]["state"], before)
    if agent == "bptt":
        other = cli.summary("compare", "run=run", "workload.held_out=[s0.csv]", "policies=[run]", out="other")
        assert any("not held out" in each for each in other["warnings"])
        Path("moved/s2.csv").write_text(Path("moved/s2.csv").read_text().replace("319", "320"))
        assert "was changed" in cli.error("train", "resume=run")
        assert json.loads(Path("run/summary.json").read_text())["agent"] == "bptt"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune workload.paths=logs", "tune is for one service"),
        ("check env=inference workload.paths=logs", "check is for one service"),
        ("trace workload.paths=logs", "trace is for one service"),
        ("train env=servegen", "no trace at ServeGen"),
        ("train env=servegen workload.paths=logs", "no file for the service"),
        ("train env=batch workload.paths=logs", "choose env=inference"),
        ("train env=inference workload.paths=logs/s0.csv", "under two"),
        ("train env=inference workload.paths=logs workload.held_out=[*]", "nothing to train on"),
        ("train env=inference workload.paths=logs workload.held_out=[s9]", "no service is named"),
        ("train env=inference workload.paths=logs workload.path=a.csv", "set one of the two"),
        ("train env=inference workload.mean_rate=5", "only with workload.paths"),
        ("train env=inference workload.scale={low:0,high:2}", "above 0"),
        ("train env=surge workload.scale={low:1,high:2}", "give one number"),
        ("train env=batch workload.duration_s={low:1,high:2}", "needs env=inference"),
    ],
)
def test_bad_input_is_refused_in_one_line(cli, tmp_path, arguments, cause):
    write_services(tmp_path / "logs", 2)
    assert cause in cli.error(*arguments.split())
