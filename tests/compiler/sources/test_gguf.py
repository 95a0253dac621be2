"""GGUF files from llama.cpp's own writer, against what transformers reads from them."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.gguf import location
from specc.compiler.sources.gguf.config import config_of
from specc.compiler.sources.gguf.file import read_files
from specc.compiler.sources.layerwise import LayerwiseModel
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError, load
from specc.runtime.bundle.files import Bundle
from specc.runtime.store.recipe import Recipe
from support import tiny
from support.files import gguf_files, vocabularies
from support.kernels import reference

TOKENS = list(range(40, 70))
VOCABULARY = 402


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = vocabularies.save_tokenizer("byte-level", tmp_path_factory.mktemp("tokenizer"))
    return json.loads((folder / "tokenizer.json").read_text())["model"]


@pytest.fixture
def write(tmp_path, tokenizer):
    def write(kind="llama", type_="F32", change=lambda _: None, experts=0, pre="gpt-2", **split):
        """The weights are random: the reader under test and transformers' get the same file."""
        rng, path = np.random.default_rng(0), tmp_path / "Tiny Model.GGUF"
        writer = gguf.GGUFWriter(path, kind, **split)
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
        gguf_files.finish(writer)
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


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("name", gguf_files.MODELS)
def test_a_converted_checkpoint_keeps_its_logits(tmp_path, name, fused):
    model = gguf_files.convert(name, tmp_path / "m.gguf", fused)
    source = open_source(str(tmp_path / "m.gguf"))
    ours = LayerwiseModel(source.architecture, source.open_weights()).run(TOKENS, 1).row(0)
    np.testing.assert_allclose(ours, model(torch.tensor([TOKENS])).logits[0, -1], atol=2e-4)


@pytest.mark.parametrize("type_", ["F32", "BF16", "Q4_0"])
def test_a_part_of_a_packed_tensor_is_that_part_of_the_whole(write, type_):
    path = write(type_=type_)
    (theirs,) = (t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_down.weight")
    whole = torch.tensor(gguf.dequantize(theirs.data, theirs.tensor_type))
    packed = read_files([path])[1][theirs.name]
    for axis in (0, 1):
        for part, right in zip(
            packed.split([8, 32, 40], axis), whole.tensor_split([8, 32, 40], axis), strict=True
        ):
            assert part.load().equal(right)


def test_the_metadata_is_what_the_librarys_own_reader_gives(write):
    path = write(change=lambda w: [w.add_array("a", [True, False]), w.add_array("b", [0.5, -1.0])])
    fields = gguf.GGUFReader(path).fields
    assert read_files([path])[0] == {key: field.contents() for key, field in fields.items()}


@pytest.mark.parametrize(
    ("kind", "stated", "right"),
    [
        ("llama", {"expert_count": 8}, {"model_type": "mixtral", "rope_theta": 1e4}),
        ("gemma3", {}, {"sliding_window_pattern": 1}),
        (
            "llama",
            {"rope.scaling.factor": 4.0},
            {"rope_scaling": {"rope_type": "linear", "factor": 4.0}},
        ),
    ],
)
def test_what_a_file_leaves_out_has_llama_cpps_default(kind, stated, right):
    own = {"block_count": 2, "embedding_length": 64, "attention.head_count": 4} | stated
    metadata = {f"{kind}.{key}": value for key, value in own.items()}
    tensors = {"token_embd.weight": np.ones((9, 64))}
    config = config_of(metadata | {"general.architecture": kind}, tensors)
    assert {key: config[key] for key in right} == right


def test_an_answer_stops_at_an_end_token_that_has_no_id_in_the_file(write, tmp_path):
    *answer, end = tiny.greedy(theirs(write()), TOKENS, 4)

    def rename(writer):
        writer.kv_data[0]["tokenizer.ggml.tokens"].value[end] = "<end_of_turn>"

    compile_bundle(str(write(change=rename)), tmp_path / "out", weights="fp32")
    result = load(tmp_path / "out").generate(TOKENS, max_tokens=20)
    assert (result.token_ids, result.finish_reason) == (answer, "stop")


def test_its_own_tokenizer_and_template_answer_a_chat(write, tmp_path):
    path, chat = write(), [{"role": "user", "content": "if the café's value is true"}]
    compile_bundle(str(path), tmp_path / "out", weights="fp32")
    tokenizer = AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name)
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    result = load(tmp_path / "out").generate(chat, max_tokens=8)
    assert result.stats.prompt_tokens == len(prompt)
    assert result.token_ids == tiny.greedy(theirs(path), prompt, 8)


def test_another_tokenizer_stands_in_for_one_that_is_refused(write, tmp_path):
    folder = vocabularies.save_tokenizer("byte-level", tmp_path)
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    compile_bundle(str(write(pre="unheard-of")), tmp_path / "out", tokenizer=str(folder))
    result = load(tmp_path / "out").generate(" the", raw=True, max_tokens=1)
    assert result.stats.prompt_tokens == 1


def compiled_and_theirs(path, bundle_path, layout):
    """Returns one matrix as a bundle of the file stores it, and as transformers reads it."""
    compile_bundle(str(path), bundle_path)
    bundle = Bundle(bundle_path)
    tensors = bundle.tensors(bundle.manifest.target)
    parts = (tensors[f"layers.1.out.{part}"] for part in ("values", "scales"))
    expected = theirs(path).model.layers[1].self_attn.o_proj.weight.detach().numpy()
    return np.multiply(*reference.unpack_integers(layout, *parts)), expected


