"""Generates JSON Schemas, and walks their grammars byte by byte with no model."""

import json
import math
from functools import partial

import llguidance
import numpy as np

from specc.runtime.options import Options
from specc.runtime.text.grammar.refusals import refusal
from specc.runtime.text.grammar.trial import tried
from specc.runtime.text.grammar.writing import answer_grammar
from specc.runtime.text.parsing.formats import CALL_FORMATS

BYTES = llguidance.LLTokenizer("byte")
# No walk would end these formats' strings by chance.
CLOSERS = {"qwen3_xml": [b"\n</parameter>\n"], "gemma4": [b'<|"|>']}


class Walker:
    def __init__(self, form="hermes", **options):
        self.closers = CLOSERS.get(form, [])
        grammar = tried(answer_grammar(Options(**options), CALL_FORMATS[form], None))
        if error := json.loads(grammar).get("error"):
            raise refusal(error)
        limits = llguidance.LLParserLimits(verbose_errors=False)
        self._start = llguidance.LLMatcher(BYTES, grammar, log_level=0, limits=limits)
        self._start.compute_bitmask()
        if self._start.is_error():
            raise refusal(self._start.get_error())

    def accepts(self, text):
        matcher = self._start.deep_copy()
        return matcher.consume_tokens([*text.encode()]) and matcher.is_accepting()

    def walk(self, rng, most=700):
        """A whole answer, or None if it grew too long. Most runs of digits hug a bound."""
        matcher, text = self._start.deep_copy(), bytearray()
        edge, haste = rng.choice([min, max, None]), rng.choice([0.03, 0.3, 0.6])
        while len(text) < most:
            bits = np.frombuffer(matcher.compute_bitmask(), np.uint8, 32)
            allowed = np.unpackbits(bits, bitorder="little")[:255].tobytes()
            assert not matcher.is_error(), (text, matcher.get_error())
            ends = rng.random() < (haste if len(text) < most / 2 else 0.9)
            if matcher.is_accepting() and (ends or 1 not in allowed):
                return text.decode()
            if closer := next(filter(partial(_fits, matcher), self.closers if ends else ()), b""):
                text += closer
                assert matcher.consume_tokens([*closer])
                continue
            digits = [b for b in b"0123456789" if allowed[b]]
            choices = [b for b in b'"]}),' if allowed[b]] if ends else []
            if not choices and edge and digits and not allowed[ord("z")] and rng.random() < 0.9:
                choices = [edge(digits)]
            if not choices and rng.random() < 0.8:
                choices = [b for b in b'"[{-.eab016\\un \xc3\xa9' if allowed[b]]
            text.append(rng.choice(choices or [b for b in range(255) if allowed[b]]))
            assert matcher.consume_token(text[-1])
        return None


def _fits(matcher, text):
    return matcher.validate_tokens([*text]) == len(text)


