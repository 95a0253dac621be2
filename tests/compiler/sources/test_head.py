"""A head that cannot work is refused by name, and one that merely guesses badly is reported."""

import pytest
import torch
from click.testing import CliRunner

from specc.compiler.bundling import compile_bundle
from specc.compiler.export import export
from specc.compiler.sources.checkpoints.head import HeadSource
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError, load
from specc.runtime.bundle.manifest import Manifest
from specc.tools.cli.program import cli
from support import tiny
from support.files import heads

OTHER_EMBEDDING = {"embed_tokens.weight": heads.seeded("other", tiny.VOCAB_SIZE, heads.HIDDEN)}


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    model = heads.target_model()
    return model, tiny.save(model, tmp_path_factory.mktemp("checkpoints") / "ours")


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        (
            "eagle3",
            {"hidden_size": 96},
            "does not fit ours: it expects a hidden size of 96, not 48",
        ),
        ("eagle3", {"vocab_size": 300}, "a vocabulary of 300, not 258"),
        ("dflash", {"num_target_layers": 36}, "a number of layers of 36, not 8"),
        (
            "eagle3 deepspec",
            {"target_layer_ids": [7], "target_model_name_or_path": "a/b"},
            "head for a/b, .* layer 8",
        ),
        ("dspark deepspec", {"tensors": OTHER_EMBEDDING}, "its copy of the embedding is unlike"),
        ("eagle3", {"tensors": {"d2t": torch.full([heads.CUT], 200)}}, "d2t in head"),
        ("eagle3", {"tensors": {"fc.weight": None}}, "no floating-point tensor fc.weight"),
        ("eagle3", {"tensors": {"fc.bias": torch.ones(48)}}, "holds fc.bias"),
        ("eagle3", {"target_layer_ids": [1, 2]}, "fc.weight has shape"),
        ("eagle3", {"target_layer_ids": "low"}, "impossible value"),
        ("eagle3", {"eagle_config": 3}, "impossible value"),
        ("eagle3", {"model_type": "gemma4"}, "gemma4 layers is not implemented"),
        ("eagle3 speculators", {"speculators_model_type": "peagle"}, "peagle heads are not"),
        ("dflash2 speculators", {"conv_group_size": 7}, "conv_group_size must divide"),
        ("dflash2 speculators", {"conv_kernel_size": 2}, "kernel_projection.weight has shape"),
        ("eagle3", {"architectures": ["PEagleDraftModel"]}, "peagle heads are not"),
        ("dflash", {"dflash_config": {"projector_type": "domino"}}, "domino heads are not"),
        ("dflash", {"dflash_config": {"use_swa": True}}, "use_swa=True is not"),
        ("dflash", {"dflash_config": {"shift_label": True}}, "shift_label=True is not"),
        ("eagle3", {"quantization_config": {"quant_method": "fp8"}}, "quantization_config is not"),
        ("dflash", {"block_size": 1}, "must be from 2 to 64"),
        ("dflash", {"block_size": 65}, "must be from 2 to 64"),
        ("dflash", {"dflash_config": {"mask_token_id": 258}}, "outside the vocabulary"),
        ("dflash", {"dflash_config": {"mask_token_id": None}}, "must be whole numbers"),
        ("dspark deepspec", {"markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ("dspark deepspec", {"markov_rank": 4}, "no markov_head.markov_w1.weight of shape"),
    ],
)
def test_a_head_is_refused_with_the_reason(name, changes, message, target, tmp_path):
    head = heads.save_head(name, tmp_path / "head", target[0], **changes)
    with pytest.raises(SpeccError, match=message):
        compile_bundle(target[1], tmp_path / "bundle", drafts=[head])


def test_a_head_is_no_target(target, tmp_path):
    with pytest.raises(SpeccError, match="is a draft head; give it as the --draft"):
        compile_bundle(heads.save_head("eagle3", tmp_path / "head", target[0]), tmp_path / "b")


