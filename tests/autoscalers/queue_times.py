"""A query on the queue time is held against the waits of the requests in an event simulation."""

import dataclasses

import numpy as np
import torch

from gpusim.autoscalers.catalogue import build
from gpusim.autoscalers.histograms import VLLM_WAIT
from gpusim.autoscalers.queries.rule import query_key
from gpusim.evaluation.events.segment import simulate_segment
from gpusim.policy.rule import RulePolicy
from gpusim.settings.rules import HpaSettings, Metric
from tests.helpers import problem

WAIT = "histogram_quantile(0.95, sum by (le) (rate(vllm:request_queue_time_seconds_bucket[2m])))"
WINDOW = 8  # steps


def queue_times(replicas, *overrides):
    """Return Prometheus's p95 of the real waits in a fixed fleet, and the query's value. Both are means over time."""
    built = problem("workload=poisson", "split=all", "eval.draws=1", f"env.initial_gpus={replicas}", *overrides)
    settings = HpaSettings(min_replicas=replicas, max_replicas=replicas, metric=Metric(query=WAIT, target=1))
    policy, span, read = build([settings], built.spec), built.scored, []

    class Watcher(type(policy.rule.inner)):
        def act(self, settings, memory, obs):
            read.append(float(obs[query_key(0)]))
            return torch.zeros_like(obs["active_gpus"]), memory

    watched = dataclasses.replace(policy.rule, inner=Watcher(**vars(policy.rule.inner)))
    segment = simulate_segment(span, RulePolicy(watched, policy.settings), built.settings.eval, range(span.steps))
    waited, real = segment.waited["wait"], []
    for index, count in enumerate(span.first_draw_counts[: span.steps // WINDOW * WINDOW].reshape(-1, WINDOW).sum(1)):
        waits = waited.wait[waited.step // WINDOW == index] * built.spec.model.step_s
        below = [1 - (waits > edge).sum() / count for edge in VLLM_WAIT.edges]
        real.append(np.interp(0.95, [0, *below], [0, *VLLM_WAIT.edges]))
    return np.mean(real), np.mean(read[WINDOW:])
