"""Writes the rules of the JSON values that fit a schema."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from . import strings
from .document import Document, Keywords, Schema, UnenforceableError
from .layout import Layout, Member
from .notations import BARE_KEY, NOTATIONS, text_without
from .rules import NEVER_REACHED, Expansion, Probe, Rules, literal, one_of, probe, spelled
from .shapes import Shape, separate, shapes, type_of

UNENFORCED = {
    "array": ("uniqueItems", "contains", "unevaluatedItems"),
    "object": ("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedProperties"),
}
_SETTLED = ("const", "enum", "$ref", "allOf", "anyOf", "oneOf")
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
_STRING_KEYWORDS = ("pattern", "minLength", "maxLength")
_LIMITING = re.compile(r"const|enum|required|multipleOf|pattern|format|(min|max|exclusive)\w+")
# A key has one spelling, so that no escape lets it repeat a property with another kind of value.
_KEY = r'/([^"\\\x00-\x1f]|\\["\\bfnrt])*/'
_UNESCAPED_KEY, _ASCII_KEY = r'/[^"\\\x00-\x1f]*/', r"/[ !#-\[\]-~]*/"
MOST_OPTIONAL = 980  # In a row. llguidance follows 2,000 parses at once, and each takes two.
TOO_MANY_OPTIONAL = (
    f"too many optional properties follow one another (the most is {MOST_OPTIONAL // 2} at an "
    f"object's start, and {MOST_OPTIONAL} after a required one)"
)
_MOST_LOOSENED = 16
_ANY_OBJECT = {"type": "object"}


class Values:
    """One schema's rules. Recursive schemas work since a rule is named before it is written."""

    def __init__(self, root: Keywords, prefix: str, is_strict: bool, notation: str) -> None:
        self._root = root
        self._rules = Rules(prefix)
        settings, (outer, inner) = root.get("x-guidance", {}), NOTATIONS[notation]
        self._layout = Layout(self._rules, settings, inner)
        self._outer = self._layout if outer == inner else Layout(self._rules, settings, outer)
        self._document = Document(root, is_strict and not self._layout.is_lenient)
        self._names: dict[tuple[int, ...], str] = {}
        self._schemas: dict[str, list[Schema]] = {}  # Each rule's schemas.
        self._layouts: dict[str, Layout] = {}
        self._unwritten: list[str] = []
        self._starts: list[str] = []

    def lines(self, rule: str) -> Iterator[str]:
        """Yields the rule of the whole value. `lark` then gives those that it refers to."""
        yield f"{rule}: {self._start([self._root], self._outer)}"

    def lark(self) -> str:
        for _ in range(_MOST_LOOSENED):
            while self._unwritten:
                name = self._unwritten.pop()
                self._rules.expansions[name] = self._expansions(
                    self._schemas[name], self._layouts[name]
                )
            productive = self._rules.productive()
            if not (empty := [start for start in self._starts if start not in productive]):
                return self._rules.lark(self._starts)
            culprit, cause = self._blame(empty[0], productive)
            self._document.give_up(cause, self._schemas[culprit])
            layout = self._layouts[culprit]
            is_whole = self._schemas[culprit] == [self._root] or layout is not self._layout
            self._rules.expansions[culprit] = [[self._value([_ANY_OBJECT] * is_whole, layout)]]
        raise UnenforceableError("no value fits the schema")

    def _start(self, schemas: Sequence[Schema], layout: Layout | None = None) -> str:
        self._starts.append(self._value(schemas, layout))
        return self._starts[-1]

    def _blame(self, name: str, productive: set[str]) -> tuple[str, str]:
        """Returns the rule of the innermost value that nothing fits, and the reason."""
        seen, culprit = set(), name
        while name not in seen:
            seen.add(name)
            culprit = name if False not in self._schemas.get(name, [False]) else culprit
            needs = [n for each in self._rules.expansions[name] for n in self._rules.needs(each)]
            if not (empty := [each for each in needs if each not in productive]):
                branches = self._document.branches(self._schemas[culprit])
                keywords = {k: None for b in branches for part in b.parts for k in part}
                limits = " and ".join(filter(_LIMITING.fullmatch, keywords))
                return culprit, f"no value fits the {limits or 'schema'}"
            name = empty[0]
        return culprit, 'no value can end, since a "$ref" makes each require another inside it'

    def _value(self, schemas: Sequence[Schema], layout: Layout | None = None) -> str:
        layout = layout or self._layout
        distinct = {id(schema): schema for schema in schemas if schema is not True}
        if (key := (id(layout), *distinct)) not in self._names:
            self._names[key] = name = self._rules.add()
            self._schemas[name], self._layouts[name] = [*distinct.values()], layout
            self._unwritten.append(name)
        return self._names[key]

    def _shapes(self, schemas: Sequence[Schema]) -> list[Shape]:
        found = shapes(self._document, schemas)
        if self._document.is_strict and not self._layout.merges_one_of and (at := separate(found)):
            what = '"oneOf" has alternatives that one value might both fit; use "anyOf"'
            self._document.give_up(what, [at])
        return found

    def _expansions(self, schemas: Sequence[Schema], layout: Layout) -> list[Expansion]:
        found = self._shapes(schemas)
        if any("number" in shape.types for shape in found):  # A Decimal can be a number instead.
            found = [shape for shape in found if not _is_decimal_string(shape)]
        self._document.spend(3 * len(found))
        scalars = (value for shape in found for value in self._scalars(shape))
        texts = {text: None for value in scalars for text in layout.notation.spellings(value)}
        others = {(*each,): None for shape in found for each in self._others(shape, layout)}
        return [*others, *([[self._rules.terminal(one_of(texts))]] if texts else [])]

    def _scalars(self, shape: Shape) -> Iterator[object]:
        """Yields the values that can be listed. They all become one lexeme."""
        if shape.listed is None:
            yield from [None] * ("null" in shape.types)
            yield from [True, False] * ("boolean" in shape.types)
            return
        yield from self._listed_strings(shape)
        for value in shape.listed.values():
            if (kind := type_of(value)) in ("null", "boolean"):
                yield value
            elif kind in ("integer", "number") and shape.numbers.admits(value):
                is_short = kind == "integer" and (abs(value) < 1e16 or shape.all("type"))
                yield int(value) if is_short else value

    def _others(self, shape: Shape, layout: Layout) -> Iterator[Expansion]:
        if shape.listed is not None:
            rest = [
                {k: v for k, v in part.items() if k not in _SETTLED}
                for part in (shape.parts if shape.types & {"array", "object"} else ())
            ]
            for value in shape.listed.values():
                if isinstance(value, list | dict):
                    yield [self._value([_spelled_out(value), *rest], layout)]
            return
        if shape.types & {"integer", "number"}:
            yield from self._number(shape)
        if (
            "string" in shape.types
            and (quote := layout.notation.quote)
            and not string_limits(shape)
        ):
            yield [self._rules.terminal(f"{literal(quote)} {text_without(quote)} {literal(quote)}")]
        elif "string" in shape.types and (string := self._string(shape)):
            yield [self._rules.leaf(string)]
        if "array" in shape.types:
            yield from self._array(shape)
        if "object" in shape.types:
            yield from self._object(shape, layout)

    def _number(self, shape: Shape) -> Iterator[Expansion]:
        self._document.spend(10)
        if isinstance(lexeme := shape.numbers.lexeme(), str):
            yield [self._rules.terminal(lexeme)]
        elif lexeme and not _probe(definition := self._layout.json(lexeme)).error:
            yield [self._rules.leaf(definition)]
        elif lexeme is not None:
            self._document.give_up('"multipleOf" needs numbers with fewer digits', shape.parts)
            rest = [{k: v for k, v in p.items() if k in _BOUNDS} for p in shape.parts]
            kind = "number" if "number" in shape.types else "integer"
            yield [self._value([{"type": kind}, *rest])]

    def _string(self, shape: Shape) -> str | None:
        """Defines the strings that fit, ignoring `const` and `enum`. Returns None if none does."""
        least, most = shape.counts("Length")
        if least > most:
            return None
        plain = {"type": "string", "minLength": least}
        plain |= {"maxLength": most} if most < NEVER_REACHED else {}
        if unenforced := [
            name for name in shape.all("format") if name in strings.UNENFORCED_FORMATS
        ]:
            self._document.give_up(f'the "format" {unenforced[0]} is not supported', shape.parts)
        limits = [
            *(
                (f'"format" {n}', strings.FORMATS[n])
                for n in shape.all("format")
                if n in strings.FORMATS
            ),
            *(
                (f'"pattern" {p!r:.80}', {"pattern": strings.narrowed(p)})
                for p in shape.all("pattern")
            ),
        ]
        kept: list[Any] = []
        for name, limit in limits:
            probe = _probe(self._layout.json({**plain, "allOf": [*kept, limit]}))
            if probe.is_empty:
                return None
            if probe.error:
                self._document.give_up(f"the {name} {_fault(probe.error)}", shape.parts)
            else:
                kept.append(limit)
        return self._layout.json({**plain, "allOf": kept})

    def _listed_strings(self, shape: Shape) -> list[str]:
        texts = [value for value in (shape.listed or {}).values() if isinstance(value, str)]
        return self._admitted(shape, texts)

    def _admitted(self, shape: Shape, texts: list[str]) -> list[str]:
        if not (texts and string_limits(shape)):
            return texts
        string = self._string(shape)
        return [text for text in texts if string and _probe(string).accepts(_escaped(text))]

    def _check_support(self, shape: Shape, kind: str) -> None:
        for keyword in UNENFORCED[kind]:
            idle = (
                [False] if keyword == "uniqueItems" else [] if keyword == "contains" else [True, {}]
            )
            if keyword == "uniqueItems" and shape.counts("Items")[1] < 2:
                continue
            if parts := [
                part for part in shape.parts if keyword in part and part[keyword] not in idle
            ]:
                self._document.give_up(f'"{keyword}" is not supported', parts)

    def _array(self, shape: Shape) -> Iterator[Expansion]:
        self._check_support(shape, "array")
        least, most = shape.counts("Items")
        if least <= most:
            listed = min(most, max([0, *map(len, shape.all("prefixItems"))]))
            self._document.spend(listed)
            items = [self._value(shape.item(index)) for index in range(listed)]
            rest = self._value(shape.item(listed) if listed < most else [False])
            yield self._layout.array(items, rest, least, most)

    def _object(self, shape: Shape, layout: Layout) -> Iterator[Expansion]:
        self._check_support(shape, "object")
        least, most = shape.counts("Properties")
        keys = [s for s in self._shapes(shape.all("propertyNames")) if "string" in s.types]
        names = [name for each in shape.all("properties") for name in each]
        names += [*shape.required, *(name for key in keys for name in self._listed_strings(key))]
        names, notation = [*dict.fromkeys([*names, *shape.forbidden])], layout.notation
        allowed = {name for key in keys for name in self._admitted(key, _listed(key, names))}
        if not allowed.issuperset(shape.required):
            return
        members = [
            Member(
                literal(notation.key(name)),
                self._value(shape.property(name)),
                name in shape.required,
            )
            for name in (sorted(names, key=str.lower) if notation.is_sorted else names)
            if name in allowed
        ]
        free, is_bare = [key for key in keys if key.listed is None], notation.has_bare_keys
        others = [*self._unnamed(shape, names, free, is_bare)]
        if _longest_optional_run(members) > MOST_OPTIONAL:
            self._document.give_up(TOO_MANY_OPTIONAL, shape.parts)
            members = [member for member in members if member.is_required]
            required = Shape(self._document, self._document.branches([])[0])
            others = [*self._unnamed(required, [*shape.required], [required], is_bare)]
        if others and least > len(members) + 1:
            what = '"minProperties" counts keys that are not named, which might repeat'
            self._document.give_up(what, shape.parts)
            least = len(members) + 1
        self._document.spend(len(members) * layout.states(members, others, least, most))
        yield layout.object(members, others, least, most)

    def _unnamed(
        self, shape: Shape, names: list[str], keys: list[Shape], is_bare: bool
    ) -> Iterator[Member]:
        """Yields the members whose keys the model makes up, one for each set of patterns."""
        patterns = shape.patterns
        sizes = range(len(patterns) + 1 if len(patterns) <= 3 else 2)
        for matched in (each for size in sizes for each in combinations(patterns, size)):
            schemas = shape.member(None, matched)
            if not keys or any(schema is False for schema in schemas):
                continue
            value = self._value(schemas)
            if is_bare and not patterns and not all(map(string_limits, keys)):
                bare = [f"/{BARE_KEY}/", *([f"~({one_of(names)})"] if names else [])]
                yield Member(self._rules.terminal(" & ".join(bare)), value, False)
            if not names and not patterns:
                found = filter(None, map(self._string, keys))
                yield from (Member(self._rules.leaf(key), value, False) for key in found)
                continue
            if all(map(string_limits, keys)):
                what = '"propertyNames" is not supported beside named properties or patterns'
                self._document.give_up(what, shape.parts)
            self._document.spend(len(patterns) * 20)
            key = _key(names, patterns, matched)
            if not (patterns and _probe(key, "KEY").is_empty):
                yield Member(self._rules.terminal(key), value, False)


