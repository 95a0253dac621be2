"""Reads a request and writes its responses, in the tensors of Triton's vLLM backend."""

import json
from base64 import b64decode
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from specc.runtime import SpeccError, TokenLogprobs
from specc.runtime.client import RuntimeClient
from specc.runtime.limits import (
    MAX_CHARACTERS_PER_TOKEN,
    MAX_IMAGE_BODY_BYTES,
    MAX_IMAGES,
    MAX_PARAMETER_BYTES,
)
from specc.runtime.options import OPTIONS, Options
from specc.runtime.scheduling.messages import StreamUpdate
from specc.runtime.values import Json
from specc.tools.prompts.rows import plain_message
from specc.tools.prompts.structure import with_structure
from specc.tools.serving.choices import (
    join_updates,
    make_request,
    most_body_bytes,
    require_few_values,
    with_aliases,
    without_defaults,
)
from specc.tools.serving.contents import (
    ONLY_DATA,
    content_of,
    image_of_bytes,
    image_of_url,
    with_images,
)

# Each tensor's type and length. An output of -1 has an element for each of the `n` choices.
OUTPUTS = {
    "text_output": ("STRING", -1),
    "finish_reason": ("STRING", -1),
    "cumulative_logprob": ("FP32", -1),
    "logprobs": ("STRING", -1),
    "num_input_tokens": ("UINT32", 1),
    "num_output_tokens": ("UINT32", -1),
    "reasoning": ("STRING", -1),
    "tool_calls": ("STRING", -1),
}
INPUTS = {
    "text_input": ("STRING", 1),
    "messages": ("STRING", 1),
    "image": ("STRING", -1),
    "sampling_parameters": ("STRING", 1),
    "stream": ("BOOL", 1),
    "exclude_input_in_output": ("BOOL", 1),
    **{f"return_{name}": ("BOOL", 1) for name in OUTPUTS if name != "text_output"},
}

_DTYPES = {"STRING": np.object_, "FP32": np.float32, "UINT32": np.uint32}
# These are vLLM's defaults.
_DEFAULTS: dict[str, Any] = {"max_tokens": 16, "temperature": 1.0, "n": 1}
_IDLE: dict[str, list[Any]] = {
    "best_of": [1],
    "include_stop_str_in_output": [False],
    "skip_special_tokens": [True],
}


class Exchange:
    def __init__(
        self,
        runtime: RuntimeClient,
        inputs: Mapping[str, Any],
        images: Sequence[bytes],
        parameters: str,
    ) -> None:
        """`inputs` holds each other tensor's first element, and `parameters` the request's own."""
        runtime.require_room()
        most_bytes = 4 * MAX_CHARACTERS_PER_TOKEN * runtime.context_length
        self._prompt = _text(inputs.get("text_input", b""), "text_input", most_bytes)
        self._stream = bool(inputs.get("stream"))
        chat = _chat(inputs["messages"], most_body_bytes(runtime)) if "messages" in inputs else None
        if chat is not None and self._prompt:
            raise SpeccError("give either text_input or messages")
        if len(images) > MAX_IMAGES:
            raise SpeccError(f"a prompt has at most {MAX_IMAGES} images")
        if len(images):
            chat = with_images(self._prompt if chat is None else chat, [*map(_image, images)])
        self._with_prompt = chat is None and not inputs.get("exclude_input_in_output", self._stream)
        if self._with_prompt and self._stream:
            raise SpeccError("a stream never holds the input; set exclude_input_in_output to true")
        if "sampling_parameters" in inputs:
            parameters = _text(
                inputs["sampling_parameters"], "sampling_parameters", MAX_PARAMETER_BYTES
            )
        usual = {"raw": chat is None, "split_reasoning": bool(inputs.get("return_reasoning"))}
        n, options = _parse_parameters(parameters, runtime, usual)
        self._outputs = ["text_output", *(name for name in OUTPUTS if inputs.get(f"return_{name}"))]
        if options.functions and "tool_calls" not in self._outputs:
            raise SpeccError("with tools, set return_tool_calls to true")
        self._vocabulary = runtime.vocabulary
        self._with_logprobs = options.logprobs is not None
        if "cumulative_logprob" in self._outputs:
            options = replace(options, logprobs=options.logprobs or 0)
        self.request = make_request(
            runtime, [self._prompt if chat is None else chat], n, options, self._with_prompt
        )
        self._unsent: list[list[StreamUpdate]] = [[] for _ in range(n)]
        self._reasons: list[str | None] = [None] * n
        self._sums = [0.0] * n

    @property
    def finished(self) -> bool:
        return all(self._reasons)

    def add(self, update: StreamUpdate) -> dict[str, NDArray[Any]] | None:
        """Takes an update, and returns the tensors of a response if one is due."""
        self._unsent[update.index].append(update)
        self._sums[update.index] += sum(entry.logprob for entry in update.logprobs)
        if update.result:
            self._reasons[update.index] = update.result.finish_reason
        if not (self.finished or (self._stream and not update.is_empty)):
            return None
        updates, self._unsent = join_updates(self._unsent), [[] for _ in self._unsent]
        before = self._prompt if self._with_prompt else ""
        values: dict[str, Any] = {
            "text_output": ((before + update.text).encode() for update in updates),
            "finish_reason": map(str, self._reasons),
            "cumulative_logprob": self._sums,
            "logprobs": map(self._logprobs, updates),
            "num_input_tokens": [len(self.request.prompts[0].tokens)],
            "num_output_tokens": (len(update.token_ids) for update in updates),
            "reasoning": (update.reasoning.encode() for update in updates),
            "tool_calls": (json.dumps([*map(asdict, update.tool_calls)]) for update in updates),
        }
        return {
            name: np.array(list(values[name]), _DTYPES[OUTPUTS[name][0]]) for name in self._outputs
        }

    def _logprobs(self, update: StreamUpdate) -> str:
        if not self._with_logprobs:
            return "null"
        return json.dumps(list(map(self._position, update.logprobs)))

    def _position(self, entry: TokenLogprobs) -> dict[int, dict[str, Any]]:
        ranks = {token: rank for rank, token in enumerate(entry.top_token_ids, 1)}
        top = dict(zip(entry.top_token_ids, entry.top_logprobs, strict=True))
        return {
            token: {
                "logprob": logprob,
                "rank": ranks.get(token),
                "decoded_token": self._vocabulary.text_of(token),
            }
            for token, logprob in ({entry.token_id: entry.logprob} | top).items()
        }


