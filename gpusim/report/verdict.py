"""What the figures amount to, in sentences. The first is the recommendation."""

from typing import Any

from gpusim.report.table import number

Summary = dict[str, Any]


def with_verdict(summary: Summary) -> Summary:
    sentences = _of_tuning(summary) if "recommended" in summary else _of_comparison(summary)
    for system, tuning in summary["tuning"].items():
        scored = summary["policies"][f"{system}_tuned"]
        if tuning["fit"]["meets_objective"] and not scored["meets_objective"]:
            sentences.append(
                f"{system}_tuned met the objective on the fit days (p95 {_seconds(tuning['fit'])}) but misses it on "
                f"{_days(summary)} (p95 {_seconds(scored)})."
            )
    return summary | {"verdict": sentences}


def _of_tuning(summary: Summary) -> list[str]:
    choice, objective, policies = summary["recommended"], summary["objective_p95_wait_s"], summary["policies"]
    figures, misses_fit = policies[choice["policy"]], choice["fit"]["meets_objective"] is False
    is_current = choice["policy"] == "current"
    what = "your current policy" if is_current else f"{choice['system']} with the settings in {choice['file']}"
    outcome = f"on {_days(summary)} it {_outcome(figures)}{_against_reference(summary, choice['policy'])}"
    if misses_fit:
        first = f"No setting met a p95 wait of {objective:g} s on the fit days; the nearest is {what}: {outcome}."
    elif figures["meets_objective"] is False:
        first = (
            f"The cheapest choice on the fit days is {what}, but it misses the {objective:g} s objective: {outcome}."
        )
    elif is_current:
        first = f"Keep your current policy, which no tuned setting beat on the fit days: {outcome}."
    else:
        first = f"Run {what}: {outcome}."
    sentences, passing = [first], [name for name, each in policies.items() if each["meets_objective"]]
    cheapest = min(passing, key=lambda name: _bill(policies[name]), default=None)
    if cheapest and (not figures["meets_objective"] or _bill(policies[cheapest]) < 0.98 * _bill(figures)):
        sentences.append(f"In hindsight, the cheapest that meets the objective on {_days(summary)} is {cheapest}.")
    for case, stressed in choice["stress"].items():
        misses = ", and misses the objective" if stressed["meets_objective"] is False else ""
        sentences.append(f"With {case}, {choice['policy']} {_outcome(stressed)}{misses}.")
    return sentences


def _of_comparison(summary: Summary) -> list[str]:
    policies, objective, agent = summary["policies"], summary["objective_p95_wait_s"], summary.get("agent")
    rivals = [name for name in policies if name != "optimal"] or ["optimal"]
    if objective is None:
        best = max(rivals, key=lambda name: policies[name]["return_mean"])
        verb = "ties for" if set(policies[best]["ties"]) & set(rivals) else "has"
        first = f"{best} {verb} the best return{' short of the optimum' * ('optimal' in set(policies) - {best})}: "
        first += number(policies[best]["return_mean"])
        if share := policies[best]["share_of_optimum"]:
            first += f", {share:.1%} of the optimum"
    elif passing := [name for name in rivals if policies[name]["meets_objective"]]:
        best = min(passing, key=lambda name: _bill(policies[name]))
        first = f"{best} is the cheapest with a p95 wait within {objective:g} s: it {_outcome(policies[best])}"
    else:
        best = min(rivals, key=lambda name: policies[name]["wait_p95_s"])
        first = f"No policy meets a p95 wait of {objective:g} s; the nearest, {best}, {_outcome(policies[best])}"
    sentences = [f"{first}{_against_reference(summary, best) if summary['reference'] == 'current' else ''}."]
    ties = [name for name in policies[best]["ties"] if name in rivals] if objective is None else []
    if agent is not None and best != agent:
        sentences.append(f"The learned policy, {agent}, {'ties with' if agent in ties else 'loses to'} {best}.")
    if others := [name for name in ties if name != agent]:
        sentences.append(f"{best} ties with {', '.join(others)}: the difference is inside its 95% interval.")
    return sentences


def _outcome(figures: dict[str, Any]) -> str:
    monthly = figures["cost_per_30_days"]
    cost = f"{number(figures['cost'])} an episode" if monthly is None else f"{number(monthly)} per 30 days"
    broke = ", and runs out of budget" if monthly is not None and figures["out_of_budget_share"] else ""
    return f"costs {cost} with a p95 wait of {_seconds(figures)}{broke}"


def _against_reference(summary: Summary, name: str) -> str:
    """On what was optimised: the bill under an objective, and otherwise the return."""
    reference, policies = summary["reference"], summary["policies"]
    ours, theirs = policies[name], policies[reference]
    label = "your current policy" if reference == "current" else f"default {reference}"
    if name == reference or not (_bill(theirs) and theirs["return_mean"]):
        return ""
    if summary["objective_p95_wait_s"] is not None:
        change, misses = (
            _bill(ours) / _bill(theirs) - 1,
            "" if theirs["meets_objective"] else " (which misses the objective)",
        )
        return f", {abs(change):.1%} {'more' if change > 0 else 'less'} than {label}{misses}"
    if reference in ours["ties"]:
        return f", which ties with {label} in return"
    gain = ours["difference"]
    if summary["scored"]["per"] == "episode" or max(ours["return_mean"], theirs["return_mean"]) > 0:  # there is revenue
        return f", for a return {number(abs(gain))} {'above' if gain >= 0 else 'below'} that of {label}"
    change = abs(gain / theirs["return_mean"])
    return f", {change:.1%} {'less' if gain >= 0 else 'more'} in GPUs and waiting together than {label}"


def _bill(figures: dict[str, Any]) -> float:
    return float(figures["cost"] + (figures["unserved_cost"] or 0))


def _seconds(figures: dict[str, Any]) -> str:
    return f"{number(figures['wait_p95_s'])} s"


def _days(summary: Summary) -> str:
    return "the test days" if summary["scored"]["split"] == "test" else "all days, fit days included,"
