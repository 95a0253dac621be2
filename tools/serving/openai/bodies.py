"""Parses a request's body. A field that is not listed is refused, unless it asks for nothing."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from typing_extensions import Self

from specc.runtime import SpeccError
from specc.runtime.limits import MAX_BODY_VALUES
from specc.tools.serving.choices import without_defaults


class ApiError(SpeccError):
    def __init__(
        self, status: int, message: str, code: str | None = None, param: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


Item = TypeVar("Item")
ListOf = Annotated[list[Item], Field(fail_fast=True)]


class Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    idle: ClassVar[Mapping[str, Sequence[Any]]] = {}
    # These fields are accepted and ignored, whatever their value.
    labels: ClassVar[Sequence[str]] = ()

    @model_validator(mode="before")
    @classmethod
    def _drop_defaults(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        given = without_defaults(given, cls.idle)
        # Only the first error is reported, and each of a flood of them would take its time.
        known = cls.model_fields
        unknown = next((name for name in given if name not in (*known, *cls.labels)), None)
        return {name: value for name, value in given.items() if name in known or name == unknown}


class Echoed(Object):
    """A part of a reply that a client sends back, with whatever it has added."""

    model_config = ConfigDict(strict=True, extra="ignore")


class Body(Object):
    model: str | None = None

    @classmethod
    def parse(cls, content: bytes) -> Self:
        if _has_too_many_values(content):
            raise ApiError(400, f"the body holds more than {MAX_BODY_VALUES:,} JSON values")
        try:
            return cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as invalid:
            error = invalid.errors()[0]
        param = ".".join(map(str, error["loc"]))[:80] or None
        if error["type"] == "extra_forbidden":
            message = f"specc does not support {param}; leave it out"
            raise ApiError(400, message, "unsupported_parameter", param)
        raise ApiError(400, f"{param or 'the body'}: {error['msg']}", error["type"], param)


def _has_too_many_values(content: bytes) -> bool:
    """Counts values without parsing, since a parsed value can take a hundred times its bytes."""
    unescaped = content.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_BODY_VALUES:  # A named string has four quotes.
        return True
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    return sum(map(outside_strings.count, b",[{")) > MAX_BODY_VALUES
