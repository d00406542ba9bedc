"""What a tool's JSON schema says about arguments that a model writes as bare text."""

import json
from typing import Any

Schema = dict[str, Any]

_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
JSON_TYPES = (*_TYPE_NAMES.values(), "null")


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
    opened: set[int] = set()  # references may lead to a list many times, or for ever
    while waiting:
        branch = resolve(waiting.pop(), root)
        union = next((key for key in ("anyOf", "oneOf") if isinstance(branch.get(key), list)), None)
        if union:
            members = branch.pop(union)
            if id(members) not in opened:
                opened.add(id(members))
                waiting += [branch | resolve(member, root) for member in members]
        elif "const" in branch:
            found.append(branch | {"type": type_of(branch["const"])})
        elif isinstance(values := branch.get("enum"), list):
            if id(values) not in opened:
                opened.add(id(values))
                found += [branch | {"const": value, "type": type_of(value)} for value in values]
        elif isinstance(names := branch.get("type"), list):
            found += [branch | {"type": name} for name in JSON_TYPES if name in names]
        else:
            found.append(branch)
    return found


def parameter_types(parameters: Schema, key: str) -> set[str]:
    """The JSON types that a parameter may have. It is empty if the schema does not say."""
    schemas = [
        properties.get(key, branch.get("additionalProperties"))
        for branch in branches(parameters, parameters)
        if isinstance(properties := branch.get("properties", {}), dict)
    ]
    return {name for each in branches({"anyOf": schemas}, parameters) if isinstance(name := each.get("type"), str)}


def reference_depth(schema: Any) -> int:
    """The most levels that a path through the references can go down, if it takes each of them once."""
    depths: dict[tuple[int, str], int] = {}
    waiting = [(schema, 0, 1)]
    while waiting:
        value, base, depth = waiting.pop()
        if isinstance(value, dict):
            if any(isinstance(value.get(key), str) for key in ("$id", "id")):
                base = id(value)  # the same reference means something else below here
            if isinstance(path := value.get("$ref"), str):
                depths[base, path] = max(depth, depths.get((base, path), 0))
        if isinstance(value, dict | list):
            waiting += [(item, base, depth + 1) for item in (value.values() if isinstance(value, dict) else value)]
    return sum(depths.values())


def type_of(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def fits(value_json: str, types: set[str]) -> bool:
    """Whether bare text that is valid JSON means that value, and not the string that it spells."""
    if "string" not in types:
        return True
    name = type_of(json.loads(value_json, parse_int=lambda _: 0))
    return name != "string" and (name in types or (name == "integer" and "number" in types))
