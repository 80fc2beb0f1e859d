"""This module says what the name of a column or a series suggests. The values must still confirm it."""

import re
from functools import lru_cache

SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "d": 86_400.0}
UNIT_WORDS = {
    **dict.fromkeys(("ns", "nano", "nanos", "nanoseconds"), "ns"),
    **dict.fromkeys(("us", "μs", "usec", "micros", "microseconds"), "us"),
    **dict.fromkeys(("ms", "msec", "millis", "milliseconds"), "ms"),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), "s"),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), "min"),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), "h"),
    **dict.fromkeys(("d", "day", "days"), "d"),
}
_AT = r"( ?(date ?time|time ?stamp|time|ts|at|date))?"
START = rf"((request|job) )?(start|started|begin){_AT}|scheduled time"
END = rf"((request|job|bin|interval|window) )?(end|ended|stop|stopped|finish|finished|completed|done){_AT}"
END += "|(completion|deletion) time(stamp)?"
_TIMES = (  # The likeliest names come first.
    rf"(arrival|arrived|submit|submitted|submission|received|created|creation|enqueued?){_AT}",
    r"time ?stamp|date ?time|time|ts|t|epoch|unix ?time(stamp)?|zeit|zeitstempel",
    rf"{START}|(request|event|bin|interval|window) ?(time|timestamp|ts|at|start)",
    r"date|datum|day|hour|minute|seconds?",
)
SIZES = {
    "duration": r"(job |request |task |run )?(duration|elapsed( time)?|wall ?time)"
    r"|(run|running|service|exec|execution|processing|inference|compute|predict) ?(time|duration)",
    "gpus": r"(num |n |number of |requested )?gpus?( count| num| requested)?|ngpus?",
    "tokens_in": r"(context|input|prompt|request) ?(tokens|length|len)|tokens in",
    "tokens_out": r"(generated|output|completion|response) ?(tokens|length|len)|tokens out",
}
REQUEST_ID = r"(http |request )?(x )?(request|req|query|call) ?(id|uuid)"
OWN_ID = rf"{REQUEST_ID}|(job|task|trace|correlation) ?(id|uuid)"  # Several rows may share the last four.
BLOCK_HASHES = r"hash ids|(prefix |block |prefix block )hashes"
CONVERSATION = r"conv(ersation)? ?(id|uuid)"  # A session need not be one conversation, so the user names its column.
LATENCY = r"(e2e |total |request )?(latency|response time)|request time|time taken"  # It includes any wait.
PER_PART = r"(?:num |n )?n?gpus? per (node|host|pod|task|worker|replica|instance)"
METHOD = r"(http |request |req |cs )?(method|verb)"
PATH = r"(http |request |req |cs )?(path|uri( stem)?|url|route|endpoint|handler|target)|request( line)?"
AGENT = r"(http |request |cs )?user ?agent"
MODEL = r"(served )?model( (name|id|deployment ?name))?|model ?(deployment ?)?name"
LEVEL = r"(log )?level( ?name)?|lvl|severity"
MESSAGE = r"log|message|msg|line|text ?payload|body|raw|value"  # A collector keeps a log's lines in such a column.
# These words show that a length of time is not the time for which a request holds its slot.
NOT_RUN_TIME = {"wait", "waiting", "queue", "queued", "pending", "delay", "latency", "response", "request", "upstream"}
NOT_RUN_TIME |= {"ttft", "ttfb", "tpot", "itl", "first", "limit", "max", "timeout", "deadline", "requested", "taken"}
NOT_RUN_TIME |= {"cpu", "per", "gap", "interval", "interarrival", "think", "audio", "video", "age", "ttl", "offset"}

