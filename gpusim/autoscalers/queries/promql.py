"""This module compiles PromQL to an expression. Pods are alike, so a vector over pods is carried as its sum."""

import functools
import math
import re
from typing import Any, NamedTuple, get_args

import promql_parser as ast

from gpusim.autoscalers.histograms import WAIT, Histogram
from gpusim.autoscalers.queries.expressions import (
    ANY_READY,
    COMPARISONS,
    GPUS,
    ONE,
    POD_WINDOWS,
    READY,
    REQUESTED,
    Expression,
    apply,
    number,
    signal,
    walk,
)
from gpusim.autoscalers.queries.series import KNOWN, Scope, Series, identify
from gpusim.autoscalers.token_signals import LEVELS, TOKEN_SIGNALS
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Measured

MAX_CHARACTERS, MAX_NODES, MAX_WINDOW_S = 2000, 60, 6 * 3600
POD_LABELS = {"pod", "pod_name", "exported_pod", "kubernetes_pod_name", "instance", "model_server_pod", "replica"}
OUTCOME_LABELS = {"code", "status", "status_code", "response_code", "finished_reason", "outcome", "le", "quantile"}
OUTCOME_LABELS |= {"condition"}
SPLIT_LABELS = {"gpu", "UUID", "gpu_uuid", "finished_reason"}  # These tell the series of one pod apart.
_OVER_TIME = {f"{name}_over_time": f"{name}_over" for name in ("max", "min", "last")}
_OVER_TIME |= {"avg_over_time": "mean_over", "sum_over_time": "mean_over"}
_RATES = ("rate", "irate", "increase")
_UNCHANGED = ("scalar", "vector", "label_replace", "label_join")
_NOT_LOAD = ("ready", "requested", "errors")
_SUM_FIRST = "sum over the pods first, as in avg_over_time(sum(x)[5m:15s])"


class NotModelled(GpusimError):
    """The query is valid, but gpusim cannot say what it would return."""


class Vector(NamedTuple):
    total: Expression  # the sum over the vector's series
    scope: Scope
    present: Expression = ONE  # This is 0 while the result is empty.
    is_counter: bool = False  # The `total` of a counter is its rate.
    is_count: bool = False  # Each pod's value is a whole number of requests if this is set.
    pods: Expression = READY  # the pods that have series in the vector, if its scope is "pods"
    per_pod: Expression | None = ONE  # the series of one pod, or None if they are not alike


@functools.cache
def compile_query(query: str, given: Measured | None = None, is_share: bool = False) -> Expression:
    """Compile a query. An empty result reads as 0, as in KEDA.

    `given` is the signal that the user says it measures. `is_share` says that a utilisation runs from 0 to 1, where the
    name of its series does not tell.
    """
    if len(query) > MAX_CHARACTERS:
        raise NotModelled(f"is over {MAX_CHARACTERS:,} characters long; shorten it")
    try:
        tree = ast.parse(query)
    except ValueError as error:
        raise NotModelled(f"is not valid PromQL ({' '.join(str(error).split())[:80]}); correct it") from None
    result = _Compiler(tree, given, is_share).instant(tree, "one")
    if result.scope == "pods":
        raise NotModelled("gives a series for each pod, on which KEDA fails; wrap it in sum() or avg()")
    if _is_scalar(tree):
        raise NotModelled("gives a scalar, on which KEDA fails; remove scalar(), or wrap it in vector()")
    return apply("*", result.total, result.present)


