"""This module builds expressions over the fleet's signals, computes them and puts them into words."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpusim.autoscalers.histograms import quantile


class Expression(NamedTuple):
    """`op` is `quantile`, or a key of OPERATIONS or WINDOWS. A `signal`, `number` or `schedule` has only a `value`."""

    op: str
    args: tuple["Expression", ...] = ()
    value: Any = None  # A window's value is its length in seconds, and a quantile's is its histogram and share.


def _divide(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divide, with 0 where the denominator is 0, since KEDA reads NaN and infinity as 0."""
    return torch.where(denominator == 0, 0.0, numerator / torch.where(denominator == 0, 1.0, denominator))


COMPARISONS = {">": torch.gt, ">=": torch.ge, "<": torch.lt, "<=": torch.le, "==": torch.eq, "!=": torch.ne}
OPERATIONS: dict[str, Callable[..., Tensor]] = {
    **{"+": torch.add, "-": torch.sub, "*": torch.mul, "/": _divide, "min": torch.minimum, "max": torch.maximum},
    **{"ceil": torch.ceil, "floor": torch.floor, "abs": torch.abs},
    **COMPARISONS,
}
WINDOWS = {"mean_over": "mean", "max_over": "highest", "min_over": "lowest", "before": ""}  # each window's word
# These take each pod's own window of its share of a sum, and add the pods up again.
POD_WINDOWS = {f"pods_{op}": op for op in ("mean_over", "max_over", "min_over", "last_over")}
WINDOWS |= {name: f"sum of each pod's {WINDOWS.get(op, 'last')}" for name, op in POD_WINDOWS.items()}
_PRECEDENCE = {"*": 3, "/": 3, "+": 2, "-": 2} | dict.fromkeys(COMPARISONS, 1)
_WORDS = {
    "concurrency": "(waiting + running)",
    "arrival_rate": "arrivals a second",
    "completion_rate": "completions a second",
    "utilisation": "summed percents of slots in use",
    "gpu_busy": "summed percents of the time with a request running",
    "replica_gpus": "GPUs a pod",
    "kv_usage": "summed shares of the KV cache",
    **{f"{kind}token_rate": f"{kind.replace('_', ' ')}tokens a second" for kind in ("", "prompt_", "output_")},
    **{f"{name}_sum": f"{name.upper()} x completions a second" for name in ("ttft", "tpot")},
    **{f"{name}_p95": f"summed p95 {name.upper()}s" for name in ("ttft", "tpot")},
    "ready": "ready pods",
    "requested": "pods",
}


def number(value: float) -> Expression:
    return Expression("number", value=float(value))


def signal(name: str) -> Expression:
    return Expression("signal", value=name)


ONE, READY, REQUESTED, GPUS = number(1), signal("ready"), signal("requested"), signal("replica_gpus")
ANY_READY = Expression(">", (READY, number(0)))


def apply(op: str, *args: Expression) -> Expression:
    """Return the expression `op(*args)`, with numbers folded and factors of 1 left out."""
    if all(each.op == "number" for each in args):
        return number(float(OPERATIONS[op](*(torch.tensor(each.value, dtype=torch.float64) for each in args))))
    if (
        (op in "*/" and args[1] == ONE)
        or (op in "+-" and args[1] == number(0))
        or (op in ("min", "max") and args[0] == args[1])
    ):
        return args[0]
    if op == "*" and args[0] == ONE:
        return args[1]
    if op == "/" and args[0].op == "*" and args[0].args[1] == args[1] and args[1] in (READY, GPUS):
        return args[0].args[0]
    return Expression(op, args)


def walk(expression: Expression) -> Iterator[Expression]:
    """Yield every part of an expression, with the arguments before their operation."""
    for each in expression.args:
        yield from walk(each)
    yield expression


def compute(expression: Expression, like: Tensor, given: Callable[[Expression, list[Tensor]], Tensor]) -> Tensor:
    """Compute an expression in float64. `given` supplies each signal, window and schedule from its arguments."""
    values: dict[Expression, Tensor] = {}
    for each in walk(expression):
        if each not in values:
            args = [values[arg] for arg in each.args]
            if each.op == "number":  # It must be a tensor, since CUDA divides by a plain number inexactly.
                values[each] = torch.full_like(like, each.value, dtype=torch.float64)
            elif each.op == "quantile":
                histogram, share = each.value
                values[each] = quantile(histogram, share, *args)
            else:
                values[each] = (OPERATIONS[each.op](*args) if each.op in OPERATIONS else given(each, args)).double()
    return values[expression]


def steady_value(expression: Expression, signals: Mapping[str, float]) -> float:
    """Return an expression's value when the signals have long held these values and every schedule is on."""

    def given(each: Expression, args: list[Tensor]) -> Tensor:
        if each.op in WINDOWS:
            return args[0]
        return torch.tensor(signals[each.value] if each.op == "signal" else each.value.replicas, dtype=torch.float64)

    return float(compute(expression, torch.zeros(()), given))


def in_words(expression: Expression, above: int = 0) -> str:
    """Return an expression as a note shows it. An operation of at most the precedence `above` gets parentheses."""
    op, args, value = expression
    if op in ("signal", "number"):
        return _WORDS.get(value, value) if op == "signal" else f"{value:g}"
    if op == "schedule":
        return f"{value.replicas} replicas from '{value.start}' to '{value.end}' in {value.timezone}"
    if op == "quantile":
        histogram, share = value
        window = next((f" over {each.value:g} s" for each in walk(args[1]) if each.op == "mean_over"), "")
        return f"the p{100 * share:.4g} of {histogram.latency}{window}, interpolated in its buckets"
    if op in POD_WINDOWS and args == (READY,):
        return f"(pods seen in {value:g} s)"
    if op == "before":
        return f"({in_words(args[0])}, {value:g} s ago)"
    if op in WINDOWS:
        return f"({WINDOWS[op]} over {value:g} s of {in_words(args[0])})"
    if op not in _PRECEDENCE:
        return f"{op}({', '.join(map(in_words, args))})"
    text = f"{in_words(args[0], _PRECEDENCE[op] - 1)} {op.replace('*', 'x')} {in_words(args[1], _PRECEDENCE[op])}"
    return f"(1 if {text}, else 0)" if op in COMPARISONS else f"({text})" if _PRECEDENCE[op] <= above else text