def test_q4_0_keeps_its_integers(write, tmp_path):
    found, expected = compiled_and_theirs(write(type_="Q4_0"), tmp_path / "out", "int4-p16-g32")
    np.testing.assert_array_equal(found, expected)


def test_a_grid_with_offsets_stays_in_4_bits(write, tmp_path):
    path = write(type_="Q4_1")
    found, expected = compiled_and_theirs(path, tmp_path / "out", "int4-p16-g256-s32")
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def test_but_becomes_int8_if_that_harms_the_model(write, tmp_path, monkeypatch):
    monkeypatch.setattr("specc.compiler.quality.cures.MAX_KL_OF_KEPT_GRIDS", 0)
    compile_bundle(path := str(write(type_="Q4_1")), tmp_path / "cured")
    compile_bundle(path, tmp_path / "named", weights="int8")
    cured, named = (Bundle(tmp_path / name).manifest.target for name in ("cured", "named"))
    assert cured.types == named.types and "int8" in cured.quality.cures[0]
    assert cured.quality.kl_divergence == named.quality.kl_divergence


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"kind": "mamba"}, "not of mamba"),
        ({"kind": "olmo2", "change": lambda w: w.add_sliding_window(8)}, "OLMo 3, an olmo2"),
        ({"pre": "unheard-of"}, "pre-tokenizer unheard-of is not .*; name the original model"),
        ({"change": lambda w: w.add_clamp_kqv(8.0)}, "llama.attention.clamp_kqv is not"),
        ({"change": lambda w: w.add_uint16("split.count", 3)}, "end the name with -00001-of-00003"),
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


def test_a_model_in_several_parts_is_named_by_any_of_them(write, tmp_path):
    whole = open_source(str(write()))
    write(split_max_tensors=8, small_first_shard=True)
    parts = sorted(tmp_path.glob("*-of-00004.gguf"))
    assert len(parts) == 4
    for part in parts:
        source = open_source(str(part))
        assert source.architecture == whole.architecture
        for name in ("embedding.weight", "layers.0.up.weight", "layers.1.down.weight"):
            assert source.open_weights()(name).equal(whole.open_weights()(name))
    assert source.read_text_assets() == whole.read_text_assets()

    recipe = Recipe(source=str(parts[0]))
    before = recipe.fingerprint()
    parts[2].write_bytes(parts[2].read_bytes()[:-100])
    assert recipe.fingerprint() != before
    with pytest.raises(SpeccError, match=r"00003-of-00004\.gguf is not a whole GGUF file"):
        open_source(str(parts[0]))
    parts[2].unlink()
    with pytest.raises(SpeccError, match=r"00003-of-00004\.gguf is missing"):
        open_source(str(parts[0]))


PARTS = [f"BF16/m-BF16-0000{n}-of-00002.gguf" for n in (1, 2)]


@pytest.fixture
def planned(monkeypatch):
    """A stand-in for the hub. This is what it says of each file before a download."""
    names = ["m-Q4_K_M.gguf", "m-IQ4_K_M.gguf", "m.q8_0.gguf", "m-F16.gguf", "m-Q4_0-v2.gguf"]
    names += ["m-Q5_0-00002-of-00002.gguf", "a-Q6_K.gguf", "b-Q6_K.gguf", "README.md", *PARTS]
    names += ["m-MTP-Q3_K.gguf", "imatrix-F16.gguf", "MTP/mtp-m-Q8_0.gguf", "m-mmproj-F16.gguf"]
    names += [f"{kind}-m-Q8_0.gguf" for kind in ("mmproj", "eagle3", "dflash", "dspark")]
    info = SimpleNamespace(sha="abc", siblings=[SimpleNamespace(rfilename=n) for n in names])
    monkeypatch.setattr(location, "model_info", lambda *_, **__: info)
    planned = SimpleNamespace(will_download=True, file_size=1)

    def download(repository, name, revision, dry_run=False):
        return planned if dry_run else f"{revision}/{name}"

    monkeypatch.setattr(location, "hf_hub_download", download)
    return planned


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("Q8_0", ["m.q8_0.gguf"]),
        ("F16", ["m-F16.gguf"]),
        ("Q4_0", ["m-Q4_0-v2.gguf"]),
        ("Q3_K", ["m-MTP-Q3_K.gguf"]),
        ("m-IQ4_K_M.gguf", ["m-IQ4_K_M.gguf"]),
        ("bf16", PARTS),
        ("m-BF16-00002-of-00002.gguf", PARTS),
    ],
)
def test_a_repositorys_files_are_chosen_by_their_type(planned, kind, names):
    paths, commit = location.gguf_paths(f"org/model:{kind}", None)
    assert ([path.as_posix() for path in paths], commit) == ([f"abc/{n}" for n in names], "abc")


@pytest.mark.parametrize(
    ("kind", "cause"),
    [
        ("Q2_K", r"no single GGUF file for Q2_K; it has .*m-Q4_K_M\.gguf, "),
        ("Q6_K", r"it has a-Q6_K\.gguf, b-Q6_K\.gguf$"),
        ("Q5_0", "lacks m-Q5_0-00001-of-00002"),
        ("Q8_0", "has no room for"),
    ],
)
def test_a_repository_is_refused_before_any_download(planned, kind, cause):
    planned.file_size = 10**18
    with pytest.raises(SpeccError, match=cause):
        location.gguf_paths(f"org/model:{kind}", None)
