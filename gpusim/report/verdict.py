"""The verdict, which says in sentences what the metrics amount to. Its first sentence is the recommendation."""

from gpusim.evaluation import Metrics, final_metrics
from gpusim.report import wording
from gpusim.report.wording import Summary, bill, duration, latencies, latency, missed, number, slo_text, title_of


def with_verdict(summary: Summary) -> Summary:
    return summary | {"verdict": _of_tuning(summary) if "recommended" in summary else _of_comparison(summary)}


def _of_tuning(summary: Summary) -> list[str]:
    choice, slo = summary["recommended"], summary["objective"]
    metrics, is_current = summary["policies"][choice["policy"]], choice["policy"] == "current"
    what = "your current policy" if is_current else f"{choice['system']} with the settings in {choice['file']}"
    outcome = f"on {_days(summary)} it {_cost(metrics)}{_against_reference(summary, choice['policy'])}"
    goal = slo and slo_text(slo)
    if goal and not _meets(choice["fit"]):
        sentences = [
            f"No setting met the SLO, {goal}, on the fit days. The nearest is {what}: {outcome}.",
            "Raise env.max_gpus or the autoscaler's upper limit, or relax the SLO.",
        ]
    elif goal and not _meets(metrics):
        sentences = [
            f"Deploy nothing yet: {what} met the SLO, {goal}, on the fit days, but misses it on {_days(summary)}.",
            f"{outcome.capitalize()}. Tune again with a larger tune.margin, or on days that include such traffic.",
        ]
    else:
        outcome += f", and meets the SLO, {goal}" if goal else ""
        action = f"Keep {what}, which no tuned setting beat on the fit days" if is_current else f"Run {what}"
        if summary["scored"]["is_too_short"]:
            span = duration(summary["scored"]["span_s"])
            action = f"Only {span} was scored, too little to act on. The best is {what}"
        sentences = [f"{action}: {outcome}."]
    sentences[1:1] = _waits(summary, metrics) + _purchases(metrics)
    sentences += _margin(choice) + _switch(summary) + _signals(summary)
    return sentences + [_under_stress(summary, *case) for case in choice["stress"].items()]


def _under_stress(summary: Summary, case: str, metrics: Metrics) -> str:
    found = final_metrics(metrics)
    meets = {None: "", True: "meets the SLO and ", False: "misses the SLO and "}[found["meets_objective"]]
    waits = f"p95 {number(found['wait_p95_s'])} s, p99 {number(found['wait_p99_s'])} s"
    if (names := latencies(summary)) != ["wait"]:
        waits = ", ".join(f"p95 {title_of(name)} {latency(found, name, '{}_p95_s')}" for name in names)
    hours = f", {missed(found, 'hours')} hours over the limit" if "hours" in found else ""
    is_fluid_only = "replay" in summary["policies"][summary["recommended"]["policy"]] and "replayed_share" not in found
    source = " in the fluid model" if is_fluid_only else ""
    return f"With {case}, it {meets}{_cost(metrics)}{source} ({waits}{hours})."


def _switch(summary: Summary) -> list[str]:
    choice, policies = summary["recommended"], summary["policies"]
    if (switch := choice["switch"]) is None:
        return []
    if not switch["is_better_on_fit_days"]:
        return ["Switching to another system would gain nothing on the fit days."]
    ours, theirs = policies[choice["policy"]], policies[switch["policy"]]
    if summary["objective"] is None:
        gain = f"take the return from {number(ours['return_mean'])} to {number(theirs['return_mean'])}"
    else:
        change = bill(theirs) / max(bill(ours), 1e-300) - 1
        gain = f"cost {change:.1%} more" if change > 0 else f"save another {-change:.1%}"
        gain += ", and meet the SLO" if _meets(theirs) else ", but miss the SLO"
    return [f"Switching to {switch['system']}, with {switch['file']}, would {gain} on {_days(summary)}."]


