"""These cases come from the tests and documentation of Kubernetes (H), KEDA (K), Knative (N) and Ray Serve (R)."""

import dataclasses
import json
from pathlib import Path

import pytest
import torch

from gpusim.autoscalers.catalogue import build, resolve
from gpusim.autoscalers.kpa.rule import recommend
from gpusim.autoscalers.ray_serve.rule import tick as ray_tick
from gpusim.autoscalers.reading import read_manifest
from gpusim.settings.rules import HpaSettings, KedaSettings, KpaSettings, RayServeSettings
from tests.helpers import problem

DECISIONS = json.loads((Path(__file__).parents[1] / "data" / "hpa_decisions.json").read_text())
SPEC = problem("env.max_gpus=10000").spec


@pytest.fixture(autouse=True)
def on_each_device(device):
    with torch.device(device):
        yield


def one(value, dtype=torch.float64):
    return torch.tensor([value], dtype=dtype)


class Bench:
    """This class runs one controller a step at a time, on the replica counts and the metric that the test gives."""

    def __init__(self, settings, replicas, step_s=15):
        spec = dataclasses.replace(
            SPEC, model=dataclasses.replace(SPEC.model, step_s=step_s), device=torch.get_default_device()
        )
        self.controller, self.replicas, self.step = (
            build([resolve(settings, spec)], spec),
            replicas,
            0,
        )
        self.memory = self.controller.rule.init(self.controller.settings, {"active_gpus": one(1, torch.int32)})

    def __call__(self, metric, ready=None, replicas=None, times=1):
        for _ in range(times):
            self.replicas = self.replicas if replicas is None else replicas
            counts = {
                "time_step": self.step,
                "active_gpus": self.replicas,
                "ready_gpus": self.replicas if ready is None else ready,
            }
            obs = {key: one(value, torch.int32) for key, value in counts.items()}
            self.replicas += self.controller(obs | {"queue_size": one(metric), "busy_slots": one(0)}).item()
            self.step += 1
        return self.replicas

    def kpa(self, now, ready, stable, panic):
        wanted, self.memory = recommend(
            self.controller.settings, self.memory, one(now), one(ready, torch.int32), one(stable), one(panic)
        )
        return wanted.item()

    def ray(self, now, ongoing, ready=None):
        counts = (one(value, torch.int32) for value in (self.replicas, self.replicas if ready is None else ready))
        result, timer = ray_tick(self.controller.settings, self.memory.timer, one(now), *counts, one(ongoing))
        self.memory = self.memory._replace(timer=timer)
        self.replicas = result.item()
        return self.replicas


def rules(*policies, **others):
    listed = [{"type": kind, "value": value, "period_seconds": period} for kind, value, period in policies]
    return {"stabilization_window_seconds": 0, "tolerance": 0, "policies": listed, **others}


AT_ONCE = {"scale_up": rules(("Pods", 9999, 15)), "scale_down": rules()}


def hpa(replicas, behavior=None, target=1, kind="AverageValue"):
    return Bench(HpaSettings(metric={"target": target, "type": kind}, behavior=behavior), replicas)


@pytest.mark.parametrize("case", DECISIONS["cases"], ids=lambda case: case["name"])
def test_every_decision_of_the_real_controller(case, tmp_path):
    (tmp_path / "hpa.json").write_text(json.dumps(case["hpa"]))
    rule = dataclasses.replace(read_manifest(tmp_path / "hpa.json").rule, starting_pods=case["starting_pods_are"])
    bench = Bench(rule, None)
    assert [bench(metric, ready, current) for metric, current, ready, _ in case["syncs"]] == [
        each[3] for each in case["syncs"]
    ]


def test_a_pods_mean_is_cut_to_whole_thousandths():
    assert hpa(7, AT_ONCE, 10, "Pods")(20) == 2


def test_h1_h2_h3_metric_types():
    assert hpa(3, AT_ONCE, 2150)(8600) == 4
    assert hpa(3, AT_ONCE, 4400, "Value")(8600, ready=1) == 2
    assert [hpa(4, AT_ONCE, 0.1, "Pods")(4 * each) for each in (0.2, 0.05)] == [8, 2]


