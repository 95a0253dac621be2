"""Reads a schema: checks its keywords, follows its references and multiplies out its unions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote, urldefrag, urljoin

from . import strings
from .rules import Probe, probe

Schema = Any  # A schema as the user gave it.
Keywords = dict[str, Any]  # Only the valid keywords of a schema.

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_MOST_STEPS = 300_000  # This many take a second or two.
_BASE = "https://schema.invalid/"  # It is never fetched. urljoin needs a scheme that it knows.
_MAPS = ("$defs", "definitions", "properties", "patternProperties")
_LISTS = ("allOf", "anyOf", "oneOf", "prefixItems")
_SINGLES = ("items", "additionalItems", "additionalProperties", "propertyNames")
_UNENFORCED = ("not", "if", "$dynamicRef", "$recursiveRef")


class UnenforceableError(Exception):
    """Says what cannot be enforced, and where."""


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _list_of(test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(test, value))


_COUNTS = [end + what for end in ("min", "max") for what in ("Length", "Items", "Properties")]
_VALID: dict[str, Callable[[Any], bool]] = {
    **dict.fromkeys(_COUNTS, lambda v: _is_number(v) and v >= 0 and v == int(v)),
    **dict.fromkeys(("minimum", "maximum"), _is_number),
    **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), lambda v: isinstance(v, int | float)),
    **dict.fromkeys(("$ref", "pattern", "format"), lambda v: isinstance(v, str)),
    **dict.fromkeys(("properties", "patternProperties"), lambda v: isinstance(v, dict)),
    **dict.fromkeys(_LISTS, _list_of(_is_schema)),
    **dict.fromkeys(_SINGLES, _is_schema),
    "items": lambda v: _is_schema(v) or _list_of(_is_schema)(v),
    "multipleOf": lambda v: _is_number(v) and v > 0,
    "type": lambda v: v in TYPES or _list_of(TYPES.__contains__)(v),
    "required": _list_of(lambda v: isinstance(v, str)),
    "enum": lambda v: isinstance(v, list),
}


class Branch(NamedTuple):
    """One way through a schema's unions. A value must fit each of its parts."""

    parts: tuple[Keywords, ...] = ()
    choices: tuple[tuple[int, int], ...] = ()  # Each `oneOf`'s id, and the alternative taken.


