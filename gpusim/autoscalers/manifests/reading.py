"""Each system's own file: read as people paste it, and edited in place with tuned settings."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

import pydantic

from gpusim.autoscalers.hpa import manifest as kubernetes
from gpusim.autoscalers.keda import manifest as keda
from gpusim.autoscalers.kpa import kserve
from gpusim.autoscalers.kpa import manifest as knative
from gpusim.autoscalers.manifests.changes import changed_fields
from gpusim.autoscalers.manifests.documents import descendants, documents_of, read_text
from gpusim.autoscalers.manifests.fields import Fields, shown
from gpusim.autoscalers.manifests.found import Edits, Found, changed
from gpusim.autoscalers.manifests.metrics import MetricReader
from gpusim.autoscalers.manifests.target import Target
from gpusim.autoscalers.ray_serve import manifest as ray
from gpusim.autoscalers.slurm import manifest as slurm_conf
from gpusim.autoscalers.slurm.parallelcluster import read_parallelcluster
from gpusim.common.errors import GpusimError
from gpusim.settings import rules
from gpusim.settings.rules import RuleSettings, Signal

# With the version that replaces each.
OBSOLETE = dict.fromkeys(("autoscaling/v1", "autoscaling/v2beta1", "autoscaling/v2beta2"), "autoscaling/v2")
OBSOLETE |= dict.fromkeys(("serving.knative.dev/v1alpha1", "serving.knative.dev/v1beta1"), "serving.knative.dev/v1")
OBSOLETE |= dict.fromkeys(
    ("serving.kubeflow.org/v1alpha2", "serving.kubeflow.org/v1beta1"), "serving.kserve.io/v1beta1"
)
OBSOLETE |= {"keda.k8s.io/v1alpha1": "keda.sh/v1alpha1"}
SERVERS_OWN = ("resourceVersion", "managedFields", "uid", "creationTimestamp", "generation", "selfLink")
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclasses.dataclass(frozen=True)
class Manifest:
    rule: RuleSettings  # what runs now
    found: Found  # whose `rule` differs only while the autoscaler is paused
    target: Target
    notes: list[str]
    text: str  # the file as it was read
    removed: Edits  # the server's own fields
    suffix: str = ".yaml"

    def with_settings(self, tuned: RuleSettings | None) -> str:
        """The file with these settings in place of its own, if any, and without the server's own fields."""
        from gpusim.autoscalers.manifests.editing import edited  # only `tune` needs its library

        if tuned is None and self.suffix == ".conf":  # Even an untuned file must be one that slurmctld can start on.
            tuned = self.found.rule
        edits = ({} if tuned is None else self.found.edits(tuned)) | self.removed
        text = (edited if self.suffix == ".yaml" else slurm_conf.edited_conf)(self.text.replace("\r\n", "\n"), edits)
        return text.replace("\n", "\r\n") if "\r\n" in self.text else text

    def diff(self, tuned: RuleSettings, old_name: str, new_name: str) -> str:
        """Return the fields that tuning changes. It holds no line of the file, since a line may hold a password too."""
        text = self.text.replace("\r\n", "\n")
        if self.suffix == ".conf":
            lines = slurm_conf.changed_pairs(text, slurm_conf.edited_conf(text, self.found.edits(tuned)))
        else:
            lines = changed_fields(documents_of(text), self.found.edits(tuned))
        return "".join(f"{line}\n" for line in (f"--- {old_name}", f"+++ {new_name}", *lines)) if lines else ""


def read_manifest(path: str, signals: Sequence[Signal] = (), has_tokens: bool = False) -> Manifest:
    try:
        return _interpret(read_text(Path(path).expanduser()), MetricReader(list(signals), has_tokens))
    except GpusimError as error:
        raise GpusimError(f"{path}: {error}") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field, value = problem["loc"][0], shown(problem["input"])
        raise GpusimError(f"{path}: {field} is {value}, which is not valid: {problem['msg']}") from None


