"""Check documents against the schemas of KEDA, Knative, KServe, Ray Serve and ParallelCluster.

It runs in the Python that `.ci/install_upstream` installs, under `unshare --net`, and starts none of these programs.
It reads a JSON list of documents, and prints a JSON list that holds each one's error, or null.
"""

import importlib.util
import json
import re
import sys
import warnings

from cloudcoil.models.keda.v1alpha1 import ScaledObject
from cloudcoil.models.knative_serving.serving_knative_dev.v1 import Service
from pcluster.config.common import CapacityType
from pcluster.schemas.cluster_schema import SlurmComputeResourceSchema, SlurmSettingsSchema
from pcluster.validators.cluster_validators import ComputeResourceSizeValidator
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, ServeDeploySchema

# KServe's own __init__ imports a whole model server, so the package is registered without running it.
sys.modules["kserve"] = importlib.util.module_from_spec(importlib.util.find_spec("kserve"))
KSERVE = importlib.import_module("kserve.models")


def strictly(model, document):
    model.model_validate_json(json.dumps(document), strict=True, extra="forbid")


def check_kserve(kind, node):
    """Follow the types of KServe's generated classes. Of Kubernetes' own types, only the HPA's behavior is checked."""
    if entries := re.fullmatch(r"list\[(.*)]", kind):
        for each in node:
            check_kserve(entries[1], each)
    elif kind in ("int", "str"):
        assert type(node).__name__ == kind, node
    elif kind.endswith("V2HorizontalPodAutoscalerBehavior"):
        advanced = {"horizontalPodAutoscalerConfig": {"behavior": node}}  # KEDA's schema holds the same type.
        spec = {"scaleTargetRef": {"name": "a"}, "triggers": [{"type": "a", "metadata": {}}], "advanced": advanced}
        strictly(ScaledObject, {"spec": spec})
    elif model := getattr(KSERVE, kind, None):
        kinds = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
        for key, value in node.items():
            check_kserve(kinds[key], value)


def check_ray(node):
    if isinstance(node, dict) and (config := node.get("autoscaling_config")):
        assert set(config) <= set(AutoscalingConfig.model_fields), config
        with warnings.catch_warnings():
            warnings.simplefilter("error", FutureWarning)
            AutoscalingConfig(**config)
    for each in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        check_ray(each)


def check_parallelcluster(scheduling):
    """Check the parts that gpusim edits. The schema of a whole queue needs an AWS account's settings."""
    SlurmSettingsSchema().load(scheduling.get("SlurmSettings", {}))
    for queue in scheduling["SlurmQueues"]:
        capacity = CapacityType(queue.get("CapacityType", "ONDEMAND"))
        for each in map(SlurmComputeResourceSchema().load, queue["ComputeResources"]):
            failures = ComputeResourceSizeValidator().execute(each.min_count, each.max_count, capacity)
            assert not failures, failures[0].message


def check(document):
    if "Scheduling" in document:
        check_parallelcluster(document["Scheduling"])
    elif "kind" not in document:
        (ServeDeploySchema if "applications" in document else DeploymentSchema).model_validate(document)
        check_ray(document)
    elif document["kind"] == "InferenceService":
        check_kserve("V1beta1InferenceService", document)
    else:
        strictly({"ScaledObject": ScaledObject, "Service": Service}[document["kind"]], document)


def error_of(document):
    try:
        check(document)
    except Exception as error:
        return repr(error)


print(json.dumps([error_of(each) for each in json.load(sys.stdin)]))
