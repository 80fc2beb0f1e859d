"""Results over many services: each policy's cost as a ratio, for each service and as the median and the worst."""

import itertools
import statistics
from collections.abc import Callable
from typing import Any

from gpusim.evaluation import Metrics
from gpusim.report import charts
from gpusim.report.table import Table, aligned
from gpusim.report.wording import Summary, duration, meets, number, scored_days, slo_text

BASELINE = "hpa_tuned"
OVER_BOUND, OVER_BASELINE = "cost_over_bound", f"cost_over_{BASELINE}"
RATIOS = {OVER_BOUND: "/ bound", OVER_BASELINE: f"/ {BASELINE}"}
TITLES = {OVER_BOUND: "the hindsight bound", OVER_BASELINE: "an HPA that is tuned for each service"}
OF_ALL = ("version", "gpusim", "reference", "objective")  # These keys of a summary are the same for every service.
Model = Callable[[Metrics], Metrics | None]  # It picks one simulation's figures from those of a policy.
MODELS: dict[str, Model] = {"the fluid model": lambda p: p, "the event simulation": lambda p: p.get("replay")}


def summarise_services(summaries: dict[str, Summary]) -> Summary:
    """Return the summary of all services, from the summary of each."""
    first, dropped = next(iter(summaries.values())), (*OF_ALL, "task", "tuning", "optimum")
    services = {
        name: {key: value for key, value in each.items() if key not in dropped} for name, each in summaries.items()
    }
    for service in services.values():
        for model in MODELS.values():
            _add_ratios(service, model, first["objective"] is not None)
    policies = {}
    for name in first["policies"]:
        fluid = [service["policies"][name] for service in services.values()]
        missed = [service for service, metrics in zip(services, fluid, strict=True) if meets(metrics) is False]
        policies[name] = _over_services(fluid) | {"services_missed": missed if first["objective"] else None}
        if "replay" in fluid[0]:
            events = [metrics["replay"] for metrics in fluid]
            policies[name]["replay"] = _over_services(events) if all(events) else None
    scored = first["scored"] | {
        "span_s": statistics.fmean(each["scored"]["span_s"] for each in services.values()),
        "is_too_short": any(each["scored"]["is_too_short"] for each in services.values()),
    }
    bound = statistics.fmean(each["bound"] for each in services.values())
    totals = {"policies": policies, "optimum": None, "bound": bound, "scored": scored, "services": services}
    return {key: first[key] for key in OF_ALL} | totals


def _add_ratios(service: Summary, model: Model, has_slo: bool) -> None:
    """Add each policy's ratios. Under an SLO waiting has no price, and the bound, which prices it, says nothing."""

    def cost(metrics: Metrics | None) -> float | None:
        if not metrics:
            return None
        return float(metrics["cost"] + metrics["unserved_cost"] if has_slo else -metrics["return_mean"])

    baseline = cost(model(service["policies"].get(BASELINE, {})))
    for fluid in service["policies"].values():
        if (metrics := model(fluid)) and (own := cost(metrics)) is not None:
            bound = -service["bound"] if metrics is fluid and not has_slo else None  # It bounds the fluid model alone.
            metrics |= {key: own / unit if unit else None for key, unit in zip(RATIOS, (bound, baseline), strict=True)}


def _over_services(by_service: list[Metrics]) -> dict[str, Any]:
    found: dict[str, Any] = {"return_mean": statistics.fmean(each["return_mean"] for each in by_service)}
    for key in RATIOS:
        ratios = [each[key] for each in by_service]
        found[key] = None if None in ratios else {"median": statistics.median(ratios), "worst": max(ratios)}
    return found


def services_verdict(summary: Summary) -> list[str]:
    """Name the best policy in the median, and that in the worst service, which may well be another."""
    policies, slo, count = summary["policies"], summary["objective"], len(summary["services"])
    model, figures, key = _ranking(summary)
    services = f"{count} {'held-out ' * (summary['scored']['split'] == 'test')}service(s)"

    def best_by(end: str) -> str:
        costs = {name: each[key][end] if key else -each["return_mean"] for name, each in figures.items()}
        return min(policies, key=lambda name: (len(policies[name]["services_missed"] or ()), costs[name]))

    best, agent = best_by("median"), summary.get("agent", "policy" if "label" in summary else None)
    if slo:
        holding = count - len(policies[best]["services_missed"])
        found = [f"{best} has {slo_text(slo)} in {holding} of {services}, and no policy has it in more."]
    elif key:
        found = [f"{best} has the lowest median cost over {services}, against {TITLES[key]}."]
    else:
        found = [f"{best} has the lowest mean cost over {services}."]
    for name, each in itertools.product(dict.fromkeys([best, agent or best]), RATIOS):
        if (ratio := figures[name][each]) and (name, each) != (BASELINE, OVER_BASELINE):
            times = f"{ratio['median']:.2f} times as much in the median, and {ratio['worst']:.2f} times at worst"
            found.append(f"Against {TITLES[each]}, {name} costs {times}, in {model}.")
    if not slo and best_by("worst") != best:
        found.append(f"{best_by('worst')} has the lowest worst ratio.")
    if agent not in (None, best):
        found.append(f"The {'learned' if 'agent' in summary else 'scored'} policy, {agent}, loses to {best}.")
    return found


