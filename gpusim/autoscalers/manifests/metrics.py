"""This module turns a metric's name or query into settings, and notes how the metric is simulated."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any

from gpusim.autoscalers.manifests.fields import Fields
from gpusim.autoscalers.queries.expressions import (
    ANY_READY,
    ONE,
    READY,
    Expression,
    apply,
    in_words,
    signal,
    steady_value,
)
from gpusim.autoscalers.queries.metrics import expression_of, reads_tokens, signals_in, steady_signals
from gpusim.autoscalers.queries.series import identify
from gpusim.autoscalers.token_signals import LEVELS, TOKEN_SIGNALS
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Measured, Metric, Signal

Located = list[tuple[Metric, Fields]]  # This pairs each metric with the field of its target.
METRIC_NAMES: dict[Signal, str] = {
    "waiting": "requests_waiting",
    "running": "requests_running",
    "concurrency": "requests_in_flight",
    "arrival_rate": "requests_per_second",
    "utilisation": "slot_utilisation_percent",
    "kv_usage": "kv_cache_usage",
    "token_rate": "tokens_per_second",
    "ttft_p95": "ttft_p95_seconds",
    "tpot_p95": "tpot_p95_seconds",
}
# A query is tuned as one of these signals if the first signal that it reads has the key in its name.
_TUNED_AS = {"completion": "arrival_rate", "token_rate": "token_rate", "ttft": "ttft_p95", "tpot": "tpot_p95"}
_TUNED_AS |= {"gpu_busy": "utilisation"}
_GAPS = r"inter_token_latency_seconds_bucket|(?<!request_)time_per_output_token_seconds_bucket"
IMPLAUSIBLE_UTILISATION = 0.02  # A target that this utilisation exceeds must be a share from 0 to 1, and no percent.


@dataclasses.dataclass
class MetricReader:
    """This class reads the metrics of one file. Each metric takes the next of the user's `current_signal` choices."""

    given: list[Measured]
    has_tokens: bool = False  # This says whether the env simulates tokens.
    notes: list[str] = dataclasses.field(default_factory=list)
    sources: list[str] = dataclasses.field(default_factory=list)  # the queries, metrics and triggers that were seen
    left_out: list[str] = dataclasses.field(default_factory=list)  # Each names a metric, and why it is left out.

    def known(self, label: str, measured: Signal, **fields: Any) -> Metric:
        """Return the metric of a scaler whose own definition says what it measures."""
        given: Any = self._next_given()
        return self.noted(label, Metric(signal=given or measured, **fields))

    def named(self, name: str, can_sleep: bool, **fields: Any) -> Metric | None:
        """Return the metric that an adapter serves as `name`. An HPA sums its series, and sees a counter's rate."""
        self.sources.append(name)
        given, selector = self._next_given(), f"{{__name__={json.dumps(name, ensure_ascii=False)}}}"
        series = identify(name, False, given)
        selector = f"irate({selector}[1m])" if series and series.is_counter else selector
        is_mean = series and series.signal in LEVELS and fields["type"] == "Value" and not name.endswith("_sum")
        query = f"{'avg' if is_mean else 'sum'}({selector})"
        if series and series.is_mean and fields["type"] == "Pods":  # Each pod reports the same mean.
            query += " * count(up == 1)"
        return self._queried(f"the metric '{name[:80]}'", query, given, fields, can_sleep)

    def queried(self, query: str, **fields: Any) -> Metric | None:
        self.sources.append(query)
        self.check_role("its query", re.findall(r"""[=~]\s*(?:"[^"]*"|'[^']*')""", query))
        return self._queried(f"the query '{_shortened(query)}'", query, self._next_given(), fields, can_sleep=True)

    def check_role(self, what: str, labels: Iterable[Any]) -> None:
        """Refuse a pool of a disaggregated fleet, which the values of its labels give away."""
        words = {word for each in labels if isinstance(each, str) for word in re.findall("[a-z]+", each.lower())}
        if "prefill" in words:
            raise GpusimError(
                f"{what} names a prefill pool, and disaggregation is not simulated; "
                "give the autoscaler of replicas that both prefill and decode"
            )
        if "decode" in words:  # llm-d also gives this role to the replicas of a fleet with no prefill pool.
            self.notes.append(f"{what} names a decode pool, which is simulated as if it ran the prompts too")

    def noted(self, label: str, metric: Metric) -> Metric:
        """Add a note that says how the metric is simulated, and return the metric."""
        target = f", against {metric.target:g} {'in all' if metric.type == 'Value' else 'for each pod'}"
        expression = _assuming_a_ready_pod(expression_of(metric))
        self.notes.append(f"{label} is simulated as {in_words(expression)}{target * (metric.schedule is None)}")
        return metric

    def require_any(self, located: Located, otherwise: str) -> list[Metric]:
        """Return the metrics that can be simulated, and note those that were left out. Refuse a file with none."""
        if not located:
            raise GpusimError(min(self.left_out, key=lambda why: "current_signal" not in why, default=otherwise))
        self.notes += [f"LEFT OUT, so the real fleet may be larger than simulated: {why}" for why in self.left_out]
        return [metric for metric, _ in located]

    def _next_given(self) -> Measured | None:
        return self.given.pop(0) if self.given else None

    def _queried(
        self, label: str, query: str, given: Measured | None, fields: dict[str, Any], can_sleep: bool
    ) -> Metric | None:
        from gpusim.autoscalers.queries.promql import NotModelled

        metric = Metric(query=query, query_signal=given, **fields)
        try:
            expression = expression_of(metric)
        except NotModelled as error:
            self.left_out.append(f"{label} {error}")
            return None
        if reads_tokens(expression) and not self.has_tokens:
            self.left_out.append(
                f"{label} reads tokens or the KV cache, which only env=llm simulates; choose that, or add "
                "current_signal=, such as utilisation, for what it stands for"
            )
            return None
        if re.search(_GAPS, query):
            self.notes.append(f"{label} is on single gaps between tokens, which spread more than the simulated TPOT")
        signals = [each for each in signals_in(expression) if each not in ("ready", "requested", "replica_gpus")]
        signals.sort(key=lambda name: (name not in TOKEN_SIGNALS, name == "completion_rate"))
        if (
            {"utilisation", "gpu_busy"} & set(signals)
            and not reads_tokens(expression)
            and _is_reached_when_idle(metric)
        ):
            metric = dataclasses.replace(metric, query_is_share=True)
            expression = expression_of(metric)
        main: Any = next(iter(signals), "concurrency")
        main = next((tuned_as for word, tuned_as in _TUNED_AS.items() if word in main), main)
        main = "concurrency" if {"running", "waiting"} <= set(signals) else main
        expression = expression if can_sleep else _assuming_a_ready_pod(expression)
        for aggregate, plain in (("sum", signal(main)), ("mean", apply("/", signal(main), READY))):
            if expression == plain:
                return self.noted(label, Metric(signal=main, aggregate=aggregate, **fields))  # type: ignore[arg-type]
        return self.noted(label, dataclasses.replace(metric, signal=main))


def _is_reached_when_idle(metric: Metric) -> bool:
    assert metric.target is not None
    return steady_value(expression_of(metric), steady_signals(IMPLAUSIBLE_UTILISATION, 1, 1, 1.0)) > metric.target


def _assuming_a_ready_pod(expression: Expression) -> Expression:
    """Return the expression, simplified for a fleet in which some pod is ready."""
    if expression == ANY_READY or (expression.op == "max_over" and expression.args == (ANY_READY,)):
        return ONE
    args = tuple(map(_assuming_a_ready_pod, expression.args))
    return apply(expression.op, *args) if args and expression.value is None else expression._replace(args=args)


def _shortened(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= 100 else f"{text[:97]}..."
