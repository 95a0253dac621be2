"""Parses a request's body. It ignores an unknown field, but refuses a feature that specc lacks."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from typing_extensions import Self

from specc.runtime.limits import MAX_LOGGED_NAMES
from specc.runtime.values import Json
from specc.tools.serving.choices import require_few_values, without_defaults
from specc.tools.serving.contents import content_of
from specc.tools.serving.dialect.errors import ApiError

Item = TypeVar("Item")
ListOf = Annotated[list[Item], Field(fail_fast=True)]
_CODES = {"missing": "missing_required_parameter", "json_invalid": "invalid_json"}


class Object(BaseModel):
    model_config = ConfigDict(strict=True)
    # These fields would change the answer, so each is refused unless it has one of these values.
    lacks: ClassVar[Mapping[str, Sequence[Any]]] = {}
    # Other servers' names, and the fields that they mean.
    aliases: ClassVar[Mapping[str, str]] = {}
    labels: ClassVar[Sequence[str]] = ()  # These are ignored without a word in the log.

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        given = without_defaults(given, cls.lacks)
        if name := next(filter(given.__contains__, cls.lacks), None):
            message = f"specc does not support {name}; leave it out"
            raise ApiError(400, message, "unsupported_parameter", name)
        for alias in filter(given.__contains__, cls.aliases):
            given.setdefault(cls.aliases[alias], given.pop(alias))
        known = cls.model_fields
        if info.context is not None and not issubclass(cls, Echoed):
            unknown = (
                f"the field {n!a:.80}" for n in given if n not in known and n not in cls.labels
            )
            info.context.extend(islice(unknown, MAX_LOGGED_NAMES))
        return {name: given[name] for name in known if name in given}


class Echoed(Object):
    """A part of a reply that a client sends back. Whatever it has added is no news."""


class Body(Object):
    model: str | None = None
    _unknown: list[str]

    @classmethod
    def parse(cls, content: bytes) -> Self:
        require_few_values(content, "the body")
        unknown: list[str] = []
        try:
            body = cls.model_validate_json(content.removeprefix(b"\xef\xbb\xbf"), context=unknown)
        except ValidationError as invalid:
            error = invalid.errors()[0]
        else:
            body._unknown = unknown
            return body
        param = ".".join(map(str, error["loc"]))[:80] or None
        other = "invalid_type" if error["type"].endswith("_type") else "invalid_value"
        message = f"{param or 'the body'}: {error['msg']}"
        raise ApiError(400, message, _CODES.get(error["type"], other), param)

    @property
    def ignored(self) -> list[str]:
        """A phrase for each thing in the body that has no effect."""
        return self._unknown


class TextPart(Echoed):
    aliases = {"refusal": "text"}
    type: Literal["text", "input_text", "output_text", "reasoning_text", "refusal"]
    text: str

    def for_template(self) -> str:
        return self.text


class ImagePart(Echoed):
    """Each dialect has its own form of it."""

    def for_template(self) -> Json:
        raise NotImplementedError


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[ListOf[Item], BeforeValidator(_as_parts)]  # A string stands for one part.


def joined(parts: Sequence[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


def as_content(parts: Sequence[TextPart | ImagePart]) -> str | list[Json]:
    return content_of(part.for_template() for part in parts)
