"""What a tool's JSON schema says about arguments that a model writes as bare text."""

import json
from typing import Any

Schema = dict[str, Any]

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MOST_BRANCHES = 1000


def resolve(schema: Any, root: Schema) -> Schema:
    """The schema with a local `$ref`, or an `allOf` of one, opened."""
    for _ in range(32):  # references may form a loop
        if not isinstance(schema, dict):
            return {}
        target: Any
        if isinstance(path := schema.get("$ref"), str) and path.startswith("#"):
            key, target = "$ref", root
            for name in path.split("/")[1:]:
                target = target.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
        elif isinstance(schema.get("allOf"), list) and len(schema["allOf"]) == 1:
            key, target = "allOf", schema["allOf"][0]
        else:
            break
        if not isinstance(target, dict):
            break
        schema = target | {name: value for name, value in schema.items() if name != key}
    return dict(schema)


def branches(schema: Any, root: Schema) -> list[Schema]:
    """The alternatives that a schema allows, each with a `const`, one `type` or neither."""
    found, waiting = [], [schema]
    for _ in range(_MOST_BRANCHES):
        if not waiting:
            break
        branch = resolve(waiting.pop(), root)
        if union := next((key for key in ("anyOf", "oneOf") if isinstance(branch.get(key), list)), None):
            members = branch.pop(union)
            waiting += [branch | resolve(member, root) for member in members]
        elif isinstance(values := [branch["const"]] if "const" in branch else branch.get("enum"), list):
            found += [branch | {"const": value, "type": type_of(value)} for value in values]
        elif isinstance(branch.get("type"), list):
            waiting += [branch | {"type": name} for name in branch["type"]]
        else:
            found.append(branch)
    return found


def parameter_types(parameters: Schema, key: str) -> set[str]:
    """The JSON types that a parameter may have. It is empty if the schema does not say."""
    types = set()
    for branch in branches(parameters, parameters):
        if isinstance(properties := branch.get("properties", {}), dict):
            schema = properties.get(key, branch.get("additionalProperties"))
            types |= {name for each in branches(schema, parameters) if isinstance(name := each.get("type"), str)}
    return types


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def fits(value_json: str, types: set[str]) -> bool:
    """Whether bare text that is valid JSON means that value, and not the string that it spells."""
    if "string" not in types:
        return True
    name = type_of(json.loads(value_json, parse_int=lambda _: 0))
    return name != "string" and (name in types or (name == "integer" and "number" in types))
