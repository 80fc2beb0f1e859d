"""This module reads the pods that an autoscaler scales: their GPUs, and the settings of their engine."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpusim.autoscalers.manifests.fields import Fields, quantity, whole_number
from gpusim.settings.env import MAX_GPUS, EnvSettings
from gpusim.settings.profile import read_profile
from gpusim.sim.services.llm import DEFAULT_PROFILE

ENGINE_LIMITS = ("max_num_seqs", "max_num_batched_tokens")  # vLLM and a profile have the same names for these.
# This maps a pattern of the engine's arguments to a note. No note quotes an argument, since one may hold a key.
_NOTES = {
    r"--model\b|vllm serve [^-]": "check that env.profile was fitted to the model that its pods serve (--model)",
    r"--enable.prefix.caching": "--enable-prefix-caching is not simulated, so real prompts may take less time",
    r"--speculative": "speculative decoding is not simulated",
}


class Workload(NamedTuple):
    gpus: int | None = None  # the GPUs of a replica
    limits: Mapping[str, int] = {}  # the stated ones of ENGINE_LIMITS
    engine_notes: Sequence[str] = ()  # These matter only where an LLM engine is simulated.
    grace_s: int | None = None  # the seconds after which a released pod is killed
    roles: Sequence[Any] = ()  # the values of the pods' labels that name a role

    def differences(self, env: EnvSettings) -> list[str]:
        """Return a warning for each setting that differs from what is simulated."""
        notes, simulated = [], {"max_num_seqs": ("env.slots_per_gpu of", env.slots_per_gpu)}
        has_gpus = f"it has {self.gpus} GPUs a replica"
        if self.gpus not in (None, env.replica_gpus):
            notes.append(f"{has_gpus}, and is billed for {env.replica_gpus}; set env.gpus_per_replica")
        if env.kind == "llm":
            profile = read_profile(env.profile or DEFAULT_PROFILE)
            simulated = {key: ("the profile's", getattr(profile, key)) for key in ENGINE_LIMITS}
            notes += self.engine_notes
            if self.gpus not in (None, profile.gpus_per_replica):
                notes.append(f"{has_gpus}, and the profile is for {profile.gpus_per_replica}; set another env.profile")
        for key, (source, value) in simulated.items():
            if self.limits.get(key, value) != value:
                flag = key.replace("_", "-")
                notes.append(f"--{flag} is {self.limits[key]}, and {source} {value} is simulated; make them agree")
        if self.grace_s is not None:
            notes.append(f"terminationGracePeriodSeconds is {self.grace_s}, and simulated pods finish their requests")
        return notes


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


def read_workload(document: Fields) -> Workload:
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

    words = (word.node for each in _containers(pod) for key in ("command", "args") for word in each[key].children())
    line = " ".join(str(word) for word in words if isinstance(word, str | int))
    flags = {key: re.search(rf"""--{key.replace("_", ".")}[= "']+(\d{{1,9}})\b""", line) for key in ENGINE_LIMITS}
    labels = (template["metadata"]["labels"] or predictor["labels"]).children()
    grace = pod["terminationGracePeriodSeconds"]
    return Workload(
        gpus=gpus or None,
        limits={key: int(found[1]) for key, found in flags.items() if found},
        engine_notes=[note for pattern, note in _NOTES.items() if re.search(pattern, line)],
        grace_s=grace.take(whole_number) if grace else None,
        roles=[each.node for each in labels if str(each.path[-1]).endswith("role")],
    )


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
