"""Whether any fleet can meet an SLO: no request is served faster than on a replica of its own."""

import numpy as np

from gpusim.evaluation.problem import Problem
from gpusim.evaluation.slo import SloTarget, window_steps
from gpusim.settings.run import LATENCIES

_CAUSES = {"ttft": "the prompt and the first token take", "tpot": "each token takes"}


def why_impossible(problem: Problem) -> str | None:
    """Return why no fleet can meet the SLO on the fit part, if none can."""
    alone_s = problem.spec.scoring.alone_s
    for target in problem.slo:
        if target.latency in alone_s:
            least_s, where = _least_limit_s(problem, target, alone_s[target.latency])
            if least_s > target.limit_s:
                key, share = f"slo.p{100 * target.quantile:.0f}_{target.latency}_s", 1 - target.quantile
                return (
                    f"no fleet size can meet {key}={target.limit_s:g}: for {share:.0%} of the requests{where}, "
                    f"{_CAUSES[target.latency]} {least_s:.3g} s or more even on an idle replica; raise that "
                    f"{LATENCIES[target.latency]} limit well above this, or choose a faster env.profile"
                )
    return None


def _least_limit_s(problem: Problem, target: SloTarget, alone_s: np.ndarray) -> tuple[float, str]:
    """Return the least limit that can be met, in the windows that a search sees. A warm-up is not judged."""
    assert problem.spec.timeline is not None
    if (log := problem.spec.timeline.log) is None:
        return _quantile(alone_s, target.quantile), ""
    fit = problem.fit
    assert fit.origins is not None
    first = int(fit.origins.min()) + fit.warm_up
    rows = np.flatnonzero((first <= log.times[: log.fit_rows]) & (log.copies[: log.fit_rows] > 0))
    if not len(rows):
        return 0.0, ""
    length = window_steps(target.window_s, problem.spec.model.step_s, fit.steps * fit.draws)
    windows = np.split(rows, np.flatnonzero(np.diff((log.times[rows] - first) // length)) + 1)
    least_s = np.array([_quantile(alone_s[each], target.quantile) for each in windows])
    return _quantile(least_s, 1 - target.miss_share), " in some windows" * (len(windows) > 1)


def _quantile(values: np.ndarray, share: float) -> float:
    return float(np.quantile(values, share, method="inverted_cdf"))
