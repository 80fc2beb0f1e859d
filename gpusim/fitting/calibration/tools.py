"""This module knows what benchmark tools call each measurement. It holds no reader of any one tool.

A name is taken apart into a phrase, a statistic and a unit. `mean_ttft_ms`, `Mean TTFT (ms)` and
`metrics.time_to_first_token_ms.successful.mean` are therefore all the mean of the role `ttft`, in milliseconds.
"""

import re
from functools import lru_cache
from typing import NamedTuple

# These are the phrases for each role, with the most trusted first. They are those of vLLM, SGLang, GuideLLM, AIPerf,
# GenAI-Perf, inference-perf and LLMServingSim. A unit in a phrase holds unless the file gives another.
MEASUREMENTS = {
    "input_tokens": "input sequence length, prompt token count, prompt len, input tokens, prompt tokens, input toks, "
    "input len, input length, isl",
    "output_tokens": "output sequence length, output token count, output len, output tokens, completion tokens, "
    "output toks, output length, osl",
    "cached_tokens": "cached tokens, num cached tokens, usage prompt cache read tokens",
    "total_cached": "total cached tokens",
    "prefix_hit_rate": "prefix hit rate",
    # Prompts of these tools share a start of this length, which hits the cache unless that is off.
    "shared_prefix": "random prefix len, prefix repetition prefix len, prefix prompt length, gsp system prompt len",
    "total_input": "total input tokens",
    "total_output": "total output tokens, total generated tokens",
    "input_lengths": "input lens",
    "output_lengths": "output lens",
    "ttft": "ttft, time to first token, latency time to first token s",
    # GuideLLM's time per output token includes the first token, so its inter-token latency comes before it.
    "tpot": "tpot, latency time per output token s, inter token latency, time per output token, itl",
    "latency": "e2e latency, e2el",
    "request_rate": "request rate, request rate req s, request rate configured rps, traffic request rate, "
    "requested rate, rate, qps",
    # SGLang's `concurrency` is a measured mean, so its limit comes before it.
    "concurrency": "max concurrency, maximum request concurrency, max request concurrency, streams, concurrency",
    "mean_concurrency": "request concurrency total, total request concurrency",
    "burstiness": "burstiness, burstiness factor",
    "completed_per_s": "completed per s, request throughput, request throughput req s, requests per second, "
    "throughput requests per sec",
    "duration": "benchmark duration s, duration s",
    "completed": "completed, successful requests, request count, request totals successful, successes count",
    "failed": "failed, failed requests, errored requests, error request count, request totals errored, failures count",
    "unfinished": "incomplete requests, request totals incomplete",
    "asked": "num prompts, total requests, request totals total",
    "arrival": "arrival",
    "queued_at": "queued ts s",
    "first_token_at": "first token ts s",
    "last_token_at": "last token ts s",
}
LABELS = {
    "model": "model id, models items name, model names, model name, model, model path",
    "pattern": "request rate mode, arrival pattern, type, name",
    "ramp": "ramp up strategy, traffic ramp up strategy",
    "was_cancelled": "was cancelled",
    "is_complete": "is complete",
}
# A server's limits are recognised in any section of a file.
LIMITS = {
    "max_num_seqs": "max num seqs, max running requests",
    "max_num_batched_tokens": "max num batched tokens, chunked prefill size",
    "kv_cache_tokens": "kv cache tokens, num kv tokens, max total num tokens",
    "gpus_per_replica": "gpus per replica",
    "tensor_parallel": "tensor parallel size, tp size, tp",
    "pipeline_parallel": "pipeline parallel size, pp size",
    "data_parallel": "data parallel size",
}
TIMES = ("ttft", "tpot", "latency", "duration", "arrival", "queued_at", "first_token_at", "last_token_at")
# These sections only group the keys inside them.
SECTIONS = re.compile(
    r"\b(input config|config|args|strategy|phases|loadgen|perf analyzer|stimulus|endpoint|backend|load summary|"
    r"benchmark|profiling|metrics|metadata|successful|successes|engine kwargs|server info)\b"
)
# GuideLLM's `max_concurrency` is the size of its pool of workers, and not a number of clients.
IGNORED = re.compile(r"strategy max concurrency")
STATISTICS = {
    **dict.fromkeys(("mean", "avg", "average"), "mean"),
    **dict.fromkeys(("median", "p50"), "median"),
    **dict.fromkeys(("std", "stddev", "dev"), "std"),
    "unit": "unit",  # AIPerf gives a metric's unit in a key beside its statistics.
}
UNITS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1.0),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), 1e-3),
    **dict.fromkeys(("us", "microseconds"), 1e-6),
    **dict.fromkeys(("ns", "nanoseconds"), 1e-9),
}
LONGEST_NAME = 200


class Key(NamedTuple):
    """A key says what a name in a file stands for."""

    role: str
    rank: int  # the place of the name's phrase among those of the role
    statistic: str
    unit_s: float | None  # the seconds in the name's unit of time, if it has one


@lru_cache(2**14)
def key_of(name: str) -> Key | None:
    """Return the meaning of a column's name, a label, or a path of JSON keys joined by dots."""
    text = _words(name[: LONGEST_NAME + 1])
    if len(name) > LONGEST_NAME or IGNORED.search(text):
        return None
    for phrase, statistic, unit_s in map(_parts, (text, SECTIONS.sub("", text))):
        # A count with a unit of time, such as output tokens/s, is a rate of something else.
        if (key := _KEYS.get(phrase)) and (key.role in TIMES or unit_s in (None, key.unit_s)):
            return key._replace(statistic=statistic, unit_s=unit_s or key.unit_s)
    key = _KEYS.get(_words(name.rpartition(".")[2]))
    return key if key and key.role in LIMITS else None


def _words(name: str) -> str:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z]{2})(?=[A-Z][a-z])", " ", re.sub("[µμ]", "u", name))
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def _parts(text: str) -> tuple[str, str, float | None]:
    """Split words into a phrase, a statistic and a unit. A plain value counts as a mean."""
    words = text.split()
    phrase = " ".join(word for word in words if word not in STATISTICS and word not in UNITS)
    statistic = next((STATISTICS[word] for word in words[::-1] if word in STATISTICS), "mean")
    return phrase, statistic, next((UNITS[word] for word in words if word in UNITS), None)


_KEYS = {
    phrase: Key(role, rank, statistic, unit_s)
    for role, phrases in (MEASUREMENTS | LABELS | LIMITS).items()
    for rank, (phrase, statistic, unit_s) in enumerate(map(_parts, phrases.split(",")))
}
