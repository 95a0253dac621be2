"""What a format of tagged arguments, which have no quotes, must know of a JSON Schema."""

from collections.abc import Iterator, Mapping
from typing import Any

_MOST_VISITS = 256  # since references can form a cycle


def properties(parameters: Mapping[str, Any]) -> Mapping[str, Any]:
    found = parameters.get("properties")
    return found if isinstance(found, dict) else {}


def alternatives(schema: Any, root: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """The plain schemas that its references and unions lead to."""
    pending = [schema]
    for _ in range(_MOST_VISITS):
        match pending.pop() if pending else None:
            case {"$ref": str(reference)}:
                target: Any = root
                for step in reference.split("/")[1:]:
                    target = target.get(step) if isinstance(target, dict) else None
                pending.append(target)
            case {"anyOf": list(more)} | {"oneOf": list(more)} | {"allOf": [_] as more}:
                pending += more
            case {"type": list(kinds), **rest}:
                pending += [{**rest, "type": kind} for kind in kinds]
            case dict(plain):
                yield plain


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
