"""This module gives a metric's expression, and its value in a steady fleet."""

import torch
from torch import Tensor

from gpusim.autoscalers.histograms import wait_squares
from gpusim.autoscalers.queries.expressions import READY, Expression, apply, signal, steady_value, walk
from gpusim.autoscalers.token_signals import TOKEN_SIGNALS, steady_token_signals
from gpusim.common.errors import GpusimError
from gpusim.settings.env import Routing
from gpusim.settings.rules import Metric
from gpusim.sim.spec import EnvSpec

OVERLOAD = 1e4  # the requests for each slot of a hopelessly overloaded fleet


def expression_of(metric: Metric) -> Expression:
    """Return the expression that a metric reads. That of a `Pods` metric is the sum over the pods."""
    if metric.schedule is not None:
        return Expression("schedule", value=metric.schedule)
    if metric.query is not None:
        from gpusim.autoscalers.queries.promql import compile_query  # Plain signals need no parser.

        return compile_query(metric.query, metric.query_signal, metric.query_is_share)
    is_mean = metric.aggregate == "mean" and metric.type != "Pods"
    return apply("/", signal(metric.signal), READY) if is_mean else signal(metric.signal)


def signals_in(expression: Expression) -> list[str]:
    return [each.value for each in walk(expression) if each.op == "signal"]


def reads_tokens(expression: Expression) -> bool:
    return any(each in TOKEN_SIGNALS for each in signals_in(expression))


def busy_percent(running: Tensor, ready: Tensor, slots: int) -> Tensor:
    """Return the percentage of the time in which a replica runs any request, summed over the ready replicas.

    A GPU reports this as its utilisation. Each slot is taken to be in use independently of the others.
    """
    in_use = (running / (ready.clamp_min(1) * slots)).clamp(0, 1)
    return 100 * ready * (1 - (slots * (-in_use).log1p()).exp())


def require_valid(metric: Metric) -> None:
    if metric.schedule is not None:
        from gpusim.autoscalers.queries.schedule import check

        check(metric.schedule)
    try:
        expression_of(metric)
    except GpusimError as error:
        raise GpusimError(f"the query {error}") from None


def steady_signals(
    offered: float, ready: int, slots: int, duration_s: float, routing: Routing = "shared"
) -> dict[str, float]:
    """Return the signals with `offered` requests in the system, of which the fleet's slots run what they can."""
    running = min(offered, ready * slots)
    counts = {
        "running": running,
        "waiting": offered - running,
        "concurrency": offered,
        "replica_gpus": 1,
        "ready": ready,
        "requested": ready,
    }
    rates = {"arrival_rate": offered / duration_s, "completion_rate": running / duration_s}
    busy = float(busy_percent(torch.tensor(running, dtype=torch.float64), torch.tensor(ready), slots))
    squares = float(wait_squares(torch.tensor(offered - running, dtype=torch.float64), torch.tensor(ready), routing))
    return counts | rates | {"utilisation": running * 100 / slots, "gpu_busy": busy, "wait_squares": squares}


def _steady_fleet(offered: float, ready: int, spec: EnvSpec) -> dict[str, float]:
    service = spec.model.service
    signals = steady_signals(offered, ready, service.slots, spec.nominal.job_work * spec.model.step_s, spec.routing)
    if token_signals := steady_token_signals(spec, offered, ready):  # A batch that is not full runs faster.
        token_signals["arrival_rate"] = max(signals["arrival_rate"], token_signals["completion_rate"])
    return signals | token_signals | {"replica_gpus": spec.model.supply.replica_gpus}


def steady_level(metric: Metric, load: float, replicas: int, spec: EnvSpec) -> float:
    """Return the value that a metric's target is compared with, at `load` requests for each slot."""
    value = steady_value(
        expression_of(metric), _steady_fleet(load * spec.model.service.slots * replicas, replicas, spec)
    )
    return value if metric.type == "Value" else value / replicas


def can_wake(metric: Metric, spec: EnvSpec) -> bool:
    """Return whether requests alone can take a metric over its activation threshold while no replica is ready."""
    signals = _steady_fleet(OVERLOAD * spec.model.service.slots, 0, spec)
    expression = signal(metric.signal) if metric.is_plain else expression_of(metric)
    return steady_value(expression, signals) > metric.activation_threshold