class _Compiler:
    """This class compiles one query. A method's `context` is the scope of any series whose name does not give one."""

    def __init__(self, tree: Any, given: Measured | None, is_share: bool) -> None:
        self.is_share, nodes = is_share, list[tuple[Any, tuple[str, ...]]]()
        _collect(tree, (), nodes)
        if len(nodes) > MAX_NODES:
            raise NotModelled(f"has over {MAX_NODES} terms; shorten it")
        # `given` applies to the unknown series, or else to those of tokens, or else to the query's only series.
        measured = {
            _name(node): identify(_name(node), bool(set(inside) & set(_RATES)))
            for node, inside in nodes
            if isinstance(node, ast.VectorSelector) and "count" not in inside
        }
        names = [name for name, series in measured.items() if series is None or series.signal not in _NOT_LOAD]
        unknown = [name for name in names if measured[name] is None]
        unknown = unknown or [name for name in names if (own := measured[name]) and own.signal in TOKEN_SIGNALS]
        unknown = unknown or (names if len(names) == 1 else [])
        self.moment: str | None = None  # the moment that the buckets stand for, inside histogram_quantile()
        self.histograms: set[Histogram] = set()  # those that the current histogram_quantile() has read
        self.given: dict[str, Measured | None] = dict.fromkeys(unknown, given)
        if given == "concurrency" and len(unknown) == 2:
            self.given = dict(zip(unknown, ("running", "waiting"), strict=True))
        elif given is not None and len(unknown) > 1:
            raise NotModelled(
                f"has {len(unknown)} series that are not known, and current_signal names one; simplify it"
            )

    def instant(self, node: Any, context: Scope) -> Vector:
        result = self.visit(node, context)
        if result.is_counter:
            raise NotModelled("uses a counter, which only ever grows, without rate() or increase(); add one")
        return result

    def visit(self, node: Any, context: Scope, in_rate: bool = False) -> Vector:
        match node:
            case ast.NumberLiteral() if math.isfinite(node.val):
                return Vector(number(node.val), "one")
            case ast.ParenExpr():
                return self.visit(node.expr, context, in_rate)
            case ast.UnaryExpr():
                inner = self.instant(node.expr, context)
                return inner._replace(total=apply("*", inner.total, number(-1)), is_count=False)
            case ast.VectorSelector():
                return _with_offset(self._series(node, context, in_rate), node)
            case ast.AggregateExpr():
                return self._aggregate(node, context, in_rate)
            case ast.BinaryExpr():
                return self._binary(node, context)
            case ast.Call():
                return self._call(node, context)
        raise NotModelled(f"uses {' '.join(node.prettify().split())[:40]} in a way that is not modelled; simplify it")

    def _series(self, node: Any, context: Scope, in_rate: bool) -> Vector:
        name = _name(node)
        series = identify(name, in_rate, self.given.get(name))
        if series is None:
            raise NotModelled(
                f"reads {name[:60]}, and it is not clear what that measures, or it is not simulated; "
                f"add current_signal=, one of {', '.join(get_args(Measured))} (a list, for several metrics)"
            )
        if (series.histogram is None) != (self.moment is None):
            raise NotModelled(
                f"reads {name[:60]}, and histogram_quantile() goes only with the buckets of TTFT, TPOT or the "
                "queue time; for a mean, divide the rates of _sum and _count"
            )
        self.histograms |= {series.histogram} if series.histogram else set()
        if series.signal == "errors":  # The simulated router never refuses a request.
            return Vector(number(0), "one", is_counter=True)
        for matcher in node.matchers.matchers:
            names_success = bool(re.match(r"2|ok|success|true", matcher.value.lower()))
            keeps_most = str(matcher).startswith(f"{matcher.name}!") != names_success
            if matcher.name in OUTCOME_LABELS and not keeps_most and matcher.value not in (".*", ".+"):
                raise NotModelled(
                    f"selects requests by their {matcher.name}, which is not simulated; remove that label"
                )
        vector = _vector_of(series, context, self.is_share)
        return vector if series.histogram is None else vector._replace(total=_moment(series.histogram, self.moment))

    def _aggregate(self, node: Any, context: Scope, in_rate: bool) -> Vector:
        op, modifier = str(node.op), node.modifier
        if op not in ("sum", "avg", "max", "min", "count"):
            raise NotModelled(f"uses {op}(), which is not modelled; use sum, avg, max, min or count")

        def keeps(labels: set[str]) -> bool:
            return modifier is not None and labels.isdisjoint(modifier.labels) != (
                modifier.type == ast.AggModifierType.By
            )

        if self.moment is not None and not keeps({"le"}):
            raise NotModelled("drops the label le before histogram_quantile(), and so is empty; add `by (le)`")
        if op == "count":
            return self._count(node.expr, keeps(POD_LABELS))
        # A mean or an extreme only makes sense over pods. A sum is the same however many series there are.
        inner = self.visit(node.expr, None if op == "sum" and not keeps(POD_LABELS) else "pods", in_rate)
        if inner.per_pod != ONE and keeps(SPLIT_LABELS):
            if not keeps(POD_LABELS):
                raise NotModelled("groups by GPU or finished_reason across the pods; group by pod, or by nothing")
            return inner
        if op == "sum" or (op == "max" and inner.per_pod is None):  # Nearly all requests have the same outcome.
            inner = inner._replace(per_pod=ONE)
        if keeps(POD_LABELS):
            return inner._replace(total=apply("/", inner.total, _series_of_a_pod(inner, f"{op}()")), per_pod=ONE)
        total = inner.total if op == "sum" else _per_series(inner, f"{op}()")
        if op in ("max", "min") and inner.scope == "pods":
            total = _extreme(op, inner, total)
        return Vector(total, "one", inner.present, inner.is_counter)

    def _count(self, node: Any, by_pod: bool) -> Vector:
        """Compile count(). A series that is not known is taken to be one for each pod."""
        while isinstance(node, ast.ParenExpr):
            node = node.expr
        is_one = isinstance(node, ast.BinaryExpr) and str(node.op) == "==" and str(node.rhs) == "1"
        if isinstance(selector := node.lhs if is_one else node, ast.VectorSelector):
            name = _name(selector)
            if (known := identify(name, False)) is not None and known.scope == "one":
                raise NotModelled(f"counts the series of {name}, which are not pods; count a pod's own metric")
            inner = _vector_of((known or Series("running"))._replace(scope="pods"), "pods", False)
            if name.startswith("kube_pod_") and name not in KNOWN:
                inner = inner._replace(pods=REQUESTED, present=ONE)
            elif is_one:
                inner = inner._replace(pods=READY, present=ANY_READY)
        else:
            inner = self.instant(node, "pods")
        count = ONE if inner.scope == "one" else apply("*", inner.pods, _series_of_a_pod(inner, "count()"))
        return Vector(count, "pods" if by_pod else "one", inner.present, pods=inner.pods)

    def _binary(self, node: Any, context: Scope) -> Vector:
        op, left, right = str(node.op), self.instant(node.lhs, context), self.instant(node.rhs, context)
        both = _both(left.present, right.present)
        result = (right if left.scope == "one" else left)._replace(present=both, is_count=False)
        if op == "or":
            if left.present == ONE:
                return left
            total, fallback = apply("*", left.total, left.present), apply("*", right.total, right.present)
            if right.total != number(0):
                total = apply("+", total, apply("*", fallback, apply("-", ONE, left.present)))
            return result._replace(total=total, present=apply("max", left.present, right.present))
        has_one = "one" in (left.scope, right.scope)
        if op in "+-" and (
            left.scope == right.scope if has_one else (left.pods, left.per_pod) == (right.pods, right.per_pod)
        ):
            return result._replace(total=apply(op, left.total, right.total), is_count=left.is_count and right.is_count)
        if (op in "*/" and right.scope == "one") or (op == "*" and left.scope == "one"):
            return result._replace(total=apply(op, left.total, right.total))
        if op not in ("+", "-", "*", "/", *COMPARISONS):
            raise NotModelled(f"uses the operator {op}, which is not modelled; simplify it")
        is_filter = op in COMPARISONS and not (node.modifier and node.modifier.return_bool)
        if op in COMPARISONS and (left.total, left.pods) == (READY, REQUESTED):  # Each of these series is 0 or 1.
            if [apply(op, number(value), right.total) for value in (0, 1)] != [number(0), ONE]:
                raise NotModelled("selects pods that are not ready, which is not modelled; use `== 1`")
            return Vector(READY, "pods", ANY_READY) if is_filter else left
        each = apply(op, _per_series(left, op), _per_series(right, op))
        if is_filter:
            return (right if left.total.op == "number" else left)._replace(present=_both(both, each))
        return _from_per_series(each, result if has_one else result._replace(pods=apply("min", left.pods, right.pods)))

    def _call(self, node: Any, context: Scope) -> Vector:
        name, first = node.func.name, node.args[0] if node.args else None
        if isinstance(first, ast.MatrixSelector | ast.SubqueryExpr):
            return self._over_time(name, first, context)
        if name in _UNCHANGED:
            inner = self.instant(first, context)
            if name == "scalar" and inner.scope == "pods":
                raise NotModelled("takes scalar() of a series for each pod, which is NaN; sum first")
            return inner
        if name == "histogram_quantile":
            return self._quantile(self.instant(first, context).total, node.args[1], context)
        if name not in ("ceil", "floor", "abs", "round", "clamp", "clamp_min", "clamp_max"):
            raise NotModelled(f"uses {name}(), which is not modelled; scale on requests that wait, run or arrive")
        inner, *others = (self.instant(each, context) for each in node.args)
        value, numbers = _per_series(inner, f"{name}()"), [each.total for each in others]
        if name == "round":
            unit = numbers[0] if numbers else ONE
            value = apply("*", apply("floor", apply("+", apply("/", value, unit), number(0.5))), unit)
        elif name.startswith("clamp"):
            for op, limit in zip(("min",) if name == "clamp_max" else ("max", "min"), numbers, strict=False):
                value = apply(op, value, limit)
        else:
            value = apply(name, value)
        return _from_per_series(value, inner)

    def _quantile(self, share: Expression, buckets: Any, context: Scope) -> Vector:
        """Compile histogram_quantile() by reading the buckets as the latencies' count, sum and sum of squares."""
        if share.op != "number" or not 0 < share.value < 1 or self.moment is not None:
            raise NotModelled("uses histogram_quantile() with no plain share between 0 and 1; simplify it")
        moments, self.histograms = [], set()
        for self.moment in ("count", "sum", "squares"):
            moments.append(self.instant(buckets, context))
        self.moment = None
        if len(self.histograms) != 1:
            raise NotModelled("takes histogram_quantile() of no histogram, or of several; check the query")
        value = Expression("quantile", tuple(each.total for each in moments), (*self.histograms, share.value))
        return _from_per_series(value, moments[0])

    def _over_time(self, name: str, node: Any, context: Scope) -> Vector:
        seconds, is_subquery = node.range.total_seconds(), isinstance(node, ast.SubqueryExpr)
        inner = self.visit(node.expr if is_subquery else node.vector_selector, context, name in _RATES)
        inner = _with_offset(inner, node) if is_subquery else inner
        if name not in (*_RATES, *_OVER_TIME):
            raise NotModelled(f"uses {name}(), which is not modelled; use rate, increase, or avg, max or min_over_time")
        if inner.is_counter != (name in _RATES):
            raise NotModelled(f"takes {name}() of a {'counter' if inner.is_counter else 'gauge'}; check the query")
        if name == "sum_over_time" and not (is_subquery and node.step):
            raise NotModelled("uses sum_over_time(), which depends on how often it is scraped; use avg_over_time()")
        if name == "irate" or (name == "last_over_time" and inner.scope != "pods"):
            return inner._replace(is_counter=False)
        # A rate or a sum adds up what happened in the window, whichever pod it happened on.
        adds_up, op = name in (*_RATES, "sum_over_time"), _OVER_TIME.get(name, "mean_over")
        if inner.scope == "pods" and not adds_up:
            if inner.pods != READY:
                raise NotModelled(f"takes {name}() of each pod's window, offset or readiness; {_SUM_FIRST}")
            op = f"pods_{op}"
        total = inner.total if inner.total == number(0) else _window(op, inner, seconds)
        if name in ("increase", "sum_over_time"):
            total = apply("*", total, number(seconds if name == "increase" else seconds / node.step.total_seconds()))
        present = ONE if inner.present == ONE else Expression("max_over", (inner.present,), seconds)
        pods = Expression("pods_last_over" if inner.pods == READY else "max_over", (inner.pods,), seconds)
        return Vector(total, inner.scope, present, pods=pods if inner.scope == "pods" else READY, per_pod=inner.per_pod)


