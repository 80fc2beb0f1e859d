"""This module loads `sources.yaml`, which holds the column names, units and meanings of known programs."""

from dataclasses import dataclass, field
from importlib import resources
from typing import Any

import yaml

ISO_DATE = r"\d{4}[-/]\d\d[-/]\d\d(?:T| | - )\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z| ?[-+]\d\d:?\d\d)?"
_TEXT = resources.files(__package__).joinpath("sources.yaml").read_text("utf-8")
KNOWN = yaml.load(_TEXT.replace("ISO_DATE", ISO_DATE), getattr(yaml, "CSafeLoader", yaml.SafeLoader))

# A rule is SQL, or it takes a regular expression's first match (`find`) or the sum of its matches (`sum`) `in` columns.
Rules = dict[str, list[str | dict[str, Any]]]


@dataclass(frozen=True)
class Source:
    """A source is a program whose tables are known. It is told by the file's format, or else by the columns."""

    name: str = ""
    has: list[list[str]] = field(default_factory=list)  # sets of columns, any one of which shows this source
    row_is: str | None = None  # "event" for a request or a job, or "sample" for one value of a named metric
    columns: Rules = field(default_factory=dict)  # further columns, each the first of its rules that gives a value
    roles: dict[str, list[str]] = field(default_factory=dict)  # each role's columns; an empty list leaves it unused
    units: dict[str, str] = field(default_factory=dict)  # the unit of each column of durations
    skip: Rules = field(default_factory=dict)  # the rows that are dropped with no warning, by reason
    drop: Rules = field(default_factory=dict)  # the rows that are dropped with a warning
    patch: Rules = field(default_factory=dict)  # the rows that are kept with a warning
    refuse: Rules = field(default_factory=dict)  # the rows that are an error
    note: str | None = None  # a warning about every table of this source


SOURCES = {each["name"]: Source(**each) for each in KNOWN["sources"]}
