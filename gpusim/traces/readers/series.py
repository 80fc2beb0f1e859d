"""This module chooses the series to sum: those that the user selects, and never two that measure different things."""

import fnmatch
import re
from functools import lru_cache

from gpusim.common.errors import GpusimError, as_argument
from gpusim.settings.workload import WorkloadSettings
from gpusim.traces.readers.findings import Findings
from gpusim.traces.readers.names import MODEL, ONE_STATUS, PATH, TOTALS, is_named, names_requests, other_measure, words
from gpusim.traces.readers.sources import KNOWN, Source

_METRIC_LABELS = ("metric", "metric_name", "metricname", "__name__", "measure", "measurement", "_field")
_TABLE_LABELS = ("type", "kind", "query", "name", "stat")  # In Prometheus these are ordinary labels.
_TOKENS = {"tokens_in": "prompt|input", "tokens_out": "generation|generated|completion|output"}


def choose_series(
    found: dict[str, str], source: Source, settings: WorkloadSettings, findings: Findings
) -> dict[str, str | None]:
    """Return why each series is left out, or None for a kept one. `found` maps titles to column names with units."""
    selector, is_prometheus = settings.series, source.row_is == "sample" and source.name != "cloudwatch"
    reasons = {
        title: None if _is_selected(title, selector, found) else "its series was not selected" for title in found
    }
    kept = [title for title in found if not reasons[title]]
    if not kept:
        raise GpusimError(f"no series matches workload.series={selector}; choose from {'; '.join(list(found)[:8])}")

    def leave_out(titles: list[str], reason: str) -> None:
        if titles:
            reasons.update(dict.fromkeys(titles, reason))
            kept[:] = [title for title in kept if not reasons[title]]
        if titles := [title for title in titles if not _token_role(title)]:
            findings.warn(f"{_listed([_metric(title) or title for title in titles])} left out: {reason}")

    def is_poll(title: str) -> bool:
        paths = [text for key, text in _labels(title).items() if is_named(key, PATH) and text not in (selector or "")]
        return any(re.search(KNOWN["polls"], f"? {path}") for path in paths)

    if not all(map(is_poll, kept)):
        leave_out(list(filter(is_poll, kept)), "its health checks and polls are not load")

    others = {title: what for title in kept if (what := _other_measure(title, found[title], is_prometheus))}
    if len(others) == len(kept) and set(others.values()) == {ONE_STATUS} and "2xx" in str(kept).casefold():
        others = {}  # The statuses add up to the requests.
    elif len(others) == len(kept):
        _require_confirmation(others, settings, findings)
    elif is_prometheus or any(
        names_requests(_metric(title), or_nothing=False) for title in kept if title not in others
    ):
        leave_out(list(others), "it does not count requests")
    elif others and selector is None:
        title, what = next(iter(others.items()))
        raise GpusimError(
            f"'{title}' may hold {what}; add workload.series= to select, or 'workload.series=*' to sum all"
        )

    buckets = [title for title in kept if "le" in _labels(title)]
    whole = [title for title in buckets if _labels(title)["le"].casefold().lstrip("+") in ("inf", "infinity")]
    if buckets and not whole and len({_labels(title)["le"] for title in buckets}) > 1:
        raise GpusimError(
            "holds a histogram with no le=+Inf bucket, which alone counts every request; export its _count"
        )
    counted = {_metric(title).removesuffix("_count") for title in kept if title not in buckets}
    whole = [title for title in whole or buckets if _metric(title).removesuffix("_bucket") not in counted]
    leave_out([title for title in buckets if title not in whole], "the histogram's last bucket or count includes it")

    totals = [title for title in kept if _is_total(title)]
    sums_all = selector is not None and "*" in selector
    if totals and len(totals) < len(kept) and not is_prometheus:
        if not sums_all:
            fix = f"add {as_argument('workload.series', totals[0])}, or 'workload.series=*' to sum the others"
            raise GpusimError(f"'{totals[0]}' may be the total of the other series; {fix}")
        leave_out(totals, "it is the total of the others")
    metrics = sorted({_metric(title) for title in kept})
    if len(metrics) > 1 and is_prometheus and not sums_all:
        raise GpusimError(
            f"holds the metrics {_listed(metrics)}, which may count the same requests; "
            "add workload.series= with one of them, or 'workload.series=*' to sum them"
        )
    labels = [(key, text) for title in kept for key, text in _labels(title).items()]
    models = [f"{key}={text}" for key, text in labels if is_named(key, MODEL, is_time=False)]
    if len({each.partition("=")[0] for each in models}) < len(set(models)) and not sums_all:
        several = (
            f"holds several models ({_listed(models)}), and each has a fleet of its own; "
            f"add {as_argument('workload.series', models[0])}, or 'workload.series=*' if one fleet serves them all"
        )
        # A hosted API's usage table names a `model` too, but that is one customer's demand.
        if is_prometheus or not all(each.startswith("model=") for each in models):
            raise GpusimError(several)
        findings.ask(f"the file {several}")
    return reasons


