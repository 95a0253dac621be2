"""A set of Lark rules, from which those that can never end are left out."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache, lru_cache

import llguidance

NEVER_REACHED = 2**31 - 1  # It stands for no bound. Lark cannot hold it, and no answer reaches it.
_MOST_DEPTH = 280  # llguidance takes 3 kB of stack for each rule that it is inside.
Expansion = Sequence[str]  # Names and literals, each of which may end in {least,most}.


class Rules:
    def __init__(self, prefix: str) -> None:
        self.expansions: dict[str, list[Expansion]] = {}
        self._prefix = prefix
        self._leaves: dict[str, str] = {}

    def add(self, *expansions: Expansion) -> str:
        name = f"{self._prefix}_{len(self.expansions)}"
        self.expansions[name] = [*expansions]
        return name

    def terminal(self, definition: str) -> str:
        """Adds a terminal, which is one lexeme however many alternatives it has."""
        return self._leaves.setdefault(definition, f"{self._prefix}_T{len(self._leaves)}".upper())

    def leaf(self, definition: str) -> str:
        """Adds a rule that is known to match some text."""
        return self._leaves.setdefault(definition, f"{self._prefix}_leaf{len(self._leaves)}")

    def repeat(self, symbols: Expansion, least: int, most: int) -> str:
        count = f"{{{max(least, 1)},{most if most < NEVER_REACHED else ''}}}"
        some = [[self.add(symbols) + count]] if max(least, 1) <= most else []
        return self.add(*some, *([[]] if least <= 0 <= most else []))

    def needs(self, expansion: Expansion) -> list[str]:
        names = (symbol.partition("{")[0] for symbol in expansion)
        return [name for name in names if name in self.expansions]

    def productive(self) -> set[str]:
        """Returns the rules that match some finite text."""
        users, found, ready = defaultdict(list), set(), []
        for name, expansions in self.expansions.items():
            for expansion in expansions:
                missing = {*self.needs(expansion)}
                for needed in missing:
                    users[needed].append((name, missing))
                ready += [] if missing else [name]
        while ready:
            found.add(done := ready.pop())
            for name, missing in users.pop(done, []):
                missing.remove(done)
                ready += [] if missing else [name]
        return found

    def lark(self, starts: Sequence[str]) -> str:
        """Writes the rules that the starts lead to. It visits them in llguidance's order."""
        productive = self.productive()
        lines = {name: definition for definition, name in self._leaves.items()}
        stack = [iter(starts)]
        while stack:
            if len(stack) > _MOST_DEPTH:
                raise RecursionError
            if (name := next(stack[-1], None)) is None:
                stack.pop()
            elif name not in lines:
                kept = [e for e in self.expansions[name] if productive.issuperset(self.needs(e))]
                lines[name] = " | ".join(" ".join(each) or '""' for each in kept)
                stack.append(needed for each in kept for needed in self.needs(each))
        return "\n".join(f"{name}: {definition}" for name, definition in lines.items())


def literal(text: str) -> str:
    return json.dumps(text)


def spelled(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def one_of(texts: Iterable[str]) -> str:
    return " | ".join(map(literal, texts))


@cache
def _bytes() -> llguidance.LLTokenizer:
    return llguidance.LLTokenizer("byte")


class Probe:
    """Asks llguidance about a grammar, byte by byte."""

    def __init__(self, grammar: str) -> None:
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._matcher = llguidance.LLMatcher(_bytes(), grammar, log_level=0, limits=limits)
        self._matcher.compute_bitmask()
        self.error = self._matcher.get_error()

    @property
    def is_empty(self) -> bool:
        return "NoExtension" in self.error or "Unsatisfiable" in self.error

    def accepts(self, text: str) -> bool:
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()


probe = lru_cache(64)(Probe)  # One grammar often repeats a pattern.
