"""Every answer that a schema's grammar lets end fits the schema, and what fits can be written."""

import json
import math
import random
import struct
import sys
from datetime import date, datetime, time
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any, Literal
from uuid import UUID

import jsonschema
import llguidance
import pydantic
import pytest
from pydantic import Field

from specc.runtime import SpeccError
from specc.runtime.text.grammar.refusals import plainly
from specc.runtime.text.parsing.formats import CALL_FORMATS
from specc.runtime.text.parsing.parser import AnswerParser
from specc.runtime.values import Function
from support.structure import schema_walks
from support.structure.schema_walks import Walker

FLOAT32, FLOAT64 = 3.4028234663852886e38, sys.float_info.max
LOOK_AHEAD = {"type": "string", "pattern": "^(?=a)", "maxLength": 2}
DIGIT = {"type": "integer", "minimum": 0, "maximum": 9}


def between(kind, least, most):
    return {"type": kind, "minimum": least, "maximum": most}


def closed(**properties):
    rest = {"required": [*properties], "additionalProperties": False}
    return {"type": "object", "properties": properties, **rest}


def optional(count):
    return {"type": "object", "properties": {f"p{n}": DIGIT for n in range(count)}}


def answers(walker, count=20, seed=0):
    rng = random.Random(seed)
    return [answer for _ in range(count) if (answer := walker.walk(rng)) is not None]


def validator(schema):
    kind = jsonschema.validators.validator_for(schema)
    return kind(schema, format_checker=jsonschema.FormatChecker())


def test_answers_fit_generated_schemas():
    checked = 0
    for seed in range(200):
        schema = schema_walks.document(random.Random(seed))
        try:
            walker = Walker(json_schema=schema)
        except SpeccError as error:
            assert ", at #" in str(error), schema
            continue
        for answer in answers(walker, 6, seed):
            assert validator(schema).is_valid(json.loads(answer)), (schema, answer)
            checked += 1
    assert checked > 800


def test_a_range_allows_just_the_numbers_inside_it():
    rng = random.Random(0)
    for _ in range(60):
        bounds = {k: v for k, v in schema_walks.numeric(rng).items() if k != "multipleOf"}
        schema = {"type": ["number", "null"], "minimum": -FLOAT64, "maximum": FLOAT64} | bounds
        walker, fits = Walker(json_schema=schema), validator(schema).is_valid
        near = [math.nextafter(b, to) for b in bounds.values() for to in (-FLOAT64, b, FLOAT64)]
        anywhere = struct.unpack("5d", rng.randbytes(40))
        for number in filter(math.isfinite, [*near, *anywhere, *range(-2, 12), 0.2, 0.5]):
            number += 0  # -0.0 is written as 0.0
            for text in (repr(number), format(Decimal(repr(number)), "f")):
                if "." in text or abs(number) < 2**53:
                    assert walker.accepts(text) == fits(number), (schema, text)