def token_series(reasons: dict[str, str | None]) -> dict[str, list[str]]:
    """Return the series that count the input and the output tokens of exactly the requests that are kept."""
    metrics, tokens = {_metric(title) for title, reason in reasons.items() if not reason}, dict[str, list[str]]()
    requests = [(_other_labels(title), not reason) for title, reason in reasons.items() if _metric(title) in metrics]
    for title in (title for title, reason in reasons.items() if reason and len(requests) <= 1000):
        if role := _token_role(title):
            own = _other_labels(title)
            are_kept = {
                is_kept
                for labels, is_kept in requests
                if all(own.get(key, text) == text for key, text in labels.items())
            }
            if are_kept == {True} and _metric(tokens.setdefault(role, [title])[0]) == _metric(title):
                tokens[role].append(title)
    return {role: titles[1:] for role, titles in tokens.items()}


def _token_role(title: str) -> str | None:
    name = " ".join(words(_metric(title)))
    is_part = re.search(r"\b(cached?|avg|mean|average|max|per)\b", name)
    return next(
        (
            role
            for role, kind in _TOKENS.items()
            if re.search(rf"\b({kind}) tokens( total| sum)?$", name) and not is_part
        ),
        None,
    )


def _other_labels(title: str) -> dict[str, str]:
    return {key: text for key, text in _labels(title).items() if text != _metric(title)}


def _require_confirmation(others: dict[str, str], settings: WorkloadSettings, findings: Findings) -> None:
    title, what = next(iter(others.items()))
    name = _metric(title) or title
    is_named = settings.value_column is not None or settings.series not in (None, "*")
    if not is_named or len(set(others.values())) > 1:
        raise GpusimError(
            f"'{name}' holds {what}, and not requests; export a count of requests, "
            f"or add {as_argument('workload.series', name)} to take each unit for one"
        )
    findings.warn(f"'{name}' holds {what}, and each unit is taken for one request")


def _other_measure(title: str, column_name: str, is_prometheus: bool) -> str | None:
    metric = _metric(title)
    if "quantile" in _labels(title):
        return "a quantile"
    if re.search(r"_(count|bucket)\b", metric) and (is_prometheus or re.search(r"[:({]|seconds", title)):
        return None  # A histogram counts requests, whatever it measures of them.
    if is_prometheus and metric.endswith(("_sum", "_created")):
        return other_measure(metric) or "part of a histogram"
    return other_measure(metric) or other_measure(column_name.partition("{")[0])


@lru_cache(2**14)
def _labels(title: str) -> dict[str, str]:
    return {key: quoted or bare for key, quoted, bare in re.findall(r'(\w+)=(?:"([^"]*)"|([^,}]*))', title)}


def _metric(title: str) -> str:
    """Return the name of what a series measures, without its other labels."""
    keys = _METRIC_LABELS if title.endswith('"}') else (*_METRIC_LABELS, *_TABLE_LABELS)
    named = [value for key, value in _labels(title).items() if key.casefold() in keys]
    return named[0] if named else re.split(r"\{|[^\s={]+=", title)[0].strip()


def _is_total(title: str) -> bool:
    texts = list(_labels(title).values()) or ["".join(words(title)[-1:])]
    return title == "{}" or any(text.casefold() in TOTALS for text in texts)


def _is_selected(title: str, selector: str | None, titles: dict[str, str]) -> bool:
    """Match a selector, which is a whole title or comma-separated terms: `label=value`, a name, or a `*` pattern."""
    if selector is None or selector in titles:
        return selector in (None, title)
    labels = _labels(title)
    names = [title, title.partition("{")[0], titles[title], *labels.values(), *map("=".join, labels.items())]
    terms = [term.strip().replace('"', "").casefold() for term in selector.strip("{}").split(",")]
    return all(any(fnmatch.fnmatchcase(name.casefold(), term) for name in names) for term in terms)


def _listed(names: list[str]) -> str:
    unique = list(dict.fromkeys(names))
    return ", ".join(f"'{name[:60]}'" for name in unique[:4]) + (f" and {len(unique) - 4} more" if unique[4:] else "")
