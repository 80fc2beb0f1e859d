"""This module reads any system's own file as people paste it, and edits it in place with tuned settings."""

import dataclasses
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import pydantic

from gpusim.autoscalers.catalogue import AUTOSCALERS, NAMES
from gpusim.autoscalers.kserve import find_kserve
from gpusim.autoscalers.manifests.documents import documents_of, read_text
from gpusim.autoscalers.manifests.fields import Fields, shown
from gpusim.autoscalers.manifests.fields import Path as FieldPath
from gpusim.autoscalers.manifests.found import Edits, Found, Match, TextFormat
from gpusim.autoscalers.manifests.metrics import MetricReader
from gpusim.autoscalers.manifests.platforms import platform_shown
from gpusim.autoscalers.manifests.target import Target
from gpusim.autoscalers.manifests.workload import Workload, read_workload, scaled_document
from gpusim.common.errors import GpusimError
from gpusim.settings.platform import SERVICE, Platform
from gpusim.settings.rules import KpaSettings, Measured, Rules, RuleSettings

# This maps each obsolete apiVersion to the one that replaces it.
OBSOLETE = dict.fromkeys(("autoscaling/v1", "autoscaling/v2beta1", "autoscaling/v2beta2"), "autoscaling/v2")
OBSOLETE |= dict.fromkeys(("serving.knative.dev/v1alpha1", "serving.knative.dev/v1beta1"), "serving.knative.dev/v1")
OBSOLETE |= dict.fromkeys(
    ("serving.kubeflow.org/v1alpha2", "serving.kubeflow.org/v1beta1"), "serving.kserve.io/v1beta1"
)
OBSOLETE |= {"keda.k8s.io/v1alpha1": "keda.sh/v1alpha1"}
SERVER_FIELDS = ("resourceVersion", "managedFields", "uid", "creationTimestamp", "generation", "selfLink")
IDENTITY = ("name", "labels", "ownerReferences", "finalizers")
# An operator puts one of these labels on all that it makes for an object of this kind.
OWNER_LABELS = {
    "serving.knative.dev/service": "Service",
    "serving.kserve.io/inferenceservice": "InferenceService",
    "scaledobject.keda.sh/name": "ScaledObject",
}
MESSAGE_END = 500  # the characters that are kept at each end of a long message
NO_WORKLOAD = Workload()
LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """A user's file has been read, and can take tuned settings."""

    rule: RuleSettings  # the rule that runs now, which differs from `found.rule` while the autoscaler is paused
    found: Found
    target: Target
    notes: list[str]
    text: str  # the file as it was read
    removed: Edits  # the edits that remove the fields which the API server sets
    text_format: TextFormat | None = None  # This is None for YAML and JSON.
    workload: Workload = NO_WORKLOAD
    platform: Platform = SERVICE
    place: FieldPath = ()  # the path of the autoscaler in a YAML file
    left_out: Sequence[str] = ()  # Each names a metric or a trigger that cannot be simulated, and says why.

    @property
    def suffix(self) -> str:
        return self.text_format.suffix if self.text_format else ".yaml"

    def with_settings(self, tuned: RuleSettings | None) -> str:
        """Return the file without the fields that the API server sets, and with `tuned`, if given, as its settings."""
        from gpusim.autoscalers.manifests.editing import edited  # Only `tune` needs ruamel, which is slow to load.

        text = self.text.replace("\r\n", "\n")
        if self.text_format:  # Even untuned settings need edits, since slurmctld cannot start on some files.
            text = self.text_format.edited(text, self.found.edits(tuned or self.found.rule))
        else:
            text = edited(text, ({} if tuned is None else self.found.edits(tuned)) | self.removed)
        return text.replace("\n", "\r\n") if "\r\n" in self.text else text

    def require_editable(self) -> None:
        """Refuse a file that could not take tuned settings, so that no search is wasted on it."""
        from gpusim.autoscalers.manifests.editing import edited

        if not self.text_format:  # Removing a field that is not there takes the way that any edit takes.
            edited(self.text.replace("\r\n", "\n"), {(*self.place, ""): None} | self.removed)

    def diff(self, tuned: RuleSettings, old_name: str, new_name: str) -> str:
        """Return a diff of the tuned fields. It holds no whole line of the file, since a line may hold a password."""
        from gpusim.autoscalers.manifests.editing import diff_lines

        compare = self.text_format.diff_lines if self.text_format else diff_lines
        lines = compare(self.text.replace("\r\n", "\n"), self.found.edits(tuned))
        return "".join(f"{line}\n" for line in (f"--- {old_name}", f"+++ {new_name}", *lines)) if lines else ""


def read_manifest(path: str, signals: Sequence[Measured] = (), has_tokens: bool = False) -> Manifest:
    """Read the autoscaler in a file. `signals` says what its metrics measure, in their order."""
    try:
        return _interpret(read_text(Path(path).expanduser()), MetricReader(list(signals), has_tokens))
    except GpusimError as error:
        raise GpusimError(f"{path}: {_one_line(str(error))}") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        field, value = problem["loc"][0], shown(problem["input"])
        raise GpusimError(f"{path}: {field} is {value}, which is not valid: {problem['msg']}") from None


