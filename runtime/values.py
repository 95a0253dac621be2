"""Checks the options that hold more than a number, and gives each one form."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from reprlib import repr as brief
from typing import Any, NamedTuple, cast

from specc.runtime.errors import SpeccError
from specc.runtime.limits import (
    MAX_JSON_CHARACTERS,
    MAX_LISTED_TOKENS,
    MAX_LOGIT_BIAS,
    MAX_STOP_LENGTH,
    MAX_STOPS,
    MAX_TOOLS,
)

Json = dict[str, Any]
TOOL_NAME = re.compile(r"[\w.:/-]{1,128}")


class Function(NamedTuple):
    """A tool, as a grammar and a parser need it."""

    name: str
    parameters: Json
    strict: bool

    @classmethod
    def of(cls, tool: Mapping[str, Any]) -> "Function":
        fields = tool["function"]
        nothing = {"properties": {}, "additionalProperties": False}
        parameters = {"type": "object"} | (fields.get("parameters") or nothing)
        return cls(fields["name"], parameters, bool(fields.get("strict")))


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
    """In JSON, the tokens are strings of digits."""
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
    """In the form of OpenAI's chats, which templates expect. A bare function is wrapped."""
    given = _json_copy(name, _parsed(name, value))
    if not isinstance(given, list) or len(given) > MAX_TOOLS:
        raise SpeccError(f"{name} must be a list of up to {MAX_TOOLS} functions")
    found = tuple(map(_tool, given))
    if len({tool["function"]["name"] for tool in found}) < len(found):
        raise SpeccError(f"two of the {name} have the same name; rename one")
    return found


def tool_choice(name: str, value: object) -> str | Json:
    """A mode stays a word. A named function is a mapping, since it may be called `none`."""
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
    """A file, a table's cell or a parameter of Triton gives JSON as text."""
    if not isinstance(value, str):
        return value
    with _refusing(name):
        return json.loads(text(name, value))


def _json_copy(name: str, value: object) -> Any:
    """Plain data that the caller can no longer change. Its size is counted as it is written."""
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
