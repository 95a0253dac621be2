import errno
import json
import shutil
from pathlib import Path

import onnx
import pytest
from tokenizers import Tokenizer
from transformers import GPT2Tokenizer

from specc.compiler import bundling as compiler
from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.compiler.sources.text.text_assets import read_text_assets
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from support import tiny

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\n"


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def source(checkpoint, tmp_path):
    return Path(shutil.copytree(checkpoint, tmp_path / "tiny"))


@pytest.fixture(scope="module")
def exported_once(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    export(checkpoint, folder / "model.onnx")
    return folder


@pytest.fixture
def exported(exported_once, tmp_path):
    return shutil.copytree(exported_once, tmp_path / "exported") / "model.onnx"


def test_the_export_is_valid_onnx_with_a_dynamic_mask(exported):
    onnx.checker.check_model(exported, full_check=True)
    graph = onnx.load(exported, load_external_data=False).graph
    (mask,) = (value for value in graph.input if value.name == "tree_mask")
    assert [dim.dim_param for dim in mask.type.tensor_type.shape.dim] == ["rows", "mask_words"]
    assert [node.op_type for node in graph.node].count("TreeAttention") == 2


def test_an_exported_file_gives_the_same_bundle_as_its_checkpoint(exported, bundles, tmp_path):
    compile_bundle(str(exported), tmp_path / "out")
    direct, through_onnx = Manifest.read(bundles("int8")), Manifest.read(tmp_path / "out")
    assert (through_onnx.target, through_onnx.text) == (direct.target, direct.text)
    assert through_onnx.files["target/weights.bin"] == direct.files["target/weights.bin"]
    expected = load(bundles("int8")).generate("Hi", max_tokens=9).token_ids
    assert load(tmp_path / "out").generate("Hi", max_tokens=9).token_ids == expected


def test_shards_and_files_saved_on_windows_give_the_same_bundle(bundles, tmp_path):
    source = tiny.save(tiny.tiny_model(), tmp_path / "tiny", max_shard_size="100KB")
    assert len(list(Path(source).glob("*.safetensors"))) > 1
    for path in Path(source).glob("*.json"):
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    compile_bundle(source, tmp_path / "out")
    assert contents(tmp_path / "out") == contents(bundles("int8"))


def test_a_bundle_is_aligned_in_layer_order_and_holds_no_path(bundle, checkpoint):
    tensors = Manifest.read(bundle).target.tensors
    assert all(tensor.offset % 4096 == 0 for tensor in tensors.values())
    by_offset = sorted(tensors, key=lambda name: tensors[name].offset)
    layers = [name.split(".")[1] for name in by_offset if name.startswith("layers.")]
    assert layers == sorted(layers)
    for folder in (Path(checkpoint).parents[1], Path(compiler.__file__).parents[1]):
        assert not any(bytes(folder) in content for content in contents(bundle).values())


def test_end_tokens_come_from_the_config_and_the_tokenizer(source, tmp_path):
    (source / "generation_config.json").write_text('{"eos_token_id": [5, 7]}')
    (source / "special_tokens_map.json").write_text('{"eos_token": {"content": "</s>"}}')
    (source / "chat_template.jinja").write_text(tiny.TEMPLATE)
    compile_bundle(str(source), tmp_path / "out")
    text = Manifest.read(tmp_path / "out").text
    assert (text.stop_token_ids, text.chat_template) == ([5, 7, tiny.END_TOKEN], tiny.TEMPLATE)


def test_a_tokenizer_in_gpt2_s_two_files_encodes_as_transformers_does(source):
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"] | {"He": 256, "</s>": 257}
    (source / "tokenizer.json").unlink()
    (source / "vocab.json").write_text(json.dumps(vocabulary), "utf-8-sig")
    (source / "merges.txt").write_text("#version: 0.2\nH e\n\n", newline="\r\n")
    settings = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "</s>")
    (source / "tokenizer_config.json").write_text(json.dumps(settings | {"add_bos_token": True}))
    ours = Tokenizer.from_str(read_text_assets(source).tokenizer_json)
    theirs = GPT2Tokenizer(vocabulary, [("H", "e")], add_bos_token=True, **settings)
    assert ours.encode("Hello, né</s>").ids == theirs.encode("Hello, né</s>")
    assert ours.encode("He").ids == [257, 256]


