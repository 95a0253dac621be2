from tokenizers import Tokenizer, models

from specc.compiler.bundling import compile_bundle
from specc.compiler.graph import draft_vocabulary
from specc.runtime.bundle.manifest import Manifest
from specc.tools.bench.recurrent import mtp_head_like
from support import tiny


def test_a_script_with_only_high_ids_keeps_its_first_tokens():
    words = [*(f"w{n}" for n in range(80)), *(chr(0x4E00 + n) for n in range(20))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, "w0"))
    tokenizer.add_special_tokens(["<end>"])
    kept = draft_vocabulary.by_script(tokenizer)[:46]
    assert sorted(kept) == [*range(40), *range(80, 85), 100]


def test_an_mtp_head_is_cut_unless_the_whole_vocabulary_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(draft_vocabulary, "MTP_TOKENS", 64)
    model = tiny.family_model("qwen3_5_text")
    model.mtp = mtp_head_like(model.model)
    source = tiny.save(model, tmp_path / "source")
    for asked, scored in {None: 64, 100: 100, tiny.VOCAB_SIZE: 0}.items():
        compile_bundle(source, tmp_path / "out", weights="fp32", draft_vocab=asked)
        assert len(Manifest.read(tmp_path / "out").drafters[0].head_tokens) == scored
