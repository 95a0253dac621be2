"""The checks of a request's options.

Each takes an option's name and value. It returns the value in one standard form, or refuses it.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from decimal import Decimal
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any, NamedTuple, cast

from specc.runtime.errors import SpeccError
from specc.runtime.limits import (
    MAX_JSON_CHARACTERS,
    MAX_LISTED_TOKENS,
    MAX_LOGIT_BIAS,
    MAX_SALT_LENGTH,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)

Json = dict[str, Any]
Check = Callable[[str, Any], Any]
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")
_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12} | {
    f"{prefix}i": 1024**power for power, prefix in enumerate("kmgt", 1)
}


class Function(NamedTuple):
    """The parts of a tool's definition that its grammar and the parser of calls need."""

    name: str
    parameters: Json
    strict: bool

    @classmethod
    def of(cls, tool: Mapping[str, Any]) -> "Function":
        fields = tool["function"]
        nothing = {"properties": {}, "additionalProperties": False}
        parameters = {"type": "object"} | (fields.get("parameters") or nothing)
        return cls(fields["name"], parameters, bool(fields.get("strict")))


def _scalar(kind: type, is_valid: Callable[[Any], bool], wording: str) -> Check:
    """Makes the check of an int, a float or a string. `is_valid` must be false for NaN."""
    accepted = {int: Integral, float: Real}.get(kind, kind)

    def check(name: str, value: Any) -> Any:
        if isinstance(value, bool) or not isinstance(value, accepted) or not is_valid(value):
            raise SpeccError(f"{name} must be {wording}, not {brief(value)}")
        return kind(value)  # NumPy's own numbers would wrap around.

    return check


def between(low: float, high: float, kind: type = float) -> Check:
    return _scalar(kind, lambda value: low <= value <= high, f"from {low} to {high}")


def one_of(words: Sequence[str]) -> Check:
    return _scalar(str, words.__contains__, f"one of {', '.join(words)}")


count = _scalar(int, lambda n: n >= 0, "a whole number from 0 up")
top_k = _scalar(int, lambda n: n >= 0, "a whole number from 0 (no limit) up")
top_p = _scalar(float, lambda x: 0 < x <= 1, "above 0 and at most 1")
seed = _scalar(int, lambda n: -(2**63) <= n < 2**64, "a whole number that fits in 64 bits")
salt = _scalar(
    str, lambda s: 0 < len(s) <= MAX_SALT_LENGTH, f"a string of 1 to {MAX_SALT_LENGTH:,} characters"
)


def switch(name: str, value: object) -> bool:
    if value not in (True, False):
        raise SpeccError(f"{name} must be true or false")
    return bool(value)


def byte_size(name: str, size: object) -> int:
    if type(size) is int and size > 0:
        return size
    pattern = r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([kmgt]i?|)b?\s*"
    found = re.fullmatch(pattern, size.lower()) if isinstance(size, str) else None
    if not (found and (size_in_bytes := int(Decimal(found[1]) * _UNITS[found[2]]))):
        raise SpeccError(f"{name} must be a size such as 1GB or 800MiB, not {size!r:.40}")
    return size_in_bytes


def stops(name: str, stop: object) -> tuple[str, ...]:
    given = (stop,) if isinstance(stop, str) else stop
    if not isinstance(given, list | tuple) or not all(
        isinstance(s, str) for s in given[: MAX_STOPS + 1]
    ):
        raise SpeccError(f"{name} must be a string or a list of strings")
    if len(given) > MAX_STOPS or any(len(s) > MAX_STOP_LENGTH for s in given):
        raise SpeccError(f"{name} takes up to {MAX_STOPS} strings of {MAX_STOP_LENGTH} characters")
    if "" in given:
        raise SpeccError("a stop string is empty; give it some text, or leave it out")
    return tuple(given)


