"""GGUF files from llama.cpp's own writer, against what transformers reads from them."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources import hub
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError, load
from specc.runtime.bundle.files import Bundle
from support import reference, tiny, vocabularies

TOKENS = list(range(40, 70))
VOCABULARY = 402


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = vocabularies.save_tokenizer("byte-level", tmp_path_factory.mktemp("tokenizer"))
    return json.loads((folder / "tokenizer.json").read_text())["model"]


@pytest.fixture
def write(tmp_path, tokenizer):
    def write(kind="llama", type_="F32", change=lambda writer: None, experts=0, pre="gpt-2"):
        """The weights are random: the reader under test and transformers' get the same file."""
        rng, path = np.random.default_rng(0), tmp_path / "Tiny Model.GGUF"
        writer = gguf.GGUFWriter(path, kind)
        writer.add_block_count(2)
        writer.add_context_length(200)
        writer.add_embedding_length(64)
        writer.add_feed_forward_length(96)
        writer.add_head_count(4)
        writer.add_head_count_kv(2)
        writer.add_key_length(16)
        writer.add_layer_norm_rms_eps(1e-4)
        writer.add_rope_freq_base(300.0)
        writer.add_vocab_size(VOCABULARY)
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(pre)
        writer.add_token_list([*tokenizer["vocab"], "<s>", "</s>"])
        writer.add_token_types([gguf.TokenType.NORMAL] * 400 + [gguf.TokenType.CONTROL] * 2)
        writer.add_token_merges([" ".join(pair) for pair in tokenizer["merges"]])
        writer.add_bos_token_id(400)
        writer.add_eos_token_id(401)
        writer.add_chat_template(tiny.TEMPLATE)

        layer = {"attn_norm": [64], "attn_q": [64, 64], "attn_k": [32, 64], "attn_v": [32, 64]}
        layer |= {"attn_output": [64, 64], "ffn_norm": [64]}
        layer |= {"attn_q_norm": [16], "attn_k_norm": [16]} if kind.startswith("qwen3") else {}
        mlp = {"ffn_gate": [96, 64], "ffn_up": [96, 64], "ffn_down": [64, 96]}
        if experts:
            writer.add_expert_count(experts)
            writer.add_expert_used_count(2)
            writer.add_expert_feed_forward_length(96)
            mlp = {f"{name}_exps": [experts, *shape] for name, shape in mlp.items()}
            mlp["ffn_gate_inp"] = [experts, 64]
        shapes = {"token_embd": [VOCABULARY, 64], "output_norm": [64], "output": [VOCABULARY, 64]}
        shapes |= {f"blk.{n}.{name}": s for n in (0, 1) for name, s in (layer | mlp).items()}
        for name, shape in shapes.items():
            values = rng.normal(len(shape) == 1, 0.2, shape).astype(np.float32)
            stored = gguf.GGMLQuantizationType[type_ if len(shape) > 1 else "F32"]
            writer.add_tensor(f"{name}.weight", gguf.quantize(values, stored), raw_dtype=stored)
        change(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    return write


def theirs(path):
    config = AutoConfig.from_pretrained(path.parent, gguf_file=path.name)
    config.head_dim, config.norm_topk_prob = 16, True  # which it does not read for Qwen3
    config.moe_intermediate_size = 96
    settings = {"gguf_file": path.name, "dtype": torch.float32, "config": config}
    return AutoModelForCausalLM.from_pretrained(path.parent, **settings).requires_grad_(False)


@pytest.mark.parametrize(
    ("kind", "type_", "experts"),
    [("llama", "F32", 0), ("llama", "Q5_1", 0), ("qwen3", "Q8_0", 0), ("qwen3moe", "F16", 5)],
)
def test_the_logits_are_those_of_transformers(write, kind, type_, experts):
    path = write(kind, type_, experts=experts)
    source = open_source(str(path))
    ours = LayerwiseModel(source.architecture, source.open_weights()).run(TOKENS, 1).row(0)
    np.testing.assert_allclose(ours, theirs(path)(torch.tensor([TOKENS])).logits[0, -1], atol=2e-4)


def test_its_own_tokenizer_and_template_answer_a_chat(write, tmp_path):
    path, chat = write(), [{"role": "user", "content": "if the café's value is true"}]
    compile_bundle(str(path), tmp_path / "out", weights="fp32")
    tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    result = load(tmp_path / "out").generate(chat, max_tokens=8)
    assert result.stats.prompt_tokens == len(prompt)
    assert result.token_ids == tiny.greedy(theirs(path), prompt, 8)


def test_q4_0_keeps_its_integers(write, tmp_path):
    path = write(type_="Q4_0")
    compile_bundle(str(path), tmp_path / "out")
    bundle = Bundle(tmp_path / "out")
    tensors = bundle.tensors(bundle.manifest.target)
    parts = (tensors[f"layers.1.out.{part}"] for part in ("values", "scales"))
    expected = theirs(path).model.layers[1].self_attn.o_proj.weight
    np.testing.assert_array_equal(np.multiply(*reference.unpack_integers(*parts)), expected)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kind": "mamba"}, "not of mamba"),
        ({"pre": "unheard-of"}, "does not know .* unheard-of; name the original model"),
        ({"change": lambda w: w.add_clamp_kqv(8.0)}, "llama.attention.clamp_kqv is not"),
        ({"change": lambda w: w.add_uint16("split.count", 3)}, "one of several parts"),
        (
            {"change": lambda w: w.add_tensor("blk.0.extra.weight", np.ones(4, np.float32))},
            "holds blk.0.extra.weight, which",
        ),
    ],
)
def test_what_it_cannot_honour_is_refused_by_name(write, tmp_path, settings, cause):
    with pytest.raises(SpeccError, match=cause):
        compile_bundle(str(write(**settings)), tmp_path / "out")


@pytest.mark.parametrize("size", [0, 3, 100, 5000, -1000])
def test_a_file_that_is_cut_short_is_refused(write, size):
    path = write()
    path.write_bytes(path.read_bytes()[:size])
    with pytest.raises(SpeccError, match="is not a whole GGUF file"):
        open_source(str(path))


def test_a_repositorys_file_is_chosen_by_its_type(monkeypatch):
    names = ["m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m.q8_0.gguf", "mmproj-Q8_0.gguf", "README.md"]
    info = SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=n) for n in names])
    monkeypatch.setattr(hub, "model_info", lambda *_, **__: info)
    planned = SimpleNamespace(will_download=True, file_size=1)

    def download(repository, name, revision, dry_run=False):
        return planned if dry_run else f"{revision}/{name}"

    monkeypatch.setattr(hub, "hf_hub_download", download)
    for kind, name in {"Q4_K_M": names[0], "Q8_0": names[2], "m-IQ4_K_M.gguf": names[1]}.items():
        path, commit = hub.gguf_path(f"org/model:{kind}", None)
        assert (path.as_posix(), commit) == (f"abc/{name}", "abc")
    with pytest.raises(SpeccError, match=r"no single GGUF file for Q2_K; it has m-Q4_K_M\.gguf, "):
        hub.gguf_path("org/model:Q2_K", None)
    planned.file_size = 10**18
    with pytest.raises(SpeccError, match="has no room for"):
        hub.gguf_path("org/model:Q8_0", None)
