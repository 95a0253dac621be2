"""What a format of tagged arguments, which have no quotes, must know of a JSON Schema.

The trial's process imports this file too, so it imports nothing of specc.
"""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

_MOST_VISITS = 256  # for each argument, so that a large schema cannot hold up the parser


def properties(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    """With those of the schemas that it refers to or combines."""
    found: dict[str, Any] = {}
    for part in _parts(parameters, parameters, ("allOf", "anyOf", "oneOf")):
        for key, schema in own.items() if isinstance(own := part.get("properties"), dict) else ():
            found[key] = {"anyOf": [found[key], schema]} if key in found else schema
    return found


def required(parameters: Mapping[str, Any]) -> Mapping[str, None]:
    """The names of the arguments that every call must have, in order."""
    lists = [part.get("required") for part in _parts(parameters, parameters, ("allOf",))]
    return {
        name: None
        for names in lists
        if isinstance(names, list)
        for name in names
        if isinstance(name, str)
    }


def alternatives(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The plain schemas that its references and unions lead to."""
    for part in _parts(schema, root, ("allOf", "anyOf", "oneOf")):
        kinds = part.get("type")
        if isinstance(kinds, list):
            listed = {key: part[key] for key in ("const", "enum") if key in part}
            yield from ({**listed, "type": kind} for kind in kinds[:_MOST_VISITS])
        else:
            yield part


def _parts(schema: Any, root: Mapping[str, Any], keywords: Sequence[str]) -> Iterator[Any]:
    """The schema, and those that its references and these keywords lead to."""
    pending, seen = [schema], set()
    for part in islice(pending, _MOST_VISITS):
        if not isinstance(part, dict) or id(part) in seen:
            continue
        seen.add(id(part))
        yield part
        if isinstance(reference := part.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                target = target.get(step) if isinstance(target, dict) else None
            pending.append(target)
        for keyword in keywords:
            pending += more[:_MOST_VISITS] if isinstance(more := part.get(keyword), list) else ()


def is_string(schema: Mapping[str, Any]) -> bool:
    listed = listed_values(schema)
    return any(isinstance(v, str) for v in listed) if listed else schema.get("type") == "string"


def listed_values(schema: Mapping[str, Any]) -> list[Any]:
    match schema:
        case {"const": value}:
            return [value]
        case {"enum": list(listed)}:
            return listed
    return []
