"""This module reads the pods that an autoscaler scales: their GPUs, their grace period and their engine's settings."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpusim.autoscalers.manifests.fields import Fields, quantity, whole_number
from gpusim.settings.env import FOREVER_S, MAX_GPUS, EnvSettings
from gpusim.settings.platform import SERVICE
from gpusim.settings.profile import ENGINE_LIMITS
from gpusim.sim.services.llm import profile_of

# This maps a pattern of the engine's arguments to a note. No note quotes an argument, since one may hold a key.
_NOTES = {
    r"--model\b|vllm serve [^-]": "check that env.profile was fitted to the model that its pods serve (--model)",
    r"--speculative": "speculative decoding is not simulated",
}
_FLAG_UNITS = {"": 1, "k": 1000, "K": 1024}
FIRST_ABORTING_VLLM = (0, 18)  # From this release on, vLLM aborts its requests once --shutdown-timeout has passed.


class Workload(NamedTuple):
    gpus: int | None = None  # the GPUs of a replica
    limits: Mapping[str, int] = {}  # the stated ones of ENGINE_LIMITS
    engine_notes: Sequence[str] = ()  # These matter only where an LLM engine is simulated.
    grace_s: float | None = None  # the seconds for which a released replica goes on serving
    roles: Sequence[Any] = ()  # the values of the pods' labels that name a role
    prefix_caching: bool | None = None  # It is False if the engine turns its prefix cache off.

    def differences(self, env: EnvSettings) -> list[str]:
        """Return a warning for each setting that differs from what is simulated."""
        notes, simulated = [], {"max_num_seqs": ("env.slots_per_gpu", env.slots_per_gpu)}
        has_gpus = f"it has {self.gpus} GPUs a replica"
        if self.gpus not in (None, env.replica_gpus):
            notes.append(f"{has_gpus}, and is billed for {env.replica_gpus}; set env.gpus_per_replica")
        if env.kind == "llm":
            profile = profile_of(env)
            simulated = {key: (f"env.{key}", getattr(profile, key)) for key in ENGINE_LIMITS}
            notes += self.engine_notes
            if self.prefix_caching is False and env.prefix_caching:
                notes.append("its engine has no prefix cache, and one is simulated; set env.prefix_caching=false")
            if self.gpus not in (None, profile.gpus_per_replica):
                notes.append(f"{has_gpus}, and the profile is for {profile.gpus_per_replica}; set another env.profile")
        for key, (setting, value) in simulated.items():
            if self.limits.get(key, value) != value:
                notes.append(
                    f"--{key.replace('_', '-')} is {self.limits[key]}, and {value} is simulated; set {setting}"
                )
        return notes


def number_of_seconds(value: Any) -> float:
    if not (seconds := quantity(value)) >= 0:
        raise ValueError(value)
    return min(seconds, FOREVER_S)


def positive_count(value: Any) -> int:
    if not 0 < (count := whole_number(value)) <= MAX_GPUS:
        raise ValueError(value)
    return count


def scaled_document(document: Fields, documents: list[Fields]) -> Fields | None:
    """Return the document of the pods that the autoscaler in `document` scales, or None if the file lacks it."""
    if not (reference := document["spec"]["scaleTargetRef"]):
        return document
    wanted = (reference["kind"].node or "Deployment", reference["name"].node)
    for each in documents:
        namespaces = [own["metadata"]["namespace"].node for own in (each, document)]
        is_near = None in namespaces or namespaces[0] == namespaces[1]
        if is_near and (each["kind"].node, each["metadata"]["name"].node) == wanted:
            return each
    return None


def read_workload(document: Fields, is_knative: bool) -> Workload:
    """Read a Deployment or its like, a LeaderWorkerSet, a Knative Service or an InferenceService."""
    spec = document["spec"]
    group, predictor = spec["leaderWorkerTemplate"], spec["predictor"]
    template = group["leaderTemplate"] or group["workerTemplate"] or spec["template"]
    pod = predictor or template["spec"]
    gpus = _gpus_of(pod)
    if group["size"]:
        gpus += (group["size"].take(positive_count) - 1) * _gpus_of(group["workerTemplate"]["spec"])
    if predictor["workerSpec"]:  # KServe spreads the parallel sizes over a head and its workers.
        tensor, pipeline = (predictor["workerSpec"][f"{kind}ParallelSize"] for kind in ("tensor", "pipeline"))
        gpus = (tensor.take(positive_count) or 1) * (pipeline.take(positive_count) or 1)

    line, labels = command_line(pod), (template["metadata"]["labels"] or predictor["labels"]).children()
    return Workload(
        gpus=gpus or None,
        limits={key: value for key in ENGINE_LIMITS if (value := _flag(line, key))},
        engine_notes=[note for pattern, note in _NOTES.items() if re.search(pattern, line)],
        grace_s=_knative_timeout(pod) if is_knative else _grace_of(pod, line),
        roles=[each.node for each in labels if str(each.path[-1]).endswith("role")],
        prefix_caching=False if re.search(r"--no.enable.prefix.caching|--disable.radix.cache", line) else None,
    )


def command_line(pod: Fields) -> str:
    """Return the commands of a pod's containers, with the plain numbers in their environment put in."""
    lines = []
    for container in _containers(pod):
        values = {str(each["name"].node): str(each["value"].node) for each in container["env"]}
        numbers = {name: value for name, value in values.items() if re.fullmatch(r"\d{1,9}[kK]?", value)}
        parts = re.split(r"\$[({]?(\w+)[)}]?", _joined(container["command"], container["args"]))
        lines.append("".join(numbers.get(part, "?") if index % 2 else part for index, part in enumerate(parts)))
    return " ".join(lines)


