"""Adds the rules of a request's schemas to its grammar."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .document import UnenforceableError
from .rules import Probe, probe
from .tagged import TaggedArguments, any_arguments
from .values import Values


class Use(NamedTuple):
    """A schema, as a request uses it."""

    rule: str  # The name by which the grammar refers to it.
    schema: dict[str, Any] | None  # None allows any arguments.
    is_strict: bool = True
    tool: str | None = None
    notation: str = "json"


def with_schemas(lark: str, uses: Sequence[Use], fault_of: Callable[[str], str]) -> str:
    """Appends the schemas' rules. `fault_of` compiles a grammar, and returns its error."""
    try:
        parts = [_rules(use) for use in uses]
        if fault_of("\n".join([lark, *parts])) and uses:
            parts = [_tried(use, part) for use, part in zip(uses, parts, strict=True)]
            if "too big" in fault_of("\n".join([lark, *parts])):  # Each fits, but not all together.
                pairs = zip(uses, parts, strict=True)
                parts = [part if use.is_strict else _unbound(use) for use, part in pairs]
        return "\n".join([lark, *parts])
    finally:
        probe.cache_clear()  # The next request's timing would otherwise reveal these patterns.


def _rules(use: Use) -> str:
    if use.schema is None:
        return _unbound(use)
    try:
        kind = TaggedArguments if use.notation == "tags" else Values
        values = kind(use.schema, use.rule, use.is_strict, use.notation)
        return "\n".join([*values.lines(use.rule), values.lark()])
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
    """Returns rules that allow any arguments."""
    if use.notation == "tags":
        return any_arguments(use.rule)
    return _rules(Use(use.rule, {"type": "object"}, notation=use.notation))
