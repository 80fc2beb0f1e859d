"""This module holds the PromQL for vLLM's and kube-state-metrics' series, and puts a selector into it as plain text."""

import json
import re
from collections.abc import Iterable

from gpusim.common.errors import GpusimError

_STRING = r"""(?:"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*'|`[^`]*`)"""
_MATCHER = re.compile(rf"\s*([a-zA-Z_]\w*)\s*(=~|!~|!=|=)\s*({_STRING})\s*(?:,|\Z)", re.ASCII)
_BARE_COUNTER = re.compile(rf"\s*[a-zA-Z_:][\w:]*_(total|count)\s*(\$selector|\{{({_STRING}|[^\"'`{{}}])*\}})?\s*")


def _rates(*names: str) -> str:
    """Return each process's rate under the first name that it exports. A release may export an old name too."""
    return " or ".join(f"rate(vllm:{name}$selector[$window])" for name in names)


def _p95(*names: str) -> str:
    return f"histogram_quantile(0.95, sum by (le) ({_rates(*(f'{name}_seconds_bucket' for name in names))}))"


def _of_pods(name: str) -> str:
    return f"min by (namespace, pod, uid) (min_over_time({name}$selector[$window]))"


# The first keys are those of `pull.queries`. A bare counter is read for each process.
VLLM = {
    "requests": "vllm:request_success_total$selector",
    "tokens_in": "vllm:prompt_tokens_total$selector",
    "tokens_out": "vllm:generation_tokens_total$selector",
    "duration_s": f"sum({_rates('request_inference_time_seconds_sum')})"
    f" / sum({_rates('request_inference_time_seconds_count')})",
    "queue": "sum(vllm:num_requests_waiting$selector)",
    "latency_s": _p95("time_to_first_token"),
    "prefix_hit_rate": f"sum({_rates('prefix_cache_hits_total', 'gpu_prefix_cache_hits_total')})"
    f" / sum({_rates('prefix_cache_queries_total', 'gpu_prefix_cache_queries_total')})",
    "tpot_s": _p95("request_time_per_output_token", "inter_token_latency", "time_per_output_token"),
    "running": "vllm:num_requests_running$selector",
    "waiting": "vllm:num_requests_waiting$selector",
    "cache_config": "last_over_time(vllm:cache_config_info$selector[$window])",
    "tokens_in_buckets": f"sum by (le) ({_rates('request_prompt_tokens_bucket')})",
    "tokens_out_buckets": f"sum by (le) ({_rates('request_generation_tokens_bucket')})",
    "duration_buckets": f"sum by (le) ({_rates('request_inference_time_seconds_bucket')})",
}
# These take the selector of the fleet's pods. An old pod's time of readiness may be that of a restart.
KUBERNETES = {
    "start_s": f"{_of_pods('kube_pod_status_ready_time')} - ({_of_pods('kube_pod_created')} > time() - 7200)",
    "gpus": "sum by (namespace, pod) (max by (namespace, pod, container, resource) "
    "(max_over_time(kube_pod_container_resource_limits$selector[$window])))",
    "ready_pods": "sum(last_over_time(kube_pod_status_ready$selector[$window]))"
    " or 0 * count(last_over_time(kube_node_info[$window]))",
}
# These take the selector of the fleet's Deployment or StatefulSet, and are given for each of the two kinds.
WORKLOAD = {
    name: {
        kind: f"max by (cluster, namespace, {kind}) (last_over_time(kube_{kind}_{series}$selector[$window]))"
        for kind, series in (("deployment", of_deployment), ("statefulset", of_statefulset))
    }
    for name, of_deployment, of_statefulset in (
        ("replicas", "spec_replicas", "replicas"),
        ("ready_replicas", "status_replicas_ready", "status_replicas_ready"),
    )
}
FAILED_SCRAPES = "up$selector == 0"


def matchers_of(selector: str, key: str = "pull.selector") -> list[str]:
    """Split a selector into its matchers. Anything else is refused, so a selector cannot change a query."""
    text, found, at = selector.strip(), [], 0
    text = text[1:-1].strip() if text.startswith("{") and text.endswith("}") else text
    while at < len(text):
        if not (matcher := _MATCHER.match(text, at)) or matcher[1] == "__name__":
            example = f"""'{key}={{namespace="chat"}}'"""
            raise GpusimError(f"{key} takes only labels with quoted values; write it like {example}, with both quotes")
        found.append("".join(matcher.groups()))
        at = matcher.end()
    return found


def namespace_of(matchers: list[str]) -> str | None:
    """Return the namespace that the matchers select by its name, if they do."""
    found = (re.fullmatch(r"""namespace=["'`]([a-z0-9-]+)["'`]""", each) for each in matchers)
    return next((each[1] for each in found if each), None)


def equals(label: str, value: str) -> str:
    return f"{label}={json.dumps(value, ensure_ascii=False)}"


def matches(label: str, patterns: Iterable[str]) -> str:
    return f"{label}=~{json.dumps('|'.join(sorted(set(patterns))), ensure_ascii=False)}"


def filled(query: str, matchers: list[str], window_s: int) -> str:
    """Put in the selector and the window. One pass leaves a `$window` inside the selector as it is."""
    values = {"selector": "{" + ",".join(matchers) + "}", "window": f"{window_s}s"}
    return re.sub(r"\$(selector|window)\b", lambda found: values[found[1]], query)


def is_counter(query: str) -> bool:
    return bool(_BARE_COUNTER.fullmatch(query))
