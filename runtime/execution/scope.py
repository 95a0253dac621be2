"""A scope says who may reuse a request's pages, draft history and compiled grammar."""

import hashlib
import secrets
from collections.abc import Iterable
from typing import NamedTuple

_SALT_BYTES = 32


class Scope(NamedTuple):
    salt: bytes  # The request's pages are cached under it.
    readable: tuple[bytes, ...] = ()  # It may also reuse the pages under these, but adds none.
    is_private: bool = False  # No other request has its salt, so only its pages are kept.

    @classmethod
    def named(cls, cache_salt: str | None) -> "Scope":
        """Returns the scope of all requests that give this `cache_salt`, or that give none."""
        name = (cache_salt or "").encode(errors="surrogatepass")
        return cls(hashlib.blake2b(name, digest_size=_SALT_BYTES).digest())

    @classmethod
    def private(cls, readable: Iterable[bytes]) -> "Scope":
        return cls(secrets.token_bytes(_SALT_BYTES), tuple(readable), is_private=True)


UNSALTED = Scope.named(None)
