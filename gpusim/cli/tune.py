"""`gpusim tune`"""

from gpusim.autoscalers.manifests import DEFAULT_WORKLOAD, write_manifest
from gpusim.cli import folders
from gpusim.cli.lineup import RULES, TUNED, Lineup
from gpusim.cli.results import evaluate, publish
from gpusim.errors import GpusimError
from gpusim.evaluation.problem import Problem
from gpusim.files import write_text
from gpusim.settings.run import RunSettings
from gpusim.tuning.stress import stress

DEPLOYABLE = ("hpa", "keda", "kpa", "ray_serve", "static")


def run(settings: RunSettings) -> None:
    folders.check_is_free(settings)
    listed = (*DEPLOYABLE, "predictive") if settings.policies is None else settings.policies
    systems = [name.removesuffix(TUNED) for name in listed]
    if not systems or not set(systems) <= set(RULES):
        raise GpusimError(f"only rules can be tuned; list policies= from {', '.join(RULES)}")
    lineup = Lineup(Problem.of(settings))
    untuned = [name for name in systems if name not in ("static", "queue")]  # those two have no default to show
    names = (*(["current"] if lineup.current else []), *untuned, *(name + TUNED for name in systems))
    lineup.check(names)
    out = folders.create(settings, "tune")

    summary, scores = evaluate(lineup, names, {})
    workload = lineup.current.workload if lineup.current else DEFAULT_WORKLOAD
    for name, tuned in lineup.tuned.items():
        write_text(out / f"{name}.yaml", write_manifest(tuned.rule, lineup.params, workload))
    # The choice between systems is made on the fit part too, so the test part stays a test.
    winner = min([name for name in systems if name in DEPLOYABLE] or systems, key=lambda name: lineup.tuned[name].rank)
    summary["recommended"] = {
        "policy": winner + TUNED,
        "system": winner,
        "file": f"{winner}.yaml",
        "yaml": (out / f"{winner}.yaml").read_text(),
        "stress": stress(lineup.problem, lineup.tuned[winner].rule),
    }
    publish(out, lineup, summary, scores, {})
