"""Reads the OpenAPI document for the API's page, which needs no script from elsewhere."""

import json
from collections import defaultdict
from typing import Any, NamedTuple

Schema = dict[str, Any]


class Entry(NamedTuple):
    name: str
    kind: str
    required: bool
    description: str


def operations(document: Schema) -> dict[str, Any]:
    """The operations by tag, and the fields of each object that they name."""
    by_tag = defaultdict(list)
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            parameters = [
                Entry(each["name"], _kind(each["schema"]), each["required"], each.get("description", ""))
                for each in operation.get("parameters", [])
                if each["in"] == "query"
            ]
            by_tag[operation.get("tags", ["Other"])[0]].append(
                {
                    "method": method.upper(),
                    "path": path,
                    "summary": operation["summary"].capitalize(),
                    "description": operation.get("description", ""),
                    "parameters": parameters,
                    "takes": _content(operation.get("requestBody", {})),
                    "gives": _content(operation["responses"].get("200", {})),
                }
            )
    objects = {
        name: [
            Entry(field, _kind(each), field in schema.get("required", ()), each.get("description", ""))
            for field, each in schema["properties"].items()
        ]
        for name, schema in document["components"]["schemas"].items()
        if "properties" in schema and "ValidationError" not in name
    }
    return {"by_tag": by_tag, "objects": objects}


def _content(part: Schema) -> str:
    for media_type, content in part.get("content", {}).items():
        kind = _kind(content.get("schema", {}))
        return kind if media_type == "application/json" else media_type
    return ""


def _kind(schema: Schema) -> str:
    if "$ref" in schema:
        return str(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " | ".join(map(_kind, schema["anyOf"]))
    if "enum" in schema or "const" in schema:
        return " | ".join(map(json.dumps, schema.get("enum") or [schema["const"]]))
    if "items" in schema:
        return f"list of {_kind(schema['items'])}"
    return str(schema.get("format") or schema.get("type", "any"))
