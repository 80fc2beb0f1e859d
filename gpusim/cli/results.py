"""Score a lineup, and leave the summary, the report and the table."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from gpusim.cli.lineup import Lineup
from gpusim.evaluation.scores import Score
from gpusim.files import write_text
from gpusim.optimum.bound import hindsight_bound
from gpusim.policy import Policy
from gpusim.report.page import results_page
from gpusim.report.summary import summarise
from gpusim.report.table import as_text
from gpusim.report.verdict import verdict
from gpusim.settings.rules import Rule


def evaluate(lineup: Lineup, names: Sequence[str], given: dict[str, Policy]) -> tuple[dict[str, Any], dict[str, Score]]:
    """Differences are from the user's current policy, or else from the first."""
    scenario, entries = lineup.problem.scored, dict[str, Rule | Policy](given)
    with tqdm(
        total=len(names) + 1, leave=False, disable=None, bar_format="{desc} {n}/{total} |{bar}| {elapsed}"
    ) as bar:
        for name in names:
            bar.set_description_str(f"preparing {name}")
            entries[name] = lineup.entry(name)
            bar.update()
        bar.set_description_str("scoring")
        scores, bound = lineup.score(entries), None
        if not scenario.params.is_classic:
            bound = float(
                hindsight_bound(scenario.params, scenario.offered_work, scenario.arrivals, scenario.warm_up).mean()
            )
    summary = summarise(
        scenario, scores, lineup.optimum, bound, "current" if "current" in scores else next(iter(scores))
    )
    for name, entry in entries.items():
        summary["policies"][name]["settings"] = dataclasses.asdict(entry) if isinstance(entry, Rule) else None
    summary["scored"]["split"] = lineup.settings.split
    summary["objective_p95_wait_s"] = lineup.settings.slo.p95_wait_s
    summary["tuning"] = {
        name: {"tried": tuned.tried, "fit": tuned.fit, "frontier": tuned.frontier}
        for name, tuned in lineup.tuned.items()
    }
    return summary | {"warnings": lineup.notes}, scores


def publish(
    out: Path, lineup: Lineup, summary: dict[str, Any], scores: dict[str, Score], curves: dict[str, Any]
) -> None:
    summary = summary | {"verdict": verdict(summary)}
    write_text(out / "summary.json", json.dumps(summary, indent=2, allow_nan=False) + "\n")
    timelines = {name: score.timeline for name, score in scores.items()}
    write_text(out / "report.html", results_page(summary, timelines, curves, lineup.settings))
    print(as_text(summary), "", *summary["verdict"], f"Report: {out / 'report.html'}", sep="\n")