def _ranking(summary: Summary) -> tuple[str, dict[str, Metrics], str | None]:
    """Return the model that decides, each policy's figures in it, and the ratio that ranks them, if there is one."""
    (fluid, events), policies = MODELS, summary["policies"]
    model = events if summary["objective"] and all(map(MODELS[events], policies.values())) else fluid
    figures = {name: MODELS[model](metrics) or {} for name, metrics in policies.items()}
    keys = (key for key in (OVER_BASELINE, OVER_BOUND) if all(each[key] for each in figures.values()))
    return model, figures, next(keys, None)


def service_tables(summary: Summary, wide: bool = False) -> list[Table]:
    """Return a table for each model and ratio. Where a model has no ratio, its table has the costs themselves."""
    tables = []
    for model, pick in MODELS.items():
        figures = [pick(metrics) for each in summary["services"].values() for metrics in each["policies"].values()]
        keys: list[str | None] = [key for key in RATIOS if any(each and each[key] for each in figures)]
        tables += [_table(summary, model, key) for key in keys or [None] if any(figures)]
    return [*tables, _fleet_table(summary)] if wide else tables


def _table(summary: Summary, model: str, key: str | None) -> Table:
    """Return a row for each service, and a column for each policy."""
    pick, slo = MODELS[model], summary["objective"]
    rows = [["service", *summary["policies"]]]
    for name, service in summary["services"].items():
        rows.append([name, *(_cell(pick(metrics), key) for metrics in service["policies"].values())])
    caption = "GPU cost" if slo or key is None else "GPU cost and penalty for waiting"
    if key is not None:
        totals = [(pick(metrics) or {}).get(key) for metrics in summary["policies"].values()]
        rows += [[end, *(f"{each[end]:.2f}" if each else "" for each in totals)] for end in ("median", "worst")]
        caption += f" against {TITLES[key]},"
    caption += f" on {scored_days(summary)} in {model}."
    return Table(caption + (f" A * marks a miss of {slo_text(slo)}." if slo else ""), rows)


def _cell(metrics: Metrics | None, key: str | None) -> str:
    if metrics is None or (key and metrics[key] is None):
        return ""
    return (f"{metrics[key]:.2f}" if key else number(metrics["cost"])) + "*" * (metrics["meets_objective"] is False)


def _fleet_table(summary: Summary) -> Table:
    keys = [key for key in next(iter(summary["services"].values()))["keys"] if key != "workload.path"]
    rows = [["service", *keys, "scored for", "bound"]]
    for name, each in summary["services"].items():
        values = ("" if each["keys"][key] is None else f"{each['keys'][key]:g}" for key in keys)
        rows.append([name, *values, duration(each["scored"]["span_s"]), number(each["bound"])])
    return Table("The fleet that each service is scored on.", rows)


def services_text(summary: Summary) -> str:
    return "\n\n".join(f"{aligned(table.rows)}\n{table.caption}" for table in service_tables(summary))


def ratio_chart(summary: Summary) -> dict[str, charts.Figure]:
    """Draw a marker for each service and policy. There is no chart where there is no ratio."""
    (model, _, key), services, traces = _ranking(summary), summary["services"], []
    if key is None:
        return {}
    for index, name in enumerate(summary["policies"]):
        ratios = [(MODELS[model](each["policies"][name]) or {})[key] for each in services.values()]
        marker = {"color": charts.COLOURS[index % len(charts.COLOURS)], "size": 10}
        place = {"x": ratios, "y": list(map(charts.as_label, services))}
        traces.append(place | {"name": charts.as_label(name), "mode": "markers", "marker": marker})
    layout = charts.new_layout(f"cost {RATIOS[key]}, in {model}", "")
    layout |= {"showlegend": True, "height": 160 + 28 * len(services)}
    layout["xaxis"]["type"] = "log"
    layout["yaxis"] |= {"autorange": "reversed", "type": "category"}
    return {"ratios": {"data": traces, "layout": layout}}
