"""Measure the event simulation's requests a second under HPA, with the time to draw them and to tally them."""

import statistics
import time

from gpusim.autoscalers.catalogue import build
from gpusim.commands.config import compose
from gpusim.commands.inputs import inputs_of
from gpusim.evaluation.events import simulate_events
from gpusim.evaluation.problem import Problem, SpanProblem

LOAD = ["env=inference", "workload=bursts", "workload.durations=lognormal", "workload.days=1", "split=all"]
LOAD += ["slo.p95_wait_s=5", "eval.draws=1", "device=cpu", "compile=true"]
RATES, ROUTINGS, ROUNDS = (10, 100, 300), ("shared", "least_busy", "random"), 5


def main() -> None:
    print(f"| Requests a second | {' | '.join(ROUTINGS)} |\n|---|---|---|---|")
    for rate in RATES:
        problem, cells = Problem.of(compose([*LOAD, f"env.job_arrival_rate={rate}"])), []
        assert isinstance(problem, SpanProblem)
        policy = build([inputs_of(problem).resolved(problem.settings.rules.hpa)], problem.spec)
        requests = problem.scored.first_draw_counts.sum()
        for routing in ROUTINGS:
            span, seconds = problem.variant(eval={"routing": routing}).scored, []
            for _ in range(1 + ROUNDS):  # The first round compiles.
                started = time.perf_counter()
                simulate_events(span, policy, problem.settings.eval)
                seconds.append(time.perf_counter() - started)
            cells.append(f"{requests / statistics.median(seconds[1:]) / 1e6:.1f}")
        print(f"| {rate} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
