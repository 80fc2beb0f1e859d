"""These random settings reach every branch of each autoscaler."""

from gpusim.settings import rules

SYSTEMS = ["hpa", "keda", "kpa", "ray_serve", "predictive"]


def random_settings(system, rng):
    pick = rng.choice

    def metric():
        kind = pick(["AverageValue", "Value"] + ["Pods"] * (system == "hpa"))
        return rules.Metric(
            signal=pick(["waiting", "running", "concurrency", "arrival_rate", "utilisation"]),
            type=kind,
            aggregate="sum" if kind == "Pods" else pick(["sum", "mean"]),
            target=pick([0.25, 5, 11.2, 70]),
            activation_threshold=pick([0, 20]) * (system == "keda"),
        )

    def direction():
        return rules.ScalingRules(
            stabilization_window_seconds=pick([None, 0, 15, 40, 120]),
            select_policy=pick(["Max", "Max", "Min", "Min", "Disabled"]),
            tolerance=pick([0.1, 0, 0.25]),
            policies=[
                rules.ScalingPolicy(
                    type=pick(["Pods", "Percent"]), value=pick([1, 10, 50]), period_seconds=pick([10, 30, 100])
                )
                for _ in range(pick([0, 1, 3]))
            ],
        )

    least, most = pick([0, 0, 2]), pick([5, 60])
    shared = {
        "metric": metric(),
        "other_metrics": [metric() for _ in range(pick([0, 0, 1]))],
        "behavior": pick([None, rules.Behavior(scale_up=direction(), scale_down=direction())]),
    }
    if system == "hpa":
        return rules.HpaSettings(min_replicas=max(1, least), max_replicas=most, **shared)
    if system == "keda":
        return rules.KedaSettings(
            min_replica_count=least,
            max_replica_count=most,
            idle_replica_count=pick([None, 0]),
            polling_interval=pick([15, 30, 60]),
            cooldown_period=pick([0, 30, 100]),
            initial_cooldown_period=pick([0, 45]),
            **shared,
        )
    if system == "kpa":
        return rules.KpaSettings(
            min_scale=least,
            max_scale=pick([0, most]),
            metric=pick(["concurrency", "rps"]),
            target=pick([7.3, 16]),
            container_concurrency=pick([0, 9]),
            window=pick([6, 25, 60]),
            panic_window_percentage=pick([10, 50]),
            panic_threshold_percentage=pick([110, 200]),
            scale_down_delay=pick([0, 10, 45]),
            activation_scale=pick([1, 3]),
            max_scale_up_rate=pick([1.5, 1000]),
            max_scale_down_rate=pick([1.2, 2]),
            enable_scale_to_zero=pick([True, True, False]),
            scale_to_zero_pod_retention_period=pick([0, 50]),
        )
    if system == "ray_serve":
        return rules.RayServeSettings(
            min_replicas=least,
            max_replicas=most,
            target_ongoing_requests=pick([2.37, 11.13]),
            upscale_delay_s=pick([0, 30]),
            downscale_delay_s=pick([0, 20, 60]),
            downscale_to_zero_delay_s=pick([None, 10]),
            look_back_period_s=pick([10, 30, 47]),
            aggregation_function=pick(["mean", "max", "min"]),
            upscaling_factor=pick([0.3, 1, 2]),
            downscaling_factor=pick([0.2, 1]),
        )
    return rules.PredictiveSettings(
        min_gpus=least,
        smoothing_s=pick([5, 60]),
        trend_share=pick([0, 1]),
        spare_gpus=pick([0, 1.5]),
        release_s=pick([20, 200]),
    )
