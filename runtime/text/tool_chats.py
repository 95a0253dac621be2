"""Gives a chat's tools, calls and results the form that its template can render."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_BODY_VALUES
from specc.runtime.text.formats import CallFormat
from specc.runtime.values import Json

_OFFER = """You can call these tools:
{tools}

To call one, answer in this form, with its name and its arguments:
{example}
If no tool is needed, answer in plain text."""
_EXAMPLE = {"name": "tool_name", "arguments": {"argument_name": "value"}}


def with_calls(chat: list[Json]) -> list[Json]:
    """Calls in OpenAI's form, with the arguments as an object, which is what templates expect."""
    calling = [message for message in chat if message.get("tool_calls")]
    if not all(isinstance(message["tool_calls"], list) for message in calling):
        raise SpeccError("a message's tool_calls must be a list")
    for message in calling:
        message["content"] = message.get("content") or ""
        message["tool_calls"] = [*map(_call, message["tool_calls"])]
    functions = [call["function"] for message in calling for call in message["tool_calls"]]
    unparsed = [function for function in functions if isinstance(function["arguments"], str)]
    if sum(f["arguments"].count(mark) for f in unparsed for mark in ",[{") > MAX_BODY_VALUES:
        raise SpeccError(f"the chat's tool calls hold more than {MAX_BODY_VALUES:,} JSON values")
    for function in unparsed:
        with suppress(ValueError, RecursionError):  # a model may have written them badly
            function["arguments"] = json.loads(function["arguments"])
    return chat


def calls_as_text(message: Json, call_format: CallFormat) -> Json:
    """For a template that would leave them out."""
    if not message.get("tool_calls"):
        return message
    written = call_format.write([call["function"] for call in message["tool_calls"]])
    return message | {"content": f"{message['content']}\n{written}".lstrip()}


def tools_as_text(
    messages: Sequence[Json], tools: Sequence[Mapping[str, Any]], call_format: CallFormat
) -> list[Json]:
    """For a template that knows no tools. It may know no system message either."""
    plain: list[Json] = []
    for message in messages:
        if message["role"] == "tool":
            result = f"<tool_response>\n{message['content']}\n</tool_response>"
            before = [plain.pop()["content"]] if plain and plain[-1]["role"] == "user" else []
            message = {"role": "user", "content": "\n".join([*before, result])}
        plain.append(message)
    if tools:
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        offer = _OFFER.format(tools=listed, example=call_format.write([_EXAMPLE]))
        plain[0] = plain[0] | {"content": f"{offer}\n\n{plain[0]['content']}"}
    return plain


def _call(call: Any) -> Json:
    fields = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(fields, dict) and isinstance(fields.get("name"), str)):
        raise SpeccError("each of a message's tool_calls needs a name")
    function = {"name": fields["name"], "arguments": fields.get("arguments") or {}}
    return {"id": call.get("id", ""), "type": "function", "function": function}
