"""Files from the real exporters, against themselves under a stock ONNX Runtime session."""

import json
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from transformers import AutoModelForCausalLM, MistralForCausalLM

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from support import tiny
from support.bundles import with_text
from support.files.exporters import CASES

PROMPT = "Hello there"
FILES = [
    (case, f"{name}.onnx")
    for cases in CASES.values()
    for case in cases
    for name in (
        ("decoder_model", "decoder_model_merged", "decoder_with_past_model")
        if "merged" in case
        else ("model",)
    )
]


def source_logits(path, tokens, head_size):
    """A token a call where the file takes a past, as its own users run it."""
    options = onnxruntime.SessionOptions()
    options.enable_mem_reuse = False  # it trusts some files' wrong shapes
    session = onnxruntime.InferenceSession(path, options)
    inputs = {value.name: value for value in session.get_inputs()}
    names = [value.name for value in session.get_outputs()]
    past = {
        name: np.zeros((1, value.shape[1], 0, head_size), "f2" if "16" in value.type else "f4")
        for name, value in inputs.items()
        if name.startswith("past")
    }
    logits = []
    for first, end in [(i, i + 1) for i in range(len(tokens))] if past else [(0, len(tokens))]:
        feeds = {
            next(iter(inputs)): np.array([tokens[first:end]]),
            "attention_mask": np.ones((1, end), np.int64),
            "position_ids": np.arange(first, end)[None],
            "use_cache_branch": np.array([first > 0]),
        }
        results = session.run(None, {name: (feeds | past)[name] for name in inputs})
        past = {
            name: results[names.index(name.replace("past_key_values", "present"))] for name in past
        }
        logits += list(results[0][0])
    return np.array(logits, np.float32)


@pytest.mark.parametrize(("case", "name"), FILES)
def test_fp32_greedy_tokens_are_the_source_s(foreign, tmp_path, case, name):
    path, messages = foreign(case) / name, []
    compile_bundle(str(path), tmp_path / "out", weights="fp32", announce=messages.append)
    assert any(message.startswith("The import matches") for message in messages)

    target = Manifest.read(tmp_path / "out").target
    prompt = tiny.byte_tokenizer().encode(PROMPT).ids
    endless = load(with_text(tmp_path / "out", tmp_path / "endless", stop_token_ids=[]))
    written = endless.generate(PROMPT, raw=True, max_tokens=40, tree="2,2,1").token_ids
    assert len(written) == 40
    dropped = any("lacks its config's sliding window" in message for message in messages)
    assert dropped == (case in ("mistral/optimum merged", "phi3/genai fp32"))
    if dropped:  # so the file itself is wrong past the window
        original = AutoModelForCausalLM.from_pretrained(foreign(case).parent)
        assert written == tiny.greedy(original, prompt, 40)
        return
    if case == "qwen2/genai fp32":  # its windowed layer takes a ring of entries, not a past
        path = foreign("qwen2/optimum past") / "model.onnx"
    if "bf16" in case:  # which ONNX Runtime cannot run
        path = foreign("llama 3/torch dynamo") / "model.onnx"
    logits = source_logits(path, prompt + written, target.architecture.attention.head_size)[
        len(prompt) - 1 : -1
    ]
    shortfall = logits.max(axis=1) - logits[range(len(written)), written]
    # These sources round: to 16 bits, or their activations to 8.
    assert shortfall.max() <= (0.3 if "16" in case or " int" in case else 0)


@pytest.mark.parametrize("case", ["gpt2/optimum past", "qwen3/optimum past", "gemma/genai fp32"])
def test_the_bundle_has_the_graph_of_the_checkpoint_s(foreign, tmp_path, case):
    compile_bundle(str(foreign(case) / "model.onnx"), tmp_path / "imported")
    compile_bundle(str(foreign(case).parent), tmp_path / "direct")
    imported, direct = (Manifest.read(tmp_path / name) for name in ("imported", "direct"))
    assert imported.target.tensors == direct.target.tensors
    assert imported.files["target/model.onnx"] == direct.files["target/model.onnx"]


def test_a_window_beyond_the_proof_is_found_without_a_config(foreign_copy):
    path = foreign_copy("mistral, long/optimum past")
    assert open_source(str(path)).architecture.context_length == 6000
    (path.parent / "config.json").unlink()
    architecture = open_source(str(path)).architecture
    assert (architecture.windows, architecture.context_length) == ((3000, 3000), 4096)


