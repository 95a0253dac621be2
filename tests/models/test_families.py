import pytest

from specc.models.architecture import UnsupportedModelError
from specc.models.families import read_architecture

CONFIG = {
    "model_type": "llama",
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}


def test_absent_fields_take_the_defaults_of_transformers():
    from transformers import LlamaConfig

    assert read_architecture(CONFIG) == read_architecture(LlamaConfig(**CONFIG).to_dict())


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
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope scaling 'dynamic'"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope scaling 'yarn'"),
        ({"sliding_window": 128}, "sliding_window=128"),
        ({"attention_bias": True}, "attention_bias"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"num_key_value_heads": 3}, "4 attention heads cannot share 3"),
        ({"head_dim": 20}, "head size 20"),
        ({"num_hidden_layers": "2"}, "layers must be positive, not '2'"),
        ({"num_attention_heads": 0}, "impossible value"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, message):
    with pytest.raises(UnsupportedModelError, match=message):
        read_architecture(CONFIG | changes)