@pytest.mark.parametrize(("syncs_since", "expected"), [(4, 5), (36, 3)])
def test_h4_the_plain_algorithm_remembers_five_minutes(syncs_since, expected):
    bench = hpa(3)
    bench(4), bench(3, times=3), bench(5)
    assert bench(3, times=syncs_since) == expected


def test_h5_default_behavior():
    assert hpa(10, {})(50) == 20


@pytest.mark.parametrize(("policy", "expected"), [(("Pods", 150, 60), 235), (("Percent", 200, 60), 255)])
def test_h6_limits_count_from_the_start_of_the_period(policy, expected):
    bench = hpa(85, {"scale_up": rules(policy)})
    assert [bench(100), bench(500)] == [100, expected]


def test_h7_additions_and_removals_both_count():
    bench = hpa(4, {"scale_up": rules(("Percent", 300, 60)), "scale_down": rules()})
    assert [bench(8), bench(6), bench(24)] == [8, 6, 16]


def test_h8_the_policy_that_allows_most_wins():
    bench = hpa(80, {"scale_down": rules(("Pods", 4, 60), ("Percent", 10, 60))})
    assert [bench(10) for _ in range(5)] == [72, 72, 72, 72, 64]


def test_h9_select_min():
    both = rules(("Pods", 2, 60), ("Percent", 50, 60), select_policy="Min")
    assert [hpa(start, {"scale_up": both, "scale_down": both})(goal) for start, goal in ((1, 99), (5, 1))] == [2, 3]


@pytest.mark.parametrize(("behavior", "expected"), [(None, [4, 8, 16, 20]), ({}, [5, 5, 5, 5])])
def test_h10_the_two_algorithms_differ(behavior, expected):
    bench = hpa(1, behavior)
    assert [bench(metric) for metric in (20, 1, 1, 1)] == expected


def test_percent_limits_round_as_upstream():
    assert [hpa(start, {"scale_up": rules(("Percent", 10, 15))})(999) for start in (50, 100)] == [56, 111]
    assert hpa(30, {"scale_up": rules(("Percent", 70, 15))})(999) == 51


def keda(replicas, target=5, activation=0, **settings):
    return Bench(KedaSettings(metric={"target": target, "activation_threshold": activation}, **settings), replicas)


def test_k1_to_k6():
    assert keda(0)(1) == 1
    assert keda(10)(0, times=3) == 0
    assert keda(1, min_replica_count=5)(0) == 5
    assert keda(0, min_replica_count=5, idle_replica_count=0)(1) == 5
    assert keda(10, min_replica_count=5, idle_replica_count=0)(0, times=3) == 0
    assert keda(0, 10, activation=50)(40, times=5) == 0
    assert keda(1, 10)(30) == 3


def test_k8_from_zero():
    bench = keda(0)
    assert [bench(100) for _ in range(5)] == [1, 4, 8, 16, 20]


def test_k9_cooldown():
    bench = keda(1)
    assert [bench(1), bench(0, times=21), bench(0)] == [1, 1, 0]  # These are at 0, 315 and 330 s.


def kpa(target=10, **settings):
    defaults = {"target_utilization_percentage": 100, "max_scale_up_rate": 10, "max_scale_down_rate": 10}
    return Bench(KpaSettings(target=target, **defaults | settings), 1, step_s=2)


