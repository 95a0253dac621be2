"""Converts OpenAI's and vLLM's fields for structured output to specc's options."""

from collections.abc import Mapping
from typing import Any

from specc.runtime import SpeccError
from specc.runtime.values import json_object

_ANY_OBJECT = {"type": "object"}
_VLLM_NAMES = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_GUIDED = {f"guided_{name}": option for name, option in _VLLM_NAMES.items()}  # Older vLLM's names.
# These concern white space and vLLM's own back ends, and are ignored.
_IDLE = ("disable_any_whitespace", "disable_fallback")
STRUCTURE_FIELDS = ("response_format", "structured_outputs", *_GUIDED)


def with_structure(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the same request, with an option in place of any of these fields."""
    found = [(_GUIDED[name], fields[name]) for name in _GUIDED if fields.get(name) is not None]
    if (form := fields.get("response_format")) is not None:
        found += _from_format(json_object("response_format", form))
    if (asked := fields.get("structured_outputs")) is not None:
        found += _from_vllm(json_object("structured_outputs", asked))
    others = {name: value for name, value in fields.items() if name not in STRUCTURE_FIELDS}
    if len(found) > 1 or (found and others.get(found[0][0]) is not None):
        raise SpeccError("the request asks for two structures; give only one")
    return others | dict(found)


def _from_format(form: Mapping[str, Any]) -> list[tuple[str, Any]]:
    match form:
        case {"type": "text"}:
            return []
        case {"type": "json_object"}:
            return [("json_schema", form.get("schema") or _ANY_OBJECT)]
        case {"type": "json_schema", "json_schema": {"schema": schema}} if schema is not None:
            return [("json_schema", schema)]
        case {"type": "json_schema", "schema": dict(schema)}:  # The Responses route has this form.
            return [("json_schema", schema)]
    raise SpeccError(
        "response_format needs the type text, json_object, or json_schema with a schema"
    )


def _from_vllm(asked: Mapping[str, Any]) -> list[tuple[str, Any]]:
    given = {name: v for name, v in asked.items() if v is not None and v is not False}
    if unknown := given.keys() - {*_VLLM_NAMES, "json_object", *_IDLE}:
        raise SpeccError(f"specc does not support structured_outputs.{min(unknown):.80}")
    found = [(option, given[name]) for name, option in _VLLM_NAMES.items() if name in given]
    return [*found, ("json_schema", _ANY_OBJECT)] if "json_object" in given else found