def edit_config(**changes):
    def edit(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def poison(folder):
    model = tiny.tiny_model()
    model.model.layers[1].mlp.down_proj.weight[3, 3] = float("nan")
    tiny.save(model, folder)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (edit_config(model_type="bert", architectures=["BertModel"]), "unknown architecture Bert"),
        (edit_config(num_hidden_layers=3), "no floating-point tensor layers.2"),
        (edit_config(num_hidden_layers=1), "model.layers.1.* does not use"),
        (edit_config(intermediate_size=90), r"shape \[88, 48\], but the config"),
        (edit_config(head_dim=20), "head size 20"),
        (edit_config(vocab_size=200), "tokenizer has 256 tokens"),
        (lambda f: (f / "config.json").unlink(), "has no config.json"),
        (lambda f: (f / "config.json").write_text("{"), "config.json is not valid JSON"),
        (lambda f: (f / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda f: (f / "tokenizer.json").write_text("{}"), "is not a tokenizer"),
        (lambda f: (f / "model.safetensors").write_bytes(b"\0" * 99), "cannot read"),
        (lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"), "never unpickles"),
        (lambda f: (f / "model.safetensors").write_text(LFS_POINTER), "is a Git LFS pointer"),
        (lambda f: (f / "model.safetensors").rename(f / "model.onnx"), "name an ONNX file"),
        (poison, "layers.1.down.weight: it holds NaN"),
        (shutil.rmtree, "there is no folder"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_the_old_bundle_survives(
    source, bundle_copy, spoil, message
):
    before = contents(bundle_copy)
    spoil(source)
    with pytest.raises(SpeccError, match=message):
        compile_bundle(str(source), bundle_copy)
    assert contents(bundle_copy) == before
    assert not list(bundle_copy.parent.glob(".*"))


def add_tanh(path):
    model = onnx.load(path, load_external_data=False)
    model.graph.node[-1].output[0] = "before_tanh"
    model.graph.node.append(onnx.helper.make_node("Tanh", ["before_tanh"], ["logits"]))
    onnx.save(model, path)


def point_outside(path):
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "../elsewhere"
    path.write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (Path.unlink, "there is no file"),
        (lambda p: p.write_text("not a model"), "is not an ONNX file"),
        (lambda p: onnx.save(onnx.ModelProto(ir_version=10), p), "is not an ONNX file"),
        (lambda p: Path(f"{p}.data").unlink(), "model.onnx.data is missing"),
        (lambda p: Path(f"{p}.data").write_bytes(b"\0"), "model.onnx.data is truncated"),
        (point_outside, "outside its folder"),
        (add_tanh, "wrote 0 Tanh nodes .* but its graph has 1"),
    ],
)
def test_a_bad_onnx_file_is_refused(exported, tmp_path, spoil, message):
    spoil(exported)
    with pytest.raises(SpeccError, match=message):
        compile_bundle(str(exported), tmp_path / "out")


def test_only_a_drafter_with_another_tokenizer_brings_its_own(checkpoint, tmp_path):
    other = tiny.save(tiny.tiny_model(), tmp_path / "other", tiny.byte_tokenizer(reverse=True))
    compile_bundle(checkpoint, tmp_path / "out", drafts=[checkpoint, other])
    same, own = (drafter.text for drafter in Manifest.read(tmp_path / "out").drafters)
    assert same is None
    assert Tokenizer.from_file(str(tmp_path / "out" / own.tokenizer)).id_to_token(0) == "Ń"


def test_a_type_that_the_back_end_lacks_is_refused(checkpoint, tmp_path):
    with pytest.raises(SpeccError, match="onnxruntime back end has no bf16 weights for a target"):
        compile_bundle(checkpoint, tmp_path / "out", weights="bf16")


@pytest.mark.parametrize(
    ("failure", "raised"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), SpeccError),
        (KeyboardInterrupt(), KeyboardInterrupt),
    ],
)
def test_a_late_failure_leaves_the_old_bundle(exported, bundle_copy, monkeypatch, failure, raised):
    def fail(*_):
        raise failure

    before = contents(bundle_copy)
    monkeypatch.setattr(Manifest, "write", fail)
    with pytest.raises(raised):
        compile_bundle(str(exported), bundle_copy)
    assert contents(bundle_copy) == before
    assert not list(bundle_copy.parent.glob(".*"))


def test_a_bundle_is_replaced_even_while_it_is_in_use(exported, bundle_copy):
    running = load(bundle_copy)
    before = running.generate("Hi", max_tokens=5).token_ids
    compile_bundle(str(exported), bundle_copy, weights="fp32")
    assert Manifest.read(bundle_copy).target.types["weights"] == "fp32"
    assert running.generate("Hi", max_tokens=5).token_ids == before


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json"])
def test_a_folder_that_is_not_a_bundle_is_never_overwritten(checkpoint, tmp_path, name):
    (tmp_path / name).write_text("{}")
    for output in (tmp_path, tmp_path / name):
        with pytest.raises(SpeccError, match="exists and is not a bundle"):
            compile_bundle(checkpoint, output)
    assert contents(tmp_path) == {Path(name): b"{}"}


def test_a_file_that_was_added_to_a_bundle_is_never_deleted(checkpoint, bundle_copy):
    (bundle_copy / "target" / "notes.txt").write_text("mine")
    with pytest.raises(SpeccError, match=r"notes\.txt is not part of that bundle"):
        compile_bundle(checkpoint, bundle_copy)
