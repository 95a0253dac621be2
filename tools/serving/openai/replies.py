"""A request's updates in OpenAI's forms: whole, or as chunks."""

import secrets
import time
from collections.abc import Sequence
from functools import partial
from typing import Any

from specc.runtime import Result, TokenLogprobs
from specc.runtime.scheduling.answer import Update
from specc.runtime.text.vocabulary import Vocabulary

Json = dict[str, Any]
_LEAST_LOGPROB = -9999.0  # as at OpenAI, since JSON has no infinity


class Reply:
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, vocabulary: Vocabulary, n: int, with_logprobs: bool) -> None:
        identifier = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._vocabulary = vocabulary
        self._n = n
        self._with_logprobs = with_logprobs
        self._results: dict[int, Result] = {}
        self._begun: set[int] = set()  # the choices that have had a chunk
        self._with_text: set[int] = set()  # and those that have had a token of text

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = [self._choice(i, update, streamed=False) for i, update in enumerate(updates)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, update: Update) -> Json:
        choice = self._choice(index, update, streamed=True)
        return self._head | {"object": self.chunk_kind, "choices": [choice]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, update: Update, streamed: bool) -> Json:
        text = self._text(update.text, streamed, first=index not in self._begun)
        self._begun.add(index)
        if update.result:
            self._results[index] = update.result
        return {
            "index": index,
            **text,
            "logprobs": self._logprobs(index, update) if self._with_logprobs else None,
            "finish_reason": update.result.finish_reason if update.result else None,
        }

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        firsts = [result.stats for index, result in self._results.items() if index % self._n == 0]
        prompt = sum(stats.prompt_tokens for stats in firsts)
        completion = sum(result.stats.new_tokens for result in self._results.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in firsts)},
        }

    def _text(self, text: str, streamed: bool, first: bool) -> Json:
        raise NotImplementedError

    def _logprobs(self, index: int, update: Update) -> Json:
        raise NotImplementedError


class ChatReply(Reply):
    id_prefix, whole_kind, chunk_kind = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _text(self, text: str, streamed: bool, first: bool) -> Json:
        role = {"role": "assistant"} if first else {}
        return {"delta" if streamed else "message": {**role, "content": text}}

    def _logprobs(self, index: int, update: Update) -> Json:
        content = []
        for entry in update.logprobs:
            token = partial(self._token, first=index not in self._with_text)
            top = list(map(token, entry.top_token_ids, entry.top_logprobs))
            content.append(token(entry.token_id, entry.logprob) | {"top_logprobs": top})
            if self._vocabulary.is_text(entry.token_id):
                self._with_text.add(index)
        return {"content": content}

    def _token(self, token: int, logprob: float, first: bool) -> Json:
        spelling = self._vocabulary.bytes_of(token, first)
        text = spelling.decode(errors="replace")
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": list(spelling)}


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, update: Update) -> Json:
        return {
            "tokens": [self._name(entry.token_id) for entry in update.logprobs],
            "token_logprobs": [entry.logprob for entry in update.logprobs],
            "text_offset": update.offsets,
            "top_logprobs": list(map(self._top, update.logprobs)),
        }

    def _top(self, entry: TokenLogprobs) -> dict[str, float]:
        """The chosen token is always among them. Two tokens may have the same bytes."""
        logprobs = dict(zip(entry.top_token_ids, entry.top_logprobs, strict=True))
        logprobs[entry.token_id] = entry.logprob
        owners = {self._name(token): token for token in (*reversed(logprobs), entry.token_id)}
        names = {token: name for name, token in owners.items()}
        return {
            names.get(token, f"token_id:{token}"): max(logprob, _LEAST_LOGPROB)
            for token, logprob in logprobs.items()
        }

    def _name(self, token: int) -> str:
        spelling = self._vocabulary.bytes_of(token)
        try:
            return spelling.decode()
        except UnicodeDecodeError:  # OpenAI's form for a part of a character
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelling)
