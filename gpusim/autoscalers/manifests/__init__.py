"""Each system's own YAML: read as people paste it, and written ready to deploy."""

import dataclasses
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import pydantic
import yaml

from gpusim.autoscalers.catalogue import name_of
from gpusim.autoscalers.manifests import knative, kubernetes, ray
from gpusim.autoscalers.manifests.fields import Fields
from gpusim.autoscalers.manifests.signals import SignalChooser
from gpusim.errors import GpusimError
from gpusim.settings import rules
from gpusim.settings.rules import RuleSettings, Signal
from gpusim.sim.params import Params

MAX_BYTES = 2**20
MAX_NODES = 50_000  # once aliases are expanded
DEFAULT_WORKLOAD = "model-server"
_HEADERS = {
    "hpa": "Set the Deployment's name, and the metric's name to the one your metrics adapter serves.",
    "keda": "Set the Deployment's name, and the trigger's server and query to your own.",
    "kpa": "Copy the annotations and containerConcurrency into your Service.",
    "ray_serve": "An entry of `deployments` in your Serve config.",
    "static": "A patch for your Deployment: kubectl patch deployment NAME --patch-file FILE",
}


@dataclasses.dataclass(frozen=True)
class Manifest:
    rule: RuleSettings
    workload: str
    notes: list[str]
    text: str  # the file as it was read


def write_manifest(rule: RuleSettings, params: Params, workload: str = DEFAULT_WORKLOAD) -> str:
    match rule:
        case rules.HpaSettings():
            documents = [kubernetes.write_hpa(rule, workload)]
        case rules.KedaSettings():
            documents = [kubernetes.write_keda(rule, workload)]
        case rules.KpaSettings():
            documents = knative.write_kpa(rule, workload)
        case rules.RayServeSettings():
            documents = [ray.write_ray_serve(rule, workload, params.service.slots)]
        case rules.StaticSettings():
            documents = [
                {
                    "apiVersion": "apps/v1",
                    "kind": "Deployment",
                    "metadata": {"name": workload},
                    "spec": {"replicas": rule.gpus},
                }
            ]
        case _:
            documents = [{"rules": {name_of(rule): dataclasses.asdict(rule)}}]
    header = _HEADERS.get(name_of(rule), "No production system runs this rule. These are its gpusim settings.")
    return f"# {header}\n{yaml.safe_dump_all(documents, sort_keys=False)}"


def read_manifest(path: str, signals: Sequence[Signal] = ()) -> Manifest:
    try:
        return _interpret(_read_text(Path(path).expanduser()), SignalChooser(list(signals)))
    except GpusimError as error:
        raise GpusimError(f"{path}: {error}") from None
    except pydantic.ValidationError as error:
        problem = error.errors()[0]
        raise GpusimError(f"{path}: {problem['loc'][0]}={problem['input']} is not valid: {problem['msg']}") from None


def _interpret(text: str, signal_of: SignalChooser) -> Manifest:
    documents = _documents(text)
    if any(each["kind"].node == "ScaledJob" for each in documents):
        raise GpusimError("a KEDA ScaledJob is not simulated; give a ScaledObject")
    found = [(system, each, part) for each in documents for system, part in _autoscalers_in(each)]
    found = [entry for entry in found if entry[0] != "static"] or found
    if not found:
        raise GpusimError("holds no HPA, ScaledObject, Knative annotations or autoscaling_config; paste one")
    if len(found) > 1:
        raise GpusimError(f"holds {len(found)} autoscalers; keep only one")
    system, document, part = found[0]
    config_map = next((each for each in documents if each["metadata"]["name"].node == knative.CONFIG_MAP), Fields(None))
    rule: RuleSettings
    match system:
        case "hpa":
            rule = kubernetes.read_hpa(part, signal_of)
        case "keda":
            rule = kubernetes.read_keda(part, signal_of)
        case "kpa":
            rule = knative.read_kpa(part, config_map)
        case "ray_serve":
            rule = ray.read_ray_serve(part)
        case "static":
            rule = rules.StaticSettings(gpus=part["spec"]["replicas"].take())
        case _:
            rule = getattr(rules.Rules(**{system: part["rules"][system].take()}), system)
    if signal_of.given:
        raise GpusimError("has fewer metrics to name than current_signal lists; shorten or remove it")

    names = [part["spec"]["scaleTargetRef"]["name"].take(), part["metadata"]["name"].take(), part["name"].take()]
    ignored = []
    for each in documents:
        kind, name = each["kind"].take(), each["metadata"]["name"].take()
        for identity in (each["apiVersion"], each["spec"]["scaleTargetRef"]):
            identity.take()
        is_read = each is document or (each is config_map and system == "kpa")
        ignored += each.ignored() if is_read else [f"the {kind or 'document'} {name or ''}".strip()]
    notes = signal_of.notes + ([f"ignored: {', '.join(ignored)}"] if ignored else [])
    return Manifest(rule, str(next(filter(None, names), DEFAULT_WORKLOAD)), notes, text)


