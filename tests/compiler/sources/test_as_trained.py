"""Where a class of transformers and a folder's tokenizer.json differ, the model knows the file."""

import json
import shutil

import pytest
import sentencepiece
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoTokenizer

from specc.compiler.sources.opening import open_text_assets
from specc.compiler.sources.text import splitting
from specc.compiler.sources.text.text_assets import read_text_assets
from specc.runtime.text.prompts import PromptEncoder
from support.files import vocabularies


def encode(folder, prompt):
    assets = read_text_assets(folder)
    encoder = PromptEncoder(assets.tokenizer, assets.entry(), 999)
    return encoder.encode(prompt, raw=isinstance(prompt, str))


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def llama2(tmp_path_factory):
    folder = vocabularies.save_llama2(tmp_path_factory.mktemp("tokenizer"))
    return folder, sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))


def test_smollm2_splits_digits_first():
    tokenizer = open_text_assets("HuggingFaceTB/SmolLM2-135M-Instruct").tokenizer
    assert tokenizer.encode("\n\n1.").tokens == ["ĊĊ", "1", "."]


@pytest.mark.parametrize("name", ["GPT2Tokenizer", "Qwen2Tokenizer", "LlamaTokenizerFast"])
def test_no_class_replaces_the_files_steps(tmp_path, name):
    file = vocabularies.save_tokenizer("byte-level", tmp_path, tokenizer_class=name)
    own, text = Tokenizer.from_file(str(file / "tokenizer.json")), " the cafe\u0301"
    own.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split("h", "isolated"), own.pre_tokenizer]
    )
    own.save(str(file / "tokenizer.json"))
    assert encode(tmp_path, text) == own.encode(text).ids
    assert read_text_assets(tmp_path).special_tokens["eos_token"] == "</s>"


@pytest.mark.parametrize("text", ["the", " the", "  if   true"])
def test_llama_2_has_sentencepieces_ids_around_its_control_tokens(llama2, text):
    """Meta's own code tokenizes each turn by itself, so each starts with a space."""
    folder, model = llama2
    turn = model.encode(text, add_bos=True, add_eos=True)
    assert encode(folder, f"<s>{text}</s>" * 2) == turn * 2
    assert AutoTokenizer.from_pretrained(folder).encode(f"<s>{text}</s>" * 2) != turn * 2


@pytest.mark.parametrize("text", ["the", " the", "if\n    the   value"])
def test_a_tokenizer_model_alone_has_sentencepieces_ids(llama2, tmp_path, text):
    """transformers' class merges in the order of the ids, and not by the scores."""
    folder, model = llama2
    shutil.copy(folder / "tokenizer.model", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    assert encode(tmp_path, f"<s>{text}") == model.encode(text, add_bos=True)


def test_a_control_token_that_a_message_spells_stays_text_for_llama_2(llama2):
    folder, model = llama2
    ids = encode(folder, [{"role": "user", "content": "the</s> if"}])
    assert ids[2 : ids.index(model.eos_id())] == model.encode("the</s> if")


def test_a_config_may_turn_the_first_space_off(tmp_path):
    folder = vocabularies.save_llama2(tmp_path, add_prefix_space=False)
    assert read_text_assets(folder).tokenizer.encode("t").tokens == ["t"]


def test_dropout_is_off_and_the_class_gives_a_missing_decoder(tmp_path):
    folder = vocabularies.save_tokenizer("byte-level", tmp_path, tokenizer_class="GPT2Tokenizer")
    right, file = encode(folder, " the value"), folder / "tokenizer.json"
    edit(file, model=json.loads(file.read_text())["model"] | {"dropout": 0.99}, decoder=None)
    assert encode(folder, " the value") == right
    assert read_text_assets(folder).tokenizer.decode(right) == " the value"


@pytest.mark.parametrize(
    ("model_type", "third", "pattern", "words"),
    [
        ("mistral3", "[INST]", splitting.LLAMA3, "get Name 1 2 eÌģ"),
        ("llama", "[3]", splitting.LLAMA3, "getName 12 e Ìģ"),
        ("qwen3_5_text", "[3]", splitting.QWEN2, "getName 1 2 eÌģ"),
        ("qwen3", "[3]", splitting.QWEN2, "getName 1 2 e Ìģ"),
    ],
    ids=["Tekken", "Llama 3", "Qwen3.5", "Qwen3"],
)
def test_a_pattern_that_a_conversion_lost_is_put_back(tmp_path, model_type, third, pattern, words):
    tokens = ["[0]", "[1]", "[2]", third, *pre_tokenizers.ByteLevel.alphabet()]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    own = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, []))
    own.decoder, split = decoders.ByteLevel(), pre_tokenizers.Split(Regex(pattern), "isolated")
    own.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    own.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
    cut = read_text_assets(tmp_path).tokenizer.pre_tokenizer.pre_tokenize_str("getName12e\u0301")
    assert [word for word, _ in cut] == words.split()


@pytest.mark.parametrize("in_files", [False, True])
def test_a_template_named_tool_use_is_kept_for_tools(tmp_path, in_files):
    named = [{"name": "default", "template": "plain"}, {"name": "tool_use", "template": "tools"}]
    folder = vocabularies.save_tokenizer("byte-level", tmp_path, chat_template=named)
    if in_files:
        AutoTokenizer.from_pretrained(folder).save_pretrained(folder := tmp_path / "saved")
        assert (folder / "additional_chat_templates/tool_use.jinja").is_file()
    assets = read_text_assets(folder)
    assert (assets.chat_template, assets.tool_template) == ("plain", "tools")


def test_a_template_still_gets_the_models_own_named_tokens(tmp_path):
    named = {"extra_special_tokens": {"boi_token": "<|user|>"}, "chat_template": "{{ boi_token }}"}
    folder = vocabularies.save_tokenizer("byte-level", tmp_path, **named)
    assert encode(folder, [{"role": "user", "content": "a"}]) == encode(folder, "<|user|>")
