import json

import pytest
from transformers import AutoConfig

from specc.models.architecture import UnsupportedModelError
from specc.models.families import FAMILIES, read_architecture, text_config
from specc.runtime.bundle.flat_architecture import flatten, unflatten
from support import tiny

CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


@pytest.mark.parametrize("family", FAMILIES)
def test_absent_fields_take_the_defaults_of_transformers(family):
    sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "ffn_dim": 96, "num_attention_heads": 32}
    config = CONFIG | sizes | {"model_type": family, "hidden_size": 512}
    if family == "granitemoehybrid":
        config["layer_types"] = ["mamba", "attention"]
    if family == "lfm2_moe":
        config |= {"layer_types": ["conv"] * 3, "num_hidden_layers": 3}
    if family == "nemotron_h":
        config["hybrid_override_pattern"] = "M-*E"
    if family == "gpt2":
        config = {
            key: config[key] for key in ("model_type", "vocab_size", "n_embd", "n_layer", "n_head")
        }
    assert read_architecture(config) == read_architecture(AutoConfig.for_model(**config).to_dict())


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_model_and_each_of_its_layers_come_back_from_a_manifest(family):
    whole = read_architecture(text_config(tiny.family_model(family).config.to_dict()))
    for model in (whole, *(whole.with_layers([layer]) for layer in range(len(whole.layers)))):
        assert unflatten(json.loads(json.dumps(flatten(model)))) == model


def test_a_scaling_that_changes_with_the_length_is_pinned():
    longrope = {"type": "longrope", "short_factor": [1] * 8, "long_factor": [9] * 8}
    phi3 = {"model_type": "phi3", "max_position_embeddings": 131_072, "rope_scaling": longrope}
    assert read_architecture(CONFIG | phi3).context_length == 4096
    dynamic = {"rope_scaling": {"type": "dynamic", "factor": 2}}
    assert read_architecture(CONFIG | dynamic) == read_architecture(CONFIG)


@pytest.mark.parametrize(
    "rope", [{"rope_theta": 5e5}, {"rope_parameters": {"rope_type": "default", "rope_theta": 5e5}}]
)
def test_both_spellings_of_rope_theta_are_read(rope):
    assert read_architecture(CONFIG | rope).rope_theta == 5e5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bert"}, "unknown architecture bert"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"model_type": "granitemoehybrid", "layer_types": ["conv"] * 2}, "holds 'conv'"),
        ({"model_type": "qwen4_moe_text", "ple_layer_ids": [1]}, "ple_layer_ids"),
        ({"model_type": "gpt_oss", "swiglu_limit": 5.0}, "swiglu_limit=5.0"),
        ({"model_type": "nemotron_h", "hybrid_override_pattern": "M--"}, "must follow a mixer"),
        ({"hidden_act": "relu2"}, "relu2 is not implemented in a gated MLP"),
        ({"model_type": "granitemoehybrid", "mamba_proj_bias": True}, "mamba_proj_bias=True"),
        ({"model_type": "granitemoehybrid", "time_step_limit": [0, 0.1]}, "time_step_limit="),
        ({"model_type": "granitemoehybrid", "mamba_n_heads": 3}, "must add up to 128"),
        (
            {"model_type": "mixtral", "num_key_value_heads": 4, "num_local_experts": 1},
            "2 of 1 experts",
        ),
        ({"rope_scaling": {"type": "linear", "factor": 2, "mscale": 1}}, "mscale in rope scaling"),
        ({"rope_scaling": {"type": "llama3", "factor": 2}}, "'low_freq_factor' is missing"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"model_type": "opt", "do_layer_norm_before": False}, "do_layer_norm_before=False"),
        ({"model_type": "opt", "word_embed_proj_dim": 32}, "word_embed_proj_dim"),
        ({"model_type": "gpt2", "scale_attn_by_inverse_layer_idx": True}, "inverse_layer_idx"),
        ({"model_type": "mistral", "num_key_value_heads": 4, "sliding_window": -1}, "windows"),
        ({"rope_parameters": {"rope_type": "axial"}}, "rope scaling 'axial'"),
        ({"sliding_window": 128}, "sliding_window=128"),
        ({"model_type": "qwen3_5_text", "output_gate_type": "sigmoid"}, "output_gate_type="),
        ({"hidden_act": "mish"}, "hidden_act='mish'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"num_hidden_layers": "2"}, "layers must be positive, not '2'"),
        ({"num_attention_heads": 0}, "impossible value"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    with pytest.raises(UnsupportedModelError, match=message):
        read_architecture(CONFIG | changes)
