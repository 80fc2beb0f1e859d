"""The further savings that `tune` found beyond its recommendation, each with its price."""

from typing import Any, NamedTuple

from gpusim.report.wording import Summary, bill, in_one_model, input_name, input_value, meets, percent, scored_days

CHANGES = {  # Each kind of offer has a name and a price.
    "minimum": ("A lower minimum", "It gives up the reserve that your minimum keeps, as against the loss of a zone."),
    "router": ("A router that picks {value}", "It is one more service to deploy and to run."),
    "start": ("A start of {value}", "It takes work on the image, on loading the weights, or on warm nodes."),
    "measure": ("Measuring {name}", "It takes a measurement, and pays only if that comes to about {value}."),
}
ROUTERS = {"least_busy": "the least busy replica", "prefix": "a replica by its prefix cache"}


class Offer(NamedTuple):
    change: str
    gain: str  # It follows "would".
    price: str


def offers(summary: Summary) -> list[Offer]:
    return [*map(_estimated, summary["recommended"]["offers"]), *_switch(summary), *_signal(summary)]


def _estimated(offer: dict[str, Any]) -> Offer:
    key, value = offer["key"], offer["value"]
    words = {"name": input_name(key), "value": value if isinstance(value, bool | str) else input_value(key, value)}
    if offer["change"] == "router":
        words["value"], key, value = ROUTERS[value], "tune.routers", f"[{value}]"
    change, price = (each.format(**words) for each in CHANGES[offer["change"]])
    given = f"{value:g}" if isinstance(value, float) else str(value).lower()
    step = f"Give the result as {key}." if offer["change"] == "measure" else f"Tune again with {key}={given}."
    return Offer(change, f"save about {offer['saving']:.0%} of the tuned bill", f"{price} {step}")


def _switch(summary: Summary) -> list[Offer]:
    if not (switch := summary["recommended"]["switch"]) or not switch["is_better_on_fit_days"]:
        return []
    metric = summary["policies"][switch["policy"]]["settings"].get("metric")
    change = f"Switching to {switch['system']}" + (f" on {metric['signal']}" if isinstance(metric, dict) else "")
    return [Offer(change, _gain(summary, switch["policy"]), f"It replaces your autoscaler with {switch['file']}.")]


def _signal(summary: Summary) -> list[Offer]:
    """Offer the best of the signals that KEDA was tuned on, which the summary lists from best to worst."""
    name, entry = next(iter(summary.get("signals", {}).items()), (None, None))
    if entry is None or entry["policy"] == summary["recommended"]["policy"]:
        return []
    price = f"It needs KEDA with a query for that signal, as in {entry['file']}."
    price += " It held in too few worlds." * (not entry["holds_with_margin"])
    return [Offer(f"The best signal that was compared, {name},", _gain(summary, entry["policy"]), price)]


def _gain(summary: Summary, name: str) -> str:
    """Compare a policy's bill with that of the recommendation."""
    chosen = summary["recommended"]["policy"]
    both = in_one_model(summary, [name, chosen])
    change = bill(both[name]) / (bill(both[chosen]) or 1) - 1
    gain = f"cost {percent(change)} more" if change > 0 else f"save another {percent(abs(change))}"
    return f"{gain}{', but miss the SLO,' * (meets(summary['policies'][name]) is False)} on {scored_days(summary)}"
