"""Ids, chats and text, for each kind of tokenizer as the compiler reads it."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken
from transformers import AutoTokenizer

from specc.compiler.sources.text.text_assets import read_text_assets
from specc.runtime.text.detokenizer import Detokenizer
from specc.runtime.text.prompts import PromptEncoder
from specc.runtime.text.stops import Stops
from specc.runtime.text.transcript import Transcript
from support.files.vocabularies import CONTROLS, KINDS, save_tokenizer

words = st.sampled_from([" ", "  ", "\n", "the", " if", "true", ".", "é", "鹿", "☃", "😀", "ﬁ"])
plain = st.lists(words | st.characters(codec="utf-8"), min_size=1, max_size=12).map("".join)
texts = st.lists(plain | st.sampled_from(CONTROLS), min_size=1, max_size=4).map("".join)


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    folder = save_tokenizer(request.param, tmp_path_factory.mktemp("tokenizer"))
    assets = read_text_assets(folder)
    ours = PromptEncoder(assets.tokenizer, assets.entry(), context_length=1000)
    return SimpleNamespace(
        kind=request.param, ours=ours, theirs=AutoTokenizer.from_pretrained(folder)
    )


def chat_of(contents):
    return [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]


def their_chat(pair, contents):
    chat = pair.theirs.apply_chat_template(
        chat_of(contents), add_generation_prompt=True, tokenize=False
    )
    return pair.theirs.encode(chat, add_special_tokens=False)


def write(pair, tokens, stops=(), continues=False):
    """The streamed pieces, with their tokens, and the transcript."""
    vocabulary, pieces = pair.ours.vocabulary, []
    transcript = Transcript(Detokenizer(vocabulary, continues), Stops(stops, vocabulary.controls))
    for token in tokens:
        transcript.push(token)
        if transcript.stopped:
            break
        text, new = transcript.settle(final=False)
        pieces.append((text, transcript.tokens[new]))
    text, new = transcript.settle(final=True)
    pieces.append((text, transcript.tokens[new]))
    assert "".join(text for text, _ in pieces) == transcript.text
    assert [token for _, new in pieces for token in new] == transcript.tokens
    return transcript


def decode(pair, tokens):
    return pair.theirs.decode(tokens, skip_special_tokens=True)


@given(texts)
def test_a_raw_prompt_has_their_ids(pair, text):
    assert pair.ours.encode(text, raw=True) == pair.theirs.encode(text)


@given(st.lists(plain | st.just(""), min_size=1, max_size=3))
def test_a_chat_has_their_ids_even_if_it_is_blank(pair, contents):
    assert pair.ours.encode(chat_of(contents), raw=False) == their_chat(pair, contents)


@given(plain, st.sampled_from(CONTROLS), plain)
def test_a_spelled_control_token_stays_text_and_changes_nothing_else(pair, first, control, last):
    ours = pair.ours.encode(chat_of([first, control, last]), raw=False)
    blank = their_chat(pair, [first, "", last])
    at = blank.index(pair.theirs.convert_tokens_to_ids("<|bot|>")) + 1
    spelled = ours[at : at + len(ours) - len(blank)]
    assert ours == blank[:at] + spelled + blank[at:]
    assert decode(pair, spelled) == control


@given(texts, st.data())
def test_an_answer_is_their_text_up_to_its_first_stop(pair, text, data):
    tokens = pair.theirs.encode(text, add_special_tokens=False)
    whole = decode(pair, tokens)
    assert write(pair, tokens).text == whole

    start = data.draw(st.integers(0, len(whole)))
    stop = whole[start : start + data.draw(st.integers(1, 4))] or "never"
    cut = write(pair, tokens, [stop, whole[:2] + "\0never"])
    assert (cut.text, cut.stopped) == (whole.partition(stop)[0], stop in whole)
    if cut.stopped:  # the fewest tokens that cover it
        assert decode(pair, cut.tokens).startswith(cut.text)
        assert not cut.tokens or not write(pair, cut.tokens[:-1]).text.startswith(cut.text)


@given(st.data())
def test_any_tokens_give_their_text_and_each_has_its_own_bytes_and_offset(pair, data):
    tokens = data.draw(st.lists(st.integers(0, len(pair.theirs) + 3), max_size=12))
    tokens += pair.theirs.encode(" the", add_special_tokens=False)  # no character is cut short
    transcript, vocabulary = write(pair, tokens, continues=True), pair.ours.vocabulary
    start = pair.theirs.encode("the", add_special_tokens=False)
    theirs = decode(pair, start + tokens).removeprefix("the")
    if pair.kind == "bytes" and "\ufffd" in theirs:  # they replace a bad byte's good neighbours too
        assert "\ufffd" in transcript.text
    else:
        assert transcript.text == theirs
    spelled = [vocabulary.bytes_of(t) if vocabulary.is_text(t) else b"" for t in tokens]
    assert b"".join(spelled).decode(errors="ignore") == transcript.text.replace("\ufffd", "")
    for offset, spelling in zip(transcript.offsets, spelled, strict=True):
        assert not spelling.isascii() or transcript.text.startswith(spelling.decode(), offset)


@pytest.mark.parametrize("stop", ["<|user|>", "e<|user|>", "<|user|>if"])
def test_a_stop_string_may_spell_a_control_token(pair, stop):
    tokens = pair.theirs.encode("the<|bot|>true<|user|>if the", add_special_tokens=False)
    transcript = write(pair, tokens, [stop, "<|bot|>never"])
    assert (transcript.text, transcript.stopped) == (
        "thetru" if stop[0] == "e" else "thetrue",
        True,
    )
    assert not write(pair, tokens, ["user"]).stopped


def test_a_look_alike_that_normalizes_to_a_control_token_stays_text(tmp_path):
    assets = read_text_assets(save_tokenizer("sentencepiece", tmp_path))
    assets.tokenizer.add_special_tokens([AddedToken("<|user|>", normalized=True, special=True)])
    encoder = PromptEncoder(assets.tokenizer, assets.entry(), context_length=99)
    forged, user = "\uff1c|user|>", assets.tokenizer.token_to_id("<|user|>")
    assert encoder.encode(forged, raw=True).count(user) == 1
    assert encoder.encode(forged, raw=False).count(user) == 1  # the template's own