def _one_line(message: str) -> str:
    """Return a message that quotes a file as one line of printable text. A very long one loses its middle."""
    line = "".join(each if each.isprintable() else " " for each in message)
    return line if len(line) <= 2 * MESSAGE_END else f"{line[:MESSAGE_END]} ... {line[-MESSAGE_END:]}"


def _interpret(text: str, reader: MetricReader) -> Manifest:
    for text_format in filter(None, (each.text_format for each in AUTOSCALERS)):
        if text_format.matches(text):
            found = text_format.read(text.replace("\r\n", "\n"))
            return Manifest(found.rule, found, Target(), list(found.notes), text, {}, text_format)
    documents = documents_of(text.replace("\r\n", "\n"))
    document, match = _only_autoscaler(documents)
    for each in documents:
        for identity in (each["apiVersion"], *(each["metadata"][key] for key in IDENTITY)):
            identity.take()
    version = str(document["apiVersion"].node)
    obsolete = f"apiVersion {version} is obsolete; convert it to {OBSOLETE[version]}" if version in OBSOLETE else None
    try:
        found = match.read(match.part, reader)
    except GpusimError as error:
        raise (error if obsolete is None or version.endswith("v2beta2") else GpusimError(obsolete)) from None
    if reader.given:
        raise GpusimError("has fewer metrics to name than current_signal lists; shorten or remove it")

    pods = scaled_document(document, documents)
    workload = found.workload or (read_workload(pods, isinstance(found.rule, KpaSettings)) if pods else NO_WORKLOAD)
    platform = found.platform or platform_shown(reader.sources, documents)
    if workload.grace_s is not None:
        platform = dataclasses.replace(platform, grace_s=workload.grace_s)
    reader.check_role("the role of its pods", workload.roles)
    target, removed, ignored = Target.of(document, match.part, found.first_step), Edits(), []
    for each in documents:
        metadata = each["metadata"]
        own = [each["status"], *(metadata[key] for key in SERVER_FIELDS), metadata["annotations"][LAST_APPLIED]]
        removed |= {field.path: None for field in own if field.take() is not None}
        kind = each["kind"].take(str)
        is_read = each is document or each is found.other_document
        rest = "the rest of " * (each is pods)
        ignored += each.ignored() if is_read else [f"{rest}the {kind or 'other document'}"]
    notes = [*reader.notes, *found.notes, *filter(None, [obsolete])]
    if ignored and found.lists_unread:
        notes.append(f"not simulated: {', '.join(dict.fromkeys(ignored))}")
    notes = list(map(_one_line, notes))
    rule, left_out = found.paused or found.rule, list(map(_one_line, reader.left_out))
    return Manifest(rule, found, target, notes, text, removed, None, workload, platform, match.part.path, left_out)


def _only_autoscaler(documents: list[Fields]) -> tuple[Fields, Match]:
    """Return the file's one autoscaler and its document. Refuse a file with none or with several."""
    matches = [(document, match) for document in documents for match in _find(document, documents)]
    if not matches:
        raise GpusimError(
            "holds no HPA, ScaledObject, InferenceService, Knative annotations, autoscaling_config or Slurm config; "
            "paste one"
        )
    highest = max(match.priority for _, match in matches)
    matches = [(document, match) for document, match in matches if match.priority == highest]
    names = [(str(document["kind"].node), str(document["metadata"]["name"].node)) for document, _ in matches]
    written = [pair for pair, name in zip(matches, names, strict=True) if not (_owners(pair[0]) - {name}) & set(names)]
    matches = written or matches
    if len(matches) > 1:
        raise GpusimError(f"holds {len(matches)} autoscalers; keep only one")
    return matches[0]


def _owners(document: Fields) -> set[tuple[str, str]]:
    """Return the kinds and names of the objects from which an operator made this one."""
    metadata = document["metadata"]
    owners = {(str(each["kind"].node), str(each["name"].node)) for each in metadata["ownerReferences"]}
    return owners | {(kind, str(name.node)) for key, kind in OWNER_LABELS.items() if (name := metadata["labels"][key])}


def _find(document: Fields, documents: list[Fields]) -> list[Match]:
    """Return the autoscalers in a document. A rule that no production system runs is given as gpusim's settings."""
    for find in (find_kserve, *(each.find for each in AUTOSCALERS)):
        if (matches := find(document, documents)) is not None:
            return matches
    if not isinstance(document["rules"].node, dict):
        return []
    names = [NAMES[each.settings] for each in AUTOSCALERS if each.write is None]
    return [Match(document, partial(_read_settings, name)) for name in names if document["rules"][name]]


def _read_settings(name: str, document: Fields, reader: MetricReader) -> Found:
    own = document["rules"][name]
    return Found(getattr(Rules(**{name: own.take()}), name), lambda tuned: {own.path: dataclasses.asdict(tuned)})
