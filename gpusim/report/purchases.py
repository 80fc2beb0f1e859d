"""The bill by kind of purchase, as a table and in sentences."""

from gpusim.evaluation import Metrics, final_metrics
from gpusim.report.wording import Summary, duration, number


def purchase_rows(summary: Summary) -> list[list[str]]:
    """A header, then a row for each policy. Empty if every GPU is on demand."""
    found = {name: final_metrics(figures) for name, figures in summary["policies"].items()}
    reserves, has_spot = (any(each.get(key) for each in found.values()) for key in ("reserved_gpus", "spot_gpu_hours"))
    if not (reserves or has_spot):
        return []
    columns = [
        ("reserved GPUs", reserves, lambda p: f"{p['reserved_gpus']:,.0f}"),
        ("used", reserves, lambda p: f"{p['reserved_use']:.0%}" if p["reserved_gpus"] else ""),
        ("reserved", reserves, lambda p: number(p["reserved_cost"])),
        ("spot", has_spot, lambda p: number(p["spot_cost"])),
        ("on demand", True, lambda p: number(p["on_demand_cost"])),
        ("in all", True, lambda p: number(p["cost"])),
        ("preemptions", has_spot, lambda p: number(p["preemptions"])),
        (
            "from",
            any("replayed_share" in p for p in found.values()),
            lambda p: "replay" if "replayed_share" in p else "scan",
        ),
    ]
    shown = [(title, cell) for title, wanted, cell in columns if wanted]
    header = [f"bill for {duration(summary['scored']['span_s'])}", *(title for title, _ in shown)]
    rows = [[name, *(cell(figures) for _, cell in shown)] for name, figures in found.items()]
    return [header, *rows]


def purchase_sentences(figures: Metrics) -> list[str]:
    found, sentences, chosen = final_metrics(figures), [], figures.get("purchase") or {}
    if found.get("reserved_gpus"):
        fall = figures["reserved_safe_fall"]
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
