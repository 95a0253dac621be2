"""Works out what one branch of a schema asks of a value, with its parts taken together."""

from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from itertools import combinations
from typing import Any

from .document import TYPES, Branch, Document, Keywords, Schema, key_probe
from .numbers import Numbers
from .rules import NEVER_REACHED

_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_TAG_DEPTH = 4  # A property that tells a `oneOf`'s objects apart may lie this deep.


def type_of(value: Any) -> str:
    return _TYPE_OF.get(type(value)) or ("integer" if value == int(value) else "number")


def _identity(value: Any) -> Hashable:
    """Returns a key that compares as JSON values do: 1 equals 1.0, but not true."""
    if isinstance(value, dict):
        return frozenset((key, _identity(each)) for key, each in value.items())
    return type_of(value), (*map(_identity, value),) if isinstance(value, list) else value


class Shape:
    def __init__(self, document: Document, branch: Branch) -> None:
        self.parts, self.choices = branch.parts, dict(branch.choices)
        self.forbidden: dict[str, None] = {}  # These keys would make it fit another `oneOf` branch.
        self._document = document
        self._properties: dict[str, list[Shape]] = {}
        self.types = {*TYPES}  # Here `number` stands for the numbers that are not integers.
        for given in self.all("type"):
            names = [given] if isinstance(given, str) else given
            self.types &= {*names, *["integer"] * ("number" in names)}
        self.listed: dict[Hashable, Any] | None = None  # The values that `const` and `enum` allow.
        for values in (*self.all("enum"), *([value] for value in self.all("const"))):
            document.spend(len(values) // 4)
            found = {_identity(value): value for value in values if type_of(value) in self.types}
            self.listed = {k: v for k, v in found.items() if k in (self.listed or found)}
            self.types = {*map(type_of, self.listed.values())}

    def all(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, what: str) -> tuple[int, int]:
        """Returns the minimum and maximum of "Length", "Items" or "Properties"."""
        return max([0, *self.all(f"min{what}")]), min([NEVER_REACHED, *self.all(f"max{what}")])

    @cached_property
    def numbers(self) -> Numbers:
        return Numbers(self.parts, is_integer="number" not in self.types)

    @cached_property
    def required(self) -> dict[str, None]:
        return {name: None for names in self.all("required") for name in names}

    @cached_property
    def patterns(self) -> list[str]:
        return [*{pattern: None for each in self.all("patternProperties") for pattern in each}]

    def item(self, index: int) -> list[Schema]:
        return [
            prefix[index] if index < len(prefix := part.get("prefixItems", ())) else rest
            for part in self.parts
            for rest in [part.get("items", True)]
        ]

    def property(self, name: str) -> list[Schema]:
        if name in self.forbidden:
            return [False]
        self._document.spend(1 + len(self.patterns) * 4)
        matched = [
            each for each in self.patterns if (p := key_probe(each)) and p.accepts(f"<{name}")
        ]
        return self.member(name, matched)

    def member(self, name: str | None, patterns: Sequence[str]) -> list[Schema]:
        """Returns the schemas for a key that has this name and matches just these patterns."""
        return [schema for part in self.parts for schema in _member(part, name, patterns)]

    def excludes(self, other: "Shape", depth: int = _TAG_DEPTH) -> bool:
        """Whether it is certain that no value fits both."""
        if self.listed is not None and other.listed is not None:
            return self.listed.keys().isdisjoint(other.listed)
        shared = self.types & other.types
        if shared & {"integer", "number"} and (
            self.numbers.is_below(other.numbers) or other.numbers.is_below(self.numbers)
        ):
            shared -= {"integer", "number"}
        if shared != {"object"} or not depth:
            return not shared
        self._document.spend(1)
        return any(
            all(a.excludes(b, depth - 1) for a in self._shapes(name) for b in other._shapes(name))
            for name in self.required | other.required
        )

    def shunned_key(self, other: "Shape") -> str | None:
        """Finds a key that only the other requires, so that omitting it rules the other out."""
        if self.types & other.types != {"object"} or self.listed is not None:
            return None
        keys = [key for key in other.required if key not in self.required]
        unnamed = [k for k in keys if not any(k in each for each in self.all("properties"))]
        return next(iter(unnamed or (keys if len(keys) == 1 else [])), None)

    def _shapes(self, name: str) -> list["Shape"]:
        if name not in self._properties:
            self._properties[name] = shapes(self._document, self.property(name))
        return self._properties[name]


def shapes(document: Document, schemas: Sequence[Schema]) -> list[Shape]:
    return [Shape(document, branch) for branch in document.branches(schemas)]


def separate(found: Sequence[Shape]) -> Keywords | None:
    """Forbids keys so that no value fits two alternatives of a `oneOf`.

    Returns a schema whose `oneOf` still lets a value fit two, if there is one.
    """
    rivals = [shape for shape in found if shape.choices]
    listed = [key for shape in rivals for key in shape.listed or ()]
    if all(shape.listed is not None for shape in rivals) and len({*listed}) == len(listed):
        return None  # A long list of constants is too slow to compare in pairs.
    shunned: list[tuple[Shape, str]] = []  # They apply last, so each rival counts as written.
    for a, b in combinations(rivals, 2):
        unions = [union for union, n in a.choices.items() if b.choices.get(union, n) != n]
        if unions and not a.excludes(b):
            if (of_a := a.shunned_key(b)) is None or (of_b := b.shunned_key(a)) is None:
                return next(part for part in a.parts if id(part) == unions[0])
            shunned += (a, of_a), (b, of_b)
    for shape, key in shunned:
        shape.forbidden[key] = None
    return None


def _member(part: Keywords, name: str | None, patterns: Sequence[str]) -> Iterator[Schema]:
    own = [schema for key, schema in part.get("patternProperties", {}).items() if key in patterns]
    if name in part.get("properties", ()):
        yield part["properties"][name]
    elif not own:
        yield part.get("additionalProperties", True)
    yield from own
