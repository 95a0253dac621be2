"""Writes the rules of arguments that stand between tags, where a string has no quotes.

The parser tells a string from JSON by the schema. So these rules ask `readings`, as the parser
does, how each argument will be read.
"""

from collections.abc import Iterator, Mapping, Sequence

from .document import Schema, UnenforceableError
from .notations import text_without
from .readings import END_PARAMETER, PARAMETER, Reading, properties, unquoted
from .rules import Expansion, literal, one_of
from .shapes import Shape
from .values import MOST_OPTIONAL, TOO_MANY_OPTIONAL, UNENFORCED, Values, string_limits

_CLOSER = f"\n{END_PARAMETER}\n"
_SPANNING = ("const", "enum", "minProperties", "maxProperties", "propertyNames")
_NOT_STRINGS = ["null", "boolean", "number", "array", "object"]
_MOST_IN_ANY_ORDER = 64  # A parameter of llguidance's rules has this many bits.


def any_arguments(rule: str) -> str:
    return (
        f"{rule}: ({literal(PARAMETER)} /[^<>\\n]+>\\n/ {rule.upper()})*\n{rule.upper()}: {_text()}"
    )


class TaggedArguments(Values):
    def lines(self, rule: str) -> Iterator[str]:
        roots = [root for root in self._shapes([self._root]) if "object" in root.types]
        if not roots:
            raise UnenforceableError("no value fits the schema")
        yield f"{rule}: {' | '.join(f'{rule}_way{n}' for n in range(len(roots)))}"
        contested = self._contested(roots)
        for index, root in enumerate(roots):
            yield from self._arguments(f"{rule}_way{index}", root, contested, len(roots) == 1)

    def _contested(self, roots: Sequence[Shape]) -> set[str]:
        """Returns the arguments that are free text in only some alternatives.

        They wait for the constants that choose one. Otherwise llguidance, which takes the longest
        lexeme, would always read them as text.
        """
        readings: dict[str, set[str | None]] = {}
        for root in roots:
            for key, schema in properties(self._root, self._constants(root)).items():
                self._document.spend(1)
                reading = Reading.of(schema, self._root)
                readings.setdefault(key, set()).add(reading.brackets if reading.is_text else None)
        return {key for key, found in readings.items() if len(found) > 1}

    def _arguments(
        self, rule: str, root: Shape, contested: set[str], is_alone: bool
    ) -> Iterator[str]:
        """Yields rules that allow each argument once. A bit of the rule's parameter tracks it."""
        for keyword in filter(root.all, (*_SPANNING, *UNENFORCED["object"])):
            self._give_up(keyword, [self._root])
        named = (key for each in root.all("properties") for key in each)
        constants, required = self._constants(root), len(root.required)
        keys = [*constants, *root.required, *(k for k in named if False not in root.property(k))]
        if len(keys := [*dict.fromkeys(keys)]) - required > MOST_OPTIONAL:
            raise UnenforceableError(TOO_MANY_OPTIONAL)
        known = properties(self._root, constants)
        arguments = [self._argument(root, key, known, is_alone) for key in keys]
        if not 1 < len(keys) <= _MOST_IN_ANY_ORDER:
            listed = (f"({each}){'?' * (n >= required)}" for n, each in enumerate(arguments))
            yield f"{rule}: {' '.join(listed) or literal('')}"
            return
        ways = [f'"" %if {_all_set(required)}']
        for n, (key, argument) in enumerate(zip(keys, arguments, strict=True)):
            before = len(constants) if key in contested and key not in constants else 0
            condition = f"and(bit_clear({n}), {_all_set(before)})"
            ways.append(f"{argument} {rule}_rest::set_bit({n}) %if {condition}")
        yield f"{rule}: {rule}_rest::0x0\n{rule}_rest::_: {' | '.join(ways)}"

    def _constants(self, root: Shape) -> dict[str, set[str]]:
        """Returns the texts that each required argument may be, where they are listed."""
        found = {key: self._shapes(root.property(key)) for key in root.required}
        return {
            key: {unquoted(v) for shape in shapes for v in (shape.listed or {}).values()}
            for key, shapes in found.items()
            if all(shape.listed is not None for shape in shapes)
        }

    def _argument(self, root: Shape, key: str, known: Mapping[str, Schema], is_alone: bool) -> str:
        """Returns an expression for one argument, with its tags."""
        if {*key} & {*"<>\n"}:
            self._give_up(f"the name {key:.40}", root.parts)
        tag = literal(f"{PARAMETER}{key}>\n")
        own, reading = root.property(key), Reading.of(known.get(key), self._root)
        found = [shape for shape in self._shapes(own) if "string" in shape.types]
        if reading.is_text and not (is_alone or any(s.all("type") or s.listed for s in found)):
            what = f"only some alternatives make {key:.40} a string, and no constant tells which"
            self._document.give_up(what, root.parts)
        texts = [text for shape in found for text in self._listed_strings(shape)]
        ways: list[Expansion] = []
        if reading.is_text and (free := [shape for shape in found if shape.listed is None]):
            if all(limits := [*map(string_limits, free)]):
                self._give_up(limits[0][0], free[0].parts)
            ways.append([self._rules.terminal(_text(reading.brackets))])
        if texts := [text for text in texts if reading.is_text or text in reading.texts]:
            ways.append([self._rules.terminal(one_of(text + _CLOSER for text in texts))])
        # JSON is written for just the types that the parser will read as JSON.
        types = reading.json_types if reading.is_text else _NOT_STRINGS if texts else None
        value = own if types is None else [*own, {"type": types}]
        if not ways:
            return f"{tag} {self._start(value)} {literal(_CLOSER)}"
        self._starts.append(self._rules.add(*ways, [self._value(value), literal(_CLOSER)]))
        return f"{tag} {self._starts[-1]}"

    def _give_up(self, keyword: str, where: Sequence[Schema]) -> None:
        self._document.give_up(
            f'"{keyword}" is not supported in this model\'s format of calls', where
        )


def _all_set(bits: int) -> str:
    return f"is_ones([0:{bits}])" if bits else "true"


def _text(brackets: str = "") -> str:
    """Returns a terminal for a string and its closing tag. It starts with none of the brackets."""
    start = "".join(f"\\{bracket}" for bracket in brackets)
    pattern = f"/([^{start}](?s:.*))?/" if brackets else "/(?s:.*)/"
    return f"{text_without(_CLOSER.rstrip(), pattern)} {literal(_CLOSER)}"