@pytest.mark.parametrize(
    ("settings", "ticks", "expected"),
    [
        ({}, [(0, 1, 50, 10)], [5]),
        ({}, [(0, 8, 100, 100), (2, 8, 50, 50)], [10, 5]),
        ({}, [(0, 1, 1000, 1001), (2, 10, 1000, 1001)], [10, 100]),
        ({}, [(0, 100, 1, 1), (2, 10, 1, 1)], [10, 1]),
        ({"target": 1, "max_scale_up_rate": 1.1}, [(0, 2, 3, 3.1)], [3]),
        ({"max_scale_down_rate": 1.1}, [(0, 100, 1, 1)], [90]),
        ({"target": 1}, [(0, 10, 11, 25), (30, 40, 30, 41), (62, 55, 50, 56)], [25, 41, 50]),
        ({}, [(0, 10, 100, 1000), (30, 10, 1, 1), (61, 10, 1, 1)], [100, 100, 1]),
        ({"activation_scale": 2}, [(0, 1, 0, 0), (2, 1, 1, 1)], [0, 2]),
    ],
    ids=["n1", "n2", "n3", "n4", "n5 up", "n5 down", "n6", "n7", "n9"],
)
def test_kpa_ticks(settings, ticks, expected):
    bench = kpa(**settings)
    assert [bench.kpa(*tick) for tick in ticks] == expected


def test_n8_scale_down_delay():
    bench = kpa(scale_down_delay=300, panic_threshold_percentage=1000)
    assert [bench.kpa(now, 1, *[40 * (now == 2)] * 2) for now in range(2, 304, 2)] == [4] * 150 + [0]


def test_n10_utilisation_applies_to_container_concurrency():
    assert Bench(KpaSettings(target=100, container_concurrency=1), 1, step_s=2)(10) == 15


def test_kpa_reaches_zero_a_window_and_a_grace_period_after_the_last_request():
    bench = Bench(KpaSettings(target=100), 1, step_s=2)
    assert [bench(1, times=50), bench(0, times=44), bench(0)] == [1, 1, 0]


def ray(replicas, **settings):
    defaults = {"target_ongoing_requests": 1, "upscale_delay_s": 0, "downscale_delay_s": 0}
    return Bench(RayServeSettings(**defaults | settings), replicas)


@pytest.mark.parametrize(
    ("settings", "replicas", "ongoing", "expected"),
    [
        *(
            ({"target_ongoing_requests": 100, "min_replicas": 9, "max_replicas": 11}, 10, m, d)
            for m, d in ((1500, 11), (500, 9))
        ),
        *(({}, 10, m, m) for m in (20, 5)),
        *(({"upscaling_factor": 0.5, "downscaling_factor": 0.5}, 10, m, d) for m, d in ((40, 25), (2.5, 7))),
        *(({"downscaling_factor": f}, r, m, d) for r, m, f, d in ((2, 0.6, 0.5, 1), (5, 2, 0.2, 4), (10, 4, 0.1, 9))),
        *(({"upscaling_factor": f}, 0, 1, d) for f, d in ((10, 10), (0.5, 1))),
        ({}, 7, 29, 30),  # Ray rounds this up.
    ],
)
def test_r1_to_r5(settings, replicas, ongoing, expected):
    assert ray(replicas, **settings).ray(0, ongoing) == expected


@pytest.mark.parametrize(
    ("replicas", "ticks", "expected"),
    [
        (1, [(0, 100), (29.9, 100), (30, 100)], [1, 1, 2]),
        (1, [(0, 100), (15, 0), (15.1, 100), (45, 100), (45.1, 100)], [1, 1, 1, 1, 2]),
        (2, [(0, 0), (599.9, 0), (600, 0), (600.1, 0), (1200, 0), (1200.1, 0)], [2, 2, 1, 1, 1, 0]),
    ],
    ids=["r6", "r7", "r8"],
)
def test_ray_delays(replicas, ticks, expected):
    bench = ray(replicas, max_replicas=2, upscale_delay_s=30, downscale_delay_s=600)
    assert [bench.ray(*tick) for tick in ticks] == expected


def test_r9_slow_starts():
    bench = ray(1, downscale_delay_s=1e6)
    assert [bench.ray(0, ongoing, ready) for ready, ongoing in ((1, 100), (1, 100), (3, 123), (4, 10))] == [
        100,
        100,
        123,
        123,
    ]


def test_r10_a_small_factor_still_reaches_zero():
    bench = ray(5, downscaling_factor=0.2)
    assert [bench.ray(now, 0) for now in range(5)] == [4, 3, 2, 1, 0]