def _moment(histogram: Histogram, moment: str | None) -> Expression:
    """Return the rate at which the count, the sum or the sum of squares of a histogram's latencies grows."""
    completions, waiting = signal("completion_rate"), signal("waiting")
    if moment == "count":
        return completions
    if histogram.latency != WAIT:
        return signal(f"{histogram.latency.lower()}_{moment}")
    return waiting if moment == "sum" else apply("/", signal("wait_squares"), completions)


def _extreme(op: str, vector: Vector, mean: Expression) -> Expression:
    """Return the `max` or the `min` over the pods. Their windows differ by age, and the oldest pod's is the fullest."""
    total = vector.total
    if vector.is_count:
        return apply("ceil" if op == "max" else "floor", mean)
    window = POD_WINDOWS.get(total.op, total.op)
    if window in (("max_over", "mean_over") if op == "max" else ("min_over",)) and vector.per_pod is not None:
        own = apply("/", apply("/", total.args[0], vector.per_pod), READY)
        return apply(op, Expression(window, (own,), total.value), mean)
    if any(each.op in POD_WINDOWS and each.args != (READY,) for each in walk(total)):
        raise NotModelled(f"takes {op}() of windows that differ between old and new pods; {_SUM_FIRST}")
    return mean


def _vector_of(series: Series, context: Scope, is_share: bool) -> Vector:
    total, scope = signal(series.signal), series.scope or context
    if series.signal == "queue_time":  # This is Little's law.
        total = apply("*", apply("/", signal("waiting"), signal("completion_rate")), READY)
    if series.signal in ("utilisation", "gpu_busy") and (is_share if series.is_share is None else series.is_share):
        total = apply("/", total, number(100))
    if series.signal == "kv_usage" and series.is_share is False:
        total = apply("*", total, number(100))
    # A single series of a level can only be the fleet's mean.
    if series.is_mean or (series.signal in LEVELS and scope == "one"):
        total = apply("/", total, READY)
    per_pod = {"gpu": GPUS, "outcome": None, None: ONE}[series.split_by]
    if series.signal in LEVELS:
        total = apply("*", total, per_pod or ONE)
    if (series.signal, series.scope) == ("ready", "pods"):
        return Vector(total, scope, pods=REQUESTED)
    is_count = series.signal in ("waiting", "running", "concurrency") and not series.is_counter
    present = ANY_READY if series.scope == "pods" else ONE
    return Vector(apply("*", total, number(series.unit)), scope, present, series.is_counter, is_count, READY, per_pod)


