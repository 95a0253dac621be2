"""A spread of JSON Schemas, as pydantic writes them for applications, and as people do."""

from datetime import date
from enum import Enum
from typing import Annotated, Literal
from uuid import UUID

from pydantic import BaseModel, ConfigDict, Field

Short = Annotated[str, Field(max_length=12)]
Count = Annotated[int, Field(ge=0, le=999)]


class Closed(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Priority(Enum):
    LOW, HIGH = "low", "très haut"


class Ticket(Closed):
    title: Short
    priority: Priority
    due: date | None
    tags: list[Short] = Field(max_length=2)


class Cat(Closed):
    kind: Literal["cat"]
    lives: Annotated[int, Field(ge=1, le=9)]


class Dog(Closed):
    kind: Literal["dog"]
    is_good: bool


class Owner(Closed):
    id: UUID
    pet: Cat | Dog = Field(discriminator="kind")


class Node(Closed):
    value: Count
    next: "Node | None"


class Line(Closed):
    sku: Annotated[str, Field(pattern=r"^[A-Z]{2}-[0-9]{3}$")]
    count: Annotated[int, Field(ge=-20, le=60, multiple_of=5)]


class Order(Closed):
    lines: list[Line] = Field(min_length=1, max_length=2)
    place: tuple[Count, bool]


SCHEMAS = {
    **{model.__name__: model.model_json_schema() for model in (Ticket, Owner, Node, Order)},
    "constants": {"enum": ["a</s>b", "<tool_call>", 1.5, None, {"鹿": [True]}]},
    "exact": {"anyOf": [{"const": 2**53 + 1}, {"type": "integer", "enum": [2**63, 2**64 + 1]}]},
    "all of": {"allOf": [{"type": "integer", "minimum": 7}, {"exclusiveMaximum": 70}]},
    "formats": {"anyOf": [{"type": "string", "format": name} for name in ("ipv4", "date")]},
}
