"""This module builds torch's elementwise functions from the operations of the intermediate form.

No back end calls a maths library, whose results differ between devices and which does not vectorise.
"""

import math
from collections.abc import Callable

import torch

from gpusim.runtime.kernels.ir import Op, Unsupported, binary

LOG_2, LOG_2_HIGH, LOG_2_LOW = math.log(2), 0.6931471803691238, 1.9082149292705877e-10  # The two parts add up to it.
# A float type maps to its integer type, its fraction bits, the bits of sqrt(1/2), and the terms of its series.
_LOGARITHMS = {
    torch.float32: (torch.int32, 23, 0x3F3504F3, 5),
    torch.float64: (torch.int64, 52, 0x3FE6A09E667F3BCD, 11),
}


def where(mask: Op, chosen: Op, other: Op | float) -> Op:
    other = chosen.like(other)
    return chosen if chosen is other else mask.program.pure("select", chosen.dtype, (mask, chosen, other))


def at_least(value: Op, low: Op | float) -> Op:
    return where(value < low, value.like(low), value)


def at_most(value: Op, high: Op | float) -> Op:
    return where(value > high, value.like(high), value)


def row_within(index: Op, rows: int) -> Op:
    """Return an int32 row, where a negative index counts from the end. No index reaches past the rows."""
    return at_most(at_least(where(index < 0, index + rows, index), 0), rows - 1).to(torch.int32)


def pick(rows: list[Op], row: Op) -> Op:
    """Return `rows[row]`. A tree of choices on the row's bits keeps the rows in registers."""
    bit = 1
    while len(rows) > 1:
        is_odd = (row & bit).to(torch.bool)
        pairs = [where(is_odd, odd, even) for even, odd in zip(rows[::2], rows[1::2], strict=False)]
        rows, bit = pairs + rows[2 * len(pairs) :], 2 * bit
    return rows[0]


def _first_if(wins: Op, first: Op, second: Op) -> Op:
    """Return `first` where it wins, and otherwise `second`. A NaN on either side gives NaN."""
    return where(wins | first.apply("ne", first) if first.dtype.is_floating_point else wins, first, second)


def _absolute(value: Op) -> Op:
    return value.apply("fabs") if value.dtype.is_floating_point else where(value < 0, -value, value)


def _sign(value: Op) -> Op:
    return where(value > 0, value.like(1), where(value < 0, value.like(-1), 0))


def _rounding(name: str) -> Callable[[Op], Op]:
    return lambda value: value.apply(name) if value.dtype.is_floating_point else value


def _remainder(value: Op, divisor: Op) -> Op:
    """Return the remainder with the divisor's sign, as Python does."""
    if value.dtype.is_floating_point:
        rest = (-(value / divisor).apply("floor")).apply("fma", divisor, value)
    else:
        rest = value.apply("rem", divisor)
    return where(rest.apply("ne", 0) & (rest < 0).apply("xor", divisor < 0), rest + divisor, rest)


def _floor_divide(value: Op, divisor: Op) -> Op:
    if value.dtype.is_floating_point:
        raise Unsupported("only integers have a floor division")
    return (value - _remainder(value, divisor)) / divisor


def _lerp(start: Op, end: Op, weight: Op) -> Op:
    is_near = _absolute(weight) < 0.5
    return where(is_near, weight, weight - 1).apply("fma", end - start, where(is_near, start, end))


def _exp(value: Op) -> Op:
    """Return 2^k exp(r) for x = k log(2) + r, by Taylor's series. 2^k comes in two halves, so that it can overflow."""
    x = at_most(at_least(value.to(torch.float64), -760.0), 720.0)
    k = (x * (1 / LOG_2)).apply("rint")
    r = k.apply("fma", -LOG_2_LOW, k.apply("fma", -LOG_2_HIGH, x))
    terms = 13 if value.dtype == torch.float64 else 8
    series = r.like(1 / math.factorial(terms))
    for power in reversed(range(terms)):
        series = series.apply("fma", r, 1 / math.factorial(power))

    def power_of_two(exponent: Op) -> Op:  # The sum leaves the biased exponent in the lowest bits.
        return (exponent + (2.0**52 + 1023)).bits_as(torch.int64).apply("shl", 52).bits_as(torch.float64)

    half = (k * 0.5).apply("floor")
    return (series * power_of_two(half) * power_of_two(k - half)).to(value.dtype)


