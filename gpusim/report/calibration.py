"""The sentences and charts that show how well a serving profile predicts held-out measurements."""

from typing import Any

import numpy as np

from gpusim.report.charts import COLOURS, Figure

METRICS = {"tpot_s": ("TPOT", "s"), "ttft_s": ("TTFT", "s"), "completed_per_s": ("saturated throughput", "requests/s")}


def calibration_verdict(about: dict[str, Any]) -> list[str]:
    errors = [
        f"{each['median']:.1%} in {METRICS[name][0]} (at worst {each['worst']:.0%}, of {each['points']})"
        for name, each in about["held_out_error"].items()
    ]
    if not errors:
        return ["No run is below saturation, so the error is not known."]
    scope = ["Latencies are scored up to 7/8 of saturation. Beyond that, the error is larger."] * ("runs" in about)
    return [f"With {about['held_out']} held out, the median error is {', '.join(errors)}.", *scope]


def fit_chart(name: str, measured: np.ndarray, predicted: np.ndarray) -> Figure:
    """Draw predicted against measured values. A perfect fit lies on the diagonal."""
    title, unit = METRICS[name]
    ends = [float(pick(np.append(measured, predicted))) for pick in (np.min, np.max)]
    points = {
        "x": measured.tolist(),
        "y": predicted.tolist(),
        "hovertemplate": "%{x:.3~g}, predicted %{y:.3~g}<extra></extra>",
    }
    return {
        "data": [
            {"x": ends, "y": ends, "mode": "lines", "line": {"color": COLOURS[-1], "width": 1}, "hoverinfo": "skip"},
            points | {"mode": "markers", "marker": {"color": COLOURS[0], "opacity": 0.7}},
        ],
        "layout": {
            "xaxis": {"type": "log", "title": {"text": f"measured {title}, {unit}"}},
            "yaxis": {"type": "log", "title": {"text": f"predicted {title}, {unit}"}},
            "showlegend": False,
            "height": 380,
            "margin": {"t": 20},
        },
    }
