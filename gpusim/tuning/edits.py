"""Tuned settings as edits of the settings that a search began with, and the plainest edits that do as well."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from gpusim.common.errors import GpusimError
from gpusim.settings.rules import Metric, RuleSettings
from gpusim.tuning.trials import Result, Trials

Path = tuple[str | int, ...]
Edit = tuple[Path, Any]
Writable = Callable[[Any], Any]  # It gives the nearest settings that may be written.
TIE = 0.01  # Bills within this share of each other tie.
RISK_TIE = 1.1  # A plainer setting may have this many times the risk, since the worlds still have to pass it.
TRIGGER_REACH = 4  # Of a user's several triggers, none moves by a larger factor.


def changed_fields(rule: Any, base: Any, path: Path = ()) -> Iterator[Edit]:
    """Yield each field in which `rule` differs, with its value in `base`. A list of scaling policies is one field."""
    if rule == base:
        return
    is_list = isinstance(rule, tuple) and not all(isinstance(each, Metric) for each in (*rule, *base))
    if type(rule) is not type(base) or is_list or not (parts := _parts(rule)):
        yield path, base
        return
    for key, value in parts.items():
        yield from changed_fields(value, _parts(base)[key], (*path, key))


def edited(rule: RuleSettings, edits: Iterable[Edit], writable: Writable) -> RuleSettings:
    """Return the settings with these edits, or as they are if the edits would make them invalid."""
    try:
        changed: RuleSettings = rule
        for path, value in edits:
            changed = _with(changed, path, value)
        changed = writable(changed)
    except (ValueError, GpusimError):
        return rule
    return changed


def near_own_triggers(rule: Any, base: Any) -> Any:
    """Keep each of several triggers near the user's value. A search would otherwise turn some off with a huge one."""
    for path, own in changed_fields(rule, base) if getattr(base, "other_metrics", None) else ():
        if path[-1] == "target":
            rule = _with(rule, path, min(max(_at(rule, path), own / TRIGGER_REACH, 0.001), own * TRIGGER_REACH))
    return rule


def plainer(trials: Trials, index: int, base: RuleSettings, writable: Writable) -> list[RuleSettings]:
    """Return settings that tie with this candidate, with ever more of its changes undone or rounded."""
    rule, own = trials.rules[index], trials.results[index]

    def ties(result: Result) -> bool:
        return result.loss <= own.loss + TIE * abs(own.loss) and result.risk <= max(trials.bar, RISK_TIE * own.risk)

    def tried(options: list[list[Edit]]) -> Iterator[tuple[RuleSettings, Result]]:
        rules = [edited(rule, edits, writable) for edits in options]
        return zip(rules, trials.results_of(rules, trials.fit), strict=True)

    fields = list(changed_fields(rule, base))
    roundings = [each for path, _ in fields for each in _roundings(_at(rule, path), path)]
    harmless: dict[Path, tuple[Result, Edit]] = {}
    for edit, (other, result) in zip(
        [*fields, *roundings], tried([[each] for each in (*fields, *roundings)]), strict=True
    ):
        if other != rule and ties(result) and not any(edit[0][: len(path)] == path for path in harmless):
            harmless[edit[0]] = result, edit
    # Edits that are harmless alone may add up, so each is tried on top of those that do less harm.
    edits = [edit for _, edit in sorted(harmless.values(), key=lambda each: _harm(each[0], own))]
    return [other for other, result in tried([edits[: count + 1] for count in range(len(edits))]) if ties(result)]


def _harm(result: Result, own: Result) -> float:
    return (result.loss - own.loss) / (TIE * abs(own.loss) + 1e-300) + (result.risk - own.risk) / (
        (RISK_TIE - 1) * own.risk + 1e-6
    )


def _roundings(node: Any, path: Path) -> Iterator[Edit]:
    """Yield each number under `node` with one digit, and then with two. Periods and windows are round already."""
    if isinstance(node, int | float) and not isinstance(node, bool) and (isinstance(node, float) or node % 15):
        rounded = dict.fromkeys(type(node)(float(f"{node:.{digits}g}")) for digits in (1, 2))
        yield from ((path, value) for value in rounded if value != node)
    for key, value in _parts(node).items():
        yield from _roundings(value, (*path, key))


def _parts(node: Any) -> dict[Any, Any]:
    if dataclasses.is_dataclass(node):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return dict(enumerate(node)) if isinstance(node, tuple) else {}


def _at(node: Any, path: Path) -> Any:
    return _at(_parts(node)[path[0]], path[1:]) if path else node


def _with(node: Any, path: Path, value: Any) -> Any:
    if not path:
        return value
    parts = _parts(node)
    parts[path[0]] = _with(parts[path[0]], path[1:], value)
    return tuple(parts.values()) if isinstance(node, tuple) else type(node)(**parts)