def _window(op: str, vector: Vector, seconds: float) -> Expression:
    if seconds > MAX_WINDOW_S:
        raise NotModelled(
            f"looks back {seconds / 3600:g} hours, and at most {MAX_WINDOW_S // 3600} are modelled; shorten that"
        )
    return Expression(op, (apply("*", vector.total, vector.present),), seconds)


def _with_offset(vector: Vector, node: Any) -> Vector:
    seconds = node.offset.total_seconds() if node.offset else 0
    if node.at is not None or seconds < 0:
        raise NotModelled("uses @ or a negative offset, which are not modelled; remove it")
    if not seconds:
        return vector
    pods = Expression("before", (vector.pods,), seconds) if vector.scope == "pods" else READY
    return vector._replace(total=_window("before", vector, seconds), present=ONE, pods=pods)


def _series_of_a_pod(vector: Vector, what: str) -> Expression:
    if vector.per_pod is None:
        raise NotModelled(f"applies {what} to a pod's series for each finished_reason; add `sum by (pod)` inside it")
    return vector.per_pod


def _per_series(vector: Vector, what: str) -> Expression:
    """Return the value of a single series of the vector."""
    if vector.scope is None:
        raise NotModelled(f"applies {what} to each series before summing, and their number is not known; sum first")
    if vector.scope == "one":
        return vector.total
    return apply("/", apply("/", vector.total, _series_of_a_pod(vector, what)), vector.pods)


