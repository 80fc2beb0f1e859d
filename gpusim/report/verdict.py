"""What the figures amount to, in sentences. The first is the recommendation."""

from gpusim.evaluation import Metrics, final_metrics
from gpusim.report.purchases import purchase_sentences
from gpusim.report.wording import Summary, bill, duration, latencies, latency, lead, missed, number, objective_text
from gpusim.settings.run import LATENCIES


def with_verdict(summary: Summary) -> Summary:
    return summary | {"verdict": _of_tuning(summary) if "recommended" in summary else _of_comparison(summary)}


def _of_tuning(summary: Summary) -> list[str]:
    choice, objective = summary["recommended"], summary["objective"]
    figures, is_current = summary["policies"][choice["policy"]], choice["policy"] == "current"
    what = "your current policy" if is_current else f"{choice['system']} with the settings in {choice['file']}"
    outcome = f"on {_days(summary)} it {_cost(figures)}{_against_reference(summary, choice['policy'])}"
    goal = objective and objective_text(objective)
    if goal and not final_metrics(choice["fit"])["meets_objective"]:
        sentences = [
            f"No setting met the objective, {goal}, on the fit days. The nearest is {what}: {outcome}.",
            "Raise env.max_gpus or the autoscaler's upper limit, or relax the objective.",
        ]
    elif goal and not final_metrics(figures)["meets_objective"]:
        sentences = [
            f"Deploy nothing yet: {what} met the objective, {goal}, on the fit days, "
            f"but misses it on {_days(summary)}.",
            f"{outcome.capitalize()}. Tune again with a larger tune.margin, or on days that include such traffic.",
        ]
    else:
        outcome += f", and meets the objective, {goal}" if goal else ""
        action = f"Keep {what}, which no tuned setting beat on the fit days" if is_current else f"Run {what}"
        if summary["scored"]["is_too_short"]:
            action = (
                f"Only {duration(summary['scored']['span_s'])} was scored, too little to act on. The best is {what}"
            )
        sentences = [f"{action}: {outcome}."]
    sentences[1:1] = _waits(summary, figures) + purchase_sentences(figures)
    sentences += _margin(choice) + _switch(summary) + _signals(summary)
    return sentences + [_under_stress(summary, *case) for case in choice["stress"].items()]


def _under_stress(summary: Summary, case: str, figures: Metrics) -> str:
    found = final_metrics(figures)
    meets = {None: "", True: "meets the objective and ", False: "misses the objective and "}[found["meets_objective"]]
    waits = f"p95 {number(found['wait_p95_s'])} s, p99 {number(found['wait_p99_s'])} s"
    if (names := latencies(summary)) != ["wait"]:
        waits = ", ".join(f"p95 {LATENCIES[name]} {latency(found, name, '{}_p95_s')}" for name in names)
    hours = f", {missed(found, 'hours')} hours over the limit" if "hours" in found else ""
    is_unlike = "replay" in summary["policies"][summary["recommended"]["policy"]] and "replayed_share" not in found
    return f"With {case}, it {meets}{_cost(figures)}{' in the scan' * is_unlike} ({waits}{hours})."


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
        gain += ", and meet the objective" if final_metrics(theirs)["meets_objective"] else ", but miss the objective"
    return [f"Switching to {switch['system']}, with {switch['file']}, would {gain} on {_days(summary)}."]


def _signals(summary: Summary) -> list[str]:
    """They are listed from best to worst on the fit days."""
    if not (compared := summary.get("signals")):
        return []
    parts = []
    for name, entry in compared.items():
        figures, misses = summary["policies"][entry["policy"]], ""
        if final_metrics(entry["fit"])["meets_objective"] is False:
            misses = ", and no setting met the objective"
        elif final_metrics(figures)["meets_objective"] is False:
            misses = ", but misses the objective"
        elif not entry["holds_with_margin"]:
            misses = ", with no margin"
        parts.append(f"{name} {_cost(figures)}{misses}")
    best, entry = next(iter(compared.items()))
    first = f"The best signal to scale on, judged on the fit days, is {best} ({entry['file']})"
    return [f"{first}. On {_days(summary)} {'; '.join(parts)}."]


def _margin(choice: Metrics) -> list[str]:
    margin, sentences = choice["margin"], []
    if margin and final_metrics(choice["fit"])["meets_objective"]:
        less = f"{100 * margin['share']:g}% less capacity"
        if not margin["holds"]:
            return [f"It has no margin: with {less}, no setting met the objective on the fit days."]
        days = " as a whole, though not on the worse half of them," * (not margin["holds_on_worse_days"])
        sentences = [f"On the fit days{days} it also meets the objective with {less}."]
        if margin["extra_cost"] is not None:
            price = f"{margin['extra_cost']:.1%} more than" if margin["extra_cost"] >= 5e-4 else "no more than"
            sentences[0] += f" There it costs {price} the cheapest setting with no margin."
    if choice["rejected_by_replay"] and final_metrics(choice["fit"])["meets_objective"]:
        sentences.append(
            f"The replay turned down {choice['rejected_by_replay']} other setting(s) that the scan had passed."
        )
    return sentences