def _interpret(text: str, reader: MetricReader) -> Manifest:
    if slurm_conf.is_slurm_conf(text):
        found = slurm_conf.read_slurm_conf(text.replace("\r\n", "\n"))
        return Manifest(found.rule, found, Target(), found.notes, text, {}, ".conf")
    documents = documents_of(text.replace("\r\n", "\n"))
    if any(each["kind"].node == "ScaledJob" for each in documents):
        raise GpusimError("a KEDA ScaledJob is not simulated; give a ScaledObject")
    entries = [(system, each, part) for each in documents for system, part in _autoscalers_in(each)]
    for fallbacks in (("static",), ("none",)):
        entries = [entry for entry in entries if entry[0] not in fallbacks] or entries
    if not entries:
        raise GpusimError(
            "holds no HPA, ScaledObject, InferenceService, Knative annotations, autoscaling_config or Slurm config; "
            "paste one"
        )
    if len(entries) > 1:
        raise GpusimError(f"holds {len(entries)} autoscalers; keep only one")
    system, document, part = entries[0]
    config_map = next((each for each in documents if each["metadata"]["name"].node == knative.CONFIG_MAP), Fields(None))
    version = str(document["apiVersion"].take())
    obsolete = f"apiVersion {version} is obsolete; convert it to {OBSOLETE[version]}" if version in OBSOLETE else None
    try:
        found = _read(system, document, part, config_map, reader)
    except GpusimError as error:
        raise (error if obsolete is None or version.endswith("v2beta2") else GpusimError(obsolete)) from None
    if reader.given:
        raise GpusimError("has fewer metrics to name than current_signal lists; shorten or remove it")

    target, removed, ignored = Target.of(system, document, part), Edits(), []
    for each in documents:
        metadata = each["metadata"]
        own = [each["status"], *(metadata[key] for key in SERVERS_OWN), metadata["annotations"][LAST_APPLIED]]
        removed |= {field.path: None for field in own if field.take() is not None}
        kind = each["kind"].take(str)
        for identity in (each["apiVersion"], metadata["name"], metadata["labels"]):
            identity.take()
        is_read = each is document or (each is config_map and system == "kpa")
        ignored += each.ignored() if is_read else [f"the {kind or 'other document'}"]
    notes = [*reader.notes, *found.notes, *filter(None, [obsolete])]
    if ignored and system != "slurm":  # most of a Slurm file has nothing to do with scaling
        notes.append(f"not simulated: {', '.join(dict.fromkeys(ignored))}")
    return Manifest(found.paused or found.rule, found, target, notes, text, removed)


def _read(system: str, document: Fields, part: Fields, config_map: Fields, reader: MetricReader) -> Found:
    is_kserve = document["kind"].node == "InferenceService"
    match system:
        case "hpa":
            return kubernetes.read_hpa(part, reader)
        case "keda":
            return kserve.read_with_keda(part, reader) if is_kserve else keda.read_keda(part, reader)
        case "kpa":
            return kserve.read_with_knative(part, config_map) if is_kserve else knative.read_kpa(part, config_map)
        case "ray_serve":
            return ray.read_ray_serve(
                part,
                next((e for e in descendants(document) if e.path == part.path[:-1] and isinstance(e.node, dict)), None),
            )
        case "static":
            replicas = part["spec"]["replicas"]
            rule = rules.StaticSettings(gpus=replicas.take())
            return Found(rule, lambda tuned: changed(rule, tuned, {"gpus": replicas.path}))
        case "slurm":
            return read_parallelcluster(part)
        case "none":
            raise kserve.refusal()
    own = part["rules"][system]
    return Found(
        getattr(rules.Rules(**{system: own.take()}), system), lambda tuned: {own.path: dataclasses.asdict(tuned)}
    )


def _autoscalers_in(document: Fields) -> Iterator[tuple[str, Fields]]:
    kind, inside = document["kind"].node, [each for each in descendants(document) if isinstance(each.node, dict)]
    if kind == "HorizontalPodAutoscaler":
        if not str(document["metadata"]["name"].node).startswith("keda-hpa-"):  # KEDA makes those itself
            yield "hpa", document
    elif kind == "ScaledObject":
        yield "keda", document
    elif isinstance(document["Scheduling"].node, dict):
        yield "slurm", document["Scheduling"]
    elif kind == "InferenceService":
        yield kserve.system_of(document), document
    elif (kind == "Service" and "knative" in str(document["apiVersion"].node)) or any(
        map(knative.has_annotations, inside)
    ):
        yield "kpa", document
    elif kind in ("Deployment", "StatefulSet") and document["spec"]["replicas"]:
        yield "static", document
    elif {*ray.KEYS, ray.OLD_TARGET} & set(document.node):
        yield "ray_serve", document
    elif isinstance(document["rules"].node, dict):
        yield from ((name, document) for name in ("predictive", "queue") if document["rules"][name])
    else:
        yield from (
            ("ray_serve", each) for each in inside if each["autoscaling_config"] or each["num_replicas"].node == "auto"
        )
