"""Sentences on one policy's bill, latencies and purchases. Each takes its figures from one model."""

from gpusim.evaluation import final_metrics
from gpusim.report import wording
from gpusim.report.wording import Summary, bill, in_one_model, latencies, latency, missed, money, number, title_of

LEAST_CHARGE = 0.01  # A charge for unserved work is left to the table below this share of the bill.


def label(name: str) -> str:
    """Return the words for a policy that another is compared with."""
    return "your current policy" if name == "current" else name if name.endswith("_tuned") else f"default {name}"


def costs(summary: Summary, name: str, other: str) -> list[str]:
    """Give a policy's bill against that of `other`, which may be the same policy. Unserved work is stated apart."""
    both = in_one_model(summary, [name, other])
    ours, theirs = bill(both[name]), bill(both[other])
    text = f"On {wording.scored_days(summary)} it costs {money(summary, ours)}"
    if name != other and theirs:
        change = f"{wording.percent(abs(ours / theirs - 1))} {'more' if ours > theirs else 'less'} than"
        text += f", {change if ours != theirs else 'the same as'} the {number(theirs)} of {label(other)}"
    found = [f"{text}, in {wording.model_of(both[name])}."]
    for each, metrics in both.items():
        subject = "It" if each == name else label(each).capitalize()
        if metrics["out_of_budget_share"] and summary["scored"]["per"] == "span":
            found.append(f"{subject} runs out of budget.")
        if (charge := wording.unserved_charge(summary, metrics)) > LEAST_CHARGE * bill(metrics):
            found.append(
                f"{subject} leaves work unserved. The charge for that, {money(summary, charge)}, is in no bill."
            )
    return found + (returns(summary, name, other) if summary["objective"] is None else [])


def returns(summary: Summary, name: str, reference: str) -> list[str]:
    """Compare a policy with the reference in the return, which is what counts where there is no SLO."""
    if name == reference:
        return []
    metrics, text = summary["policies"][name], "Its return, which prices waiting too,"
    if reference in metrics["ties"]:
        return [f"{text} ties with that of {label(reference)}."]
    gain, scored = metrics["difference"], summary["scored"]
    span = f"over {wording.duration(scored['span_s'])}" if scored["per"] == "span" else "an episode"
    return [f"{text} is {number(abs(gain))} {'above' if gain >= 0 else 'below'} that of {label(reference)}, {span}."]


def waits(summary: Summary, name: str) -> list[str]:
    """Give the percentiles of each latency. A second sentence gives the worst hour, if hours were tallied."""
    found, slo = final_metrics(summary["policies"][name]), summary["objective"]
    text = "Its " + "; its ".join(
        f"p95 {title_of(each)} is {latency(found, each, '{}_p95_s')} and its p99 is {latency(found, each, '{}_p99_s')}"
        for each in latencies(summary)
    )
    if "replayed_share" in found:
        sample = f"the worst hours and a sample of the rest, {found['replayed_share']:.0%} of the requests"
        text += f", in an event simulation of {'every request' if found['replayed_share'] == 1 else sample}"
    if "worst_hour_wait_s" not in found:
        return [f"{text}."]
    worst = latency(found, wording.lead(summary)[0], "worst_hour_{}_s")
    hours = f"The worst hour's {wording.lead_text(summary)} is {worst}"
    if slo is not None:
        hours += f", and {missed(found, 'hours')} hours are over the limit"
        if slo["every_s"] not in (None, 3600):
            hours += f", as are {missed(found, 'windows')} of the SLO's windows"
        if slo["every_s"] is None and found["hours_missed"] and found["meets_objective"]:
            hours += ". To hold the SLO in every hour, add slo.every_s=3600"
    return [f"{text}.", f"{hours}."]


def purchases(summary: Summary, name: str) -> list[str]:
    metrics, found = summary["policies"][name], in_one_model(summary, [name])[name]
    sentences = []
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
    if chosen := metrics.get("purchase"):
        keys = " ".join(f"env.{key}={value:g}" for key, value in chosen.items())
        sentences.append(f"The purchase was chosen for it on the fit days: {keys}.")
    return sentences
