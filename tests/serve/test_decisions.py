"""The controller reads samples from an imitation of Prometheus, and under `make upstream-check` from a real one."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp

import numpy as np
import pytest
import torch

import gpusim
from gpusim import GpusimError
from gpusim.deploy.controller import Controller
from gpusim.settings.serve import LiveQuerySettings, ServeSettings
from gpusim.traces.prometheus.client import Client
from gpusim.traces.prometheus.live import LiveFleet
from tests.pull.test_real_prometheus import serving
from tests.serve import fleets
from tests.serve.fleets import CHAT, FACTS, START, Samples, controller, deployment, pod

SURGES = ("workload=bursts", "workload.days=0.1", "workload.every_s=400", "workload.lasts_s=150", "env.cold_start_s=60")
SECONDS = START + np.arange(-900.0, 1200)
TICKS = START + np.arange(0, 900, 15)
RATE = 10  # Each steady pod gets this many requests a second.


@pytest.fixture(params=["imitation", *["real"] * ("GPUSIM_UPSTREAM" in os.environ)])
def prometheus(request, cli, monkeypatch):
    """Yield a function that takes samples, and returns the address at which they are served."""

    def start(samples):
        if request.param == "imitation":
            monkeypatch.setattr(Client, "range", lambda _, query, times: fleets.answer(samples, query, times))
            return "http://127.0.0.1:1"
        (file := Path(mkdtemp(dir="."), "samples").resolve()).write_text(fleets.lines_of(samples) + "# EOF\n")
        return stack.enter_context(serving(file, "--storage.tsdb.retention.time=100y"))

    with ExitStack() as stack:
        yield start


def steady(name, offset_s=0, every_s=30, first_s=-900, last_s=1200, **labels):
    times = START + np.arange(first_s + offset_s, last_s, every_s, dtype=float)
    return pod(name, times, RATE * (times - times[0] + 1000), **labels)


def read(url, ticks=TICKS, **settings):
    fleet = LiveFleet(ServeSettings(prometheus=url, selector='{namespace="chat"}', **settings), 15, 30)
    return fleet.read(ticks)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("pretrained", ("eval.routing=least_busy", "rules.pretrained.headroom=0.3", "env.wait_hour_penalty=2")),
        ("mlp", ("env.reserved_gpus=4", "env.reserved_hour_price=1", "env.max_gpus=24")),
        ("mlp", ("env=llm", "env.job_arrival_rate=300", "env.gpus_per_replica=2", "env.metric_delay_s=0")),
        ("cnn", ("workload.duration_s=3", "env.step_s=30")),
        ("gru", ()),
    ],
)
def test_decisions_are_those_of_the_simulation_before_and_after_a_restart(prometheus, kind, keys):
    env = gpusim.make_env("inference", 1, "cpu", 0, ["compile=false", *SURGES, *keys])
    if kind == "pretrained":
        name, arguments = kind, ("serve.policy=pretrained", *FACTS, *keys, CHAT)
    else:
        name, arguments = "serve:run", ("run=run", CHAT)
        fleets.write_run("run", *SURGES, *keys, encoder=kind)
    wanted, samples = fleets.simulated(env, gpusim.make_policy(name, env), 40, START)
    ticks = START + np.arange(40) * int(env.spec.model.step_s)
    arguments += (f"serve.prometheus={prometheus(samples)}", "serve.history_s=1500", "compile=false")
    first, restarted = controller(*arguments), controller(*arguments)
    decided = [first.decide(tick).desired for tick in ticks[:12]] + [restarted.decide(t).desired for t in ticks[30:]]
    assert decided == wanted[:12] + wanted[30:] and len(set(decided)) > 3
    assert first.decide(ticks[-1]).desired == wanted[-1]  # It catches up with the ticks that it missed.


def test_samples_that_arrive_late_still_reach_the_memory(monkeypatch):
    samples = []
    monkeypatch.setattr(Client, "range", lambda _, query, times: fleets.answer(samples, query, times))
    served = controller("serve.policy=pretrained", *FACTS, "serve.prometheus=http://127.0.0.1:1", CHAT)
    with pytest.raises(GpusimError, match="missing or stale"):
        served.decide(START)
    samples += steady("a", first_s=-300)
    served.decide(START + 15)
    assert served.steps == len(range(-300 + 45, 16, 15))


def test_the_measured_step_ends_one_delay_before_the_tick(prometheus):
    """The rate is t requests a second, and those of the last five seconds wait."""
    times, elapsed = SECONDS[::5], SECONDS[::5] - SECONDS[0]
    finished, waiting = (elapsed - 5).clip(0) ** 2 / 2, elapsed**2 / 2 - (elapsed - 5).clip(0) ** 2 / 2
    ticks = read(prometheus(pod("a", times, finished, 0, waiting) + deployment(times, elapsed, 1)))
    now = TICKS - SECONDS[0]
    np.testing.assert_allclose(ticks.fewest_arrivals, 15 * (now - 37.5))
    np.testing.assert_allclose(ticks.queue, 5 * (now - 32.5))
    np.testing.assert_array_equal(ticks.replicas, now)


def test_churn_resets_and_missed_scrapes_do_not_move_the_load(prometheus):
    """The fleet always gets 60 requests a second. It grows from 4 pods to 6, and later shrinks again."""
    ready = np.where((SECONDS >= START + 100) & (SECONDS < START + 700), 6, 4)
    each, samples = np.cumsum(60 / ready), deployment(SECONDS[11::30], ready[11::30], ready[11::30])
    for index in range(6):
        is_scraped = (np.arange(len(SECONDS)) % 30 == 5 * index + 2) & (ready > index)
        counted = each - each[np.argmax(ready > index)]
        if index == 0:
            counted = np.where(SECONDS < START + 300, counted, each - each[1200])
        is_scraped &= (index != 1) | (abs(SECONDS - START - 520) > 80)
        samples += pod(str(index), SECONDS[is_scraped], counted[is_scraped])
    url, seen = prometheus(samples), []
    served = controller("serve.policy=pretrained", *FACTS, f"serve.prometheus={url}", CHAT, "serve.history_s=60")
    served = Controller(recording(seen), served.spec, served.fleet, 60, None)
    for tick in TICKS:
        served.decide(tick)
    seen = [arrivals for _, arrivals in seen]
    assert np.array(seen) == pytest.approx(900, rel=0.05)
    assert np.median(seen) == pytest.approx(900)
    whole = read(url)
    for index in range(0, len(TICKS), 7):
        np.testing.assert_allclose(np.array(read(url, TICKS[index : index + 1]))[:, 0], np.array(whole)[:, index])


def recording(seen):
    """Return a policy that keeps the time of day and the arrivals that it is shown."""
    return lambda obs: seen.append((int(obs["clock"]), float(obs["incoming_jobs"]))) or torch.zeros(1)


def test_the_clock_goes_on_through_an_outage(prometheus):
    url, seen = prometheus(steady("a", last_s=0) + steady("b", first_s=600)), []
    served = controller("serve.policy=pretrained", *FACTS, f"serve.prometheus={url}", CHAT)
    Controller(recording(seen), served.spec, served.fleet, 1200, None).decide(START + 900)
    clocks = [clock - START // 15 for clock, _ in seen]
    assert (clocks[0], clocks[-1]) == (-20, 60) and not set(clocks) & set(range(5, 40))


@pytest.mark.skipif("GPUSIM_UPSTREAM" not in os.environ, reason="run `make upstream-check`")
@pytest.mark.parametrize("prometheus", ["real"], indirect=True)
def test_a_kernel_takes_in_the_history_as_the_simulation_did(prometheus):
    env = gpusim.make_env("inference", 1, "cpu", 0, ["compile=false", *SURGES])
    wanted, samples = fleets.simulated(env, gpusim.make_policy("pretrained", env), 200, START + 600)
    served = controller(
        "serve.policy=pretrained", *FACTS, f"serve.prometheus={prometheus(samples)}", CHAT, "compile=true"
    )
    assert [served.decide(START + 600 + 15 * step).desired for step in range(150, 200)] == wanted[150:]


def test_without_kube_state_metrics_a_failing_target_counts_and_an_ended_one_does_not(prometheus):
    samples = [*steady("a"), *steady("b", 7), *steady("failing", 9, last_s=0), *steady("ended", 4, last_s=0)]
    samples.append(Samples("up", {"job": "vllm", "instance": "failing"}, SECONDS[900::30], np.zeros(40)))
    ticks = read(prometheus(samples), TICKS[4:16])
    assert (ticks.fewest_arrivals == 3 * 15 * RATE).all() and (ticks.replicas == 3).all()


def spoilt(series, value):
    samples = steady("a")
    samples[series].values[samples[series].times >= START + 240] = value
    return samples


@pytest.mark.parametrize(
    ("samples", "reason"),
    [
        (steady("a", last_s=200), "requests is missing or stale"),
        ([*steady("a"), *steady("b", last_s=200), *steady("c", last_s=200)], "requests is missing or stale"),
        (spoilt(0, np.nan), "requests is missing"),
        (spoilt(2, np.nan), "requests is missing"),
        (spoilt(2, -5), "requests is missing"),
        (spoilt(0, 1e15), "requests is negative, or far beyond"),
        (spoilt(0, 7), "requests is missing"),
        (pod("a", SECONDS[::30], (SECONDS[::30] - SECONDS[0]).clip(max=1110), running=9), "look frozen"),
    ],
)
def test_bad_measurements_give_no_number_and_leave_the_memory_alone(prometheus, samples, reason):
    url = prometheus(samples + deployment(SECONDS[::30], len(samples) // 3, len(samples) // 3))
    served = controller("serve.policy=pretrained", *FACTS, f"serve.prometheus={url}", CHAT, "serve.history_s=60")
    assert served.decide(START + 180).desired > 0
    with pytest.raises(GpusimError, match=reason):
        served.decide(START + 255)
    steps = served.steps
    with pytest.raises(GpusimError, match=reason):
        served.decide(START + 270)
    assert served.steps == steps


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        (steady("a"), "replicas is missing or stale"),
        (steady("a") + deployment(SECONDS[:700:30], 1, 1), "replicas is missing or stale"),
        (steady("a") + deployment(SECONDS[::30], 1e9, 1), "replicas is negative, or far beyond"),
        (steady("a", every_s=60), "scraped every 60 s.*add env.metric_delay_s=60"),
        (steady("a", model_name="x") + steady("b", model_name="y"), "differ in model_name.*serve.one_fleet"),
        (steady("a") + steady("a", 11, job="other"), "scraped twice.*serve.selector"),
    ],
)
def test_what_is_not_this_one_fleet_gives_no_number(prometheus, samples, message):
    keys = ("serve.policy=pretrained", *FACTS, f"serve.prometheus={prometheus(samples)}", CHAT, "serve.history_s=0")
    with pytest.raises(GpusimError, match=message):
        controller(*keys, "serve.deployment=chat").decide(START)


def test_a_gateway_s_counter_wakes_a_fleet_from_zero(prometheus):
    times = SECONDS[::15]
    samples = [Samples("hits_total", {"pod": "gateway"}, times, 40 * (times - START - 60).clip(0))]
    fleets.write_run("run", *SURGES, "env.min_gpus=0", action=-9)
    keys = ("run=run", CHAT, "serve.deployment=chat")
    keys += (f"serve.prometheus={prometheus(samples + deployment(times, 0, 0))}",)
    with pytest.raises(GpusimError, match="cannot wake a fleet from zero"):
        controller(*keys)
    served = controller(*keys, "serve.queries.requests=hits_total{}", "serve.history_s=600")
    assert served.decide(START + 90).desired == 0 < served.decide(START + 105).desired


@pytest.mark.skipif("GPUSIM_UPSTREAM" not in os.environ, reason="run `make upstream-check`")
@pytest.mark.parametrize("prometheus", ["real"], indirect=True)
def test_the_window_of_an_own_rate_is_centred_on_the_measured_step(prometheus):
    times, elapsed = SECONDS[::5], SECONDS[::5] - SECONDS[0]
    samples = [Samples("hits_total", {}, times, elapsed**2 / 2), Samples("size", {}, times, elapsed)]
    sizes = {"queue": "size", "running": "1", "replicas": "size", "ready_replicas": "2"}
    own = LiveQuerySettings(requests="rate(hits_total[$window])", **sizes)
    ticks, now = read(prometheus(samples), queries=own), TICKS - SECONDS[0]
    np.testing.assert_allclose(ticks.fewest_arrivals / 15, now - 37.5, atol=2.5)
    np.testing.assert_array_equal(np.array(ticks[3:]), [now - 30, 0 * now + 1, now, 0 * now + 2])
