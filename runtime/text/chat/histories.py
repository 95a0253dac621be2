"""Rewrites a chat for a template that would refuse it, or leave a part of it out.

Each rewrite returns a new list, and keeps all of the text. A later turn changes no earlier one,
except by joining it, so the prefix cache goes on working.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any

from specc.runtime.errors import SpeccError
from specc.runtime.limits import MAX_BODY_VALUES
from specc.runtime.text.chat.templates import REASONING_NAMES
from specc.runtime.text.parsing.formats import CALL_ID_LENGTH, CallFormat
from specc.runtime.values import Json

Messages = list[Json]

_OFFER = """You can call these tools:
{tools}

To call one, answer in this form, with its name and its arguments:
{example}
If no tool is needed, answer in plain text."""
_EXAMPLE = {"name": "tool_name", "arguments": {"argument_name": "value"}}
_BLANK = " "  # Some templates refuse an empty message.
_MOST_ENCODINGS = 3


def with_calls(chat: Messages) -> Messages:
    """Puts tool calls in OpenAI's form, with the arguments as an object, as templates expect."""
    for message in chat:
        if not message.get("tool_calls"):
            message.pop("tool_calls", None)
        elif isinstance(message["tool_calls"], list):
            message["content"] = message.get("content") or ""
            message["tool_calls"] = [*map(_call, message["tool_calls"])]
        else:
            raise SpeccError("a message's tool_calls must be a list")
    functions = [call["function"] for message in chat for call in _calls_in(message)]
    unparsed = [function for function in functions if isinstance(function["arguments"], str)]
    if sum(f["arguments"].count(mark) for f in unparsed for mark in ",[{") > MAX_BODY_VALUES:
        raise SpeccError(f"the chat's tool calls hold more than {MAX_BODY_VALUES:,} JSON values")
    for function in unparsed:
        function["arguments"] = _decoded(function["arguments"])
    return chat


def _call(call: Any) -> Json:
    fields = call.get("function", call) if isinstance(call, dict) else None
    if not (isinstance(fields, dict) and isinstance(fields.get("name"), str)):
        raise SpeccError("each of a message's tool_calls needs a name")
    arguments = fields.get("arguments") or {}
    arguments = arguments if isinstance(arguments, dict | str) else json.dumps(arguments)
    function = {"name": fields["name"], "arguments": arguments}
    return {"id": str(call.get("id") or ""), "type": "function", "function": function}


def _decoded(arguments: str) -> Json | str:
    """Parses arguments, which some clients encode twice. If they are no object, they stay text."""
    value: Any = arguments
    with suppress(ValueError, RecursionError):
        for _ in range(_MOST_ENCODINGS):
            value = json.loads(value) if isinstance(value, str) else value
    return value if isinstance(value, dict) else {} if value is None else arguments


def _calls_in(message: Json) -> list[Json]:
    calls: list[Json] = message.get("tool_calls", [])
    return calls


def _turns(chat: Messages) -> Iterator[tuple[Json, Messages]]:
    """Yields each message, with the tool results that follow it."""
    starts = [place for place, message in enumerate(chat) if message["role"] != "tool" or not place]
    for start, end in zip(starts, [*starts[1:], len(chat)], strict=True):
        yield chat[start], chat[start + 1 : end]


def with_ids(chat: Messages) -> Messages:
    """Gives ids to calls and results that lack them, in order. Templates look up names by id."""
    paired: Messages = []
    for message, results in _turns(chat):
        named = [str(result.get("tool_call_id") or "") for result in results]
        calls = [
            call | {"id": call["id"] or _short_id(f"{len(paired)} {place}")}
            for place, call in enumerate(_calls_in(message))
        ]
        answered = {*named}
        others = (call["id"] for call in calls if call["id"] not in answered)
        paired.append(message | {"tool_calls": calls} if calls else message)
        for result, name in zip(results, named, strict=True):
            paired.append(result | {"tool_call_id": name or next(others, "")} if calls else result)
    return paired


def with_short_ids(chat: Messages) -> Messages:
    def shortened(message: Json) -> Json:
        if message["role"] == "tool":
            return message | {"tool_call_id": _short_id(str(message.get("tool_call_id")))}
        calls = [call | {"id": _short_id(call["id"])} for call in _calls_in(message)]
        return message | {"tool_calls": calls} if calls else message

    return [*map(shortened, chat)]


def _short_id(given: str) -> str:
    if re.fullmatch(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}", given):
        return given
    return hashlib.blake2b(given.encode()).hexdigest()[:CALL_ID_LENGTH]


def with_object_arguments(chat: Messages) -> Messages:
    """Wraps arguments that are not valid JSON in an object, as the value of one argument."""

    def wrapped(call: Json) -> Json:
        name, arguments = call["function"]["name"], call["function"]["arguments"]
        arguments = {"arguments": arguments} if isinstance(arguments, str) else arguments
        return call | {"function": {"name": name, "arguments": arguments}}

    return [m | {"tool_calls": [*map(wrapped, _calls_in(m))]} if _calls_in(m) else m for m in chat]