def _signals(summary: Summary) -> list[str]:
    """Compare the signals that KEDA was tuned on, which the summary lists from best to worst on the fit days."""
    if not (compared := summary.get("signals")):
        return []
    parts = []
    for name, entry in compared.items():
        metrics, misses = summary["policies"][entry["policy"]], ""
        if _meets(entry["fit"]) is False:
            misses = ", and no setting met the SLO"
        elif _meets(metrics) is False:
            misses = ", but misses the SLO"
        elif not entry["holds_with_margin"]:
            misses = ", with no margin"
        parts.append(f"{name} {_cost(metrics)}{misses}")
    best, entry = next(iter(compared.items()))
    first = f"The best signal to scale on, judged on the fit days, is {best} ({entry['file']})"
    return [f"{first}. On {_days(summary)} {'; '.join(parts)}."]


def _margin(choice: Metrics) -> list[str]:
    margin, sentences = choice["margin"], []
    if margin and _meets(choice["fit"]):
        less = f"{100 * margin['share']:g}% less capacity"
        if not margin["holds"]:
            return [f"It has no margin: with {less}, no setting met the SLO on the fit days."]
        days = " as a whole, though not on the worse half of them," * (not margin["holds_on_worse_days"])
        sentences = [f"On the fit days{days} it also meets the SLO with {less}."]
        if margin["extra_cost"] is not None:
            price = f"{margin['extra_cost']:.1%} more than" if margin["extra_cost"] >= 5e-4 else "no more than"
            sentences[0] += f" There it costs {price} the cheapest setting with no margin."
    if (rejected := choice["rejected_by_replay"]) and _meets(choice["fit"]):
        sentences.append(f"The event simulation rejected {rejected} other setting(s) that the fluid model had passed.")
    return sentences


def _of_comparison(summary: Summary) -> list[str]:
    policies, slo, agent = summary["policies"], summary["objective"], summary.get("agent")
    rivals = [name for name in policies if name != "optimal"] or ["optimal"]
    if slo is None:
        best = max(rivals, key=lambda name: policies[name]["return_mean"])
        verb = "ties for" if set(policies[best]["ties"]) & set(rivals) else "has"
        first = f"{best} {verb} the best return{' short of the optimum' * ('optimal' in set(policies) - {best})}: "
        first += number(policies[best]["return_mean"])
        if share := policies[best]["share_of_optimum"]:
            first += f", {share:.1%} of the optimum"
    elif passing := [name for name in rivals if _meets(policies[name])]:
        best = min(passing, key=lambda name: bill(policies[name]))
        first = f"{best} is the cheapest with {slo_text(slo)}: it {_cost(policies[best])}"
    else:
        keys = ("windows_missed", "{}_p{}_s".format(*wording.lead(summary)))
        best = min(rivals, key=lambda name: [final_metrics(policies[name]).get(key, 0) for key in keys])
        first = f"No policy has {slo_text(slo)}; the nearest, {best}, {_cost(policies[best])}"
    sentences = [f"{first}{_against_reference(summary, best) if summary['reference'] == 'current' else ''}."]
    if slo is not None or summary["scored"]["per"] == "span":
        sentences += _waits(summary, policies[best]) + _purchases(policies[best])
    ties = [name for name in policies[best]["ties"] if name in rivals] if slo is None else []
    if agent is not None and best != agent:
        sentences.append(f"The learned policy, {agent}, {'ties with' if agent in ties else 'loses to'} {best}.")
    if others := [name for name in ties if name != agent]:
        sentences.append(f"{best} ties with {', '.join(others)}: the difference is inside its 95% interval.")
    for system, tuning in summary["tuning"].items():
        if _meets(tuning["fit"]) and not _meets(policies[f"{system}_tuned"]):
            sentences.append(f"{system}_tuned met the SLO on the fit days, but misses it on {_days(summary)}.")
    return sentences


