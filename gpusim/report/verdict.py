"""The verdict, which says in sentences what the metrics amount to. Its first sentence is the conclusion."""

from gpusim.report import sentences
from gpusim.report.decision import decide
from gpusim.report.services import services_verdict
from gpusim.report.wording import Summary, bill, in_one_model, lead, meets, number, scored_days, slo_text


def with_verdict(summary: Summary) -> Summary:
    if "services" in summary:
        return summary | {"verdict": services_verdict(summary)}
    return summary | {"verdict": decide(summary).sentences() if "recommended" in summary else _of_comparison(summary)}


def misses(summary: Summary) -> list[str]:
    """Return the policies that miss the SLO. Of `tune` only the recommendation counts, and on the fit days too."""
    policies = summary["policies"]
    if "services" in summary:
        return [name for name, metrics in policies.items() if metrics["services_missed"]]
    if choice := summary.get("recommended"):
        return [choice["policy"]] * (False in (meets(choice["fit"]), meets(policies[choice["policy"]])))
    return [name for name, metrics in policies.items() if meets(metrics) is False]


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
    elif passing := in_one_model(summary, [name for name in rivals if meets(policies[name])]):
        best = min(passing, key=lambda name: bill(passing[name]))
        first = f"{best} is the cheapest with {slo_text(slo)}"
    else:
        keys, alike = ("windows_missed", "{}_p{}_s".format(*lead(summary))), in_one_model(summary, rivals)
        best = min(rivals, key=lambda name: [alike[name].get(key, 0) for key in keys])
        first = f"No policy has {slo_text(slo)}; the nearest is {best}"
    found, has_current = [f"{first}."], summary["reference"] == "current"
    for system, tuning in summary["tuning"].items():
        if meets(tuning["fit"]) and not meets(policies[f"{system}_tuned"]):
            found.append(f"{system}_tuned met the SLO on the fit days, but misses it on {scored_days(summary)}.")
    if slo is not None or summary["scored"]["per"] == "span":
        found += sentences.costs(summary, best, "current" if has_current else best)
        found += sentences.waits(summary, best) + sentences.purchases(summary, best)
    elif has_current:
        found += sentences.returns(summary, best, "current")
    ties = [name for name in policies[best]["ties"] if name in rivals] if slo is None else []
    if agent is not None and best != agent:
        found.append(f"The learned policy, {agent}, {'ties with' if agent in ties else 'loses to'} {best}.")
    if others := [name for name in ties if name != agent]:
        found.append(f"{best} ties with {', '.join(others)}: the difference is inside its 95% interval.")
    return found
