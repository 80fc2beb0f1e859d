"""The LLM service: its fluid model against formulas and events, and its events against single engines."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import gpusim
from gpusim.autoscalers.catalogue import build, resolve
from gpusim.evaluation.conditions import Conditions
from gpusim.evaluation.events import segment, simulate_events
from gpusim.evaluation.feasibility import why_impossible
from gpusim.evaluation.rollout import rollout
from gpusim.evaluation.scores import score
from gpusim.runtime.trees import map_tensors, named_tensors
from gpusim.settings.profile import profile_yaml
from gpusim.settings.rules import HpaSettings
from gpusim.sim.services.llm.scheduler import serve
from gpusim.sim.state import initial_state, measure
from gpusim.sim.step import step
from gpusim.workloads.demand import Arrivals
from gpusim.workloads.tokens import Outputs, TokenSums, TokenWork, sums_of
from tests.helpers import problem, static
from tests.llm_cases import (
    PROFILES,
    Sizes,
    event_metrics,
    fluid_metrics,
    llm_problem,
    requests,
    shifted_copies,
    write_log,
)

SMALL = PROFILES["Llama 8B, RTX 4090"]
SHORT = ("env=llm", "workload.days=0.03", "env.job_arrival_rate=30", "eval.draws=1", "env.min_gpus=0")


@pytest.mark.parametrize("rate", [2, 6])  # the second overloads it, and evicts
def test_an_event_simulation_of_one_replica_in_many_batches_is_the_single_engine(tmp_path, monkeypatch, rate):
    monkeypatch.setattr(segment, "BATCH_REQUESTS", 100)
    log = requests(rate, 300)
    metrics = event_metrics(llm_problem(SMALL, write_log(tmp_path / "log.csv", *log), "env.max_gpus=1"), 1)
    alone = serve(SMALL, *log)
    assert metrics["ttft_mean_s"] == pytest.approx(alone.ttft_s.mean(), rel=1e-5)
    assert metrics["tpot_p95_s"] == pytest.approx(np.quantile(alone.tpot_s, 0.95, method="inverted_cdf"), rel=1e-5)


def test_with_a_replica_for_each_request_the_latencies_are_those_of_the_formula(tmp_path):
    log = write_log(tmp_path / "log.csv", np.arange(200) * 0.5, np.full(200, 5000), np.full(200, 101))
    built = llm_problem(SMALL, log, "env.initial_gpus=8", "eval.routing=least_busy")
    ttft_s, tpot_s = 0.010 + 3 * 0.018 + 5000 * 88.1e-6, 0.018 + 88.1e-6 + 91e-9 * 5050.5  # three chunks
    metrics = event_metrics(built, 8)
    assert (metrics["ttft_p99_s"], metrics["tpot_p99_s"]) == pytest.approx((ttft_s, tpot_s), rel=1e-5)
    randomly = event_metrics(built.variant(eval={"routing": "random"}), 8)
    assert randomly["ttft_p99_s"] > 1.02 * ttft_s


def test_a_released_replica_is_billed_until_its_last_token(tmp_path):
    log = write_log(tmp_path / "log.csv", np.array([0, 1.0, 100]), np.full(3, 10), np.array([2001, 2001, 2]))
    built = llm_problem(SMALL, log, "env.initial_gpus=2", "eval.routing=least_busy")
    ends_s = 0.018 + 10 * 88.1e-6 + 2000 * (0.018 + 88.1e-6 + 91e-9 * 1010.5)
    billed_s = (
        simulate_events(built.scored, Sizes([2, 1, 1, 1, 1, 1, 1]), built.settings.eval).metrics["gpu_hours"] * 3600
    )
    assert billed_s - 7 * 15 == pytest.approx(ends_s + 1)


@pytest.mark.parametrize("name", PROFILES)
def test_the_fluid_model_follows_the_event_simulation_on_healthy_fleets(tmp_path, name):
    built = llm_problem(PROFILES[name], write_log(tmp_path / "log.csv", *requests(40)))
    load = built.spec.nominal.arrival_rate * built.spec.nominal.job_work / built.spec.model.service.slots
    sizes = [round(load / utilisation) + 1 for utilisation in (0.6, 0.3)]
    for size, fluid in zip(sizes, fluid_metrics(built, sizes), strict=True):
        events = event_metrics(built, size)
        for key, error in {"ttft_p95_s": 0.15, "ttft_mean_s": 0.15, "tpot_mean_s": 0.03, "kv_usage": 0.07}.items():
            assert fluid[key] == pytest.approx(events[key], rel=error), key
        assert fluid["return_mean"] == pytest.approx(events["return_mean"], rel=0.02)


@pytest.mark.parametrize("tail", ["one", "lognormal"])
def test_a_few_long_outputs_do_not_slow_the_others(tmp_path, tail):
    times, prompts, outputs = requests(5, 1800)
    outputs[3000] = 128_000
    stated = ("workload.tokens_out=1500", "workload.tokens_out_sigma=1.5") * (tail == "lognormal")
    built = llm_problem(PROFILES["Llama 8B"], write_log(tmp_path / "log.csv", times, prompts, outputs), *stated)
    size = 4 if stated else 1
    assert fluid_metrics(built, [size])[0]["ttft_p95_s"] == pytest.approx(
        event_metrics(built, size)["ttft_p95_s"], rel=0.3
    )


def test_the_copies_of_a_scaled_log_do_not_arrive_together(tmp_path):
    built = llm_problem(SMALL, write_log(tmp_path / "log.csv", *requests(2, 300)), "workload.scale=20")
    assert fluid_metrics(built, [20])[0]["ttft_p95_s"] == pytest.approx(
        event_metrics(built, 20)["ttft_p95_s"], rel=0.15
    )


def test_a_run_does_not_resume_with_a_changed_profile(cli):
    Path("own.yaml").write_text(text := profile_yaml(SMALL, {}))
    quick = (
        "agent=dqn",
        "env.num_envs=4",
        "train.total_steps=16",
        "train.log_lines=1",
        "policies=[]",
        "env.max_steps=8",
    )
    cli.summary("train", *SHORT, "env.profile=own.yaml", "workload.days=0.01", *quick)
    Path("own.yaml").write_text(text.replace("max_num_seqs: 256", "max_num_seqs: 16"))
    assert "profile or the spot trace has changed" in cli.error("train", "resume=run", "train.total_steps=32")
    Path("own.yaml").write_text(text.replace("max_num_seqs", "max_num_seq"))
    assert "max_num_seq is no key" in cli.error("compare", "run=run")


def test_a_controller_sees_the_same_in_both_models(tmp_path):
    built = llm_problem(SMALL, write_log(tmp_path / "log.csv", *requests(20)), "env.metric_delay_s=15")
    fluid, events = Sizes([10]), Sizes([10])
    rollout(built.scored, fluid)
    simulate_events(built.scored, events, built.settings.eval)
    for key in set(built.spec.model.service.measurements) - {"queue_size", "waiting_slots"}:
        means = [np.mean([obs[key] for obs in policy.seen[4:58]]) for policy in (fluid, events)]
        assert means[0] == pytest.approx(means[1], rel=0.3 if "deviation" in key else 0.1), key


def test_requests_that_find_no_replica_wait_for_the_next(tmp_path):
    built = llm_problem(SMALL, write_log(tmp_path / "log.csv", *requests(2)), "env.min_gpus=0")
    sizes = [0] * 8 + [6] * 12
    fluid, events = score(built.scored, Sizes(sizes)), simulate_events(built.scored, Sizes(sizes), built.settings.eval)
    assert events.metrics["ttft_p95_s"] > 100
    assert fluid.metrics["ttft_p95_s"] == pytest.approx(events.metrics["ttft_p95_s"], rel=0.1)


@pytest.mark.parametrize(("name", "fewest"), list(zip(PROFILES, (4, 11, 8, 16), strict=True)))
def test_the_fewest_replicas_for_eight_copies_of_a_public_trace(traces, tmp_path, name, fewest):
    log = shifted_copies(traces / "azure-llm-2023/AzureLLMInferenceTrace_conv.csv", 8, tmp_path / "log.csv")
    built = llm_problem(PROFILES[name], log, "slo.p95_ttft_s=2", "slo.p95_tpot_s=0.05", "eval.routing=least_busy")
    sizes = [fewest - 2, fewest + 1]
    for metrics in ([event_metrics(built, size) for size in sizes], fluid_metrics(built, sizes)):
        assert [each["meets_objective"] for each in metrics] == [False, True]


@pytest.fixture(scope="module")
def spec():
    return problem(*SHORT, "env.profile=llama-8b-rtx4090", "env.cold_start_s=0").scored


@pytest.fixture(scope="module")
def lossless():
    return problem(*SHORT, "env.profile=llama-8b-rtx4090", "env.cold_start_s=0", "env.grace_s=1e9").scored


@pytest.fixture(scope="module")
def lossy():
    losses = ("env.grace_s=5", "env.timeout_s=40", "env.retries=1", "env.replica_mtbf_s=300")
    return problem(*SHORT, "env.profile=llama-8b-rtx4090", "env.cold_start_s=0", *losses).scored


@settings(max_examples=12)
@given(st.integers(0, 2**32), st.booleans())
def test_requests_and_work_are_conserved_and_no_replica_works_more_than_it_is_billed(lossless, lossy, seed, drops):
    """Also with no replica, no arrival, one token, and requests that each fill the cache."""
    spec = lossy if drops else lossless
    rng, params = np.random.default_rng(seed), spec.params
    state, service = initial_state(spec.model, params, (1,), spec.start), spec.model.service
    replica = service.replica(spec.spec.nominal)
    arrived = served = offered = done = 0.0
    for index in range(40):
        count, size = (rng.choice([0, 1, 50, 300]), rng.choice([0, 1, 2, 30])) if index < 12 else (0, 10**5)
        output = rng.choice([1, 300, 1000, 9000])
        sums = sums_of(np.tile([rng.choice([1, 500, 20_000]), output], (count, 1)))
        total = TokenSums(*(torch.tensor([each.sum()]) for each in sums))
        outputs = Outputs(torch.tensor([count]).double(), total.decoded, total.context)
        work = TokenWork(total, {"long": outputs.times(output == 1000), "longest": outputs.times(output == 9000)}, ())
        delta = (size - state.supply.active_gpus).int()
        state, outcome = step(spec.model, params, state, delta, Arrivals(torch.tensor([count]).int(), work))
        assert all(each.isfinite() and each >= 0 for each in named_tensors(state.service).values())
        assert outcome.served.work <= outcome.bill.gpus * service.slots * (1 + 1e-6) + 1e-6
        arrived, served = arrived + count, served + (outcome.served.jobs + (outcome.served.dropped or 0)).item()
        offered, done = offered + replica.work_s(sums).sum(), done + outcome.served.work.item()
        assert arrived == pytest.approx(served + measure(spec.model, params, state)["queue_size"].item())
    left = sum(replica.decoding_work_s(*each[1:]).item() for each in state.service.running.values())
    done_s = done * spec.model.step_s / service.slots + left + replica.work_s(state.service.queued_tokens).item()
    assert done_s <= offered * 1.001 + 0.01 if drops else done_s == pytest.approx(offered, rel=1e-3, abs=1e-2)


def test_the_gradient_in_the_fleet_is_that_of_finite_differences(spec):
    def cost(sizes):
        state = initial_state(spec.model, spec.params, (1,), spec.start)
        state = state._replace(supply=map_tensors(torch.Tensor.double, state.supply))
        for index, size in enumerate(sizes):
            state = step(spec.model, spec.params, state, size - state.supply.active_gpus, spec.arrivals.at(index))[0]
        return state.total_reward * 1e3

    sizes = torch.tensor([9.3, 2.2, 3.4, 12.1, 7.7, 8.2], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(cost, sizes, eps=1e-3, atol=1e-2, rtol=1e-2)
    assert torch.autograd.grad(cost(sizes * 0), sizes)[0].isfinite().all()


def test_no_policy_beats_the_bound():
    built = problem(*SHORT, "env.wait_hour_penalty=0", "env.cold_start_s=0", "env.job_arrival_rate=300")
    returns = rollout(built.scored, static(torch.arange(30)[:, None]), candidates=30).totals["return"]
    flapping = rollout(built.scored, Sizes([0, 0, 60])).totals["return"]
    assert flapping.max() < built.scored.bound() and 1 < returns.max() / built.scored.bound() < 1.2


def test_the_native_kernel_gives_the_eager_metrics(caplog):
    metrics = []
    for compiled in (False, True):
        built = problem(*SHORT, "slo.p95_ttft_s=0.1", f"compile={compiled}")
        policy = build([resolve(HpaSettings(), built.spec)], built.spec)
        metrics.append({key: value or 0.0 for key, value in score(built.scored, policy).metrics.items()})
    assert metrics[1] == pytest.approx(metrics[0], rel=1e-6) and not caplog.records


def test_late_counts_agree_with_the_percentiles():
    metrics = score(problem(*SHORT).scored, static(2)).metrics
    for name in ("ttft", "tpot"):
        limit = f"slo.p95_{name}_s={metrics[f'{name}_p95_s']}"
        assert score(problem(*SHORT, limit).scored, static(2)).metrics["late_share"] == pytest.approx(0.05, abs=0.015)


def test_the_margin_is_a_slower_engine():
    weak = score(problem(*SHORT).scored.under(Conditions(capacity=0.8)), static(3)).metrics
    slower = score(problem(*SHORT, "workload.duration_scale=1.25").scored, static(3)).metrics
    for key in ("ttft_p95_s", "tpot_mean_s", "kv_usage"):
        assert weak[key] == pytest.approx(slower[key], rel=0.01)


def test_replicas_are_billed_by_the_gpus_of_the_profile():
    summary = gpusim.compare(
        "llm",
        [
            *SHORT[1:],
            "env.profile=llama-70b-fp8-2xh100",
            "rules.static.gpus=9",
            "policies=[static]",
            "env.initial_gpus=18",
        ],
    ).summary
    assert summary["policies"]["static"]["gpu_hours"] == pytest.approx(18 * summary["scored"]["span_s"] / 3600)


def test_stated_tokens_have_their_means():
    built = problem(*SHORT, "workload.tokens_in=300", "workload.tokens_out=50", "env.job_arrival_rate=6000")
    jobs, sums = built.scored.arrivals.jobs.sum(), built.scored.arrivals.work.sums
    assert (sums.prompt.sum() / jobs, sums.decoded.sum() / jobs) == pytest.approx((300, 49), rel=0.01)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["slo.p95_ttft_s=0.05"], "for 5% of the requests, the prompt and the first token take 0.07"),
        (["slo.p99_tpot_s=0.005"], "no fleet size can meet slo.p99_tpot_s=0.005"),
        (["env.profile=nothing.yaml"], "is no profile"),
        (["env.slots_per_gpu=16"], "remove env.slots_per_gpu"),
        (["env.queue_limit=5"], "remove env.queue_limit"),
        (["env.profile=llama-70b-fp8-2xh100", "env.max_gpus=1"], "raise env.max_gpus"),
        (["workload.tokens_in=400000"], "tokens that the profile's cache holds"),
        (["env=inference", "slo.p95_ttft_s=2"], "choose env=llm"),
        (["env=inference", "env.profile=llama-8b"], "choose env=llm"),
        (["env=inference", "rules.hpa.metric.signal=kv_usage"], "choose env=llm"),
        (["env=inference", "tune.signals=[ttft_p95]"], "only env=llm"),
    ],
)
def test_what_cannot_work_is_refused_before_any_search(cli, overrides, message):
    env = [] if "env=inference" in overrides else ["env=llm"]
    assert message in cli.error("tune", *env, "workload.days=0.1", *overrides, "out=a")
    assert not Path("a").exists()


def test_one_window_of_long_prompts_makes_an_objective_for_every_window_impossible(cli):
    times, prompts, outputs = requests(1, 6000)
    write_log("log.csv", times, np.where((times > 2000) & (times < 2100), 30_000, prompts), outputs)
    common = ("env=llm", "env.profile=llama-8b", "workload.path=log.csv", "slo.p95_ttft_s=1", "policies=[static]")
    assert "in some windows" in cli.error("tune", *common, "slo.every_s=600")
    assert why_impossible(problem(*common)) is None