REQUEST_WORDS = {"requests", "reqs", "arrivals", "jobs", "queries", "hits", "calls", "invocations", "traffic"}
REQUEST_WORDS |= {"rps", "qps", "rpm", "tps", "reqps"}
LOAD_WORDS = REQUEST_WORDS | {"count", "counts", "counter", "rate", "irate", "increase", "value", "load", "n"}
TOTALS = ("total", "sum", "all")
MULTIPLES = {"thousand": 1e3, "thousands": 1e3, "million": 1e6, "millions": 1e6}
# These words show that a series measures something other than arrivals.
_MEASURES = {
    "tokens": {"token", "tokens", "tok", "tpm"},
    "bytes": {"byte", "bytes", "memory", "size"},
    "a time": {"latency", "duration", "ttft", "p50", "p90", "p95", "p99"},
    "failures": {"error", "errors", "failed", "failure", "failures", "retry", "retries"},
    "requests in progress": {"running", "waiting", "pending", "queued", "inflight", "concurrent", "concurrency"},
    "use of the fleet": {"cpu", "util", "utilization", "utilisation", "replicas", "nodes", "pods", "cpus", "cores"},
}
ONE_STATUS = "the responses of one status"
ID_WORDS = {"id", "status", "code", "gpu", "shard", "port", "le", "quantile"}  # Such numbers are labels.
OTHER_WORDS = set.union(*_MEASURES.values(), ID_WORDS, {"gpus", "node", "core", "host", "cost", "spend"})


def key_of(name: str) -> str:
    return "".join(words(name))


def words(name: str) -> list[str]:
    """Split a name into words, so that 'RequestCount (req/s)' gives ['request', 'count', 'req', 's']."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", name).casefold())


def unit_in_name(name: str) -> str | None:
    return next((UNIT_WORDS[word] for word in reversed(words(name)) if word in UNIT_WORDS), None)


@lru_cache(2**14)
def is_named(name: str, pattern: str, is_time: bool = True) -> bool:
    """Match a name, ignoring case, punctuation, the parents of a nested field, and a time's trailing unit or zone."""
    for parts in (words(name), words(name.rpartition(".")[2])):
        while not re.fullmatch(pattern, " ".join(parts)):
            suffixes = (*UNIT_WORDS, "utc", "gmt", "local", "epoch", "unix", "iso", "iso8601", "raw", "in")
            if not is_time or len(parts) < 2 or parts.pop() not in suffixes:
                break
        else:
            return True
    return False


@lru_cache(2**10)
def time_rank(name: str) -> int | None:
    """Return how likely a column of this name is to hold the arrival time. 0 is the likeliest, and None means not."""
    return next((rank for rank, pattern in enumerate(_TIMES) if is_named(name, pattern)), None)


def names_requests(name: str, or_nothing: bool = True) -> bool:
    """Return whether the name speaks of requests or, with `or_nothing`, at least of no other thing."""
    parts = set(words(name))
    singular = {word.removesuffix("s") for word in REQUEST_WORDS} | {"query", "event", "events", "record", "records"}
    return bool(parts & (REQUEST_WORDS | singular)) or (
        or_nothing and parts <= {*LOAD_WORDS, *TOTALS, *UNIT_WORDS, "per"}
    )


def counts_requests(name: str) -> bool:
    """Return whether requests are what the name counts, as in `api_request_count`, but not `request_image_count`."""
    fillers = {*LOAD_WORDS, *TOTALS, *UNIT_WORDS, *MULTIPLES, "per", "num", "number", "of"} - REQUEST_WORDS
    nouns = [word for word in words(name.partition("{")[0]) if word not in fillers]
    is_count = bool({"count", "counts", "n"} & set(words(name)))
    return not is_count or not nouns or names_requests(nouns[-1]) or bool(REQUEST_WORDS & set(nouns))


def other_measure(name: str) -> str | None:
    """Return what a metric of this name measures, if that is plainly not arrivals."""
    parts = words(name)
    if re.search(r"(response|service|processing) time|seconds( total)?$", " ".join(parts)) and "per" not in parts:
        return "a time"
    if re.search(r"\b[2-5]xx\b|httpcode", " ".join(parts)):
        return ONE_STATUS
    if "arrival cv" in " ".join(parts):
        return "a coefficient of variation"
    if re.search(r"per (instance|target|pod|replica)", " ".join(parts)):
        return "a mean over replicas"
    return next((measure for measure, marks in _MEASURES.items() if marks & set(parts)), None)
