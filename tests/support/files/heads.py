"""Seeded draft heads in each maker's format, and a target for them."""

import json
import zlib

import torch
from safetensors.torch import save_file

from support import tiny

HIDDEN, LAYERS, CUT, RANK = 48, 8, 100, 8
_SIZES = {
    "vocab_size": tiny.VOCAB_SIZE,
    "hidden_size": HIDDEN,
    "intermediate_size": 56,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "num_hidden_layers": 1,
    "max_position_embeddings": 100,
    "rms_norm_eps": 1e-5,
    "rope_theta": 5000.0,
    "hidden_act": "silu",
}
_LLAMA, _QWEN = _SIZES | {"model_type": "llama"}, _SIZES | {"model_type": "qwen3"}
_TWO = {"num_hidden_layers": 2}
_WINDOWED = {"sliding_window": 9, "use_sliding_window": True}
_WINDOWED |= {"layer_types": ["sliding_attention"] * 2}


def _speculators(kind, layers, **fields):
    proposal = {"proposal_type": "greedy", "speculative_tokens": 3}
    return fields | {
        "speculators_model_type": kind,
        "transformer_layer_config": layers,
        "speculators_config": {
            "algorithm": kind,
            "default_proposal_method": "greedy",
            "proposal_methods": [proposal],
            "verifier": {"name_or_path": None, "architectures": ["LlamaForCausalLM"]},
        },
    }


_BLOCK = {"block_size": 4, "mask_token_id": 256}
_DFLASH2 = {"conv_kernel_size": 3, "conv_group_size": 8, "selector_rank": RANK, "selector_top_k": 9}
# These take the target's embedding and output head.
_BORROWING = ("dflash", "dflash windowed", "dflash mixed", "dflash2", "dflash2 speculators")
CONFIGS = {
    "eagle3": _LLAMA | {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": CUT},
    "eagle3 speculators": _speculators(
        "eagle3", _LLAMA, draft_vocab_size=CUT, norm_before_residual=True, norm_before_fc=True
    ),
    "eagle3.1 speculators": _speculators(
        "eagle3",
        _QWEN | _TWO,
        draft_vocab_size=tiny.VOCAB_SIZE,
        eagle_aux_hidden_state_layer_ids=[6, 1],
        fc_norm=True,
        norm_output=True,
    ),
    "eagle3 deepspec": _QWEN
    | {"architectures": ["Qwen3Eagle3Model"], "target_layer_ids": [0, 2, 3, 5, 6]}
    | {"ttt_length": 7, "step_loss_decay": 0.8, "num_target_layers": LAYERS},
    "dflash": _QWEN
    | _TWO
    | {"architectures": ["DFlashDraftModel"], "block_size": 5, "num_target_layers": LAYERS}
    | {"dflash_config": {"mask_token_id": 256}},
    "dflash windowed": _QWEN
    | _TWO
    | _WINDOWED
    | {"architectures": ["DFlashDraftModel"], "num_target_layers": LAYERS}
    | {
        "dflash_config": _BLOCK
        | {"target_layer_ids": [0, 3, 4], "input_embedding_scale": 2.0}
        | {"output_multiplier": 0.7, "final_logit_softcapping": 4.0}
    },
    "dflash mixed": _QWEN
    | _TWO
    | _WINDOWED
    | {"layer_types": ["full_attention", "sliding_attention"], "num_target_layers": LAYERS}
    | {"architectures": ["DFlashDraftModel"], "dflash_config": _BLOCK},
    "dflash2": _QWEN
    | _TWO
    | {"architectures": ["DFlash2DraftModel"], "num_target_layers": LAYERS}
    | {"dflash_config": _BLOCK | _DFLASH2 | {"output_multiplier": 0.7}},
    "dflash2 speculators": _speculators(
        "dflash2",
        _QWEN,
        draft_vocab_size=tiny.VOCAB_SIZE,
        aux_hidden_state_layer_ids=[1, 4],
        **_BLOCK | _DFLASH2,
    ),
    "dflash speculators": _speculators(
        "dflash", _LLAMA | _TWO, draft_vocab_size=CUT, aux_hidden_state_layer_ids=[1, 4], **_BLOCK
    ),
    "dspark speculators": _speculators(
        "dspark",
        _QWEN,
        draft_vocab_size=CUT,
        aux_hidden_state_layer_ids=[3],
        markov_rank=RANK,
        **_BLOCK,
    ),
    "dspark deepspec": _QWEN
    | _BLOCK
    | {"architectures": ["Qwen3DSparkModel"], "target_layer_ids": [-1, 4], "num_anchors": 8}
    | {"markov_rank": RANK, "markov_head_type": "vanilla", "num_target_layers": LAYERS}
    | {"enable_confidence_head": True, "confidence_head_with_markov": True},
}
_FEATURES = {"eagle3": 3, "eagle3 speculators": 3, "eagle3 deepspec": 5, "dflash windowed": 3}
_FEATURES |= {"dspark speculators": 1}


def seeded(name, *shape):
    """By its name alone, so that the expected logits outlast a change in transformers."""
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(zlib.crc32(name.encode())))
    return 1 + 0.2 * noise if "norm" in name else noise * 1.4 * shape[-1] ** -0.5


