"""This module implements each autoscaler again, for one cluster, with plain lists of timestamps."""

import math

from gpusim.settings.rules import ScalingPolicy

DEFAULT_UP = [
    ScalingPolicy(type="Pods", value=4, period_seconds=15),
    ScalingPolicy(type="Percent", value=100, period_seconds=15),
]


def metric_value(metric, signals, ready):
    return signals[metric.signal] / (max(ready, 1) if metric.aggregate == "mean" and metric.type != "Pods" else 1)


class ScalarHpa:
    def __init__(self, settings, step_s):
        self.settings, self.step_s, self.history, self.changes = settings, step_s, None, {1: [], -1: []}

    def __call__(self, now, current, ready, signals):
        for offset in range(0, self.step_s, 15):
            current = self.at(now + offset, current, min(ready, current), signals)
            ready = min(ready, current)
        return current

    def at(self, now, current, ready, signals):
        return self.sync(now, current, ready, signals) if now % 15 == 0 else current

    def wanted(self, metric, current, ready, signals):
        behavior = self.settings.behavior
        low, high = (1 - behavior.scale_down.tolerance, 1 + behavior.scale_up.tolerance) if behavior else (0.9, 1.1)
        value, target = round(metric_value(metric, signals, ready) * 1000), round(metric.target * 1000)
        if metric.type == "AverageValue":
            return current if low <= value / (target * current) <= high else math.ceil(value / target)
        if metric.type == "Value":
            return current if low <= value / target <= high else math.ceil(value / target * ready)
        if ready == 0:
            return None
        mean = value // ready
        ratio = mean / target
        if ready == current or (self.settings.starting_pods == "Pending" and ratio <= 1):
            return current if low <= ratio <= high else math.ceil(ratio * ready)
        new = (mean * ready + (current - ready) * (target if ratio < 1 else 0)) // current / target
        wanted = math.ceil(new * current)
        against = (new < 1 and wanted > current) or (new > 1 and wanted < current)
        return current if ratio == 1 or low <= new <= high or (ratio > 1) != (new > 1) or against else wanted

    def sync(self, now, current, ready, signals):
        self.history = [(now, current)] if self.history is None else self.history
        least, most = self.settings.min_replicas, self.settings.max_replicas
        if current == 0:
            return 0
        result = min(max(current, least), most)
        if result == current:
            each = [self.wanted(metric, current, ready, signals) for metric in self.settings.metrics]
            usable = [value for value in each if value is not None]
            if not usable or (None in each and max(usable) < current):
                return current
            result = (self.with_behavior if self.settings.behavior else self.plain)(now, current, max(usable))
            self.history.append((now, max(usable)))
        if result != current and self.settings.behavior:
            self.remember(now, result - current)
        return result

    def remember(self, now, change):
        sign, behavior = (1 if change > 0 else -1), self.settings.behavior
        policies = (behavior.scale_up if sign > 0 else behavior.scale_down).policies or DEFAULT_UP
        events, longest = self.changes[sign], max(policy.period_seconds for policy in policies)
        if outdated := [index for index, (time, _) in enumerate(events) if now - time >= longest]:
            events[outdated[-1]] = (now, change)
        else:
            events.append((now, change))

    def plain(self, now, current, wanted):
        highest = max([wanted] + [value for time, value in self.history if now - time < 300])
        return max(self.settings.min_replicas, min(highest, self.settings.max_replicas, max(2 * current, 4)))

    def with_behavior(self, now, current, wanted):
        up, down = self.settings.behavior.scale_up, self.settings.behavior.scale_down
        down_window = 300 if down.stabilization_window_seconds is None else down.stabilization_window_seconds
        lowest = min(
            [wanted] + [value for time, value in self.history if now - time < (up.stabilization_window_seconds or 0)]
        )
        highest = max([wanted] + [value for time, value in self.history if now - time < down_window])
        goal, limits = min(max(current, lowest), highest), []
        rules, sign = (up, 1) if goal > current else (down, -1)
        for policy in rules.policies or DEFAULT_UP[sign < 0 :]:
            events = self.changes[1] + self.changes[-1]
            base = current - sum(change for time, change in events if now - time < policy.period_seconds)
            percent = (math.ceil if sign > 0 else math.trunc)(base * (1 + sign * policy.value / 100))
            limits.append(base + sign * policy.value if policy.type == "Pods" else percent)
        limits.sort(reverse=sign < 0)
        limit = {"Max": limits[-1], "Min": limits[0], "Disabled": current}[rules.select_policy]
        if goal > current:
            return min(goal, self.settings.max_replicas, max(current, limit))
        return max(goal, self.settings.min_replicas, min(current, limit))


class ScalarKeda(ScalarHpa):
    def __init__(self, settings, step_s):
        super().__init__(settings.hpa, step_s)
        self.keda, self.last_active = settings, None

    def at(self, now, current, ready, signals):
        current, keda = super().at(now, current, ready, signals), self.keda
        if now % keda.polling_interval:
            return current
        idle, least = keda.idle_replica_count is not None, keda.min_replica_count
        if any(metric_value(metric, signals, ready) > metric.activation_threshold for metric in self.settings.metrics):
            self.last_active = now
            return max(1, least) if current == 0 or (idle and current < least) else current
        if least == 0 or idle:
            cooled = (
                now > keda.initial_cooldown_period
                if self.last_active is None
                else now - self.last_active > keda.cooldown_period
            )
            return 0 if cooled else current
        return max(current, least)


