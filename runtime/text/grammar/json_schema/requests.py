"""Adds the rules of a request's schemas to its grammar."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .. import schemas
from .document import UnenforceableError
from .rules import Probe, literal, one_of, probe
from .values import MOST_OPTIONAL, TOO_MANY_OPTIONAL, Values


class Use(NamedTuple):
    """A schema, as a request uses it."""

    rule: str  # the name by which the grammar refers to it
    schema: dict[str, Any]
    is_strict: bool = True
    tool: str | None = None
    tags: Sequence[str] | None = None  # before a key and after a value, if arguments are not JSON


def with_schemas(lark: str, uses: Sequence[Use], fault_of: Callable[[str], str]) -> str:
    """`fault_of` compiles the result, and says what is wrong with it."""
    try:
        parts = [_rules(use) for use in uses]
        if fault_of("\n".join([lark, *parts])) and uses:
            parts = [_tried(use, part) for use, part in zip(uses, parts, strict=True)]
            if "too big" in fault_of("\n".join([lark, *parts])):  # each fits, but not all together
                pairs = zip(uses, parts, strict=True)
                parts = [part if use.is_strict else _unbound(use) for use, part in pairs]
        return "\n".join([lark, *parts])
    finally:
        probe.cache_clear()  # or the next request's timing would tell of this one's patterns


def _rules(use: Use) -> str:
    try:
        values = Values(use.schema, use.rule, use.is_strict)
        lines = (
            [*_tagged(use, values, *use.tags)] if use.tags else [f"{use.rule}: {values.whole()}"]
        )
        return "\n".join([*lines, values.lark()])
    except UnenforceableError as error:
        return _instead(use, str(error))
    except RecursionError:
        return _instead(use, "its references, values or counted properties nest too deeply")


def _tried(use: Use, rules: str) -> str:
    error = Probe(f"start: {use.rule}\n{rules}").error
    return _instead(use, error) if error else rules


def _instead(use: Use, reason: str) -> str:
    if use.is_strict:
        raise UnenforceableError(f"in the tool {use.tool}, {reason}" if use.tool else reason)
    return _unbound(use)


def _unbound(use: Use) -> str:
    """The rules of any arguments."""
    if not use.tags:
        return _rules(Use(use.rule, {"type": "object"}))
    (opener, closer), text = use.tags, f"{use.rule}_text"
    return f"{use.rule}: ({literal(opener)} /[^<>\\n]+>\\n/ {text})*\n{_free(text, closer)}"


def _tagged(use: Use, values: Values, opener: str, closer: str) -> Iterator[str]:
    """An argument has no quotes just where the parser will read it as a string."""
    values.check_tagged()
    properties, required = schemas.properties(use.schema), schemas.required(use.schema)
    if len(properties.keys() - required) > MOST_OPTIONAL:
        raise UnenforceableError(TOO_MANY_OPTIONAL)
    arguments = []
    for index, key in enumerate({**properties, **required}):
        name, tag = f"{use.rule}_argument_{index}", literal(f"{opener}{key}>\n")
        arguments.append(f"({tag} {name}){'' if key in required else '?'}")
        found = [*schemas.alternatives(properties.get(key), use.schema)]
        if not any(map(schemas.is_string, found)):
            yield f"{name}: {values.argument(key)} {literal(closer)}"
        elif texts := values.texts(key, any(each.get("type") == "null" for each in found)):
            yield f"{name}: {one_of(text + closer for text in texts)}"
        else:
            yield _free(name, closer)
    yield f"{use.rule}: {' '.join(arguments) or literal('')}"


def _free(name: str, closer: str) -> str:
    return f"{name}[lazy]: /(?s:.*)/ {literal(closer)}"
