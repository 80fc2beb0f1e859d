"""This module compiles PromQL to an expression. Pods are alike, so a vector over pods is carried as its sum."""

import functools
import math
import re
from statistics import NormalDist
from typing import Any, NamedTuple, get_args

import promql_parser as ast

from gpusim.autoscalers.queries.expressions import (
    ANY_READY,
    COMPARISONS,
    ONE,
    READY,
    Expression,
    apply,
    number,
    signal,
    walk,
)
from gpusim.autoscalers.queries.series import KNOWN, Scope, Series, identify
from gpusim.autoscalers.token_signals import LEVELS, TOKEN_SIGNALS
from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Signal

MAX_CHARACTERS, MAX_NODES, MAX_WINDOW_S = 2000, 60, 6 * 3600
POD_LABELS = {"pod", "pod_name", "exported_pod", "kubernetes_pod_name", "instance", "model_server_pod", "replica"}
OUTCOME_LABELS = {"code", "status", "status_code", "response_code", "finished_reason", "outcome", "le", "quantile"}
_OVER_TIME = {"avg_over_time": "mean_over", "max_over_time": "max_over", "min_over_time": "min_over"}
_RATES = ("rate", "irate", "increase")
_UNCHANGED = ("scalar", "vector", "label_replace", "label_join", "last_over_time")


class NotModelled(GpusimError):
    """The query is valid, but gpusim cannot say what it would return."""


class Vector(NamedTuple):
    total: Expression  # the sum over the vector's series
    scope: Scope
    present: Expression = ONE  # This is 0 while the result is empty.
    is_counter: bool = False  # The `total` of a counter is its rate.
    is_count: bool = False  # Each pod's value is a whole number of requests if this is set.


@functools.cache
def compile_query(query: str, given: Signal | None = None, is_share: bool = False) -> Expression:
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
    return apply("*", result.total, result.present)


