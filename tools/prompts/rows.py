"""Finds the prompt, the id and the options in one row of a prompt file."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from specc.runtime import SpeccError
from specc.runtime.options import OPTIONS, STRUCTURES, Options
from specc.runtime.text.prompts import Prompt
from specc.tools.prompts.structure import with_structure

ID_FIELDS = ("id", "custom_id", "question_id")

_PROMPT_FIELDS = {"prompt", "turns", "messages", "conversations"}
_DEFAULT_TASK = "prompts"
# Spec-Bench counts MT-Bench's eight categories as one task.
_MT_BENCH = (
    *("writing", "roleplay", "reasoning", "math"),
    *("coding", "extraction", "stem", "humanities"),
)
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "developer": "system"}
_LABELS = ("model", "user", "metadata", "store", "stream")  # A batch file's rows may have these.


@dataclass(frozen=True)
class PromptLine:
    prompt: Prompt
    task: str = _DEFAULT_TASK
    origin: str = ""  # The file and line, as a prefix for an error.
    ids: Mapping[str, Any] = field(default_factory=dict)  # The output echoes these fields.
    options: Mapping[str, Any] = field(default_factory=dict)  # These are the row's own options.

    @property
    def structure(self) -> dict[str, Any]:
        """The row's schema or grammar, which benchmarks take as a part of the prompt."""
        return {name: self.options[name] for name in STRUCTURES if name in self.options}


def read_row(row: Any, origin: str) -> PromptLine:
    row = {"prompt": row} if isinstance(row, str) else row
    try:
        if not isinstance(row, dict):
            raise _no_prompt()
        row = {name: value for name, value in row.items() if value is not None}
        if isinstance(row.get("body"), dict) and "custom_id" in row:
            beside = {name: row[name] for name in row.keys() - _PROMPT_FIELDS}
            row = beside | _batch_body(row["body"])
        row = _under_option_names(row)
        prompt = _with_system(_prompt(row), row.get("system"))
        options = {name: _whole(row[name]) for name in OPTIONS if name in row}
        if not isinstance(options.get("raw", False), bool):
            raise SpeccError("raw must be true or false")
        Options(**options)
    except SpeccError as error:
        raise SpeccError(f"{origin}{error}") from error
    task = str(row.get("category") or _DEFAULT_TASK)
    task = "conversation" if "turns" in row and task in _MT_BENCH else task
    ids = {name: row[name] for name in ID_FIELDS if name in row}
    return PromptLine(prompt, task, origin, ids, options)


def _prompt(row: Mapping[str, Any]) -> Prompt:
    match row:
        case {"prompt": str(prompt)} | {"turns": [str(prompt), *_]}:
            return prompt
        case {"messages": list(messages)}:
            return list(map(plain_message, messages))
        case {"conversations": list(turns)}:  # ShareGPT's chats end with the answer.
            messages = list(map(plain_message, turns))
            while messages and messages[-1]["role"] == "assistant":
                messages.pop()
            return messages
    raise _no_prompt()


def _with_system(prompt: Prompt, system: Any) -> Prompt:
    """Adds a system prompt, merged with the chat's own, since most templates take only one."""
    is_empty = not (prompt.strip() if isinstance(prompt, str) else prompt)
    if is_empty or not system:  # An empty prompt stays empty, so that it is refused.
        return prompt
    if not isinstance(system, str | list):
        raise SpeccError("system must be a string")
    first = plain_message({"role": "system", "content": system})
    chat: Any = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    match chat:
        case [{"role": "system", "content": str(own)}, *rest]:
            texts = dict.fromkeys(filter(None, (first["content"], own)))
            return [first | {"content": "\n\n".join(texts)}, *rest]
    return [first, *chat]


def _under_option_names(row: Mapping[str, Any]) -> dict[str, Any]:
    """Renames OpenAI's and vLLM's fields for a structure and for the answer's length."""
    row = with_structure(row)
    if "max_completion_tokens" in row:
        row["max_tokens"] = row.pop("max_completion_tokens")
    return row


def _whole(value: Any) -> Any:
    """Turns 6.0 into 6, since pandas writes it so. A very large float may have lost digits."""
    if isinstance(value, list):
        return [item if isinstance(item, list) else _whole(item) for item in value]
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return int(value) if is_whole else value


def plain_message(message: Any) -> dict[str, Any]:
    match message:
        case {"from": str(role), "value": str(content)}:
            return {"role": _ROLES.get(role.lower(), role.lower()), "content": content}
        case {"role": str(), "content": list(parts)}:
            return plain_message(message | {"content": "\n".join(map(_text_part, parts))})
        case {"role": str(role), "content": str()} | {"role": str(role), "tool_calls": [_, *_]}:
            return {**message, "role": role.strip().rstrip(".:").lower()}
    raise SpeccError("each message needs a role and a content, which are strings")


def _text_part(part: Any) -> str:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
    raise SpeccError("a message's content can only be text")


def _batch_body(body: Mapping[str, Any]) -> dict[str, Any]:
    """Renames a request in OpenAI's batch format to the fields that other rows use."""
    row = {name: value for name, value in body.items() if value is not None and name not in _LABELS}
    row = _under_option_names(row)
    if "messages" not in row:
        row["raw"] = True
    else:
        alternatives = row.pop("top_logprobs", 0)
        if row.pop("logprobs", False):
            row["logprobs"] = alternatives
        if isinstance(row["messages"], list):
            messages = map(plain_message, row["messages"])
            row["messages"] = [m | {"role": _ROLES.get(m["role"], m["role"])} for m in messages]
    if row.get("n") == 1:
        del row["n"]
    if unknown := row.keys() - {"prompt", "messages", *OPTIONS}:
        raise SpeccError(f"specc does not support {min(unknown)!r:.40} in a batch; leave it out")
    return row


def _no_prompt() -> SpeccError:
    return SpeccError('expected an object with "prompt", "messages", "conversations" or "turns"')