def _autoscalers_in(document: Fields) -> Iterator[tuple[str, Fields]]:
    kind, inside = document["kind"].node, [each for each in _descendants(document) if isinstance(each.node, dict)]
    if kind == "HorizontalPodAutoscaler" and not str(document["metadata"]["name"].node).startswith("keda-hpa-"):
        yield "hpa", document
    elif kind == "ScaledObject":
        yield "keda", document
    elif (kind == "Service" and "knative" in str(document["apiVersion"].node)) or any(
        str(key).startswith(knative.PREFIX) for each in inside for key in each.node
    ):
        yield "kpa", document
    elif kind == "Deployment" and document["spec"]["replicas"]:
        yield "static", document
    elif set(ray.KEYS) & set(document.node):
        yield "ray_serve", document
    elif isinstance(document["rules"].node, dict):
        yield from ((name, document) for name in ("predictive", "queue") if document["rules"][name])
    else:
        yield from (
            ("ray_serve", each) for each in inside if each["autoscaling_config"] or each["num_replicas"].node == "auto"
        )


def _descendants(fields: Fields) -> Iterator[Fields]:
    pending, seen = [fields], 0
    while pending:
        if (seen := seen + 1) > MAX_NODES or len(pending[-1].path) > 50:
            raise GpusimError("is too large or too deep for an autoscaler's config; keep only the autoscaler")
        yield (each := pending.pop())
        pending += each.children()


def _read_text(path: Path) -> str:
    if not path.is_file():
        raise GpusimError("there is no such file; check the path")
    if path.stat().st_size > MAX_BYTES:
        raise GpusimError("is too large for an autoscaler's config; keep only the autoscaler")
    data = path.read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", errors="replace")
    return textwrap.dedent(re.sub(r"(?m)^\s*```.*$", "", text.replace("\r\n", "\n").replace("\u00a0", " ")))


def _documents(text: str) -> list[Fields]:
    if re.search(r"\{\{-?\s*(\.Values|include|if)\b", text):
        raise GpusimError("is a Helm template; render it with `helm template` first")
    try:
        nodes = [item for node in yaml.safe_load_all(text) for item in _unwrapped(node)]
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        raise GpusimError(
            f"is not valid YAML{f' at line {mark.line + 1}' if mark else ''}; check its indentation and quotes"
        ) from None
    return [Fields(node) for node in nodes if isinstance(node, dict)]


def _unwrapped(node: Any) -> list[Any]:
    """`kubectl get` wraps objects in a List, and a RayService holds its Serve config as a string."""
    if (
        isinstance(node, dict)
        and isinstance(spec := node.get("spec"), dict)
        and isinstance(spec.get("serveConfigV2"), str)
    ):
        spec["serveConfigV2"] = yaml.safe_load(spec["serveConfigV2"])
    items = node.get("items") if isinstance(node, dict) else node
    return items if isinstance(items, list) else [node]
