"""Writes the brackets, commas and white space around the members of arrays and objects."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import llguidance

from .document import UnenforceableError
from .notations import Notation
from .rules import NEVER_REACHED, Expansion, Rules, literal

_ESCAPES = ("json_allowed_escapes", "json_allow_general_unicode_escapes")
_SETTINGS = {  # These are the settings of llguidance's `x-guidance`.
    **dict.fromkeys(("item_separator", "key_separator", "whitespace_pattern", _ESCAPES[0]), str),
    **dict.fromkeys(("whitespace_flexible", "coerce_one_of", "lenient", _ESCAPES[1]), bool),
}


class Member(NamedTuple):
    key: str
    value: str
    is_required: bool


class Layout:
    """Defaults to json.dumps' spacing, since free white space costs tokens and invites loops."""

    def __init__(self, rules: Rules, settings: Any, notation: Notation) -> None:
        if not isinstance(settings, dict):
            raise UnenforceableError("x-guidance must be a JSON object")
        for name, value in settings.items():
            if value is not None and type(value) is not _SETTINGS.get(name):
                raise UnenforceableError(f"x-guidance cannot set {name:.40} to {value!r:.40}")
        self.notation = notation
        self.is_lenient = bool(settings.get("lenient"))
        self.merges_one_of = bool(settings.get("coerce_one_of"))
        self._rules = rules
        self._escapes = {name: settings[name] for name in _ESCAPES if settings.get(name)}
        flexible = r"[ \t\r\n]+" if settings.get("whitespace_flexible") else None
        spaces = settings.get("whitespace_pattern") or flexible
        self._gap = [rules.add([_regex(spaces)], [])] if spaces else []
        self._comma, self._colon = (
            [
                *self._gap,
                _regex(settings.get(name) or (mark.strip() if spaces else mark)),
                *self._gap,
            ]
            for name, mark in (
                ("item_separator", notation.comma),
                ("key_separator", notation.colon),
            )
        )

    def json(self, schema: Mapping[str, Any]) -> str:
        """Returns a rule's definition that leaves a string or a number to llguidance."""
        settings = {"whitespace_flexible": False, **self._escapes}
        return "%json " + json.dumps({**schema, "x-guidance": settings})

    def array(self, items: Sequence[str], rest: str, least: int, most: int) -> Expansion:
        first, *later = items or [rest]
        count = 1 + len(later)
        most = most if most == NEVER_REACHED else most - count
        tail = [self._rules.repeat([*self._comma, rest], least - count, most)]
        for index, item in reversed([*enumerate(later, 1)]):
            tail = [*self._comma, item, *tail]
            tail = tail if index < least else [self._rules.add(tail, [])]
        return self._enclosed("[]", self._rules.add([first, *tail], *[[]] * (not least)))

    def object(
        self, members: Sequence[Member], others: Sequence[Member], least: int, most: int
    ) -> Expansion:
        """Writes an object with the members in order, and then any number of the others."""
        pairs = [[key, *self._colon, value] for key, value, _ in members]
        other = self._rules.add(*([key, *self._colon, value] for key, value, _ in others))
        braces = self.notation.braces
        if (states := self.states(members, others, least, most)) > 1:
            return self._enclosed(braces, self._counted(members, pairs, other, least, most, states))
        # A body starts with any member up to the first required one. Listing the last start
        # first keeps llguidance from recursing through the whole chain of tails.
        first = next((n for n, member in enumerate(members) if member.is_required), len(members))
        tail = [self._rules.repeat([*self._comma, other], 0, NEVER_REACHED)]
        bodies: list[Expansion] = [[], [other, *tail]] if first == len(members) else []
        for index in reversed(range(len(members))):
            if index <= first:
                tail = [self._rules.add(tail)]
                bodies.append([*pairs[index], *tail])
            step = [*self._comma, *pairs[index]]
            tail[:0] = step if members[index].is_required else [self._rules.add(step, [])]
        return self._enclosed(
            braces, self._rules.add(*(each for each in bodies if each or not least))
        )

    def states(
        self, members: Sequence[Member], others: Sequence[Member], least: int, most: int
    ) -> int:
        """Returns how many counts of members an object's rules must tell apart."""
        if most < (NEVER_REACHED if others else len(members)) or most < least:
            return max(min(most, len(members)) + 1, 2)
        is_met = least <= max(sum(member.is_required for member in members), 1)
        return 1 if is_met else min(least, len(members) + 1) + 1

    def _counted(
        self,
        members: Sequence[Member],
        pairs: Sequence[Expansion],
        other: str,
        least: int,
        most: int,
        states: int,
    ) -> str:
        """Writes a rule for each tail and each count of members before it. The count saturates."""
        commas, tails = [[], *[self._comma] * (states - 1)], []
        for count, comma in enumerate(commas):
            room = most if most == NEVER_REACHED else most - count - 1
            more = [*comma, other, self._rules.repeat([*self._comma, other], 0, room)]
            # Since made-up keys may repeat, they count once towards the least.
            ends = [more] * (least <= count + 1 <= most) + [[]] * (least <= count <= most)
            tails.append(self._rules.add(*ends))
        for member, pair in zip(reversed(members), reversed(pairs), strict=True):
            tails = [
                self._rules.add(
                    *[[*comma, *pair, tails[min(count + 1, states - 1)]]] * (count < most),
                    *[[tails[count]]] * (not member.is_required),
                )
                for count, comma in enumerate(commas)
            ]
        return tails[0]

    def _enclosed(self, brackets: str, body: str) -> Expansion:
        ends = [*map(literal, brackets)]
        return [*ends[:1], *self._gap, body, *self._gap, *ends[1:]]


def _regex(pattern: str) -> str:
    return f"/{llguidance.regex_to_lark(pattern, '')}/"