def _from_per_series(value: Expression, like: Vector) -> Vector:
    total = value if like.scope == "one" else apply("*", apply("*", value, like.pods), like.per_pod or ONE)
    return like._replace(total=total, is_count=False)


def _is_scalar(node: Any) -> bool:
    match node:
        case ast.ParenExpr() | ast.UnaryExpr():
            return _is_scalar(node.expr)
        case ast.BinaryExpr():
            return _is_scalar(node.lhs) and _is_scalar(node.rhs)
    return isinstance(node, ast.NumberLiteral) or (isinstance(node, ast.Call) and node.func.name == "scalar")


def _both(first: Expression, second: Expression) -> Expression:
    return first if first == second else apply("*", first, second)


def _name(selector: Any) -> str:
    named = (each.value for each in selector.matchers.matchers if str(each).startswith('__name__="'))
    return str(selector.name or next(named, "a series with no name"))


def _collect(node: Any, inside: tuple[str, ...], found: list[tuple[Any, tuple[str, ...]]]) -> None:
    """Append every node to `found`, with the names of the functions and aggregations around it."""
    found.append((node, inside))
    if len(found) > MAX_NODES:
        return
    if isinstance(node, ast.Call | ast.AggregateExpr):
        inside += (node.func.name if isinstance(node, ast.Call) else str(node.op),)
    children = [getattr(node, name, None) for name in ("expr", "lhs", "rhs", "vector_selector")]
    for child in (*children, *getattr(node, "args", ())):
        if child is not None:
            _collect(child, inside, found)