CASES = [  # a schema, answers that it allows, and answers that it does not
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0.5;0.2;1e-9", "0;0.0;1e-999"),
    (
        {"type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 1.5},
        "1.25;1.0001",
        "1;1.0;1.5;1.00000000000000000001;1.49999999999999999999",
    ),
    (
        {"$schema": "http://json-schema.org/draft-04/schema#", "exclusiveMinimum": True}
        | between("number", 0, 0.5),
        "0.1",
        "0",
    ),
    ({"enum": [1234567890123456789]}, "1234567890123456789", "1234567890123456768"),
    ({"const": FLOAT64}, f"{FLOAT64}", "1e308"),
    ({"const": 9007199254740993}, "9007199254740993", "9007199254740992"),
    ({"const": {"a": [2**64 + 1]}}, f'{{"a": [{2**64 + 1}]}}', f'{{"a": [{2**64}]}}'),
    ({"type": "number", "maximum": 1e20}, f"1e20;{10**20};-6.02e23", f"{10**20 + 1};1.1e20"),
    (between("integer", -(2**63), 2**63 - 1), f"{-(2**63)};{2**63 - 1}", f"{2**63};{-(2**63) - 1}"),
    (between("integer", 0, 2**64 - 1), f"0;{2**64 - 1}", f"-1;{2**64}"),
    (between("number", -FLOAT32, FLOAT32), f"{FLOAT32};{-FLOAT32};1.5", "3.5e38"),
    (between("number", -FLOAT64, FLOAT64), f"{FLOAT64};5e-324;7", "1.8e308"),
    ({"type": "number"}, "9.9e307;-2.5E-07", "1e999"),
    ({"type": "integer", "multipleOf": 1000}, f"-3000;{17 * 10**17}", "1500"),
    (between("number", 0, 10**6) | {"multipleOf": 0.25}, "3;3.5;3.50;0.25", "3.2;-0.25"),
    (
        {"type": "object", "properties": {"a": DIGIT}},
        '{"a": 1, "b": "x"};{"ab": []}',
        r'{"a": 1, "a": "x"};{"a": 1, "\u0061": "x"}',
    ),
    (
        optional(3) | {"minProperties": 2},
        '{"p0": 1, "p2": 1};{"p1": 1, "x": 1}',
        '{"x": 1, "x": 1}',
    ),
    (optional(3) | {"maxProperties": 1}, '{};{"p2": 1};{"x": 1}', '{"p0": 1, "x": 1}'),
    (optional(490), '{"p0": 1, "p489": 1}', '{"p3": 10}'),
    (optional(981) | {"required": ["p0"]}, '{"p0": 1, "p1": 1, "p980": 1}', "{}"),
    (
        closed(**{"not": DIGIT, "$ref": {"const": {"$ref": "#"}}}) | {"default": {"not": {}}},
        '{"not": 1, "$ref": {"$ref": "#"}}',
        "{}",
    ),
    ({"type": "string", "format": "date"}, '"2024-02-29"', '"2023-02-29";"0000-01-01"'),
    ({"type": "string", "pattern": r"^\W[\s\S]$"}, r'"-é";"-\u001c"', '"éa"'),
    ({"enum": ["a", "bb", "\x7f", 3], "maxLength": 1, "maximum": 2}, '"a";"\x7f"', '"bb";3'),
    ({"oneOf": [between("integer", 0, 3), between("integer", 4, 9)]}, "3;4", "10"),
    (
        {"type": "object", "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        '{"a": 1, "c": 1};{"b": 1}',
        '{};{"a": 1, "b": 1};{"b": 1, "a": 1}',
    ),
    ({"type": "array", "items": {"$ref": "#"}, "maxItems": 1}, "[[[]]]", "[[], []]"),
    (
        {"$id": "urn:a", "$ref": "#d", "$defs": {"a/b": DIGIT | {"$anchor": "d"}}}
        | {"allOf": [{"$ref": "#/$defs/a~1b"}]},
        "9",
        "10",
    ),
    (
        {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array"}
        | {"items": [DIGIT], "additionalItems": False},
        "[];[1]",
        "[1, 1]",
    ),
    (
        {"anyOf": [{"type": "number"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*$"}]},
        "1.5",
        '"+"',
    ),
    (
        closed(a={"items": DIGIT}) | {"x-guidance": {"whitespace_flexible": True}},
        '{\n "a" :[1,2 ]\n};{"a": []}',
        '{"a": [1 2]}',
    ),
]


@pytest.mark.parametrize(("schema", "allowed", "forbidden"), CASES, ids=range(len(CASES)))
def test_the_edges_of_a_schema(schema, allowed, forbidden):
    walker = Walker(json_schema=schema)
    assert [text for text in allowed.split(";") if not walker.accepts(text)] == []
    assert [text for text in forbidden.split(";") if walker.accepts(text)] == []
    for answer in [*allowed.split(";"), *answers(walker, 5)]:
        validator(schema).validate(json.loads(answer))


def test_a_step_is_exact():
    """jsonschema divides doubles, and so finds that 0.07 is no multiple of 0.01."""
    for step in ("0.01", "0.3", "25", "60", "1000000"):
        walker = Walker(json_schema=between("number", 0, 10**12) | {"multipleOf": float(step)})
        assert all(Fraction(answer) % Fraction(step) == 0 for answer in answers(walker))
        assert walker.accepts(str(7 * Decimal(step)))


Colour = Enum("Colour", {"RED": "red", "BLUE": "blue"})
PYDANTIC_TYPES = [
    *(pydantic.UUID1, pydantic.UUID4, UUID, Path, bytes, pydantic.Base64Bytes, pydantic.SecretStr),
    *(date, time, datetime, pydantic.IPvAnyAddress, pydantic.PositiveFloat, pydantic.JsonValue),
    *(dict[Literal["a", "b"], int], dict[Colour, float], dict[UUID, bool], dict[str, Any]),
    *(tuple[()], tuple[int, str], tuple[float, ...], Annotated[list[int], Field(max_length=10**5)]),
    Annotated[dict[Annotated[str, Field(max_length=2)], int], Field(min_length=1)],
    Annotated[float, Field(gt=0, lt=1, multiple_of=0.1)],
]


@pytest.mark.parametrize("kind", PYDANTIC_TYPES, ids=str)
def test_pydantic_reads_the_answers_to_its_schemas(kind):
    adapter = pydantic.TypeAdapter(kind)
    found = answers(Walker(json_schema=adapter.json_schema()), 10)
    assert found
    for answer in found:
        adapter.validate_json(answer)


REFERENCES = {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(2000)} | {"2000": DIGIT}
UNENFORCEABLE = [
    (LOOK_AHEAD, r'"pattern" .\^\(\?=a\). looks ahead .*, at #/properties/x'),
    ({"type": "string", "pattern": "(a"}, "unclosed group"),
    ({"type": "string", "format": "regex"}, '"format" regex'),
    ({"type": "array", "uniqueItems": True}, '"uniqueItems" is not supported'),
    ({"if": {}, "then": {}}, '"if" is not supported'),
    ({"type": "dict"}, "\"type\" cannot be 'dict'"),
    ({"oneOf": [DIGIT, {"type": "number"}]}, '"oneOf" has alternatives'),
    ({"type": "object", "minProperties": 2}, '"minProperties" counts keys'),
    ({"patternProperties": {"(?=a)": {}}}, '"patternProperties" has the unsupported regex'),
    ({"type": "number", "multipleOf": 2**31}, '"multipleOf" needs'),
    ({"$ref": "https://example.com/a"}, "not in the schema"),
    ({"$ref": "#/properties/x"}, '"\\$ref" leads back to itself'),
    ({"$ref": "#"}, "no value can end"),
    (between("integer", 0.2, 0.8), "no value fits the minimum and maximum, at #/properties/x"),
    (optional(491), "too many optional properties"),
]
TOO_MUCH = [
    (optional(400) | {"maxProperties": 2}, "counted properties nest too deeply"),
    ({"allOf": [{"anyOf": [{"minimum": n}, {"maximum": n}]} for n in range(40)]}, "too many"),
    ({"$ref": "#/$defs/0", "$defs": REFERENCES, "$id": "chain"}, "nest too deeply"),
]


def calling(schema, strict, form="hermes", **options):
    tools = [{"name": "look_up", "parameters": schema, "strict": strict}]
    return Walker(form, tools=tools, **options or {"tool_choice": "required"})


def call(form="hermes", **arguments):
    return CALL_FORMATS[form].write([{"name": "look_up", "arguments": arguments}])


@pytest.mark.parametrize(("part", "cause"), UNENFORCEABLE, ids=[c for _, c in UNENFORCEABLE])
def test_only_a_strict_tool_is_refused_and_of_another_the_rest_is_enforced(part, cause):
    schema = closed(x=part, n=DIGIT)
    with pytest.raises(SpeccError, match=f"in the tool look_up, .*{cause}"):
        calling(schema, strict=True)
    walker = calling(schema, strict=False)
    first = CALL_FORMATS["hermes"].opener
    found = [json.JSONDecoder().raw_decode(each, len(first) + 1)[0] for each in answers(walker, 5)]
    assert found and all(each["arguments"]["n"] in range(10) for each in found)


@pytest.mark.parametrize(("part", "cause"), TOO_MUCH, ids=[cause for _, cause in TOO_MUCH])
def test_a_schema_that_takes_too_much_is_refused_unless_it_is_not_strict(part, cause):
    with pytest.raises(SpeccError, match=cause):
        Walker(json_schema=closed(x=part))
    assert calling(closed(x=part), strict=False).accepts(call(x=1))


@pytest.mark.parametrize("form", ["hermes", "qwen3_xml"])
@pytest.mark.parametrize("options", [{"tool_choice": "required"}, {"parallel_tool_calls": False}])
def test_a_look_ahead_leaves_a_tool_that_is_not_strict_callable(form, options):
    walker = calling(closed(x=LOOK_AHEAD, n=DIGIT), False, form, **options)
    assert walker.accepts(call(form, x="b", n=9))
    assert not walker.accepts(call(form, x="b", n=10))
    assert walker.accepts(call(form, x="abc", n=9)) == (form == "qwen3_xml")


def arguments_in(text, schema, form, strict=True):
    parser = AnswerParser(None, CALL_FORMATS[form], [Function("look_up", schema, strict)])
    parser.push(text, final=True)
    assert (parser.text, len(parser.calls)) == ("", 1), (schema, text)
    return parser.calls[0].arguments


@pytest.mark.parametrize("form", ["qwen3_xml", "gemma4", "lfm2"])
def test_calls_that_are_not_json_are_read_back_and_fit_generated_schemas(form):
    checked = 0
    for seed in range(90):
        schema = schema_walks.parameters(random.Random(seed))
        try:
            walker = calling(schema, True, form, tool_choice="look_up")
        except SpeccError as error:
            assert "in the tool look_up" in str(error), schema
            continue
        for answer in answers(walker, 4, seed):
            assert validator(schema).is_valid(arguments_in(answer, schema, form)), (schema, answer)
            checked += 1
    assert checked > 80


TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
ZIP, CITY = ({"properties": {key: TEXT}, "required": [key]} for key in ("zip", "city"))
EITHER = {
    "properties": {"zip": TEXT, "city": TEXT},
    "oneOf": [{"required": [k]} for k in ("zip", "city")],
}
TAGGED = {"oneOf": [closed(by={"const": "name"}, id=TEXT), closed(by={"const": "row"}, id=NUMBER)]}
PATHS = closed(paths={"anyOf": [TEXT, {"type": "array", "items": TEXT}, {"type": "null"}]})


@pytest.mark.parametrize("form", ["qwen3_xml", "hermes"])
@pytest.mark.parametrize(
    ("schema", "allowed", "forbidden"),
    [
        ({"oneOf": [ZIP, CITY]}, [{"zip": "10115"}], [{}, {"zip": "1", "city": "a"}]),
        (EITHER, [{"zip": "10115"}, {"city": "true"}], [{}, {"zip": "1", "city": "a"}]),
        ({"$ref": "#/$defs/a", "$defs": {"a": ZIP}}, [{"zip": "10115"}], [{}]),
        (TAGGED, [{"by": "name", "id": "7"}, {"by": "row", "id": 7}], [{"by": "row", "id": "a"}]),
        (closed(n={"oneOf": [{"const": "auto"}, DIGIT]}), [{"n": "auto"}, {"n": 7}], [{"n": "x"}]),
        (PATHS, [{"paths": each} for each in ("7", ["a"], None)], [{"paths": [7]}]),
        (closed(id={"const": 2**53 + 1}), [{"id": 2**53 + 1}], [{"id": 2**53}]),
    ],
    ids=["union", "either", "reference", "constant", "listed", "list", "integer"],
)
def test_arguments_keep_their_types_under_unions_and_references(form, schema, allowed, forbidden):
    walker = calling(schema, True, form)
    assert not any(walker.accepts(call(form, **arguments)) for arguments in forbidden)
    for arguments in allowed:
        assert walker.accepts(text := call(form, **arguments))
        for strict in (True, False):
            assert json.dumps(arguments_in(text, schema, form, strict)) == json.dumps(arguments)


def test_tagged_arguments_come_in_any_order_and_once_each():
    schema = closed(a=DIGIT, b=TEXT, c=DIGIT) | {"required": ["a", "b"]}
    walker, values = calling(schema, True, "qwen3_xml"), {"a": 1, "b": "\n</function>", "c": 2}
    for keys in (each for count in range(4) for each in permutations(values, count)):
        text = call("qwen3_xml", **(arguments := {key: values[key] for key in keys}))
        assert walker.accepts(text) == ({*keys} >= {"a", "b"})
        assert not walker.accepts(text) or arguments_in(text, schema, "qwen3_xml") == arguments
    assert not walker.accepts(call("qwen3_xml", **values).replace("=c>", "=a>"))
    assert calling(optional(1000), False, "qwen3_xml").accepts(call("qwen3_xml", p7=1, p3=2))
    with pytest.raises(SpeccError, match="only some alternatives make id a string"):
        calling({"anyOf": [closed(id=TEXT, a=DIGIT), closed(id=NUMBER)]}, True, "qwen3_xml")


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("gemma4", '<|tool_call>call:look_up{a:{k:[true]},B:<|"|>"\\\n<|"|>}<tool_call|>'),
        ("lfm2", '<|tool_call_start|>[look_up(B="\\"\\\\\\n", a={"k": [True]})]<|tool_call_end|>'),
    ],
)
def test_a_grammar_allows_a_call_as_the_family_writes_it(form, text):
    schema = closed(B=TEXT, a={"type": "object"})
    assert calling(schema, True, form).accepts(text)
    assert arguments_in(text, schema, form) == {"a": {"k": [True]}, "B": '"\\\n'}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"json_schema": {"$ref": "#"}}, '"\\$ref" leads back to itself'),
        ({"json_schema": optional(3000)}, "too many optional properties"),
        ({"regex": r"[^\s\S]"}, "no text fits it"),
        ({"regex": "(?=a)b"}, r'enforced: invalid regex "\(\?=a\)b": look-around.* not supported$'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refusal_gives_its_cause_in_the_users_terms(options, cause):
    with pytest.raises(SpeccError, match=cause):
        Walker(**options)


def test_a_failure_in_mid_answer_is_put_plainly_and_other_words_stay():
    grammar = 'start: "x" ' + " ".join(f'"{n};"?' for n in range(1100))
    matcher = llguidance.LLMatcher(schema_walks.BYTES, grammar, log_level=0)
    for byte in b"x0;1;":
        matcher.compute_bitmask()
        matcher.consume_token(byte)
    assert plainly(matcher.get_error()).startswith("too many alternatives or optional parts")
    assert plainly('unknown name: "NoExtensionBias"') == 'unknown name: "NoExtensionBias"'