class Document:
    def __init__(self, root: Keywords, is_strict: bool) -> None:
        self.is_strict = is_strict
        self._is_old = any(old in str(root.get("$schema")) for old in ("draft-0", "2019-09"))
        self._places: dict[int, tuple[str, str]] = {}  # Each schema's pointer and base URI, by id.
        self._named: dict[str, Schema] = {_BASE: root}
        self._expanded: dict[int, tuple[Schema, list[Branch] | None]] = {}  # None marks a cycle.
        self._steps = 0
        self._index(root, "#", _BASE)

    def place(self, schemas: Sequence[Schema]) -> str:
        known = (self._places[id(each)][0] for each in schemas if id(each) in self._places)
        return next(known, "#")

    def give_up(self, what: str, schemas: Sequence[Schema]) -> None:
        """Refuses a strict schema. For any other it returns, and the caller enforces the rest."""
        if self.is_strict:
            raise UnenforceableError(f"{what}, at {self.place(schemas):.100}")

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_STEPS:
            raise UnenforceableError("the schema is too large, or combines too many alternatives")

    def branches(self, schemas: Sequence[Schema]) -> list[Branch]:
        """Returns the ways in which a value can fit all of these schemas."""
        return self._product([self._expand(schema) for schema in schemas])

    def _product(self, factors: Sequence[list[Branch]]) -> list[Branch]:
        found = [Branch()]
        for factor in factors:
            found = [each for a in found for b in factor for each in self._joined(a, b)]
        return found

    def _joined(self, a: Branch, b: Branch) -> Iterator[Branch]:
        self.spend(1 + (len(a.parts) + len(b.parts)) // 8)
        chosen = dict(a.choices)
        if all(chosen.setdefault(union, index) == index for union, index in b.choices):
            parts = {id(part): part for part in (*a.parts, *b.parts)}
            yield Branch((*parts.values(),), (*chosen.items(),))

    def _expand(self, schema: Schema) -> list[Branch]:
        if isinstance(schema, bool):
            return [Branch()] * schema
        if not isinstance(schema, dict):
            self.give_up(f"a schema must be an object or a boolean, not {schema!r:.40}", [])
            return [Branch()]
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = schema, None
            self._expanded[id(schema)] = schema, self._product([*self._factors(schema)])
        if (found := self._expanded[id(schema)][1]) is None:
            self.give_up('a "$ref" leads back to itself without describing any value', [schema])
            return [Branch()]
        return found

    def _factors(self, schema: Keywords) -> Iterator[list[Branch]]:
        """Yields each keyword's branches in the schema's order, which the properties then keep."""
        own = self._checked(schema)
        self._places[id(own)] = self._places.get(id(schema), ("#", _BASE))
        for keyword, value in own.items():
            if keyword == "properties":
                yield [Branch((own,))]
            elif keyword == "$ref":
                yield self._expand(self._target(own))
            elif keyword == "allOf":
                yield from map(self._expand, value)
            elif keyword == "anyOf":
                yield [branch for each in value for branch in self._expand(each)]
            elif keyword == "oneOf":
                yield [
                    Branch(parts, (*choices, (id(own), index)))
                    for index, each in enumerate(value)
                    for parts, choices in self._expand(each)
                ]
        self._expanded[id(own)] = own, [Branch((own,))]  # This also keeps its id from reuse.
        yield [Branch((own,))]

    def _checked(self, schema: Keywords) -> Keywords:
        own: Keywords = {}
        for keyword, value in schema.items():
            if keyword in _UNENFORCED:
                self.give_up(f'"{keyword}" is not supported', [schema])
            elif keyword in _VALID and not _VALID[keyword](value):
                self.give_up(f'"{keyword}" cannot be {value!r:.40}', [schema])
            else:
                own[keyword] = int(value) if keyword in _COUNTS else value
        if isinstance(own.get("items"), list):
            own["prefixItems"], own["items"] = own["items"], own.get("additionalItems", True)
        elif self._is_old and id(schema) in self._places:
            own.pop("prefixItems", None)
        if bad := [each for each in own.get("patternProperties", ()) if key_probe(each) is None]:
            self.give_up(f'"patternProperties" has the unsupported regex {bad[0]!r:.80}', [schema])
            own["patternProperties"] = {
                key: value for key, value in own["patternProperties"].items() if key not in bad
            }
            own.pop("additionalProperties", None)  # It would otherwise bind the keys that match.
        return own

    def _target(self, schema: Keywords) -> Schema:
        reference, base = schema["$ref"], self._places[id(schema)][1]
        uri, fragment = _resolved(base, reference)
        is_pointer = fragment[:1] in ("", "/")
        target = self._named.get(uri if is_pointer else f"{uri}#{fragment}")
        for step in unquote(fragment).split("/")[1:] if is_pointer else ():
            if isinstance(target, list):
                target = {str(index): each for index, each in enumerate(target)}
            key = step.replace("~1", "/").replace("~0", "~")
            target = target.get(key) if isinstance(target, dict) else None
        if not _is_schema(target):
            self.give_up(f'"$ref" names {reference!r:.100}, which is not in the schema', [schema])
            return True
        self._index(target, reference, uri)  # It may lie under an unknown keyword.
        return target

    def _index(self, root: Schema, pointer: str, base: str) -> None:
        pending = [(root, pointer, base)]
        while pending:
            schema, pointer, base = pending.pop()
            if not isinstance(schema, dict) or id(schema) in self._places:
                continue
            anchor = schema.get("$anchor")
            if isinstance(name := schema.get("$id", self._is_old and schema.get("id")), str):
                base, fragment = _resolved(base, name)
                anchor = fragment or anchor
                self._named.setdefault(base, schema)
            if anchor:
                self._named[f"{base}#{anchor}"] = schema
            self._places[id(schema)] = pointer[:200], base
            for keyword, value in schema.items():
                inner = f"{pointer:.200}/{keyword}"
                if keyword in _MAPS and isinstance(value, dict):
                    pending += [(each, f"{inner}/{key}", base) for key, each in value.items()]
                elif keyword in (*_LISTS, "items") and isinstance(value, list):
                    pending += [(each, f"{inner}/{n}", base) for n, each in enumerate(value)]
                elif keyword in _SINGLES:
                    pending.append((value, inner, base))


def _resolved(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):
        return base, reference[1:]
    try:
        return urldefrag(urljoin(base, reference))
    except ValueError as error:
        raise UnenforceableError(f"{reference!r:.100} is not a valid URI") from error


def key_probe(pattern: str) -> Probe | None:
    """Returns a probe of the keys that a `patternProperties` regex matches, if it is supported."""
    keys = probe(f'start: KEY\nKEY: "<" {strings.searching(pattern, "")}')
    return None if keys.error and not keys.is_empty else keys
