"""This module writes the objects that run `gpusim serve` in a cluster, and the ScaledObject that applies its gauge."""

import base64
import dataclasses
import hashlib
import re
from typing import Any

from gpusim.autoscalers.gauge import SCRAPE_S, keda_settings
from gpusim.autoscalers.keda.manifest import write_keda
from gpusim.autoscalers.manifests.fields import Placeholder
from gpusim.autoscalers.manifests.new_yaml import as_yaml
from gpusim.autoscalers.manifests.target import Target
from gpusim.common import __version__
from gpusim.common.errors import GpusimError
from gpusim.common.files import CHECKPOINT
from gpusim.settings.rules import PretrainedSettings
from gpusim.settings.serve import ServeSettings
from gpusim.sim.params import HOUR_S
from gpusim.sim.spec import EnvSpec
from gpusim.traces.prometheus import queries
from gpusim.traces.prometheus.client import TOKEN

GAUGE = "gpusim_desired_replicas"
COMPONENT = "app.kubernetes.io/component"
POLICY_FOLDER = "/policy"
MOST_POLICY_BYTES = 1_000_000  # A ConfigMap holds 1 MiB.
OLDEST_SAMPLE_S = 90  # Prometheus would repeat the last sample for five minutes if its scrapes stopped arriving.


def gauge_labels(namespace: str | None, deployment: str | None) -> dict[str, str]:
    """Return the label that tells one fleet's gauge from another's. Prometheus may rename a label `namespace`."""
    return {"fleet": f"{namespace}/{deployment}" if namespace else deployment} if deployment else {}


def stated_keys(spec: EnvSpec) -> dict[str, Any]:
    """Return all that a policy is told of its fleet, as the keys of `env=inference`."""
    model, numbers, gpus = spec.model, spec.nominal, spec.model.supply.replica_gpus
    keys: dict[str, Any] = {
        "workload.duration_s": numbers.job_work * model.step_s,
        "env.slots_per_gpu": model.service.slots,
        "env.cold_start_s": spec.env.longest_cold_start_s,
        "env.step_s": model.step_s,
        "env.metric_delay_s": spec.env.metric_delay_steps * model.step_s,
        "env.gpus_per_replica": gpus,
        "env.min_gpus": model.supply.min_gpus * gpus,
        "env.max_gpus": model.supply.max_gpus * gpus,
        "env.gpu_hour_price": numbers.gpu_price / gpus * HOUR_S / model.step_s,
        "env.wait_hour_penalty": numbers.wait_penalty * HOUR_S / model.step_s,
    }
    if spec.kind == "inference":
        keys["eval.routing"] = spec.routing
    if spec.env.node_start_s:
        keys["env.node_start_s"] = spec.env.node_start_s
    if numbers.reserved_gpus:
        keys |= {"env.reserved_gpus": numbers.reserved_gpus, "env.reserved_hour_price": spec.env.reserved_hour_price}
    return keys


def as_arguments(keys: dict[str, Any]) -> list[str]:
    """Return the keys as a command line takes them. A placeholder stays one."""

    def argument(key: str, value: Any) -> str:
        text = f"{key}={value:.12g}" if isinstance(value, float) else f"{key}={value}"
        return Placeholder(text, value.meaning) if isinstance(value, Placeholder) else text

    return [argument(key, value) for key, value in keys.items() if value is not None]


def write_served(
    policy: PretrainedSettings | bytes, target: Target, spec: EnvSpec, serve: ServeSettings | None = None
) -> str:
    """Return the manifests that run a policy on `target`. It is the resolved `pretrained`, or a checkpoint's bytes."""
    serve = serve or ServeSettings()
    matchers = queries.matchers_of(serve.selector, "serve.selector")
    namespace = serve.namespace or target.namespace or queries.namespace_of(matchers)
    target = dataclasses.replace(
        target,
        name=serve.deployment or target.name,
        namespace=namespace or Placeholder("default", "the namespace of your workload"),
    )
    least, most = spec.model.supply.min_gpus, spec.model.supply.max_gpus
    if isinstance(policy, bytes):
        if len(policy) > MOST_POLICY_BYTES:
            raise GpusimError("the policy is too large for a ConfigMap; train one with a smaller agent.hidden")
        own: dict[str, Any] = {"serve.policy": f"{POLICY_FOLDER}/{CHECKPOINT}"}
    else:
        assert policy.min_replicas is not None and policy.max_replicas is not None
        least, most = max(least, policy.min_replicas), min(most, policy.max_replicas)
        own = {"serve.policy": "pretrained", **{f"rules.pretrained.{key}": each for key, each in vars(policy).items()}}
    keys = own | stated_keys(spec) | _serve_keys(serve, target, least)
    header = [
        f"For shadow mode, apply only the policy: kubectl apply --server-side -f FILE -l {COMPONENT}=policy",
        "To let it scale the workload, apply the whole file. It needs KEDA 2.17 or later.",
        *filter(None, [target.first_step]),
        "Replace each PLACEHOLDER, and its value wherever else it stands. Add any authenticationRef that KEDA needs.",
        f"Have Prometheus scrape the Service's port every {SCRAPE_S:g} s, which the simulation assumes.",
    ]
    trigger = _scaled_object(spec, least, most, target, serve, keys["serve.prometheus"], matchers)
    return as_yaml(header, *_policy_objects(policy, keys, target, serve), trigger)


