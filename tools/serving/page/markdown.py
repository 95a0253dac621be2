"""Parses an answer's Markdown for the chat page, which builds the elements and never reads HTML.

An element is `{"tag", "attributes", "children"}`. A text is `{"text", "at"}`, where `at` is its
place in the source, by which the page colours it. CommonMark is narrowed where it would take away
characters that a model means literally, as in `2**3` or `\\(x\\)`.
"""

import re
from collections import Counter
from collections.abc import Iterator

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token

from specc.runtime.limits import MAX_MARKDOWN_DEPTH
from specc.runtime.values import Json

_LINE_END = re.compile(r"\r\n?|\n")
_MARKS = re.compile(r"\\.|\*+|_{2,}")
_OPERAND_END, _OPERAND_START = re.compile(r"[A-Za-z0-9)\]}]"), re.compile(r"[A-Za-z0-9(\[{]")
_LINK = re.compile("https?://|mailto:", re.IGNORECASE)
_LINK_ATTRIBUTES = {"target": "_blank", "rel": "noopener noreferrer"}


def _literal_marks(state: StateInline, silent: bool) -> bool:
    """Keeps a backslash and its character, `__`, and stars that stand between two operands."""
    if not (marks := _MARKS.match(state.src, state.pos, state.posMax)):
        return False
    if marks[0][0] == "*" and not (
        state.pos
        and _OPERAND_END.match(state.src, state.pos - 1)
        and _OPERAND_START.match(state.src, marks.end())
    ):
        return False
    if not silent:
        state.pending += marks[0]
    state.pos = marks.end()
    return True


class _Parser(MarkdownIt):
    def __init__(self) -> None:
        super().__init__("commonmark", {"html": False, "maxNesting": MAX_MARKDOWN_DEPTH})
        self.enable(["table", "strikethrough"]).disable(["entity", "image", "reference"])
        self.inline.ruler.at("escape", _literal_marks)

    def validateLink(self, url: str) -> bool:
        return bool(_LINK.match(url))

    def normalizeLink(self, url: str) -> str:
        return url

    def normalizeLinkText(self, link: str) -> str:
        return link


_parser = _Parser()


def blocks_of(source: str) -> list[Json]:
    """Returns the top-level elements. Each has its own `at`, from which it can be parsed again."""
    lines = [0, *(end.end() for end in _LINE_END.finditer(source)), len(source)]
    blocks, tokens = [], list[Token]()
    for token in _parser.parse(source):
        tokens.append(token)
        if token.level == 0 and token.nesting <= 0:
            first, last = tokens[0].map or (0, 0)
            blocks.append(_Block(source[lines[first] : lines[last]], lines[first]).build(tokens))
            tokens = []
    return blocks


class _Block:
    def __init__(self, source: str, start: int) -> None:
        self._source, self._start = source, start
        self._at = 0  # The texts so far have been found up to here.
        self._unshown = Counter(filter(str.isalnum, source))

    def build(self, tokens: list[Token]) -> Json:
        """Gives plain text instead if a word would be lost, as in a table's overlong row."""
        open_elements = [root := _element("")]
        for token in (inner for outer in tokens for inner in outer.children or [outer]):
            if token.nesting < 0:
                open_elements.pop()
                continue
            open_elements[-1]["children"] += (new := [*self._nodes(token)])
            open_elements += new if token.nesting else ()
            if len(open_elements) > MAX_MARKDOWN_DEPTH:
                break
        else:
            if not +self._unshown:
                return {**root["children"][0], "at": self._start}
        plain = {"text": self._source.rstrip(), "at": self._start}
        return {**_element("p", [plain]), "at": self._start}

    def _nodes(self, token: Token) -> Iterator[Json]:
        attributes = {name: str(value) for name, value in token.attrs.items()}
        self._unshown.subtract(
            token.info + attributes.get("href", "") + attributes.get("title", "")
        )
        match token.type:
            case "text" | "inline":
                yield from self._texts(token.content)
            case "softbreak" | "hardbreak":
                yield from self._texts("\n")
            case "code_inline":
                yield _element("code", [*self._texts(token.content)])
            case "fence" | "code_block":
                if token.type == "fence":  # The code begins on the next line.
                    self._at = (
                        self._source.find("\n", self._source.find(token.markup, self._at)) + 1
                    )
                code = _element("code", [*self._texts(token.content.removesuffix("\n"))])
                yield _element("pre", [code], title=token.info.strip())
            case "list_item_open" if token.info:  # It keeps the model's own number.
                yield _element("li", value=token.info)
            case "link_open":
                yield _element("a", None, **attributes, **_LINK_ATTRIBUTES)
            case "th_open" | "td_open":
                yield _element(
                    token.tag, align=attributes.get("style", "").partition(":")[2] or "left"
                )
            case _:
                yield _element(token.tag)

    def _texts(self, text: str) -> Iterator[Json]:
        """Yields a text for each line, since the parser has taken the indents from between them."""
        self._unshown.subtract(text)
        for line in text.splitlines(keepends=True):
            if (found := self._source.find(line, self._at)) >= 0:
                self._at = found + len(line)
            yield {"text": line, "at": self._start + (self._at if found < 0 else found)}


def _element(tag: str, children: list[Json] | None = None, **attributes: str) -> Json:
    return {"tag": tag, "attributes": attributes, "children": children or []}
