"""Tiny checkpoints that see, with their processors, all written by transformers."""

import copy
import json

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText

from specc.compiler.sources.vision.processors import load_processor
from support import tiny

CONTEXT = 600
_SIGLIP = {"hidden_size": 48, "intermediate_size": 56, "num_hidden_layers": 2}
_SIGLIP |= {"num_attention_heads": 2, "patch_size": 4, "initializer_range": 0.1}
_GEMMA4 = _SIGLIP | {"num_key_value_heads": 1, "head_dim": 24, "position_embedding_size": 256}
_QWEN = {"hidden_size": 48, "intermediate_size": 56, "depth": 2, "num_heads": 2, "patch_size": 4}
_QWEN |= {"out_hidden_size": 48, "num_position_embeddings": 25, "initializer_range": 0.1}
_MROPE = {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [4, 2, 2]}
_GEMMA_TOKENS = {"boi_token": "<boi>", "image_token": "<image>", "eoi_token": "<eoi>"}
_GEMMA4_TOKENS = _GEMMA_TOKENS | {f"{n}_token": f"<{n}>" for n in ("audio", "boa", "eoa")}
_GEMMA4_IMAGES = ("Gemma4", {"patch_size": 4, "max_soft_tokens": 70})
_IDEFICS_SIZES = {"size": {"longest_edge": 110}, "max_image_size": {"longest_edge": 55}}
_ROWS = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]

# Each has its text model, its config, its image processor, its tokens and what its template writes.
FAMILIES = {
    "idefics3": (
        ("llama", {"rope_scaling": None}),
        {"vision_config": _SIGLIP | {"image_size": 55, "patch_size": 2}, "scale_factor": 9},
        ("Idefics3", _IDEFICS_SIZES),
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "<image>",
    ),
    "qwen3_5": (
        ("qwen3_5_text", {"rope_parameters": _MROPE | {"rope_theta": 50.0}}),
        {"vision_config": _QWEN},
        ("Qwen2VL", {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 9000}}),
        {"image_token": "<image>", "vision_start_token": "<boi>", "vision_end_token": "<eoi>"},
        "<boi><image><eoi>",
    ),
    "gemma3": (
        ("gemma3_text", {}),
        {"vision_config": _SIGLIP | {"image_size": 48}, "mm_tokens_per_image": 36},
        ("Gemma3", {"size": {"height": 48, "width": 48}}),
        _GEMMA_TOKENS,
        "<boi>",
    ),
    "gemma4": (
        ("gemma4_text", {"pad_token_id": 0, "vocab_size_per_layer_input": 280}),
        {"vision_config": _GEMMA4 | {"use_clipped_linears": True}},
        _GEMMA4_IMAGES,
        _GEMMA4_TOKENS,
        "<image>",
    ),
    "gemma4 large": (
        ("gemma4_text moe", {"pad_token_id": 0, "use_bidirectional_attention": "vision"}),
        {"vision_config": _GEMMA4 | {"standardize": True}},
        _GEMMA4_IMAGES,
        _GEMMA4_TOKENS,
        "<image>",
    ),
}
_LENGTHS = {"idefics3": {"image_seq_len": 9}, "gemma3": {"image_seq_length": 36}}


def _template(marker):
    return (
        "{% for m in messages %}<s>{{ m.role }}: {% if m.content is string %}{{ m.content }}"
        "{% else %}{% for part in m.content %}{{ part.text if part.type == 'text' else '"
        + marker
        + "' }}{% endfor %}{% endif %}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )


def save(name, folder, noise=0, **text_sizes):
    """Writes the checkpoint, and returns its model. With `noise`, it is a draft for the other."""
    (text_family, changes), settings, (kind, sizes), tokens, marker = copy.deepcopy(FAMILIES[name])
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=tiny.byte_tokenizer(),
        eos_token="</s>",
        chat_template=_template(marker),
        extra_special_tokens=tokens,
    )
    tokenizer.add_tokens(["<global-img>", *_ROWS], special_tokens=True)
    changes |= {"vocab_size": 280, "max_position_embeddings": CONTEXT, **text_sizes}
    text = tiny.family_model(text_family, **changes).config
    config = AutoConfig.for_model(
        family := name.split()[0],
        text_config=text.to_dict(),
        image_token_id=tokenizer.image_token_id,
        tie_word_embeddings=text.tie_word_embeddings,
        **settings,
    )
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    for key, tensor in model.state_dict().items():
        if key.endswith(("_min", "_max")):
            tensor.fill_((1 if key.endswith("_max") else -1) * (1 + torch.rand(())))
        elif tensor.ndim == 1 or key.endswith(("projection_weight", "embedding_table")):
            tensor += 0.1 * torch.randn_like(tensor)  # These start as zeros or ones.
    model = tiny.perturbed(model, noise) if noise else model
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    getattr(transformers, f"{kind}ImageProcessorPil")(**sizes).save_pretrained(folder)
    (folder / "processor_config.json").write_text(json.dumps(_LENGTHS.get(family, {})))
    return model


def their_inputs(folder, family, chat):
    """Returns what transformers' processor makes of a chat whose images are PIL's."""
    processor = load_processor(folder, None, family.split()[0])
    parts = (part for m in chat if isinstance(m["content"], list) for part in m["content"])
    images = [part["image"] for part in parts if part["type"] == "image"]
    text = processor.tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    return processor(
        text=[text], images=[images], add_special_tokens=False, padding=False, return_tensors="pt"
    )


def their_answer(model, inputs, max_tokens):
    """Returns the greedy tokens, and their log-probabilities."""
    settings = {"return_dict_in_generate": True, "output_logits": True, "do_sample": False}
    output = model.generate(**inputs, max_new_tokens=max_tokens, **settings)
    best = torch.cat(output.logits).log_softmax(1).max(1)
    return best.indices.tolist(), best.values.tolist()
