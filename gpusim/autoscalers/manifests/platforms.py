"""These are the platforms that a file can show. docs/reference/manifests.md gives the source of each value."""

import re
from collections.abc import Sequence
from dataclasses import replace

from gpusim.autoscalers.manifests.fields import Fields
from gpusim.autoscalers.manifests.workload import command_line
from gpusim.settings.platform import SERVICE, Platform

KNATIVE = Platform("Knative", "two_choices", metric_delay_s=0, gauges="mean", grace_s=300)
RAY_SERVE = Platform("Ray Serve", "two_choices", metric_delay_s=0, gauges="mean", grace_s=20)
MESSAGE_QUEUE = Platform("a message queue", "shared")
BROKER = replace(MESSAGE_QUEUE, metric_delay_s=0, gauges="sample")  # KEDA asks the broker itself.
BROKER_TRIGGERS = {"aws-sqs-queue", "rabbitmq"}
_KINDS_WITH_SIGNS = ("Deployment", "StatefulSet", "ScaledObject", "HorizontalPodAutoscaler")
# The first pattern that matches a metric's name, a trigger's type, an object's kind or a flag gives the platform.
_SIGNS = {
    r"sqs|rabbitmq|pubsub|servicebus|azure.queue|kafka|jetstream|celery|^redis(-|$)": MESSAGE_QUEUE,
    r"(llm_d_epp|inference_extension)_flow_control": Platform("llm-d's router with flow control", "shared"),
    r"llm_d_epp_|inference_(pool_|(objective|model)_(request|running))|^inferencepool$|^llm-d\.ai/": (
        Platform("llm-d's router", "least_busy")
    ),
    r"^--routing-logic[= ]+(?!roundrobin)\w": SERVICE,  # A session or a prefix picks the replica, whatever its load.
    r"^--routing-logic|num_incoming_requests_total": Platform("the production stack's router", "round_robin"),
}


def knative(container_concurrency: int, has_activator: bool) -> Platform:
    """Return how Knative serves a revision. The activator holds the requests for which no pod has room."""
    if not has_activator:
        return replace(KNATIVE, routing=SERVICE.routing)
    return (
        replace(KNATIVE, routing="round_robin", holds_above=container_concurrency) if container_concurrency else KNATIVE
    )


def ray_serve(max_ongoing_requests: int | None, can_sleep: bool) -> Platform:
    """Return how Ray Serve serves a deployment. The backlog of a fleet that wakes is at the router, in one queue."""
    return replace(RAY_SERVE, holds_above=max_ongoing_requests or 0, polls=not can_sleep)


def platform_shown(sources: Sequence[str], documents: Sequence[Fields]) -> Platform:
    """Return the platform of plain pods. `sources` are the queries, metrics and triggers that scale them."""
    signs = [re.sub(r"""("[^"]*"|'[^']*')""", "", each) for each in sources]  # A label's value is no sign.
    signs += ["InferencePool" for each in documents if each["kind"].node == "InferencePool"]
    for document in (each for each in documents if each["kind"].node in _KINDS_WITH_SIGNS):
        metadata, pod = document["metadata"], document["spec"]["template"]
        holders = (metadata["labels"], metadata["annotations"], pod["metadata"]["labels"])
        keys = (str(each.path[-1]) for holder in holders for each in holder.children())
        signs += [key for key in keys if key.startswith("llm-d.ai/")]
        signs += re.findall(r"--routing-logic[= ]+\w*", command_line(pod["spec"]))
    return next(
        (platform for pattern, platform in _SIGNS.items() if any(re.search(pattern, each.lower()) for each in signs)),
        SERVICE,
    )
