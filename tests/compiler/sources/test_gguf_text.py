"""A GGUF file's ids, start token, stop tokens and templates. The right values are llama.cpp's."""

import pytest
import sentencepiece
from gguf import TokenType
from tokenizers import pre_tokenizers

from specc.compiler.sources.gguf.text import text_assets_of
from specc.compiler.sources.text.text_assets import read_text_assets, require_same_tokens
from specc.runtime import SpeccError
from specc.runtime.text.prompts import PromptEncoder
from support.files import vocabularies

BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())
CHAT = [{"role": "user", "content": "a"}]
TEXTS = [
    *vocabularies.CORPUS[:40],
    " ",
    "  the",
    "if   true\n\n\t",
    "鹿☃ é",
    "the  ",
    " " * 9 + "if",
]


def read(fields, others=None):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return text_assets_of(metadata | (others or {}), "m.gguf")


def byte_level(pre="gpt-2", words=(), merges=(), controls=(), **fields):
    """The start token is 0 and the end token 1. Only the `merges` make their tokens."""
    normal = [*BYTES, *words, *(merge.replace(" ", "") for merge in merges)]
    controls = ["<start>", "<stop>", *controls]
    types = [TokenType.CONTROL] * len(controls) + [TokenType.NORMAL] * len(normal)
    vocabulary = {"tokens": controls + normal, "token_type": types, "merges": merges}
    return {"model": "gpt2", "pre": pre, "bos_token_id": 0, "eos_token_id": 1} | vocabulary | fields


def pieces(assets, prompt):
    encoder = PromptEncoder(assets.tokenizer, assets.entry(), 999)
    return [*map(assets.tokenizer.id_to_token, encoder.encode(prompt, isinstance(prompt, str)))]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """SentencePiece's own tokenizer, which llama.cpp follows, and the fields that a file has."""
    folder = vocabularies.save_llama2(tmp_path_factory.mktemp("tokenizer"))
    model = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    ids = range(len(model))
    types = [TokenType.BYTE if model.is_byte(n) else TokenType.NORMAL for n in ids]
    return model, {
        "model": "llama",
        "tokens": [*map(model.id_to_piece, ids), "<|user|>", "<|end|>"],
        "scores": [*map(model.get_score, ids), -1000.0, -1000.0],
        "token_type": [TokenType.UNKNOWN, *[TokenType.CONTROL] * 2, *types[3:]]
        + [TokenType.CONTROL] * 2,
    }


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "getName ' S Ċ Ċ 12345 :( Ċ / e Ìģ"),
        ("smollm", "getName ' S ĊĊ 1 2 3 4 5 :( Ċ / e Ìģ"),
        ("starcoder", "getName ' S ĊĊ 1 2 3 4 5 :( Ċ / e Ìģ"),
        ("refact", "getName ' S ĊĊ 1 2 3 4 5 :( Ċ / e Ìģ"),
        ("default", "getName ' S Ċ Ċ 123 45 :( Ċ / e Ìģ"),
        ("llama-bpe", "getName 'S ĊĊ 123 45 :(Ċ /e Ìģ"),
        ("qwen2", "getName 'S ĊĊ 1 2 3 4 5 :(Ċ /e Ìģ"),
        ("qwen35", "getName 'S ĊĊ 1 2 3 4 5 :(Ċ /eÌģ"),
        ("tekken", "get Name 'S ĊĊ 1 2 3 4 5 :(Ċ/ eÌģ"),
        ("gpt-4o", "get Name'S ĊĊ 123 45 :(Ċ/ eÌģ"),
    ],
)
def test_a_text_is_cut_into_the_words_of_its_pre_tokenizer(pre, words):
    splitter = read(byte_level(pre)).tokenizer.pre_tokenizer
    cut = [word for word, _ in splitter.pre_tokenize_str("getName'S\n\n12345:(\n/e\u0301")]
    assert cut == words.split()


@pytest.mark.parametrize(("pre", "kept"), [("llama-bpe", True), ("tekken", True), ("dbrx", False)])
def test_a_word_that_no_merge_makes_may_stay_whole(pre, kept):
    assets = read(byte_level(pre, ["abc"], ["a b"], add_bos_token=False))
    assert pieces(assets, "abc") == (["abc"] if kept else ["ab", "c"])
    assert pieces(assets, "abcd") == ["ab", "c", "d"]


@pytest.mark.parametrize(
    ("fields", "right"),
    [
        ({"pre": "llama-bpe"}, ["<start>", "a"]),
        ({"pre": "lfm2"}, ["<start>", "a"]),
        ({"pre": "llama-bpe", "add_bos_token": False}, ["a"]),
        ({"pre": "qwen2"}, ["a"]),
        ({"add_bos_token": True, "add_eos_token": True}, ["<start>", "a", "<stop>"]),
    ],
    ids=str,
)
def test_the_pre_tokenizer_decides_on_a_start_token_unless_the_file_does(fields, right):
    assert pieces(read(byte_level(**fields)), "a") == right


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<start>"])
@pytest.mark.parametrize("check", ["", "{{ raise_exception('') if tools == [] }}"])
def test_a_chat_has_one_start_token_whatever_its_template_writes(start, check):
    template = {"tokenizer.chat_template": check + start + "{{ messages[0].content }}"}
    assert pieces(read(byte_level("llama-bpe"), template), CHAT) == ["<start>", "a"]


