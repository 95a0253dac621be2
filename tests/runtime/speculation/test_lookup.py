"""`lookup` finds a file that an agent has read, as its tool call must spell it."""

import json

from specc.runtime import load
from specc.runtime.options import Options
from specc.runtime.speculation.draft import Draft
from specc.runtime.speculation.drafters.lookup import LookupDrafter
from specc.runtime.speculation.tree import ROOT
from support import tiny

FILE = 'name = "one"\nsize = 2\n'
CHAT = [{"role": "user", "content": FILE}]
TOOLS = [{"name": "write"}]


def guessed(text, quoted=""):
    (guesses,) = LookupDrafter(quoted.encode()).guess(Draft([*text.encode()]), [ROOT], 1)
    return "".join(chr(guess.token) for guess in guesses)


def test_the_longest_match_wins_and_the_quoted_text_wins_a_tie():
    assert guessed("abcX bcY abc") == guessed("abcX bcY abc", quoted="bcZ") == "X"
    assert guessed("abcX bcY abc", quoted="abcZ") == guessed("abc", quoted="abcZ") == "Z"
    assert guessed("abc", quoted="abc") == ""


def test_a_prompt_is_quoted_only_for_tools_whose_strings_have_escapes(endless_bundle):
    encoder = load(endless_bundle)._service.encoder

    def quoted(**options):
        tokens = encoder.tokenize(encoder.render(CHAT, Options(**options))).quoted
        return tiny.byte_tokenizer().decode(tokens)

    assert quoted(tools=TOOLS) == json.dumps(FILE)
    assert quoted() == quoted(tools=TOOLS, tool_format="qwen3_xml") == ""
