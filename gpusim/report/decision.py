"""The decision that `tune` comes to, in the parts that the terminal, the page and the verdict share."""

import math
from typing import Literal, NamedTuple

from gpusim.evaluation import final_metrics
from gpusim.report import sentences, wording
from gpusim.report.offers import Offer, offers
from gpusim.report.wording import Summary, bill, input_name, input_range, input_value, meets, money, scored_days

Action = Literal["change", "keep", "wait"]  # With `wait`, nothing is to be deployed.
TERMINAL_OFFERS = 3


class Decision(NamedTuple):
    action: Action
    headline: str
    attention: list[str]
    facts: dict[str, list[str]]  # the sentences under each title
    offers: list[Offer]
    limits: list[str]  # These say which input matters most, and where the settings break.
    evidence: list[str]

    def sentences(self) -> list[str]:
        facts = [sentence for each in self.facts.values() for sentence in each]
        offered = [f"{offer.change} would {offer.gain}. {offer.price}" for offer in self.offers]
        return [self.headline, *self.attention, *facts, *offered, *self.limits, *self.evidence]

    def as_text(self, diff: str | None) -> str:
        """Return the lines for a terminal, with one for each part of the diff. The evidence is left to the page."""
        changes = [f"{place}: {', '.join(lines)}" for place, lines in hunks(diff) if self.action == "change"]
        offered = " ".join(f"{offer.change} would {offer.gain}." for offer in self.offers[:TERMINAL_OFFERS])
        rows = {"Change": changes} | {title: [" ".join(each)] for title, each in self.facts.items()}
        rows |= {"Also": [offered] * bool(offered)}
        lines = [f"{title * (not at):12}{line}" for title, each in rows.items() for at, line in enumerate(each)]
        return "\n".join([self.headline, *self.attention, *lines])


def hunks(diff: str | None) -> list[tuple[str, list[str]]]:
    """Return each place that a diff changes, with its lines. The names of the two files are left out."""
    found: list[tuple[str, list[str]]] = []
    for line in (diff or "").splitlines()[2:]:
        if line.startswith("@@"):
            found.append((line.strip("@ "), []))
        else:
            found = found or [("the file", [])]
            found[-1][1].append(f"{line[:1]} {line[1:].strip()}")
    return found


def decide(summary: Summary) -> Decision:
    choice, slo = summary["recommended"], summary["objective"]
    name = choice["policy"]
    action, headline, attention = _conclusion(summary)
    waits, outcome = sentences.waits(summary, name), []
    if slo is not None:
        found = final_metrics(summary["policies"][name])
        verb = "meets" if found["meets_objective"] else "misses"
        outcome = [f"It {verb} the SLO, {wording.slo_text(slo)}, on {scored_days(summary)}."]
        outcome += [waits.pop()] if found.get("hours_missed") and len(waits) > 1 else []
    facts = {
        "Bill": sentences.costs(summary, name, summary["reference"]),
        "Purchase": sentences.purchases(summary, name),
        "SLO": outcome,
        "Confidence": _confidence(summary),
        "Assumed": _assumed(summary),
        "Roll back": _roll_back(summary) if action == "change" else [],
    }
    if rejected := choice["rejected_by_replay"]:
        waits.append(f"The event simulation rejected {rejected} other setting(s) that the fluid model had passed.")
    waits[0] = f"For the recommendation, {waits[0].replace('Its', 'the', 1).replace(' its ', ' the ')}"
    facts = {title: each for title, each in facts.items() if each}
    return Decision(action, headline, attention + _doubts(summary), facts, offers(summary), _limits(summary), waits)