def _text(content: bytes, name: str, most_bytes: int) -> str:
    if len(content) > most_bytes:
        raise SpeccError(f"{name} exceeds {most_bytes:,} bytes")
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SpeccError(f"{name} is not UTF-8") from error


def _image(content: bytes) -> Json:
    """Takes a file's bytes, their base64 as vLLM's backend does, or a data: URL."""
    if len(content) > MAX_IMAGE_BODY_BYTES:
        raise SpeccError(f"an element of image exceeds {MAX_IMAGE_BODY_BYTES:,} bytes")
    if b"\0" in content or not content.isascii():  # No image file is text.
        return image_of_bytes(content)
    if content.startswith(b"data:"):
        return image_of_url(content.decode())
    try:
        return image_of_bytes(b64decode(content.translate(None, b"\r\n"), validate=True))
    except ValueError:
        raise SpeccError(f"{ONLY_DATA}; send the image's bytes, or their base64") from None


def _chat(content: bytes, most_bytes: int) -> list[Json]:
    text = _text(content, "messages", most_bytes)
    require_few_values(content, "messages")
    try:
        messages = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SpeccError(f"messages is not valid JSON ({error})") from error
    if not isinstance(messages, list):
        raise SpeccError("messages must be a JSON list")
    return [*map(_message, messages)]


def _message(message: Any) -> Json:
    match message:
        case {"role": str(), "content": list(parts)}:
            content = content_of(map(_piece, parts))
            return plain_message(message | {"content": ""}) | {"content": content}
    return plain_message(message)


def _piece(part: Any) -> str | Json:
    match part:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return image_of_url(url)
    raise SpeccError("a message's content can only hold text and image_url parts")


def _parse_parameters(text: str, runtime: RuntimeClient, usual: Json) -> tuple[Any, Options]:
    if len(text) > MAX_PARAMETER_BYTES:
        raise SpeccError(f"the sampling parameters exceed {MAX_PARAMETER_BYTES >> 20} MiB")
    try:
        given = json.loads(text.strip() or "{}")
    except (ValueError, RecursionError) as error:
        raise SpeccError(f"the sampling parameters are not valid JSON ({error})") from error
    if not isinstance(given, dict):
        raise SpeccError("the sampling parameters must be a JSON object")
    known = {"n", *OPTIONS} - {"prompt_logprobs"}
    given |= {name: _unquoted(name, given[name]) for name in given.keys() & {*known, *_IDLE}}
    given = with_aliases(with_structure(without_defaults(given, _IDLE)), runtime)
    if unknown := given.keys() - known:
        raise SpeccError(f"specc does not support {min(unknown)!r:.80}; leave it out")
    settings = {**_DEFAULTS, **usual, **runtime.defaults, **given}
    if not isinstance(settings["raw"], bool):
        raise SpeccError("raw must be true or false")
    return settings.pop("n"), Options(**settings)


def _unquoted(name: str, value: Any) -> Any:
    """Converts the numbers and booleans that clients of vLLM's backend send as strings."""
    if isinstance(value, str) and not (name in OPTIONS and str in OPTIONS[name].types):
        for number in (int, float):
            with suppress(ValueError):
                return number(value)
        return {"true": True, "false": False}.get(value.lower(), value)
    return value
