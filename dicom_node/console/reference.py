"""This module reads the OpenAPI document for the API's page, which so needs no script from elsewhere."""

import json
import re
import shlex
from collections import defaultdict
from typing import Any, NamedTuple

from dicom_node.ledger.tables.accounts import RIGHTS

Schema = dict[str, Any]

PATH_EXAMPLES = {
    "checksum": "CHECKSUM",
    "digest": "DIGEST",
    "key": "KEY",
    "name": "NAME",
    "study_uid": "UID",
    "pipeline": "PIPELINE",
    "layer": "outline",
}
"""An example's path has these in place of its parameters, and 1 in place of any other."""


class Entry(NamedTuple):
    """An entry describes one parameter of a call, or one field of an object."""

    name: str
    kind: str
    required: bool
    description: str


def operations(document: Schema, base_url: str) -> dict[str, Any]:
    """Return the operations by tag, and the fields of each object that they name."""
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
                    "roles": _roles(operation),
                    "example": _example_call(document, method, base_url + path, operation),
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


def _roles(operation: Schema) -> list[str]:
    """List the roles that have the rights which an operation names as its scopes."""
    needed: set[str] = set()
    for requirement in operation.get("security", []):
        needed.update(*requirement.values())
    return [role for role, rights in RIGHTS.items() if needed <= rights]


def _example_call(document: Schema, method: str, url: str, operation: Schema) -> str:
    """Write a curl command for an operation, with the fields that it requires or has examples of."""
    url = re.sub(r"\{(\w+)\}", lambda found: PATH_EXAMPLES.get(found[1], "1"), url)
    lines = [f"curl -X {method.upper()} {shlex.quote(url)}", '-H "Authorization: Bearer $TOKEN"']
    content = operation.get("requestBody", {}).get("content", {})
    if "application/json" in content:
        body = json.dumps(_example(document, content["application/json"]["schema"]))
        lines += ['-H "Content-Type: application/json"', f"-d {shlex.quote(body)}"]
    elif "multipart/form-data" in content:
        lines.append("-F file=@export.csv")
    elif "/dicomweb/" in url:
        lines += [
            """-H 'Content-Type: multipart/related; type="application/dicom"'""",
            "-F 'file=@image.dcm;type=application/dicom'",
        ]
    return " \\\n  ".join(lines)


def _example(document: Schema, schema: Schema) -> Any:
    if "$ref" in schema:
        return _example(document, document["components"]["schemas"][_kind(schema)])
    if choices := schema.get("examples") or schema.get("enum"):
        return choices[0]
    if "anyOf" in schema:
        return _example(document, schema["anyOf"][0])
    if "items" in schema:
        return [_example(document, schema["items"])]
    if "properties" in schema:
        return {
            name: _example(document, field)
            for name, field in schema["properties"].items()
            if name in schema.get("required", ()) or "examples" in field
        }
    return {"integer": 1, "number": 1, "boolean": True, "object": {}}.get(schema.get("type", ""), "TEXT")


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