def _key(names: Sequence[str], patterns: Sequence[str], matched: Sequence[str]) -> str:
    has_classes = any(re.search(r"\\[dws]", pattern, re.IGNORECASE) for pattern in patterns)
    # Dialects agree on the classes only within ASCII.
    text = _ASCII_KEY if has_classes else _UNESCAPED_KEY if patterns else _KEY
    # With the quotes inside each term, llguidance sees that plain tokens fit, and skips them.
    quoted = r'("\"" %s "\"")'
    terms = [quoted % text]
    terms += ["~" * (each not in matched) + quoted % strings.searching(each) for each in patterns]
    terms += [f"~({one_of(map(spelled, names))})"] if names else []
    return " & ".join(terms)


def _escaped(text: str) -> str:
    return spelled(text).replace("\x7f", "\\u007f")  # llguidance spells DEL like this.


def _listed(shape: Shape, texts: list[str]) -> list[str]:
    return [text for text in texts if shape.listed is None or ("string", text) in shape.listed]


def _longest_optional_run(members: Sequence[Member]) -> int:
    """Measures it. A leading run counts twice, since it is written with and without commas."""
    first, *later = "".join(" " if member.is_required else "?" for member in members).split(" ")
    return max(map(len, [first * 2, *later]))


def string_limits(shape: Shape) -> list[str]:
    known = (*strings.FORMATS, *strings.UNENFORCED_FORMATS)
    formats = ["format" for name in shape.all("format") if name in known]
    return [*filter(shape.all, _STRING_KEYWORDS), *formats]


def _is_decimal_string(shape: Shape) -> bool:
    patterns = shape.all("pattern") if shape.types == {"string"} else []
    return any(pattern.startswith(strings.PYDANTIC_DECIMAL) for pattern in patterns)


def _spelled_out(value: list[Any] | Keywords) -> Keywords:
    """Returns a schema that only this array or object fits."""
    if isinstance(value, list):
        items = [{"const": each} for each in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    properties = {name: {"const": each} for name, each in value.items()}
    closed = {"required": [*value], "additionalProperties": False}
    return {"type": "object", "properties": properties, **closed}


def _fault(error: str) -> str:
    if "look-around" in error or "lookaround" in error.lower():
        return "looks ahead or behind, or has an anchor in its middle, which is not supported"
    cause = re.search(r"error: (.+)", error.partition("regex parse error")[2])
    return f"is not supported ({cause[1]})" if cause else "is too complex"


def _probe(definition: str, name: str = "value") -> Probe:
    return probe(f"start: {name}\n{name}: {definition}")
