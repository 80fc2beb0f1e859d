"""A simulated vLLM fleet whose true values are known, and the samples that a Prometheus would have scraped of it."""

from dataclasses import dataclass

import numpy as np

START, SPAN_S = 1_767_225_600, 4 * 3600  # It starts at 2026-01-01T00:00:00Z.
OUTAGE, UNSCRAPED, EMPTY, BACKLOG = (7000, 8200), (3000, 4000), (12_000, 13_000), (5400, 5520)
TOKENS_IN, TOKENS_OUT, SIGMA, DURATION_S, HIT_RATE, GPUS, CACHE = 3000, 400, 0.6, 4.0, 0.35, 4, 16 * 9000
BOUNDS = {"tokens": [*np.outer([10, 100, 1000, 10_000], [1, 2, 5]).ravel()], "s": [0.3, 1, 2, 3, 5, 10, 20, 60, 240]}


@dataclass(frozen=True)
class Pod:
    name: str
    ready_s: float
    gone_s: float
    start_s: float
    scrape_s: int = 30
    prefix: str = ""  # Older releases of vLLM name the prefix cache's counters with "gpu_".
    restart_s: float = np.inf


PODS = [
    Pod("chat-7d9f-aaaaa", -20_000, EMPTY[0], 100, prefix="gpu_", restart_s=9500),
    Pod("chat-7d9f-bbbbb", 1000, 6000, 150, scrape_s=45),  # It is not scraped during UNSCRAPED.
    Pod("chat-0", 2000, 4500, 210),
    Pod("chat-0", 9000, 11_000, 120),  # A StatefulSet uses a name again.
    Pod("chat-5c4b-ccccc", 7500, 11_500, 180, scrape_s=15),  # It starts during the outage.
    Pod("chat-5c4b-ddddd", EMPTY[1], SPAN_S + 600, 240),
]


def ready_at(times):
    return np.array([(pod.ready_s <= times) & (times < pod.gone_s) for pod in PODS])


def requests():
    """Return each request's arrival, start and end, its pod and its tokens. A burst waits, and ends slowly."""
    rng, seconds = np.random.default_rng(0), np.arange(-600, SPAN_S + 600)
    in_burst = (BACKLOG[0] <= seconds) & (seconds < BACKLOG[1])
    rate = (6 + 3 * np.sin(seconds / 2000) + 20 * in_burst) * ready_at(seconds).any(0)
    arrival = np.sort(seconds.repeat(counts := rng.poisson(rate)) + rng.random(counts.sum()))
    pod = (ready_at(arrival) * rng.random((len(PODS), len(arrival)))).argmax(0)
    start = arrival + in_burst.repeat(counts) * rng.uniform(0, 400, len(arrival))
    sizes = rng.lognormal(-(SIGMA**2) / 2, SIGMA, (3, len(arrival))) * [[DURATION_S], [TOKENS_IN], [TOKENS_OUT]]
    return {"arrival": arrival, "start": start, "end": start + sizes[0], "pod": pod, "in": sizes[1], "out": sizes[2]}


def _pod_series(pod, own, times):
    """Yield each of vLLM's series as its name, its further labels and its values."""

    def total(weights, at="end"):
        running = np.append(0, np.cumsum((weights * np.ones(len(own[at])))[np.argsort(own[at])]))
        counted = running[np.searchsorted(np.sort(own[at]), [*times, pod.restart_s])]
        return counted[:-1] - counted[-1] * (times > pod.restart_s)

    def until(at):
        return np.searchsorted(np.sort(own[at]), times)

    yield "request_success_total", ',finished_reason="stop"', total(own["out"] < 600)
    yield "request_success_total", ',finished_reason="length"', total(own["out"] >= 600)
    yield "prompt_tokens_total", "", total(own["in"], "start")
    yield "generation_tokens_total", "", total(own["out"])
    yield f"{pod.prefix}prefix_cache_queries_total", "", total(own["in"], "start")
    yield f"{pod.prefix}prefix_cache_hits_total", "", total(HIT_RATE * own["in"], "start")
    yield "num_requests_running", "", until("start") - until("end")
    yield "num_requests_waiting", "", until("arrival") - until("start")
    for name, values, unit in (
        ("request_inference_time_seconds", own["end"] - own["start"], "s"),
        ("time_to_first_token_seconds", own["start"] - own["arrival"] + 0.5, "s"),
        ("request_prompt_tokens", own["in"], "tokens"),
    ):
        yield f"{name}_sum", "", total(values)
        yield f"{name}_count", "", total(1)
        for bound in [*BOUNDS[unit], np.inf]:
            yield f"{name}_bucket", f',le="{bound:.1f}"'.replace("inf", "+Inf"), total(values <= bound)


def _scrapes(first_s, last_s, every_s, *gaps):
    times = np.arange(max(-300, first_s), last_s, every_s)
    return times[~np.any([(low <= times) & (times < high) for low, high in (OUTAGE, *gaps)], 0)]


def open_metrics():
    lines, log, always = [], requests(), _scrapes(-300, SPAN_S + 600, 60)

    def add(series, times, values):
        lines.extend((time, f"{series} {value} {START + time}") for time, value in np.broadcast(times, values))

    for index, pod in enumerate(PODS):
        own = {key: values[log["pod"] == index] for key, values in log.items()}
        times = _scrapes(pod.ready_s + 3 + index, pod.gone_s, pod.scrape_s, *[UNSCRAPED] * (index == 1))
        where = f'namespace="chat",pod="{pod.name}"'
        for name, labels, values in _pod_series(pod, own, times):
            add(f'vllm:{name}{{{where},job="vllm",model_name="org/chat",engine="0"{labels}}}', times, values)
        add(f'vllm:cache_config_info{{{where},block_size="16",num_gpu_blocks="9000"}}', times, 1)
        created_s, where = pod.ready_s - pod.start_s, f'{where},uid="{index}"'
        times = _scrapes(created_s + 7, pod.gone_s, 60)
        add(f"kube_pod_created{{{where}}}", times, START + created_s)
        add(f"kube_pod_status_ready_time{{{where}}}", times[times > pod.ready_s], START + pod.ready_s)
        add(f'kube_pod_status_ready{{{where},condition="true"}}', times, 1 * (times > pod.ready_s))
        add(f'kube_pod_container_resource_limits{{{where},container="a",resource="nvidia_com_gpu"}}', times, GPUS)
        add(f'kube_pod_container_resource_limits{{{where},container="a",resource="cpu"}}', times, 12)
    add('kube_node_info{node="a"}', always, 1)
    add('kube_pod_created{namespace="chat",pod="chat-router"}', always, START - 1)
    add('kube_pod_status_ready_time{namespace="chat",pod="chat-router"}', always, START + 4)
    for model, rate in (("a", 5), ("b", 30)):
        add(
            f'vllm:request_success_total{{namespace="two",pod="{model}",model_name="{model}"}}',
            always,
            rate * (always + 300),
        )
    for job in ("pods", "services"):
        add(f'vllm:request_success_total{{namespace="twice",pod="a",job="{job}"}}', always, always + 300)
    for code, rate in (("200", 9), ("500", 1)):
        add(f'http_requests_total{{app="api",code="{code}"}}', always, rate * (always + 300))
    add('api_replicas{app="api"}', always, 3)
    return "".join(f"{line}\n" for _, line in sorted(lines, key=lambda each: each[0])) + "# EOF\n"