def _conclusion(summary: Summary) -> tuple[Action, str, list[str]]:
    """Return what to do, the sentence that says so, and what the reader must know beside it."""
    choice = summary["recommended"]
    name, saving = choice["policy"], choice["best_saving_on_fit_days"]
    system = name.removesuffix("_tuned").replace("keda_on_", "keda on ")
    what = "your current policy" if name == "current" else f"{system} with the settings in {choice['file']}"
    if meets(choice["fit"]) is False:
        fix = "Raise env.max_gpus or the autoscaler's upper limit, or relax the SLO."
        return "wait", "No setting met the SLO on the fit days, so deploy nothing.", [fix, f"The nearest is {what}."]
    if meets(summary["policies"][name]) is False:
        fix = "Tune again on days that include such traffic, or with a larger tune.margin."
        days = scored_days(summary)
        return "wait", f"Deploy nothing yet: {what} met the SLO on the fit days, but misses it on {days}.", [fix]
    if summary["scored"]["is_too_short"]:
        span = wording.duration(summary["scored"]["span_s"])
        fails = summary["reference"] == "current" and meets(summary["policies"]["current"]) is False
        found = ["Your current policy misses the SLO there."] * fails + [f"The best is {what}."]
        return "wait", f"Only {span} was scored, too little to act on.", found
    if name == "current":
        reason = "no tuned setting beat it on the fit days"
        if saving and saving > 0:
            of = "the bill" if summary["objective"] else "the return"
            reason = f"the best edit gains only {saving:.1%} of {of} on the fit days, less than tune.min_saving"
        return "keep", f"Keep {what}: {reason}.", []
    reference, why = summary["reference"], []
    both = wording.in_one_model(summary, [name, reference])
    saved, other = bill(both[reference]) - bill(both[name]), sentences.label(reference)
    if meets(summary["policies"][reference]) is False:
        other += ", which misses the SLO"
    elif reference == "current" and saving is None:
        why = ["Your current policy is not safe to keep: it misses the SLO on the fit days, or in too many worlds."]
    step = f"Apply the tuned {choice['file']}" if choice["diff"] else f"Run {what}"
    if name == reference:
        return "change", f"Run {what}, for {money(summary, bill(both[name]))}.", why
    gain = f"saves {money(summary, saved)} against" if saved > 0 else f"adds {money(summary, -saved)} to the bill of"
    return "change", f"{step}: it {gain if saved else 'costs the same as'} {other}.", why


def _doubts(summary: Summary) -> list[str]:
    choice = summary["recommended"]
    if not choice["worlds"] or not meets(choice["fit"]):
        return []
    wanted, count = choice["worlds"]["wanted"], len(choice["worlds"]["holds"])
    if choice["confidence"] >= wanted - 2 * math.sqrt(wanted * (1 - wanted) / count):  # Chance explains that much.
        return []
    return [f"The confidence is only {choice['confidence']:.0%}, below the {wanted:.0%} wanted."]


def _confidence(summary: Summary) -> list[str]:
    choice = summary["recommended"]
    if summary["objective"] is None:
        return ["There is no SLO, so no limit on latency is held. Add one under slo. to get a confidence."]
    if not choice["worlds"]:
        return ["It was tried on no other fleet than the one described, since tune.margin is 0."]
    holds = choice["worlds"]["holds"]
    fleets = f"{sum(holds)} of {len(holds)} possible fleets that the search did not see"
    return [f"It is {choice['confidence']:.0%}: the SLO holds in {fleets}."]


def _assumed(summary: Summary) -> list[str]:
    choice = summary["recommended"]
    parts = [
        f"{key} is {input_value(key, each['value'])}"
        + f" (tried from {input_range(key, each)})" * bool(choice["worlds"])
        for key, each in choice["assumed"].items()
    ]
    if (price := choice.get("assumed_gpu_hour_price")) is not None:
        parts.append(f"env.gpu_hour_price is {price:g}")
    return [f"{'; '.join(parts)}."] if parts else []


def _roll_back(summary: Summary) -> list[str]:
    choice = summary["recommended"]
    if choice["rollback"] is None:
        return ["Save what runs today before you apply the file, or tune with current=FILE, which keeps a copy."]
    is_added = choice["diff"] is None and choice["system"] != "static"
    return [
        f"To go back, {'remove the new autoscaler and ' * is_added}apply {choice['rollback']}, a copy of your file."
    ]


def _limits(summary: Summary) -> list[str]:
    choice, found = summary["recommended"], []
    if not meets(choice["fit"]) or not (sensitivity := choice["sensitivity"]):
        return []
    if key := sensitivity["matters_most"]:
        at = sensitivity["breaks_at"][key]
        breaks = (
            "alone it breaks the SLO at no value tried" if at is None else f"the SLO breaks at {input_value(key, at)}"
        )
        found.append(f"The input that matters most is {input_name(key)}, and {breaks}.")
    margin = choice["margin"]
    days = " as a whole, though not on the worse half of them," * (
        margin["holds"] and not margin["holds_on_worse_days"]
    )
    verb = "also meets" if margin["holds"] else "misses"
    found.append(f"On the fit days{days} it {verb} the SLO with {100 * margin['share']:g}% less capacity.")
    if (extra := margin["extra_cost"]) is not None:
        price = f"{wording.percent(extra)} more than" if extra >= 5e-4 else "no more than"
        found.append(f"There it costs {price} the cheapest setting with no margin.")
    return found
