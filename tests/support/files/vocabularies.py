"""Small tokenizers of each kind, saved as published checkpoints have them."""

import io
import json
from pydoc_data.topics import topics

import sentencepiece
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers
from transformers import TokenizersBackend

SIZE = 420  # the most tokens
CORPUS = [*topics["truth"].splitlines(), *topics["if"].splitlines(), "café naïve 日本 日本"] * 3
CONTROLS = ["<s>", "</s>", "<|user|>", "<|bot|>"]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}<|bot|>"
    "{% generation %}{{ m.content }}{% endgeneration %}{% else %}<|user|>{{ m.content }}{% endif %}"
    "</s>and\n{% endfor %}{% if tools is none and add_generation_prompt %}<|bot|>{% endif %}"
)


def _byte_level(folder):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=400, initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return "PreTrainedTokenizerFast"


def _sentencepiece(folder):
    """A unigram model whose own vocabulary holds the control tokens, with a normalizer."""
    tokenizer = Tokenizer(models.Unigram())
    tokenizer.normalizer = normalizers.NFKC()
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="first")
    special = {"special_tokens": ["<unk>", *CONTROLS], "unk_token": "<unk>"}
    trainer = trainers.UnigramTrainer(vocab_size=200, show_progress=False, **special)
    tokenizer.train_from_iterator([*CORPUS, "<|/> user bot"], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    return "PreTrainedTokenizerFast"


def _byte_fallback(folder, **settings):
    """Only a tokenizer.model, as Llama 2 first shipped."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **settings,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return "LlamaTokenizer"


KINDS = {"byte-level": _byte_level, "sentencepiece": _sentencepiece, "bytes": _byte_fallback}


def save_tokenizer(kind, folder, **changes):
    """The two roles' tokens are added only by tokenizer_config.json."""
    (folder / "tokenizer.json").unlink(missing_ok=True)
    settings = {"tokenizer_class": KINDS[kind](folder), "chat_template": TEMPLATE, "legacy": False}
    settings |= {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": CONTROLS[2:]}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings | changes))
    return folder


def save_llama2(folder, **changes):
    """A tokenizer.model, and beside it the tokenizer.json that transformers 4 made of one."""
    save_tokenizer("bytes", folder, **changes)
    _byte_fallback(folder, allow_whitespace_only_pieces=True)
    model = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    for piece in model.pieces:
        if piece.piece.startswith("▁▁"):  # Its runs of spaces are merged last.
            piece.score = -1e9
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())
    tokenizer = TokenizersBackend.from_pretrained(folder).backend_tokenizer
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Sequence(steps), None
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
