"""This module reads the fields of a YAML document, and keeps track of those that were not read."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from typing import Any

from gpusim.common.errors import GpusimError

Path = tuple[str | int, ...]
_SUFFIXES = {
    "n": "1e-9",
    "u": "1e-6",
    "m": "1e-3",
    "": "1",
    "k": "1e3",
    "M": "1e6",
    "G": "1e9",
    "Ki": "1024",
    "Mi": "1048576",
}
_DURATION_UNITS = {"ms": 1e-3, "s": 1.0, "m": 60.0, "h": 3600.0}


def _identity(value: Any) -> Any:
    return value


@dataclass(frozen=True)
class Fields:
    """This class holds a node of a YAML document with its path. A missing field has the node None."""

    node: Any
    path: Path = ()
    used: set[Path] = field(default_factory=set)  # the paths that were read, in a set that all children share
    root: int = 0  # This many parts of the path lead to the document, and are left out of names.

    def __getitem__(self, key: str) -> "Fields":
        if self.node is not None and not isinstance(self.node, dict):
            raise GpusimError(f"{self.name} should hold fields such as {key}; check its indentation")
        return Fields((self.node or {}).get(key), (*self.path, key), self.used, self.root)

    def __iter__(self) -> Iterator["Fields"]:
        if self.node is not None and not isinstance(self.node, list):
            raise GpusimError(f"{self.name} should be a list; start each entry with '- '")
        return (Fields(item, (*self.path, index), self.used, self.root) for index, item in enumerate(self.node or ()))

    def __bool__(self) -> bool:
        return self.node is not None

    @property
    def name(self) -> str:
        parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in self.path[self.root :])
        return "".join(parts).lstrip(".")

    def as_root(self) -> "Fields":
        return Fields(self.node, self.path, root=len(self.path))

    def take(self, convert: Callable[[Any], Any] = _identity) -> Any:
        """Mark the field as read, and return its value. Only a single value can be converted."""
        self.used.add(self.path)
        try:
            if convert is not _identity and isinstance(self.node, dict | list):
                raise TypeError
            return None if self.node is None else convert(self.node)
        except (ValueError, TypeError, OverflowError, InvalidOperation):
            kind = convert.__name__.replace("_", " ")
            raise GpusimError(f"{self.name} is {shown(self.node)}, which is not a valid {kind}; correct it") from None

    def children(self) -> list["Fields"]:
        if isinstance(self.node, dict):
            return [Fields(value, (*self.path, key), self.used, self.root) for key, value in self.node.items()]
        return list(self) if isinstance(self.node, list) else []

    def descendants(self) -> list["Fields"]:
        """Return this field and all fields inside it."""
        pending, found = [self], list[Fields]()
        while pending:
            found.append(pending.pop())
            pending += found[-1].children()
        return found

    def mappings(self) -> list["Fields"]:
        """Return the descendants that are mappings."""
        return [each for each in self.descendants() if isinstance(each.node, dict)]

    def ignored(self) -> list[str]:
        """Return the names of the outermost fields of which nothing was read."""
        if self.path in self.used or self.node in (None, {}):  # The API server adds empty mappings.
            return []
        if len(self.path) > self.root and not any(path[: len(self.path)] == self.path for path in self.used):
            return [self.name]
        return [name for child in self.children() for name in child.ignored()]


class Quoted(str):
    """This text must be written as a string, even if it looks like a number."""


class Placeholder(str):
    """The user has to replace this value with their own."""

    meaning: str

    def __new__(cls, value: str, meaning: str) -> "Placeholder":
        placeholder = super().__new__(cls, value)
        placeholder.meaning = meaning
        return placeholder


def shown(value: Any) -> str:
    """Return a value for a message. A wrong indent can put other fields inside it, so those are left out."""
    return "a mapping" if isinstance(value, dict) else "a list" if isinstance(value, list) else repr(value)[:80]


def split_documents(text: str) -> list[str]:
    """Split a file before each `---`, so that joining the parts gives the text again."""
    return re.split(r"(?m)^(?=---(?:[ \t]|$))", text)


def without_none(**values: Any) -> dict[str, Any]:
    return {key: value for key, value in values.items() if value is not None}


def quantity(value: Any) -> float:
    """Parse a Kubernetes quantity, such as 200m."""
    match = re.fullmatch(rf"([-+.\deE]+?)({'|'.join(_SUFFIXES)})", str(value).strip())
    if not match or abs(float(match[1])) > 2**63:
        raise ValueError(value)
    return float(Decimal(match[1]) * Decimal(_SUFFIXES[match[2]]))


def required(field: Fields, convert: Callable[[Any], Any] = quantity) -> Any:
    """Return the converted value of a field, and refuse a missing one."""
    if not field:
        raise GpusimError(f"{field.name} is missing; add it")
    return field.take(convert)


def plain_number(value: Any) -> float:
    """Parse a number as KEDA's scalers do. They take no suffix, such as that of 350m."""
    return quantity(float(str(value).replace("_", "?")))


def whole_number(value: Any) -> int:
    return int(str(value))


def as_quantity(value: float) -> str:
    return f"{value:.0f}" if value % 1 == 0 else f"{round(value * 1000)}m"


def duration(value: Any) -> float:
    """Parse a Go duration, such as 1m30s, into seconds."""
    text, piece = str(value).strip(), r"([\d.]+)(ms|s|m|h)"
    if not re.fullmatch(rf"0|({piece})+", text):
        raise ValueError(value)
    return sum(float(number) * _DURATION_UNITS[unit] for number, unit in re.findall(piece, text))


def as_number(value: float) -> str:
    return f"{value:.12g}"


def camel_case(name: str) -> str:
    return re.sub(r"[-_](\w)", lambda match: match[1].upper(), name)
