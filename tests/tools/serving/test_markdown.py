"""The Markdown of the chat page loses nothing that a model means literally."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

blocks_of = pytest.importorskip("specc.tools.serving.page.markdown").blocks_of


def walk(nodes):
    for node in nodes:
        yield node
        yield from walk(node.get("children", ()))


def outline(nodes):
    return "".join(
        n["text"] if "text" in n else f"<{n['tag']}>{outline(n['children'])}</>" for n in nodes
    )


@pytest.mark.parametrize(
    "text",
    [
        *("2**3 + 4**2", "(a+b)*(c+d)*(e+f)", "(a)*b + c*(d)", "2 * 3 * 4", "f(*args, **kwargs)"),
        *(r"\\server\share", r"\( x^2 \)", r"\*not soft\*", "__init__ and snake_case_name"),
        *("&amp; <b>", "items[0](x)", "[a](javascript:alert(1))", "[1]: https://a.b/c"),
        "| a |\n|---|\n| 1 | 2 |",
        "> " * 40 + "deep",
        "*" * 100 + "deep" + "*" * 100,
    ],
)
def test_it_stays_as_it_is(text):
    assert outline(blocks_of(text)) == f"<p>{text}</>"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "**Bold:** (*soft*), _soft_, ~~no~~",
            "<p><strong>Bold:</> (<em>soft</>), <em>soft</>, <s>no</></>",
        ),
        ("这是**重点**内容", "<p>这是<strong>重点</>内容</>"),
        ("- a\n  ```\n  b\n    c\n  ```", "<ul><li><p>a</><pre><code>b\n  c</></></></>"),
        ("![a](https://a.b/c.png)", "<p>!<a>a</></>"),
    ],
)
def test_it_is_formatted(text, expected):
    assert outline(blocks_of(text)) == expected


MARKS = [*"*_`~\\[]()<>|#-!\n\n\r ", "```", "1. ", "> ", "    ", "|---|", "http://a", "word", "é😀"]


@given(st.lists(st.sampled_from(MARKS), max_size=40).map("".join))
def test_no_letter_is_lost_and_each_block_can_be_parsed_again_from_its_start(source):
    blocks = blocks_of(source)
    shown = "".join(n.get("text") or "".join(n["attributes"].values()) for n in walk(blocks))
    assert Counter(filter(str.isalnum, source)) <= Counter(shown)
    for index, block in enumerate(blocks):
        assert outline(blocks_of(source[block["at"] :])) == outline(blocks[index:])


def test_each_text_knows_its_place():
    source = "# 😀 py\r\n\r\n1. **py** and\n   `py`\n\n   ```py\n   py\n   p\n   ```\n"
    texts = [node for node in walk(blocks_of(source)) if "text" in node]
    assert all(source.startswith(node["text"], node["at"]) for node in texts)
    assert texts[-2]["at"] == source.index("py\n   p\n")
