"""The building blocks of the settings classes."""

import dataclasses
import math
import statistics
from typing import Annotated, Any, Literal, TypeVar, dataclass_transform

import pydantic
from pydantic import AfterValidator, Field, PlainValidator

T = TypeVar("T")

Count = Annotated[int, Field(gt=0, lt=2**62)]
Whole = Annotated[int, Field(ge=0, lt=2**62)]
LARGEST = 1e30  # Products of a few such numbers stay finite.
Positive = Annotated[float, Field(gt=0, le=LARGEST)]
NonNegative = Annotated[float, Field(ge=0, le=LARGEST)]
Share = Annotated[float, Field(ge=0, le=1)]
TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "d"]
Column = Annotated[int, Field(ge=0, strict=True)] | str


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(dataclasses.field,))
def settings(cls: type[T]) -> type[T]:
    """Make a frozen dataclass that rejects unknown keys, wrong types, NaN and infinity."""
    config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)
    return pydantic.dataclasses.dataclass(cls, frozen=True, kw_only=True, config=config)  # type: ignore[return-value]


@dataclasses.dataclass(frozen=True)
class Range:
    """A value is drawn uniformly from this range at each reset."""

    low: float
    high: float


def _number(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value < math.inf:
        raise ValueError("give a finite number of 0 or more, a list with one per cluster, or {low:A,high:B}")
    return float(value)


def _per_cluster(value: Any) -> "float | tuple[float, ...] | Range":
    if isinstance(value, Range):
        value = dataclasses.asdict(value)
    if isinstance(value, dict) and set(value) == {"low", "high"}:
        if _number(value["low"]) > _number(value["high"]):
            raise ValueError("low must not be above high")
        return Range(float(value["low"]), float(value["high"]))
    if isinstance(value, list | tuple) and value:
        return tuple(map(_number, value))
    return _number(value)


PerCluster = Annotated[float | tuple[float, ...] | Range, PlainValidator(_per_cluster)]


def _positive_or_range(value: Any) -> "float | Range":
    try:
        found = _per_cluster(value)
    except ValueError:
        found = ()
    if isinstance(found, tuple) or not 0 < extremes(found)[0] <= extremes(found)[1] <= LARGEST:
        raise ValueError("give a finite number above 0, or {low:A,high:B} with A no more than B")
    return found


PositiveOrRange = Annotated[float | Range, PlainValidator(_positive_or_range)]


def _plugin(node: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(node.get("_target_"), str):
        raise ValueError("name a class, as in _target_: module.Class")
    return node


Plugin = Annotated[dict[str, Any], AfterValidator(_plugin)]  # It holds `_target_` and that class's arguments.


def extremes(value: PerCluster) -> tuple[float, float]:
    if isinstance(value, Range):
        return value.low, value.high
    return (min(value), max(value)) if isinstance(value, tuple) else (value, value)


def typical(value: PerCluster) -> float:
    """Return the middle of a range, or the mean of a list."""
    if isinstance(value, Range):
        return (value.low + value.high) / 2
    return statistics.fmean(value) if isinstance(value, tuple) else value


def scaled(value: PerCluster, factor: float) -> PerCluster:
    if isinstance(value, Range):
        return Range(value.low * factor, value.high * factor)
    return tuple(each * factor for each in value) if isinstance(value, tuple) else value * factor