@pytest.mark.parametrize("family", ["mistral", "unknown"])
def test_a_window_that_the_exporter_dropped_is_applied_or_ends_the_context(
    foreign, foreign_copy, tmp_path, family
):
    """A Llama's graph is a Mistral's without its window."""
    path, folder = foreign_copy("llama 3/genai fp32"), foreign("llama 3/genai fp32").parent
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": family, "architectures": None, "sliding_window": 40}
    (path.parent / "config.json").write_text(json.dumps(config))
    compile_bundle(str(path), tmp_path / "out", weights="fp32")
    endless = load(with_text(tmp_path / "out", tmp_path / "endless", stop_token_ids=[]))
    written = endless.generate([*range(30)], max_tokens=40).token_ids
    assert len(written) == {"mistral": 40, "unknown": 11}[family]
    windowed = MistralForCausalLM.from_pretrained(folder, sliding_window=40)
    assert written == tiny.greedy(windowed, range(30), len(written))


def test_the_context_ends_with_the_table_of_positions(foreign_copy):
    path = foreign_copy("gpt2/optimum past")
    (path.parent / "config.json").write_text('{"n_positions": 5000}')
    assert open_source(str(path)).architecture.context_length == tiny.CONTEXT


def test_a_rope_that_changes_with_the_length_is_pinned(foreign):
    assert (
        open_source(str(foreign("phi3/genai fp32") / "model.onnx")).architecture.context_length
        == 100
    )


def test_names_do_not_matter(foreign_copy):
    path = foreign_copy("qwen3/optimum past")
    before, model = open_source(str(path)).architecture, onnx.load(path)
    kept, names = {"", *(value.name for value in (*model.graph.input, *model.graph.output))}, {}

    def rename(name):
        return name if name in kept else names.setdefault(name, f"v{len(names)}")

    for tensor in model.graph.initializer:
        tensor.name = rename(tensor.name)
    for node in model.graph.node:
        node.name, node.input[:], node.output[:] = (
            "",
            map(rename, list(node.input)),
            map(rename, list(node.output)),
        )
    del model.graph.value_info[:]
    onnx.save(model, path)
    source = open_source(str(path))
    assert source.architecture == before and source.open_weights()


def test_a_drafter_may_be_an_onnx_file_and_an_import_may_be_exported(foreign, tmp_path):
    export(str(foreign("llama 3/optimum past") / "model.onnx"), tmp_path / "ours.onnx")
    drafter = str(foreign("llama 3/torch dynamo") / "model.onnx")
    compile_bundle(str(tmp_path / "ours.onnx"), tmp_path / "out", drafts=[drafter])
    stats = load(tmp_path / "out").generate(PROMPT, raw=True, max_tokens=21, tree="1,1,1").stats
    assert stats.drafters["draft-0"].won >= stats.new_tokens // 2 > 0


def test_the_links_of_a_hub_cache_work(foreign, tmp_path):
    """There the tokenizer lies in the folder above, and every file is a link to a blob."""
    snapshot = tmp_path / "snapshots" / "main"
    (snapshot / "onnx").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    for index, file in enumerate(foreign("llama 3/genai fp32").iterdir()):
        blob = shutil.copy(file, tmp_path / "blobs" / str(index))
        (snapshot / ("onnx" if ".onnx" in file.name else "") / file.name).symlink_to(blob)
    compile_bundle(str(snapshot / "onnx" / "model.onnx"), tmp_path / "out")
    manifest = Manifest.read(tmp_path / "out")
    assert (manifest.target.name, manifest.target.context_length) == (
        "main/model.onnx",
        tiny.CONTEXT,
    )
    assert manifest.text.chat_template and manifest.text.stop_token_ids == [tiny.END_TOKEN]


def test_bare_files_take_their_tokenizer_from_the_flag(foreign_copy, checkpoint, tmp_path):
    path = str(foreign_copy("llama 3/torch dynamo"))
    with pytest.raises(SpeccError, match=r"tokenizer\.json is missing.*--tokenizer"):
        compile_bundle(path, tmp_path / "out")
    compile_bundle(path, tmp_path / "out", drafts=[path], tokenizer=checkpoint)
    assert json.loads((tmp_path / "out/tokenizer.json").read_text())["model"]["type"] == "BPE"
