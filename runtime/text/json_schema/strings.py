"""Narrows formats and patterns to strings that validators in Python and JavaScript both accept."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import llguidance

_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_FOURTH = "(0[48]|[2468][048]|[13579][26])"
_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_DATE = f"({_YEAR}-({_DAY})|([0-9]{{2}}{_FOURTH}|{_FOURTH}00)-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_CLOCK})"
_POINTER = "(/([^/~]|~[01])*)*"
_UUID = "x{8}-x{4}-%dx{3}-[89abAB]x{3}-x{12}".replace("x", "[0-9a-fA-F]")
_BASE64 = "(x{4})*(x[AQgw]==|x{2}[AEIMQUYcgkosw048]=)?"
_SEGMENT = "([a-zA-Z0-9._~!$&'()*+,;=@-]|%[0-9a-fA-F]{2})"
_RELATIVE = rf"^/?({_SEGMENT}+/?)*(\?({_SEGMENT}|[:/?])*)?(#({_SEGMENT}|[:/?])*)?$"
_PATTERNS = {
    "date": _DATE,  # llguidance's own allow year 0, any 29 February and any 60th second.
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(0|[1-9][0-9]*)(#|{_POINTER})",
    "base64": _BASE64.replace("x", "[A-Za-z0-9+/]"),
    "base64url": _BASE64.replace("x", "[A-Za-z0-9_-]"),
    **{f"uuid{version}": _UUID % version for version in range(1, 9)},
}
_BUILT_IN = ("duration", "email", "hostname", "ipv4", "ipv6", "uri", "uuid")
# Any other format is an annotation, such as pydantic's `path` and `binary`.
FORMATS: dict[str, Mapping[str, Any]] = {
    **{name: {"pattern": f"^{pattern}$"} for name, pattern in _PATTERNS.items()},
    **{name: {"format": name} for name in _BUILT_IN},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "iri": {"format": "uri"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "uri-reference": {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE}]},
    "iri-reference": {"anyOf": [{"format": "uri"}, {"pattern": _RELATIVE}]},
}
UNENFORCED_FORMATS = ("regex", "uri-template")
PYDANTIC_DECIMAL = "^(?!^[-+.]*$)"  # pydantic's pattern for a Decimal as a string starts like this.

_PIECE = re.compile(r"\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]|\\.|.", re.DOTALL)
_ESCAPE = re.compile(r"\[:\w+:\]|\\.|\[|&&|~~", re.DOTALL)
_WIDEST = {"d": r"\p{Nd}", "w": r"\p{Alphabetic}\p{M}\p{N}\p{Pc}", "s": r"\s\x1c-\x1f\x{feff}"}
_LITERALS = {"[": r"\[", "&&": "&", "~~": "~", r"\<": "<", r"\>": ">"}  # Rust's operators.


def narrowed(pattern: str) -> str:
    r"""Dialects differ on whether é is a \w. So it matches neither \w nor \W."""
    return "".join(map(_narrowed_piece, _PIECE.findall(pattern)))


def _narrowed_piece(piece: str) -> str:
    is_class = len(piece) > 1 and piece[0] == "["
    is_negated = piece.startswith("[^")

    def replace(match: re.Match[str]) -> str:
        letter = match[0][1:]
        if letter.lower() not in _WIDEST or f"\\{letter.swapcase()}" in piece:  # [\s\S] stays.
            return _LITERALS.get(match[0], match[0])
        if letter.isupper() == is_negated:
            return match[0]
        return f"[{'^' * letter.isupper()}{_WIDEST[letter.lower()]}]"

    return "[" + _ESCAPE.sub(replace, piece[1:]) if is_class else _ESCAPE.sub(replace, piece)


def searching(pattern: str, ascii_classes: str = "dw") -> str:
    """Returns a Lark regex for the whole texts in which the pattern is found."""
    branches = []
    for pieces in _branches(pattern):
        start = "" if pieces[:1] == ["^"] else "(?s:.*)"
        end = "" if pieces[-1:] == ["$"] else "(?s:.*)"
        branches.append(f"{start}({''.join(pieces[not start : len(pieces) - (not end)])}){end}")
    return f"/{llguidance.regex_to_lark('|'.join(branches), ascii_classes)}/"


def _branches(pattern: str) -> Iterator[list[str]]:
    depth, pieces = 0, list[str]()
    for piece in _PIECE.findall(pattern):
        depth += (piece == "(") - (piece == ")")
        if piece == "|" and not depth:
            yield pieces
            pieces = []
        else:
            pieces.append(piece)
    yield pieces