def is_token(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def token_ids(name: str, tokens: object) -> tuple[int, ...]:
    tokens = _parsed(name, tokens)
    if not (
        isinstance(tokens, list | tuple)
        and len(tokens) <= MAX_LISTED_TOKENS
        and all(map(is_token, tokens))
    ):
        raise SpeccError(f"{name} must be a list of up to {MAX_LISTED_TOKENS:,} token ids")
    return tuple(map(int, tokens))


def logit_bias(name: str, biases: object) -> dict[int, float]:
    """A token id may be a string of digits, since JSON's keys are always strings."""
    biases = _parsed(name, biases)
    wrong = SpeccError(
        f"{name} must map up to {MAX_LISTED_TOKENS:,} token ids to numbers "
        f"from {-MAX_LOGIT_BIAS} to {MAX_LOGIT_BIAS}"
    )
    if not isinstance(biases, Mapping) or len(biases) > MAX_LISTED_TOKENS:
        raise wrong
    for token, bias in biases.items():
        is_id = re.fullmatch("[0-9]{1,9}", token) if isinstance(token, str) else is_token(token)
        if not (is_id and isinstance(bias, Real) and abs(cast(float, bias)) <= MAX_LOGIT_BIAS):
            raise wrong
    return {int(token): float(bias) for token, bias in biases.items()}


def text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise SpeccError(f"{name} must be a string, not {brief(value)}")
    return str(_json_copy(name, value))


def choices(name: str, value: object) -> tuple[str, ...]:
    texts = _json_copy(name, _parsed(name, value))
    if not (isinstance(texts, list) and texts and all(isinstance(t, str) for t in texts)):
        raise SpeccError(f"{name} must be a list of one or more strings")
    return tuple(texts)


def json_object(name: str, value: object) -> Json:
    fields = _json_copy(name, _parsed(name, value))
    if not isinstance(fields, dict):
        raise SpeccError(f"{name} must be a JSON object, not {brief(value)}")
    return fields


def tools(name: str, value: object) -> tuple[Json, ...]:
    """Returns the tools in the form of OpenAI's chat API, which chat templates expect."""
    given = _json_copy(name, _parsed(name, value))
    if not isinstance(given, list) or len(given) > MAX_TOOLS:
        raise SpeccError(f"{name} must be a list of up to {MAX_TOOLS} functions")
    found = tuple(map(_tool, given))
    if len({tool["function"]["name"] for tool in found}) < len(found):
        raise SpeccError(f"two of the {name} have the same name; rename one")
    return found


def tool_choice(name: str, value: object) -> str | Json:
    """Returns a mode as a string, and a tool as {"name": ...}, since it may be called `none`."""
    match value:
        case "auto" | "none" | "required":
            return str(value)
        case str(chosen) | {"function": {"name": str(chosen)}} | {"name": str(chosen)}:
            return {"name": chosen}
    raise SpeccError(f"{name} must be auto, none, required or a tool's name, not {brief(value)}")


def _tool(tool: object) -> Json:
    if not isinstance(tool, dict) or tool.get("type", "function") != "function":
        raise SpeccError(f"specc supports only tools of the type function, not {brief(tool)}")
    fields = tool.get("function", {key: value for key, value in tool.items() if key != "type"})
    name = fields.get("name") if isinstance(fields, dict) else None
    if not (isinstance(name, str) and TOOL_NAME.fullmatch(name)):
        raise SpeccError(
            f"a tool's name takes up to 128 letters, digits and _.:/-, not {brief(name)}"
        )
    fields = {key: value for key, value in fields.items() if value is not None}
    parameters = fields.get("parameters", {})
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise SpeccError(f"the parameters of {name} must be the JSON Schema of an object")
    return {"type": "function", "function": fields}


def _parsed(name: str, value: object) -> object:
    """Parses a string as JSON, which is how files, CSV cells and Triton's parameters give it."""
    if not isinstance(value, str):
        return value
    with _refusing(name):
        return json.loads(text(name, value))


def _json_copy(name: str, value: object) -> Any:
    """Copies the value as plain JSON, and refuses it as soon as the copy grows too large."""
    size, pieces = 0, []
    with _refusing(name):
        for piece in json.JSONEncoder(ensure_ascii=False, allow_nan=False).iterencode(value):
            if (size := size + len(piece)) > MAX_JSON_CHARACTERS:
                raise SpeccError(f"{name} has more than {MAX_JSON_CHARACTERS:,} characters")
            pieces.append(piece)
        return json.loads("".join(pieces).encode())


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, RecursionError) as error:
        raise SpeccError(f"{name} is not valid JSON ({error!s:.200})") from error