class ScalarKpa:
    def __init__(self, settings, step_s):
        self.settings, self.step_s, self.buckets, self.recent = settings, step_s, [], []
        self.panic_at, self.peak, self.active_since, self.inactive_since = None, 0, 0, None

    def __call__(self, now, current, ready, signals):
        settings = self.settings
        self.buckets += [signals["arrival_rate" if settings.metric == "rps" else "concurrency"]] * self.step_s
        if now == 0 and ready > 1:
            self.panic_at, self.peak = 0, ready
        nominal = (
            min(settings.target, settings.container_concurrency or math.inf)
            if settings.metric != "rps"
            else settings.target
        )
        target, pods = nominal * settings.target_utilization_percentage / 100, max(1, ready)
        raw, limited = [], []
        for window in (
            settings.window,
            max(1, math.floor(settings.window * settings.panic_window_percentage / 100 + 0.5)),
        ):
            seen = self.buckets[-int(window) :]
            raw.append(math.ceil(round(sum(seen) / len(seen), 6) / target))
            value = min(
                max(raw[-1], math.floor(pods / settings.max_scale_down_rate)),
                math.ceil(pods * settings.max_scale_up_rate),
            )
            limited.append(max(value, settings.activation_scale) if raw[-1] > 0 else value)
        if raw[1] / pods >= settings.panic_threshold_percentage / 100:
            self.panic_at = now
        elif self.panic_at is not None and now - self.panic_at > settings.window:
            self.panic_at, self.peak = None, 0
        if self.panic_at is not None:
            self.peak = max(self.peak, *limited)
        self.recent.append((now, limited[0] if self.panic_at is None else self.peak))
        wanted = max(value for time, value in self.recent if time == now or now - time < settings.scale_down_delay)
        return self.towards_zero(
            now, current, ready, min(max(wanted, settings.min_scale), settings.max_scale or math.inf)
        )

    def towards_zero(self, now, current, ready, wanted):
        settings, was_inactive_since, self.inactive_since = self.settings, self.inactive_since, None
        if wanted > 0:
            self.active_since = now if was_inactive_since is not None or current == 0 else self.active_since
            return wanted
        if current > 0 and ready == 0 and now - self.active_since < 630:
            return current
        if not settings.enable_scale_to_zero:
            return 1
        if now - self.active_since < settings.window:
            return min(current, 1)
        self.inactive_since = now if was_inactive_since is None else was_inactive_since
        linger = max(settings.scale_to_zero_grace_period, settings.scale_to_zero_pod_retention_period)
        return 0 if now - self.inactive_since >= linger else min(current, 1)


class ScalarRayServe:
    def __init__(self, settings, step_s):
        self.settings, self.step_s, self.seconds, self.pushed, self.timer = settings, step_s, [], 0, None

    def __call__(self, now, current, ready, signals):
        settings = self.settings
        self.seconds += [signals["concurrency"]] * self.step_s
        if now // 10 > (now - self.step_s) // 10 or (ready == 0 and signals["concurrency"] > 0):
            seen = self.seconds[-int(settings.look_back_period_s) :]
            self.pushed = {"mean": sum(seen) / len(seen), "max": max(seen), "min": min(seen)}[
                settings.aggregation_function
            ]
        return min(max(self.decide(now, current, ready), settings.min_replicas), settings.max_replicas)

    def decide(self, now, current, ready):
        settings = self.settings
        if ready == 0:
            return max(math.ceil(settings.upscaling_factor), current) if self.pushed > 0 else current
        raw = ready * (self.pushed / (settings.target_ongoing_requests * ready))
        wanted = math.ceil(
            ready + (settings.upscaling_factor if raw > ready else settings.downscaling_factor) * (raw - ready)
        )
        wanted = max(0, ready - 1 if math.ceil(raw) < ready == wanted else wanted)
        if wanted == current:
            self.timer = None
            return current
        if self.timer is None or self.timer[0] != (wanted > current):
            self.timer = (wanted > current, now)
        delay = settings.upscale_delay_s if wanted > current else settings.downscale_delay_s
        if wanted < current == 1 and settings.downscale_to_zero_delay_s is not None:
            delay = settings.downscale_to_zero_delay_s
        if now - self.timer[1] < delay:
            return current
        self.timer = None
        return max(wanted, 1) if current > 1 else wanted


class ScalarPredictive:
    """This version assumes 2 s requests, 16 slots, a 30 s cold start and at most 64 GPUs."""

    def __init__(self, settings, step_s):
        self.settings, self.step_s, self.slope = settings, step_s, 0.0

    def __call__(self, now, current, ready, signals):
        settings, load = self.settings, signals["arrival_rate"] * 2 / 16
        if now == 0:
            self.level, self.held = load, current
        change = (load - self.level) * (1 - math.exp(-self.step_s / settings.smoothing_s))
        self.level += change
        self.slope += (change - self.slope) * (1 - math.exp(-self.step_s / settings.trend_s))
        forecast = self.level + settings.trend_share * self.slope * (math.ceil(30 / self.step_s) + 1)
        wanted = (
            forecast * (1 + settings.headroom) + settings.spare_gpus + signals["waiting"] * 2 / 16 / settings.backlog_s
        )
        self.held = max(wanted, wanted + (self.held - wanted) * math.exp(-self.step_s / settings.release_s))
        return min(64, max(math.ceil(self.held - 0.01), settings.min_gpus, signals["waiting"] > 0))
