"""Carries a text between the target's tokens and those of a draft model with another tokenizer."""

import re
import sys
from codecs import getincrementaldecoder
from collections.abc import Iterable, Sequence
from contextlib import suppress

from tokenizers import Tokenizer

from specc.runtime.bundle.manifest import TextEntry
from specc.runtime.errors import SpeccError
from specc.runtime.text.contents import without_pictures
from specc.runtime.text.prompts import Chat, PromptEncoder
from specc.runtime.text.vocabulary import Vocabulary
from specc.runtime.values import Json

_READ_CHARACTERS = 1 << 13  # A drafter reads only a long prompt's end, so no more is tokenized.
_LAST_WORD = re.compile(r"\s*\S{0,16}\s*$")  # What follows can change only these tokens.
_LONGEST_WORD = 48


class Translator:
    def __init__(self, own: Tokenizer, entry: TextEntry, target: Tokenizer) -> None:
        self._encoder = PromptEncoder(own, entry, sys.maxsize)
        self.own, self.target = self._encoder.vocabulary, Vocabulary(target)

    def own_text(self, prompt: Sequence[int], chat: Chat | None) -> "OwnText":
        """Starts the drafter's version of a prompt, in its own template if that takes the chat."""
        if chat and chat.variables.get("add_generation_prompt"):
            with suppress(SpeccError):
                return OwnText(self, self._encoder.encode(_last_messages(chat), raw=False), "")
        text = self.target.tokenizer.decode(prompt[-_READ_CHARACTERS // 4 :])
        settled, word = _split(text)
        return OwnText(self, self.own.tokenizer.encode(settled).ids, word)

    def to_target(self, own_tokens: Iterable[int]) -> list[int]:
        spelled = b"".join(map(self.own.bytes_of, own_tokens))
        return _continuation(self.target, spelled.decode(errors="ignore"))


class OwnText:
    """A request's text in the drafter's tokens. `settled` only ever grows."""

    def __init__(self, translator: Translator, settled: list[int], word: str) -> None:
        self.settled = settled
        self._translator = translator
        self._word = word
        self._decoder = getincrementaldecoder("utf-8")("ignore")

    def add(self, target_tokens: Iterable[int]) -> None:
        target = self._translator.target
        spelled = b"".join(map(target.bytes_of, filter(target.is_text, target_tokens)))
        settled, self._word = _split(self._word + self._decoder.decode(spelled))
        self.settled += _continuation(self._translator.own, settled)

    @property
    def unsettled(self) -> list[int]:
        return _continuation(self._translator.own, self._word)


def _split(text: str) -> tuple[str, str]:
    found = _LAST_WORD.search(text, max(len(text) - _LONGEST_WORD, 0))
    start = found.start() if found else len(text)
    return text[:start], text[start:]


def _continuation(vocabulary: Vocabulary, text: str) -> list[int]:
    """Tokenizes it after a character that it cannot join, as a text's start may gain a space."""
    anchor, encode = "0" if text[:1].isalpha() else "a", vocabulary.tokenizer.encode
    before, tokens = (encode(own, add_special_tokens=False).ids for own in (anchor, anchor + text))
    return list(tokens[len(before) :])


def _last_messages(chat: Chat) -> list[Json]:
    """Keeps only plain text, which any template takes."""
    messages: list[Json] = []
    left = _READ_CHARACTERS
    for message in reversed(chat.messages):
        role = message["role"] if message["role"] in ("system", "assistant") else "user"
        text = without_pictures(message.get("content") or "")
        messages.insert(0, {"role": role, "content": text[-left:]})
        if (left := left - len(messages[0]["content"]) - len(role)) <= 0:
            break
    return messages