def _waits(summary: Summary, metrics: Metrics) -> list[str]:
    found, slo = final_metrics(metrics), summary["objective"]
    text = "Its " + "; its ".join(
        f"p95 {title_of(name)} is {latency(found, name, '{}_p95_s')} and its p99 is {latency(found, name, '{}_p99_s')}"
        for name in latencies(summary)
    )
    if "replayed_share" in found:
        sample = f"the worst hours and a sample of the rest, {found['replayed_share']:.0%} of the requests"
        text += f", in an event simulation of {'every request' if found['replayed_share'] == 1 else sample}"
    if "worst_hour_wait_s" not in found:
        return [f"{text}."]
    worst = latency(found, wording.lead(summary)[0], "worst_hour_{}_s")
    text += f". The worst hour's {wording.lead_text(summary)} is {worst}"
    if slo is None:
        return [f"{text}."]
    text += f", and {missed(found, 'hours')} hours are over the limit"
    if slo["every_s"] not in (None, 3600):
        text += f", as are {missed(found, 'windows')} of the SLO's windows"
    if slo["every_s"] is None and found["hours_missed"] and found["meets_objective"]:
        text += ". The SLO covers the whole span; to hold it in every hour, add slo.every_s=3600"
    return [f"{text}."]


def _purchases(metrics: Metrics) -> list[str]:
    found, sentences, chosen = final_metrics(metrics), [], metrics.get("purchase") or {}
    if found.get("reserved_gpus"):
        fall = metrics["reserved_safe_fall"]
        risk = "It costs more than buying them on demand would"
        if fall is not None:
            risk = f"The load can fall by {fall:.0%} before that costs more than buying on demand"
        sentences.append(
            f"It reserves {found['reserved_gpus']:,.0f} GPUs, and uses {found['reserved_use']:.0%} of that. {risk}."
        )
    if found.get("spot_gpu_hours"):
        share = found["spot_gpu_hours"] / found["gpu_hours"]
        sentences.append(
            f"Spot makes up {share:.0%} of its GPU-hours, and {found['preemptions']:,.0f} GPUs are preempted."
        )
    if chosen:
        keys = " ".join(f"env.{key}={value:g}" for key, value in chosen.items())
        sentences.append(f"The purchase was chosen for it on the fit days: {keys}.")
    return sentences


def _meets(metrics: Metrics) -> bool | None:
    """Return whether the policy meets the SLO, or None if there is no SLO."""
    return final_metrics(metrics)["meets_objective"]


def _cost(metrics: Metrics) -> str:
    found = final_metrics(metrics)
    if (monthly := found["cost_per_30_days"]) is None:
        return f"costs {number(found['cost'])} an episode"
    return f"costs {number(monthly)} per 30 days" + " and runs out of budget" * bool(found["out_of_budget_share"])


def _against_reference(summary: Summary, name: str) -> str:
    """Compare a policy with the reference on what was optimised: the bill under an SLO, and otherwise the return."""
    reference, policies = summary["reference"], summary["policies"]
    ours, theirs = policies[name], policies[reference]
    label = reference if reference.endswith("_tuned") else f"default {reference}"
    if reference == "current":
        label = "your current policy"
    if name == reference or not (bill(theirs) and theirs["return_mean"]):
        return ""
    if summary["objective"] is not None:
        change = bill(ours) / bill(theirs) - 1
        label += "" if _meets(theirs) else " (which misses the SLO)"
        return f", {abs(change):.1%} {'more' if change > 0 else 'less'} than {label}"
    if reference in ours["ties"]:
        return f", which ties with {label} in return"
    gain = ours["difference"]
    has_revenue = summary["scored"]["per"] == "episode" or max(ours["return_mean"], theirs["return_mean"]) > 0
    if has_revenue:
        return f", for a return {number(abs(gain))} {'above' if gain >= 0 else 'below'} that of {label}"
    change = abs(gain / theirs["return_mean"])
    return f", and in GPUs and waiting together {change:.1%} {'less' if gain >= 0 else 'more'} than {label}"


def _days(summary: Summary) -> str:
    return "the test days" if summary["scored"]["split"] == "test" else "all days, fit days included,"
