"""Tells from a schema how to read arguments that stand between tags, and have no quotes."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

PARAMETER, END_PARAMETER = "<parameter=", "</parameter>"
_MOST_VISITS = 256  # This bounds each argument's search, so a large schema cannot stall the parser.
_FEW = 16  # The same bound for the references and constants that tell alternatives apart.
_COMBINING = ("allOf", "anyOf", "oneOf")
_BRACKETS = {"array": "[", "object": "{"}


class Reading(NamedTuple):
    """How an argument's text becomes its value. Without a rule here, the text is JSON."""

    texts: frozenset[str]  # These listed strings are themselves.
    is_text: bool  # So is any other text, unless it is JSON of one of these types:
    json_types: list[str]

    @classmethod
    def of(cls, schema: Any, root: Mapping[str, Any]) -> "Reading":
        parts = [*_parts(schema, root, _COMBINING)]
        listed = frozenset(v for part in parts for v in _listed(part) if isinstance(v, str))
        types = [kind for part in parts if not _listed(part) for kind in _types(part)]
        return cls(listed, "string" in types, [t for t in ("null", *_BRACKETS) if t in types])

    @property
    def brackets(self) -> str:
        return "".join(_BRACKETS.get(kind, "") for kind in self.json_types)

    def is_string(self, text: str) -> bool:
        is_json = text.startswith((*self.brackets,)) or text == "null" in self.json_types
        return text in self.texts or (self.is_text and not is_json)


def properties(
    parameters: Mapping[str, Any], given: Mapping[str, Collection[str]]
) -> Mapping[str, Any]:
    """Returns a tool's properties, with those of the schemas that it refers to or combines.

    `given` has the texts that some arguments may be. It rules out the alternatives whose constants
    for those arguments differ.
    """

    def constants(alternative: Any) -> Iterator[tuple[str, list[Any]]]:
        for own in _properties(islice(_parts(alternative, parameters, ("allOf",)), _FEW)):
            for key in filter(own.__contains__, given):
                parts = islice(_parts(own[key], parameters, ("allOf",)), _FEW)
                yield from ((key, each) for each in map(_listed, parts) if 0 < len(each) <= _FEW)

    def is_possible(alternative: Any) -> bool:
        found = constants(alternative)
        return not any({*map(unquoted, listed)}.isdisjoint(given[key]) for key, listed in found)

    found: dict[str, list[Any]] = {}
    for own in _properties(_parts(parameters, parameters, _COMBINING, is_possible)):
        for key, schema in own.items():
            found.setdefault(key, []).append(schema)
    return {key: {"anyOf": each} for key, each in found.items()}


def unquoted(value: Any) -> str:
    """Returns a value's text as it stands between tags."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _parts(
    schema: Any,
    root: Mapping[str, Any],
    keywords: Sequence[str],
    is_possible: Callable[[Any], bool] = bool,
) -> Iterator[Mapping[str, Any]]:
    """Yields the schema, and those that its references and these keywords lead to."""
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
            more = more if isinstance(more := part.get(keyword), list) else []
            more = more[: max(_MOST_VISITS - len(pending), 0)]
            pending += more if keyword == "allOf" else [*filter(is_possible, more)] or more


def _properties(parts: Iterator[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    return (own for part in parts if isinstance(own := part.get("properties"), dict))


def _types(schema: Mapping[str, Any]) -> list[Any]:
    return kinds if isinstance(kinds := schema.get("type"), list) else [kinds]


def _listed(schema: Mapping[str, Any]) -> list[Any]:
    match schema:
        case {"const": value}:
            return [value]
        case {"enum": list(listed)}:
            return listed
    return []
