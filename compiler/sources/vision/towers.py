"""Maps each family's vision config and tensors on to the encoder.

The configs are transformers' own objects, so they have their defaults.
"""

from collections.abc import Callable, Mapping
from math import isqrt
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from specc.models.architecture import Architecture, UnsupportedModelError
from specc.models.families.family import read_activation
from specc.models.layer_specs import AttentionSpec, MlpSpec
from specc.runtime.limits import HEAD_SIZE_STEP

Read = Callable[[str], Tensor]  # It takes a checkpoint's name for a tensor, and gives fp32.
Recipe = str | Callable[[Read], Tensor]  # A string is the name of a tensor that needs no change.

_FP16_LARGEST = 65504.0  # It stands for a bound of infinity, which a graph's weights cannot hold.


class Tower(NamedTuple):
    architecture: Architecture
    settings: Mapping[str, Any]  # These are the encoder's fields of a `VisionSpec`.
    weights: Mapping[str, Recipe]  # A weight that the encoder lacks is never asked for.
    tables: Mapping[str, Recipe]  # These become its `host_tensors`.


class _Heads(NamedTuple):
    """Pads each head with zeros, to a size that the kernels take."""

    size: int

    @property
    def padded(self) -> int:
        return self.size + -self.size % HEAD_SIZE_STEP

    def rows(self, weight: Tensor, order: Tensor | None = None) -> Tensor:
        by_head = torch.unflatten(weight, 0, (-1, self.size)).movedim(1, -1)
        by_head = by_head if order is None else by_head[..., order]
        return functional.pad(by_head, (0, self.padded - self.size)).movedim(-1, 1).flatten(0, 1)

    def columns(self, weight: Tensor) -> Tensor:
        return self.rows(weight.T).T

    def gains(self, weight: Tensor, order: Tensor | None = None) -> Tensor:
        """The zeros would shrink a head's mean square."""
        result: Tensor = self.rows(weight, order) * (self.size / self.padded) ** 0.5
        return result

    def frequencies(self, theta: float) -> Tensor:
        result: Tensor = 1 / theta ** (torch.arange(0, self.size // 2, 2) / (self.size // 2))
        return result


def _architecture(config: Any, heads: _Heads, activation: str, **others: Any) -> Architecture:
    """By default it is a plain vision transformer."""
    count = config.num_attention_heads
    return Architecture.uniform(
        config.num_hidden_layers,
        AttentionSpec(count, count, heads.padded, True, True, stated_scale=heads.size**-0.5),
        MlpSpec(
            config.intermediate_size,
            activation=read_activation(vars(config), activation),
            gated=False,
            bias=True,
        ),
        **{"family": config.model_type, "hidden_size": config.hidden_size, "norm": "layer"}
        | {"vocab_size": 1, "context_length": 1, "tied_embeddings": True}
        | others,
    )


def _with_biases(names: Mapping[str, str]) -> dict[str, Recipe]:
    kinds = ("weight", "bias")
    return {f"{ours}.{kind}": f"{own}.{kind}" for ours, own in names.items() for kind in kinds}


def _stacked(heads: _Heads, *names: str) -> Recipe:
    return lambda read: heads.rows(torch.cat([*map(read, names)]))


def _by_columns(heads: _Heads, name: str) -> Recipe:
    return lambda read: heads.columns(read(name))


def _plain_layers(
    model: Architecture, heads: _Heads, stem: str, qkv: list[str], names: Mapping[str, str]
) -> dict[str, Recipe]:
    weights: dict[str, Recipe] = {}
    for index in range(len(model.layers)):
        ours, theirs = f"layers.{index}", f"{stem}.{index}"
        weights |= _with_biases({f"{ours}.{a}": f"{theirs}.{b}" for a, b in names.items()})
        weights[f"{ours}.out.weight"] = _by_columns(heads, f"{theirs}.{names['out']}.weight")
        for kind in ("weight", "bias"):
            weights[f"{ours}.qkv.{kind}"] = _stacked(heads, *(f"{theirs}.{n}.{kind}" for n in qkv))
    return weights


def _by_pixel(kernel: Tensor) -> Tensor:
    """A patch's row holds its pixels in turn, each with its three colours."""
    return kernel.permute(0, 2, 3, 1).flatten(1)


def _siglip(config: Any, stem: str, **settings: Any) -> Tower:
    heads = _Heads(config.hidden_size // config.num_attention_heads)
    side = config.image_size // config.patch_size
    model = _architecture(
        config, heads, "hidden_act", norm_epsilon=config.layer_norm_eps, rotary_size=HEAD_SIZE_STEP
    )
    names = {"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2"}
    names |= {"out": "self_attn.out_proj", "up": "mlp.fc1", "down": "mlp.fc2"}
    qkv, patches = [f"self_attn.{own}_proj" for own in "qkv"], f"{stem}.embeddings.patch_embedding"
    weights = _plain_layers(model, heads, f"{stem}.encoder.layers", qkv, names)
    weights |= _with_biases({"patches": patches, "norm": f"{stem}.post_layernorm"})
    weights["patches.weight"] = lambda read: _by_pixel(read(f"{patches}.weight"))
    positions = f"{stem}.embeddings.position_embedding.weight"
    tables: dict[str, Recipe] = {
        "positions": lambda read: read(positions).view(side, side, -1),
        "frequencies": lambda read: torch.zeros(HEAD_SIZE_STEP // 4),  # Nothing is rotated.
    }
    settings |= {"patch_size": config.patch_size, "tile_size": config.image_size}
    if side % settings["merge"]:
        raise UnsupportedModelError(f"a side of {side} patches does not divide into tokens")
    return Tower(model, settings, weights, tables)


def _idefics3(config: Any) -> Tower:
    tower = _siglip(
        config.vision_config, "vision_model", merge=config.scale_factor, connector="linear"
    )
    table = tower.tables["positions"]
    assert callable(table)

    def positions(read: Read) -> Tensor:
        """A patch's place is found by comparing fractions, whose rounding may pick a neighbour."""
        side = len(whole := table(read))
        borders = torch.arange(1 / side, 1.0, 1 / side)
        places = torch.bucketize(torch.arange(side) * (1 / torch.tensor(side)), borders, right=True)
        return whole[places][:, places]

    return tower._replace(
        weights={**tower.weights, "projection.weight": "connector.modality_projection.proj.weight"},
        tables={**tower.tables, "positions": positions},
    )


def _gemma3(config: Any) -> Tower:
    vision, stem = config.vision_config, "multi_modal_projector.mm"
    merge = vision.image_size // vision.patch_size // isqrt(config.mm_tokens_per_image)
    tower = _siglip(vision, "vision_tower", merge=merge, connector="pool")
    weights: dict[str, Recipe] = {
        "pool_scale": lambda read: torch.full([vision.hidden_size], merge**-2.0),
        "pool_bias": lambda read: torch.zeros(vision.hidden_size),
        "pool_norm.weight": lambda read: 1 + read(f"{stem}_soft_emb_norm.weight"),
        "projection.weight": lambda read: read(f"{stem}_input_projection_weight").T,
    }
    return tower._replace(weights={**tower.weights, **weights})


def _qwen3_5(config: Any) -> Tower:
    vision = config.vision_config
    heads = _Heads(vision.hidden_size // vision.num_heads)
    model = _architecture(vision, heads, "hidden_act", norm_epsilon=1e-6, rotary_size=heads.size)
    names = {"attention_norm": "norm1", "mlp_norm": "norm2", "out": "attn.proj"}
    names |= {"up": "mlp.linear_fc1", "down": "mlp.linear_fc2"}
    weights = _plain_layers(model, heads, "visual.blocks", ["attn.qkv"], names)
    patches, merger = "visual.patch_embed.proj", "visual.merger"
    weights |= _with_biases({"patches": patches, "norm": f"{merger}.norm"})
    weights |= _with_biases(
        {"merger": f"{merger}.linear_fc1", "projection": f"{merger}.linear_fc2"}
    )
    # A picture is a video whose frames are all the same.
    weights["patches.weight"] = lambda read: _by_pixel(read(f"{patches}.weight").sum(2))
    side = isqrt(vision.num_position_embeddings)
    tables: dict[str, Recipe] = {
        "positions": lambda read: read("visual.pos_embed.weight").view(side, side, -1),
        "frequencies": lambda read: heads.frequencies(vision.rope_parameters["rope_theta"]),
    }
    settings = {"patch_size": vision.patch_size, "merge": vision.spatial_merge_size}
    return Tower(model, settings | {"connector": "mlp"}, weights, tables)


def _gemma4(config: Any) -> Tower:
    vision, stem = config.vision_config, "vision_tower"
    heads, hidden, merge = _Heads(vision.head_dim), vision.hidden_size, vision.pooling_kernel_size
    model = _architecture(
        vision,
        heads,
        "hidden_activation",
        norm="rms",
        norm_epsilon=vision.rms_norm_eps,
        rotary_size=heads.size,
        post_norms=True,
    )
    model = model.with_mlp(gated=True, bias=False).with_attention(
        **{"kv_heads": vision.num_key_value_heads, "qkv_bias": False, "out_bias": False},
        **{"stated_scale": 1.0, "head_norms": True, "value_norm": True},
    )

    def standard(name: str, usual: float, read: Read) -> Tensor:
        return read(f"{stem}.std_{name}") if vision.standardize else torch.full([hidden], usual)

    weights: dict[str, Recipe] = {
        "patches.weight": f"{stem}.patch_embedder.input_proj.weight",
        "patches.bias": lambda read: torch.zeros(hidden),
        "pool_scale": lambda read: standard("scale", 1.0, read) * hidden**0.5 / merge**2,
        "pool_bias": lambda read: -standard("bias", 0.0, read) * standard("scale", 1.0, read),
        "pool_norm.weight": lambda read: torch.ones(hidden),
        "projection.weight": "embed_vision.embedding_projection.weight",
    }
    for index in range(len(model.layers)):
        own = _gemma4_layer(heads, f"{stem}.encoder.layers.{index}")
        weights |= {f"layers.{index}.{name}": recipe for name, recipe in own.items()}
    tables: dict[str, Recipe] = {
        "positions": f"{stem}.patch_embedder.position_embedding_table",
        "frequencies": lambda read: heads.frequencies(vision.rope_parameters["rope_theta"]),
    }
    settings = {"patch_size": vision.patch_size, "merge": merge, "connector": "pool"}
    settings |= {"last_norm": False, "clipped": bool(vision.use_clipped_linears)}
    return Tower(model, settings, weights, tables)


def _gemma4_layer(heads: _Heads, stem: str) -> dict[str, Recipe]:
    # It rotates a head's first half by the column, and its second by the row. specc's RoPE pairs
    # the two halves of a head, and has the row's waves first.
    order = torch.arange(heads.size).view(4, -1)[[2, 0, 3, 1]].flatten()
    matrices = {own: f"{stem}.self_attn.{own[0]}_proj" for own in ("q", "k", "v", "out")}
    matrices |= {own: f"{stem}.mlp.{own}_proj" for own in ("gate", "up", "down")}

    def rows(own: str) -> Callable[[Read], Tensor]:
        name = f"{matrices[own]}.linear.weight"
        return lambda read: heads.rows(read(name), None if own == "v" else order)

    def bound(name: str) -> Recipe:
        return lambda read: read(name).clamp(-_FP16_LARGEST, _FP16_LARGEST).view(1)

    norms = {"attention_norm": "input", "attention_post_norm": "post_attention"}
    norms |= {"mlp_norm": "pre_feedforward", "mlp_post_norm": "post_feedforward"}
    ends = ("input_min", "input_max", "output_min", "output_max")
    attention = f"{stem}.self_attn"
    return {
        **{f"{ours}.weight": f"{stem}.{own}_layernorm.weight" for ours, own in norms.items()},
        **{f"{ours}.weight": f"{own}.linear.weight" for ours, own in matrices.items()},
        **{
            f"{ours}.{end}": bound(f"{own}.{end}") for ours, own in matrices.items() for end in ends
        },
        **{f"{own}.weight": rows(own) for own in "qkv"},
        "qkv.weight": lambda read: torch.cat([rows(own)(read) for own in "qkv"]),
        "out.weight": _by_columns(heads, f"{matrices['out']}.linear.weight"),
        "head_norms.query.weight": lambda read: heads.gains(
            read(f"{attention}.q_norm.weight"), order
        ),
        "head_norms.key.weight": lambda read: heads.gains(
            read(f"{attention}.k_norm.weight"), order
        ),
        "head_norms.value.weight": lambda read: heads.gains(torch.ones(heads.size)),
    }


TOWERS = {"idefics3": _idefics3, "qwen3_5": _qwen3_5, "gemma3": _gemma3, "gemma4": _gemma4}