NUMBERS = [0, 1, 2, 9, 10, 99, 100, 0.5, 0.25, 0.55, 0.1, 0.001, 1.5, 1.05, 12.34, 1e-7, 5e-324]
NUMBERS += [2**31, 2**53, 2**53 + 1, 2**63, 2**64 - 1, 1234567890123456789, 1e20, 1e23, 0.1 + 0.2]
NUMBERS += [3.4028234663852886e38, 1.7976931348623157e308, 2.2250738585072014e-308, 10**50 + 1]
NAMES = ["a", "b", "ab", "", "é", 'q\n"', "type", "const", "properties", "$ref", "minimum"]
PATTERNS = ["^a", "b$", "^[ab]+$", "a|^0", r"^\d+$", r"^\W$", r"^\S\D$", r"^[^\w]?$", "^.{2}$"]
FORMATS = ["date", "uuid", "uuid4", "ipv4", "ipv6", "email", "path"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def number(rng):
    value = (
        rng.choice(NUMBERS) if rng.random() < 0.7 else round(rng.uniform(0, 20), rng.randrange(4))
    )
    return -value if rng.random() < 0.3 else value


def value(rng, depth=2):
    match rng.randrange(6 if depth else 4):
        case 0:
            return rng.choice([None, True, False])
        case 1:
            return rng.choice([*NAMES, "0", "01", "\x7f\x00", "2023-02-29", "😀"])
        case 2 | 3:
            return number(rng)
        case 4:
            return [value(rng, depth - 1) for _ in range(rng.randrange(3))]
    return {name: value(rng, depth - 1) for name in rng.sample(NAMES, rng.randrange(3))}


def numeric(rng):
    low, high = sorted([number(rng), number(rng)])
    if rng.random() < 0.2 and abs(low) < 1e308:
        high = rng.choice([low, low + 1, math.nextafter(low, math.inf)])
    bounds = {rng.choice(["minimum", "exclusiveMinimum"]): low}
    bounds[rng.choice(["maximum", "exclusiveMaximum"])] = high
    # jsonschema divides doubles, and so is right only about steps that are exact in binary.
    step = {"multipleOf": rng.choice([2, 3, 7, 100, 0.5, 0.25, 1.5])} if rng.random() < 0.2 else {}
    return {key: bound for key, bound in bounds.items() if rng.random() < 0.8} | step


def schema(rng, depth=3):
    def inner():
        return rng.random() < 0.6 if rng.random() < 0.1 else schema(rng, depth - 1)

    def some(**makers):
        return {key: make() for key, make in makers.items() if rng.random() < 0.35}

    def count():
        return rng.randrange(4)

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def named(names):
        return {name: inner() for name in rng.sample(names, count())}

    kind = rng.choice(TYPES[:5] if depth <= 0 else [*TYPES[2:], "object"])
    found = {"type": rng.choice([kind, kind, [kind, rng.choice(TYPES[:2])]])}
    found = {"type": kind} if kind in TYPES[:2] else found if rng.random() < 0.85 else {}
    if kind in ("integer", "number"):
        found |= numeric(rng)
    elif kind == "string":
        found |= some(minLength=count, maxLength=count, pattern=lambda: rng.choice(PATTERNS))
        found |= {"format": rng.choice(FORMATS)} if rng.random() < 0.15 else {}
    elif kind == "array":
        found |= some(items=inner, prefixItems=several, minItems=count, maxItems=count)
    elif kind == "object":
        found |= {"properties": named(NAMES)} if rng.random() < 0.8 else {}
        found |= some(required=lambda: rng.sample(NAMES, count()), additionalProperties=inner)
        if rng.random() < 0.5:
            keys = [{"enum": rng.sample(NAMES, 4)}, {"maxLength": 1}, {"pattern": "^a"}]
            found |= some(minProperties=count, maxProperties=count)
            found |= some(patternProperties=lambda: named(PATTERNS))
            found |= some(propertyNames=lambda: rng.choice(keys))
    match rng.randrange(14):
        case 0:
            found = {"const": value(rng)}
        case 1 | 2:
            found["enum"] = [value(rng) for _ in range(8)]
        case 3 | 4 | 5 if depth > 0:
            found = rng.choice([found, {}]) | {rng.choice(["allOf", "anyOf", "oneOf"]): several()}
        case 6:
            found = rng.choice([found, {}]) | {"$ref": rng.choice(["#", "#/$defs/d", "#/$defs/d"])}
        case 7:
            found["default"] = {"not": {"$ref": "#/nowhere"}}
    return dict(rng.sample([*found.items()], len(found)))


def document(rng):
    return schema(rng, rng.randint(0, 3)) | {"$defs": {"d": schema(rng, 1)}}


def parameters(rng):
    """A tool's: one object, or a union of two."""

    def arguments():
        names = rng.sample(["a", "b", "ab", "é", "type"], rng.randint(1, 3))
        properties = {name: schema(rng, rng.randint(0, 2)) for name in names}
        return {"properties": properties, "required": rng.sample(names, rng.randint(0, len(names)))}

    union = {rng.choice(["anyOf", "oneOf"]): [arguments(), arguments()]}
    root = rng.choice([arguments(), arguments(), union])
    return {"type": "object", **root, "$defs": {"d": schema(rng, 1)}}