def _log1p(value: Op) -> Op:
    """Return log(1 + x). With 1 + x = m 2^e and m near 1, log(m) is 2 atanh((m - 1) / (m + 1))."""
    integer, fraction_bits, root_of_half, terms = _LOGARITHMS[value.dtype]
    total = value + 1
    exponent = (total.bits_as(integer) - root_of_half).apply("shr", fraction_bits)
    m = (total.bits_as(integer) - exponent.apply("shl", fraction_bits)).bits_as(value.dtype)
    s = (m - 1) / (m + 1)
    series = s.like(1 / (2 * terms - 1))
    for term in reversed(range(terms - 1)):
        series = s * s * series + 1 / (2 * term + 1)
    rounded_away = (value - (total - 1)) / total
    result = exponent.to(torch.int32).to(value.dtype) * LOG_2 + s * 2 * series + rounded_away
    outside = where(total.apply("eq", 0), total.like(-math.inf), total.apply("sqrt"))  # It is NaN or infinite.
    return where((total > 0) & (total < math.inf), result, outside)


def _tanh(value: Op) -> Op:
    if value.dtype != torch.float32:
        raise Unsupported("a kernel's tanh is exact only to float32")
    growth = _exp(at_most(value.to(torch.float64) * 2, 40.0))
    return where(_absolute(value) < 1e-4, value, ((growth - 1) / (growth + 1)).to(value.dtype))


def _softplus(value: Op) -> Op:
    return where(value > 20, value, _log1p(_exp(value)))


def _softplus_backward(gradient: Op, value: Op, sharpness: Op, threshold: Op) -> Op:
    growth = _exp(value * sharpness)
    return where(value * sharpness > threshold, gradient, gradient * growth / (growth + 1))


# Each key names an ATen operation. The operands already have the type of the result.
ELEMENTWISE: dict[str, Callable[..., Op]] = {
    **{name: binary(name) for name in ("sub", "div")},
    **{f"bitwise_{name}": binary(name) for name in ("and", "or", "xor")},
    **{name: _rounding(name) for name in ("floor", "ceil", "trunc")},
    "add": lambda left, right: left | right if left.dtype == torch.bool else left + right,
    "mul": lambda left, right: left & right if left.dtype == torch.bool else left * right,
    "__lshift__": binary("shl"),
    "__rshift__": binary("shr"),
    "rsub": lambda left, right: right - left,
    "neg": Op.__neg__,
    "bitwise_not": Op.__invert__,
    "round": _rounding("rint"),
    "abs": _absolute,
    **dict.fromkeys(("sign", "sgn"), _sign),
    "logical_and": binary("and"),
    "minimum": lambda left, right: _first_if(left < right, left, right),
    "maximum": lambda left, right: _first_if(left > right, left, right),
    "clamp_min": at_least,
    "clamp_max": at_most,
    "reciprocal": lambda value: value.like(1) / value,
    "sqrt": lambda value: value.apply("sqrt"),
    "rsqrt": lambda value: value.like(1) / value.apply("sqrt"),
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "lerp": _lerp,
    "exp": _exp,
    "log1p": _log1p,
    "tanh": _tanh,
    "tanh_backward": lambda gradient, result: gradient * (result.like(1) - result * result),
    "softplus": _softplus,
    "softplus_backward": _softplus_backward,
    "leaky_relu": lambda value, slope=0.01: where(value > 0, value, value * slope),
    "leaky_relu_backward": lambda gradient, value, slope, _: where(value > 0, gradient, gradient * slope),
}
MAX_OPERANDS = {"lerp": 3, "softplus": 1, "softplus_backward": 4, "leaky_relu_backward": 4}  # The others have two.
