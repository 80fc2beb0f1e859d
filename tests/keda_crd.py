"""Print a CustomResourceDefinition of the ScaledObject, from the classes that were generated from KEDA's own.

It runs in the Python that `.ci/install_upstream` installs.
"""

import json

from cloudcoil.models.keda.v1alpha1 import ScaledObject

SCHEMA = ScaledObject.model_json_schema()


def structural(node):
    """Return the schema without references and alternatives, which Kubernetes refuses."""
    if "$ref" in node:
        return structural(SCHEMA["$defs"][node["$ref"].rpartition("/")[2]])
    if choices := [each for each in node.get("anyOf", ()) if each.get("type") != "null"]:
        return structural(choices[0]) if len(choices) == 1 else {"x-kubernetes-int-or-string": True}
    kept = {key: node[key] for key in ("type", "enum", "required", "minimum", "maximum", "minItems") if key in node}
    kept |= {key: structural(node[key]) for key in ("items", "additionalProperties") if isinstance(node.get(key), dict)}
    if "properties" in node:
        kept["properties"] = {name: structural(each) for name, each in node["properties"].items()}
    return kept


schema = {"type": "object", "properties": {"spec": structural(SCHEMA["properties"]["spec"])}}
version = {"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}
names = {"kind": "ScaledObject", "plural": "scaledobjects"}
head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
spec = {"group": "keda.sh", "scope": "Namespaced", "names": names, "versions": [version]}
print(json.dumps(head | {"metadata": {"name": "scaledobjects.keda.sh"}, "spec": spec}))