def test_a_second_template_is_kept_for_tools():
    keys = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    assets = read(byte_level(), keys)
    assert (assets.chat_template, assets.tool_template) == ("plain", "tools")


@pytest.mark.parametrize(
    ("tokens", "stops"),
    [
        ("<|eot_id|> <|eom_id|> <|start_header_id|>", "<|eot_id|> <|eom_id|>"),
        ("<|im_end|> <|endoftext|> <|fim_pad|> </s>", "<|im_end|> <|endoftext|> <|fim_pad|> </s>"),
        ("<end_of_turn> <start_of_turn> </s>", "<end_of_turn>"),  # here, </s> is an HTML tag
        ("<turn|> <|tool_response> <eos> </s>", "<turn|> <|tool_response> <eos>"),
        ("<|end|> <|user|>", "<|end|>"),
        ("<|end|> <|return|> <|call|>", "<|return|> <|call|>"),
    ],
)
def test_end_tokens_are_known_by_their_text_whatever_their_type(tokens, stops):
    assets = read(byte_level(words=tokens.split()))
    assert {*map(assets.tokenizer.id_to_token, assets.stop_token_ids)} == {"<stop>", *stops.split()}
    assert assets.tokenizer.decode(assets.stop_token_ids) == ""


def test_end_tokens_are_known_by_their_ids_too():
    fields = byte_level(controls=["<x>", "<y>"], eot_token_id=2, eom_token_id=3, eos_token_id=999)
    assert read(fields).stop_token_ids == [2, 3]


def test_a_users_token_is_text_and_padding_is_no_token():
    fields = byte_level(words=["<think>", "[PAD259]"])
    fields["token_type"][-2:] = TokenType.USER_DEFINED, TokenType.UNUSED
    tokenizer = read(fields).tokenizer
    assert tokenizer.encode("<think>").ids == [258]
    assert tokenizer.decode([0, 258, 259]) == "<think>"


@pytest.mark.parametrize("has_scores", [True, False])
def test_a_sentencepiece_vocabulary_has_sentencepieces_ids(trained, has_scores):
    """The converter writes one score for all tokens if a checkpoint has no tokenizer.model."""
    model, fields = trained
    assets = read(fields if has_scores else fields | {"scores": [-1000.0] * len(fields["tokens"])})
    for text in TEXTS:
        ids = assets.tokenizer.encode(text).ids
        assert ids == model.encode(text, add_bos=True)
        assert assets.tokenizer.decode(ids) == text
    assert assets.stop_token_ids == [model.eos_id(), len(model) + 1]


@pytest.mark.parametrize(
    ("fields", "name", "right"),
    [
        ({}, "Llama", ["▁the", "<|user|>", "▁", "<0x0A>", "<|end|>", "▁the"]),
        ({}, "Phi-3 Mini", ["▁the", "<|user|>", "<|end|>", "▁the"]),
        ({"add_space_prefix": False}, "", ["t", "he", "<|user|>", "<0x0A>", "<|end|>", "t", "he"]),
    ],
)
def test_the_spaces_after_a_control_token_are_llama_cpps(trained, fields, name, right):
    assets = read(trained[1] | fields, {"general.name": name})
    assert pieces(assets, "the<|user|>\n<|end|>the") == ["<s>", *right]


def test_a_checkpoint_may_draft_for_a_file_that_spells_its_spaces_plainly(trained, tmp_path):
    """The converter does so for added tokens, such as Gemma's runs of spaces."""
    fields = {key: trained[1][key][:-2] for key in ("tokens", "scores", "token_type")}
    spaces = fields["tokens"].index("▁▁")
    fields["tokens"][spaces], fields["token_type"][spaces] = "  ", TokenType.USER_DEFINED
    target = read(fields | {"model": "llama", "add_space_prefix": False})
    assert pieces(target, "t  t") == ["<s>", "t", "  ", "t"]
    require_same_tokens(target, read_text_assets(vocabularies.save_llama2(tmp_path)), "drafter")


def test_gemma_4_merges_whole_texts_and_always_has_a_start_token():
    normal = ["a", "b", "▁", "\n", "▁b", "a▁b", "\n\n"]
    tokens = ["<bos>", "<|tool_call>", *normal, *(f"<0x{byte:02X}>" for byte in range(256))]
    types = [TokenType.CONTROL, TokenType.USER_DEFINED] + [TokenType.NORMAL] * len(normal)
    fields = {"model": "gemma4", "tokens": tokens, "token_type": types + [TokenType.BYTE] * 256}
    fields |= {"merges": ["▁ b", "a ▁b", "\n \n"], "bos_token_id": 0, "add_bos_token": False}
    assets = read(fields)
    assert pieces(assets, "a b\n\né") == ["<bos>", "a▁b", "\n\n", "<0xC3>", "<0xA9>"]
    assert assets.tokenizer.get_added_tokens_decoder()[1].special  # as in its checkpoint


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"pre": "deepseek-llm"}, "the pre-tokenizer deepseek-llm is not"),
        ({"pre": None}, "it does not name its pre-tokenizer"),
        ({"model": "t5"}, "the tokenizer model t5 is not"),
        ({"metaspace.prepend_scheme": "first"}, "prepends a space is not"),
        ({"words": ["a"]}, "the token 'a' twice"),
    ],
    ids=str,
)
def test_another_tokenizer_is_refused_by_name(fields, cause):
    with pytest.raises(SpeccError, match=f"{cause}.*; name the original model with --tokenizer"):
        read(byte_level(**fields))