class _Compiler:
    """This class compiles one query. A method's `context` is the scope of any series whose name does not give one."""

    def __init__(self, tree: Any, given: Signal | None, is_share: bool) -> None:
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
        names = [
            name for name, series in measured.items() if series is None or series.signal not in ("ready", "requested")
        ]
        unknown = [name for name in names if measured[name] is None]
        unknown = unknown or [name for name in names if (own := measured[name]) and own.signal in TOKEN_SIGNALS]
        unknown = unknown or (names if len(names) == 1 else [])
        self.moment: str | None = None  # the moment that the buckets stand for, inside histogram_quantile()
        self.given: dict[str, Signal | None] = dict.fromkeys(unknown, given)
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
                return Vector(apply("*", inner.total, number(-1)), inner.scope, inner.present)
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
                f"add current_signal=, one of {', '.join(get_args(Signal))} (a list, for several metrics)"
            )
        if series.signal.endswith("_bucket") != (self.moment is not None):
            raise NotModelled(
                f"reads {name[:60]}, and histogram_quantile() goes only with TTFT's or TPOT's buckets; fix it"
            )
        if self.moment is not None:
            latency = series.signal.removesuffix("bucket")
            series = series._replace(signal="completion_rate" if self.moment == "count" else latency + self.moment)
        for matcher in node.matchers.matchers:
            names_success = bool(re.match(r"2|ok|success", matcher.value.lower()))
            keeps_most = str(matcher).startswith(f"{matcher.name}!") != names_success
            if matcher.name in OUTCOME_LABELS and not keeps_most and matcher.value not in (".*", ".+"):
                raise NotModelled(
                    f"selects requests by their {matcher.name}, which is not simulated; remove that label"
                )
        return _vector_of(series, context, self.is_share)

    def _aggregate(self, node: Any, context: Scope, in_rate: bool) -> Vector:
        op, modifier = str(node.op), node.modifier
        if op not in ("sum", "avg", "max", "min", "count"):
            raise NotModelled(f"uses {op}(), which is not modelled; use sum, avg, max, min or count")
        names_pods = modifier is not None and not POD_LABELS.isdisjoint(modifier.labels)
        by_pod = modifier is not None and names_pods == (modifier.type == ast.AggModifierType.By)
        if op == "count":
            return self._count(node.expr, by_pod)
        if by_pod:
            return self.visit(node.expr, "pods", in_rate)
        # A mean or an extreme only makes sense over pods. A sum is the same however many series there are.
        inner = self.visit(node.expr, None if op == "sum" else "pods", in_rate)
        total = inner.total if op == "sum" or inner.scope == "one" else apply("/", inner.total, READY)
        if op in ("max", "min") and inner.is_count and inner.scope == "pods":
            total = apply("ceil" if op == "max" else "floor", total)
        return Vector(total, "one", inner.present, inner.is_counter)

    def _count(self, node: Any, by_pod: bool) -> Vector:
        """Compile count(). Whatever is counted is taken to have a series for each pod."""
        while isinstance(node, ast.ParenExpr):
            node = node.expr
        is_one = isinstance(node, ast.BinaryExpr) and str(node.op) == "==" and str(node.rhs) == "1"
        selector = node.lhs if is_one else node
        if isinstance(selector, ast.VectorSelector):
            name = _name(selector)
            if (known := identify(name, False)) is not None and known.scope == "one":
                raise NotModelled(f"counts the series of {name}, which are not pods; count a pod's own metric")
            is_listed = name.startswith("kube_pod_") and name not in KNOWN
            pods, present = (signal("requested"), ONE) if is_listed else (READY, ANY_READY)
        else:
            inner = self.instant(node, "pods")
            pods, present = ONE if inner.scope == "one" else READY, inner.present
        return Vector(pods, "pods" if by_pod else "one", present)

    def _binary(self, node: Any, context: Scope) -> Vector:
        op, left, right = str(node.op), self.instant(node.lhs, context), self.instant(node.rhs, context)
        both = _both(left.present, right.present)
        scope = right.scope if left.scope == "one" else left.scope
        if op == "or":
            if left.present == ONE:
                return left
            total, fallback = apply("*", left.total, left.present), apply("*", right.total, right.present)
            if right.total != number(0):
                total = apply("+", total, apply("*", fallback, apply("-", ONE, left.present)))
            return Vector(total, scope, apply("max", left.present, right.present))
        if op in "+-" and (left.scope == "one") == (right.scope == "one"):
            return Vector(apply(op, left.total, right.total), scope, both, is_count=left.is_count and right.is_count)
        if (op in "*/" and right.scope == "one") or (op == "*" and left.scope == "one"):
            return Vector(apply(op, left.total, right.total), scope, both)
        if op not in ("+", "-", "*", "/", *COMPARISONS):
            raise NotModelled(f"uses the operator {op}, which is not modelled; simplify it")
        each = apply(op, _per_series(left, op), _per_series(right, op))
        if op in COMPARISONS and not (node.modifier and node.modifier.return_bool):  # The comparison is a filter.
            return (right if left.total.op == "number" else left)._replace(present=_both(both, each))
        return _from_per_series(each, scope, both)

    def _call(self, node: Any, context: Scope) -> Vector:
        name, first = node.func.name, node.args[0] if node.args else None
        if isinstance(first, ast.MatrixSelector | ast.SubqueryExpr):
            return self._over_time(name, first, context)
        if name in _UNCHANGED:
            return self.instant(first, context)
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
        return _from_per_series(value, inner.scope, inner.present)

    def _quantile(self, share: Expression, buckets: Any, context: Scope) -> Vector:
        """Compile histogram_quantile() by reading the buckets as the latencies' count, sum and sum of squares."""
        if share.op != "number" or not 0 < share.value < 1 or self.moment is not None:
            raise NotModelled("uses histogram_quantile() with no plain share between 0 and 1; simplify it")
        moments = []
        for self.moment in ("count", "sum", "squares"):
            moments.append(self.instant(buckets, context))
        self.moment, score = None, number(NormalDist().inv_cdf(share.value))
        if not any(str(each.value).endswith("_sum") for each in walk(moments[1].total)):
            raise NotModelled("takes histogram_quantile() of no histogram; check the query")
        value = apply("quantile", *(each.total for each in moments), score)
        return _from_per_series(value, moments[0].scope, moments[0].present)

    def _over_time(self, name: str, node: Any, context: Scope) -> Vector:
        seconds, is_subquery = node.range.total_seconds(), isinstance(node, ast.SubqueryExpr)
        inner = self.visit(node.expr if is_subquery else node.vector_selector, context, name in _RATES)
        inner = _with_offset(inner, node) if is_subquery else inner
        if name not in (*_RATES, *_OVER_TIME, "last_over_time", "sum_over_time"):
            raise NotModelled(f"uses {name}(), which is not modelled; use rate, increase, or avg, max or min_over_time")
        if inner.is_counter != (name in _RATES):
            raise NotModelled(f"takes {name}() of a {'counter' if inner.is_counter else 'gauge'}; check the query")
        if name == "sum_over_time" and not (is_subquery and node.step):
            raise NotModelled("uses sum_over_time(), which depends on how often it is scraped; use avg_over_time()")
        if name in ("irate", "last_over_time"):
            return inner._replace(is_counter=False)
        total = _window(_OVER_TIME.get(name, "mean_over"), inner, seconds)
        if name in ("increase", "sum_over_time"):
            total = apply("*", total, number(seconds if name == "increase" else seconds / node.step.total_seconds()))
        present = ONE if inner.present == ONE else Expression("max_over", (inner.present,), seconds)
        return Vector(total, inner.scope, present)


def _vector_of(series: Series, context: Scope, is_share: bool) -> Vector:
    total, scope = signal(series.signal), series.scope or context
    if series.signal == "utilisation" and (is_share if series.is_share is None else series.is_share):
        total = apply("/", total, number(100))
    if series.signal == "kv_usage" and series.is_share is False:
        total = apply("*", total, number(100))
    # A single series of a level can only be the fleet's mean.
    if series.is_mean or (series.signal in LEVELS and scope == "one"):
        total = apply("/", total, READY)
    is_count = series.signal in ("waiting", "running", "concurrency")
    return Vector(total, scope, ANY_READY if series.scope == "pods" else ONE, series.is_counter, is_count)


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
    return vector._replace(total=_window("before", vector, seconds), present=ONE) if seconds else vector


def _per_series(vector: Vector, what: str) -> Expression:
    """Return the value of a single series of the vector."""
    if vector.scope is None:
        raise NotModelled(f"applies {what} to each series before summing, and their number is not known; sum first")
    return vector.total if vector.scope == "one" else apply("/", vector.total, READY)


def _from_per_series(value: Expression, scope: Scope, present: Expression) -> Vector:
    return Vector(value if scope == "one" else apply("*", value, READY), scope, present)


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
