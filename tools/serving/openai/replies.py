"""A request's updates in OpenAI's forms: whole, or as chunks."""

import secrets
import time
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

from specc.runtime import Result
from specc.runtime.scheduling.answer import Update
from specc.tools.serving.choices import TokenText

Json = dict[str, Any]


class Reply:
    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, model: str, token_text: TokenText, n: int, with_logprobs: bool) -> None:
        identifier = f"{self.id_prefix}-{secrets.token_hex(12)}"
        self._head = {"id": identifier, "created": int(time.time()), "model": model}
        self._token_text = token_text
        self._n = n
        self._with_logprobs = with_logprobs
        self._results: dict[int, Result] = {}
        self._offsets: dict[int, int] = {}  # for each choice that has begun, its tokens' characters

    def whole(self, updates: Sequence[Update]) -> Json:
        choices = [self._choice(i, update, streamed=False) for i, update in enumerate(updates)]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": self._usage()}

    def chunk(self, index: int, update: Update) -> Json:
        choice = self._choice(index, update, streamed=True)
        return self._head | {"object": self.chunk_kind, "choices": [choice]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.chunk_kind, "choices": [], "usage": self._usage()}

    def _choice(self, index: int, update: Update, streamed: bool) -> Json:
        text = self._text(update.text, streamed, first=index not in self._offsets)
        self._offsets.setdefault(index, 0)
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
        content = [
            self._token(entry.token_id, entry.logprob)
            | {"top_logprobs": list(map(self._token, entry.top_token_ids, entry.top_logprobs))}
            for entry in update.logprobs
        ]
        return {"content": content}

    def _token(self, token: int, logprob: float) -> Json:
        text = self._token_text(token)
        whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if whole else None}


class CompletionReply(Reply):
    id_prefix, whole_kind, chunk_kind = "cmpl", "text_completion", "text_completion"

    def _text(self, text: str, streamed: bool, first: bool) -> Json:
        return {"text": text}

    def _logprobs(self, index: int, update: Update) -> Json:
        tokens = [self._token_text(entry.token_id) for entry in update.logprobs]
        *offsets, self._offsets[index] = accumulate(map(len, tokens), initial=self._offsets[index])
        return {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in update.logprobs],
            "text_offset": offsets,
            # The chosen token is always among them.
            "top_logprobs": [
                dict(
                    zip(map(self._token_text, entry.top_token_ids), entry.top_logprobs, strict=True)
                )
                | {token: entry.logprob}
                for token, entry in zip(tokens, update.logprobs, strict=True)
            ],
        }
