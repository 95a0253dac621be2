"""Stops a message from injecting control (special) tokens, which only the template may write.

Such spellings are disguised while the template renders. The template's own control tokens then get
secret names, under which a second tokenizer finds them, and it reads all else as text. So the chat
is still tokenized in one piece, and only the spelled text comes out differently.
"""

import re
import secrets
from collections import Counter
from functools import cached_property

from tokenizers import AddedToken, Tokenizer

from specc.runtime.text.vocabulary import Vocabulary


class ControlGuard:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._tokenizer = vocabulary.tokenizer
        # A tokenizer that splits its special tokens has nothing to guard.
        controls = {} if self._tokenizer.encode_special_tokens else vocabulary.controls
        self._controls = dict(sorted(controls.items(), key=lambda item: -len(item[1])))
        # They are digits, which no template filter or normalizer changes.
        self._disguise, self._alias = (f"7{secrets.randbelow(10**20):020}" for _ in range(2))
        self._disguised = re.compile(f"{self._disguise}([0-9]{{8}})")

    def spelled_in(self, text: str) -> list[int]:
        return [token for token, name in self._controls.items() if name in text]

    def disguise(self, text: str, tokens: list[int]) -> str:
        for token in tokens:
            text = text.replace(self._controls[token], f"{self._disguise}{token:08}")
        return text

    def reveal(self, text: str) -> str:
        return self._disguised.sub(self._name, text)

    def is_needed(self, chat: str, tokens: list[int]) -> bool:
        """Whether a normalizer has made a control token out of text that only looks like one."""
        found = Counter(token for token in tokens if token in self._controls)
        return any(count > chat.count(self._controls[token]) for token, count in found.items())

    def encode(self, chat: str) -> list[int]:
        chat, (tokenizer, originals) = self._with_aliases(chat), self._aliased
        (encoding,) = tokenizer.encode_batch([chat], add_special_tokens=False)
        tokens = []
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self._controls and self._controls[token] in self._normal(chat[start:end]):
                # The model's own vocabulary holds it too.
                letters = map(tokenizer.model.tokenize, self._controls[token])
                tokens += [part.id for letter in letters for part in letter]
            else:
                tokens.append(originals.get(token, token))
        return tokens

    def _normal(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def _name(self, disguised: re.Match[str]) -> str:
        return self._controls.get(int(disguised[1]), "")

    def _with_aliases(self, chat: str) -> str:
        """Renames the template's control tokens, wherever the tokenizer itself finds them."""
        blanked = self._disguised.sub(lambda found: "?" * len(self._name(found)), chat)
        (encoding,) = self._tokenizer.encode_batch([blanked], add_special_tokens=False)
        chat, parts, done = self.reveal(chat), [], 0
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (name := self._controls.get(token)) and (at := blanked.find(name, start, end)) >= 0:
                parts += [chat[done:at], f"{self._alias}{token:08}"]
                done = at + len(name)
        return "".join([*parts, chat[done:]])

    @cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, int]]:
        tokenizer, added = Tokenizer.from_str(self._tokenizer.to_str()), []
        tokenizer.encode_special_tokens = True
        originals = self._tokenizer.get_added_tokens_decoder()
        for token in self._controls:
            traits = ("lstrip", "rstrip", "normalized")
            settings = {trait: getattr(originals[token], trait) for trait in traits}
            added.append(AddedToken(f"{self._alias}{token:08}", special=False, **settings))
        tokenizer.add_tokens(added)
        ids = {alias.content: id_ for id_, alias in tokenizer.get_added_tokens_decoder().items()}
        aliases = (ids[alias.content] for alias in added)
        return tokenizer, dict(zip(aliases, self._controls, strict=True))