def target_model(**changes):
    model = tiny.tiny_model(num_hidden_layers=LAYERS, **changes)
    for name, weight in model.named_parameters():
        weight.copy_(seeded(f"target {name}", *weight.shape))
    return model


def save_head(name, folder, target, tensors=None, head_size=16, **changes):
    config, is_eagle = json.loads(json.dumps(CONFIGS[name])) | changes, name.startswith("eagle")
    sizes = config.get("transformer_layer_config", config)
    sizes["head_dim"] = head_size
    features, scored = _FEATURES.get(name, 2), config.get("draft_vocab_size", tiny.VOCAB_SIZE)
    shapes = {"fc": (HIDDEN, features * HIDDEN), "norm": (HIDDEN,)}
    for layer in range(sizes["num_hidden_layers"]):
        prefix = "midlayer." if name == "eagle3" else f"layers.{layer}."
        has_norms = sizes["model_type"] == "qwen3" or not is_eagle
        own = _layer_shapes(head_size, is_eagle and layer == 0, has_norms)
        shapes |= {prefix + module: shape for module, shape in own.items()}
    if not is_eagle:
        shapes["hidden_norm"] = (HIDDEN,)
    if config.get("norm_before_fc"):
        shapes["input_norm"] = (features * HIDDEN,)
    if config.get("fc_norm"):
        shapes |= {f"fc_norm.{n}": (HIDDEN,) for n in range(features)}
    if name not in _BORROWING:
        shapes["lm_head"] = (scored, HIDDEN)
    if name.startswith("dspark"):
        shapes["markov_head.markov_w1"] = (tiny.VOCAB_SIZE, RANK)
        shapes["markov_head.markov_w2"] = (scored, RANK)
        shapes["confidence_head.proj"] = (1, HIDDEN + RANK)
    weights = {f"{module}.weight": seeded(module, *shape) for module, shape in shapes.items()}
    if name.startswith("dspark"):
        weights["confidence_head.proj.bias"] = torch.zeros(1)
    if name.startswith("dflash2"):
        weights |= _dflash2_weights(sizes["num_hidden_layers"])
    if " " in name and name not in _BORROWING:
        weights["embed_tokens.weight"] = target.model.embed_tokens.weight
    if scored < tiny.VOCAB_SIZE:
        tokens = seeded("cut", tiny.VOCAB_SIZE).topk(scored).indices.sort().values
        weights["d2t"] = tokens - torch.arange(scored)
        weights["t2d"] = torch.isin(torch.arange(tiny.VOCAB_SIZE), tokens)
    weights |= tensors or {}
    folder.mkdir(parents=True)
    save_file({k: v for k, v in weights.items() if v is not None}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return str(folder)


def _dflash2_weights(layers):
    shapes = {
        f"candidate_selector.{n}cessor_codebook": (tiny.VOCAB_SIZE, RANK) for n in ("prede", "suc")
    }
    shapes["candidate_selector.hidden_projection.weight"] = (RANK, HIDDEN)
    for conv in (f"layers.{n}.{part}_conv" for n in range(layers) for part in ("attention", "mlp")):
        shapes[f"{conv}.base_kernel"] = (2, 3, HIDDEN)
        shapes[f"{conv}.kernel_projection.weight"] = (2 * 3 * HIDDEN // 8, HIDDEN)
    return {
        name: seeded(name, *shape) / (4 if "kernel_proj" in name else 1)
        + name.endswith("base_kernel") / 2
        for name, shape in shapes.items()
    }


def _layer_shapes(head_size, takes_a_pair, has_norms):
    inputs = 2 * HIDDEN if takes_a_pair else HIDDEN
    shapes = {
        f"self_attn.{part}_proj": (n * head_size, inputs)
        for part, n in zip("qkv", (3, 1, 1), strict=True)
    }
    shapes |= {"self_attn.o_proj": (HIDDEN, 3 * head_size), "mlp.down_proj": (HIDDEN, 56)}
    shapes |= {"mlp.gate_proj": (56, HIDDEN), "mlp.up_proj": (56, HIDDEN)}
    shapes |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (HIDDEN,))
    if takes_a_pair:
        shapes["hidden_norm"] = (HIDDEN,)
    if has_norms:
        shapes |= dict.fromkeys(("self_attn.q_norm", "self_attn.k_norm"), (head_size,))
    return shapes


PROMPT = [(7 * n * n + 3) % 256 for n in range(27)]
ACCEPTED = (2, 0, 1, 2, 0)  # in each step; together they cross a page


def steps(text):
    """Each step's root, and the two paths of its tree: a wrong one, and the text's own."""
    root = len(PROMPT)
    for accepted in ACCEPTED:
        yield root, [(text[root + 1] + 1) % 256, 5], text[root + 1 : root + 1 + accepted]
        root += accepted + 1