def _joined(*lists: Fields) -> str:
    return " ".join(str(word.node) for each in lists for word in each.children() if isinstance(word.node, str | int))


def _flag(line: str, name: str) -> int | None:
    """Return the whole number that vLLM's flag has. If the flag stands twice, the last one counts."""
    found = re.findall(rf"""--{name.replace("_", ".")}[= "']+(\d{{1,9}})([kK]?)(?![\w.])""", line)
    return int(found[-1][0]) * _FLAG_UNITS[found[-1][1]] if found else None


def _knative_timeout(pod: Fields) -> float | None:
    """Return the revision's timeout. Knative makes it the grace period, and holds SIGTERM until the requests end."""
    timeout = pod["timeoutSeconds"] or pod["timeout"]
    return timeout.take(number_of_seconds) or None if timeout else None


def _grace_of(pod: Fields, line: str) -> float:
    """Return the pod's grace period, or the time until vLLM aborts its requests if that is shorter."""
    stated = pod["terminationGracePeriodSeconds"]
    grace_s: float = stated.take(number_of_seconds) if stated else SERVICE.grace_s
    images = " ".join(str(each["image"].node) for each in _containers(pod))
    release = re.search(r"vllm-openai[\w-]{0,20}:v?(\d{1,4})\.(\d{1,4})", images)
    timeout_s = _flag(line, "shutdown_timeout")
    aborts = release and tuple(map(int, release.groups())) >= FIRST_ABORTING_VLLM and "--shutdown" not in line
    if timeout_s is None and not aborts:
        return grace_s
    hooks = [each["lifecycle"]["preStop"] for each in _containers(pod)]
    return min(grace_s, max(map(_hook_seconds, hooks)) + (timeout_s or 0))


def _hook_seconds(hook: Fields) -> float:
    """Return how long a preStop hook holds SIGTERM back. One that does more than sleep may wait for the requests."""
    if hook["sleep"]["seconds"]:
        return float(hook["sleep"]["seconds"].take(number_of_seconds))
    sleep = re.fullmatch(r"(?:[\w/]*sh -c )?[\w/]*sleep (\d{1,9})s?\s*", _joined(hook["exec"]["command"]))
    return float(sleep[1]) if sleep else FOREVER_S if hook.node else 0.0


def _containers(pod: Fields) -> list[Fields]:
    return [*pod["containers"], *filter(None, [pod["model"]])]


def _gpus_of(pod: Fields) -> int:
    """Sum the whole GPUs of a pod's containers, such as nvidia.com/gpu. Kubernetes makes requests equal limits."""
    total = 0
    for resources in (each["resources"] for each in _containers(pod)):
        stated = (*resources["limits"].children(), *resources["requests"].children())
        gpus = (each for each in stated if each and str(each.path[-1]).endswith("/gpu"))
        total += next((round(each.take(quantity)) for each in gpus), 0)
    return max(0, total)