def _serve_keys(serve: ServeSettings, target: Target, least: int) -> dict[str, Any]:
    usual = ServeSettings()
    keys = {key: getattr(serve, key) for key in ("one_fleet", "history_s", "timeout_s")}
    keys = {key: value for key, value in keys.items() if value != getattr(usual, key)}
    keys |= {
        "prometheus": serve.prometheus or Placeholder("http://prometheus:9090", "your Prometheus"),
        "selector": serve.selector or None,
        "namespace": target.namespace,
        "deployment": target.name,
        "host": "0.0.0.0" if serve.host == usual.host else serve.host,  # Prometheus scrapes it from another pod.
        "port": serve.port or usual.port,
        **{f"queries.{name}": query for name, query in vars(serve.queries).items()},
    }
    if not serve.queries.requests and not serve.selector:
        meaning = "the labels of vLLM's series; for another server, add serve.queries"
        keys["selector"] = Placeholder(f'{{namespace="{target.namespace}"}}', meaning)
    if not serve.queries.requests and not least:
        keys["queries.requests"] = Placeholder("gateway_requests_total", "a count of arrivals that needs no replica")
    return {f"serve.{key}": value for key, value in keys.items()}


def _policy_objects(
    policy: PretrainedSettings | bytes, keys: dict[str, Any], target: Target, serve: ServeSettings
) -> list[dict[str, Any]]:
    """Return the Deployment, its Service and any ConfigMap. The pod gets no token of the cluster's."""
    name, port = f"gpusim-{target.metadata['name']}", keys["serve.port"]
    labels = {"app.kubernetes.io/name": "gpusim", "app.kubernetes.io/instance": name, COMPONENT: "policy"}
    metadata = {"name": name, "namespace": target.namespace, "labels": labels}
    annotations = {"prometheus.io/scrape": "true", "prometheus.io/port": str(port)}
    volumes, mounts = [{"name": "tmp", "emptyDir": {}}], [{"name": "tmp", "mountPath": "/tmp"}]
    objects = []
    if isinstance(policy, bytes):
        data = {CHECKPOINT: base64.b64encode(policy).decode()}
        objects.append({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "binaryData": data})
        volumes.append({"name": "policy", "configMap": {"name": name}})
        mounts.append({"name": "policy", "mountPath": POLICY_FOLDER})
        annotations["gpusim/policy-sha256"] = hashlib.sha256(policy).hexdigest()  # Another policy replaces the pod.
    container = {
        "name": "serve",
        "image": serve.image or Placeholder(f"gpusim:{__version__}", "your image with the gpusim command"),
        "command": ["gpusim", "serve"],
        "args": list(map(_unexpanded, as_arguments(keys))),
        "env": [
            {"name": "HOME", "value": "/tmp"},
            {"name": "OMP_NUM_THREADS", "value": "1"},
            {"name": TOKEN, "valueFrom": {"secretKeyRef": {"name": name, "key": "token", "optional": True}}},
        ],
        "ports": [{"name": "metrics", "containerPort": port}],
        "readinessProbe": {"tcpSocket": {"port": "metrics"}},
        "resources": {"requests": {"cpu": "100m", "memory": "1Gi"}},
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": mounts,
    }
    pod = {
        "automountServiceAccountToken": False,
        "securityContext": {"runAsNonRoot": True, "runAsUser": 65534, "seccompProfile": {"type": "RuntimeDefault"}},
        "containers": [container],
        "volumes": volumes,
    }
    template = {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod}
    deployment = {"replicas": 1, "selector": {"matchLabels": labels}, "template": template}
    service = {"selector": labels, "ports": [{"name": "metrics", "port": port, "targetPort": "metrics"}]}
    return [
        *objects,
        {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployment},
        {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": service},
    ]


def _scaled_object(
    spec: EnvSpec, least: int, most: int, target: Target, serve: ServeSettings, address: str, matchers: list[str]
) -> dict[str, Any]:
    """Return the ScaledObject. With no number, its trigger fails, and a failed trigger never removes a replica."""
    if (serve.fallback_replicas or 0) > most:
        raise GpusimError(f"serve.fallback_replicas is above the fleet's limit of {most} replicas; lower it")
    own = [queries.equals(*each) for each in gauge_labels(target.namespace, target.name).items()]
    gauge = queries.filled(f"{GAUGE}$selector", own + [each for each in matchers if re.match(r"cluster\W", each)], 0)
    document = write_keda(keda_settings(least, most), target, spec).document
    document["metadata"]["labels"] = {COMPONENT: "trigger"}
    # KEDA would read an empty result as 0, and would take a fallback of 0 replicas as leave to scale to zero.
    document["spec"]["triggers"][0]["metadata"] |= {
        "serverAddress": address,
        "query": f"max({gauge} and time() - timestamp({gauge}) < {OLDEST_SAMPLE_S})",
        "ignoreNullValues": "false",
    }
    replicas = max(1, least, serve.fallback_replicas or 0)
    document["spec"]["fallback"] = {"failureThreshold": 3, "replicas": replicas, "behavior": "currentReplicasIfHigher"}
    return document


def _unexpanded(argument: str) -> str:
    """Keep Kubernetes from reading `$(NAME)` as a variable, and `$$` as one dollar."""
    return re.sub(r"\$(?=[$(])", "$$", argument) if "$" in argument else argument
