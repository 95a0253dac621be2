"""The right value is what PEFT gives when it loads the saved adapter, and does not merge it."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from specc.compiler.bundling import compile_bundle
from specc.compiler.sources.opening import open_source
from specc.runtime import SpeccError, load
from support import tiny
from support.sources import assert_logits

pytestmark = pytest.mark.filterwarnings("ignore")

STACKS = ["experts.gate_up_proj", "experts.down_proj"]
WEIGHTS = "adapter_model.safetensors"


def adapt(folder, make, targets, embeddings="auto", **settings):
    """Saves a base model and an adapter in which all that can learn has changed."""
    tiny.save(make(), folder / "base")
    config = peft.LoraConfig(r=4, lora_alpha=6, target_modules=targets, **settings)
    tuned = peft.get_peft_model(make(), config)
    for weight in tuned.parameters():
        weight.data += 0.1 * torch.randn_like(weight) if weight.requires_grad else 0
    tuned.save_pretrained(folder / "adapter", save_embedding_layers=embeddings)


def of(family, **changes):
    return lambda: tiny.family_model(family, **changes)


def assert_as_peft(folder, make):
    theirs = peft.PeftModel.from_pretrained(make(), folder / "adapter").eval()
    return assert_logits(folder / "base", theirs, adapter=str(folder / "adapter"))


def edit_config(folder, **changes):
    path = folder / "adapter/adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_weights(folder, change):
    path = folder / "adapter" / WEIGHTS
    save_file(change(load_file(path)), path)


@pytest.mark.parametrize("family", [name for name in tiny.FAMILIES if name != "llama 3"])
def test_an_adapter_on_all_matrices_of_each_family(tmp_path, family):
    # peft refuses to adapt this family's out_proj.
    adapt(
        tmp_path, of(family), r".*(?<!out)_proj" if family.startswith("nemotron") else "all-linear"
    )
    assert_as_peft(tmp_path, of(family))


@pytest.mark.parametrize(
    ("family", "targets", "settings"),
    [
        (
            "llama",
            "all-linear",
            {
                "rank_pattern": {"q_proj": 2, r"^model\.layers\.1\.mlp\..*": 6, "proj": 9},
                "alpha_pattern": {"0.self_attn.q_proj": 1, "[qv]_proj": 20, "^up_proj": 50},
            },
        ),
        ("phi3", "all-linear", {"use_rslora": True, "rank_pattern": {"qkv_proj": 9}}),
        ("llama", ["q_proj"], {"bias": "all", "layers_to_transform": [1]}),
        ("llama", ["embed_tokens"], {"modules_to_save": ["lm_head", "norm", "mlp"]}),
        ("gpt2", ["attn.c_proj", "wpe", "lm_head"], {}),
        ("mixtral", ["w2"], {"modules_to_save": ["gate"]}),
        ("qwen3_moe", ["gate_proj", "up_proj"], {"use_rslora": True}),
        ("qwen3_moe", ["q_proj"], {"modules_to_save": ["experts"]}),
        ("qwen3_5_moe_text", [], {"target_parameters": STACKS, "alpha_pattern": {"down_proj": 1}}),
        ("gemma4_text moe", ["router.proj"], {"target_parameters": STACKS}),
        ("granitemoe", [], {"target_parameters": [*STACKS, "router.weight"]}),
        ("gemma4_text", ["embed_tokens_per_layer"], {}),
        *(("llama", ["q_proj"], {"init_lora_weights": s}) for s in ("orthogonal", "nora", "mica")),
    ],
    ids=str,
)
def test_patterns_whole_modules_and_stacks_of_experts(tmp_path, family, targets, settings):
    adapt(tmp_path, of(family), targets, **settings)
    assert_as_peft(tmp_path, of(family))


@pytest.mark.parametrize("family", ["qwen3", "gemma3_text"])
@pytest.mark.parametrize(
    ("targets", "settings", "stays_tied"),
    [
        (["q_proj"], {}, True),
        (["embed_tokens"], {}, False),
        (["embed_tokens"], {"embeddings": False}, False),
        (["lm_head"], {}, False),
        (["embed_tokens", "lm_head"], {}, False),
        (["embed_tokens"], {"ensure_weight_tying": True}, True),
        (["embed_tokens"], {"modules_to_save": ["lm_head"]}, False),
        (["q_proj"], {"modules_to_save": ["embed_tokens"]}, False),
        (["q_proj"], {"modules_to_save": ["lm_head"], "embeddings": True}, False),
        (["q_proj"], {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    ],
    ids=str,
)
def test_a_tied_models_tables_part_where_pefts_do(tmp_path, family, targets, settings, stays_tied):
    adapt(tmp_path, of(family), targets, **settings)
    assert assert_as_peft(tmp_path, of(family)).architecture.tied_embeddings == stays_tied


def test_a_table_that_is_loaded_into_a_tied_base_is_its_head_too(tmp_path):
    adapt(tmp_path, of("qwen3"), ["embed_tokens"])
    edit_weights(
        tmp_path, lambda w: {n: t.flip(0) if "base_layer" in n else t for n, t in w.items()}
    )
    assert_as_peft(tmp_path, of("qwen3"))


def test_a_tied_bundle_in_half_precision_gives_pefts_tokens(tmp_path):
    adapt(tmp_path, lambda: tiny.family_model("qwen3").half(), ["embed_tokens"])
    base, adapter = str(tmp_path / "base"), str(tmp_path / "adapter")
    theirs = peft.PeftModel.from_pretrained(tiny.family_model("qwen3").half().float(), adapter)
    compile_bundle(base, tmp_path / "out", adapter=adapter, weights="fp32")
    with load(tmp_path / "out") as ours:
        found = ours.generate("Hi", raw=True, max_tokens=8).token_ids
    assert found == tiny.greedy(theirs, tiny.byte_tokenizer().encode("Hi").ids, 8)


def test_an_adapter_with_three_matrices_for_each_expert(tmp_path):
    """transformers 4 had a module for each, and PEFT converts such an adapter as it loads it."""
    adapt(tmp_path, of("mixtral"), ["q_proj"])
    factors = {}
    for name, weight in load_file(tmp_path / "base/model.safetensors").items():
        if "block_sparse_moe" in name:
            module = f"base_model.model.{name.removesuffix('.weight')}"
            factors[f"{module}.lora_A.weight"] = torch.randn(4, weight.shape[1]) / 8
            factors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], 4) / 8
    edit_weights(tmp_path, lambda weights: weights | factors)
    edit_config(tmp_path, target_modules=["q_proj", "gate", "w1", "w2", "w3"], peft_version=None)
    assert_as_peft(tmp_path, of("mixtral"))


def test_an_adapters_part_for_images_is_left_out(tmp_path):
    def make():
        torch.manual_seed(0)
        return AutoModelForImageTextToText.from_config(config).eval()

    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 1, "image_size": 28, "patch_size": 14}
    text = tiny.family_model("gemma3_text").config.to_dict()
    config = AutoConfig.for_model(
        "gemma3", text_config=text, vision_config=vision, mm_tokens_per_image=4
    )
    adapt(tmp_path, make, ["q_proj", "embed_tokens"])
    assert_as_peft(tmp_path, make)


def test_an_adapter_is_no_model_but_is_applied_if_it_lies_beside_one(tmp_path):
    adapt(tmp_path, of("llama"), ["q_proj"])
    with pytest.raises(SpeccError, match="is an adapter; name its base model"):
        open_source(str(tmp_path / "adapter"))
    theirs = peft.PeftModel.from_pretrained(of("llama")(), tmp_path / "adapter")
    theirs.save_pretrained(tmp_path / "base")
    assert_logits(tmp_path / "base", theirs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "sets use_dora"),
        ({"kasa_config": {"beta": 1}}, "sets kasa_config"),
        ({"use_a_later_variant": True}, "sets use_a_later_variant"),
        ({"trainable_token_indices": [3]}, "sets trainable_token_indices"),
        ({"init_lora_weights": "pissa"}, "sets init_lora_weights='pissa'"),
        ({"peft_version": "0.18.1"}, "in the layout of PEFT before 0.19"),
        ({"target_parameters": None}, "experts.* fits no weight"),
        ({"r": 8}, "does not have the rank of 8"),
        ({"alpha_pattern": {"(": 1}}, "impossible value"),
        ({"lora_alpha": "8"}, "impossible value"),
    ],
    ids=str,
)
def test_any_other_adapter_is_refused_by_name_when_it_is_opened(tmp_path, changes, message):
    adapt(tmp_path, of("qwen3_moe"), "all-linear")
    edit_config(tmp_path, **changes)
    with pytest.raises(SpeccError, match=message):
        open_source(str(tmp_path / "base"), adapter=str(tmp_path / "adapter"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: {}, "holds no tensor of the text model"),
        (
            lambda w: {n: t for n, t in w.items() if "lora_B" not in n},
            "lora_A.weight in .* fits no",
        ),
        (lambda w: {n.replace("q_proj", "k_proj"): t for n, t in w.items()}, "k_proj.* fits no"),
        (lambda w: w | {"score.weight": torch.ones(2, 48)}, "score.weight in .* fits no"),
        (lambda w: w | {"lm_head.weight": torch.ones(260, 48)}, r"\[260, 48\], not \[258, 48\]"),
    ],
)
def test_so_is_a_tensor_that_fits_no_weight(tmp_path, change, message):
    adapt(tmp_path, of("llama"), ["q_proj"])
    edit_weights(tmp_path, change)
    with pytest.raises(SpeccError, match=message):
        open_source(str(tmp_path / "base"), adapter=str(tmp_path / "adapter")).open_weights()