def one_call_a_turn(chat: Messages) -> Messages:
    """Each of a message's calls gets a message of its own, which its result follows."""
    split: Messages = []
    for message, results in _turns(chat):
        if len(calls := _calls_in(message)) < 2:
            split += message, *results
            continue
        by_id: dict[str, Messages] = {}
        for result in results:
            by_id.setdefault(result["tool_call_id"], []).append(result)
        for place, call in enumerate(calls):
            own = {"role": "assistant", "content": ""} if place else message
            split += own | {"tool_calls": [call]}, *by_id.pop(call["id"], ())
        split += [result for unasked in by_id.values() for result in unasked]
    return split


def thinking_in_content(chat: Messages) -> Messages:
    """Joins the thinking and the text before a call, of which gpt-oss's template takes only one."""

    def joined(message: Json) -> Json:
        thinking = next(filter(None, map(message.get, REASONING_NAMES)), "")
        rest = {name: value for name, value in message.items() if name not in REASONING_NAMES}
        return rest | {"content": f"{thinking}\n\n{message['content']}".strip()}

    return [joined(m) if _calls_in(m) and m["content"] else m for m in chat]


def calls_as_text(chat: Messages, call_format: CallFormat) -> Messages:
    def written(message: Json) -> Json:
        calls = call_format.write([call["function"] for call in message["tool_calls"]])
        rest = {name: value for name, value in message.items() if name != "tool_calls"}
        return rest | {"content": f"{message['content']}\n{calls}".lstrip()}

    return [written(message) if _calls_in(message) else message for message in chat]


def results_as_text(chat: Messages) -> Messages:
    plain = []
    for are_results, messages in groupby(chat, lambda message: message["role"] == "tool"):
        if are_results:
            texts = [f"<tool_response>\n{each['content']}\n</tool_response>" for each in messages]
            plain.append({"role": "user", "content": "\n".join(texts)})
        else:
            plain += messages
    return plain


def tools_as_text(
    chat: Messages, tools: Sequence[Mapping[str, Any]], call_format: CallFormat
) -> Messages:
    """Lists the tools in the first message, since the template may know no system message."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    offer = _OFFER.format(tools=listed, example=call_format.write([_EXAMPLE]))
    return [chat[0] | {"content": f"{offer}\n\n{chat[0]['content']}"}, *chat[1:]]


def developer_as_system(chat: Messages) -> Messages:
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in chat]


def one_system_message(chat: Messages) -> Messages:
    """Merges the leading system messages. A later one keeps its place, as the user's."""
    count = next((n for n, message in enumerate(chat) if message["role"] != "system"), len(chat))
    return [*_merged(chat[:count]), *system_as_user(chat[count:])]


def system_as_user(chat: Messages) -> Messages:
    """Merges each system message into the user's messages next to it."""
    plain: Messages = []
    for is_prompt, run in groupby(chat, lambda message: message["role"] in ("system", "user")):
        messages = [*run]
        if is_prompt and any(message["role"] == "system" for message in messages):
            messages = _merged([message | {"role": "user"} for message in messages])
        plain += messages
    return plain


def alternating(chat: Messages) -> Messages:
    """Makes the user and the assistant take turns, with the user first."""
    merged = _merged(chat)
    start = next(
        (n for n, message in enumerate(merged) if message["role"] != "system"), len(merged)
    )
    if start == len(merged) or merged[start]["role"] != "user":
        merged.insert(start, {"role": "user", "content": _BLANK})
    return merged


def answering_results(chat: Messages) -> Messages:
    """Adds a blank answer after tool use, for templates that do not count a call as a turn."""
    answered = chat[:1]
    for message in chat[1:]:
        if message["role"] == "user" and (
            answered[-1]["role"] == "tool" or _calls_in(answered[-1])
        ):
            answered.append({"role": "assistant", "content": _BLANK})
        answered.append(message)
    return answered


def without_empty_answers(chat: Messages) -> Messages:
    def is_empty(message: Json) -> bool:
        return message["role"] == "assistant" and not (message["content"] or _calls_in(message))

    return [message | {"content": _BLANK} if is_empty(message) else message for message in chat]


def _merged(chat: Messages) -> Messages:
    """Joins neighbouring messages of one role. Results stay apart, since each has its own id."""
    merged: Messages = []
    for role, run in groupby(chat, lambda message: message["role"]):
        if len(messages := [*run]) == 1 or role == "tool":
            merged += messages
            continue
        fields = {name: value for message in messages for name, value in message.items()}
        fields["content"] = "\n\n".join(filter(None, (each["content"] for each in messages)))
        calls = [call for message in messages for call in _calls_in(message)]
        merged.append(fields | {"tool_calls": calls} if calls else fields)
    return merged