def _of_comparison(summary: Summary) -> list[str]:
    policies, objective, agent = summary["policies"], summary["objective"], summary.get("agent")
    rivals = [name for name in policies if name != "optimal"] or ["optimal"]
    if objective is None:
        best = max(rivals, key=lambda name: policies[name]["return_mean"])
        verb = "ties for" if set(policies[best]["ties"]) & set(rivals) else "has"
        first = f"{best} {verb} the best return{' short of the optimum' * ('optimal' in set(policies) - {best})}: "
        first += number(policies[best]["return_mean"])
        if share := policies[best]["share_of_optimum"]:
            first += f", {share:.1%} of the optimum"
    elif passing := [name for name in rivals if final_metrics(policies[name])["meets_objective"]]:
        best = min(passing, key=lambda name: bill(policies[name]))
        first = f"{best} is the cheapest with {objective_text(objective)}: it {_cost(policies[best])}"
    else:
        keys = ("windows_missed", "{}_p{}_s".format(*lead(summary)))
        best = min(rivals, key=lambda name: [final_metrics(policies[name]).get(key, 0) for key in keys])
        first = f"No policy has {objective_text(objective)}; the nearest, {best}, {_cost(policies[best])}"
    sentences = [f"{first}{_against_reference(summary, best) if summary['reference'] == 'current' else ''}."]
    if objective is not None or summary["scored"]["per"] == "span":
        sentences += _waits(summary, policies[best]) + purchase_sentences(policies[best])
    ties = [name for name in policies[best]["ties"] if name in rivals] if objective is None else []
    if agent is not None and best != agent:
        sentences.append(f"The learned policy, {agent}, {'ties with' if agent in ties else 'loses to'} {best}.")
    if others := [name for name in ties if name != agent]:
        sentences.append(f"{best} ties with {', '.join(others)}: the difference is inside its 95% interval.")
    for system, tuning in summary["tuning"].items():
        if (
            final_metrics(tuning["fit"])["meets_objective"]
            and not final_metrics(policies[f"{system}_tuned"])["meets_objective"]
        ):
            sentences.append(f"{system}_tuned met the objective on the fit days, but misses it on {_days(summary)}.")
    return sentences


def _waits(summary: Summary, figures: Metrics) -> list[str]:
    found, objective, (first, rank) = final_metrics(figures), summary["objective"], lead(summary)
    text = "Its " + "; its ".join(
        f"p95 {LATENCIES[name]} is {latency(found, name, '{}_p95_s')} and its p99 is {latency(found, name, '{}_p99_s')}"
        for name in latencies(summary)
    )
    if "replayed_share" in found:
        share = found["replayed_share"]
        part = (
            "every request" if share == 1 else f"the worst hours and a sample of the rest, {share:.0%} of the requests"
        )
        text += f", in a replay of {part}"
    if "worst_hour_wait_s" not in found:
        return [f"{text}."]
    which = f"p{rank}" + f" {LATENCIES[first]}" * (len(latencies(summary)) > 1)
    text += f". The worst hour's {which} is {latency(found, first, 'worst_hour_{}_s')}"
    if objective is None:
        return [f"{text}."]
    text += f", and {missed(found, 'hours')} hours are over the limit"
    if objective["every_s"] not in (None, 3600):
        text += f", as are {missed(found, 'windows')} of the objective's windows"
    hint = " The objective covers the whole span; to hold it in every hour, add slo.every_s=3600."
    return [
        f"{text}." + hint * bool(objective["every_s"] is None and found["hours_missed"] and found["meets_objective"])
    ]


def _cost(figures: Metrics) -> str:
    found = final_metrics(figures)
    if (monthly := found["cost_per_30_days"]) is None:
        return f"costs {number(found['cost'])} an episode"
    return f"costs {number(monthly)} per 30 days" + " and runs out of budget" * bool(found["out_of_budget_share"])


def _against_reference(summary: Summary, name: str) -> str:
    """On what was optimised: the bill under an objective, and otherwise the return."""
    reference, policies = summary["reference"], summary["policies"]
    ours, theirs = policies[name], policies[reference]
    label = (
        "your current policy" if reference == "current" else "default " * (not reference.endswith("_tuned")) + reference
    )
    if name == reference or not (bill(theirs) and theirs["return_mean"]):
        return ""
    if summary["objective"] is not None:
        change, misses = bill(ours) / bill(theirs) - 1, not final_metrics(theirs)["meets_objective"]
        label += " (which misses the objective)" * misses
        return f", {abs(change):.1%} {'more' if change > 0 else 'less'} than {label}"
    if reference in ours["ties"]:
        return f", which ties with {label} in return"
    gain = ours["difference"]
    if summary["scored"]["per"] == "episode" or max(ours["return_mean"], theirs["return_mean"]) > 0:  # there is revenue
        return f", for a return {number(abs(gain))} {'above' if gain >= 0 else 'below'} that of {label}"
    change = abs(gain / theirs["return_mean"])
    return f", and in GPUs and waiting together {change:.1%} {'less' if gain >= 0 else 'more'} than {label}"


def _days(summary: Summary) -> str:
    return "the test days" if summary["scored"]["split"] == "test" else "all days, fit days included,"
