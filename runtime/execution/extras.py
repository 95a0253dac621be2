"""A prompt may have more than tokens: embeddings for some rows, and keys for its page hashes."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specc.runtime.engines.base import Embeddings
from specc.runtime.errors import SpeccError
from specc.runtime.execution.sequence import ExtraKey


class PromptExtras(NamedTuple):
    keys: Sequence[ExtraKey] = ()
    embeddings: Sequence[Embeddings] = ()

    def checked(self, tokens: int, size: int) -> "PromptExtras":
        """Returns a copy that also has a key for each span of embeddings, made from its content.

        `size` is that of one embedding, or 0 if the model takes none.
        """
        if not all(0 <= position < tokens for position, _ in self.keys):
            raise SpeccError(f"an extra key lies outside the prompt's {tokens} tokens")
        if self.embeddings and not size:
            raise SpeccError("this model takes no embeddings on this back end; give it only tokens")
        keys, spans, end = [*self.keys], [], 0
        for position, given in sorted(self.embeddings, key=lambda span: span.position):
            vectors = np.array(given, np.float32, order="C")
            if vectors.shape[1:] != (size,) or not (len(vectors) and np.isfinite(vectors).all()):
                raise SpeccError(f"embeddings must be one or more rows of {size} finite numbers")
            if not end <= position <= tokens - len(vectors):
                raise SpeccError(f"embeddings overlap, or lie outside the prompt's {tokens} tokens")
            keys.append(ExtraKey(position, hashlib.blake2b(vectors.data).digest()))
            spans.append(Embeddings(position, vectors))
            end = position + len(vectors)
        return PromptExtras(keys, spans)

    def embeddings_in(self, start: int, rows: int) -> list[Embeddings]:
        """Returns the parts that lie in a chunk of the prompt, with positions within that chunk."""
        return [
            Embeddings(max(at - start, 0), vectors[max(start - at, 0) : start + rows - at])
            for at, vectors in self.embeddings
            if start - len(vectors) < at < start + rows
        ]


NO_EXTRAS = PromptExtras()