def test_specforges_nested_layer_ids_name_outputs(target, tmp_path):
    nested = {"eagle_aux_hidden_state_layer_ids": [0, 2, 6]}
    head = heads.save_head("eagle3", tmp_path / "head", target[0], eagle_config=nested)
    compile_bundle(target[1], tmp_path / "bundle", drafts=[head])
    assert Manifest.read(tmp_path / "bundle").target.feature_layers == [1, 3, 7]


@pytest.mark.parametrize("copied", ["phi3", "qwen2"])
def test_specforges_eagle_has_llamas_layers_whatever_its_model_type(copied, target, tmp_path):
    fields = {"architectures": ["LlamaForCausalLMEagle3"], "model_type": copied}
    usual, other = (
        HeadSource(heads.save_head("eagle3", path, target[0], **changes), open_source(target[1]))
        for path, changes in ((tmp_path / "usual", {}), (tmp_path / "other", fields))
    )
    assert (other.architecture, other.design) == (usual.architecture, usual.design)
    assert other.open_weights()("layers.0.qkv.weight").equal(
        usual.open_weights()("layers.0.qkv.weight")
    )


def test_specforges_first_dspark_heads_nest_their_bias(target, tmp_path):
    names = [f"markov_head.markov_w{n}.weight" for n in (1, 2)]
    tables = {name: heads.seeded(name, tiny.VOCAB_SIZE, heads.RANK) for name in names}
    nested = dict.fromkeys(names) | {f"logit_head.{name}": own for name, own in tables.items()}
    fields = {"architectures": ["DFlashDraftModel"], "dflash_config": {"projector_type": "dspark"}}
    head = heads.save_head("dspark deepspec", tmp_path / "head", target[0], nested, **fields)
    source = HeadSource(head, open_source(target[1]))
    source.open_weights()
    assert (source.host_tensors()["markov"] == torch.stack([*tables.values()]).half().numpy()).all()


@pytest.mark.parametrize(("name", "causal"), [("dflash", True), ("dflash windowed", False)])
def test_a_block_is_causal_if_its_dflash_config_says_so(name, causal, target, tmp_path):
    fields = heads.CONFIGS[name]["dflash_config"] | {"causal": causal}
    head = heads.save_head(name, tmp_path / "head", target[0], dflash_config=fields)
    assert HeadSource(head, open_source(target[1])).design.causal == causal


@pytest.mark.parametrize("backend", ["onnxruntime", "torch"])
def test_an_exported_tied_target_lends_its_table_and_the_head_can_be_cut(backend, tmp_path):
    model = heads.target_model(tie_word_embeddings=True)
    export(tiny.save(model, tmp_path / "target"), graph := tmp_path / "model.onnx")
    head, found = heads.save_head("dflash", tmp_path / "head", model), []
    for cut in (None, tiny.VOCAB_SIZE - 1):
        settings = {"backend": backend, "draft_vocab": cut, "draft_weights": "fp32"}
        compile_bundle(str(graph), tmp_path / "bundle", drafts=[head], **settings)
        (entry,) = Manifest.read(tmp_path / "bundle").drafters
        assert any(name.startswith("head.") for name in entry.tensors) == bool(cut)
        with load(tmp_path / "bundle", device="cpu") as loaded:
            found.append(loaded.generate("abc", max_tokens=40, tree="40").stats.drafters)
    assert found[0] == found[1] and found[0]["draft-0"].won


def test_check_warns_of_a_head_near_chance_and_inspect_names_its_layers(target, tmp_path):
    head = heads.save_head("eagle3", tmp_path / "head", target[0])
    compile_bundle(
        target[1],
        tmp_path / "bundle",
        drafts=[head, target[1]],
        weights="fp32",
        draft_weights="fp32",
    )
    result = CliRunner().invoke(cli, ["check", str(tmp_path / "bundle")])
    assert (
        result.exit_code == 0
        and "100%       of first guesses are right for draft-1" in result.stdout
    )
    assert "draft-0 (head) is near chance" in result.stderr and "draft-1" not in result.stderr
    described = CliRunner().invoke(cli, ["inspect", str(tmp_path / "bundle")]).stdout
    assert "draft head: EAGLE-3, on the inputs of the target's layers 2, 4, 5" in described
